"""One attention layer, from its projected q, k and v to the merged heads and their projection."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from vitspec.recovery.fitting import logits, rotary
from vitspec.recovery.fitting.features import Prepared, plain_factor, prepare, prepare_values
from vitspec.recovery.fitting.heads import Scores, Side, ValueProduct, read_scores, read_value_product, shared_heads
from vitspec.recovery.fitting.linear import POOLED, Linear, Misaligned, linear_after
from vitspec.recovery.fitting.norms import fit_norm, is_identity, not_a_norm
from vitspec.recovery.fitting.offsets import Queries
from vitspec.recovery.fitting.softmax import read_softmax, scaling_line
from vitspec.recovery.fitting.value_residual import read_blend, read_gated_blend
from vitspec.recovery.fitting.windows import last_reordering
from vitspec.recovery.measurements import Logits, Projections
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.views import NEARLY, Segment, TensorView, earliest, scrambled_at
from vitspec.reference.parts import AttentionSpec, NormSpec
from vitspec.reference.parts.attention import FIRST_VALUES
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, Value, between
from vitspec.tracing.numbering import is_serial

HEADS = "structure.heads"
_UNIT_EPS = 1e-9  # below this, a norm's eps only guards a division, as that of F.normalize does


@dataclass(frozen=True, eq=False)
class Route:
    """The way from the scores to the weights on the values. Each view is [heads, windows, one side, the other]."""

    logits: TensorView  # where the stretch that holds the softmax begins
    maps: TensorView | None  # where it ends, if that is not at the values
    last: TensorView  # from here on, elements keep their places
    factor: float = 1.0  # on the scores, before `logits`
    vary: Callable[[AttentionSpec], AttentionSpec] = lambda spec: spec


FindRoute = Callable[[Reading, str, TensorView], Route]


def direct(reading: Reading, part: str, scores: TensorView) -> Route:
    return Route(scores, None, scores)


@dataclass(frozen=True, eq=False)
class Layers:
    """The products of one attention."""

    first: Sequence[Node]
    scores: Sequence[Node]
    mixes: Sequence[Node]  # of the weights and the values
    after: Sequence[Node]  # the next linear layers, which may be its projection
    beside: Sequence[Node] = ()  # of the queries and a table, to be added to the scores
    find_route: FindRoute = direct
    gate: Sequence[Node] = ()  # beside the first, for a blend of values


@dataclass(frozen=True, eq=False)
class Inputs:
    """The layer that makes the queries, and the one that makes the keys and values. Mostly they are one."""

    queries: Linear
    context: Linear
    start: StreamView
    count: int  # of the queries that are tokens; any further rows are padding


def read_attention(reading: Reading, part: str, inputs: Inputs, layers: Layers) -> tuple[AttentionSpec, TensorView]:
    """The spec, as yet without what follows the heads, and the merged heads [queries, heads * size]."""
    where = layers.scores[0].location
    scores, route, mix = _wiring(reading, part, inputs, layers)
    query, key = scores.sides[::-1] if mix.swapped else scores.sides
    heads, size = query.low.shape
    key_step, value_step = shared_heads(key, mix, where)
    key_side, values = key.every(key_step), mix.every(value_step)
    rotated = rotary.is_rotated(query) or rotary.is_rotated(key)
    if rotated and size % 2:
        raise Unrecognised("queries or keys whose features are mixed", where)
    order, *paired = rotary.pair_up(query, key, where) if rotated else (torch.arange(size)[None], query.low, key.low)
    made = {
        "query": (inputs.queries, paired[0]),
        "key": (inputs.context, paired[1][::key_step]),
        "value": (inputs.context, values.columns),
    }
    named = dict(zip(("queries", "keys", "values"), made.values(), strict=True))
    measure_projections(reading, named, layers.mixes[0].location)
    after_query, after_key = (
        prepare(reading, f"{part}.after_{name}", layer.gives[:, at.flatten()], operand, len(at), rotated)
        for (name, (layer, at)), operand in zip(
            made.items(), (_in_order(query, order), _in_order(key_side, order[::key_step])), strict=False
        )
    )

    def by_query(view: TensorView, swapped: bool = mix.swapped) -> TensorView:
        index, order = (view.index.mT if swapped else view.index).flatten(1, 2), query.members.flatten().argsort()
        index = index if len(order) == index.shape[1] and is_serial(order) else index[:, order]
        return reading.interned(TensorView(view.values, index[:, : inputs.count]))

    if route.maps and not is_identity(late := Segment(by_query(route.last), by_query(mix.weights, False))):
        raise Unrecognised("attention weights that are changed just before they meet the values", late.location)
    terms = {node.output: torch.zeros(node.output.shape, dtype=torch.float64) for node in layers.beside}
    to_weights = Segment(
        by_query(route.logits), by_query(route.maps) if route.maps else by_query(mix.weights, False), terms
    )
    keys = key.members.repeat_interleave(query.members.shape[1], 0)[query.members.flatten().argsort()][: inputs.count]
    softmax = read_softmax(reading, to_weights, keys, scores.is_cut or not inputs.start.is_first_grid)
    scale = after_query.factor * after_key.factor * route.factor * softmax.factor
    to_logits = between(scores.view.values, route.logits.values)
    line = scaling_line([*after_query.segment.path, *after_key.segment.path, *to_logits, *to_weights.path]) or where
    learned = [one for one in (softmax.temperature, after_query.temperature, after_key.temperature) if one]
    temperature = learned[0] if learned else None
    if len(learned) > 1 or (temperature and (temperature.shape != (heads,) or (route.maps and softmax.temperature))):
        raise Unrecognised("learned factors on the logits that are not one temperature", line)
    cosine = _is_cosine(after_query, after_key, scale, size, temperature is not None)
    reading.measure(
        Logits(line, scale, size, heads, inputs.count, inputs.start.stream.width, cosine or bool(temperature))
    )
    operand = TensorView(values.values.values, values.values.index.flatten(1))
    to_values = Segment(inputs.context.gives[:, values.columns.flatten()], operand)
    blend = next((node for node in to_values.path if node in reading.spine.blends), None)
    gate = None
    if layers.gate:
        gating = linear_after(inputs.start.view, layers.gate, reading.spine.scope)
        if not gating.reads.read().equal(inputs.context.reads.read()):
            raise Unrecognised("a gate on the values that reads other tokens than they do", gating.location)
        blend, value_norm, gate = layers.gate[0], None, read_gated_blend(reading, part, to_values, gating, heads)
    elif blend:
        value_norm = read_blend(reading, part, to_values, blend, len(values.columns))
    else:
        value_norm = prepare_values(reading, f"{part}.after_value", to_values, len(values.columns))
    if part == FIRST_VALUES.removesuffix(".values") and value_step == 1 and not scores.is_cut:
        reading.spine.first_values = operand

    reading.assign(part, where)
    reading.assign(f"{part}.scale", line)
    reading.assign(f"{part}.after_query.temperature", line, factors=temperature)
    biases = [layer.assign(reading, f"{part}.{name}", at.flatten()) for name, (layer, at) in made.items()]
    spec = replace(
        AttentionSpec(heads, size, mix.columns.shape[1], scale, biases[0], biases[1], biases[2]),
        query_norm=after_query.norm,
        key_norm=after_key.norm,
        value_norm=value_norm,
        key_heads=heads // key_step if key_step > 1 else None,
        value_heads=heads // value_step if value_step > 1 else None,
        temperature=temperature is not None,
        cosine=cosine,
        value_residual=blend is not None,
        value_gate=gate,
    )
    as_projected = after_query.segment.end.read()[: inputs.count].unflatten(1, (heads, size)) / after_query.factor
    pairs = logits.Pairs(to_weights, softmax, keys, scores.is_cut, _cutting_line(inputs, query) or where, where)
    queries = Queries(as_projected, inputs.queries.gives, paired[0])
    spec, layout = logits.read_terms(reading, part, spec, inputs.start, pairs, layers.beside, queries)
    if after_query.rotation and after_key.rotation:
        turned = [(after_query.rotation, _in_order(query, order)), (after_key.rotation, _in_order(key, order))]
        spec = rotary.assign_rotations(reading, part, spec, inputs.start, turned, layout)
    if route.maps and (layout or layers.beside or inputs.queries is not inputs.context):
        raise Unrecognised("heads that are mixed, in an attention that is not of all tokens to all", where)
    if blend and (layout or layers.beside or route.maps or inputs.queries is not inputs.context):
        raise Unrecognised("value residuals in an attention that is not a plain one", blend.location)
    return route.vary(spec), mix.gives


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


def measure_projections(reading: Reading, made: Mapping[str, tuple[Linear, Tensor]], location: Location | None) -> None:
    """Number the rows of the model's own weights that make q, k and v. `made` has the layer and the columns of each."""
    origins: list[str | Value] = [piece.origin for layer, _ in made.values() for piece in layer.weight.pieces]
    rows = {}
    for name, (layer, columns) in made.items():
        identity = torch.zeros(layer.weight.shape[0], dtype=torch.long)
        for piece in layer.weight.pieces:
            firsts = piece.parts[0][:, 0]
            identity = torch.where(firsts >= 0, firsts * len(origins) + origins.index(piece.origin), identity)
        rows[name] = identity[columns.flatten()]
    last = list(made.values())[-1][0]
    repeated = [name for name, own in rows.items() if len(own.unique()) < len(own)]
    if repeated and "queries" not in repeated:
        raise Unrecognised(f"heads that share the weights of their {' and '.join(repeated)}", last.location)
    pairs = combinations(made.values(), 2)
    is_reused = any(first is second and torch.isin(ours, theirs).any() for (first, ours), (second, theirs) in pairs)
    reading.measure(Projections(last.nodes[-1].location, rows, location if is_reused else None))


def _wiring(reading: Reading, part: str, inputs: Inputs, layers: Layers) -> tuple[Scores, Route, ValueProduct]:
    """With the heads that share their keys side by side."""
    start, is_padded = inputs.start, len(inputs.queries.gives.index) > inputs.count
    scores = read_scores(inputs.queries.gives, inputs.context.gives, layers.scores, start.is_first_grid, is_padded)

    def onwards(scores: Scores) -> tuple[Scores, Route, ValueProduct]:
        route = layers.find_route(reading, part, scores.view)
        members = scores.sides[0].members, scores.sides[1].members
        return scores, route, read_value_product(inputs.context.gives, route.last, members, layers.mixes)

    found = onwards(scores)
    keys = scores.sides[not found[2].swapped].low[:, 0]
    order = (keys[:, None] == keys).long().argmax(1).argsort(stable=True)
    return found if (order.diff() == 1).all() else onwards(scores.with_heads(order))


def _in_order(side: Side, order: Tensor) -> TensorView:
    index = side.operand.index
    return TensorView(side.operand.values, index.gather(2, order.expand_as(index)).flatten(1))


def _is_cosine(query: Prepared, key: Prepared, scale: float, size: int, is_learned: bool) -> bool:
    """Both have unit length, and a factor sharpens their product. With no factor, or too small a one, it is a slip."""
    is_unit = math.isclose(scale * size, 1, rel_tol=NEARLY)  # then any learned gain is that factor
    norms = [
        one.norm.norm for one in (query, key) if one.norm and (is_unit or not one.norm.norm.gain or one.gain_is_by_head)
    ]
    if sum(norm.kind == "rms" and not norm.bias and (norm.eps < _UNIT_EPS or norm.eps_outside) for norm in norms) < 2:
        return False
    is_usual = any(math.isclose(scale, usual, rel_tol=NEARLY) for usual in (size**-0.5, 1))
    is_learned = is_learned or (is_unit and all(norm.gain for norm in norms))
    return is_learned or query.gain_is_by_head or key.gain_is_by_head or (scale * size > 1 + NEARLY and not is_usual)


def _cutting_line(inputs: Inputs, query: Side) -> Location | None:
    """The line that deals the tokens out to their windows, before their projection or else after it."""
    for start, end in ((earliest(inputs.start.view), inputs.queries.reads), (inputs.queries.gives, query.operand)):
        path = between(start.values, end.values) if len(query.members) > 1 else []
        moves = (node for node in path if node.kind is Kind.MOVE and node.output.ndim > 2)
        if cut := [node for node in moves if node.output.shape[-2] == query.members.shape[1]]:
            return last_reordering([node for node in path if node.order <= cut[0].order], start.labels(path))
    return None
