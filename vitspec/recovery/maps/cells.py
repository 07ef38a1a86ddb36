"""Steps that trade places for channels: a cell's tokens joined into one, or one token dealt out over a cell."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.maps.held import HeldMap, moved_at
from vitspec.recovery.maps.ledger import NONE, Ledger
from vitspec.recovery.reading import Faulty, Unrecognised
from vitspec.recovery.views import TensorView, scrambled_at
from vitspec.reference import parts as specs


def merged_cells(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, channel: Tensor
) -> tuple[int, Tensor, Tensor]:
    """Read rows that hold several tokens side by side as a merger of cells.

    Returns the number of the merged map, the row of each of its tokens, and the column of each of its channels.
    """
    stream, location = ledger[number], moved_at(view)
    count, met = token.shape[1] // stream.width, token[token != NONE].unique()
    is_whole = token.shape[1] % stream.width == 0 and (torch.bincount(channel) == count).all()
    if not (is_whole and ledger.start.has_grid and len(token) > 0 and met[0] >= stream.prefix):
        raise Unrecognised("a layer that reads pieces of several tokens at once", location)
    if len(token) == 1 and count > 2 ** len(stream.grid):
        raise Unrecognised("a layer that reads all the tokens side by side", location)
    copies = int((token != NONE).sum()) // stream.width - len(met)
    if len(met) < stream.patches:
        raise Faulty(faults.WrongMerger(location, stream.grid, copies, stream.patches - len(met)))
    if copies:
        raise Unrecognised("a merger whose cells overlap", location)
    patch = torch.where(token == NONE, NONE, token - stream.prefix)
    for cell in _cell_shapes(stream.grid, count):
        cells = torch.where(patch == NONE, NONE, cell_numbers(stream.grid, cell)[patch])
        slots = torch.where(patch == NONE, NONE, _slot_numbers(stream.grid, cell)[patch])
        is_by_cell = ((cells == cells.amax(1, keepdim=True)) & (slots == slots.amax(0)) | (patch == NONE)).all()
        if is_by_cell and len(token) == int(cells.max()) + 1:
            if (view.read()[(ledger.decode(view)[0] == NONE)] != 0).any():
                raise Unrecognised("a grid that is padded with something other than zeros", location)
            number = ledger.patches_of(number, location)
            merged = ledger.add(specs.MergeSpec(cell), number, location=location)
            return merged, cells.amax(1).argsort(), (slots.amax(0) * stream.width + channel).argsort()
    places = []
    for joined in patch[0][patch[0] != NONE].unique()[:4]:
        places.append(tuple(map(int, torch.unravel_index(joined, stream.grid))))
    raise Faulty(faults.WrongMerger(location, stream.grid, read_twice=0, unread=0, first=tuple(places)))


def spread_cells(ledger: Ledger, view: TensorView, grid: Sequence[int]) -> HeldMap:
    """Read columns that hold different channels in different rows: each token is dealt out over a cell."""
    number, token, channel = ledger.decode(view)
    source, (count, width) = int(number.max()), view.shape
    stream, location = ledger[source], moved_at(view)
    if number.min() != source or not ledger.start.has_grid or (token == token[:1]).all():
        raise Unrecognised("a layer that reads across tokens", location)
    if not (token == token[:, :1]).all():
        home = ledger.homes.get(source)
        if width != stream.width and len(grid) != len(stream.grid):
            raise Unrecognised("a layer that reads pieces of several tokens at once", location)
        location = (home and scrambled_at(home, view.values[-1])) or location
        raise Faulty(faults.Misplaced(location, faults.Move.TOKENS_TO_MAP))
    if len(grid) != len(stream.grid):
        grid = [side * round((count / stream.patches) ** (1 / len(stream.grid))) for side in stream.grid]
    cell = tuple(fine // coarse for fine, coarse in zip(grid, stream.grid, strict=True))
    if math.prod(cell) * width != stream.width or math.prod(grid) != count or token.min() < stream.prefix:
        raise Unrecognised("a layer that reads only part of a token", location)
    if not torch.equal(token[:, 0] - stream.prefix, cell_numbers(grid, cell)):
        raise Faulty(faults.Misplaced(location, faults.Move.SPREAD, cell))
    slots, new = _slot_numbers(grid, cell)[:, None], torch.arange(width)
    for by_channel, expected in ((True, new * math.prod(cell) + slots), (False, slots * width + new)):
        if torch.equal(channel, expected):
            source = ledger.patches_of(source, location)
            return HeldMap(ledger.add(specs.SpreadSpec(cell, by_channel), source, location=location), view)
    raise Unrecognised("features that are dealt out over a cell in an unusual order", location)


def cell_numbers(grid: Sequence[int], cell: Sequence[int]) -> Tensor:
    """Number the cell that each patch lies in, row by row."""
    number = torch.zeros(math.prod(grid), dtype=torch.long)
    for place, side, size in zip(torch.unravel_index(torch.arange(len(number)), tuple(grid)), grid, cell, strict=True):
        number = number * -(-side // size) + place // size
    return number


def _slot_numbers(grid: Sequence[int], cell: Sequence[int]) -> Tensor:
    """Number the place of each patch within its cell."""
    number = torch.zeros(math.prod(grid), dtype=torch.long)
    for place, size in zip(torch.unravel_index(torch.arange(len(number)), tuple(grid)), cell, strict=True):
        number = number * size + place % size
    return number


def _cell_shapes(grid: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """List only the squarest cells of `count` tokens: a plain reshape joins a run in one row, a cell of a kind too."""
    cells = [cell for cell in product(range(1, count + 1), repeat=len(grid)) if math.prod(cell) == count]
    return [cell for cell in cells if max(cell) == min(map(max, cells))]
