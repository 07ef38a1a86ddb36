"""Folders and repositories of transformers and timm: their names, their files, and the code that they point to."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from port_helpers import bits, error, trained
from safetensors.torch import load_file, save_file

import vitspec
from vitspec.checkpoints.reading import read_checkpoint, read_published
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.project import load_project
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.finding.names import expand
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.loading import load
from vitspec.judging.matching import Pattern, judged
from vitspec.judging.run import LOCKED, SuiteRun
from vitspec.workers.hosting import InProcess

pytestmark = pytest.mark.full

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
KERNEL = "kernels-community/flash-attn"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers has asked its loader for, which gives none."""
    asked = []

    def get_kernel(name, **options):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(
        pytest.importorskip("transformers.integrations.hub_kernels"), "get_kernel_hub", get_kernel, False
    )
    return asked


def vit(**changes):
    return trained(transformers.ViTForImageClassification(transformers.ViTConfig(**VISION | changes)))


def edit_config(**entries):
    path = Path("hub/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def published(impl):
    implementation = load(impl, Settings())
    built = implementation.own()
    return read_published(built.model, implementation.repository, built.whole)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_save_pretrained_wrote_is_a_checkpoint(dtype, shard_size):
    model = vit().to(dtype)
    model.classifier.float()
    model.save_pretrained("hub", max_shard_size=shard_size)
    (file,) = [*Path("hub").glob("model.safetensors"), *Path("hub").glob("*.index.json")]
    for path in (Path("hub"), file):
        assert bits(read_checkpoint(vit(), Checkpoint(path)).state) == bits(model.state_dict())
    assert bits(published("hf:hub").state) == bits(model.float().state_dict())


def test_also_moved_or_under_a_key_or_for_a_part():
    model = vit()
    model.save_pretrained("hub")
    Path("hub/model.safetensors").rename("moved.safetensors")
    torch.save({"model": load_file("moved.safetensors"), "epoch": 3}, "run.pt")
    for path in map(Path, ("moved.safetensors", "run.pt")):
        assert bits(read_checkpoint(vit(), Checkpoint(path)).state) == bits(model.state_dict())
        other = vit()
        assert bits(read_checkpoint(other.vit, Checkpoint(path), other).state) == bits(model.vit.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_hidden_layers": 2}, "no place for"), ({"intermediate_size": 8}, r"is \[8.*\], not \[")],
)
def test_the_file_of_another_config_does_not_fit(changes, message):
    vit().save_pretrained("hub")
    vit(**changes).save_pretrained("other")
    with pytest.raises(VitspecError, match=message):
        vitspec.to_reference("hf:hub", weights="other", in_process=True)


def test_convert_and_diff_take_it(vitspec_command):
    vit().save_pretrained("hub")
    model = trained(vit(), seed=2)
    model.save_pretrained("tuned", max_shard_size="4KB")
    done = vitspec_command("convert", "hf:hub", "hf:hub", "--weights=tuned", "-o", "out.safetensors", "--in-process")
    assert done.exit_code == 0, done.stderr
    assert bits(load_file("out.safetensors")) == bits(model.state_dict())
    assert vitspec_command("diff", "hf:tuned", "hf:hub", "--weights-b=tuned", "--in-process").exit_code == 0


def test_quantised_weights_in_a_folder_are_refused():
    vit().save_pretrained("hub")
    state = load_file("hub/model.safetensors")
    codes = {key: (tensor * 100).to(torch.int8) for key, tensor in state.items() if "query.weight" in key}
    save_file(state | codes, "hub/model.safetensors")
    with pytest.raises(VitspecError, match="quantised weights: .* are in int8"):
        published("hf:hub")
    edit_config(quantization_config={"quant_method": "eetq"})
    with pytest.raises(VitspecError, match=r"they are quantised \(eetq\)"):
        published("hf:hub")


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("value", [KERNEL, "flash_attention_2", {"": KERNEL}])
def test_a_kernel_in_a_config_is_not_fetched(key, value, fetched):
    vit().save_pretrained("hub")
    edit_config(**{key: value})
    implementation = load("hf:hub", Settings())
    assert implementation.own().model.config._attn_implementation == "sdpa"
    assert f"`{key}`" in implementation.notes[0] and not fetched


def test_nor_one_in_a_config_within(fetched):
    transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES, vision_config=VISION)).save_pretrained("hub")
    edit_config(vision_config=VISION | {"attn_implementation": KERNEL})
    entry = look_up("hf:hub", Settings())
    entry.signature.assemble({})
    assert "`vision_config.attn_implementation`" in entry.caveats[0] and not fetched


def test_nor_one_in_a_config_that_is_given_to_the_class(fetched):
    vit().save_pretrained("hub")
    edit_config(attn_implementation=KERNEL)
    arguments = {"config": "hub/config.json", "attn_implementation": KERNEL}
    with pytest.raises(VitspecError, match="never fetches or runs"):
        load("transformers:ViTModel", Settings(arguments=arguments))
    assert not fetched


def test_every_report_says_that_the_repositorys_code_was_not_judged(vitspec_command):
    vit().save_pretrained("hub")
    vit().save_pretrained("plain")
    edit_config(auto_map={"AutoModel": "own.Model"})
    Path("hub/own.py").write_text("open('ran', 'w')")
    assert "`auto_map` (own.Model)" in load("hf:hub", Settings()).notes[0]
    assert "`auto_map`" in vitspec_command("lock", "hf:hub").stdout
    like = judged(InProcess(SuiteRun("hf:plain", Settings())), [LOCKED], Pattern("hf:hub", Settings(in_process=True)))
    assert "`auto_map`" in " ".join(like.notes)
    vitspec_command("diff", "hf:plain", "hf:hub", "--json=diff.json", "--in-process")
    assert "`auto_map`" in json.loads(Path("diff.json").read_text())["notes"][0]
    assert "`auto_map`" in vitspec_command("convert", "hf:plain", "hf:hub", "-o", "out", "--in-process").stdout
    for port in (vitspec.from_pretrained, vitspec.to_reference):
        with pytest.warns(UserWarning, match="`auto_map`"):
            port("hf:hub", in_process=True)
    assert not Path("ran").exists()


def test_a_folder_that_timm_saved():
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    model = trained(timm.create_model("vit_tiny_patch16_224", num_classes=7, **arguments))
    timm.models._hub.save_for_hf(model, "run [1]", model_args=arguments, safe_serialization=True)
    assert expand("timm:local-dir:run [1]") == ["timm:local-dir:run [1]"]
    assert load("timm:local-dir:run [1]", Settings()).resizable
    images = torch.randn(2, 3, 16, 16)
    assert error(vitspec.from_pretrained("run [1]", in_process=True)(images), model(images)) < 1e-5
    with pytest.raises(VitspecError, match="Write timm:local-dir:run"):
        load("hf:run [1]", Settings())


def test_wildcards_in_tags():
    name = "timm:vit_tiny_patch16_224"
    assert {f"{name}.augreg_in21k", f"{name}.augreg_in21k_ft_in1k"} <= set(expand(f"{name}.*"))
    assert "augreg_in21k_ft_in1k" in look_up(f"{name}.*in1k", Settings()).signature.opening
    for tag, message in {"*": "one is needed here: .*augreg_in21k", "best": "no tag 'best'.*augreg_in21k"}.items():
        with pytest.raises(VitspecError, match=message):
            look_up(f"{name}.{tag}", Settings())


def test_folders_in_pyproject_start_from_its_own(monkeypatch):
    listed = ["hf:./hub", "timm:local-dir:runs/a", "hf:owner/model@v1", "timm:hf-hub:owner/model"]
    Path("pyproject.toml").write_text(f"[tool.vitspec]\nimplementations = {json.dumps(listed)}")
    Path("docs").mkdir()
    monkeypatch.chdir("docs")
    project = load_project()
    assert project.implementations == ["hf:../hub", "timm:local-dir:../runs/a", *listed[2:]]
    assert list(map(project.name, project.implementations)) == listed
