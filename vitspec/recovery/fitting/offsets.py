"""What is added to the logits by the offset between two patches: a learned number, or the query times a vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.windows import UNKNOWN_SLOT, WindowLayout
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import ABSENT, Source, leaves_of
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.reference.parts.attention_steps import AttentionSizes, QueryBiasSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Node, between

_UNIT_GAIN = 1e-13  # a measured factor this near to 1 is 1 but for rounding, which would keep a table from being plain


@dataclass(frozen=True, eq=False)
class ProjectedQueries:
    """The queries as the reference has them, and where they were projected."""

    values: Tensor  # [tokens, heads, size], with no scale and no temperature
    projected: TensorView
    columns: Tensor  # [heads, size]
    temperature: Tensor | None  # [heads], if the attention has one
    temperature_names: set[str]  # of the model's tensors that it is made from


@dataclass(frozen=True, eq=False)
class _Term:
    """A product of the queries and a table, followed into the logits."""

    places: Tensor  # [heads, patches, patches]: the element of the product that is added to each logit
    rows: Tensor  # likewise, the row of the table that this element was made with
    order: Tensor  # [size]: the place in a row of each feature of the reference's queries
    queries: Tensor  # [tokens, heads, size], as the product is given them


def bias_in_windows(
    reading: Reading, bias: Source, layout: WindowLayout, allowed: Tensor, location: Location | None
) -> tuple[Source, bool]:
    """Reduce a bias [heads, tokens, keys] to a table that all windows share, and say whether it goes by offset.

    It becomes [heads, offsets] if it can, and [heads, slots, slots] if not.
    """
    values, slots = bias.read(reading.weights), layout.rows.shape[1]
    # A mask that is added with it is no part of it.
    pieces = tuple(piece for piece in bias.pieces if piece.read(reading.weights)[:, allowed].any())
    fixed = bias.fixed if bias.fixed is not None and bias.fixed[:, allowed].any() else None
    bias = replace(bias, pieces=pieces, fixed=fixed)

    def table_by(numbers: Tensor, count: int) -> Source | None:
        first = _representatives(values, _of_pairs(numbers, layout, allowed, location), allowed, count)
        if first is None:
            return None
        return bias.map(lambda entries: _taken(entries.flatten(1), first))

    table = table_by(layout.windows.offsets(), layout.windows.offset_count())
    if table is not None:
        return table, True
    table = table_by(torch.arange(slots**2).view(slots, slots), slots**2)
    if table is not None:
        return table.map(lambda entries: entries.unflatten(1, (slots, slots))), False
    raise Unrecognised("a bias on the logits that differs from window to window", location)


def offset_keys(
    reading: Reading,
    nodes: Sequence[Node],
    queries: ProjectedQueries,
    softmax: Segment,
    factor: float,
    layout: WindowLayout,
    sizes: AttentionSizes,
) -> tuple[QueryBiasSpec, list[Source]]:
    """Read each of `nodes` as the queries times a table [offsets, size]. Returns the step's setting and the tables.

    `factor` is the one that `softmax` puts on the scores. It may be on a term too, and so may the temperature.
    """
    at_rest = softmax(torch.zeros(softmax.start.shape, dtype=torch.float64))
    prefix = sizes.window.prefix
    allowed = at_rest[0, prefix:, prefix:] > at_rest.max() * 1e-30
    queries = replace(queries, values=queries.values[prefix:], projected=queries.projected[prefix:])
    rank = len(layout.windows.size)
    axis_choices = list(dict.fromkeys([*((axis,) for axis in range(rank)), tuple(range(rank))]))
    tables: dict[tuple[int, ...], Source] = {}
    powers = set()  # of the temperature, in each term
    for node in nodes:
        term = _follow_term(node, queries, softmax.end[:, prefix:, prefix:])
        gain, power_before = _factor_on_queries(node, term, queries)
        weight, power_after = _factor_on_term(node, term, softmax, at_rest, factor, queries.temperature)
        powers.add(power_before + power_after)
        side = products.operands(node).index(products.activation(node))
        matrix = products.operands(node)[1 - side]
        entries = products.rows(node, 1 - side, element_numbers(matrix)).flatten(0, 1)[:, term.order]
        marks = (matrix.tensor.double().take(entries) @ noise(term.order.shape))[term.rows]  # equal for equal rows
        if not same(marks, marks[:1].expand_as(marks)) or powers not in ({0}, {1}):
            raise _unknown_term(node)
        for axes in axis_choices:
            numbers = _of_pairs(sizes.offsets(axes), layout, allowed, node.location)
            first = _representatives(marks[:1], numbers, allowed, sizes.offset_count(axes))
            if first is not None and axes not in tables:
                tables[axes] = expand(matrix, _taken(entries[term.rows[0].flatten()].T, first).T) * (gain * weight)
                break
        else:
            is_one_grid = sizes.window_queries == sizes.window_keys  # between two, offsets may be counted in many ways
            if not is_one_grid or len(marks[0][allowed].unique()) > sizes.offset_count():
                raise _unknown_term(node)
            raise Faulty(faults.Misplaced(node.location, faults.Move.QUERY_BIAS))
    setting = QueryBiasSpec(tuple(sorted(tables)), skips_temperature=queries.temperature is not None and powers == {0})
    return setting, [tables[axes] for axes in setting.axes]


def _unknown_term(node: Node) -> Unrecognised:
    return Unrecognised("a term of the logits that is not the query times a table of offsets", node.location)


def _follow_term(node: Node, queries: ProjectedQueries, weights: TensorView) -> _Term:
    """Follow labels into and out of a product. Each logit must get one element, made from its own query and head."""
    operand, result = products.activation(node), TensorView.whole(node.output)
    side, width = products.operands(node).index(operand), queries.projected.shape[1]
    arrived = result.labels(between(result.values, weights.values))
    places = weights.read([labels_of(value, arrived) for value in weights.values]) - 1
    if places.min() < 0:
        raise _unknown_term(node)
    laid = products.results(node, side, result.index)
    slab, row, column = torch.unravel_index(laid.flatten().argsort()[places], laid.shape)
    labels = queries.projected.labels(between(queries.projected.values, [operand]))
    own = products.rows(node, side, labels_of(operand, labels))[slab[..., 0], row[..., 0]] - 1  # [heads, tokens, size]
    order = (queries.columns[0][:, None] == own[0, 0] % width).long().argmax(1)
    expected = torch.arange(own.shape[1])[:, None] * width + queries.columns[:, None]
    if own.shape != expected.shape or not torch.equal(own[..., order], expected):
        raise _unknown_term(node)
    if (row != row[..., :1]).any() or (slab != slab[..., :1]).any():
        raise _unknown_term(node)
    given = products.rows(node, side, operand.tensor)[slab[..., 0], row[..., 0]][..., order].transpose(0, 1)
    return _Term(places, slab * laid.shape[2] + column, order, given)


def _factor_on_queries(node: Node, term: _Term, queries: ProjectedQueries) -> tuple[float, int]:
    """Return the plain factor that the product's queries come with, and the power of the temperature in them."""
    candidates = [queries.values]
    if queries.temperature is not None:
        candidates.append(queries.values * queries.temperature[:, None])
    for power, values in enumerate(candidates):
        gain = float((term.queries * values).sum() / values.square().sum())
        # With one head, a temperature looks like a plain factor. Only the tensors that were read tell them apart.
        if same(term.queries, values * gain) and power == _has_learned_factor(node, queries):
            return 1.0 if abs(gain - 1) < _UNIT_GAIN else gain, power
    raise _unknown_term(node)


def _has_learned_factor(node: Node, queries: ProjectedQueries) -> bool:
    """Tell whether the temperature lies on the way from the projection of the queries to a product."""
    path = between(queries.projected.values, [products.activation(node)])
    return any(not queries.temperature_names.isdisjoint(_names_read(step)) for step in path)


def _names_read(node: Node) -> set[str]:
    names = set()
    for value in node.inputs:
        if not value.varying:
            names |= {leaf.name for leaf in leaves_of(value) if leaf.name}
    return names


def _factor_on_term(
    node: Node, term: _Term, softmax: Segment, at_rest: Tensor, factor: float, temperature: Tensor | None
) -> tuple[float, int]:
    """Return the plain factor between the product and the logits, and the power of the temperature there."""
    probe = noise(node.output.shape)
    weights = replace(softmax, held={**softmax.held, node.output: probe})(torch.zeros_like(at_rest))
    prefix = at_rest.shape[1] - term.places.shape[1]
    candidates = [F.pad(probe.take(term.places), (prefix, 0, prefix, 0))]
    if temperature is not None:
        candidates.append(candidates[0] * temperature[:, None, None])
    for power, added in enumerate(candidates):
        for weight in (1.0, factor):
            if weight and same(weights, (at_rest.log() + weight * added).softmax(-1)):
                return weight, power
    raise _unknown_term(node)


def _of_pairs(numbers: Tensor, layout: WindowLayout, allowed: Tensor, location: Location | None) -> Tensor:
    """Look up `numbers` [slots, slots] for each of the model's pairs."""
    if (layout.key_slots[allowed] == UNKNOWN_SLOT).any():
        raise Unrecognised("a bias towards padding whose place in the window is not known", location)
    return numbers[layout.query_slots[:, None], layout.key_slots]


def _representatives(values: Tensor, numbers: Tensor, allowed: Tensor, count: int) -> Tensor | None:
    """Pick a pair for each number, or -1. Returns None unless all pairs of a number have the same `values`."""
    pairs, numbers = allowed.flatten().nonzero().flatten(), numbers[allowed]
    first = torch.full((count,), -1).scatter_reduce(0, numbers, pairs, "amin", include_self=False)
    return first if same(values.flatten(1)[:, pairs], values.flatten(1)[:, first[numbers]]) else None


def _taken(entries: Tensor, first: Tensor) -> Tensor:
    """Take the columns `first` of a table. An offset that no pair has takes nothing."""
    return entries[:, first].masked_fill(first < 0, 0 if entries.is_floating_point() else ABSENT)
