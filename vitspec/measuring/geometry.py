"""Which grid a table of positions, or an index of offsets, was laid out for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from vitspec.recovery.recovered import Recovery
from vitspec.reference.parts import AttentionSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY

Offset = tuple[int, int]

_FEWEST_PATCHES = 6  # in fewer, any table fits some layout
_FEATURES = 64  # of a table, spread over its width, are enough to show its layout


@dataclass(frozen=True)
class Layout:
    """Entry n stands for row (n + shift) // columns, and column (n + shift) % columns."""

    columns: int
    shift: int = 0

    def places(self, count: int) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(count) + self.shift
        return numbers // self.columns, numbers % self.columns


@dataclass(frozen=True, eq=False)
class RelativeIndex:
    bias: Tensor  # [heads, patches, patches]
    grid: tuple[int, int]
    of: str  # what has that grid
    location: Location | None
    is_met: bool  # every offset occurs; a window that is larger than the grid leaves some out


def relative_indices(parts: Recovery, weights: Mapping[str, Tensor]) -> Iterator[RelativeIndex]:
    """Of each attention with a relative bias on a grid or in a window of two axes."""
    for part in (part for part in parts.parts if part.start and part.start.has_grid):
        assert part.start is not None
        location, stream = part.reading.sites.get("relative_bias", part.location), part.start.stream
        for name, spec in ((name, branch.body) for name, branch in part.branches):
            if not isinstance(spec, AttentionSpec) or len(stream.grid) != 2 or spec.pooling:
                continue
            rows, columns = spec.windows.size if spec.windows else stream.grid
            if spec.offset_bias and spec.windows:
                table = parts.weights[f"{name}.offset_bias"].read(weights)
                yield RelativeIndex(
                    table[:, spec.windows.offsets()], (rows, columns), "window", location, bool(table.all())
                )
            elif spec.relative_bias:
                bias = parts.weights[f"{name}.logit_bias"].read(weights)[:, stream.prefix :, stream.prefix :]
                yield RelativeIndex(
                    bias.nan_to_num(neginf=0), (rows, columns), "window" if spec.windows else "grid", location, True
                )


def table_layout(table: Tensor, grid: tuple[int, int], prefix: int) -> Layout | None:
    """The layout that a table [patches, width] shows, its own grid's if that fits. None if it shows no grid at all."""
    table = table[:, :: -(-table.shape[1] // _FEATURES) | 1] if table.shape[1] > _FEATURES else table
    own, transposed = Layout(grid[1]), Layout(grid[0])
    if min(grid) < 2 or _is_alike(table, table[:1]):
        return None
    if _is_by_axis(table, own):
        return own
    if len(table) < _FEWEST_PATCHES:
        return None
    if other := next((one for one in _other_layouts(grid, prefix) if _is_by_axis(table, one)), None):
        return other
    # Sums of a row's vector and a column's, and features that mix the two axes, as Fourier features do.
    fits = [one for one in (own, transposed) if _is_sum(table, one)]
    return next(iter(fits or [one for one in (own, transposed) if _is_relative(table @ table.T, one)]), None)


def index_layout(bias: Tensor, grid: tuple[int, int]) -> Layout | None:
    """The same for a bias [heads, patches, patches]: the layout in which it depends on the offset alone."""
    layouts = (Layout(grid[1]), Layout(grid[0])) if min(grid) > 1 else ()
    return next((one for one in layouts if _is_relative(bias.movedim(0, -1), one)), None)


def confused_offsets(bias: Tensor, grid: tuple[int, int], is_met: bool = True) -> tuple[Offset, Offset] | None:
    """Two offsets that share an entry by accident.

    Entries are also shared by design: by distance, by buckets, or beyond a clip. All of those treat left as right and
    up as down, so that the mirror images of two such offsets share an entry too.
    """
    rows, columns = grid
    entries = {
        (down, right): bias[:, max(down, 0) * columns + max(right, 0), max(-down, 0) * columns + max(-right, 0)]
        for down in range(1 - rows, rows)
        for right in range(1 - columns, columns)
    }
    groups: dict[tuple[float, ...], list[Offset]] = {}
    for offset, entry in entries.items():
        if is_met or entry.any():
            groups.setdefault(tuple(entry.tolist()), []).append(offset)
    for first, second in (pair for group in groups.values() for pair in pairwise(group)):
        mirrored = (((a * first[0], b * first[1]), (a * second[0], b * second[1])) for a, b in ((1, -1), (-1, 1)))
        if not all(_is_alike(entries[one], entries[other]) for one, other in mirrored):
            return first, second
    return None


def _other_layouts(grid: tuple[int, int], prefix: int) -> Iterator[Layout]:
    yield Layout(grid[0])
    yield from (Layout(grid[1], shift) for shift in (prefix, -prefix) if 0 < prefix < grid[1])
    yield from map(Layout, range(2, grid[0] * grid[1] - 1))


def _is_alike(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).abs() <= 10 * NEARLY * expected.abs().max()).all())


def _is_by_axis(table: Tensor, layout: Layout) -> bool:
    """Whether each feature depends on the row alone or on the column alone. Entries shifted out do not count."""
    places = layout.places(len(table))
    inside = slice(max(-layout.shift, 0), len(table) - max(layout.shift, 0))
    table, most = table[inside], 10 * NEARLY * table.abs().max()
    rows, columns = (((table - _firsts(table, place[inside])).abs() <= most).all(0) for place in places)
    return bool((rows | columns).all() and not rows.all() and not columns.all())


def _is_sum(table: Tensor, layout: Layout) -> bool:
    plane = table.unflatten(0, (-1, layout.columns))
    return _is_alike(plane[:, :1] + plane[:1] - plane[0, 0], plane)


def _is_relative(pairs: Tensor, layout: Layout) -> bool:
    """Whether what is given for each pair of patches, [patches, patches, ...], depends on their offset alone."""
    rows, columns = (place[:, None] - place for place in layout.places(len(pairs)))
    offsets = (rows * 2 * layout.columns + columns).flatten()
    return _is_alike(_firsts(pairs.flatten(0, 1), offsets - offsets.min()), pairs.flatten(0, 1))


def _firsts(entries: Tensor, groups: Tensor) -> Tensor:
    """For each entry, the first one of its group."""
    numbers = torch.arange(len(groups))
    return entries[torch.full((int(groups.max()) + 1,), len(groups)).scatter_reduce(0, groups, numbers, "amin")[groups]]
