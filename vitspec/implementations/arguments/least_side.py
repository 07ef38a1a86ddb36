"""Find how many patches a side a model needs to show itself, as one does that keeps each query's 32 best keys.

On fewer tokens it crashes, or else it keeps them all, and would pass for an ordinary attention.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.errors import OverLimit
from vitspec.implementations.arguments.calls import Site, calls_by_line
from vitspec.implementations.arguments.roles import GRID, IMAGE
from vitspec.implementations.arguments.trials import Trial, attempt
from vitspec.implementations.family_sizes import is_guesswork
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.implementations.running.observation import TorchCall
from vitspec.implementations.sizes import MINIMAL
from vitspec.tracing.watcher import first_result

_LARGE_SIDES = (17, 14)  # over 256 patches, or else ViT-B/16's, at which a table of fixed length may end
_ORDERING = {"topk", "kthvalue", "sort", "argsort", "msort"}


def with_least_side(trial: Trial) -> Trial:
    """Keep the plan's grids above those that are merely too small. Any other crash stays the model's fault."""
    plan = trial.plan
    if not plan.varies(IMAGE | GRID) or plan.held.image or plan.held.grid or is_guesswork(plan):
        return trial
    with suppress(ConstructorRefusal, OverLimit):
        side = _least_side(trial)
        if side:
            larger = attempt(replace(plan, least_side=side), trial.size, trial.builder)
            if larger.runs:
                return larger
    return trial


def _least_side(trial: Trial) -> int:
    """Find the first side on which the model runs, and discards what it does on a large grid. Return 0 if any will do.

    It must run on the next side too. A size that is hard-coded, or that has to divide, gives no two in a row.
    """
    for large in _LARGE_SIDES:
        with suppress(ConstructorRefusal):
            wanted = _discards(trial, large)
            if wanted is not None:
                break
    else:
        return 0

    has_too_small = False
    for side in range(MINIMAL.grid[0], large + 1):
        try:
            found = _discards(trial, side)
        except ConstructorRefusal:  # which no drawn size gets past
            continue
        if found is not None and wanted <= found:
            return side if has_too_small and _discards(trial, side + 1) is not None else 0
        has_too_small = True
    return 0


def _discards(trial: Trial, side: int) -> set[Site] | None:
    """List the lines that leave something out once numbers have been ranked. Return None if the model crashes."""
    has_ranked = False

    def name_if_it_discards(call: TorchCall) -> str | None:
        nonlocal has_ranked
        has_ranked = has_ranked or call.bare_name in _ORDERING
        return call.name if has_ranked and _leaves_out(call) else None

    calls = calls_by_line(trial.plan, replace(trial.size, grid=(side, side)), trial.builder, name_if_it_discards)
    return None if calls is None else set(calls)


def _leaves_out(call: TorchCall) -> bool:
    """Tell whether a call takes a part of a tensor, or makes a mask that is neither all true nor all false."""
    result = first_result(call.result)
    if result is None:
        return False
    if result.dtype == torch.bool:
        return bool(result.any() and not result.all())
    takes = call.bare_name in ("topk", "getitem", "narrow") and call.args and isinstance(call.args[0], Tensor)
    return bool(takes) and result.numel() < call.args[0].numel()
