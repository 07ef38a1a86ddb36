"""What becomes of the positions when a model is given an image of another size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds, TooLarge
from vitspec.measuring.case import ModelCase
from vitspec.numerics import same
from vitspec.outcome import Crash, NotApplicable
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.parts.patches import Resampled
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.spellings import respell
from vitspec.recovery.walk import recover
from vitspec.reference.parts import PadSpec, ResampleSpec, StemSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Value
from vitspec.tracing.numbering import numbered

TABLE = "token_embed.positions"
ONE_SIZE = "It takes one image size."
FAR_OFF = -100.0  # what the prefix rows of a ramp hold


def read_at(model: ModelCase, size: tuple[int, int]) -> Recovery | None:
    """None if the model refuses that size. The blocks are read only if they hold positions."""
    try:
        model.as_built(1, size=size)  # first as its user would, as in `ModelCase.prime`
        trace = model.record(model.in_float64(model.images(1, size=size), "at another size"), split=True)
    except Crash:
        return None
    return recover(
        respell(trace), embedding_only=not any(one.rotary or one.relative_bias for one in model.recovery.attentions)
    )


def crash_at(model: ModelCase, patch: tuple[int, ...], grid: Sequence[int]) -> Crash | None:
    try:
        model.as_built(1 + bool(model.crash_alone), size=(grid[0] * patch[0], grid[1] * patch[1]))
    except Crash as crash:
        return crash
    return None


def require_other_counts(model: ModelCase) -> None:
    """Raises NotApplicable unless the model is made for any grid: it runs on some other number of patches."""
    tiles = model.recovery.one(Tiles)
    if len(tiles.grid) != 2:
        raise NotApplicable("Its patches lie on no grid of rows and columns.")
    if tiles.is_stem or model.recovery.has_layout:
        raise NotApplicable("With a stem, windows, stages or masking, it is not made for every grid.")
    if not model.study(takes_other_counts):
        raise NotApplicable(ONE_SIZE)


def with_own_table(builds: Builds) -> ModelCase:
    """The small model, with as many patches as the constructor gives by default."""
    with suppress(Crash, TooLarge):
        if grid := builds.implementation.own_grid:
            return builds.changed(grid=grid)
    return builds.model


def takes_other_counts(model: ModelCase) -> bool:
    """Whether a model with a grid of rows and columns runs on some other number of patches than its own."""
    tiles = model.recovery.one(Tiles)
    rows, columns = tiles.grid
    grids = [(rows + 1, columns + 1), (2 * rows, 2 * columns), (min(rows, columns) + 2,) * 2, (max(rows - 1, 1),) * 2]
    others = [grid for grid in grids if grid[0] * grid[1] not in (1, rows * columns)]
    return any(crash_at(model, tiles.size, grid) is None for grid in others)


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
