"""Build an implementation at the sizes of another model, as far as its arguments reach."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from vitspec.implementations.arguments.blueprint import REQUIRED
from vitspec.implementations.arguments.held import Held
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, SIDES, Role
from vitspec.results import size_in_words


class SizeKind(Enum):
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


@dataclass(frozen=True)
class Sizes(Held):
    """As measured, in the first block. None stands for one that was not."""

    hidden: int | None = None
    classes: int | None = None


@dataclass(frozen=True)
class SizeArguments:
    kinds: frozenset[SizeKind]  # that a constructor's arguments set
    required: frozenset[SizeKind]  # those without a default
    defaults: Mapping[SizeKind, Any]  # where its signature tells


def size_arguments(plan: Plan) -> SizeArguments:
    return SizeArguments(kinds_taken(plan), kinds_taken(plan.keeping(set(Role))), _default_sizes(plan))


def kinds_taken(plan: Plan) -> frozenset[SizeKind]:
    return frozenset(kind for kind, roles in KINDS.items() if plan.varies(roles))


def _default_sizes(plan: Plan) -> dict[SizeKind, Any]:
    slots, held = plan.blueprint.slots(), plan.keeping(set(Role)).held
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


def plans(plan: Plan, free: Collection[SizeKind], sizes: Sizes | None) -> Iterator[tuple[Plan, bool]]:
    """With every size but the `free` kinds at its default, and each with whether it follows `sizes`."""
    plan = plan.keeping({role for kind, roles in KINDS.items() if kind not in free for role in roles})
    can_follow = not plan.family.staged  # one number cannot set a list of stages
    alike = _at(plan, sizes) if sizes and can_follow else plan
    if sizes and sizes.image and not plan.has(IMAGE | GRID):  # its image is then only a guess among those it takes
        yield alike.observing(image=sizes.image), can_follow
    yield alike, can_follow or sizes is None
    if alike is not plan:
        yield plan, False


def _at(plan: Plan, sizes: Sizes) -> Plan:
    held = {
        "image": IMAGE | GRID,
        "patch": PATCH,
        "channels": {Role.CHANNELS, Role.CHW, Role.HWC},
        "width": {Role.WIDTH},
        "heads": {Role.HEADS},
        "head_size": {Role.HEAD_SIZE},
        "depth": {Role.DEPTH},
    }
    reached = {name: size for name, roles in held.items() if plan.varies(roles) and (size := getattr(sizes, name))}
    if "depth" in reached and not plan.keeping({Role.DEPTH}).varies({Role.DEPTH}):
        reached["depth"] = max(reached["depth"], plan.least_depth)  # or its later blocks would not be compared
    plan = plan.observing(**reached)
    ratio = sizes.hidden / sizes.width if sizes.hidden and sizes.width else None
    values = {
        Role.HIDDEN: sizes.hidden,
        Role.RATIO: int(ratio) if ratio and ratio.is_integer() else ratio,
        Role.CLASSES: sizes.classes,
    }
    given = {path: value for path, role in plan.varied.items() if (value := values.get(role))}
    return replace(plan, given={**plan.given, **given})
