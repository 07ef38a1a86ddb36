"""Find how deep a model must be to do all that it does at its own depth, such as take in a token at block 8."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from traceback import walk_stack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.blueprint import REQUIRED
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import INDICES, Role
from vitspec.implementations.arguments.trials import attempt
from vitspec.implementations.family_sizes import CANONICAL_DEAL, suited
from vitspec.implementations.running.construction import Refusal, construct
from vitspec.implementations.running.observation import run
from vitspec.implementations.sizes import Size
from vitspec.locations import lines_in

Site = tuple[str, str, int]  # a torch function, and the user's file and line that call it
Calls = Mapping[Site, list[Any]]  # the arguments of each call, with shapes in place of tensors

_USUAL_DEPTH = 12  # supposed where the depth has no default
_DEEPEST = 64
_SEED = 0  # some shapes follow the data, and the depth that is locked must depend on no seed


def with_least_depth(calibration: Calibration) -> Calibration:
    """With a note if it has to be deeper than others, or if no depth was found that shows all."""
    trial, settings = calibration.trial, calibration.settings
    plan, size = trial.plan, trial.size
    if not trial.runs or not plan.varies({Role.DEPTH}):
        return calibration

    depth = _least_depth(plan, size, settings)
    if depth == 0:
        return calibration
    if depth is None:
        note = "No small model ran as it does at its default depth, so what only later blocks do was not looked at."
    else:
        note = f"It was built with at least {depth} blocks, since fewer leave out steps of the default depth."
        trial = attempt(replace(plan, least_depth=depth), size, settings)
    return replace(calibration, trial=trial, notes=(*calibration.notes, note))


def _least_depth(plan: Plan, probe: Size, settings: Settings) -> int | None:
    """0 if the drawn depth shows all, and None if none is found that does."""
    own_plan = _at_own_depth(plan)
    with_every_stage = suited(plan, probe, CANONICAL_DEAL, probe)
    for size in with_every_stage if plan.family.stages > 1 else [probe]:
        if own_plan.values(size) == plan.values(size):
            return 0
        if (own_calls := _calls(own_plan, size, settings)) is not None:
            break
    else:
        return None

    for depth in (0, *range(plan.sizes(size)[Role.DEPTH] + 1, _DEEPEST + 1)):
        calls = _calls(replace(plan, least_depth=depth), size, settings)
        if calls is None:
            continue
        if _shows_all(calls, own_calls):
            return depth
        if _count(calls) > _count(own_calls):  # it is deeper than by default already
            break
    return None


def _at_own_depth(plan: Plan) -> Plan:
    if plan.family.stages > 1:
        return replace(plan, least_depth=_DEEPEST)  # no stage is drawn deeper than its default
    slots = plan.blueprint.slots()
    defaults = [slots[path].default for path, role in plan.varied.items() if role is Role.DEPTH and slots[path].named]
    if any(default is REQUIRED or default is None for default in defaults):
        return plan.observing(depth=_USUAL_DEPTH)
    return plan.keeping({Role.DEPTH, *INDICES})


def _shows_all(calls: Calls, own_calls: Calls) -> bool:
    """Kinds of call are counted and not compared, since a constant or a shape may follow the depth."""
    for site, own in own_calls.items():
        kinds = len(set(own))
        differs_in_every_block = kinds > len(own) / 2  # then no depth but its own would have them all
        if len(set(calls.get(site, ()))) < (1 if differs_in_every_block else kinds):
            return False
    return True


def _count(calls: Calls) -> int:
    return sum(map(len, calls.values()))


def _calls(plan: Plan, size: Size, settings: Settings) -> Calls | None:
    """Of one forward pass. None if the model cannot be built or run."""
    with suppress(Refusal, OverLimit):
        made, log = construct(plan.blueprint, plan.values(size), _SEED, settings, quick=True), _CallLog()

        def logged(model: nn.Module, images: Tensor) -> Any:
            with log:
                return made.forward(model, images)

        outcome = run(replace(made, forward=logged), plan.input_shape(size), settings, _SEED)
        return None if isinstance(outcome, Exception) else log.calls
    return None


class _CallLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Site, list[Any]] = defaultdict(list)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for frame, number in walk_stack(inspect.currentframe()):
            if lines := lines_in(frame, number):
                code, line = lines[-1]
                site = getattr(func, "__name__", ""), code.co_filename, line
                self.calls[site].append(_described([*args, *kwargs.values()]))
                break
        return func(*args, **kwargs)


def _described(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return tuple(argument.shape)
    if isinstance(argument, list | tuple):
        return tuple(map(_described, argument))
    return repr(argument) if isinstance(argument, int | float | str | slice) else type(argument).__name__
