"""Attention whose queries, keys or values are pooled on the grid after their projection (MViT).

The poolings are read here, and count as part of the projection. `read_body` then finds an ordinary attention.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.recovery.fitting.attention import AttentionLayers, Inputs
from vitspec.recovery.fitting.branches import close_branch, close_reshaping_branch, open_branch
from vitspec.recovery.fitting.linear import Linear
from vitspec.recovery.fitting.patch_pools import PatchPoolFit, fit_patch_pool, pools_among
from vitspec.recovery.measurements import Placed
from vitspec.recovery.part import ATTENTION, Part, StreamView
from vitspec.recovery.parts.attention import read_body
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import TensorView, joined, labels_of
from vitspec.reference.parts import AttentionSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, reads

KIND = ATTENTION
_NAMES = ("query", "key", "value")


def recognise(region: Region, reading: Reading) -> Part | None:
    start = region.stream
    if region.spine.as_released or start is None or not (region.follows_part and start.has_grid):
        return None
    layers = _find_layers(region)
    if layers is None:
        return None
    first = open_branch(region, reading, ATTENTION, layers.first)
    operands = _operands(layers.scores[0], layers.mixes[0])
    pools: dict[str, PatchPoolFit] = {}
    sides = []  # for the queries, the keys and the values: their columns of `first`, and those after any pooling
    for name, operand in zip(_NAMES, operands, strict=True):
        pool = _read_pool(reading, start.at(first.gives), operand)
        view = pool.gives if pool else first.gives
        used = _columns_in(operand, view)
        if pool:
            pools[name] = pool.of_columns(used)
        sides.append((pool.columns[used] if pool else used, view[:, used]))
    queries, keys, values = (pools[name].stream if name in pools else start.stream for name in _NAMES)
    if keys.grid != values.grid:
        raise Unrecognised("keys and values that are pooled to different grids", layers.mixes[0].location)
    if keys.tokens == 1:
        raise SingleToken("attention to keys that are pooled to a single token", layers.scores[0].location)
    if "value" in pools:
        pools["value"] = replace(pools["value"], first=len(sides[1][0]))

    block = f"blocks.{region.blocks_before}"
    inputs = Inputs(_as_layer(first, sides[:1]), _as_layer(first, sides[1:]), start, queries.tokens, pools=pools)
    branch = replace(read_body(reading, f"{block}.attn", inputs, layers), first=first)
    reading.measure(Placed(next(iter(pools.values())).location, "pooled heads"))
    gives = replace(queries, width=branch.gives.shape[1])
    if gives == start.stream:
        return close_branch(region, reading, block, branch)
    if isinstance(branch.body, AttentionSpec) and gives.width != start.stream.width:
        branch = replace(branch, body=replace(branch.body, outputs=gives.width))
    return close_reshaping_branch(region, reading, block, branch, gives)


def _find_layers(region: Region) -> AttentionLayers | None:
    """Return the next attention's products, if poolings and nothing else lie between its first layer and its scores."""
    spine, level = region.spine, region.start.level
    mixed = next((mixed for mixed in spine.attentions if mixed > level), 0)
    if not (region.is_linear(True) and level + 3 <= mixed <= level + 4 and spine.scores_of(mixed) == mixed - 1):
        return None
    scores, mixes = (list(filter(is_bilinear, spine.products(own))) for own in (mixed - 1, mixed))
    if len(scores) != 1 or len(mixes) != 1 or not spine.is_linear(mixed + 1):
        return None
    path = between([region.start], _operands(scores[0], mixes[0]))
    pools = pools_among(path)
    first = [node for node in path if node.kind is Kind.PRODUCT and node not in pools]
    if not pools or not first or any(node.output.level != level + 1 for node in first):
        return None
    if not all(reads(pool.args[0], [node.output for node in first]) for pool in pools):
        return None
    whole = between([region.start], mixes[0].inputs)
    beside = [node for node in whole if node.kind is Kind.PRODUCT and node not in (*path, *scores)]
    return AttentionLayers(first, scores, mixes, spine.products(mixed + 1), beside)


def _operands(scores: Node, mix: Node) -> tuple[Value, ...]:
    """Return the queries, the keys and the values as the two products take them."""
    values_come_first = reads(products.operands(mix)[1], scores.outputs)
    return *products.operands(scores), products.operands(mix)[not values_come_first]


def _read_pool(reading: Reading, projected: StreamView, operand: Value) -> PatchPoolFit | None:
    pools = pools_among(between(projected.view.values, [operand]))
    if len(pools) > 1:
        raise Unrecognised("queries, keys or values that are pooled in several pieces", pools[1].location)
    return fit_patch_pool(reading, projected, pools[0]) if pools else None


def _columns_in(operand: Value, view: TensorView) -> Tensor:
    labels = labels_of(operand, view.labels(between(view.values, [operand])))
    if labels.min() < 1:
        raise Unrecognised("attention over something other than projected tokens", operand.location)
    return ((labels - 1) % view.shape[1]).unique()


def _as_layer(first: Linear, sides: Sequence[tuple[Tensor, TensorView]]) -> Linear:
    """Take some columns of the first layer for a layer of their own, whose results are the pooled ones."""
    columns, gives = torch.cat([columns for columns, _ in sides]), joined([view for _, view in sides], axis=1)
    order = torch.arange(gives.shape[0])
    return replace(first, gives=gives, weight=first.weight[columns], bias=first.bias[columns], order=order)
