"""From who attends to whom, to the windows that the reference would build from the grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.measurements import Windowed
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.views import TensorView, labels_of
from vitspec.reference.parts.attention_steps import AttentionSizes
from vitspec.reference.windows import PADDING, Windows
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Value, between

UNKNOWN_SLOT = -1
_MOST_CANDIDATES = 256  # ways to pad and shift that give the same groups of tokens


@dataclass(frozen=True, eq=False)
class WindowLayout:
    """The model's pairs of a query and a key, [tokens, keys], in the terms of the reference's windows."""

    windows: Windows
    query_slots: Tensor  # [tokens]
    key_slots: Tensor  # [tokens, keys]; UNKNOWN_SLOT outside the query's window, and for padding whose place is open
    rows: Tensor  # [windows, slots]: the model's row, a token or padding, in each slot; PADDING if it has none

    @classmethod
    def whole(cls, sizes: AttentionSizes) -> "WindowLayout":
        """Return the layout of the patches in an attention without windows."""
        queries, keys = torch.arange(sizes.window_queries.patches), torch.arange(sizes.window_keys.patches)
        return cls(Windows.plain(sizes.window_queries.grid), queries, keys.expand(len(queries), -1), queries[None])


def is_window_mask(visible: Tensor) -> bool:
    """Tell whether a mask divides the tokens into groups that keep to themselves."""
    if visible.shape[0] != visible.shape[1] or visible.all() or visible.sum(1).median() < 2:
        return False
    return _groups(torch.arange(len(visible)).expand_as(visible), visible) is not None


def read_windows(
    reading: Reading, name: str, grid: tuple[int, ...], keys: Tensor, allowed: Tensor, lines: Sequence[Location | None]
) -> WindowLayout:
    """Find the windows in which the model's tokens attend, as the reference would cut them from the grid.

    `keys` [tokens, n] has the rows that each query meets, of which those past the tokens are padding. `allowed` tells
    which of them the mask leaves, and `lines` are those of the partition and of the mask or its place.

    The tokens that see each other form groups. Each group must be a rectangle with no edge of the grid inside it. Then
    sizes, shifts, paddings and strides are tried until one gives just these groups. On a row of 8 tokens, the groups
    {0, 1}, {2, 3, 4, 5} and {6, 7} are windows of 4 that are shifted by 2.
    """
    count = len(keys)
    is_token, is_cut = keys < count, keys.shape[1] < count or len(keys[:, 0].unique()) > 1
    visible, (cut_at, masked_at) = allowed & is_token, lines

    def misshapen(how: faults.Window, query: int, expected: Tensor, far_patch: tuple[int, ...] = ()) -> Unrecognised:
        location = cut_at if how is faults.Window.CUT_INTO_NO_RECTANGLE else masked_at
        if not is_cut and not is_token.all():
            return Unrecognised("tokens that are padded, with a mask that makes no windows", location)
        reading.measure(Windowed(location, name, grid, query, _marked(keys[query][visible[query]], count), expected))
        return Faulty(faults.MisshapenWindow(location, how, grid, _place(query, grid), far_patch))

    def unmasked_near(query: int) -> Tensor:
        return _near(_marked(keys[query][is_token[query]], count), query, grid)

    query = _first_not_a_box(_groups(keys, is_token), grid) if is_cut else None
    if query is not None:
        raise misshapen(faults.Window.CUT_INTO_NO_RECTANGLE, query, _usual_window(grid, keys.shape[1], query))
    groups = _groups(keys, visible)
    if groups is None:
        if not is_cut:
            raise Unrecognised("a mask that makes no windows", masked_at)
        query = int((visible != is_token).any(1).long().argmax())
        raise misshapen(faults.Window.MASK_OF_OTHER_WINDOWS, query, unmasked_near(query))
    query = _first_not_a_box(groups, grid)
    if query is not None:
        usual = _usual_window(grid, int(visible[query].sum()), query)
        raise misshapen(faults.Window.MASKED_INTO_NO_RECTANGLE, query, usual)
    query = _first_across_an_edge(groups, grid)
    if query is not None:
        own = _near(groups == groups[query], query, grid)
        far = int(((groups == groups[query]) & ~own).long().argmax())
        raise misshapen(faults.Window.ACROSS_AN_EDGE, query, own, _place(far, grid))
    layout = _fitted(grid, groups, keys, allowed)
    if layout is None:
        query = _first_parted(groups, _groups(keys, is_token), grid) if is_cut else None
        if query is not None:
            raise misshapen(faults.Window.MASKED_WHERE_NO_EDGE_RUNS, query, unmasked_near(query))
        raise Unrecognised("windows of uneven sizes, or whose padding is masked in part", masked_at)
    query = int(torch.tensor(grid).div(2, rounding_mode="floor") @ torch.tensor(torch.empty(grid).stride()))
    own = groups == groups[query]
    reading.measure(Windowed(cut_at, name, grid, query, own, own, layout.windows))
    return layout


def check_return(reading: Reading, stream: TensorView, gives: TensorView, join: Node) -> None:
    """Check that the result of each window is added to the tokens that it was made of."""
    width, paths = stream.shape[1], [between(view.values, [join.output]) for view in (stream, gives)]
    carried = [view.labels(path) for view, path in zip((stream, gives), paths, strict=True)]
    ours, theirs = ((labels_of(join.output, labels) - 1).flatten() // width for labels in carried)
    if ours.min() < 0 or theirs.max() < 0 or torch.equal(ours, theirs):
        return
    wrong = ours != theirs
    query, other = int(ours[wrong][0]), int(theirs[wrong][0])
    known = reading.measured(Windowed)[-1]
    assert known.windows is not None
    slots = known.windows.slots(known.grid)
    given, own = (_marked(slots[(slots == token).any(1)].flatten(), stream.shape[0]) for token in (other, query))
    reading.measurements.remove(known)
    location = last_reordering(paths[1], carried[1])
    if torch.equal(theirs.unique_consecutive(), slots[slots != PADDING]):  # still window by window: a step is missing
        location = [node for node in paths[1] if node.kind is Kind.MOVE and node.output in carried[1]][-1].location
    reading.measure(Windowed(location, known.name, known.grid, query, given & (other >= 0), own))
    source = _place(other, known.grid) if other >= 0 else None
    raise Faulty(faults.MisdeliveredResult(location, _place(query, known.grid), source))


def check_stream(stream: TensorView, grid: tuple[int, ...], windows: Windows, cuts: Sequence[Value]) -> None:
    """Check that each of `cuts` that is plainly a map has the tokens in their places, or all shifted alike."""
    if len(grid) < 2 or tuple(windows.slots(grid).shape) == grid:  # a stack of windows would look like a map
        return
    labels = stream.labels(between(stream.values, cuts))
    for cut in cuts:
        token = (labels_of(cut, labels)[0] - 1) // stream.shape[1]
        planes = []
        if token.shape[1:] == grid:
            planes.append(token[0])
        if token.shape[:-1] == grid:
            planes.append(token[..., 0])
        for plane in planes:
            is_map = cut.shape[0] == 1 and len(plane.unique()) == plane.numel() == stream.shape[0]
            if is_map and not _is_in_order(plane):
                raise Faulty(faults.UnreturnedWindows(cut.location, faults.Return.PATCHES_MOVED))


def _is_in_order(plane: Tensor) -> bool:
    """Tell whether a map of token numbers counts up by rows or by columns, once any cyclic shift is undone."""
    axes = list(range(plane.ndim))
    corner = [-int(along) for along in torch.unravel_index(plane.argmin(), plane.shape)]
    plane = plane.roll(corner, axes)
    return any((turned.flatten().diff() == 1).all() for turned in (plane, plane.permute(*reversed(axes))))


def last_reordering(path: Sequence[Node], labels: dict[Value, Tensor]) -> Location | None:
    """Find the last line that moves labelled elements out of their order, or else the last that moves them at all."""
    moves = [node for node in path if node.kind is Kind.MOVE and node.output in labels]
    for node in reversed(moves):
        after = labels[node.output].flatten()
        if not any(value in labels and torch.equal(labels[value].flatten(), after) for value in node.inputs):
            return node.location
    return moves[-1].location if moves else None


def _places(grid: Sequence[int]) -> tuple[Tensor, ...]:
    return torch.unravel_index(torch.arange(math.prod(grid)), tuple(grid))


def _place(token: int, grid: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(along[token]) for along in _places(grid))


def _marked(tokens: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool).index_fill(0, tokens[tokens != PADDING], True)


def _groups(keys: Tensor, visible: Tensor) -> Tensor | None:
    """Number each token's group. Return None unless each token sees all of its group, and nothing else."""
    count = len(keys)
    lowest = keys.masked_fill(~visible, count).amin(1)
    sees_own = (lowest[keys.clamp(max=count - 1)] == lowest[:, None]) | ~visible
    if lowest.max() == count or not sees_own.all() or (torch.bincount(lowest)[lowest] != visible.sum(1)).any():
        return None
    return lowest.unique(return_inverse=True)[1]


def _spans(groups: Tensor, grid: Sequence[int]) -> list[Tensor]:
    """Mark the rows, and then the columns, that each group has a token in. Each axis gives [groups, side]."""
    spans = []
    for side, along in zip(grid, _places(grid), strict=True):
        blank = torch.zeros(int(groups.max()) + 1, side, dtype=torch.bool)
        spans.append(blank.index_put((groups, along), torch.tensor(True)))
    return spans


def _first(marks: Tensor) -> int | None:
    return int(marks.long().argmax()) if marks.any() else None


def _first_not_a_box(groups: Tensor | None, grid: Sequence[int]) -> int | None:
    """Find a token whose group is not some rows by some columns."""
    if groups is None:
        return None
    box_sizes = torch.stack([span.sum(1) for span in _spans(groups, grid)]).prod(0)
    return _first((box_sizes != torch.bincount(groups))[groups])


def _first_across_an_edge(groups: Tensor, grid: Sequence[int]) -> int | None:
    """Find a token whose group has a gap, along an axis on which the groups do not take turns."""
    for span in _spans(groups, grid):
        has_gap = (span[:, 1:] & ~span[:, :-1]).sum(1) + span[:, 0] > 1
        turns = torch.arange(span.shape[1]) % len(span.unique(dim=0))
        if has_gap.any() and not torch.equal(span, turns == turns[span.long().argmax(1), None]):
            return _first(has_gap[groups])
    return None


def _first_parted(groups: Tensor, windows: Tensor | None, grid: Sequence[int]) -> int | None:
    """Find a token that has its next neighbour in its window, and not in its group."""
    if windows is None:
        return None
    ours, theirs = groups.view(tuple(grid)), windows.view(tuple(grid))
    for axis in range(len(grid)):
        parted = (ours != ours.roll(-1, axis)) & (theirs == theirs.roll(-1, axis))
        parted.select(axis, -1).fill_(False)
        if parted.any():
            return _first(parted.flatten())
    return None


def _near(members: Tensor, query: int, grid: Sequence[int]) -> Tensor:
    """Mark those of `members` that no gap parts from `query`."""
    for along, side in zip(_places(grid), grid, strict=True):
        run = (~_marked(along[members], side)).cumsum(0)[along]
        members = members & (run == run[query])
    return members


def _sizes(rank: int, slots: int) -> list[tuple[int, ...]]:
    """List the shapes that a window of so many slots may have, the squarest first."""
    sides = [side for side in range(1, slots + 1) if slots % side == 0]
    return sorted((size for size in product(sides, repeat=rank) if math.prod(size) == slots), key=max)


def _usual_window(grid: tuple[int, ...], slots: int, query: int) -> Tensor:
    members = Windows.plain(_sizes(len(grid), slots)[0]).slots(grid)
    return _marked(members[(members == query).any(1)].flatten(), math.prod(grid))


def _along(span: Tensor, size: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each shift, padding in front and choice of striding that divides one axis as `span` does."""
    side, wanted = span.shape[1], {tuple(row.nonzero().flatten().tolist()) for row in span.unique(dim=0)}
    for strided, before, shift in product((False, True), range(size), range(size)):
        if strided and shift:
            continue
        padded = before + side + -(before + side) % size
        found: dict[tuple[int, bool], tuple[int, ...]] = {}
        for place in range(side):
            rolled = (place + before - shift) % padded
            window = rolled % (padded // size) if strided else rolled // size
            group = window, place + before < shift  # what the shift has carried over the edge keeps to itself
            found[group] = (*found.get(group, ()), place)
        if set(found.values()) == wanted:
            yield shift, before, strided


def _fitted(grid: tuple[int, ...], groups: Tensor, keys: Tensor, allowed: Tensor) -> WindowLayout | None:
    """Find windows that give these groups and show each as much padding. Prefer those that the model's slots fit."""
    spans, found = _spans(groups, grid), []
    padding_seen, longest = (allowed & (keys >= len(keys))).sum(1), tuple(int(span.sum(1).max()) for span in spans)
    sizes = [size for size in _sizes(len(grid), keys.shape[1]) if all(map(int.__ge__, size, longest))]
    for size in dict.fromkeys([*sizes, longest] if keys.shape[1] != len(keys) else [longest, *sizes]):
        ways = product(*(list(_along(span, side)) for span, side in zip(spans, size, strict=True)))
        for way in islice(ways, _MOST_CANDIDATES):
            shift, before, strided = zip(*way, strict=True)
            windows = Windows(size, shift, before, strided, bool(padding_seen.any()))
            slots = windows.slots(grid)
            order = slots.flatten().argsort()[-len(keys) :]
            sees_padding = windows.allowed(grid) & (slots == PADDING)[:, None]
            if not torch.equal(sees_padding.sum(2).flatten()[order], padding_seen):
                continue
            layout, fits = _layout(windows, slots, order, keys)
            if fits or keys.shape[1] == len(keys):
                return layout
            found.append(layout)
    return found[0] if found else None


def _layout(windows: Windows, slots: Tensor, order: Tensor, keys: Tensor) -> tuple[WindowLayout, bool]:
    """Make the layout. Also tell whether each of the model's slots is the same of the reference's in every window."""
    count, size = len(keys), slots.shape[1]
    window, slot, is_token = order // size, order % size, keys < count
    own = keys.clamp(max=count - 1)
    key_slots = torch.where(is_token & (window[own] == window[:, None]), slot[own], UNKNOWN_SLOT)
    usual, is_known = key_slots.amax(0), key_slots != UNKNOWN_SLOT
    if ((usual == torch.arange(len(usual))) | (usual == UNKNOWN_SLOT)).all():
        usual = torch.arange(len(usual))
    fits = keys.shape[1] == size and torch.equal(is_known, is_token) and bool(((key_slots == usual) | ~is_known).all())
    if not fits or usual.min() == UNKNOWN_SLOT:
        return WindowLayout(windows, slot, key_slots, slots), False
    rows = slots.index_put((window[:, None], usual), keys)
    return WindowLayout(windows, slot, usual.expand_as(keys), rows), True
