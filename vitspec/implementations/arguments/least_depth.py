"""Find how deep a model must be to do all that it does at its own depth, such as take in a token at block 8."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from vitspec.errors import OverLimit
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.calls import Calls, calls_by_line
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import INDICES, Role
from vitspec.implementations.arguments.signature import REQUIRED
from vitspec.implementations.arguments.trials import Builder, attempt
from vitspec.implementations.family_sizes import CANONICAL_DEAL, suited
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.implementations.sizes import Size

_USUAL_DEPTH = 12  # supposed where the depth has no default
_DEEPEST = 64


def with_least_depth(calibration: Calibration) -> Calibration:
    """Give the plan the fewest blocks that show all. Add a note if that is more than usual, or if none was found."""
    trial = calibration.trial
    plan, size = trial.plan, trial.size
    if not trial.runs or not plan.varies({Role.DEPTH}):
        return calibration

    depth = _least_depth(plan, size, trial.builder)
    if depth == 0:
        return calibration
    if depth is None:
        note = "No small model ran as it does at its default depth, so what only later blocks do was not looked at."
    else:
        note = f"It was built with at least {depth} blocks, since fewer leave out steps of the default depth."
        trial = attempt(replace(plan, least_depth=depth), size, trial.builder)
    return replace(calibration, trial=trial, notes=(*calibration.notes, note))


def _least_depth(plan: ArgumentPlan, probe: Size, builder: Builder) -> int | None:
    """Compare ever deeper models with a narrow one of the default depth, until one makes every kind of its calls.

    Return 0 if the drawn depth does, and None if no depth is found that does.
    """
    own_plan = _at_own_depth(plan)
    sizes = [probe]
    if plan.family.stages > 1:
        sizes = list(suited(plan, probe, CANONICAL_DEAL, probe))  # which have every stage
    for size in sizes:
        if own_plan.values(size) == plan.values(size):
            return 0
        own_calls = _calls(own_plan, size, builder)
        if own_calls is not None:
            break
    else:
        return None

    for depth in (0, *range(plan.sizes(size)[Role.DEPTH] + 1, _DEEPEST + 1)):
        calls = _calls(replace(plan, least_depth=depth), size, builder)
        if calls is None:
            continue
        if _shows_all(calls, own_calls):
            return depth
        if _count(calls) > _count(own_calls):  # it is deeper than by default already
            break
    return None


def _at_own_depth(plan: ArgumentPlan) -> ArgumentPlan:
    if plan.family.stages > 1:
        return replace(plan, least_depth=_DEEPEST)  # no stage is drawn deeper than its default
    slots = plan.signature.slots()
    for path in plan.varied_as(Role.DEPTH):
        slot = slots[path]
        if slot.named and (slot.default is REQUIRED or slot.default is None):
            return plan.observing(depth=_USUAL_DEPTH)
    return plan.keeping({Role.DEPTH, *INDICES})


def _shows_all(calls: Calls, own_calls: Calls) -> bool:
    """Tell whether each line makes as many kinds of call as at the default depth.

    The kinds are counted and not compared, since a constant or a shape may follow the depth.
    """
    for site, own in own_calls.items():
        needed = len(set(own))
        if needed > len(own) / 2:  # it differs in every block, so no depth but its own would have them all
            needed = 1
        if len(set(calls.get(site, ()))) < needed:
            return False
    return True


def _count(calls: Calls) -> int:
    return sum(map(len, calls.values()))


def _calls(plan: ArgumentPlan, size: Size, builder: Builder) -> Calls | None:
    """List the arguments of each call, by line. Return None if the model cannot be built or run."""
    try:
        return calls_by_line(plan, size, builder, lambda call: _described(call.arguments))
    except (ConstructorRefusal, OverLimit):
        return None


def _described(argument: Any) -> Any:
    """Reduce an argument to what tells kinds of call apart: a shape, a constant or a type."""
    if isinstance(argument, Tensor):
        return tuple(argument.shape)
    if isinstance(argument, list | tuple):
        return tuple(map(_described, argument))
    if isinstance(argument, int | float | str | slice):
        return repr(argument)
    return type(argument).__name__
