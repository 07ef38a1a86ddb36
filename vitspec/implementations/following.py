"""Build an implementation at the sizes of another model, as far as its arguments reach."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from vitspec.implementations.arguments.held import FixedSizes
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, SIDES, Role
from vitspec.implementations.arguments.signature import REQUIRED
from vitspec.results import size_in_words


class SizeKind(Enum):
    """A size that two models can share, in the words of a message. Arguments of several roles can set it."""

    IMAGE = "image size"
    PATCH = "patch size"
    CHANNELS = "number of channels"
    WIDTH = "width"
    HEADS = "number of heads"
    DEPTH = "depth"
    MLP = "MLP width"
    CLASSES = "number of classes"
    WINDOW = "window size"
    DECODER = "decoder's size"


# The arguments that can set each.
KINDS: Mapping[SizeKind, set[Role]] = {
    SizeKind.IMAGE: IMAGE | GRID | {Role.FRAMES},
    SizeKind.PATCH: PATCH | {Role.TUBELET},
    SizeKind.CHANNELS: {Role.CHANNELS},
    SizeKind.WIDTH: {Role.WIDTH},
    SizeKind.HEADS: {Role.HEADS, Role.HEAD_SIZE, Role.INNER},
    SizeKind.DEPTH: {Role.DEPTH, Role.CHOSEN_BLOCKS, Role.TAPS, Role.STAGE_COUNT},
    SizeKind.MLP: {Role.HIDDEN, Role.RATIO},
    SizeKind.CLASSES: {Role.CLASSES},
    SizeKind.WINDOW: {Role.WINDOW, Role.SHIFT},
    SizeKind.DECODER: SIDES,
}
# The arguments that follow each size which a plan holds.
_HELD_BY = {
    "image": IMAGE | GRID,
    "patch": PATCH,
    "channels": {Role.CHANNELS, Role.CHW, Role.HWC},
    "width": {Role.WIDTH},
    "heads": {Role.HEADS},
    "head_size": {Role.HEAD_SIZE},
    "depth": {Role.DEPTH},
}


@dataclass(frozen=True)
class MeasuredSizes(FixedSizes):
    """The sizes of a model as measured in its first block. None stands for one that was not."""

    hidden: int | None = None
    classes: int | None = None


@dataclass(frozen=True)
class SizeArguments:
    """The sizes that a constructor can be asked for."""

    kinds: frozenset[SizeKind]  # that a constructor's arguments set
    required: frozenset[SizeKind]  # those without a default
    defaults: Mapping[SizeKind, Any]  # where its signature tells


def size_arguments(plan: ArgumentPlan) -> SizeArguments:
    return SizeArguments(kinds_taken(plan), kinds_taken(plan.keeping(set(Role))), _default_sizes(plan))


def kinds_taken(plan: ArgumentPlan) -> frozenset[SizeKind]:
    """Return the kinds of size that some argument follows."""
    return frozenset(kind for kind, roles in KINDS.items() if plan.varies(roles))


def _default_sizes(plan: ArgumentPlan) -> dict[SizeKind, Any]:
    slots, held = plan.signature.slots(), plan.keeping(set(Role)).held
    known = {role: slots[path].default for path, role in plan.roles.items() if slots[path].named}
    known = {role: value for role, value in known.items() if value is not REQUIRED and value is not None}
    sizes = {
        SizeKind.IMAGE: held.image and size_in_words(held.image),
        SizeKind.PATCH: held.patch and size_in_words(held.patch),
        SizeKind.CHANNELS: held.channels,
        SizeKind.WIDTH: held.width,
        SizeKind.HEADS: held.heads,
        SizeKind.DEPTH: held.depth or known.get(Role.DEPTH),
        SizeKind.MLP: known.get(Role.HIDDEN),
        SizeKind.CLASSES: known.get(Role.CLASSES),
        SizeKind.WINDOW: held.window,
    }
    return {kind: size for kind, size in sizes.items() if size is not None}


def plans(
    plan: ArgumentPlan, free: Collection[SizeKind], sizes: MeasuredSizes | None
) -> Iterator[tuple[ArgumentPlan, bool]]:
    """Yield plans with every size but the `free` kinds at its default, each with whether it follows `sizes`."""
    for kind, roles in KINDS.items():
        if kind not in free:
            plan = plan.keeping(roles)
    if sizes is None:
        yield plan, True
        return
    can_follow = not plan.family.staged  # one number cannot set a list of stages
    alike = _at(plan, sizes) if can_follow else plan
    if sizes.image and not plan.has(IMAGE | GRID):  # its image is then only a guess among those it takes
        yield alike.observing(image=sizes.image), can_follow
    if can_follow:
        yield alike, True
    yield plan, False


def _at(plan: ArgumentPlan, sizes: MeasuredSizes) -> ArgumentPlan:
    """Hold each size that an argument reaches at what was measured on the other model."""
    reached = {}
    for name, roles in _HELD_BY.items():
        if plan.varies(roles) and getattr(sizes, name):
            reached[name] = getattr(sizes, name)
    if "depth" in reached and not plan.keeping({Role.DEPTH}).varies({Role.DEPTH}):
        reached["depth"] = max(reached["depth"], plan.least_depth)  # or its later blocks would not be compared

    values: dict[Role, Any] = {Role.HIDDEN: sizes.hidden, Role.CLASSES: sizes.classes}
    if sizes.hidden and sizes.width:
        ratio = sizes.hidden / sizes.width
        values[Role.RATIO] = int(ratio) if ratio.is_integer() else ratio
    given = {path: values[role] for path, role in plan.varied.items() if values.get(role)}
    return replace(plan.observing(**reached), given={**plan.given, **given})
