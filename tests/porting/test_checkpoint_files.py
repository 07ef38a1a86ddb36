import json
import os
import re
from argparse import Namespace
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import Path, PureWindowsPath
from uuid import uuid4

import numpy as np
import pytest
import torch
import torchvision
from port_helpers import bits, trained, variant
from safetensors.torch import save_file

from tests.models.variants import Variant
from vitspec.checkpoints.formats import read_content
from vitspec.checkpoints.loading import loaded
from vitspec.checkpoints.reading import read_checkpoint
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.loading import load
from vitspec.tracing.weights import ModelContents

STATE, OTHER = variant().state_dict(), variant(2).state_dict()


class Split(Enum):
    TRAIN = 1


@dataclass
class Config:
    split: Split


class Table(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


Score = namedtuple("Score", "epoch accuracy")


def prefixed(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def weights_in(path, model=None, key=None):
    model = model or Variant()
    return loaded(ModelContents(model), read_checkpoint(model, Checkpoint(path, key)).state, "Cannot load it")


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"state_dict": STATE, "epoch": 3},
        {"model": STATE, "model_ema": OTHER, "args": Namespace(lr=0.1)},
        {"model": {"state_dict": prefixed("module.")}},
        {"net": STATE, "step": torch.tensor(4)},
        prefixed("_orig_mod."),
        prefixed("module._orig_mod."),
        {"state_dict": prefixed("model.")},
        {
            "state_dict": prefixed("net.") | {"criterion.weight": torch.ones(5)},
            "optimizer": {0: {"step": torch.ones(1)}},
        },
        prefixed("module.") | {"n_averaged": torch.tensor(9)},
        {"model": STATE, "best": np.float32(0.8), "seen": np.arange(3), "random": np.random.RandomState(0).get_state()},
        {"model": STATE, "args": Namespace(out=Path("runs"), data=PureWindowsPath("C:/data"), at=datetime(2020, 1, 1))},
        {"model": STATE, "torch": torch.__version__, "history": defaultdict(list, loss=[1.0]), "recent": deque([1])},
        {"model": STATE, "config": Config(Split.TRAIN), "top": Score(1, 0.9), "frozen": frozenset({1}), "at": range(3)},
        {"model": STATE, "norm": partial(torch.nn.LayerNorm, eps=1e-6), "rng": np.random.default_rng(0), "id": uuid4()},
        {"model": STATE, "loss": torch.nn.CrossEntropyLoss(), "counts": defaultdict(int), "pattern": re.compile("a")},
        Table(model=defaultdict(None, STATE), settings=Table(lr=Decimal("0.1"))),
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
    old = {key.replace("mlp.0.", "mlp.linear_1.").replace("mlp.3.", "mlp.linear_2."): state[key] for key in state}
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
        read_content(path)
    assert "weights_only" not in str(caught.value)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_not_run(tmp_path):
    torch.save({"state_dict": STATE, "hook": MakesAFolder(tmp_path / "ran")}, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match="pickled code .*mkdir"):
        read_content(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "pickled code"),
        ({"model": torch.nn.Linear(2, 2), "epoch": 3}, r"pickled code \(torch.nn.modules.linear.Linear\)"),
        ({key: tensor.to("meta") for key, tensor in STATE.items()}, "no values for .*class_token"),
        (torch.zeros(3), "no table of named tensors"),
        (Variant(embed_dim=48).state_dict(), r"class_token is \[1, 1, 48\], not \[1, 1, 24\].* another model"),
        (Variant(depth=3).state_dict(), "no place for blocks.2.* another model"),
        (Variant(qkv_bias="qv").state_dict(), "lacks blocks.0.attention.k.bias"),
        ({"features.weight": torch.zeros(3)}, "no place for features.weight"),
        ({"state_dict": prefixed("net.", Variant(depth=3).state_dict())}, "no place for blocks.2"),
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
            read_content(path)


@pytest.mark.parametrize(
    ("content", "taken", "key", "left"),
    [
        ({"model_ema": OTHER, "model": STATE}, "under `model`", "model_ema", "model_ema"),
        ({"teacher": OTHER, "student": STATE}, "under `student`", "teacher", "teacher"),
        (
            {"state_dict": prefixed("ema.net.", OTHER) | prefixed("net.")},
            "`state_dict.net`",
            "ema",
            "state_dict.ema.net",
        ),
        (STATE | prefixed("shadow.", OTHER), "at the top level", "shadow.", "shadow"),
    ],
)
def test_of_several_sets_one_is_taken_the_other_is_named_and_a_key_chooses(content, taken, key, left, tmp_path):
    torch.save(content, path := tmp_path / "weights.pth")
    (note,) = read_checkpoint(Variant(), Checkpoint(path)).notes
    assert f"{taken} was taken, and the one under `{left}` left. --weights-key" in note
    assert (bits(weights_in(path)), bits(weights_in(path, key=key))) == (bits(STATE), bits(OTHER))
    with pytest.raises(VitspecError, match=f"no weights for this model under --weights-key best.*`{left}`"):
        weights_in(path, key="best")


def test_a_set_that_fits_comes_before_one_that_does_not(tmp_path):
    torch.save({"model": Variant(embed_dim=48).state_dict(), "small": STATE}, tmp_path / "weights.pth")
    assert bits(weights_in(tmp_path / "weights.pth")) == bits(STATE)


def test_shards(tmp_path):
    files = {key: f"part {number % 3}.safetensors" for number, key in enumerate(STATE)}
    for name in set(files.values()):
        save_file({key: STATE[key] for key in STATE if files[key] == name}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}, indent=1), encoding="utf-8-sig")
    assert bits(weights_in(index)) == bits(weights_in(tmp_path)) == bits(STATE)
    (tmp_path / "part 1.safetensors").unlink()
    with pytest.raises(VitspecError, match="part 1.safetensors, which is not there"):
        read_content(index)
    for text, message in {"[]": "no index of shards", '{"weight_map": {': "truncated"}.items():
        index.write_text(text)
        with pytest.raises(VitspecError, match=message):
            read_content(index)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_named(protocol, tmp_path):
    torch.save(STATE, tmp_path / "weights.pth", pickle_protocol=protocol)
    with pytest.raises(VitspecError, match=f"is in pickle protocol {protocol}"):
        read_content(tmp_path / "weights.pth")


def test_code_inside_an_array_is_not_run(tmp_path):
    torch.save({"model": STATE, "hooks": np.array([MakesAFolder(tmp_path / "ran")])}, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match="pickled code .*mkdir"):
        read_content(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_a_table_that_holds_itself_is_refused(tmp_path):
    content = dict(STATE)
    content |= {f"again {number}": content for number in range(20)}
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match="more than 200,000 entries"):
        weights_in(tmp_path / "weights.pth")


def test_nor_is_a_call_of_eval(tmp_path):
    class Evaluates:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    torch.save({"model": STATE, "hook": Evaluates()}, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match=r"pickled code \(builtins.eval\)"):
        read_content(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def leave_a_mark(path):
    Path(path).touch()


class CallsAHelper(MakesAFolder):
    def __reduce__(self):
        return leave_a_mark, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_lies_beside_the_weights_is_never_called(is_zip, tmp_path):
    content = {"model": STATE, "hook": CallsAHelper(tmp_path / "ran"), "history": defaultdict(list, loss=[1.0])}
    torch.save(content, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zip)
    allowed = set(torch.serialization.get_safe_globals())
    assert bits(weights_in(tmp_path / "weights.pth")) == bits(STATE)
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_an_npz_in_bfloat16(tmp_path):
    state = {key: tensor.bfloat16() for key, tensor in STATE.items()}
    arrays = {key: tensor.view(torch.int16).numpy().view("V2") for key, tensor in state.items()}
    np.savez(tmp_path / "weights.npz", **arrays, name="run 3", settings=np.array({"lr": 0.1}))
    assert bits(weights_in(tmp_path / "weights.npz")) == bits(state)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth", "a.npz", "a.index.json", "shard.bin"])
def test_an_lfs_pointer_is_called_one(name, tmp_path):
    (tmp_path / name).write_text(POINTER)
    (tmp_path / "b.index.json").write_text(json.dumps({"weight_map": {"class_token": "shard.bin"}}))
    with pytest.raises(VitspecError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        weights_in(tmp_path / ("b.index.json" if name == "shard.bin" else name))


@pytest.mark.parametrize(
    ("file", "impl"),
    [
        ("model.onnx", "{}/model.onnx"),
        ("model.keras", "{}/model.keras"),
        ("vit.ipynb", "{}/vit.ipynb:ViT"),
        ("config.json", "hf:{}"),
        ("config.json", "timm:local-dir:{}"),
    ],
)
def test_so_is_one_that_is_named_as_a_model(file, impl, tmp_path):
    (tmp_path / file).write_text(POINTER)
    with pytest.raises(VitspecError, match=f"{file} is a Git LFS pointer"):
        load(impl.format(tmp_path), Settings())


def with_matrices(convert):
    return {key: convert(tensor) if tensor.ndim == 2 else tensor for key, tensor in STATE.items()}


def stretched(tensor):
    return (tensor * 448 / tensor.abs().max()).to(torch.float8_e4m3fn)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("store", "restore"),
    [
        (lambda tensor: tensor.to(torch.float8_e4m3fn), torch.Tensor.float),
        (lambda tensor: tensor.to(torch.float8_e5m2), torch.Tensor.float),
        (lambda tensor: torch.quantize_per_tensor(tensor, 0.01, 3, torch.qint8), torch.dequantize),
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    ],
)
def test_tensors_that_say_what_they_stand_for_are_read(store, restore, tmp_path):
    torch.save({"model": with_matrices(store), "scaler": {"scale": 1024.0}}, tmp_path / "weights.pth")
    assert bits(weights_in(tmp_path / "weights.pth")) == bits(with_matrices(lambda tensor: restore(store(tensor))))


FLOAT8 = with_matrices(lambda tensor: (tensor * 4).to(torch.float8_e4m3fn))
MATRICES = [key for key, tensor in STATE.items() if tensor.ndim == 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_matrices(lambda tensor: (tensor * 100).to(torch.int8)), "quantised weights: .* are in int8"),
        (with_matrices(lambda tensor: (tensor * 100 + 128).to(torch.uint8)), "quantised weights: .* are in uint8"),
        (with_matrices(stretched), "scaled float8 weights: .* reaches 448"),
        (FLOAT8 | {f"{key}_scale": torch.tensor(0.25) for key in MATRICES}, "scaled float8 .*weight_scale"),
        ({"model": FLOAT8, "scales": dict.fromkeys(MATRICES, 0.25)}, "scaled float8 weights: scales."),
    ],
)
def test_weights_that_need_a_scale_are_refused(content, message, tmp_path):
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(VitspecError, match=message):
        weights_in(tmp_path / "weights.pth")


@pytest.mark.filterwarnings("ignore")
def test_quantised_layers_for_a_model_that_has_none(tmp_path):
    torch.save(torch.ao.quantization.quantize_dynamic(variant(), {torch.nn.Linear}).state_dict(), tmp_path / "a.pth")
    with pytest.raises(VitspecError, match="holds quantised layers"):
        weights_in(tmp_path / "a.pth")
