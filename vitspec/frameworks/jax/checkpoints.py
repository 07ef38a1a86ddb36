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
from vitspec.frameworks.jax.libraries import PARAMS, Equinox, Library, dotted

_RANDOM_STREAM = re.compile(r"(^|\.)rngs?\.")
# Optax keeps its moments in trees like the model's.
_OPTIMISER = re.compile(r"(^|\.)(opt|opt_state|optimizer|mu|nu|trace)\.")
_MARKS_OF_AN_ORBAX_TREE = ("_METADATA", "checkpoint")  # the second is that of Orbax's first format


def read_weights(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Return the sets of weights in a file or folder, or None if it is in no format of JAX's.

    Each key is the prefix of a set, followed by the name that the tensor has in `own`, if it has one there.
    """
    try:
        stored = _read(path, library, own)
    except VitspecError:
        raise
    except Exception as error:  # zip, msgpack, NumPy and Orbax each raise their own kinds
        raise VitspecError(
            f"{path} is truncated, damaged or for another model ({one_line(error)}). Save it again from this model."
        ) from None
    if stored is None:
        return None
    return _sets_of_weights(stored, own.keys())


def _read(path: Path, library: Library, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    if path.is_dir():
        return _tensors_in(_restore_orbax_folder(path))
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return _tensors_in({name: _with_its_dtype(array, name, path) for name, array in arrays.items()})
    if path.suffix == ".msgpack":
        from flax.serialization import msgpack_restore

        return _tensors_in(msgpack_restore(path.read_bytes()))
    if path.suffix == ".eqx" and isinstance(library, Equinox):
        from equinox import tree_deserialise_leaves

        # The file has no names, so it is read into a model of the same structure.
        arrays = {name: jax.numpy.asarray(as_array(own[name], library.arrays[name].dtype)) for name in own}
        model = tree_deserialise_leaves(path, library.rebuilt(arrays))
        return _tensors_in(Equinox(model).arrays)
    return None


def _with_its_dtype(array: np.ndarray, name: str, path: Path) -> np.ndarray:
    """Give an array back the dtype of JAX's that NumPy has saved as raw bytes. Of those, only bfloat16 has two."""
    if array.dtype.kind != "V" or array.dtype.names:
        return array
    if array.dtype.itemsize != 2:
        raise VitspecError(
            f"{path} holds `{name}` as raw bytes, as NumPy saves float8 and int4, and does not say which type they "
            "are. Cast the weights to float32 before np.savez, or save them with Orbax."
        )
    return array.view(jax.numpy.bfloat16)


def _tensors_in(tree: Any) -> dict[str, Tensor]:
    """Return the arrays of numbers in a tree, by their dotted paths. Texts and random keys are left out."""
    tensors = {}
    leaves, _ = jax.tree_util.tree_flatten_with_path(tree)
    for path, leaf in leaves:
        name = dotted(path)
        if not hasattr(leaf, "dtype") or _RANDOM_STREAM.search(name):
            continue
        if jax.dtypes.issubdtype(leaf.dtype, np.number) or leaf.dtype == bool:
            if leaf.dtype.name.startswith("float8"):  # which torch cannot take from NumPy
                leaf = leaf.astype(np.float32)
            tensors[name] = as_tensor(leaf)
    return tensors


def _sets_of_weights(stored: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Keep the sets of weights that have the most of the model's `names`, the likeliest first.

    A training state has the weights under a prefix, and any other sets, such as moments, under longer ones. For a model
    with `head.kernel`, the keys `params/head/kernel` and `opt_state/mu/head/kernel` give two sets, in that order.
    """
    tensors = {key.replace("/", ".").removesuffix(".value"): tensor for key, tensor in stored.items()}
    prefixes = set()
    for key in tensors:
        for name in names:
            if f".{key}".endswith(f".{name}"):
                prefixes.add(key.removesuffix(name))

    def preference(prefix: str) -> tuple[bool, int, str]:
        return bool(_OPTIMISER.search(prefix)), len(prefix), prefix

    sets = {prefix: _set_under(prefix, tensors, names) for prefix in sorted(prefixes or [""], key=preference)}
    matches = {prefix: len(state.keys() & set(names)) for prefix, state in sets.items()}
    most = max(matches.values())
    kept = {}
    for prefix, state in sets.items():
        if matches[prefix] < most:
            continue
        for name, tensor in state.items():
            if not _RANDOM_STREAM.search(name):
                kept[prefix + name] = tensor
    return kept


def _set_under(prefix: str, tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    beside = prefix.removesuffix(f"{PARAMS}.")  # where linen keeps its other collections
    state = {name: tensors[beside + name] for name in names if beside + name in tensors}
    for key, tensor in tensors.items():
        name = key.removeprefix(prefix)
        # Whole numbers that the model has no place for are no weights, but a step or a random key.
        if key.startswith(prefix) and (name in names or tensor.is_floating_point()):
            state[name] = tensor
    return state


def _restore_orbax_folder(folder: Path) -> Any:
    """Return the saved tree, or the trees of one step by the names of its items, or a CheckpointManager's latest step.

    A manager's folder is laid out as STEP/ITEM/TREE. Items that are no trees, such as JSON or a random key, are left.
    """
    import orbax.checkpoint as ocp

    if _is_orbax_tree(folder):
        return _restore_orbax_tree(folder)
    finished_steps = [Path(step) for step in ocp.step.checkpoint_steps_paths(folder)]
    items = []
    for child in sorted(folder.iterdir()):
        if _is_orbax_tree(child) and ocp.step.TMP_DIR_SUFFIX not in child.name:
            items.append(child)
    if finished_steps and set(items) <= set(finished_steps):
        latest = max(finished_steps, key=lambda step: ocp.step.step_from_checkpoint_name(step.name))
        return {latest.name: _restore_orbax_folder(latest)}
    if not items:
        raise VitspecError(
            f"{folder} holds no finished Orbax checkpoint. Name the folder that was given to `save`, or that of a "
            "CheckpointManager or of one of its steps."
        )
    return {item.name: _restore_orbax_tree(item) for item in items}


def _is_orbax_tree(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKS_OF_AN_ORBAX_TREE)


def _restore_orbax_tree(folder: Path) -> Any:
    """Read one tree as NumPy's arrays, which needs none of the devices that it was saved on."""
    import orbax.checkpoint as ocp
    from etils import epath

    def as_numpy(leaf: Any) -> Any:
        if isinstance(leaf, ocp.metadata.ArrayMetadata):  # a random key then comes as its plain numbers
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.RestoreArgs(restore_type=None)

    handler = ocp.PyTreeCheckpointHandler()
    path = epath.Path(folder.resolve())
    arguments = jax.tree.map(as_numpy, handler.metadata(path).tree)
    return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=arguments))
