"""The wiring of attention: which projected columns meet in which head, and which tokens meet in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.reading import SingleToken, Unrecognised, Violation
from vitspec.recovery.sources import ABSENT
from vitspec.recovery.views import TensorView, labels_of, places, scrambled_at
from vitspec.tracing import products
from vitspec.tracing.graph import Node, Value, between, reads

SPLIT_HINT = "Split the features, then move the heads forward: x.reshape(B, T, heads, d).transpose(1, 2)."


@dataclass(frozen=True, eq=False)
class Side:
    """One operand of q·k, for all heads."""

    operand: TensorView  # [tokens, heads, size]
    low: Tensor  # [heads, size]: the projected column in each place; where two are mixed, the lower
    high: Tensor


@dataclass(frozen=True, eq=False)
class Scores:
    sides: tuple[Side, Side]
    view: TensorView  # [heads, tokens of the first side, tokens of the second]


@dataclass(frozen=True, eq=False)
class ValueProduct:
    swapped: bool  # the sum runs over the scores' first side, so that side holds the keys
    weights: TensorView  # [heads, queries, keys]
    columns: Tensor  # [heads, size] of the projection
    values: TensorView  # [keys, heads, size]
    gives: TensorView  # [queries, heads * size]


def read_scores(projected: TensorView, nodes: Sequence[Node], has_grid: bool) -> Scores:
    count, width = projected.shape
    sides = [tuple(dict.fromkeys(products.operands(node)[side] for node in nodes)) for side in (0, 1)]
    path = between(projected.values, [*sides[0], *sides[1]])
    highest = projected.labels(path)
    mixes = any(sum(value in highest for value in set(node.inputs)) > 1 for node in path)
    lowest = projected.labels(path, lowest=True) if mixes or any("complex" in node.name for node in path) else highest
    inputs, outputs = [places(values) for values in sides], places([node.output for node in nodes])
    heads: dict[tuple[int, ...], int] = {}
    found: list[tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]] = []
    for node in nodes:
        tokens, lows, highs, wheres = [], [], [], []
        for side, operand in enumerate(products.operands(node)):
            rows, high = _rows(projected, node, side, highest)
            low = (products.rows(node, side, labels_of(operand, lowest)) - 1) % width
            tokens.append(rows)
            lows.append(low.amin(1))
            highs.append(high.amax(1))
            wheres.append(products.rows(node, side, inputs[side][operand]))
        results = products.results(node, 0, outputs[node.output])
        for slab in range(len(results)):
            head = heads.setdefault((*highs[0][slab].tolist(), *highs[1][slab].tolist()), len(heads))
            if head == len(found):
                operands = [torch.full((count, wheres[0].shape[-1]), ABSENT) for _ in (0, 1)]
                found.append(
                    (torch.full((count, count), ABSENT), operands, [x[slab] for x in lows], [x[slab] for x in highs])
                )
            found[head][0][tokens[0][slab][:, None], tokens[1][slab]] = results[slab]
            for side in (0, 1):
                found[head][1][side][tokens[side][slab]] = wheres[side][slab]
    if len({len(key) for key in heads}) > 1:
        raise Unrecognised("heads of different sizes", nodes[0].location)
    first, second = (
        Side(
            TensorView(sides[side], torch.stack([head[1][side] for head in found], dim=1)),
            torch.stack([head[2][side] for head in found]),
            torch.stack([head[3][side] for head in found]),
        )
        for side in (0, 1)
    )
    view = TensorView(tuple(outputs), torch.stack([head[0] for head in found]))
    _check_pairs(view.index >= 0, nodes[0], has_grid)
    return Scores((first, second), view)


def read_value_product(projected: TensorView, scores: TensorView, nodes: Sequence[Node]) -> ValueProduct:
    """`scores` is [heads, one side, the other]; `projected` has a row for each key."""
    heads, firsts, seconds = scores.shape
    weight_sides = [int(not reads(products.operands(node)[0], scores.values)) for node in nodes]
    pairs = list(zip(nodes, weight_sides, strict=True))
    weights = places(list(dict.fromkeys(products.operands(node)[side] for node, side in pairs)))
    values = places(list(dict.fromkeys(products.operands(node)[1 - side] for node, side in pairs)))
    outputs = places([node.output for node in nodes])
    weight_labels = scores.labels(between(scores.values, weights))
    value_labels = projected.labels(between(projected.values, values))
    found: dict[int, list[Tensor]] = {}
    swapped = False
    for node, side in pairs:
        weight, value = products.operands(node)[side], products.operands(node)[1 - side]
        label = products.rows(node, side, labels_of(weight, weight_labels)) - 1
        if label.min() < 0:
            raise Unrecognised(
                "attention weights that are pooled or rebuilt before they meet the values", node.location
            )
        head, first, second = label // (firsts * seconds), label // seconds % firsts, label % seconds
        swapped = bool((first != first[..., :1]).any())
        query, key = (second, first) if swapped else (first, second)
        tokens, columns = _rows(projected, node, 1 - side, value_labels, summed_over_tokens=True)
        if (head != head[:, :1, :1]).any() or (query != query[..., :1]).any() or (key != tokens[:, None]).any():
            seen = "The attention weights meet the values of other tokens than the keys that they were made from."
            raise Violation("structure.heads", seen, SPLIT_HINT, node.location)
        size, queries = columns.shape[-1], seconds if swapped else firsts
        parts = products.rows(node, side, weights[weight]), products.rows(node, 1 - side, values[value]).mT
        for slab, results in enumerate(products.results(node, side, outputs[node.output])):
            shapes = [(queries, projected.shape[0]), (projected.shape[0], size), (queries, size)]
            home = found.setdefault(int(head[slab, 0, 0]), [*(torch.full(s, ABSENT) for s in shapes), columns[slab, 0]])
            if not torch.equal(home[3], columns[slab, 0]):
                raise Unrecognised("one attention map that weighs several sets of values", node.location)
            home[0][query[slab], key[slab]] = parts[0][slab]
            home[1][tokens[slab]] = parts[1][slab]
            home[2][query[slab, :, 0]] = results
    if len(found) != heads or any(part.min() < 0 for home in found.values() for part in home):
        raise Unrecognised("attention maps that are combined before they meet the values", nodes[0].location)
    maps, read, gives, columns = (torch.stack([found[head][part] for head in range(heads)]) for part in range(4))
    return ValueProduct(
        swapped,
        TensorView(tuple(weights), maps),
        columns,
        TensorView(tuple(values), read.transpose(0, 1)),
        TensorView(tuple(outputs), gives.transpose(0, 1).flatten(1)),
    )


def operand_rows(projected: TensorView, node: Node, side: int) -> tuple[Tensor, Tensor]:
    operand = products.operands(node)[side]
    return _rows(projected, node, side, projected.labels(between(projected.values, [operand])))


def _rows(
    projected: TensorView, node: Node, side: int, labels: Mapping[Value, Tensor], summed_over_tokens: bool = False
) -> tuple[Tensor, Tensor]:
    """An operand's tokens [G, tokens] and columns [G, tokens, size], once it is sure that heads stay within a token."""
    operand, width = products.operands(node)[side], projected.shape[1]
    label = products.rows(node, side, labels_of(operand, labels)) - 1
    if label.min() < 0:
        raise Unrecognised("attention over something other than projected tokens", node.location)
    label = label.mT if summed_over_tokens else label
    tokens, columns = label // width, label % width
    if (tokens == tokens[:, :1]).all() and (columns == columns[..., :1]).all() and label.shape[-1] > 1:
        raise Unrecognised(
            "attention that sums over tokens first (linear or cross-covariance attention)", node.location
        )
    # A rotated column carries its partner's number too, so rows may differ by that one step.
    spread = torch.stack([columns.amin(1), columns.amax(1)])
    steady = ((columns == spread[0][:, None]) | (columns == spread[1][:, None])).all()
    shared = all(
        set(low.tolist()) >= set(high.tolist()) or torch.equal(low, high) for low, high in zip(*spread, strict=True)
    )
    if (
        (tokens != tokens[..., :1]).any()
        or (tokens.sort(dim=1).values.diff(dim=1)[..., 0] == 0).any()
        or not (steady and shared)
    ):
        seen = "Heads are split across tokens: one head holds features of some tokens and others' of the rest."
        raise Violation("structure.heads", seen, SPLIT_HINT, scrambled_at(projected, operand) or node.location)
    return tokens[..., 0], columns


def _check_pairs(met: Tensor, node: Node, has_grid: bool) -> None:
    """`met` [heads, tokens, tokens] tells which scores are computed at all."""
    if met.all():
        return
    count = met.shape[1]
    if (met == torch.eye(count, dtype=torch.bool)).all():
        if not has_grid:  # behind a stem or a pooling, a small image may leave just that
            raise SingleToken("attention inside windows of a single token", node.location)
        seen = "Each token attends only to itself: attention runs along the batch axis instead of the token axis."
        hint = "nn.MultiheadAttention and nn.TransformerEncoderLayer take [T, B, D] unless given batch_first=True."
        raise Violation("permutation.reach", seen, hint, node.location)
    if (met == met[:1, :1]).all() or (met == met[:1, :, :1]).all():
        left_out = count - int(met[0].any(0).sum().clamp(max=met[0].any(1).sum()))
        raise Unrecognised(
            f"attention that leaves {left_out} of {count} tokens out of its queries or keys", node.location
        )
    raise Unrecognised("attention inside windows", node.location)
