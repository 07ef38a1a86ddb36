"""Patches that are drawn at random: which of them are kept, and the position that each place gets under any draw."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import ABSENT, Source
from vitspec.results import Location
from vitspec.tracing.graph import Node, between
from vitspec.tracing.replay import replay


def whole_table(
    reading: Reading,
    draws: Sequence[Node],
    count: int,
    read: Callable[[], tuple[Tensor, Source]],
    location: Location | None,
) -> Source:
    """Find the positions [patches, width] of all places. `read` gives the places that are kept, and their positions.

    The draw is replaced by others that keep each place in turn.
    """
    kept, table = read()
    whole, is_known = _at_places(table, kept, count), torch.isin(torch.arange(count), kept)
    for first in range(0, count, max(len(kept) // 2, 1)):
        with _drawing(reading, draws, first):
            kept, table = read()
        ours, theirs = whole.read(reading.weights)[kept], table.read(reading.weights)
        wrong = (is_known[kept] & (ours != theirs).any(1)).nonzero()
        if len(wrong):
            raise Faulty(faults.PositionByDraw(location, int(kept[wrong[0]])))
        whole = whole + _at_places(table[~is_known[kept]], kept[~is_known[kept]], count)
        is_known[kept] = True
    if not is_known.all():
        raise Unrecognised("patches that are drawn at random, of which some are never kept", location)
    return whole


def _at_places(rows: Source, places: Tensor, count: int) -> Source:
    def spread(entries: Tensor) -> Tensor:
        blank = entries.new_full((count, *entries.shape[1:]), 0 if entries.is_floating_point() else ABSENT)
        return blank.index_copy(0, places, entries)

    return rows.map(spread)


@contextmanager
def _drawing(reading: Reading, draws: Sequence[Node], first: int) -> Iterator[None]:
    """Give the trace, for a while, the indices it would have if each draw rose from its `first` element on."""
    given = {node.output: node.output.tensor.sort().values.roll(first, -1) for node in draws}
    chosen = [node.output for node in reading.trace.nodes if node.output.random and not node.output.varying]
    values = [*given, *(value for node in between(given, chosen) for value in node.outputs)]
    before = [value.tensor for value in values]
    try:
        for value, tensor in zip(values, replay(values, given), strict=True):
            value.held = tensor
        yield
    finally:
        for value, tensor in zip(values, before, strict=True):
            value.held = tensor
