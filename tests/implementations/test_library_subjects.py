import json

import pytest
import timm
import torch
import transformers

from vitspec.checkpoints.reading import read_published
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.finding.names import expand
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.loading import load
from vitspec.tracing.outputs import tensors

BACKBONE = {"patch", "width", "depth", "heads"}
CLASSIFIER = BACKBONE | {"classes"}


@pytest.mark.parametrize(
    ("impl", "declared"),
    {
        "timm.models.vision_transformer:VisionTransformer": CLASSIFIER,
        "timm.models.vision_transformer:vit_tiny_patch16_224": CLASSIFIER,
        "timm.models.deit:VisionTransformerDistilled": CLASSIFIER,
        "timm:vit_small_patch14_reg4_dinov2": BACKBONE,
        "timm:vit_tiny_r_s16_p8_224": {"width", "depth", "heads", "classes"},
        "torchvision.models.vision_transformer:VisionTransformer": CLASSIFIER,
        "torchvision:vit_h_14": CLASSIFIER,
        "transformers:ViTForImageClassification": CLASSIFIER,
        "transformers:CLIPVisionModel": BACKBONE,
        "vit_pytorch.vit": CLASSIFIER | {"head_size"},
    }.items(),
)
def test_library_models_run_at_drawn_sizes(impl, declared):
    implementation = load(impl, Settings(examples=4))
    assert len(implementation.cases()) == 4
    for case in implementation.cases():
        built = implementation.build(case)
        assert built.declared.keys() == declared
        assert sum(parameter.numel() for parameter in built.model.parameters()) < 3e6
        assert all(len(output) == 2 for output in tensors(built.model(torch.randn(2, *built.input_shape))).values())


def test_a_registry_model_keeps_its_other_options_and_knows_its_own_size():
    implementation = load("timm:vit_small_patch14_reg4_dinov2", Settings(examples=1))
    assert implementation.build(implementation.cases()[0]).model.num_reg_tokens == 4
    assert (implementation.defaults()["embed_dim"], implementation.defaults()["patch_size"]) == (384, 14)
    own = load("torchvision:vit_b_32", Settings(arguments={"num_layers": 1})).own()
    assert (own.input_shape, own.model.hidden_dim, own.model.patch_size) == ((3, 224, 224), 768, 32)


def test_heads_times_head_size_sometimes_differs_from_the_width():
    implementation = load("vit_pytorch.vit", Settings())
    sizes = [implementation.build(case).declared for case in implementation.cases()]
    assert {size["heads"].value * size["head_size"].value == size["width"].value for size in sizes} == {True, False}


def test_wildcards():
    assert expand("timm:vit_tiny_patch16_???") == ["timm:vit_tiny_patch16_224", "timm:vit_tiny_patch16_384"]
    assert expand("timm:test_vit") == ["timm:test_vit"]
    with pytest.raises(VitspecError, match="No timm model matches 'nothing_"):
        expand("timm:nothing_*")


@pytest.fixture
def saved(tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "image_size": 28}
    model = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**sizes, layer_norm_eps=1e-3))
    model.save_pretrained(tmp_path)
    return model


def test_a_saved_folder_gives_drawn_sizes_and_its_own_weights(saved, tmp_path):
    implementation = load(f"hf:{tmp_path}", Settings(examples=3))
    for case in implementation.cases():
        built = implementation.build(case)
        assert built.declared.keys() == CLASSIFIER and built.model.config.layer_norm_eps == 1e-3
    own = implementation.own()
    assert own.input_shape == (3, 28, 28)
    published = read_published(own.model, implementation.repository, own.whole).state
    torch.testing.assert_close(published, dict(saved.state_dict()), rtol=0, atol=0)


def test_a_transformers_class_takes_a_config_file(saved, tmp_path):
    implementation = load("transformers:Dinov2Model", Settings(arguments={"config": str(tmp_path / "config.json")}))
    assert not implementation.resizable and implementation.build(implementation.cases()[0]).input_shape == (3, 28, 28)


def test_truncated_weights(saved, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    implementation = load(f"hf:{tmp_path}", Settings())
    with pytest.raises(VitspecError, match="model.safetensors is truncated"):
        read_published(implementation.own().model, implementation.repository, None)


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}))
    with pytest.raises(VitspecError, match="own code is never run"):
        load(f"hf:{tmp_path}", Settings())


@pytest.mark.parametrize(
    ("impl", "arguments", "message"),
    [
        ("timm:vit_tiny_patch16_225", {}, "no model named .* Did you mean vit_tiny_patch16_224"),
        ("torchvision:vit_b16", {}, "no model named .* Did you mean vit_b_16"),
        ("hf:./no/such/folder", {}, "has no config.json"),
        ("timm:test_vit", {"qk_nrom": True}, "--vit-arg qk_nrom: .* Did you mean qk_norm"),
        pytest.param(
            "transformers:ViTModel",
            {"hiden_act": "relu"},
            "--vit-arg hiden_act: .* Did you mean hidden_act",
            marks=pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its configs take any keyword"),
        ),
    ],
)
def test_mistakes_in_library_names(impl, arguments, message):
    with pytest.raises(VitspecError, match=message):
        load(impl, Settings(arguments=arguments))


class Stage(torch.nn.Identity):
    def __init__(self, dim, depth, attn_drop=0.0):
        super().__init__()


class Staged(torch.nn.Module):
    """It swallows its **kwargs, and builds a stage that has sizes of its own."""

    def __init__(self, img_size=8, patch_size=4, embed_dim=8, **kwargs):
        super().__init__()
        self.cut, self.stage = torch.nn.Conv2d(3, embed_dim, patch_size, patch_size), Stage(embed_dim, 1)

    def forward(self, images):
        return self.stage(self.cut(images))


def test_the_arguments_of_a_stage_are_not_taken_for_those_of_a_timm_model():
    @timm.models.register_model
    def staged_for_a_test(pretrained=False, **kwargs):
        return Staged(**kwargs)

    members = look_up("timm:staged_for_a_test", Settings()).signature.members
    assert list(members) == ["img_size", "patch_size", "embed_dim"]
