"""The queries, keys and values that go into an attention made of many steps, and the tensor that comes out."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.provenance import element_numbers, linear_terms
from vitspec.recovery.spellings.editing import is_fixed_move, varying_inputs
from vitspec.recovery.views import TensorView, labels_of, places
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, between
from vitspec.tracing.replay import follow

Labels = dict[Value, Tensor]
SUMS = ("sum", "mean")


@dataclass(frozen=True, eq=False)
class Mix:
    """A product of some attention weights with some values."""

    node: Node
    weights: Value
    values: Value

    def arranged(self, weights: Tensor, values: Tensor, results: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tensors shaped like the three, as [slabs, queries, keys], [slabs, keys, size] and [slabs, queries, size]."""
        node = self.node
        if node.kind is Kind.PRODUCT:
            side = products.operands(node).index(self.weights)
            values = products.rows(node, 1 - side, values).mT
            return products.rows(node, side, weights), values, products.results(node, side, results)
        # For a tile of one key, einsum has nothing to sum and multiplies.
        shape = results.shape
        own = (1,) * (len(shape) - weights.ndim) + weights.shape
        axis = max(range(len(shape)), key=lambda axis: shape[axis] // own[axis])
        weights, values, results = (
            one.expand(shape).movedim(axis, -1).reshape(-1, 1, shape[axis]) for one in (weights, values, results)
        )
        return weights[..., :1], values, results


@dataclass(frozen=True, eq=False)
class Wiring:
    queries: TensorView  # [heads, queries, size]
    keys: TensorView  # [heads, keys, size]
    values: TensorView  # [heads, keys, size]
    gives: TensorView  # [heads, queries, size]; it is all of one value
    scores: Sequence[Node]
    mixes: Sequence[Mix]
    pairs: Labels  # number [heads, queries, keys] from 1, on the way from the scores to the weights
    widest_tile: int  # the most keys that one product sums over

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.queries.shape[0], self.queries.shape[1], self.keys.shape[1]

    @property
    def sources(self) -> list[Value]:
        return list(dict.fromkeys((*self.queries.values, *self.keys.values, *self.values.values)))

    def view(self, values: Iterable[Value]) -> TensorView:
        """Each pair of a query and a key, in the last of `values` that holds it."""
        return _located(list(values), self.pairs, self.shape)


def read_wiring(scores: Sequence[Node], scope: Scope) -> Wiring | None:
    """None unless each query meets all the keys of its head, and one later tensor has a place for each result."""
    level = scores[0].output.level
    first, second = (_rows(scores, side) for side in (0, 1))
    if first is None or second is None:
        return None

    def is_inside(node: Node) -> bool:
        return node.output.level <= level + 1 and not (node.kind is Kind.PRODUCT and products.is_linear(node))

    outputs = [node.output for node in scores]
    later = [node for node in scope.downstream(outputs, is_inside) if is_inside(node)]
    for side, (queries, keys) in enumerate([(first, second), (second, first)]):
        if heads := _heads(queries, keys):
            query_view, key_view, numbers = heads
            seeds = {node.output: _placed(node, side, one) for node, one in zip(scores, numbers, strict=True)}
            pairs, mixes = _to_weights(seeds, later)
            cuts = scope.cuts(outputs, is_inside)
            if mixes and (wiring := _with_values(query_view, key_view, scores, mixes, pairs, later, cuts)):
                return wiring
    return None


@dataclass(frozen=True, eq=False)
class _Rows:
    """One side of the scores. Tiles repeat its rows, which are numbered once each."""

    view: TensorView  # [rows, size]
    numbers: list[Tensor]  # for each product: [slabs, its rows]


def _rows(scores: Sequence[Node], side: int) -> _Rows | None:
    operands = [products.operands(node)[side] for node in scores]
    sources, labels = _from_sources(operands, through_factors=True)
    tiles = [products.rows(node, side, labels_of(one, labels)) - 1 for node, one in zip(scores, operands, strict=True)]
    if len({tile.shape[-1] for tile in tiles}) > 1 or any(tile.min() < 0 for tile in tiles):
        return None
    every = torch.cat([tile.flatten(0, 1) for tile in tiles])
    distinct, numbers = every[:, 0].unique(return_inverse=True)
    index = every.new_zeros(len(distinct), every.shape[1]).index_copy(0, numbers, every)
    parts = numbers.split([tile.shape[:2].numel() for tile in tiles])
    return _Rows(TensorView(sources, index), [one.view(tile.shape[:2]) for one, tile in zip(parts, tiles, strict=True)])


def _heads(queries: _Rows, keys: _Rows) -> tuple[TensorView, TensorView, list[Tensor]] | None:
    """Group the rows that meet. Also gives each product's pairs [slabs, queries, keys], numbered from 1."""
    count, key_count = queries.view.shape[0], keys.view.shape[0]
    first_key, slab = torch.full((count,), key_count), torch.zeros(count, dtype=torch.long)
    group = torch.zeros(key_count, dtype=torch.long)
    tiles = list(zip(queries.numbers, keys.numbers, strict=True))
    for ours, theirs in tiles:
        first_key[ours] = torch.minimum(first_key[ours], theirs.amin(1, keepdim=True))
        slab[ours] = torch.arange(len(ours))[:, None].expand_as(ours)
    for ours, theirs in tiles:
        group[theirs] = first_key[ours].amin(1, keepdim=True).expand_as(theirs)
    (names, sizes), (key_names, key_sizes) = (one.unique(return_counts=True) for one in (first_key, group))
    if not torch.equal(names, key_names) or len(sizes.unique()) > 1 or len(key_sizes.unique()) > 1:
        return None
    per_head, per_group = int(sizes[0]), int(key_sizes[0])
    sharing = per_head // per_group if per_head % per_group == 0 else 1  # several heads may have the same keys
    by_slab = slab * (sharing > 1)
    query_order = (first_key * (int(slab.max()) + 1) + by_slab).argsort(stable=True)
    key_order = group.argsort(stable=True)
    query_places, key_places = query_order.argsort(), key_order.argsort() % per_group
    numbers = [query_places[ours][..., None] * per_group + key_places[theirs][:, None] + 1 for ours, theirs in tiles]
    key_rows = key_order.view(-1, per_group).repeat_interleave(sharing, 0)
    return queries.view[query_order.view(len(key_rows), -1)], keys.view[key_rows], numbers


def _placed(node: Node, side: int, numbers: Tensor) -> Tensor:
    labels = torch.zeros(node.output.numel(), dtype=torch.float64)
    labels[products.results(node, side, element_numbers(node.output))] = numbers.double()
    return labels.view(node.output.shape)


def _to_weights(seeds: Labels, later: Sequence[Node]) -> tuple[Labels, list[Mix]]:
    """Follow the scores to the products with the values. A statistic has no label, even that of a single key."""
    labels, mixes = dict(seeds), []
    level = next(iter(seeds)).level
    for node in later:
        ours = [value for value in varying_inputs(node) if value in labels]
        values = [value for value in varying_inputs(node) if value.level < level]
        if len(ours) == len(values) == 1 and node.name in ("mm", "bmm", "mv", "mul"):
            mixes.append(Mix(node, ours[0], values[0]))
        elif node.kind is not Kind.OTHER or "softmax" in node.name:
            labels |= follow({value: labels[value] for value in ours}, [node])
    return labels, mixes


def _with_values(
    queries: TensorView,
    keys: TensorView,
    scores: Sequence[Node],
    mixes: Sequence[Mix],
    pairs: Labels,
    later: Sequence[Node],
    cuts: Iterator[Value],
) -> Wiring | None:
    (heads, count, _), key_count = queries.shape, keys.shape[1]
    sources, labels = _from_sources([mix.values for mix in mixes], through_factors=False)
    tiles = [
        mix.arranged(pairs[mix.weights].long() - 1, labels_of(mix.values, labels) - 1, element_numbers(mix.node.output))
        for mix in mixes
    ]
    size = tiles[0][1].shape[-1]
    index, met = torch.full((heads, key_count, size), -1), torch.zeros(heads * count * key_count, dtype=torch.bool)
    results: Labels = {}
    for mix, (pair, values, where) in zip(mixes, tiles, strict=True):
        row = pair // key_count
        if pair.min() < 0 or values.shape[-1] != size or (row != row[..., :1]).any():
            return None
        index[row[:, 0] // count, pair[:, 0] % key_count], met[pair] = values, True
        result = torch.zeros(where.numel(), dtype=torch.float64)
        result[where] = (row[..., :1] * size + torch.arange(1, size + 1)).double()
        results[mix.node.output] = result.view(mix.node.output.shape)
    if not met.all() or index.min() < 0:
        return None
    whole = (cut for cut in cuts if cut.order >= mixes[-1].node.order and cut.numel() == heads * count * size)
    if (end := next(whole, None)) is None:
        return None
    gives = _located(
        [end], _through_sums(results, [node for node in later if node.order <= end.order]), (heads, count, size)
    )
    widest = max(pair.shape[-1] for pair, _, _ in tiles)
    wiring = Wiring(queries, keys, TensorView(sources, index), gives, scores, mixes, pairs, widest)
    return wiring if gives.is_complete else None


def _through_sums(seeds: Labels, path: Sequence[Node]) -> Labels:
    """As `follow`, and also through a sum over an axis of tiles."""
    labels = dict(seeds)
    for node in path:
        ours = {value: labels[value] for value in node.inputs if value in labels}
        if ours and node.name in SUMS and len(node.args) > 1 and node.args[1]:
            labels[node.output] = ours[node.args[0]].amax(node.args[1]).reshape(node.output.shape)
        elif ours:
            labels |= follow(ours, [node])
    return labels


def _located(values: Sequence[Value], labels: Mapping[Value, Tensor], shape: Sequence[int]) -> TensorView:
    index = torch.full((torch.Size(shape).numel() + 1,), -1)
    for value, where in places(values).items():
        index[labels_of(value, labels)] = where
    return TensorView(tuple(values), index[1:].view(tuple(shape)))


def _from_sources(operands: Collection[Value], through_factors: bool) -> tuple[tuple[Value, ...], Labels]:
    """The latest values of which all `operands` are tiles, and their elements, numbered from 1 and followed."""
    pending, found = set(operands), []
    while pending:
        value = max(pending, key=lambda value: value.order)
        node = value.node
        is_needed = len(pending) > 1 or _is_tiled(value)
        pending.remove(value)
        if node and is_needed and (_only_moves(node) or (through_factors and is_plain_factor(node))):
            pending.update(varying_inputs(node))
        else:
            found.append(value)
    sources = tuple(
        sorted(found, key=lambda value: (value.order, value.node.outputs.index(value) if value.node else 0))
    )
    seeds = {value: where.double() + 1 for value, where in places(sources).items()}
    return sources, follow(seeds, between(sources, operands))


def is_plain_factor(node: Node) -> bool:
    return node.name in ("mul", "div") and bool(linear_terms(node))


def _only_moves(node: Node) -> bool:
    """It brings in no padding and no learned token."""
    fills = node.name == "constant_pad_nd" or any(not one.varying and one.is_floating_point() for one in node.inputs)
    return is_fixed_move(node) and not fills


def _is_tiled(value: Value) -> bool:
    """Whether it comes of a broadcast or of padding, as when all tiles of keys are taken at once."""
    while value.node and _only_moves(value.node) and len(value.node.inputs) == 1:
        if value.numel() > (value := value.node.inputs[0]).numel():
            return True
    return value.node is not None and value.node.kind is Kind.MOVE and not _only_moves(value.node)
