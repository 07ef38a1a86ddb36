"""One attention layer, from its projected q, k and v to the merged heads and their projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from vitspec.recovery.fitting import rotary
from vitspec.recovery.fitting.heads import Side, ValueProduct, read_scores, read_value_product
from vitspec.recovery.fitting.linear import POOLED, Linear, Misaligned, linear_after
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, not_a_norm
from vitspec.recovery.fitting.softmax import read_softmax, scaling_line
from vitspec.recovery.measurements import Logits, Projections, Rotations
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.sources import Source
from vitspec.recovery.views import NEARLY, Segment, TensorView, noise, same, scrambled_at
from vitspec.reference.parts import AttentionSpec, HeadNormSpec, NormSpec
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, between, no_product

HEADS = "structure.heads"


@dataclass(frozen=True, eq=False)
class Route:
    """The way from the scores to the weights that meet the values. Each view is [heads, one side, the other]."""

    logits: TensorView  # where the stretch that holds the softmax begins
    maps: TensorView | None  # where it ends, if that is not at the values
    last: TensorView  # from here on, elements keep their places
    factor: float = 1.0  # on the scores, before `logits`
    vary: Callable[[AttentionSpec], AttentionSpec] = lambda spec: spec


FindRoute = Callable[[Reading, str, TensorView], Route]


def direct(reading: Reading, part: str, scores: TensorView) -> Route:
    return Route(scores, None, scores)


@dataclass(frozen=True, eq=False)
class Prepared:
    """What happens to queries or keys between their projection and their product."""

    factor: float
    norm: HeadNormSpec | None
    rotation: rotary.Rotation | None
    segment: Segment


def read_attention(
    reading: Reading,
    part: str,
    qkv: Linear,
    score_nodes: Sequence[Node],
    mix_nodes: Sequence[Node],
    start: StreamView,
    find_route: FindRoute,
) -> tuple[AttentionSpec, TensorView]:
    """The spec, as yet without what follows the heads, and the merged heads [tokens, heads * size]."""
    scores = read_scores(qkv.gives, score_nodes, start.has_grid)
    route = find_route(reading, part, scores.view)
    mix = read_value_product(qkv.gives, route.last, mix_nodes)
    query, key = scores.sides[::-1] if mix.swapped else scores.sides
    logits, maps, last = (
        one and TensorView(one.values, one.index.mT if mix.swapped else one.index)
        for one in (route.logits, route.maps, route.last)
    )
    assert logits and last
    if maps and not is_identity(late := Segment(last, mix.weights)):
        raise Unrecognised("attention weights that are changed just before they meet the values", late.location)
    heads, size = query.low.shape
    where = score_nodes[0].location
    rotated = rotary.is_rotated(query) or rotary.is_rotated(key)
    if rotated and size % 2:
        raise Unrecognised("queries or keys whose features are mixed", where)
    in_place = torch.arange(size).expand(heads, size)
    order, *columns = rotary.pair_up(query, key, where) if rotated else (in_place, query.low, key.low)
    measure_projections(
        reading, qkv, {"queries": columns[0], "keys": columns[1], "values": mix.columns}, mix_nodes[0].location
    )

    prepared = [
        prepare(reading, f"{part}.after_{name}", qkv.gives[:, at.flatten()], _in_order(side, order), heads, rotated)
        for name, side, at in (("query", query, columns[0]), ("key", key, columns[1]))
    ]
    to_weights = Segment(reading.interned(logits), reading.interned(maps or mix.weights))
    softmax = read_softmax(reading, to_weights, start.has_grid)
    scale = prepared[0].factor * prepared[1].factor * route.factor * softmax.factor
    to_logits = between(scores.view.values, logits.values)
    line = scaling_line([*prepared[0].segment.path, *prepared[1].segment.path, *to_logits, *to_weights.path]) or where
    reading.measure(Logits(line, scale, size, heads, *qkv.reads.shape))
    check_values(qkv, mix)

    reading.assign(part, where, logit_bias=softmax.bias)
    reading.assign(f"{part}.scale", line)
    reading.stages[f"{part}.maps"] = to_weights.end
    if softmax.relative and softmax.bias:
        _undo_bias(reading, logits, softmax.bias.read(reading.weights).nan_to_num(neginf=0) / softmax.factor)
    axes = None
    if prepared[0].rotation and prepared[1].rotation:
        rotations = [one.rotation for one in prepared if one.rotation]
        prefix, grid = start.stream.prefix, start.stream.grid if start.has_grid else None
        location = rotations[0].location or rotations[1].location
        reading.measure(Rotations(location, rotations[0].phase, rotations[1].phase, prefix, grid))
        axes = rotary.turning_axes(rotations[0].phase[prefix:].unflatten(0, grid)) if grid else "on an unknown grid"
        for name, one, rotation in zip(("query", "key"), prepared, rotations, strict=True):
            cos, sin = Source.constant(rotation.phase.real), Source.constant(rotation.phase.imag)
            reading.assign(f"{part}.after_{name}.rotary", rotation.location, cos=cos, sin=sin)
            rotary.undo(reading, one.segment.end, rotation)
        for site in ("rotary", f"{part}.rotary"):
            reading.assign(site, rotations[0].location)
    biases = [
        qkv.assign(reading, f"{part}.{name}", at.flatten())
        for name, at in zip(("query", "key", "value"), (*columns, mix.columns), strict=True)
    ]
    spec = AttentionSpec(heads, size, mix.columns.shape[1], scale, biases[0], biases[1], biases[2])
    spec = replace(spec, query_norm=prepared[0].norm, key_norm=prepared[1].norm, rotary=axes)
    return route.vary(replace(spec, relative_bias=softmax.relative, masked=softmax.masked)), mix.gives


def read_projection(
    reading: Reading, part: str, spec: AttentionSpec, merged: TensorView, nodes: Sequence[Node], scope: Scope
) -> tuple[AttentionSpec, Linear]:
    try:
        projection = linear_after(merged, nodes, scope)
    except Misaligned as misaligned:
        raise merge_fault(merged, misaligned) from misaligned
    inner: NormSpec | None = None
    segment = Segment(merged, projection.reads)
    if not is_identity(segment):
        if fit := fit_norm(reading, segment):
            inner = fit.assign(reading, f"{part}.inner_norm")
        elif (factor := plain_factor(segment)) is not None:
            seen = f"The output of attention is scaled by {factor:.4g}."
            raise Violation("scaling.attention", seen, "The scale belongs on the logits.", segment.location)
        else:
            raise not_a_norm(reading, segment, "between attention and its projection")
    return replace(spec, inner_norm=inner, projection_bias=projection.assign(reading, f"{part}.proj")), projection


def merge_fault(merged: TensorView, misaligned: Misaligned) -> Unrecognised:
    if misaligned.how == POOLED:
        seen, hint = "The heads are summed or averaged.", "Put them side by side: [B, T, heads * d]."
        reducing = (
            node for node in Segment(merged, TensorView.whole(misaligned.operand)).path if node.kind is Kind.OTHER
        )
        return Violation(HEADS, seen, hint, next((node.location for node in reducing), misaligned.location))
    seen = f"Heads are merged across tokens: the next layer reads {misaligned.how}."
    hint = "Move the heads back behind the tokens before merging: x.transpose(1, 2).reshape(B, T, D)."
    return Violation(HEADS, seen, hint, scrambled_at(merged, misaligned.operand) or misaligned.location)


def measure_projections(reading: Reading, qkv: Linear, columns: dict[str, Tensor], location: Location | None) -> None:
    """Number the rows of the model's own weights that make q, k and v."""
    pieces = qkv.weight.pieces
    origins = {piece.origin: n for n, piece in reversed(list(enumerate(pieces)))}
    identity = torch.zeros(qkv.weight.shape[0], dtype=torch.long)
    for piece in pieces:
        first_entries = piece.parts[0][:, 0]
        identity = torch.where(first_entries >= 0, first_entries * len(pieces) + origins[piece.origin], identity)
    rows = {name: identity[at.flatten()] for name, at in columns.items()}
    repeated = [name for name, own in rows.items() if len(own.unique()) < len(own)]
    if repeated and "queries" not in repeated:
        raise Unrecognised(f"heads that share their {' and '.join(repeated)}", qkv.location)
    is_reused = any(torch.isin(ours, theirs).any() for ours, theirs in combinations(columns.values(), 2))
    reading.measure(Projections(qkv.nodes[-1].location, rows, location if is_reused else None))


def check_values(projection: Linear, mix: ValueProduct) -> None:
    segment = Segment(
        projection.gives[:, mix.columns.flatten()], TensorView(mix.values.values, mix.values.index.flatten(1))
    )
    if is_identity(segment):
        return
    if (factor := plain_factor(segment)) is not None:
        seen = f"The values are scaled by {factor:.4g}."
        raise Violation(
            "scaling.attention", seen, "The scale belongs on the logits, or on the queries.", segment.location
        )
    raise Unrecognised("values that are changed between their projection and the weighted sum", segment.location)


def prepare(reading: Reading, part: str, start: TensorView, operand: TensorView, heads: int, rotated: bool) -> Prepared:
    whole = segment = Segment(start, operand)
    norm, factor, rotation = None, 1.0, None
    if not whole.is_pointwise:
        # With a rotation, the norm ends at one of the cuts before it.
        scope = Scope(operand.values, min(value.order for value in start.values))
        ends = [start.at(cut) for cut in scope.cuts(start.values, no_product)][::-1] if rotated else [operand]
        tries = (
            (fit_norm(reading, Segment(start, end), groups, scaled=True), groups)
            for end in ends
            for groups in (heads, 1)
        )
        fit, groups = next(((fit, groups) for fit, groups in tries if fit), (None, 0))
        if fit is None:
            raise _bad_head_norm(reading, whole, heads)
        norm, factor = _head_norm(reading, part, fit, heads, groups), fit.factor
        segment = Segment(fit.gives, operand)
    if any(value.learned and not value.varying for node in segment.path for value in node.inputs) and (
        rotated or not norm
    ):
        raise Unrecognised("a learned factor or angle on the queries or keys", segment.location)
    if rotated:
        rotation = rotary.measure_rotation(segment)
        factor *= rotation.factor
    elif not norm:
        if (measured := plain_factor(segment)) is None:
            raise Unrecognised(
                "queries or keys that are changed in an unknown way before their product", segment.location
            )
        factor = measured
    return Prepared(factor, norm, rotation, whole)


def plain_factor(segment: Segment) -> float | None:
    if not segment.arithmetic:
        return 1.0
    x = noise(segment.start.shape)
    y = segment(x)
    factor = float(y[0, 0] / x[0, 0])
    return factor if same(y, x * factor) else None


def _in_order(side: Side, order: Tensor) -> TensorView:
    index = side.operand.index
    return TensorView(side.operand.values, index.gather(2, order.expand_as(index)).flatten(1))


def _head_norm(reading: Reading, part: str, fit: NormFit, heads: int, groups: int) -> HeadNormSpec:
    if groups != heads:
        return HeadNormSpec(fit.assign(reading, f"{part}.heads.norm"), "all heads")
    gain, bias = (one and one.map(lambda vector: vector.view(heads, -1)) for one in (fit.gain, fit.bias))
    tables = [one.read(reading.weights) for one in (gain, bias) if one]
    if all((table == table[:1]).all() for table in tables):
        shared = replace(fit, gain=gain and gain.map(lambda x: x[0]), bias=bias and bias.map(lambda x: x[0]))
        return HeadNormSpec(shared.assign(reading, f"{part}.heads.norm"), "head")
    return HeadNormSpec(replace(fit, gain=gain, bias=bias).assign(reading, f"{part}.heads.norm"), "head, own gains")


def _bad_head_norm(reading: Reading, segment: Segment, heads: int) -> Unrecognised:
    x = noise(segment.start.shape)
    size = x.shape[1] // heads
    nudged = x.clone()
    nudged[:, 0] += 1
    changed = (segment(nudged) - segment(x)).abs().amax(0) > NEARLY
    if heads > 1 and changed[size:].any() and not changed.all():
        seen = "The norm on queries or keys takes its statistics across heads."
        return Violation("structure.norm", seen, "Normalise the features of one head.", segment.location)
    return not_a_norm(reading, segment, "on queries or keys")


def _undo_bias(reading: Reading, logits: TensorView, table: Tensor) -> None:
    for value, part in logits.fill(table, blank=True).items():
        reading.remove_positions[value] = part.neg().add
