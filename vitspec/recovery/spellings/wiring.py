"""Find the queries, keys and values that go into an attention made of many steps, and the tensor that comes out.

Flash attention in plain PyTorch has a product of scores for each tile of queries and keys, and another with each tile
of values. Labels alone put those tiles together again; logits.py and tiled_softmax.py then look at the numbers. A
*slab* is one matrix of a batched product, and a *pair* is one query of one head with one key.
"""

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
        """Lay out tensors that are shaped like the two operands and the result, as those of a plain `bmm`.

        They come back as [slabs, queries, keys], [slabs, keys, size] and [slabs, queries, size].
        """
        node = self.node
        if node.kind is Kind.PRODUCT:
            side = products.operands(node).index(self.weights)
            values = products.rows(node, 1 - side, values).mT
            return products.rows(node, side, weights), values, products.results(node, side, results)
        # For a tile of one key, einsum has nothing to sum and multiplies.
        shape = results.shape
        weights_shape = (1,) * (len(shape) - weights.ndim) + weights.shape
        features = max(range(len(shape)), key=lambda axis: shape[axis] // weights_shape[axis])  # the broadcast axis

        def as_rows(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).movedim(features, -1).reshape(-1, 1, shape[features])

        return as_rows(weights)[..., :1], as_rows(values), as_rows(results)


@dataclass(frozen=True, eq=False)
class Wiring:
    """Where the tensors of one attention lie in the trace, whatever tiles it is computed in."""

    queries: TensorView  # [heads, queries, size]
    keys: TensorView  # [heads, keys, size]
    values: TensorView  # [heads, keys, size]
    gives: TensorView  # [heads, queries, size]; it is all of one value
    scores: Sequence[Node]  # the products of queries and keys
    mixes: Sequence[Mix]
    pairs: Labels  # number [heads, queries, keys] from 1, on the way from the scores to the weights
    widest_tile: int  # the most keys that one product sums over

    @property
    def shape(self) -> tuple[int, int, int]:
        """Return the counts of heads, queries and keys."""
        return self.queries.shape[0], self.queries.shape[1], self.keys.shape[1]

    @property
    def sources(self) -> list[Value]:
        """List the values that hold the queries, the keys and the values."""
        return list(dict.fromkeys((*self.queries.values, *self.keys.values, *self.values.values)))

    def view(self, values: Iterable[Value]) -> TensorView:
        """Return the view of [heads, queries, keys] that has each pair in the last of `values` to hold it."""
        return _located(list(values), self.pairs, self.shape)


def read_wiring(scores: Sequence[Node], scope: Scope) -> Wiring | None:
    """Find the wiring of the attention whose products of queries and keys are `scores`.

    Returns None unless each query meets all the keys of its head, and one later tensor has a place for each result.
    Either side of the products may be the queries, so both are tried: the keys are those that the next products sum.
    """
    level = scores[0].output.level
    left, right = _rows(scores, 0), _rows(scores, 1)
    if left is None or right is None:
        return None

    def is_inside(node: Node) -> bool:
        return node.output.level <= level + 1 and not (node.kind is Kind.PRODUCT and products.is_linear(node))

    outputs = [node.output for node in scores]
    later = [node for node in scope.downstream(outputs, is_inside) if is_inside(node)]
    for side, (query_rows, key_rows) in enumerate([(left, right), (right, left)]):
        heads = _heads(query_rows, key_rows)
        if heads is None:
            continue
        queries, keys, numbers = heads
        seeds = {node.output: _placed(node, side, tile) for node, tile in zip(scores, numbers, strict=True)}
        pairs, mixes = _to_weights(seeds, later)
        if not mixes:
            continue
        wiring = _with_values(queries, keys, scores, mixes, pairs, later, scope.cuts(outputs, is_inside))
        if wiring is not None:
            return wiring
    return None


@dataclass(frozen=True, eq=False)
class _Rows:
    """One side of the scores. Tiles repeat its rows, which are numbered once each."""

    view: TensorView  # [rows, size]
    numbers: list[Tensor]  # for each product: [slabs, its rows]


def _rows(scores: Sequence[Node], side: int) -> _Rows | None:
    """Collect the distinct rows of one side of the products. A row is known by the place of its first element."""
    operands = [products.operands(node)[side] for node in scores]
    sources, labels = _from_sources(operands, through_factors=True)
    tiles = []
    for node, operand in zip(scores, operands, strict=True):
        tiles.append(products.rows(node, side, labels_of(operand, labels)) - 1)
    if len({tile.shape[-1] for tile in tiles}) > 1 or any(tile.min() < 0 for tile in tiles):
        return None
    every = torch.cat([tile.flatten(0, 1) for tile in tiles])
    distinct, numbers = every[:, 0].unique(return_inverse=True)
    index = every.new_zeros(len(distinct), every.shape[1]).index_copy(0, numbers, every)
    parts = numbers.split([tile.shape[:2].numel() for tile in tiles])
    by_product = [part.view(tile.shape[:2]) for part, tile in zip(parts, tiles, strict=True)]
    return _Rows(TensorView(sources, index), by_product)


def _heads(queries: _Rows, keys: _Rows) -> tuple[TensorView, TensorView, list[Tensor]] | None:
    """Group the rows that meet into heads, or return None if the groups differ in size.

    A group is named by its lowest key. If the queries 0 and 2 meet the keys 0 and 2, and the queries 1 and 3 meet the
    keys 1 and 3, the groups are 0 and 1. Returns the views of [heads, queries, size] and [heads, keys, size], and for
    each product the numbers of its pairs, from 1, as [slabs, queries, keys].
    """
    query_count, key_count = queries.view.shape[0], keys.view.shape[0]
    tiles = list(zip(queries.numbers, keys.numbers, strict=True))
    query_group, query_slab = torch.full((query_count,), key_count), torch.zeros(query_count, dtype=torch.long)
    for tile_queries, tile_keys in tiles:
        query_group[tile_queries] = torch.minimum(query_group[tile_queries], tile_keys.amin(1, keepdim=True))
        query_slab[tile_queries] = torch.arange(len(tile_queries))[:, None].expand_as(tile_queries)
    key_group = torch.zeros(key_count, dtype=torch.long)
    for tile_queries, tile_keys in tiles:
        key_group[tile_keys] = query_group[tile_queries].amin(1, keepdim=True).expand_as(tile_keys)

    groups, query_counts = query_group.unique(return_counts=True)
    key_groups, key_counts = key_group.unique(return_counts=True)
    if not torch.equal(groups, key_groups) or len(query_counts.unique()) > 1 or len(key_counts.unique()) > 1:
        return None
    group_queries, group_keys = int(query_counts[0]), int(key_counts[0])
    # Several heads may have the same keys. Their queries are then told apart by the slab.
    sharing = group_queries // group_keys if group_queries % group_keys == 0 else 1
    rank = query_group
    if sharing > 1:
        rank = query_group * (int(query_slab.max()) + 1) + query_slab
    query_order, key_order = rank.argsort(stable=True), key_group.argsort(stable=True)

    query_places, key_places = query_order.argsort(), key_order.argsort() % group_keys
    numbers = []
    for tile_queries, tile_keys in tiles:
        numbers.append(query_places[tile_queries][..., None] * group_keys + key_places[tile_keys][:, None] + 1)
    key_rows = key_order.view(-1, group_keys).repeat_interleave(sharing, 0)
    return queries.view[query_order.view(len(key_rows), -1)], keys.view[key_rows], numbers


def _placed(node: Node, side: int, numbers: Tensor) -> Tensor:
    """Lay out the numbers of [slabs, queries, keys] as labels of a product's result. The queries are operand `side`."""
    labels = torch.zeros(node.output.numel(), dtype=torch.float64)
    labels[products.results(node, side, element_numbers(node.output))] = numbers.double()
    return labels.view(node.output.shape)


def _to_weights(seeds: Labels, later: Sequence[Node]) -> tuple[Labels, list[Mix]]:
    """Follow the labels of the scores to the products with the values, and return the labels and those products.

    A statistic such as a maximum gets no label, even that of a single key.
    """
    labels, mixes = dict(seeds), []
    level = next(iter(seeds)).level
    for node in later:
        labelled = [value for value in varying_inputs(node) if value in labels]
        older = [value for value in varying_inputs(node) if value.level < level]
        if len(labelled) == len(older) == 1 and node.name in ("mm", "bmm", "mv", "mul"):
            mixes.append(Mix(node, labelled[0], older[0]))
        elif node.kind is not Kind.OTHER or "softmax" in node.name:
            labels |= follow({value: labels[value] for value in labelled}, [node])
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
    """Complete a wiring with the value that goes with each key, and with the first of `cuts` that holds the result.

    Returns None unless each row of each mix has the weights of one query, and every pair is in some mix.
    """
    heads, query_count, _ = queries.shape
    key_count = keys.shape[1]
    sources, labels = _from_sources([mix.values for mix in mixes], through_factors=False)
    tiles = []
    for mix in mixes:
        weights, values = pairs[mix.weights].long() - 1, labels_of(mix.values, labels) - 1
        tiles.append(mix.arranged(weights, values, element_numbers(mix.node.output)))
    size = tiles[0][1].shape[-1]

    value_index = torch.full((heads, key_count, size), -1)
    is_met = torch.zeros(heads * query_count * key_count, dtype=torch.bool)
    results: Labels = {}  # number [heads, queries, size] from 1
    for mix, (pair, values, where) in zip(mixes, tiles, strict=True):
        row = pair // key_count  # of [heads * queries]
        if pair.min() < 0 or values.shape[-1] != size or (row != row[..., :1]).any():
            return None
        value_index[row[:, 0] // query_count, pair[:, 0] % key_count] = values
        is_met[pair] = True
        result = torch.zeros(where.numel(), dtype=torch.float64)
        result[where] = (row[..., :1] * size + torch.arange(1, size + 1)).double()
        results[mix.node.output] = result.view(mix.node.output.shape)
    if not is_met.all() or value_index.min() < 0:
        return None

    for end in cuts:
        if end.order >= mixes[-1].node.order and end.numel() == heads * query_count * size:
            break
    else:
        return None
    arrived = _through_sums(results, [node for node in later if node.order <= end.order])
    gives = _located([end], arrived, (heads, query_count, size))
    if not gives.is_complete:
        return None
    widest_tile = max(pair.shape[-1] for pair, _, _ in tiles)
    return Wiring(queries, keys, TensorView(sources, value_index), gives, scores, mixes, pairs, widest_tile)


def _through_sums(seeds: Labels, path: Sequence[Node]) -> Labels:
    """Carry labels along `path` as `follow` does, and also through a sum over an axis of tiles."""
    labels = dict(seeds)
    for node in path:
        given = {value: labels[value] for value in node.inputs if value in labels}
        if not given:
            continue
        if node.name in SUMS and len(node.args) > 1 and node.args[1]:
            labels[node.output] = given[node.args[0]].amax(node.args[1]).reshape(node.output.shape)
        else:
            labels |= follow(given, [node])
    return labels


def _located(values: Sequence[Value], labels: Mapping[Value, Tensor], shape: Sequence[int]) -> TensorView:
    """Return the view of this shape that has each element in the last of `values` that carries its label."""
    index = torch.full((torch.Size(shape).numel() + 1,), -1)
    for value, where in places(values).items():
        index[labels_of(value, labels)] = where
    return TensorView(tuple(values), index[1:].view(tuple(shape)))


def _from_sources(operands: Collection[Value], through_factors: bool) -> tuple[tuple[Value, ...], Labels]:
    """Find the latest values of which all `operands` are tiles, and label their elements from 1 on the way there.

    For the operands `k[:4]` and `k[4:]`, that is `k`. With `through_factors`, it is so for `k[:4] * scale` too.
    """
    pending, found = set(operands), []
    while pending:
        value = max(pending, key=lambda value: value.order)
        node = value.node
        is_a_tile = len(pending) > 1 or _is_tiled(value)
        pending.remove(value)
        if node and is_a_tile and (_only_moves(node) or (through_factors and is_plain_factor(node))):
            pending.update(varying_inputs(node))
        else:
            found.append(value)
    sources = tuple(sorted(found, key=_position))
    seeds = {value: where.double() + 1 for value, where in places(sources).items()}
    return sources, follow(seeds, between(sources, operands))


def _position(value: Value) -> tuple[int, int]:
    """Return a value's place in the trace, which also tells the several results of one node apart."""
    return value.order, value.node.outputs.index(value) if value.node else 0


def is_plain_factor(node: Node) -> bool:
    """Tell whether a node multiplies or divides by a plain number."""
    return node.name in ("mul", "div") and bool(linear_terms(node))


def _only_moves(node: Node) -> bool:
    """Tell whether a node is a fixed move that brings in no padding and no learned token."""
    has_constant = any(not value.varying and value.is_floating_point() for value in node.inputs)
    return is_fixed_move(node) and node.name != "constant_pad_nd" and not has_constant


def _is_tiled(value: Value) -> bool:
    """Tell whether a value comes of a broadcast or of padding, as when all tiles of keys are taken at once."""
    while value.node and _only_moves(value.node) and len(value.node.inputs) == 1:
        earlier = value.node.inputs[0]
        if value.numel() > earlier.numel():
            return True
        value = earlier
    return value.node is not None and value.node.kind is Kind.MOVE and not _only_moves(value.node)
