"""List what each line of a model calls in one forward pass, so that builds of two sizes can be compared."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from traceback import walk_stack
from typing import Any

from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.trials import Builder
from vitspec.implementations.running.observation import CallWatcher, TorchCall, run
from vitspec.implementations.sizes import Size
from vitspec.locations import lines_in
from vitspec.tracing.lines import logging_lines

Site = tuple[str, str, int]  # a torch function, and the user's file and line that call it
Calls = Mapping[Site, list[Any]]

_SEED = 0  # some calls follow the data, and the size that is locked must depend on no seed


def calls_by_line(
    plan: ArgumentPlan, size: Size, builder: Builder, describe: Callable[[TorchCall], Any]
) -> Calls | None:
    """List what `describe` says of each call, if not None. Return None after a crash; raise as `builder.build` does."""
    calls: dict[Site, list[Any]] = defaultdict(list)

    def note(call: TorchCall) -> None:
        description = describe(call)
        if description is None:
            return
        for frame, number in walk_stack(inspect.currentframe()):
            lines = lines_in(frame, number)
            if lines:
                code, line = lines[-1]
                calls[call.name, code.co_filename, line].append(description)
                return

    builder = builder.with_settings(seed=_SEED)
    with logging_lines(None):  # no rule looks at this model, so its lines do not count as run
        made = builder.build(plan.signature, plan.values(size), quick=True)
        outcome = run(made, plan.input_shape(size), builder.settings, _SEED, watcher=CallWatcher(note))
    return None if isinstance(outcome, Exception) else calls
