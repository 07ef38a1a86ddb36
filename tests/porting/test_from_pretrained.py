import warnings

import pytest
import timm
import torch
import transformers
from port_helpers import bits, error, images, trained, variant
from safetensors.torch import save_file

import vitspec
from vitspec import VitspecError, from_pretrained

IMAGES = images(dtype=torch.float32)
SIZES = dict(img_size=16, patch_size=4, embed_dim=24, depth=2, num_heads=3, num_classes=5)
CONFIG = dict(
    image_size=16, patch_size=4, hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=50
)


@pytest.fixture(autouse=True)
def no_warning_unless_expected():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=__name__)
        yield


def of_timm(**options):
    return trained(timm.models.VisionTransformer(**SIZES | options))


@pytest.mark.full
@pytest.mark.parametrize(
    "build",
    [
        lambda: of_timm(reg_tokens=2, no_embed_class=True, act_layer="quick_gelu", qkv_bias=False),
        lambda: of_timm(global_pool="avg", fc_norm=False, num_classes=0),
        lambda: of_timm(fc_norm=True),
        lambda: variant(classifier="mlp", positions="sincos_2d"),
    ],
    ids=["registers", "mean-without-head", "norm-after-the-class-token", "hidden-layer-and-fixed-positions"],
)
def test_the_result_is_a_plain_trainable_vit_that_computes_the_same(build):
    source = build()
    before = bits(source.state_dict())
    model = from_pretrained(source)
    assert type(model) is vitspec.ViT and not model.training
    assert all(one.requires_grad and one.dtype == torch.float32 for one in model.parameters())
    assert error(model(IMAGES), source(IMAGES)) < 1e-5
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert bits(source.state_dict()) == before


@pytest.mark.full
def test_a_hub_folder_with_a_new_head_and_another_size(tmp_path):
    source = trained(transformers.ViTForImageClassification(transformers.ViTConfig(**CONFIG)))
    source.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, num_classes=7, image_size=(24, 12), drop_path=0.2)
    assert model(images((3, 24, 12), torch.float32)).shape == (3, 7)
    assert model.norm.eps == 1e-12 and model.blocks[1].drop_path.drop_prob == 0.2
    assert torch.equal(
        model.blocks[1].mlp.fc1.weight, next(p for p in reversed(list(source.parameters())) if p.shape == (50, 24))
    )


@pytest.mark.full
def test_positions_are_resampled_as_timm_does_and_the_head_follows_the_callers_seed():
    source, wide = of_timm(dynamic_img_size=True, reg_tokens=1), images((3, 12, 24), torch.float32)
    heads = []
    for seed, options in ((0, {"image_size": (12, 24)}), (0, {"dynamic_size": True}), (1, {"dynamic_size": True})):
        torch.manual_seed(seed)
        model = from_pretrained(source, num_classes=3, input_shape=(3, 16, 16), **options)
        assert error(model.forward_features(wide), source.forward_features(wide)) < 1e-5
        heads.append(model.head.weight)
    torch.manual_seed(1)
    again = from_pretrained(source, num_classes=3, input_shape=(3, 16, 16), dynamic_size=True).head.weight
    assert torch.equal(again, heads[2]) and not torch.equal(again, heads[1]) and 0.01 < again.std() < 0.04


def test_the_same_number_of_classes_keeps_the_head_and_zero_removes_it():
    source = of_timm()
    assert torch.equal(from_pretrained(source, num_classes=5).head.weight, source.head.weight)
    pooled = from_pretrained(source, num_classes=0, pool="mean")(IMAGES)
    assert error(pooled, source.forward_features(IMAGES)[:, 1:].mean(dim=1)) < 1e-5


@pytest.mark.full
def test_a_named_model_needs_its_checkpoint(tmp_path):
    name, source = "timm.models.vision_transformer:VisionTransformer", of_timm().half()
    with pytest.raises(VitspecError, match="comes with no weights. Give a checkpoint with weights=FILE"):
        from_pretrained(name, arguments=SIZES, in_process=True)
    with pytest.raises(VitspecError, match="There is no checkpoint"):
        from_pretrained(name, weights=tmp_path / "half.safetensors")
    save_file(source.state_dict(), tmp_path / "half.safetensors")
    model = from_pretrained(name, weights=tmp_path / "half.safetensors", arguments=SIZES, in_process=True)
    assert error(model(IMAGES), source.float()(IMAGES)) < 1e-5


def test_a_name_as_transformers_takes_it_gets_advice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pt").touch()
    with pytest.raises(VitspecError, match='write "hf:google/vit-base-patch16-224"'):
        from_pretrained("google/vit-base-patch16-224")
    with pytest.raises(VitspecError, match="holds only weights.*weights='model.pt'"):
        from_pretrained("model.pt")


@pytest.mark.full
def test_a_backbones_pooler_is_left_behind_with_a_warning():
    source = trained(transformers.ViTModel(transformers.ViTConfig(**CONFIG)))
    with pytest.warns(UserWarning, match="no place for these tensors of ViTModel.*pooler.dense.weight"):
        model = from_pretrained(source)
    assert error(model.forward_features(IMAGES), source(IMAGES).last_hidden_state) < 1e-5


def test_a_deviation_is_kept_and_told_of():
    source = variant(fault="scale_missing", returns="log_probs")
    with pytest.warns(UserWarning) as told:
        model = from_pretrained(source)
    assert [str(one.message).partition(".")[0] for one in told] == [
        "Variant ends with log_softmax, which the ViT leaves to its caller",
        "Variant deviates under scaling",
    ]
    assert error(model(IMAGES).log_softmax(dim=-1), source(IMAGES)) < 1e-5


def with_another_last_eps():
    model = of_timm()
    model.norm.eps = 1e-3
    return model


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: of_timm(init_values=0.1), r"LayerScale: present there, absent in ViT\.\n.*vision_transformer\.py:\d+"),
        (lambda: of_timm(global_pool="avg"), r"readout: \(mean of patches, LayerNorm, linear to 5\) there"),
        (with_another_last_eps, "norm eps: 0.001 there, 1e-06 in ViT"),
        (
            lambda: trained(
                timm.models.SwinTransformer(16, 2, embed_dim=8, depths=(1, 1), num_heads=(1, 2), window_size=2)
            ),
            "one stage of blocks.*That model has: .*windows",
        ),
    ],
    ids=["tensor", "structure", "shift", "family"],
)
def test_what_vit_cannot_express_is_named(build, expected):
    with pytest.raises(VitspecError, match=f"(?s)^ViT cannot express .*{expected}.*to_reference"):
        from_pretrained(build())


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"image_size": 18}, "18x18 image does not divide into 4x4"),
        ({"num_classes": -1}, "num_classes must be at least"),
    ],
)
def test_an_impossible_change_is_refused(options, expected):
    with pytest.raises(VitspecError, match=expected):
        from_pretrained(of_timm(depth=1), **options)
