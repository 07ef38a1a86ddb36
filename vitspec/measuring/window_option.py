"""Whether an argument that is named as the size of a window changes anything."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vitspec.implementations.arguments.family import with_side
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signature import REQUIRED, Path
from vitspec.implementations.arguments.switches import unset_block_lists, window_arguments
from vitspec.implementations.arguments.vocabulary import is_list
from vitspec.measuring.builds import Builds, Changes
from vitspec.measuring.case import ModelCase
from vitspec.measuring.options import acts_alike
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.measurements import Tiles

SIDES = (2, 4, 48)  # the last is for a window that is counted in pixels
_GRIDS = ((8, 8), (12, 12), (14, 14))  # one of them suits a window that is fixed in the code
_DEEP = 12  # blocks, of which only the late ones may have windows


@dataclass(frozen=True)
class WindowTrial:
    name: str
    has_effect: bool | None  # None if no grid could be found that would show it
    case: str = ""


def window_trials(builds: Builds) -> Iterator[WindowTrial]:
    """Build the model with several windows for each such argument, and compare what it holds and computes."""
    if builds.model.built.borrowed:
        return
    for path in window_arguments(builds.implementation.plan):
        trial = WindowTrial(path[-1], None)
        for grid in _GRIDS:
            models = _with_windows(builds, path, {}, grid=grid)
            if not any(models) or len(models) < 2:
                continue
            if _differ(models):
                trial = WindowTrial(path[-1], True)
            elif models[0] and _holds_several_windows(models[0]):
                trial = WindowTrial(path[-1], _acts_beside_another(builds, path, grid), models[0].built.call)
            break
        yield trial


def _with_windows(builds: Builds, path: Path, beside: Changes, **sizes: Any) -> list[ModelCase | None]:
    """Build and run the model at each of `SIDES` that it does not refuse, until one differs in its tensors.

    None stands for a crash.
    """
    plan = builds.implementation.plan
    present = plan.values(builds.draw.size).get(path, plan.signature.slots()[path].default)
    models: list[ModelCase | None] = []
    for side in SIDES:
        try:
            model = builds.changed({**beside, path: with_side(present, side) if is_list(present) else side}, **sizes)
            model.as_built(model.batch)
        except Crash as crash:
            if not crash.is_refusal:
                models.append(None)
            continue
        models.append(model)
        if models[0] and _shapes(models[0]) != _shapes(model):
            break
    return models


def _shapes(model: ModelCase) -> list[Any]:
    return [tensor.shape for tensor in model.contents.tensors.values()]


def _differ(models: list[ModelCase | None]) -> bool:
    """Tell whether some of these builds run, and not all run alike."""
    running = [model for model in models if model]
    return bool(running) and (
        len(running) < len(models) or not all(acts_alike(running[0], other) for other in running[1:])
    )


def _holds_several_windows(model: ModelCase) -> bool:
    tiles = model.recovery.measured(Tiles)
    return bool(tiles) and max(tiles[0].grid) > SIDES[1]


def _acts_beside_another(builds: Builds, path: Path, grid: tuple[int, int]) -> bool:
    """Tell whether it acts in a deep model, or once a flag, a list of blocks or a number that is off is changed."""
    plan = builds.implementation.plan
    others: list[dict[Path, Any]] = [{}, *({switch: value} for switch, value in builds.switches)]
    others += [{other: blocks} for other, blocks in unset_block_lists(plan).items()]
    for other, slot in plan.signature.slots().items():
        is_off = slot.default is None or (slot.default is not REQUIRED and repr(slot.default) in ("0", "-1"))
        if is_off and other != path and plan.roles.get(other) in (None, Role.SHIFT):
            others += [{other: 2}, {other: [0]}]
    for beside in others:
        with suppress(Unverified):
            models = _with_windows(builds, path, beside, grid=grid, depth=builds.draw.size.depth if beside else _DEEP)
            if _differ(models):
                return True
    return False
