"""What becomes of the positions when a model is given an image of another size."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds, LeftOut
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.parts.patches import Resampled
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.spellings import respell
from vitspec.recovery.views import NEARLY, same
from vitspec.recovery.walk import recover
from vitspec.reference.parts import PadSpec, ResampleSpec, StemSpec
from vitspec.results import Location
from vitspec.tracing.graph import Value
from vitspec.tracing.numbering import numbered

TABLE = "token_embed.positions"
FAR_OFF = -100.0  # what the prefix rows of a ramp hold


def read_at(model: ModelCase, size: tuple[int, int]) -> Recovery | None:
    """None if the model refuses that size. The blocks are read only if they hold positions."""
    try:
        if model.is_small:  # first as its user would, as in `ModelCase.prime`; a refusal is cheaper there too
            model.as_built(1, size=size)
        trace = model.record(model.images(1, size=size), "at another size", split=True)
    except Crash:
        return None
    return recover(
        respell(trace), embedding_only=not any(one.rotary or one.relative_bias for one in model.recovery.attentions)
    )


def crash_at(model: ModelCase, patch: tuple[int, ...], grid: tuple[int, ...]) -> Crash | None:
    try:
        model.as_built(1 + bool(model.crash_alone), size=(grid[0] * patch[0], grid[1] * patch[1]))
    except Crash as crash:
        return crash
    return None


def takes_other_counts(model: ModelCase) -> bool:
    """Whether it runs on some other number of patches than its own."""
    return model.study(_takes_other_counts)


def with_own_table(builds: Builds) -> ModelCase:
    """The small model, with as many patches as the constructor gives by default."""
    with suppress(Crash, LeftOut):
        if grid := builds.implementation.own_grid:
            return builds.changed(grid=grid)
    return builds.model


def _takes_other_counts(model: ModelCase) -> bool:
    tiles = model.recovery.one(Tiles)
    if len(tiles.grid) != 2 or tiles.is_stem or model.recovery.has_layout:
        return False  # which sizes suit such a model is not plain
    rows, columns = tiles.grid
    grids = [(rows + 1, columns + 1), (2 * rows, 2 * columns), (min(rows, columns) + 2,) * 2, (max(rows - 1, 1),) * 2]
    others = [grid for grid in grids if grid[0] * grid[1] not in (1, rows * columns)]
    return any(crash_at(model, tiles.size, grid) is None for grid in others[:: 1 if model.is_small else 3])


def is_resized(other: Recovery) -> bool:
    first = other.parts[0]
    resizes = isinstance(first.spec, StemSpec) and any(
        isinstance(one, ResampleSpec | PadSpec) for one in first.spec.graph.steps
    )
    return resizes or isinstance(first.unknown, Resampled)


def table(model: ModelCase, recovery: Recovery) -> Tensor:
    return recovery.weights[TABLE].read(model.weights)


def prefix_tokens(model: ModelCase, recovery: Recovery) -> Tensor:
    """With their positions: a row that is split off the table looks like a part of the token."""
    tokens = recovery.weights["token_embed.prefix"].read(model.weights)
    return tokens + table(model, recovery)[: len(tokens)]


def ramps(model: ModelCase, other: Recovery, grid: tuple[int, int]) -> Iterator[Tensor]:
    """What the model makes of a table that holds each patch's row, and then of one that holds its column.

    Each is [that axis, the other axis, width]. There are none if the table is computed anew for each grid.
    """
    whole, own, resized = model.architecture, model.recovery.weights[TABLE], other.weights[TABLE]
    if len(own.names) != 1 or resized.names != own.names:
        return
    (name,), prefix = own.names, whole.prefix_tokens
    # At its own size a table may be resampled too, which must then leave each element as it is.
    entries = own.read(model.weights | {name: numbered(model.weights[name].shape, first=0)})[prefix:]
    is_whole = own.is_plain or model.weights[name].numel() <= entries.numel() + prefix * whole.width
    is_rearranged = same(entries, entries.round(), NEARLY) and len(entries.unique()) == entries.numel()
    if own.fixed is not None or not (is_whole and is_rearranged):
        return
    rows, columns = torch.meshgrid(*(torch.arange(side, dtype=torch.float64) for side in whole.grid), indexing="ij")
    for axis, ramp in enumerate((rows, columns)):
        probe = torch.full_like(model.weights[name], FAR_OFF)
        probe.put_(entries.round().long(), ramp.reshape(-1, 1).expand(-1, whole.width).contiguous())
        yield resized.read(model.weights | {name: probe})[prefix:].unflatten(0, grid).movedim(axis, 0)


def resampled_at(other: Recovery) -> Location | None:
    computed = (piece.origin.location for piece in other.weights[TABLE].pieces if isinstance(piece.origin, Value))
    return next(computed, None) or other.sites.get("positions")
