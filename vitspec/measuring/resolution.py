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
from vitspec.reference.parts import PadSpec, ResampleSpec, StemSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Value
from vitspec.tracing.numbering import numbered

TABLE = "token_embed.positions"
ONE_SIZE = "It takes one image size."
FAR_OFF = -100.0  # what the prefix rows of a ramp hold


def read_at(model: ModelCase, size: tuple[int, int]) -> Recovery | None:
    """Read the model on an image of that size, or return None if it refuses it.

    The blocks are read only if they hold positions.
    """
    try:
        model.as_built(1, size=size)  # first as its user would, as in `ModelCase.prime`
        trace = model.record(model.in_float64(model.images(1, size=size), "at another size"), split=True)
    except Crash:
        return None
    in_blocks = any(attention.rotary or attention.relative_bias for attention in model.recovery.attentions)
    return model.read(respell(trace), embedding_only=not in_blocks)


def crash_at(model: ModelCase, patch: tuple[int, ...], grid: Sequence[int]) -> Crash | None:
    """Run the model on a grid of such patches, and return its crash if there is one."""
    try:
        model.as_built(2 if model.crash_alone else 1, size=(grid[0] * patch[0], grid[1] * patch[1]))
    except Crash as crash:
        return crash
    return None


def require_other_counts(model: ModelCase) -> None:
    """Raise NotApplicable unless the model is made for any grid: it runs on some other number of patches."""
    tiles = model.recovery.one(Tiles)
    if len(tiles.grid) != 2:
        raise NotApplicable("Its patches lie on no grid of rows and columns.")
    if tiles.is_stem or model.recovery.has_layout:
        raise NotApplicable("With a stem, windows, stages or masking, it is not made for every grid.")
    if not model.study(takes_other_counts):
        raise NotApplicable(ONE_SIZE)


def with_own_table(builds: Builds) -> ModelCase:
    """Build the small model with as many patches as the constructor gives by default, if that can be done."""
    with suppress(Crash, TooLarge):
        grid = builds.implementation.own_grid
        if grid:
            return builds.changed(grid=grid)
    return builds.model


def takes_other_counts(model: ModelCase) -> bool:
    """Tell whether a model with a grid of rows and columns runs on some other number of patches than its own."""
    tiles = model.recovery.one(Tiles)
    rows, columns = tiles.grid
    larger, smaller = min(rows, columns) + 2, max(rows - 1, 1)
    grids = [(rows + 1, columns + 1), (2 * rows, 2 * columns), (larger, larger), (smaller, smaller)]
    others = [grid for grid in grids if grid[0] * grid[1] not in (1, rows * columns)]
    return any(crash_at(model, tiles.size, grid) is None for grid in others)


def other_image_size(model: ModelCase) -> tuple[int, ...] | None:
    """Return the shape of an image with other sides than its own that the model takes, or None if none is found."""
    own, tiles = model.built.input_shape, model.recovery.measured(Tiles)
    if not tiles or len(tiles[0].grid) != 2 or len(own) != 3:
        return None
    rows, columns = tiles[0].grid
    for grid in ((rows + 2, columns + 1), (rows + 2, columns + 2), (2 * rows, 2 * columns)):
        if crash_at(model, tiles[0].size, grid) is None:
            return own[0], grid[0] * tiles[0].size[0], grid[1] * tiles[0].size[1]
    return None


def is_resized(other: Recovery) -> bool:
    """Tell whether the image is resized or padded before it is cut into patches."""
    first = other.parts[0]
    steps = first.spec.graph.steps if isinstance(first.spec, StemSpec) else ()
    return any(isinstance(step, ResampleSpec | PadSpec) for step in steps) or isinstance(first.unknown, Resampled)


def table(model: ModelCase, recovery: Recovery) -> Tensor:
    return recovery.weights[TABLE].read(model.weights)


def prefix_tokens(model: ModelCase, recovery: Recovery) -> Tensor:
    """Return the prefix tokens plus their positions: a row that is split off the table looks like part of one."""
    tokens = recovery.weights["token_embed.prefix"].read(model.weights)
    return tokens + table(model, recovery)[: len(tokens)]


def ramps(model: ModelCase, other: Recovery, grid: tuple[int, int]) -> Iterator[Tensor]:
    """Yield what the model makes on `grid` of a table that holds each patch's row, and then of one with its column.

    Each is [that axis, the other axis, width]. A table that is resampled in 2-D stays level along the other axis:

        0 0 0               0.0 0.0                  0.0 0.0
        1 1 1    becomes    0.5 0.5    and not       0.0 1.0
                            1.0 1.0                  1.0 1.0

    There are none if the table is computed anew for each grid.
    """
    whole, own, resized = model.whole, model.recovery.weights[TABLE], other.weights[TABLE]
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
    """Find the line that computes the table for another size, or else the one that adds it."""
    computed = [piece.origin.location for piece in other.weights[TABLE].pieces if isinstance(piece.origin, Value)]
    if computed and computed[0]:
        return computed[0]
    return other.sites.get("positions")
