"""Attention that shrinks the grid, since its queries are pooled, and so is its skip connection (Hiera, SAM 2).

Unlike in `pooled_heads`, no operator takes the grid as it is: the tokens lie in any order, or are cut into windows.
Labels show which weights make each head. The window, the stride and the kind of pooling are few numbers, so each choice
that the shapes allow is built as the reference and tried on noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.attention import measure_projections
from vitspec.recovery.fitting.branches import open_branch
from vitspec.recovery.fitting.linear import Linear, linear_after
from vitspec.recovery.fitting.norms import fit_norm
from vitspec.recovery.fitting.shortcut import read_widening
from vitspec.recovery.fitting.softmax import scaling_line
from vitspec.recovery.measurements import BranchNorm, BranchSum, Logits, Placed, Softmax
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.region import Region
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.reference.parts import (
    AttentionSpec,
    BranchSpec,
    MapPoolSpec,
    PatchPoolSpec,
    ResidualSpec,
    ShortcutSpec,
    Stream,
)
from vitspec.reference.windows import Windows
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, feeding, reads
from vitspec.tracing.numbering import numbered
from vitspec.tracing.replay import follow

KIND = ATTENTION
_POOLINGS: tuple[Literal["max", "avg"], ...] = ("max", "avg")


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, start = region.spine, region.stream
    if spine.as_released or start is None or not region.follows_part or not region.is_linear(True, False, False, True):
        return None
    if start.stream.prefix or not start.has_grid or any(len(region.products(ahead)) != 1 for ahead in (2, 3, 4)):
        return None
    scores, mix, last = (region.products(ahead)[0] for ahead in (2, 3, 4))
    queries, keys = (products.rows_shape(scores, side)[1] for side in (0, 1))
    end = next((cut for cut in spine.cuts if cut.level >= last.output.level), spine.main)
    if not (is_bilinear(scores) and is_bilinear(mix) and queries < keys and keys % queries == 0):
        return None
    if end.level != last.output.level or end.numel() // end.shape[-1] * (keys // queries) != start.stream.tokens:
        return None

    block, unknown = f"blocks.{region.blocks_before}", Unrecognised("attention with pooled queries", scores.location)
    role = f"{block}.attn"
    feeders = {layer for node in (scores, mix) for operand in products.operands(node) for layer in feeding(operand)}
    first = open_branch(region, reading, ATTENTION, [node for node in region.products(1) if node in feeders])
    norm = fit_norm(reading, Segment(start.view, first.reads[: start.stream.tokens]))
    if norm is None:
        raise unknown
    attention, projection = _read_heads(reading, role, first, scores, mix, last)
    layers = [node for node in region.products(1) if node not in feeders]
    shortcut, _ = read_widening(reading, f"{role}_residual", start.view, norm.gives, layers)
    if projection.gives.shape[1] != (shortcut.outputs or start.stream.width):
        raise unknown
    attention = replace(attention, outputs=shortcut.outputs if shortcut.outputs != start.stream.width else None)
    gains = Segment(projection.gives, TensorView.whole(end)).per_column("mul")
    reading.assign(f"{role}_residual.scale", end.location, weight=gains[0] if gains else None)
    residual = ResidualSpec(norm.assign(reading, f"{role}_residual.norm"), layer_scale=bool(gains))

    x = noise(start.view.shape)
    actual = Segment(start.view, TensorView.whole(end))(x).flatten(0, -2)
    for spec in _choices(attention, residual, shortcut, start.stream, scores):
        expected = build_part(spec, start.stream, block, reading.sources, reading.weights)(x[None])[0]
        rows = _same_rows(actual, expected)
        if rows is not None:
            break
    else:
        raise unknown

    reading.assign(role, scores.location)
    reading.assign(f"{role}_residual", end.location)
    reading.measure(BranchNorm(norm.location, "attention", "pre"))
    reading.measure(BranchSum(end.location, "attention", 1.0, 1.0, None, False))
    reading.measure(Placed(scores.location, "pooled queries"))
    reading.stages[f"{block}.attended"] = after = TensorView((end,), element_numbers(end).flatten(0, -2)[rows])
    part = region.part(reading, role, KIND, spec, after, scores.location)
    assert part.end is not None
    return replace(part, role=block, end=replace(part.end, is_first_grid=False))


def _read_heads(
    reading: Reading, role: str, first: Linear, scores: Node, mix: Node, last: Node
) -> tuple[AttentionSpec, Linear]:
    """Find the columns that make the queries, keys and values of each head, and the order in which `last` reads."""
    side = int(reads(products.operands(mix)[0], scores.outputs))  # of the values
    operands = [*products.operands(scores), products.operands(mix)[side]]
    labels = _column_labels(first, operands)
    by_matrix = [products.rows(scores, own, labels_of(operands[own], labels))[:, 0] - 1 for own in (0, 1)]
    by_matrix.append(products.rows(mix, side, labels_of(operands[2], labels))[:, :, 0] - 1)
    firsts, head_of = by_matrix[0][:, 0].unique(return_inverse=True)
    heads = len(firsts)
    if min(columns.min() for columns in by_matrix) < 0 or len(set(map(len, by_matrix))) > 1 or len(head_of) % heads:
        raise Unrecognised("attention over something other than projected tokens", scores.location)
    matrices = head_of.argsort(stable=True).view(heads, -1)  # of each head, window by window
    columns = dict(zip(("query", "key", "value"), (found[matrices[:, 0]] for found in by_matrix), strict=True))
    measure_projections(
        reading,
        dict(zip(("queries", "keys", "values"), ((first, own) for own in columns.values()), strict=True)),
        mix.location,
    )
    biases = [first.assign(reading, f"{role}.{name}", own.flatten()) for name, own in columns.items()]

    results = products.results(mix, 1 - side, element_numbers(mix.output))[matrices]  # [heads, windows, queries, size]
    merged = TensorView((mix.output,), results.permute(1, 2, 0, 3).flatten(2).flatten(0, 1))
    projection = linear_after(merged, [last], reading.spine.scope)

    weights, size = products.operands(mix)[1 - side], columns["query"].shape[1]
    softmaxes = [node for node in between(scores.outputs, [weights]) if node.kind is Kind.OTHER]
    if not softmaxes:
        raise Unrecognised("attention with another function in the place of the softmax", scores.location)
    factor = _plain_factor(softmaxes[0].inputs[0])
    scale = _plain_factor(operands[0]) * _plain_factor(operands[1]) * factor
    line = scaling_line(between(first.gives.values, softmaxes[0].inputs)) or scores.location
    reading.assign(f"{role}.scale", line)
    reading.measure(Logits(line, scale, size, heads, tokens=first.reads.shape[0], width=first.reads.shape[1]))
    reading.measure(
        Softmax(softmaxes[-1].location, Segment(TensorView.whole(scores.output), TensorView.whole(weights)), factor)
    )
    query_bias, key_bias, value_bias = biases
    spec = AttentionSpec(heads, size, columns["value"].shape[1], scale, query_bias, key_bias, value_bias)
    return replace(spec, projection_bias=projection.assign(reading, f"{role}.proj")), projection


def _column_labels(first: Linear, operands: Sequence[Value]) -> dict[Value, Tensor]:
    """Follow the number of each column of a layer. A pooling over tokens keeps it, so the pooling itself is run."""
    labels = first.gives.fill(numbered((1, first.gives.shape[1])), blank=True)
    for node in between(first.gives.values, operands):
        pools = node.kind is Kind.OTHER and len(node.inputs) == 1 and node.output.numel() < node.inputs[0].numel()
        if pools and node.inputs[0] in labels:
            labels[node.output] = node.run(labels.__getitem__)[0].round()
        else:
            labels = follow(labels, [node])
    return labels


def _plain_factor(value: Value) -> float:
    pieces = expand(value, element_numbers(value).flatten()[:1]).pieces
    return next((piece.factor for piece in pieces if isinstance(piece.origin, Value) and piece.origin.varying), 1.0)


def _choices(
    attention: AttentionSpec, residual: ResidualSpec, shortcut: ShortcutSpec, stream: Stream, scores: Node
) -> Iterator[BranchSpec]:
    """Yield each branch that has as many windows, keys and queries as the scores have, the likeliest first."""
    matrices, queries, _ = products.rows_shape(scores, 0)
    keys, grid = products.rows_shape(scores, 1)[1], stream.grid
    for size, stride in product(_sides(keys, len(grid)), _sides(keys // queries, len(grid))):
        count = math.prod(math.ceil(side / length) for side, length in zip(grid, size, strict=True))
        if count * attention.heads != matrices or any(
            side % step for side, step in zip(size + grid, stride * 2, strict=True)
        ):
            continue
        is_padded = any(side % length for side, length in zip(grid, size, strict=True))
        windows = None if size == grid else replace(Windows.plain(size), sees_padding=is_padded)
        for of_queries, of_stream in product(_POOLINGS, _POOLINGS):
            body = replace(attention, windows=windows).with_steps(query_pool=_by_cells(of_queries, size, stride))
            own = replace(shortcut, pooling=_by_cells(of_stream, grid, stride))
            yield BranchSpec("attn", body, replace(residual, shortcut=own))


def _by_cells(how: Literal["max", "avg"], grid: tuple[int, ...], cell: tuple[int, ...]) -> PatchPoolSpec:
    pooled = tuple(side // step for side, step in zip(grid, cell, strict=True))
    return PatchPoolSpec(MapPoolSpec(how, pooled, cell, cell, (0,) * len(grid)))


def _sides(count: int, rank: int) -> list[tuple[int, ...]]:
    """List the boxes of so many cells, the most even first."""
    divisors = [side for side in range(1, count + 1) if count % side == 0]
    return sorted((sides for sides in product(divisors, repeat=rank) if math.prod(sides) == count), key=max)


def _same_rows(actual: Tensor, expected: Tensor) -> Tensor | None:
    """Return where each expected row lies among the actual ones, if they are the same rows in any order."""
    if actual.shape != expected.shape:
        return None
    direction = noise(actual.shape[1:])
    rows = (actual @ direction).argsort()[(expected @ direction).argsort().argsort()]
    return rows if same(actual[rows], expected) else None
