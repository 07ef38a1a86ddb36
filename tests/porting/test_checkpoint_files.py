import os
from argparse import Namespace

import pytest
import torch
import torchvision
from port_helpers import bits, trained, variant
from safetensors.torch import save_file

from tests.models.variants import Variant
from vitspec.errors import VitspecError
from vitspec.porting.checkpoints import loaded, read_checkpoint
from vitspec.tracing.weights import ModelContents

STATE = variant().state_dict()


def prefixed(prefix):
    return {prefix + key: tensor for key, tensor in STATE.items()}


def weights_in(path, model=None):
    return loaded(ModelContents(model or Variant()), read_checkpoint(path), "Cannot load it")


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"state_dict": STATE, "epoch": 3},
        {"model": STATE, "model_ema": variant(2).state_dict(), "args": Namespace(lr=0.1)},
        {"model": {"state_dict": prefixed("module.")}},
        {"net": STATE, "step": torch.tensor(4)},
        prefixed("_orig_mod."),
        prefixed("module._orig_mod."),
        {"state_dict": prefixed("model.")},
        {key.replace("blocks.0.", "blocks.0._orig_mod."): tensor for key, tensor in STATE.items()},
    ],
)
def test_as_people_save_them(content, tmp_path):
    torch.save(content, tmp_path / "weights.pth")
    assert bits(weights_in(tmp_path / "weights.pth")) == bits(STATE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_precision_is_kept_and_the_model_untouched(dtype, tmp_path):
    state, model = {key: tensor.to(dtype) / 3 for key, tensor in STATE.items()}, Variant()
    before = bits(model.state_dict())
    save_file(state, tmp_path / "no suffix")
    assert bits(weights_in(tmp_path / "no suffix", model)) == bits(state)
    assert bits(model.state_dict()) == before


def test_old_keys_that_the_model_knows(tmp_path):
    def build():
        return torchvision.models.VisionTransformer(16, 4, 1, 3, 24, 48)

    state = trained(build()).state_dict()
    old = {key.replace("mlp.0.", "mlp.linear_1.").replace("mlp.3.", "mlp.linear_2."): one for key, one in state.items()}
    torch.save(old, tmp_path / "old.pth")
    assert bits(weights_in(tmp_path / "old.pth", build())) == bits(state)


@pytest.mark.parametrize("kept", [0, 5, 100, -100])
@pytest.mark.parametrize(
    "save", [torch.save, save_file, lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)]
)
def test_a_truncated_file(save, kept, tmp_path):
    path = tmp_path / "weights"
    save(dict(STATE), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(VitspecError, match="truncated") as caught:
        read_checkpoint(path)
    assert "weights_only" not in str(caught.value)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": STATE, "hook": MakesAFolder()}, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match="pickled code .*mkdir"):
        read_checkpoint(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "pickled code"),
        (torch.zeros(3), "no table of named tensors"),
        ({"student": STATE, "teacher": STATE}, "several sets of weights, under student, teacher"),
        (Variant(embed_dim=48).state_dict(), r"class_token is \[1, 1, 48\], not \[1, 1, 24\].* another model"),
        (Variant(depth=3).state_dict(), "no place for blocks.2.* another model"),
        (Variant(qkv_bias="qv").state_dict(), "lacks blocks.0.attention.k.bias"),
        ({"features.weight": torch.zeros(3)}, "no place for features.weight"),
        (STATE | {"readout.head.bias": torch.full((5,), torch.nan)}, "readout.head.bias"),
    ],
)
def test_files_that_do_not_fit(content, message, tmp_path):
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match=message):
        weights_in(tmp_path / "weights.pth")


def test_things_that_are_no_checkpoint(tmp_path):
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    for path, message in {tmp_path: "is a folder", tmp_path / "page.pth": "not a checkpoint"}.items():
        with pytest.raises(VitspecError, match=message):
            read_checkpoint(path)
