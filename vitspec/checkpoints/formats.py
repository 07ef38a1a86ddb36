"""Read what a checkpoint's file holds, without running any of it."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from vitspec.checkpoints.pickles import unpickled
from vitspec.errors import VitspecError, cannot_read, one_line
from vitspec.lfs import refuse_lfs_pointer

# What transformers and timm save in a folder, in the order in which transformers looks for them.
USUAL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def read_content(path: Path) -> Any:
    """Return a table of tensors, or whatever torch.save was given. An index gives the tensors of all its shards."""
    file = file_at(path)
    if file.suffix != ".json":
        return _read_file(file)
    tensors: dict[str, Any] = {}
    for shard in shards_of(file):
        content = _read_file(shard)
        if not isinstance(content, Mapping):
            raise VitspecError(f"{shard}, which {file.name} lists, holds no table of named tensors.")
        tensors |= content
    return tensors


def file_at(path: Path) -> Path:
    """Return `path` itself or, for a folder, the checkpoint or the index of shards in it."""
    if not path.is_dir():
        return path
    for name in USUAL_FILES:
        if (path / name).is_file():
            return path / name
    indexes = list(path.glob("*.index.json"))
    if len(indexes) != 1:
        raise VitspecError(
            f"{path} is a folder with no {USUAL_FILES[0]}, no {USUAL_FILES[2]} and no single index of shards. "
            "Name the checkpoint's file with --weights FILE."
        )
    return indexes[0]


def shard_names(index: Path) -> list[str]:
    """Return the names of the files that an index of shards lists, each once."""
    refuse_lfs_pointer(index)
    try:
        content = json.loads(index.read_bytes())
    except OSError as error:
        raise cannot_read(index, error) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(index, error) from None
    if not isinstance(content, dict) or not _is_weight_map(content.get("weight_map")):
        raise VitspecError(f"{index} is no index of shards: it lacks a `weight_map` from tensors to files.")
    return list(dict.fromkeys(content["weight_map"].values()))


def _is_weight_map(files: Any) -> bool:
    if not isinstance(files, dict) or not files:
        return False
    return all(isinstance(name, str) for name in files.values())


def shards_of(index: Path) -> list[Path]:
    shards = [index.parent / name for name in shard_names(index)]
    for shard in shards:
        if not shard.is_file():
            raise VitspecError(f"{index} lists the shard {shard}, which is not there. Copy all the shards beside it.")
    return shards


def _read_file(path: Path) -> Any:
    """Read one file. Its content tells its format, since people give any suffix to any of them."""
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            opening = file.read(9)
    except OSError as error:
        raise cannot_read(path, error) from error
    try:
        # A safetensors file opens with the length of its header, and the header is JSON.
        if opening[8:] == b"{":
            return load_file(path)
        if opening.startswith(b"PK") and _holds_only_arrays(path):
            return _read_arrays(path)
        return unpickled(path)
    except VitspecError:
        raise
    except Exception as error:  # safetensors, zip, pickle and struct each raise their own kinds
        raise _damaged(path, error) from None


def _holds_only_arrays(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _read_arrays(path: Path) -> dict[str, Tensor]:
    """Read the numeric arrays of an .npz file. Those of text or of pickled objects are no weights, and are left."""
    tensors = {}
    with np.load(path, allow_pickle=False) as arrays:
        for name in arrays:
            try:
                array = arrays[name]
            except ValueError as error:
                if "allow_pickle" in str(error):
                    continue
                raise
            if array.dtype == "V2":  # NumPy has no bfloat16, and saves one as two bytes of no type
                tensors[name] = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            elif array.dtype == "V1":
                raise VitspecError(
                    f"{path} holds {name} as bytes of no type. NumPy saves every kind of float8 so, and does not say "
                    "which it was. Save it as safetensors, or in float32."
                )
            elif array.dtype.kind in "biuf":
                tensors[name] = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    return tensors


def _damaged(path: Path, error: Exception) -> VitspecError:
    # The rest of torch's message advises weights_only=False.
    reason = one_line(error).partition(". ")[0]
    return VitspecError(
        f"{path} is truncated, damaged or not a checkpoint ({reason}). It has {path.stat().st_size:,} bytes. "
        "Download or save it again."
    )
