"""Tell what an argument is from the difference that changing it makes to the model."""

import math
import re
from collections import Counter
from itertools import islice, zip_longest

from vitspec.implementations.arguments.experiments import Experiment, Observation
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signature import Path
from vitspec.implementations.running.observation import Shape

_MOST_PREFIX = 9  # class and register tokens
_NEARLY_LINEAR = 0.15  # a stride rounds the number of patches down


def roles_shown(experiment: Experiment, path: Path) -> tuple[Role, ...] | None:
    """Change a whole number, and list what it may be, likeliest first.

    The list is empty if it is no size that vitspec draws. The result is None if it leaves the ViT as it is.
    """
    base, value = experiment.base, experiment.value(path)
    others = experiment.around(path)
    changed = list(islice(others, 1))
    if not changed or base.has_empty_layer or base.is_like(changed[0][1]):
        return None
    roles = _roles_between(base, value, changed)
    if roles[:1] in ((Role.IMAGE,), (Role.GRID,)):  # two builds do not show how a table grows
        changed += islice(others, 1)
        return _roles_between(base, value, changed)
    return roles


def _roles_between(before: Observation, value: int, others: list[tuple[int, Observation]]) -> tuple[Role, ...]:
    """List what an argument may be, given the model at `value` and at one or two other values.

    The tensors that change tell most of it. More tensors mean more blocks. A change that every block repeats is of
    the heads or of the MLP. A change in a single layer is of the patch, the channels or the classes. What is left
    is a table of positions: one that goes from 17 to 65 rows as the argument goes from 4 to 8 counts the grid's side.
    """
    other, after = others[0]
    old, new = before.own.tensors, after.own.tensors
    if len(old) != len(new):
        return _of_more_tensors(before, after)
    if before.width == value and after.width == other:
        return (Role.WIDTH,)

    changed = [name for name in old if old[name] != new.get(name)]
    if before.width != after.width or not changed or _is_in_every_block(changed, old):
        return _of_every_block(before, after, value, changed)
    layers = [name for name in changed if name in before.layers and name in new]
    if layers:
        return _of_one_layer(old[layers[0]], new[layers[0]], value, other, changes_a_table=len(layers) < len(changed))

    table = max(changed, key=lambda name: math.prod(old[name]))
    if old[table] == (before.width, value):  # a projection that is a bare matrix
        return (Role.CLASSES,)
    if before.width not in old[table]:
        return ()
    lengths = []
    for argument, observation in [(value, before), *others]:
        lengths.append((argument, math.prod(observation.own.tensors.get(table, ())) / before.width))
    return _of_a_table(lengths)


def _is_in_every_block(changed: list[str], tensors: dict[str, Shape]) -> bool:
    """Tell whether a change repeats from block to block. A single layer has no second block, so there most counts."""
    without_numbers = {re.sub(r"\d+", "", name) for name in changed}
    return len(without_numbers) < len(changed) or 2 * len(changed) >= len(tensors)


def _of_more_tensors(before: Observation, after: Observation) -> tuple[Role, ...]:
    if before.attention and before.steps != after.steps and before.attention == after.attention:
        return ()  # the layers of a head or of a stem
    shapes = Counter(before.own.tensors.values()), Counter(after.own.tensors.values())
    fewer, more = sorted(shapes, key=Counter.total)
    if (fewer - more).total() <= 1:  # one table may have a part for each block
        return (Role.DEPTH,)
    return (Role.HEADS,)  # heads that are modules of their own reshape every block


def _of_every_block(before: Observation, after: Observation, value: int, changed: list[str]) -> tuple[Role, ...]:
    if before.steps and after.steps is None:
        if changed:
            return ()
        return (Role.IMAGE,)  # it builds the same, and refuses the image
    if before.attention != after.attention:
        if _leading_axes(before) == _leading_axes(after):
            return (Role.HEAD_SIZE,)
        return (Role.HEADS,)
    if not changed or before.steps is None:
        return ()  # only a forward pass tells the heads from their size, or from the MLP

    lengths: set[int] = set()
    for name in changed:
        old, new = before.own.tensors[name], after.own.tensors.get(name, ())
        lengths.update(length for length, other in zip_longest(old, new) if length and length != other)
    if value in lengths:
        return (Role.HIDDEN,)
    if value * before.width in lengths:
        return (Role.RATIO,)
    return ()


def _leading_axes(observation: Observation) -> list[Shape]:
    return [shape[:-1] for _, shape in observation.attention]


def _of_one_layer(old: Shape, new: Shape, value: int, other: int, changes_a_table: bool) -> tuple[Role, ...]:
    """Go by the power of the argument with which the layer's input grows: 1 for channels, and 2 for a patch's side."""
    if old[0] != new[0]:
        return (Role.CLASSES,) if old[0] == value else ()
    power = round(math.log(math.prod(new) / math.prod(old), other / value), 1)
    if power == 1:
        if len(old) == 3 and old[2] != new[2]:
            return (Role.PATCH,)  # of a signal
        if old[1:] == (value,):
            return Role.PIXELS, Role.CHANNELS
        return (Role.CHANNELS,)
    if power == 2:
        if changes_a_table:
            return (Role.PATCH,)
        return Role.PATCH, Role.IMAGE  # with a fixed number of patches, the image acts in the same way
    if power < 0:
        return (Role.GRID,)
    return ()


def _of_a_table(lengths: list[tuple[int, float]]) -> tuple[Role, ...]:
    """Go by how a table of positions grows. `lengths` are the argument's values, each with the table's length."""
    (value, length), *others = lengths
    slopes = [(other_length - length) / (other - value) for other, other_length in others]
    if slopes[0] <= 0:
        return (Role.OTHER,)  # a stride
    if slopes[0] == slopes[-1] == 1 and 0 <= length - value <= _MOST_PREFIX:
        if length == value:
            return Role.TOKEN_COUNT, Role.PATCH_COUNT
        return (Role.PATCH_COUNT,)
    if len(slopes) > 1 and math.isclose(*slopes, rel_tol=_NEARLY_LINEAR):
        return Role.IMAGE_HEIGHT, Role.IMAGE_WIDTH
    if 0 <= length - value**2 <= _MOST_PREFIX:
        return Role.GRID, Role.IMAGE
    return (Role.IMAGE,)
