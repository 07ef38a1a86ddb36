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
# Optax keeps its moments in trees like the model's.
_OPTIMISER = re.compile(r"(^|\.)(opt|opt_state|optimizer|mu|nu|trace)\.")


def read_weights(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Each set of weights under its prefix, and then the names of `own`, as far as they can be found."""
    try:
        stored = _stored(path, library, own)
    except VitspecError:
        raise
    except Exception as error:  # zip, msgpack, NumPy and Orbax each raise their own kinds
        raise VitspecError(
            f"{path} is truncated, damaged or for another model ({one_line(error)}). Save it again from this model."
        ) from None
    return None if stored is None else _renamed(stored, own)


def _stored(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    if path.is_dir():
        from vitspec.frameworks.jax.orbax_folders import restore

        return _flat(restore(path))
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return _flat({name: _typed(array, name, path) for name, array in arrays.items()})
    if path.suffix == ".msgpack":
        from flax.serialization import msgpack_restore

        return _flat(msgpack_restore(path.read_bytes()))
    if path.suffix == ".eqx" and isinstance(library, Equinox):
        from equinox import tree_deserialise_leaves

        like = {name: jax.numpy.asarray(as_array(one, library.arrays[name].dtype)) for name, one in own.items()}
        return _flat(Equinox(tree_deserialise_leaves(path, library.rebuilt(like))).arrays)
    return None


def _typed(array: np.ndarray, name: str, path: Path) -> np.ndarray:
    """NumPy saves JAX's own types as raw bytes. Of those, only bfloat16 has two."""
    if array.dtype.kind != "V" or array.dtype.names:
        return array
    if array.dtype.itemsize != 2:
        raise VitspecError(
            f"{path} holds `{name}` as raw bytes, as NumPy saves float8 and int4, and does not say which type they "
            "are. Cast the weights to float32 before np.savez, or save them with Orbax."
        )
    return array.view(jax.numpy.bfloat16)


def _flat(tree: Any) -> dict[str, Tensor]:
    """The arrays of numbers in a tree, by their dotted paths. Texts and random keys are left out."""
    tensors = {}
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not hasattr(leaf, "dtype") or _STREAMS.search(name):
            continue
        if jax.dtypes.issubdtype(leaf.dtype, np.number) or leaf.dtype == bool:
            is_float8 = leaf.dtype.name.startswith("float8")  # which torch cannot take from NumPy
            tensors[name] = as_tensor(leaf.astype(np.float32) if is_float8 else leaf)
    return tensors


def _renamed(stored: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """A training state has the weights under a prefix, and any other sets, such as moments, under longer ones."""
    dotted = {re.sub(r"\.value$", "", key.replace("/", ".")): one for key, one in stored.items()}
    prefixes = {key.removesuffix(name) for key in dotted for name in names if f".{key}".endswith(f".{name}")}

    def under(prefix: str) -> dict[str, Tensor]:
        inside = {key.removeprefix(prefix): one for key, one in dotted.items() if key.startswith(prefix)}
        # Whole numbers that the model has no place for are no weights, but a step or a random key.
        inside = {name: tensor for name, tensor in inside.items() if name in names or tensor.is_floating_point()}
        beside = prefix.removesuffix(f"{PARAMS}.")  # where linen keeps its other collections
        return {name: dotted[beside + name] for name in names if beside + name in dotted} | inside

    def preference(prefix: str) -> tuple[bool, int, str]:
        return bool(_OPTIMISER.search(prefix)), len(prefix), prefix

    sets = {prefix: under(prefix) for prefix in sorted(prefixes or [""], key=preference)}
    most = max(len(state.keys() & set(names)) for state in sets.values())
    return {
        prefix + name: one
        for prefix, state in sets.items()
        if len(state.keys() & set(names)) == most
        for name, one in state.items()
        if not _STREAMS.search(name)
    }
