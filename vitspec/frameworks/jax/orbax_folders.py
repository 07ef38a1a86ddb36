"""Read an Orbax folder as NumPy's arrays, which needs none of the devices that it was saved on."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from vitspec.errors import VitspecError

_MARKS_OF_A_TREE = ("_METADATA", "checkpoint")  # the second is that of Orbax's first format


def restore(folder: Path) -> Any:
    """The saved tree, or the trees of one step by the names of its items, or a CheckpointManager's latest step.

    A manager's folder is laid out as STEP/ITEM/TREE. Items that are no trees, such as JSON or a random key, are left.
    """
    if _is_tree(folder):
        return _restore_tree(folder)
    steps = [Path(step) for step in ocp.step.checkpoint_steps_paths(folder)]  # those whose saving was finished
    items = [child for child in sorted(folder.iterdir()) if _is_tree(child) and not _is_unfinished(child)]
    if steps and set(items) <= set(steps):
        latest = max(steps, key=lambda step: ocp.step.step_from_checkpoint_name(step.name))
        return {latest.name: restore(latest)}
    if not items:
        raise VitspecError(
            f"{folder} holds no finished Orbax checkpoint. Name the folder that was given to `save`, or that of a "
            "CheckpointManager or of one of its steps."
        )
    return {item.name: _restore_tree(item) for item in items}


def _is_tree(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKS_OF_A_TREE)


def _is_unfinished(folder: Path) -> bool:
    return ocp.step.TMP_DIR_SUFFIX in folder.name


def _restore_tree(folder: Path) -> Any:
    def as_numpy(leaf: Any) -> Any:
        # A random key then comes as its plain numbers.
        return ocp.RestoreArgs(restore_type=np.ndarray if isinstance(leaf, ocp.metadata.ArrayMetadata) else None)

    handler, place = ocp.PyTreeCheckpointHandler(), epath.Path(folder.resolve())
    arguments = jax.tree.map(as_numpy, handler.metadata(place).tree)
    return handler.restore(place, args=ocp.args.PyTreeRestore(restore_args=arguments))
