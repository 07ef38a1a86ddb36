"""Which known map an operand holds. Whatever has only moved its elements becomes a step that is built from the grid.

Here each element is held to its place: a rearrangement that no such step makes breaks `shape.grid`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from vitspec.recovery.maps.ledger import NONE, Ledger
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Unrecognised, Violation
from vitspec.recovery.sources import Source
from vitspec.recovery.views import TensorView, scrambled_at
from vitspec.reference import parts as specs
from vitspec.reference.parts import Stream
from vitspec.results import Location, in_words
from vitspec.tracing.graph import Kind, Value

CLAUSE = "shape.grid"
TRANSPOSE = "Tokens [B, N, D] and a map [B, D, h, w] are a transposition apart: x.transpose(1, 2).reshape(B, D, h, w)."
MERGE = "Split each axis into (cells, size), bring the cells to the front, and join all the tokens of a cell."
_ALIGN = "Lay both out on the grid in the same way."


@dataclass(frozen=True, eq=False)
class Held:
    number: int  # of the map
    view: TensorView  # [tokens, channels], in the reference's order


def readings(ledger: Ledger, value: Value) -> Iterator[Held]:
    """For a step that does not say which axis holds the channels: each way to read its operand, the plainest first."""
    whole, problems, found = TensorView.whole(value), [], False
    number, token, channel = ledger.decode(whole)
    if (first := int(number.min())) == number.max() != NONE:
        stream, place = ledger[first], (token * ledger[first].width + channel).flatten()
        if len(place) == stream.tokens * stream.width and torch.bincount(place).max() == 1:
            found = True
            index = torch.empty_like(place).index_put((place,), whole.index.flatten())
            yield Held(first, TensorView((value,), index.view(stream.tokens, -1)))
    for axis in dict.fromkeys((value.tensor.ndim - 1, 1)) if value.tensor.ndim > 1 else ():
        index = whole.index.movedim(axis, -1)
        try:
            held = as_rows(ledger, TensorView((value,), index.reshape(-1, index.shape[-1])), index.shape[1:-1])
        except Unrecognised as problem:
            problems.append(problem)
        else:
            found = True
            yield held
    if not found:
        # With the wrong axis for the channels, a sound layout looks scrambled.
        is_sure = len(problems) == 1 or (problems and not isinstance(problems[0], Scrambled))
        raise problems[0] if is_sure else Unrecognised("a map in a layout that is not known", value.location)


class Scrambled(Violation):
    """An axis runs over both places and channels."""


def as_map(ledger: Ledger, view: TensorView) -> int:
    """For a step that takes [channels, *grid], in that order."""
    grid, number = view.shape[1:], ledger.decode(view[0])[0]
    if not ledger.start.has_grid or number.max() == NONE or len(grid) != len(ledger[int(number.max())].grid):
        raise Unrecognised("a step on a map, where the tokens' places are not known", view.location)
    if (
        any(side == 1 < own for side, own in zip(grid, ledger[int(number.max())].grid, strict=True))
        and math.prod(grid) > 1
    ):
        raise Unrecognised("a step along the sequence of tokens, and not on their grid", view.location)
    inside = (number != NONE).nonzero()
    before, after = inside.amin(0).tolist(), (torch.tensor(grid) - 1 - inside.amax(0)).tolist()
    box = tuple(slice(first, side - last) for first, side, last in zip(before, grid, after, strict=True))
    core = view[(slice(None), *box)]
    rows = TensorView(view.values, core.index.flatten(1).T)
    found = in_order(ledger, rows, core.shape[1:])
    if ledger[found].prefix or ledger[found].grid != core.shape[1:]:
        seen = f"A grid of {in_words(ledger[found].grid)} tokens is laid out as a map of {in_words(core.shape[1:])}."
        raise Violation(CLAUSE, seen, "Give the reshape the grid's own rows and columns.", moved_at(view))
    if core.shape == view.shape:
        return found
    fill = view.read()[:, number == NONE].unique().tolist()
    if fill not in ([0], [-math.inf]):
        raise Unrecognised("a map that is padded with something other than zeros", view.location)
    spec = specs.PadSpec(tuple(before), tuple(after), "zeros" if fill == [0] else "lowest")
    return ledger.add(spec, found, location=view.location)


def in_order(ledger: Ledger, view: TensorView, grid: Sequence[int] = ()) -> int:
    """The map that has the rows and the columns of `view` just as they are."""
    held = as_rows(ledger, view, grid)
    corner = view.index[0, 0]
    rows, columns = view.index[:, 0] - corner, view.index[0] - corner
    found_rows, found_columns = held.view.index[:, 0], held.view.index[0]
    if not torch.equal(found_rows - found_rows[0], rows):
        raise _out_of_place(ledger, view, grid)
    if torch.equal(found_columns - corner, columns):
        return held.number
    channels = (view.index[0][:, None] == found_columns).long().argmax(1)
    return ledger.add(_channels(channels), held.number, location=view.location)


def as_rows(ledger: Ledger, view: TensorView, grid: Sequence[int] = ()) -> Held:
    """For a step that takes each row of `view` for a token. `grid` is how the model lays the rows out, if it does."""
    number, token, channel = ledger.decode(view)
    if ledger.start.kept is not None and (number == NONE).all(1).any() and number.max() != NONE:
        return _restored(ledger, view, int(number.max()), token, channel)
    source, column = number.amax(0), channel.amax(0)
    if source.min() == NONE or (number == NONE).all(1).any():
        raise Unrecognised("tokens or channels that are joined by constants", view.location)
    is_steady = ((channel == column) | (channel == NONE)).all(0)
    if not ((number == source) | (number == NONE)).all():
        return _joined_tokens(ledger, view, number) if is_steady.all() else _spread(ledger, view, grid)
    pieces = []
    for one in dict.fromkeys(source.tolist()):
        own = (source == one).nonzero().flatten()
        if is_steady[own].all():
            pieces += [
                _from_one_map(ledger, view, one, token, some, column, grid) for some in _apart(ledger[one], token, own)
            ]
        else:
            pieces.append((_spread(ledger, view[:, own], grid).number, torch.arange(len(token)), own))
    numbers, orders, columns_of = zip(*pieces, strict=True)
    order = max(orders, key=len)
    if any(len(other) > 1 and not torch.equal(other, order) for other in orders):
        raise Violation(CLAUSE, "Maps are joined whose tokens lie at different places.", _ALIGN, moved_at(view))
    found = (
        numbers[0] if len(numbers) == 1 else ledger.add(specs.JoinSpec("channels"), *numbers, location=view.location)
    )
    return Held(found, view[order][:, torch.cat(columns_of)])


def moved_at(view: TensorView) -> Location | None:
    """Of the lines that have only moved elements since they were computed: the one that drops some, or the last."""
    value = view.values[-1]
    while (
        value.node and value.node.kind is Kind.MOVE and (earlier := [one for one in value.node.inputs if one.varying])
    ):
        if earlier[0].tensor.numel() > value.tensor.numel():
            return value.location
        value = earlier[0]
    return view.location


def _apart(stream: Stream, token: Tensor, columns: Tensor) -> list[Tensor]:
    """The columns that hold patches, and those in which one token of the prefix goes to every row."""
    is_shared = (token[:, columns].amax(0) < stream.prefix) & (token[:, columns] == token[:1, columns]).all(0)
    return sorted((one for one in (columns[~is_shared], columns[is_shared]) if len(one)), key=lambda one: int(one[0]))


def _from_one_map(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, columns: Tensor, channel: Tensor, grid: Sequence[int]
) -> tuple[int, Tensor, Tensor]:
    """The map that these columns hold, the row of each of its tokens, and the column of each of its channels."""
    token, channel = token[:, columns], channel[columns]
    if not (token == token[:, :1]).all():
        found, rows, order = _merged(ledger, view, number, token, channel)
        return found, rows, columns[order]
    found, rows = _chosen_tokens(ledger, view, number, token[:, 0], grid)
    channels, order = channel.sort(stable=True)
    if not torch.equal(channels, torch.arange(ledger[found].width)):
        found = ledger.add(_channels(channels), found, location=view.location)
    return found, rows, columns[order]


def _chosen_tokens(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, grid: Sequence[int]
) -> tuple[int, Tensor]:
    stream, location = ledger[number], moved_at(view)
    tokens, rows = token.sort(stable=True)
    if tokens[0] == tokens[-1]:
        tokens, rows = tokens[:1], rows[:1]
    if torch.equal(tokens, torch.arange(stream.tokens)):
        return number, rows
    if tokens[-1] < stream.prefix and tokens.diff().all():
        return ledger.add(specs.TakeSpec(tuple(tokens.tolist())), number, location=location), rows
    if tokens[0] < stream.prefix:
        if len(tokens) != stream.patches:
            raise Unrecognised("tokens that are picked out, or copied", location)
        lost = stream.patches - int((tokens >= stream.prefix).sum())
        seen = f"A class or register token is put on the grid, and {lost} of the patches left off it."
        raise Violation(CLAUSE, seen, "Take the prefix tokens off where they were joined.", location)
    number = ledger.add(specs.TakeSpec(), number, location=location) if stream.prefix else number
    tokens = tokens - stream.prefix
    if torch.equal(tokens, torch.arange(stream.patches)):
        return number, rows
    if not ledger.start.has_grid:
        raise Unrecognised("tokens that are picked out, or copied", location)
    return _repeated(ledger, number, token - stream.prefix, grid, location) or (
        _box(ledger, number, tokens, location),
        rows,
    )


def _repeated(
    ledger: Ledger, number: int, token: Tensor, grid: Sequence[int], location: Location | None
) -> tuple[int, Tensor] | None:
    """Upsampling by copies, row by row."""
    stream = ledger[number]
    factor = round((len(token) / stream.patches) ** (1 / len(stream.grid)))
    fine = tuple(side * factor for side in stream.grid)
    if factor < 2 or len(token) != math.prod(fine):
        return None
    if not torch.equal(token, cell_numbers(fine, (factor,) * len(fine))):
        if tuple(grid) != fine:
            return None
        seen = f"A map of {in_words(stream.grid)} is enlarged by copies that do not stay at their own places."
        raise Violation(CLAUSE, seen, "Repeat each row and column in place, with repeat_interleave.", location)
    return ledger.add(specs.ResampleSpec("nearest", fine), number, location=location), torch.arange(len(token))


def _box(ledger: Ledger, number: int, tokens: Tensor, location: Location | None) -> int:
    """A crop, or every n-th row and column."""
    grid = ledger[number].grid
    lines = [place.unique() for place in torch.unravel_index(tokens, grid)]
    steps = [line.diff().unique().tolist() or [1] for line in lines]
    if math.prod(map(len, lines)) != len(tokens) or not tokens.diff().all() or max(map(len, steps)) > 1:
        raise Unrecognised("tokens that are picked out, or copied", location)
    before = tuple(-int(line[0]) for line in lines)
    after = tuple(int(line[-1]) + 1 - side for line, side in zip(lines, grid, strict=True))
    if any(before + after):
        number = ledger.add(specs.PadSpec(before, after), number, location=location)
    if (stride := tuple(step[0] for step in steps)) == (ones := (1,) * len(grid)):
        return number
    spec = specs.MapPoolSpec("avg", tuple(map(len, lines)), ones, stride, (0,) * len(grid))
    return ledger.add(spec, number, location=location)


def _merged(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, channel: Tensor
) -> tuple[int, Tensor, Tensor]:
    """Each row holds several tokens side by side."""
    stream, location = ledger[number], moved_at(view)
    count, met = token.shape[1] // stream.width, token[token != NONE].unique()
    is_whole = token.shape[1] % stream.width == 0 and (torch.bincount(channel) == count).all()
    if not (is_whole and ledger.start.has_grid and len(token) > 0 and met[0] >= stream.prefix):
        raise Unrecognised("a layer that reads pieces of several tokens at once", location)
    if len(token) == 1 and count > 2 ** len(stream.grid):
        raise Unrecognised("a layer that reads all the tokens side by side", location)
    copies = int((token != NONE).sum()) // stream.width - len(met)
    if copies and len(met) < stream.patches:
        seen = f"The merger reads {copies} tokens twice, and never reads {stream.patches - len(met)} others."
        raise Violation(CLAUSE, seen, "Take each corner of a cell once.", location)
    if copies:
        raise Unrecognised("a merger whose cells overlap", location)
    if len(met) < stream.patches:
        seen = f"The merger never reads {stream.patches - len(met)} of the {in_words(stream.grid)} tokens."
        raise Violation(CLAUSE, seen, "Pad a grid that does not divide into cells, or refuse it.", location)
    patch = torch.where(token == NONE, NONE, token - stream.prefix)
    for cell in _cell_shapes(stream.grid, count):
        cells = torch.where(patch == NONE, NONE, cell_numbers(stream.grid, cell)[patch])
        slots = torch.where(patch == NONE, NONE, _slot_numbers(stream.grid, cell)[patch])
        is_by_cell = ((cells == cells.amax(1, keepdim=True)) & (slots == slots.amax(0)) | (patch == NONE)).all()
        if is_by_cell and len(token) == int(cells.max()) + 1:
            if (view.read()[(ledger.decode(view)[0] == NONE)] != 0).any():
                raise Unrecognised("a grid that is padded with something other than zeros", location)
            number = ledger.add(specs.TakeSpec(), number, location=location) if stream.prefix else number
            merged = ledger.add(specs.MergeSpec(cell), number, location=location)
            return merged, cells.amax(1).argsort(), (slots.amax(0) * stream.width + channel).argsort()
    places = (torch.unravel_index(one, stream.grid) for one in patch[0][patch[0] != NONE].unique()[:4])
    named = ", ".join(str(tuple(map(int, place))) for place in places)
    seen = (
        f"The merger does not join the tokens of one cell of the {in_words(stream.grid)} grid: the first has {named}."
    )
    raise Violation(CLAUSE, seen, MERGE, location)


def _cell_shapes(grid: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """Only the squarest: a plain reshape joins a run along one row, which is a cell of a kind too."""
    cells = [cell for cell in product(range(1, count + 1), repeat=len(grid)) if math.prod(cell) == count]
    return [cell for cell in cells if max(cell) == min(map(max, cells))]


def cell_numbers(grid: Sequence[int], cell: Sequence[int]) -> Tensor:
    """For each patch, row by row, the cell that it lies in."""
    number = torch.zeros(math.prod(grid), dtype=torch.long)
    for place, side, size in zip(torch.unravel_index(torch.arange(len(number)), tuple(grid)), grid, cell, strict=True):
        number = number * -(-side // size) + place // size
    return number


def _slot_numbers(grid: Sequence[int], cell: Sequence[int]) -> Tensor:
    """For each patch, its place within its cell."""
    number = torch.zeros(math.prod(grid), dtype=torch.long)
    for place, size in zip(torch.unravel_index(torch.arange(len(number)), tuple(grid)), cell, strict=True):
        number = number * size + place % size
    return number


def _spread(ledger: Ledger, view: TensorView, grid: Sequence[int]) -> Held:
    """A column holds different channels in different rows: a token is dealt out over several, or they are scrambled."""
    number, token, channel = ledger.decode(view)
    source, (count, width) = int(number.max()), view.shape
    stream, location = ledger[source], moved_at(view)
    if number.min() != source or not ledger.start.has_grid or (token == token[:1]).all():
        raise Unrecognised("a layer that reads across tokens", location)
    if not (token == token[:, :1]).all():
        home = ledger.homes.get(source)
        if width != stream.width and len(grid) != len(stream.grid):
            raise Unrecognised("a layer that reads pieces of several tokens at once", location)
        seen = "Tokens and features are scrambled: one place of the map holds pieces of several tokens."
        raise Scrambled(CLAUSE, seen, TRANSPOSE, (home and scrambled_at(home, view.values[-1])) or location)
    if len(grid) != len(stream.grid):
        grid = [side * round((count / stream.patches) ** (1 / len(stream.grid))) for side in stream.grid]
    cell = tuple(fine // coarse for fine, coarse in zip(grid, stream.grid, strict=True))
    if math.prod(cell) * width != stream.width or math.prod(grid) != count or token.min() < stream.prefix:
        raise Unrecognised("a layer that reads only part of a token", location)
    if not torch.equal(token[:, 0] - stream.prefix, cell_numbers(grid, cell)):
        seen = f"The features of a token are dealt out to other places than its own {in_words(cell)} cell."
        raise Violation(CLAUSE, seen, "Bring each axis of the cell next to its axis of the grid first.", location)
    slots, new = _slot_numbers(grid, cell)[:, None], torch.arange(width)
    for by_channel, expected in ((True, new * math.prod(cell) + slots), (False, slots * width + new)):
        if torch.equal(channel, expected):
            source = ledger.add(specs.TakeSpec(), source, location=location) if stream.prefix else source
            return Held(ledger.add(specs.SpreadSpec(cell, by_channel), source, location=location), view)
    raise Unrecognised("features that are dealt out over a cell in an unusual order", location)


def _joined_tokens(ledger: Ledger, view: TensorView, number: Tensor) -> Held:
    """Prefix tokens and patches that have gone different ways."""
    if not (number == number[:, :1]).all():
        raise Unrecognised("a layer that reads pieces of several maps at once", view.location)
    parts = [as_rows(ledger, view[number[:, 0] == one]) for one in dict.fromkeys(number[:, 0].tolist())]
    *prefix, patches = sorted(parts, key=lambda held: ledger[held.number].patches > 0)
    is_alike = all(torch.equal(held.view.index[0].argsort(), patches.view.index[0].argsort()) for held in prefix)
    if not is_alike or any(ledger[held.number].patches for held in prefix):
        raise Unrecognised("several maps that are joined into one sequence", view.location)
    joined = ledger.add(specs.JoinSpec("tokens"), *(held.number for held in (*prefix, patches)), location=view.location)
    return Held(joined, TensorView(view.values, torch.cat([held.view.index for held in (*prefix, patches)])))


def _restored(ledger: Ledger, view: TensorView, number: int, token: Tensor, channel: Tensor) -> Held:
    """The kept patches among copies of a mask token."""
    kept, stream, location = ledger.start.kept, ledger[number], moved_at(view)
    assert kept is not None
    rows, is_blank = token[:, 0], token[:, 0] == NONE
    is_prefix = ~is_blank & (rows < stream.prefix)
    filler = expand(view.values[0], view.index[is_blank])
    is_whole = (token == token[:, :1]).all() and (channel[~is_blank] == torch.arange(stream.width)).all()
    is_one_token = all((piece.index == piece.index[:1]).all() for piece in filler.pieces) and filler.fixed is None
    if not (is_whole and is_one_token and int((~is_prefix).sum()) == kept.numel() and len(view.values) == 1):
        raise Unrecognised("tokens that are joined by others", location)
    expected = torch.where(kept.flatten(), kept.flatten().cumsum(0) - 1 + stream.prefix, NONE)
    if not torch.equal(rows[~is_prefix], expected):
        seen = f"{int((rows[~is_prefix] != expected).sum())} of the {kept.numel()} places get another token back."
        raise Violation(
            CLAUSE, seen, "Restore with the inverse of the shuffle: ids_shuffle.argsort(1).", _drawn_at(view)
        )
    if int(is_prefix.sum()) != stream.prefix:
        number = ledger.add(specs.TakeSpec(), number, location=location)
    sources = {"token": filler.map(lambda index: index[0]), "kept": Source.constant(kept.flatten().double())}
    restored = ledger.add(specs.RestoreSpec(tuple(kept.shape)), number, location=location, **sources)
    order = torch.cat([is_prefix.nonzero().flatten()[rows[is_prefix].argsort()], (~is_prefix).nonzero().flatten()])
    return Held(restored, view[order])


def _drawn_at(view: TensorView) -> Location | None:
    """The line that moves the tokens by a random index."""
    pending = list(view.values)
    while pending:
        if (node := pending.pop().node) and node.kind is Kind.MOVE:
            if any(one.random and not one.varying for one in node.inputs):
                return node.location
            pending += [one for one in node.inputs if one.varying]
    return view.location


def _out_of_place(ledger: Ledger, view: TensorView, grid: Sequence[int]) -> Unrecognised:
    if not ledger.start.has_grid:
        return Unrecognised("tokens that change their order", moved_at(view))
    if not grid:
        return Violation(CLAUSE, "Maps are combined whose tokens lie at different places.", _ALIGN, moved_at(view))
    token = ledger.decode(view[:, 0])[1].view(tuple(grid))
    is_transposed = (token.permute(*reversed(range(len(grid)))).flatten().diff() == 1).all()
    how = "with its rows and columns swapped" if is_transposed else "in another order than that of their places"
    seen = f"The tokens are laid out on the {in_words(grid)} map {how}."
    return Violation(CLAUSE, seen, "Lay them out in the order in which they were taken from the grid.", moved_at(view))


def _channels(channels: Tensor) -> specs.ChannelsSpec:
    firsts = [0, *((channels.diff() != 1).nonzero().flatten() + 1).tolist()]
    lengths = (end - first for first, end in zip(firsts, [*firsts[1:], len(channels)], strict=True))
    return specs.ChannelsSpec(tuple(int(channels[first]) for first in firsts), tuple(lengths))


def laid(value: Value) -> TensorView:
    """A map [1, channels, *grid] without its batch axis."""
    if len(value.tensor) != 1:
        raise Unrecognised("a step on several maps of one image at once", value.location)
    return TensorView((value,), element_numbers(value)[0])
