"""Build an implementation at the sizes of another model, as far as its arguments reach."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vitspec.implementations.arguments.blueprint import REQUIRED
from vitspec.implementations.arguments.plan import Pair, Plan
from vitspec.implementations.arguments.vocabulary import GRID, IMAGE, PATCH, SIDES, Role
from vitspec.results import in_words

WIDTH, MLP_WIDTH = "width", "MLP width"
# Each kind of size, and the arguments that can set it.
KINDS: Mapping[str, set[Role]] = {
    "image size": IMAGE | GRID | {Role.FRAMES},
    "patch size": PATCH | {Role.TUBELET},
    "number of channels": {Role.CHANNELS},
    WIDTH: {Role.WIDTH},
    "number of heads": {Role.HEADS, Role.HEAD_SIZE, Role.INNER},
    "depth": {Role.DEPTH, Role.CHOSEN_BLOCKS, Role.TAPS, Role.STAGE_COUNT},
    MLP_WIDTH: {Role.HIDDEN, Role.RATIO},
    "number of classes": {Role.CLASSES},
    "window size": {Role.WINDOW, Role.SHIFT},
    "decoder's size": SIDES,
}


@dataclass(frozen=True)
class Sizes:
    """As measured, in the first block. None stands for one that was not."""

    image: Pair | None = None
    patch: Pair | None = None
    channels: int | None = None
    width: int | None = None
    heads: int | None = None
    head_size: int | None = None
    depth: int | None = None
    hidden: int | None = None
    classes: int | None = None


@dataclass(frozen=True)
class SizeArguments:
    kinds: frozenset[str]  # that a constructor's arguments set
    required: frozenset[str]  # those without a default
    defaults: Mapping[str, Any]  # where its signature tells


def size_arguments(plan: Plan) -> SizeArguments:
    return SizeArguments(kinds_taken(plan), kinds_taken(plan.keeping(set(Role))), _default_sizes(plan))


def kinds_taken(plan: Plan) -> frozenset[str]:
    return frozenset(kind for kind, roles in KINDS.items() if plan.varies(roles))


def _default_sizes(plan: Plan) -> dict[str, Any]:
    slots, held = plan.blueprint.slots(), plan.keeping(set(Role)).held
    known = {role: slots[path].default for path, role in plan.roles.items() if slots[path].named}
    known = {role: value for role, value in known.items() if value is not REQUIRED and value is not None}
    sizes = {
        "image size": held.image and in_words(held.image),
        "patch size": held.patch and in_words(held.patch),
        "number of channels": held.channels,
        WIDTH: held.width,
        "number of heads": held.heads,
        "depth": held.depth or known.get(Role.DEPTH),
        MLP_WIDTH: known.get(Role.HIDDEN),
        "number of classes": known.get(Role.CLASSES),
        "window size": held.window,
    }
    return {kind: size for kind, size in sizes.items() if size is not None}


def plans(plan: Plan, free: Collection[str], sizes: Sizes | None) -> Iterator[tuple[Plan, bool]]:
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
    plan = plan.observing(**reached)
    ratio = sizes.hidden / sizes.width if sizes.hidden and sizes.width else None
    values = {
        Role.HIDDEN: sizes.hidden,
        Role.RATIO: int(ratio) if ratio and ratio.is_integer() else ratio,
        Role.CLASSES: sizes.classes,
    }
    given = {path: value for path, role in plan.varied.items() if (value := values.get(role))}
    return replace(plan, given={**plan.given, **given})
