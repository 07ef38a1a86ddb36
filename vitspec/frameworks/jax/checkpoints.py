"""Read weights as Flax, Orbax and Equinox save them. None of these formats runs code."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.arrays import as_array, as_tensor
from vitspec.frameworks.jax.libraries import PARAMS, Equinox, Library

_STREAMS = re.compile(r"(^|\.)rngs?\.")


def read_weights(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Each set of weights under its prefix, and then the names of `own`, as far as they can be found."""
    try:
        stored = _stored(path, library, own)
    except Exception as error:  # zip, msgpack, NumPy and Orbax each raise their own kinds
        raise VitspecError(
            f"{path} is truncated, damaged or for another model ({one_line(error)}). Save it again from this model."
        ) from None
    return None if stored is None else _renamed(stored, own)


def _stored(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    if path.is_dir():
        from orbax.checkpoint import PyTreeCheckpointer

        return _flat(PyTreeCheckpointer().restore(path.resolve()))
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return _flat(dict(arrays))
    if path.suffix == ".msgpack":
        from flax.serialization import msgpack_restore

        return _flat(msgpack_restore(path.read_bytes()))
    if path.suffix == ".eqx" and isinstance(library, Equinox):
        from equinox import tree_deserialise_leaves

        like = {name: jax.numpy.asarray(as_array(one, library.arrays[name].dtype)) for name, one in own.items()}
        return _flat(Equinox(tree_deserialise_leaves(path, library.rebuilt(like))).arrays)
    return None


def _flat(tree: Any) -> dict[str, Tensor]:
    leaves = jax.tree_util.tree_flatten_with_path(tree)[0]
    named = {jax.tree_util.keystr(path, simple=True, separator="."): one for path, one in leaves}
    arrays = {name: one for name, one in named.items() if hasattr(one, "dtype") and not _STREAMS.search(name)}
    return {name: as_tensor(one) for name, one in arrays.items()}


def _renamed(stored: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """A training state has the weights under a prefix, and any other sets, such as moments, under longer ones."""
    dotted = {re.sub(r"\.value$", "", key.replace("/", ".")): one for key, one in stored.items()}
    prefixes = {key.removesuffix(name) for key in dotted for name in names if f".{key}".endswith(f".{name}")}

    def under(prefix: str) -> dict[str, Tensor]:
        inside = {key.removeprefix(prefix): one for key, one in dotted.items() if key.startswith(prefix)}
        beside = prefix.removesuffix(f"{PARAMS}.")  # where linen keeps its other collections
        return {name: dotted[beside + name] for name in names if beside + name in dotted} | inside

    sets = {prefix: under(prefix) for prefix in sorted(prefixes or [""], key=lambda prefix: (len(prefix), prefix))}
    most = max(len(state.keys() & set(names)) for state in sets.values())
    return {
        prefix + name: one
        for prefix, state in sets.items()
        if len(state.keys() & set(names)) == most
        for name, one in state.items()
        if not _STREAMS.search(name)
    }
