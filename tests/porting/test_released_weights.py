"""Published checkpoints at their real size."""

import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub import snapshot_download
from port_helpers import error, images, recovered_here
from safetensors.torch import load_file
from torch import nn

import vitspec
from tests.benchmarks.measuring import run_with_peak
from vitspec.checkpoints.reading import read_published
from vitspec.config.settings import Settings
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.loading import load
from vitspec.porting.comparison import compare_sides
from vitspec.porting.conversion import port
from vitspec.tracing.promotion import Float64

pytestmark = [pytest.mark.download, pytest.mark.full]

VIT, DINO = "google/vit-base-patch16-224", "facebook/dinov2-small"
MATCHED = partial(nn.LayerNorm, eps=1e-12)
IMAGES = images((3, 224, 224), torch.float32)[:2]


def downloaded(name):
    try:
        return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError as problem:
        pytest.skip(f"{name} cannot be downloaded: {problem}")


@pytest.fixture(scope="module")
def logits():
    with torch.no_grad():
        return transformers.ViTForImageClassification.from_pretrained(downloaded(VIT))(IMAGES).logits


@pytest.fixture(scope="module")
def released():
    return recovered_here(f"hf:{downloaded(VIT)}", "A")


def distance(model, state, logits):
    model.load_state_dict(state, strict=True)
    with torch.no_grad():
        return float((model.eval()(IMAGES) - logits).abs().max())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux divides shared pages among the processes")
def test_vit_base_to_torchvision_by_the_command(logits, tmp_path):
    path = tmp_path / "out.safetensors"
    command = [sys.executable, "-m", "vitspec", "convert", f"hf:{VIT}", "torchvision:vit_b_16", "-o", path]
    exit_code, output, peak = run_with_peak(command)
    assert exit_code == 0, output
    assert "WARNING norm eps: 1e-12 in A, 1e-06 in B" in output
    assert 3 * path.stat().st_size < peak < 6e9  # it holds A's weights, B's and the file's at the least
    assert distance(torchvision.models.vit_b_16(norm_layer=MATCHED), load_file(path), logits) < 2e-5
    path.unlink()  # pytest would keep its 350 MB


def test_vit_base_to_timm(released, logits):
    result = port(released, recovered_here("timm:vit_base_patch16_224", "B"))
    assert ([one.what for one in result.differences], result.notes) == (["norm eps"], ())
    assert distance(timm.create_model("vit_base_patch16_224", norm_layer=MATCHED), result.state, logits) < 2e-5


def test_vit_base_differs_from_torchvision_only_in_eps(released):
    comparison = compare_sides(released, recovered_here("torchvision:vit_b_16", "B"))
    assert [(one.what, one.a, one.b) for one in comparison.differences] == [("norm eps", "1e-12", "1e-06")]
    assert (comparison.equivalent, comparison.diverges.name) == (False, "blocks.0.attn.maps")


def test_vit_base_as_a_trainable_vit(logits):
    model = vitspec.from_pretrained(f"hf:{downloaded(VIT)}")
    assert distance(model, model.state_dict(), logits) < 2e-5


def test_dinov2_as_the_reference():
    """At 224 pixels, a fifth of the tokens of its own size."""
    model = transformers.Dinov2Model.from_pretrained(downloaded(DINO)).double()
    reference = vitspec.to_reference(model, input_shape=(3, 224, 224))
    with torch.no_grad():
        stages = reference.stages(IMAGES.double())
        with Float64().running():  # or it resamples its positions in float32
            expected = model(IMAGES.double())
    assert error(stages["outputs.0"], expected.pooler_output) < 1e-9
    assert error(stages["outputs.1"], expected.last_hidden_state) < 1e-9


def test_a_revision():
    commit = Path(downloaded(DINO)).name
    implementation = load(f"hf:{DINO}@{commit}", Settings(arguments={"num_hidden_layers": 1}))
    built = implementation.own()
    chosen = read_published(built.model, implementation.repository, built.whole)
    assert f"revision='{commit}'" in built.call
    stored = load_file(Path(downloaded(DINO), "model.safetensors"))
    assert chosen.state["embeddings.cls_token"].equal(stored["embeddings.cls_token"])
    assert "has no place for these tensors" in chosen.notes[0]
    with pytest.raises(vitspec.VitspecError, match="Cannot fetch config.json of .*@no-such-branch"):
        load(f"hf:{DINO}@no-such-branch", Settings())


def test_a_model_of_timm_on_the_hub():
    name = "timm/resnet18.a1_in1k"
    stored = load_file(Path(downloaded(name), "model.safetensors"))
    entry = look_up(f"timm:hf-hub:{name}@main", Settings())
    state = read_published(entry.signature.assemble({}), entry.repository, None).state
    torch.testing.assert_close(state, stored, rtol=0, atol=0)
