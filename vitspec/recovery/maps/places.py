"""Which known map an operand holds. Whatever has only moved its elements becomes a step that is built from the grid.

Here each element is held to its place: a rearrangement that no such step makes is a fault.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.maps.cells import merged_cells, spread_cells
from vitspec.recovery.maps.held import HeldMap, moved_at
from vitspec.recovery.maps.ledger import NONE, Ledger
from vitspec.recovery.maps.picks import chosen_tokens, restored_tokens
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Faulty, Unrecognised
from vitspec.recovery.views import TensorView
from vitspec.reference import parts as specs
from vitspec.reference.parts import Stream
from vitspec.tracing.graph import Value


def readings(ledger: Ledger, value: Value) -> Iterator[HeldMap]:
    """Yield each way to read an operand whose step does not say which axis holds the channels, the plainest first."""
    whole, problems, found = TensorView.whole(value), [], False
    number, token, channel = ledger.decode(whole)
    first = int(number.min())
    if first == number.max() != NONE:
        stream, place = ledger[first], (token * ledger[first].width + channel).flatten()
        if len(place) == stream.tokens * stream.width and torch.bincount(place).max() == 1:
            found = True
            index = torch.empty_like(place).index_put((place,), whole.index.flatten())
            yield HeldMap(first, TensorView((value,), index.view(stream.tokens, -1)))
    channel_axes = []
    if value.ndim > 1:
        channel_axes.append(value.ndim - 1)
    if value.ndim > 2:
        channel_axes.append(1)
    for axis in channel_axes:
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
        is_sure = len(problems) == 1 or (problems and not _is_scrambled(problems[0]))
        raise problems[0] if is_sure else Unrecognised("a map in a layout that is not known", value.location)


def _is_scrambled(problem: Unrecognised) -> bool:
    """Tell whether the problem is an axis that runs over both places and channels."""
    fault = problem.fault if isinstance(problem, Faulty) else None
    return isinstance(fault, faults.Misplaced) and fault.how is faults.Move.TOKENS_TO_MAP


def as_map(ledger: Ledger, view: TensorView) -> int:
    """Return the number of the map that a step takes as [channels, *grid], in that order."""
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
        raise Faulty(faults.WrongSides(moved_at(view), ledger[found].grid, tuple(core.shape[1:])))
    if core.shape == view.shape:
        return found
    fill = view.read()[:, number == NONE].unique().tolist()
    if fill not in ([0], [-math.inf]):
        raise Unrecognised("a map that is padded with something other than zeros", view.location)
    spec = specs.PadSpec(tuple(before), tuple(after), "zeros" if fill == [0] else "lowest")
    return ledger.add(spec, found, location=view.location)


def in_order(ledger: Ledger, view: TensorView, grid: Sequence[int] = ()) -> int:
    """Return the number of the map that has the rows and the columns of `view` just as they are."""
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


def as_rows(ledger: Ledger, view: TensorView, grid: Sequence[int] = ()) -> HeldMap:
    """Find the map of which a step takes each row of `view` for a token.

    Each element is traced to its map, its token and its channel. Rows that hold several tokens are a merger, rows of
    constants are prefix or mask tokens, and columns from several maps are a join. Each becomes a step in the ledger.
    `grid` is how the model lays the rows out, if it does.
    """
    number, token, channel = ledger.decode(view)
    if ledger.start.kept is not None and (number == NONE).all(1).any() and number.max() != NONE:
        return restored_tokens(ledger, view, int(number.max()), token, channel)
    is_new = (number == NONE).all(1)
    if is_new.any() and not is_new.all():
        joined = _with_prefix(ledger, view, is_new)
        if joined:
            return joined
    source, column = number.amax(0), channel.amax(0)
    if source.min() == NONE or (number == NONE).all(1).any():
        raise Unrecognised("tokens or channels that are joined by constants", view.location)
    is_steady = ((channel == column) | (channel == NONE)).all(0)
    if not ((number == source) | (number == NONE)).all():
        return _joined_tokens(ledger, view, number) if is_steady.all() else spread_cells(ledger, view, grid)
    pieces = []
    for origin in dict.fromkeys(source.tolist()):
        own = (source == origin).nonzero().flatten()
        if is_steady[own].all():
            for columns in _apart(ledger[origin], token, own):
                pieces.append(_from_one_map(ledger, view, origin, token, columns, column, grid))
        else:
            pieces.append((spread_cells(ledger, view[:, own], grid).number, torch.arange(len(token)), own))
    numbers, orders, columns_of = zip(*pieces, strict=True)
    order = max(orders, key=len)
    if any(len(other) > 1 and not torch.equal(other, order) for other in orders):
        raise Faulty(faults.Misplaced(moved_at(view), faults.Move.JOINED))
    found = numbers[0]
    if len(numbers) > 1:
        found = ledger.add(specs.JoinSpec("channels"), *numbers, location=view.location)
    return HeldMap(found, view[order][:, torch.cat(columns_of)])


def _with_prefix(ledger: Ledger, view: TensorView, is_new: Tensor) -> HeldMap | None:
    """Read learned tokens that join the patches of a stream which has had no prefix."""
    if ledger.start.stream.prefix or len(view.values) > 1 or not ledger.is_between_blocks:
        return None
    patches = as_rows(ledger, view[~is_new])
    columns = (view[~is_new].index[0].argsort())[patches.view.index[0].argsort().argsort()]
    rows = view.index[is_new][:, columns]
    tokens = expand(view.values[0], rows)
    if ledger[patches.number].prefix or not tokens.is_plain or not ledger.reading.is_learned(tokens):
        return None
    number = ledger.add(specs.PrefixSpec(len(rows)), patches.number, location=view.location, prefix=tokens)
    return HeldMap(number, TensorView(view.values, torch.cat([rows, patches.view.index])))


def _apart(stream: Stream, token: Tensor, columns: Tensor) -> list[Tensor]:
    """Part the columns that hold patches from those in which one token of the prefix goes to every row."""
    is_shared = (token[:, columns].amax(0) < stream.prefix) & (token[:, columns] == token[:1, columns]).all(0)
    groups = [group for group in (columns[~is_shared], columns[is_shared]) if len(group)]
    return sorted(groups, key=lambda group: int(group[0]))


def _from_one_map(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, columns: Tensor, channel: Tensor, grid: Sequence[int]
) -> tuple[int, Tensor, Tensor]:
    """Return the map that these columns hold, the row of each of its tokens, and the column of each channel."""
    token, channel = token[:, columns], channel[columns]
    if not (token == token[:, :1]).all():
        found, rows, order = merged_cells(ledger, view, number, token, channel)
        return found, rows, columns[order]
    found, rows = chosen_tokens(ledger, view, number, token[:, 0], grid)
    channels, order = channel.sort(stable=True)
    if not torch.equal(channels, torch.arange(ledger[found].width)):
        found = ledger.add(_channels(channels), found, location=view.location)
    return found, rows, columns[order]


def _joined_tokens(ledger: Ledger, view: TensorView, number: Tensor) -> HeldMap:
    """Read prefix tokens and patches that have gone different ways, and are joined again."""
    if not (number == number[:, :1]).all():
        raise Unrecognised("a layer that reads pieces of several maps at once", view.location)
    parts = [as_rows(ledger, view[number[:, 0] == origin]) for origin in dict.fromkeys(number[:, 0].tolist())]
    *prefix, patches = sorted(parts, key=lambda held: ledger[held.number].patches > 0)
    is_alike = all(torch.equal(held.view.index[0].argsort(), patches.view.index[0].argsort()) for held in prefix)
    if not is_alike or any(ledger[held.number].patches for held in prefix):
        raise Unrecognised("several maps that are joined into one sequence", view.location)
    joined = ledger.add(specs.JoinSpec("tokens"), *(held.number for held in (*prefix, patches)), location=view.location)
    return HeldMap(joined, TensorView(view.values, torch.cat([held.view.index for held in (*prefix, patches)])))


def _out_of_place(ledger: Ledger, view: TensorView, grid: Sequence[int]) -> Unrecognised:
    if not ledger.start.has_grid:
        return Unrecognised("tokens that change their order", moved_at(view))
    if not grid:
        return Faulty(faults.Misplaced(moved_at(view), faults.Move.COMBINED))
    token = ledger.decode(view[:, 0])[1].view(tuple(grid))
    is_transposed = (token.permute(*reversed(range(len(grid)))).flatten().diff() == 1).all()
    how = faults.Move.TRANSPOSED if is_transposed else faults.Move.REORDERED
    return Faulty(faults.Misplaced(moved_at(view), how, tuple(grid)))


def _channels(channels: Tensor) -> specs.ChannelsSpec:
    firsts = [0, *((channels.diff() != 1).nonzero().flatten() + 1).tolist()]
    lengths = (end - first for first, end in zip(firsts, [*firsts[1:], len(channels)], strict=True))
    return specs.ChannelsSpec(tuple(int(channels[first]) for first in firsts), tuple(lengths))


def laid(value: Value) -> TensorView:
    """Return a map [1, channels, *grid] without its batch axis."""
    if value.shape[0] != 1:
        raise Unrecognised("a step on several maps of one image at once", value.location)
    return TensorView((value,), element_numbers(value)[0])
