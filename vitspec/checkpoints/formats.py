"""Read what a checkpoint's file holds, without running any of it."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from vitspec.errors import VitspecError, cannot_read, one_line

# What training scripts store beside the weights. NumPy 2 and Python 3.13 each moved theirs to another module.
_BOOKKEEPING = {
    ("numpy",): "dtype ndarray",
    ("numpy.core.multiarray", "numpy._core.multiarray"): "scalar _reconstruct",
    ("pathlib", "pathlib._local"): "PosixPath WindowsPath PurePosixPath PureWindowsPath",
    ("argparse",): "Namespace",
    ("types",): "SimpleNamespace",
    ("datetime",): "date datetime timedelta timezone",
}


class _Unread:
    """Takes the place of such a value, so that not even its own class is called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_STAND_INS: list[Any] = [
    type(name, (_Unread,), {"__module__": module})
    for modules, names in _BOOKKEEPING.items()
    for module in modules
    for name in names.split()
]


def read_content(path: Path) -> Any:
    """A table of tensors, or whatever torch.save was given. An index gives the tensors of all its shards."""
    indexes = indexes_at(path)
    if path.is_dir() and len(indexes) != 1:
        raise VitspecError(f"{path} is a folder. Name a file, or name a folder from save_pretrained as hf:{path}.")
    if not indexes:
        return _read_file(path)
    tensors: dict[str, Any] = {}
    for shard in shards_of(indexes[0]):
        if not isinstance(content := _read_file(shard), Mapping):
            raise VitspecError(f"{shard}, which {indexes[0].name} lists, holds no table of named tensors.")
        tensors |= content
    return tensors


def indexes_at(path: Path) -> list[Path]:
    """The index of shards that `path` is, or those that lie in it."""
    return list(path.glob("*.index.json")) if path.is_dir() else [path] * (path.suffix == ".json")


def shards_of(index: Path) -> list[Path]:
    try:
        content = json.loads(index.read_bytes())
    except OSError as error:
        raise cannot_read(index, error) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(index, error) from None
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not (isinstance(files, dict) and files and all(isinstance(name, str) for name in files.values())):
        raise VitspecError(f"{index} is no index of shards: it lacks a `weight_map` from tensors to files.")
    shards = [index.parent / name for name in dict.fromkeys(files.values())]
    for shard in (shard for shard in shards if not shard.is_file()):
        raise VitspecError(f"{index} lists the shard {shard}, which is not there. Copy all the shards beside it.")
    return shards


def _read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            # A safetensors file opens with the length of its header, and the header is JSON.
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise cannot_read(path, error) from error
    try:
        return load_file(path) if is_safetensors else _unpickled(path)
    except SafetensorError as error:
        raise _damaged(path, error) from None


def _unpickled(path: Path) -> Any:
    with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # zip, pickle and struct each raise their own kinds
            problem = error
    resave = "If you trust the file, load it yourself and save only the weights: torch.save(model.state_dict(), FILE)."
    if code := re.search(r"GLOBAL (\S+)|TorchScript archive", str(problem)):
        raise VitspecError(f"{path} holds pickled code ({code[1] or code[0]}), which vitspec never runs. {resave}")
    protocol = re.search(r"pickle protocol (\d+)", " ".join(str(one.message) for one in warned))
    if protocol and "Unsupported operand" in str(problem):
        raise VitspecError(
            f"{path} is in pickle protocol {protocol[1]}, which torch cannot read without running code. {resave}"
        )
    raise _damaged(path, problem)


def _damaged(path: Path, error: Exception) -> VitspecError:
    # The rest of torch's message advises weights_only=False.
    reason = one_line(error).partition(". ")[0]
    return VitspecError(
        f"{path} is truncated, damaged or not a checkpoint ({reason}). It has {path.stat().st_size:,} bytes. "
        "Download or save it again."
    )
