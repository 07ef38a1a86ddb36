"""Which grid a table of positions, or an index of offsets, was laid out for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from vitspec.numerics import largest, relative_error
from vitspec.recovery.recovered import Recovery
from vitspec.reference.parts import AttentionSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY

Offset = tuple[int, int]

_ALIKE = 10 * NEARLY  # a table may be made in float32, and several of its entries are added up here
_FEWEST_PATCHES = 6  # in fewer, any table fits some layout
_FEATURES = 64  # of a table, spread over its width, are enough to show its layout


@dataclass(frozen=True)
class GridLayout:
    """Entry n stands for row (n + shift) // columns, and column (n + shift) % columns."""

    columns: int
    shift: int = 0

    def places(self, count: int) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(count) + self.shift
        return numbers // self.columns, numbers % self.columns


@dataclass(frozen=True, eq=False)
class RelativeIndex:
    """The relative bias of one attention, as each pair of patches gets it."""

    bias: Tensor  # [heads, patches, patches]
    grid: tuple[int, int]
    of: str  # what has that grid
    location: Location | None
    is_met: bool  # every offset occurs; a window that is larger than the grid leaves some out


def relative_indices(parts: Recovery, weights: Mapping[str, Tensor]) -> Iterator[RelativeIndex]:
    """Yield the relative bias of each attention that has one on a grid, or in a window, of two axes."""
    for part in parts.parts:
        if not (part.start and part.start.has_grid and len(part.start.stream.grid) == 2):
            continue
        stream = part.start.stream
        location = part.reading.sites.get("relative_bias", part.location)
        for name, branch in part.branches:
            spec = branch.body
            if not isinstance(spec, AttentionSpec) or spec.pooling or spec.pools_heads:
                continue
            rows, columns = spec.windows.size if spec.windows else stream.grid
            of = "window" if spec.windows else "grid"
            if spec.offset_bias and spec.windows:
                table = parts.weights[f"{name}.offset_bias"].read(weights)
                bias = table[:, spec.windows.offsets()]
                yield RelativeIndex(bias, (rows, columns), of, location, is_met=bool(table.all()))
            elif spec.relative_bias:
                bias = parts.weights[f"{name}.logit_bias"].read(weights)[:, stream.prefix :, stream.prefix :]
                yield RelativeIndex(bias.nan_to_num(neginf=0), (rows, columns), of, location, is_met=True)


def table_layout(table: Tensor, grid: tuple[int, int], prefix: int) -> GridLayout | None:
    """Return the layout that a table [patches, width] shows: its own grid's if that fits, or None if none does.

    In a sin-cos table each feature follows the row alone or the column alone. If one follows `n // 2` where the grid
    has rows of 3 patches, the table is `Layout(columns=2)`: it was built with the two sides swapped.
    """
    if table.shape[1] > _FEATURES:
        stride = math.ceil(table.shape[1] / _FEATURES) | 1  # odd, so that it meets both sines and cosines
        table = table[:, ::stride]
    own, transposed = GridLayout(grid[1]), GridLayout(grid[0])
    if min(grid) < 2 or _is_alike(table, table[:1]):
        return None
    if _is_by_axis(table, own):
        return own
    if len(table) < _FEWEST_PATCHES:
        return None
    for layout in _other_layouts(grid, prefix):
        if _is_by_axis(table, layout):
            return layout
    for layout in (own, transposed):
        if _is_sum(table, layout):
            return layout
    for layout in (own, transposed):
        if _is_relative(table @ table.T, layout):  # as with Fourier features, which mix the two axes
            return layout
    return None


def index_layout(bias: Tensor, grid: tuple[int, int]) -> GridLayout | None:
    """Return the layout in which a bias [heads, patches, patches] depends on the offset alone, if there is one."""
    if min(grid) < 2:
        return None
    for layout in (GridLayout(grid[1]), GridLayout(grid[0])):
        if _is_relative(bias.movedim(0, -1), layout):
            return layout
    return None


def confused_offsets(bias: Tensor, grid: tuple[int, int], is_met: bool = True) -> tuple[Offset, Offset] | None:
    """Find two offsets that share an entry of the bias by accident.

    Entries are also shared by design: by distance, by buckets, or beyond a clip. All of those treat left as right and
    up as down, so that the mirror images of two such offsets share an entry too.
    """
    rows, columns = grid
    entries = {}
    for down in range(1 - rows, rows):
        for right in range(1 - columns, columns):
            query = max(down, 0) * columns + max(right, 0)
            key = max(-down, 0) * columns + max(-right, 0)
            entries[down, right] = bias[:, query, key]
    groups: dict[tuple[float, ...], list[Offset]] = {}
    for offset, entry in entries.items():
        if is_met or entry.any():
            groups.setdefault(tuple(entry.tolist()), []).append(offset)
    for group in groups.values():
        for first, second in pairwise(group):
            left_as_right = _is_alike(entries[first[0], -first[1]], entries[second[0], -second[1]])
            up_as_down = _is_alike(entries[-first[0], first[1]], entries[-second[0], second[1]])
            if not (left_as_right and up_as_down):
                return first, second
    return None


def _other_layouts(grid: tuple[int, int], prefix: int) -> Iterator[GridLayout]:
    """Yield the wrong layouts that a table may have, the likeliest first."""
    rows, columns = grid
    yield GridLayout(rows)
    if 0 < prefix < columns:
        yield GridLayout(columns, prefix)
        yield GridLayout(columns, -prefix)
    for length in range(2, rows * columns - 1):
        yield GridLayout(length)


def _is_alike(actual: Tensor, expected: Tensor) -> bool:
    """Tell whether two tensors agree. Unlike in `same`, the expected one is broadcast."""
    return relative_error(actual, expected) <= _ALIKE


def _is_by_axis(table: Tensor, layout: GridLayout) -> bool:
    """Tell whether each feature depends on the row alone or on the column alone. Entries shifted out do not count."""
    rows, columns = layout.places(len(table))
    most = _ALIKE * largest(table)
    inside = slice(max(-layout.shift, 0), len(table) - max(layout.shift, 0))
    table = table[inside]
    by_row = ((table - _firsts(table, rows[inside])).abs() <= most).all(0)
    by_column = ((table - _firsts(table, columns[inside])).abs() <= most).all(0)
    return bool((by_row | by_column).all() and not by_row.all() and not by_column.all())


def _is_sum(table: Tensor, layout: GridLayout) -> bool:
    """Tell whether each entry is the sum of a vector for its row and one for its column."""
    plane = table.unflatten(0, (-1, layout.columns))
    return _is_alike(plane[:, :1] + plane[:1] - plane[0, 0], plane)


def _is_relative(pairs: Tensor, layout: GridLayout) -> bool:
    """Tell whether what each pair of patches is given, [patches, patches, ...], depends on their offset alone."""
    rows, columns = layout.places(len(pairs))
    down, right = rows[:, None] - rows, columns[:, None] - columns
    offsets = (down * 2 * layout.columns + right).flatten()
    return _is_alike(_firsts(pairs.flatten(0, 1), offsets - offsets.min()), pairs.flatten(0, 1))


def _firsts(entries: Tensor, groups: Tensor) -> Tensor:
    """Replace each entry by the first one of its group."""
    first_of_group = torch.full((int(groups.max()) + 1,), len(groups))
    first_of_group = first_of_group.scatter_reduce(0, groups, torch.arange(len(groups)), "amin")
    return entries[first_of_group[groups]]
