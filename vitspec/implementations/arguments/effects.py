"""What a built model shows of its sizes, and what the difference between two builds says of an argument."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.running.observation import Shape, commonest_axis
from vitspec.implementations.running.stages import Step, attention_steps

_LAYERS = nn.Linear | nn.MultiheadAttention | nn.Conv1d | nn.Conv2d | nn.Conv3d
_MOST_PREFIX = 9  # class and register tokens
_NEARLY_LINEAR = 0.15  # a stride rounds the number of patches down
_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Shape]
    settings: dict[str, Any]  # each module's class, and its numbers, texts and functions


@dataclass(frozen=True)
class Look:
    own: Contents  # of the ViT
    rest: Contents  # of whatever else the constructor builds
    layers: frozenset[str]  # the matrices of linear layers and convolutions, as opposed to tables
    width: int
    steps: list[Step] | None  # of a forward pass, if there was one

    @property
    def attention(self) -> list[Step]:
        return attention_steps(self.steps or [])

    @property
    def has_empty_layer(self) -> bool:
        """As when a size has been divided by a larger one."""
        return any(0 in self.own.tensors.get(name, ()) for name in self.layers)

    def is_like(self, other: "Look") -> bool:
        """Whether the ViT is the same in both."""
        return self.own == other.own and self.steps == other.steps


def look_at(whole: nn.Module, part: nn.Module, outside: Collection[str], steps: list[Step] | None) -> Look:
    """`outside` are the paths of those modules and tensors in `part` that its call never reaches."""
    inside = {id(module) for path, module in part.named_modules() if not _lies_in(path, outside)}
    own, rest, layers = Contents({}, {}), Contents({}, {}), set()
    for path, module in whole.named_modules():
        for name, value in _held(module):
            is_own = id(module) in inside and not (module is part and outside and _is_loose(name, value, outside))
            contents, key = own if is_own else rest, f"{path}.{name}"
            if isinstance(value, Tensor):
                contents.tensors[key] = () if is_lazy(value) else tuple(value.shape)
                layers |= {key} if isinstance(module, _LAYERS) and len(contents.tensors[key]) > 1 else set()
            else:
                contents.settings[key] = value
    return Look(own, rest, frozenset(layers), commonest_axis(part), steps)


def roles_seen(before: Look, value: int, after: list[tuple[int, Look]]) -> tuple[Role, ...]:
    """What an argument may be, likeliest first. `after` has the model at one or two other values of it."""
    other, look = after[0]
    old, new = before.own.tensors, look.own.tensors
    attends_otherwise = before.attention != look.attention
    if len(old) != len(new):
        fewer, more = sorted((Counter(old.values()), Counter(new.values())), key=Counter.total)
        if before.attention and before.steps != look.steps and not attends_otherwise:
            return ()  # the layers of a head or of a stem
        # One table may have a part for each block. Heads that are modules of their own reshape every block.
        return (Role.DEPTH,) if (fewer - more).total() <= 1 else (Role.HEADS,)
    changed = [name for name in old if old[name] != new.get(name)]
    if before.width == value and look.width == other:
        return (Role.WIDTH,)
    kinds = Counter(re.sub(r"\d+", "", name) for name in changed)
    if before.width != look.width or not changed or max(kinds.values()) > 1 or _all_of_it(changed, old):
        return _of_every_block(before, look, value, changed)
    if layers := [name for name in changed if name in before.layers and name in new]:
        return _of_one_layer(old[layers[0]], new[layers[0]], value, other, len(layers) < len(changed))
    name = max(changed, key=lambda name: math.prod(old[name]))
    if old[name] == (before.width, value):  # a projection that is a bare matrix
        return (Role.CLASSES,)
    if before.width not in old[name]:
        return ()
    rows = [(one, math.prod(seen.own.tensors.get(name, ())) / before.width) for one, seen in [(value, before), *after]]
    return _of_a_table(rows)


def _all_of_it(changed: list[str], tensors: dict[str, Shape]) -> bool:
    """One layer alone has no second block in which a change could repeat."""
    return 2 * len(changed) >= len(tensors)


def _of_every_block(before: Look, look: Look, value: int, changed: list[str]) -> tuple[Role, ...]:
    if before.steps and look.steps is None:
        return () if changed else (Role.IMAGE,)  # it builds the same, and refuses the image
    if before.attention != look.attention:
        leading = [[shape[:-1] for _, shape in one.attention] for one in (before, look)]
        return (Role.HEAD_SIZE,) if leading[0] == leading[1] else (Role.HEADS,)
    if not changed or before.steps is None:
        return ()  # only a forward pass tells the heads from their size, or from the MLP
    lengths = {length for name in changed for length in before.own.tensors[name]}
    return (Role.HIDDEN,) if value in lengths else (Role.RATIO,) if value * before.width in lengths else ()


def _of_one_layer(old: Shape, new: Shape, value: int, other: int, has_company: bool) -> tuple[Role, ...]:
    if old[0] != new[0]:
        return (Role.CLASSES,) if old[0] == value else ()
    power = round(math.log(math.prod(new) / math.prod(old), other / value), 1)
    if power == 1 and len(old) == 3 and old[2] != new[2]:
        return (Role.PATCH,)  # of a signal
    if power == 1:
        return (Role.PIXELS, Role.CHANNELS) if old[1:] == (value,) else (Role.CHANNELS,)
    if power == 2:  # with a fixed number of patches, so does the image
        return (Role.PATCH, Role.IMAGE) if not has_company else (Role.PATCH,)
    return (Role.GRID,) if power < 0 else ()


def _of_a_table(rows: list[tuple[int, float]]) -> tuple[Role, ...]:
    """`rows` are the argument's values, each with the length of the table."""
    (value, length), *others = rows
    slopes = [(more - length) / (other - value) for other, more in others]
    if slopes[0] <= 0:
        return (Role.OTHER,)  # a stride
    if slopes[0] == slopes[-1] == 1 and 0 <= length - value <= _MOST_PREFIX:
        return (Role.TOKEN_COUNT, Role.PATCH_COUNT) if length == value else (Role.PATCH_COUNT,)
    if len(slopes) > 1 and math.isclose(*slopes, rel_tol=_NEARLY_LINEAR):
        return Role.IMAGE_HEIGHT, Role.IMAGE_WIDTH
    return (Role.GRID, Role.IMAGE) if 0 <= length - value**2 <= _MOST_PREFIX else (Role.IMAGE,)


def _held(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield "class", type(module).__name__
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING and isinstance(value, Tensor | int | float | str):
            yield name, value
        elif callable(value) and hasattr(value, "__name__"):
            yield name, value.__name__


def _lies_in(path: str, outside: Collection[str]) -> bool:
    return any(path == one or path.startswith(f"{one}.") for one in outside)


def _is_loose(name: str, value: Any, outside: Collection[str]) -> bool:
    """A number that the whole model keeps may belong to any of its parts."""
    return name in outside or not isinstance(value, Tensor)
