"""Recognise how tokens become one vector: by a mean or maximum, or by attention from a learned query."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting import attention
from vitspec.recovery.fitting.features import prepare, prepare_values
from vitspec.recovery.fitting.heads import operand_rows, read_value_product
from vitspec.recovery.fitting.linear import Linear
from vitspec.recovery.fitting.logits import measure_reach
from vitspec.recovery.fitting.softmax import read_softmax, scaling_line
from vitspec.recovery.measurements import Logits
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source, stack_rows
from vitspec.recovery.views import Segment, TensorView, places
from vitspec.reference.parts import AttentionPoolSpec, AttentionSpec, Pooling, PoolSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value


def fit_pooling(segment: Segment, tokens: Sequence[int], prefix: int, patches: int) -> PoolSpec | None:
    """Fit a token, a mean or a maximum to each part of a stretch from the rows `tokens` to [parts, width]."""
    x = noise(segment.start.shape)
    # In the second probe the prefix tokens win every maximum that they take part in.
    raised = x + 3.0 * (torch.tensor(tokens) < prefix)[:, None]
    probes = [(probe, segment(probe)) for probe in (x, raised)]
    parts = []
    for part in range(segment.end.shape[0]):
        rows = _rows_of_maximum(probes, part, tokens, prefix)
        if len(rows) > 1:
            parts.append(pooling("max", rows, prefix, patches, segment.location))
            continue
        weights = _token_weights(segment, part, x)
        if not all(same(y[part], weights @ probe) for probe, y in probes):
            return None
        rows = [token for token, weight in zip(tokens, weights.tolist(), strict=True) if abs(weight) > 1e-14]
        _check_weights(weights[weights.abs() > 1e-14], torch.tensor(rows) >= prefix, segment.location)
        parts.append(pooling("mean" if len(rows) > 1 else "token", rows, prefix, patches, segment.location))
    return PoolSpec(tuple(parts))


def pooling(how: str, rows: Sequence[int], prefix: int, patches: int, location: Location | None) -> Pooling:
    covered = sum(token >= prefix for token in rows)
    whole = covered == patches > 0 and len(rows) > 1
    if not whole and len(rows) > 1 and covered:
        raise Faulty(faults.PartialPooling(location, how, covered, patches, prefix))
    return Pooling(how, tuple(token for token in rows if token < prefix or not whole), whole)  # type: ignore[arg-type]


def _rows_of_maximum(probes: list[tuple[Tensor, Tensor]], part: int, tokens: Sequence[int], prefix: int) -> list[int]:
    """Return all the tokens or else the patches, if this part of each probe's result is their maximum. Else none."""
    patches = [token for token in tokens if token >= prefix]
    for rows in (list(tokens), patches):
        chosen = torch.isin(torch.tensor(tokens), torch.tensor(rows, dtype=torch.long))
        if rows and all(same(y[part], x[chosen].amax(0)) for x, y in probes):
            return rows
    return []


def _token_weights(segment: Segment, part: int, x: Tensor) -> Tensor:
    with torch.enable_grad():
        probe = x.clone().requires_grad_()
        return torch.autograd.grad(segment(probe)[part, 0], probe)[0][:, 0]


def _check_weights(weights: Tensor, is_patch: Tensor, location: Location | None) -> None:
    if not len(weights):
        raise Unrecognised("a readout that ignores the tokens", location)
    total, on_patches = float(weights.sum()), weights[is_patch]
    if len(on_patches) and not same(on_patches, on_patches[:1].expand_as(on_patches), NEARLY):
        raise Faulty(faults.WrongReadout(location, faults.Output.WEIGHED_BY_PLACE))
    if not same(weights, weights[:1].expand_as(weights)) or (len(weights) == 1 and abs(total - 1) > 1e-12):
        raise Unrecognised("a weighted blend of tokens that is no known pooling", location)
    if abs(total - 1) > NEARLY:
        raise Faulty(faults.UnscaledMean(location, float(weights[0]), total))
    if abs(total - 1) > 1e-12:
        raise Unrecognised("a mean whose divisor is rounded", location)


def fit_score_pool(reading: Reading, tokens: TensorView, score: Linear, scope: Scope) -> TensorView | None:
    """Return the pooled vector, if `tokens` are summed with a softmax of their `score` as the weights."""
    x = noise(tokens.shape)
    expected = (score.weight.read(reading.weights) @ x.T).softmax(dim=-1) @ x
    for cut in scope.cuts(tokens.values, lambda _: True):
        end = TensorView((cut,), element_numbers(cut).reshape(1, -1))
        if end.shape == expected.shape and same(Segment(tokens, end)(x), expected):
            return end
    return None


def read_attention_pool(
    reading: Reading, part: str, projected: Linear, levels: Sequence[Sequence[Node]], scope: Scope, skips: int
) -> tuple[AttentionPoolSpec, TensorView, int]:
    """Read attention from one learned query to the tokens, whose keys and values the layer `projected` makes.

    `levels` are the products after that layer. Returns the spec, its result and how many levels it took.
    """
    scores, mixes, after = levels
    logits, columns, keys, queries = _pool_scores(projected, scores)
    heads, size = columns.shape
    members = torch.zeros(1, 1, dtype=torch.long), torch.arange(logits.shape[2])[None]
    mix = read_value_product(projected.gives, logits[:, None], members, mixes)
    made = {"keys": (projected, columns), "values": (projected, mix.columns)}
    attention.measure_projections(reading, made, mixes[0].location)
    key = prepare(reading, f"{part}.attn.after_key", projected.gives[:, columns.flatten()], keys, heads, False)
    to_weights = Segment(logits, mix.weights[:, 0])
    softmax = read_softmax(reading, to_weights)
    measure_reach(reading, to_weights, softmax.allowed.all(0), has_grid=True)
    if softmax.bias or softmax.temperature or key.temperature or not softmax.allowed.all():
        raise Unrecognised("attention pooling with a bias, a mask or a learned temperature", to_weights.location)
    values = Segment(
        projected.gives[:, mix.columns.flatten()], TensorView(mix.values.values, mix.values.index.flatten(1))
    )
    value_norm = prepare_values(reading, f"{part}.attn.after_value", values, heads)
    factor, projects, query_bias = _read_query(reading, part, queries, projected.reads.shape[1], scores[0].location)
    scale, line = factor * key.factor * softmax.factor, scaling_line([*key.segment.path, *to_weights.path])
    tokens, width = projected.reads.shape
    reading.measure(Logits(line or scores[0].location, scale, size, heads, tokens, width))
    biases = [
        projected.assign(reading, f"{part}.attn.{name}", at.flatten())
        for name, at in (("key", columns), ("value", mix.columns))
    ]
    spec = AttentionSpec(heads, size, mix.columns.shape[1], scale, query_bias, biases[0], biases[1])
    spec = spec.with_steps(key_norm=key.norm, value_norm=value_norm)
    if not after or mix.gives.shape[1] != projected.reads.shape[1] != after[0].output.numel():
        raise Unrecognised("attention pooling with no projection back to the width", mixes[0].location)
    spec, projection = attention.read_projection(reading, f"{part}.attn", spec, mix.gives, after, scope)
    if projection.gives.shape[1] == projected.reads.shape[1]:
        return AttentionPoolSpec(spec, projects, skips), projection.gives, 3
    # That layer is the head, or a projection to another width; either way a step of its own.
    for name in ("weight", "bias"):
        reading.sources.pop(f"{part}.attn.proj.{name}", None)
    return AttentionPoolSpec(replace(spec, projection=False, projection_bias=False), projects, skips), mix.gives, 2


def _pool_scores(projected: Linear, nodes: Sequence[Node]) -> tuple[TensorView, Tensor, TensorView, Source]:
    """Return the scores [heads, 1, keys], the key columns [heads, size], the key operand and the constant query."""
    outputs = places([node.output for node in nodes])
    inputs = places(list(dict.fromkeys(products.activation(node) for node in nodes)))
    scores, columns, keys, queries = [], [], [], []
    for node in nodes:
        side = products.operands(node).index(products.activation(node))
        query = products.operands(node)[1 - side]
        tokens, read = operand_rows(projected.gives, node, side)
        entries = products.rows(node, 1 - side, element_numbers(query))
        if entries.shape[1] != 1 or tokens.shape[1] != projected.gives.shape[0] or (tokens != tokens[:1]).any():
            raise Unrecognised("attention pooling with several queries, or over part of the tokens", node.location)
        order = tokens[0].argsort()
        scores.append(products.results(node, 1 - side, outputs[node.output])[..., order])
        keys.append(products.rows(node, side, inputs[products.activation(node)])[:, order])
        columns.append(read[:, 0])
        queries.append(expand(query, entries.flatten()))
    operand = TensorView(tuple(inputs), torch.cat(keys).transpose(0, 1).flatten(1))
    return TensorView(tuple(outputs), torch.cat(scores)), torch.cat(columns), operand, stack_rows(queries)


def _read_query(
    reading: Reading, part: str, query: Source, width: int, location: Location | None
) -> tuple[float, bool, bool]:
    """Split the constant query into a latent and its projection. Returns its factor, and which of them it has."""
    if not query.pieces:
        raise Unrecognised("attention pooling with a query that is not learned", location)
    factor = query.pieces[0].factor
    query = query * (1 / factor)
    query = replace(query, pieces=tuple(replace(piece, factor=round(piece.factor, 12)) for piece in query.pieces))
    for piece in query.pieces:
        node = piece.origin.node if isinstance(piece.origin, Value) else None
        if node is None or node.kind is not Kind.PRODUCT or piece.index.min() < 0:
            continue
        for side, latent in enumerate(products.operands(node)):
            rows = products.rows(node, side, element_numbers(latent))
            if rows.shape != (1, 1, width):
                continue
            matrix = products.operands(node)[1 - side]
            weight = expand(matrix, products.rows(node, 1 - side, element_numbers(matrix))[0][piece.index])
            bias = replace(query, pieces=tuple(other for other in query.pieces if other is not piece))
            reading.assign(part, node.location, latent=expand(latent, rows.flatten()))
            reading.assign(
                f"{part}.attn.query", node.location, weight=weight, bias=None if reading.is_nothing(bias) else bias
            )
            return factor, True, not reading.is_nothing(bias)
    if query.shape != (width,):
        raise Unrecognised("attention pooling whose query is made in an unknown way", location)
    reading.assign(part, location, latent=query)
    return factor, False, False
