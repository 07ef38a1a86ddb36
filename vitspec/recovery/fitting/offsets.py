"""What is added to the logits by the offset between two patches: a learned number, or the query times a vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.recovery.fitting.windows import UNKNOWN_SLOT, Layout
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.sources import ABSENT, Source
from vitspec.recovery.views import Segment, TensorView, labels_of, noise, same
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Node, between


@dataclass(frozen=True, eq=False)
class Queries:
    """The queries as the reference has them, [tokens, heads, size], and where they were projected."""

    values: Tensor
    projected: TensorView
    columns: Tensor  # [heads, size]


def bias_in_windows(
    reading: Reading, bias: Source, layout: Layout, allowed: Tensor, location: Location | None
) -> tuple[Source, bool]:
    """`bias` is [heads, tokens, keys]. It becomes [heads, offsets] if it can, and [heads, slots, slots] if not."""
    values, slots = bias.read(reading.weights), layout.rows.shape[1]
    # A mask that is added with it is no part of it.
    pieces = tuple(piece for piece in bias.pieces if piece.read(reading.weights)[:, allowed].any())
    bias = replace(
        bias, pieces=pieces, fixed=bias.fixed if bias.fixed is not None and bias.fixed[:, allowed].any() else None
    )
    for numbers, by_offset in ((layout.windows.offsets(), True), (torch.arange(slots**2).view(slots, slots), False)):
        count = layout.windows.offset_count() if by_offset else slots**2
        if (
            first := _representatives(values, _of_pairs(numbers, layout, allowed, location), allowed, count)
        ) is not None:
            table = bias.map(lambda entries, first=first: _taken(entries.flatten(1), first))  # type: ignore[misc]
            return table if by_offset else table.map(lambda entries: entries.unflatten(1, (slots, slots))), by_offset
    raise Unrecognised("a bias on the logits that differs from window to window", location)


def offset_keys(
    reading: Reading, nodes: Sequence[Node], queries: Queries, softmax: Segment, factor: float, layout: Layout
) -> dict[tuple[int, ...], Source]:
    """The table [offsets, size] behind each of `nodes`, by the axes along which it counts the offset."""
    at_rest = softmax(torch.zeros(softmax.start.shape, dtype=torch.float64))
    allowed, tables = at_rest[0] > at_rest.max() * 1e-30, {}
    rank = len(layout.windows.size)
    for node in nodes:
        unknown = Unrecognised("a term of the logits that is not the query times a table of offsets", node.location)
        side = products.operands(node).index(products.activation(node))
        matrix, (places, rows, gain, order) = products.operands(node)[1 - side], _met(node, queries, softmax, unknown)
        term = noise(node.output.shape)
        weights = replace(softmax, held={**softmax.held, node.output: term})(torch.zeros_like(at_rest))
        weight = next(
            (one for one in (1.0, factor) if same(weights, (at_rest.log() + one * term.take(places)).softmax(-1))), 0
        )
        entries = products.rows(node, 1 - side, element_numbers(matrix)).flatten(0, 1)[:, order]
        marks = (matrix.tensor.double().take(entries) @ noise(order.shape))[rows]
        if not weight or not same(marks, marks[:1].expand_as(marks)):
            raise unknown
        for axes in dict.fromkeys([*((axis,) for axis in range(rank)), tuple(range(rank))]):
            numbers = _of_pairs(layout.windows.offsets(axes), layout, allowed, node.location)
            first = _representatives(marks[:1], numbers, allowed, layout.windows.offset_count(axes))
            if first is not None and axes not in tables:
                tables[axes] = expand(matrix, _taken(entries[rows[0].flatten()].T, first).T) * (gain * weight)
                break
        else:
            if len(marks[0][allowed].unique()) > layout.windows.offset_count():
                raise unknown
            seen = "The relative bias that is made from the queries does not go by the offset between two patches."
            raise Violation(
                "shape.grid", seen, "Keep rows and columns apart, of queries and keys alike.", node.location
            )
    return dict(sorted(tables.items()))


def _met(node: Node, queries: Queries, softmax: Segment, unknown: Unrecognised) -> tuple[Tensor, Tensor, float, Tensor]:
    """For each logit, [heads, tokens, keys]: the element of the product that is added to it, and the table's row.

    Then the factor that the queries come with, and the place in a row of each feature of the reference's queries.
    """
    operand, result = products.activation(node), TensorView.whole(node.output)
    side, width = products.operands(node).index(operand), queries.projected.shape[1]
    arrived = result.labels(between(result.values, softmax.end.values))
    places = softmax.end.read([labels_of(value, arrived) for value in softmax.end.values]) - 1
    if places.min() < 0:
        raise unknown
    laid = products.results(node, side, result.index)
    slab, row, column = torch.unravel_index(laid.flatten().argsort()[places], laid.shape)
    label = products.rows(
        node, side, labels_of(operand, queries.projected.labels(between(queries.projected.values, [operand])))
    )
    own = label[slab[..., 0], row[..., 0]] - 1  # [heads, tokens, size]
    order = (queries.columns[0][:, None] == own[0, 0] % width).long().argmax(1)
    expected = torch.arange(own.shape[1])[:, None] * width + queries.columns[:, None]
    if own.shape != expected.shape or not torch.equal(own[..., order], expected):
        raise unknown
    if (row != row[..., :1]).any() or (slab != slab[..., :1]).any():
        raise unknown
    given = products.rows(node, side, operand.tensor)[slab[..., 0], row[..., 0]][..., order].transpose(0, 1)
    gain = float((given * queries.values).sum() / queries.values.square().sum())
    if not same(given, queries.values * gain):
        raise unknown
    return places, slab * laid.shape[2] + column, round(gain, 12) if abs(gain - 1) < 1e-13 else gain, order


def _of_pairs(numbers: Tensor, layout: Layout, allowed: Tensor, location: Location | None) -> Tensor:
    """`numbers` [slots, slots], for each of the model's pairs."""
    if (layout.key_slots[allowed] == UNKNOWN_SLOT).any():
        raise Unrecognised("a bias towards padding whose place in the window is not known", location)
    return numbers[layout.query_slots[:, None], layout.key_slots]


def _representatives(values: Tensor, numbers: Tensor, allowed: Tensor, count: int) -> Tensor | None:
    """For each number a pair that has it, or -1. None unless all such pairs have the same `values` [heads, *pairs]."""
    pairs, numbers = allowed.flatten().nonzero().flatten(), numbers[allowed]
    first = torch.full((count,), -1).scatter_reduce(0, numbers, pairs, "amin", include_self=False)
    return first if same(values.flatten(1)[:, pairs], values.flatten(1)[:, first[numbers]]) else None


def _taken(entries: Tensor, first: Tensor) -> Tensor:
    """An offset that no pair has takes nothing."""
    return entries[:, first].masked_fill(first < 0, 0 if entries.is_floating_point() else ABSENT)
