"""One attention layer, from its projected q, k and v to the merged heads and their projection."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.fitting import logits, rotary
from vitspec.recovery.fitting.features import Prepared, plain_factor, prepare, prepare_values
from vitspec.recovery.fitting.heads import Operand, Scores, ValueProduct, read_scores, read_value_product, shared_heads
from vitspec.recovery.fitting.linear import Linear, Misaligned, Misalignment, linear_after
from vitspec.recovery.fitting.norms import fit_norm, is_identity, not_a_norm
from vitspec.recovery.fitting.offsets import ProjectedQueries
from vitspec.recovery.fitting.output_gate import read_output_gate
from vitspec.recovery.fitting.patch_pools import PatchPoolFit
from vitspec.recovery.fitting.query_residual import read_query_residual
from vitspec.recovery.fitting.route import Route, read_route
from vitspec.recovery.fitting.softmax import SoftmaxFit, read_softmax, scaling_line
from vitspec.recovery.fitting.value_residual import read_blend, read_gated_blend
from vitspec.recovery.fitting.windows import last_reordering
from vitspec.recovery.measurements import Logits, Projections
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, earliest, scrambled_at
from vitspec.reference.parts import AttentionSpec
from vitspec.reference.parts.attention_steps import STEPS, Elementwise, Slot
from vitspec.reference.parts.flexible_attention import FIRST_VALUES
from vitspec.results import Location
from vitspec.tolerances import EXACT, NEARLY
from vitspec.tracing.graph import Kind, Node, Scope, Value, between
from vitspec.tracing.numbering import is_serial

_UNIT_EPS = 1e-9  # below this, a norm's eps only guards a division, as that of F.normalize does


@dataclass(frozen=True, eq=False)
class AttentionLayers:
    """The products of one attention."""

    first: Sequence[Node]  # the linear layers that make q, k and v
    scores: Sequence[Node]  # of the queries and the keys
    mixes: Sequence[Node]  # of the weights and the values
    after: Sequence[Node]  # the next linear layers, which may be its projection
    beside: Sequence[Node] = ()  # of the queries and a table, to be added to the scores
    mixings: Sequence[Sequence[Node]] = ()  # each level of linear layers between the scores and the mixes
    gate: Sequence[Node] = ()  # beside the first, for a blend of values


@dataclass(frozen=True, eq=False)
class Inputs:
    """The layer that makes the queries, and the one that makes the keys and values. Mostly they are one."""

    queries: Linear
    context: Linear
    start: StreamView
    count: int  # of the queries that are tokens; any further rows are padding
    is_gated: bool = False  # some of the queries' layer goes round the heads
    pools: Mapping[str, PatchPoolFit] = field(default_factory=dict)  # that the layers' results have been through


@dataclass(frozen=True, eq=False)
class _Wiring:
    """Who meets whom, as the labels show it. Heads that share their keys lie side by side."""

    scores: Scores
    route: Route
    mix: ValueProduct
    query: Operand
    key: Operand
    key_run: int  # how many heads in a row share their keys
    value_run: int
    is_rotated: bool
    order: Tensor  # [heads or 1, size]: the places of a head, with rotated pairs side by side
    columns: dict[str, Tensor]  # for "query", "key" and "value", [heads, size]: the projection's outputs that make it


@dataclass(frozen=True, eq=False)
class _Scale:
    """All the factors on q·k, wherever the model applies them."""

    fixed: float
    temperature: Source | None  # [heads]
    location: Location | None


def read_attention(
    reading: Reading, part: str, inputs: Inputs, layers: AttentionLayers
) -> tuple[AttentionSpec, TensorView]:
    """Read an attention from its projections to its merged heads, with whichever steps it takes on the way.

    Returns the spec, as yet without what follows the heads, and the merged heads [queries, heads * size]. The source of
    each weight goes into `reading` under a name that begins with `part`, and so does all that is measured.

    Take a model that computes, with 4 heads of size 8:

        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        logits = self.q_norm(q) @ k.mT * self.temperature
        mixed = (logits * 8**-0.5 + self.table).softmax(-1) @ v

    1. *Wiring.* Labels go from the result of `qkv` to the operands of the two products. They show which 8 of its 96
       columns make each head of q, k and v, and which tokens meet. Weights that meet the wrong values show here. The
       steps on the logits and on the weights are read on the way, since labels must pass through them. The rows
       of the weights behind those columns are measured too, so that a rule can tell if q, k and v share any.
    2. *Queries and keys.* The stretch from a head's columns to its operand is run on noise. That of q equals a norm,
       which becomes the step `query_norm`. That of k changes nothing.
    3. *Softmax.* The stretch from the scores to the weights is run on noise too. It equals a softmax over the keys with
       the factor 8**-0.5, a learned factor for each head, and a table that is added.
    4. *Scale.* The factors that 2 and 3 found are multiplied, so it does not matter where the model applies them. The
       learned one becomes the step `temperature`.
    5. *Values.* Their stretch is nothing here. It may be a norm, or a blend with the first block's values.
    6. *Bias.* The table becomes the step `relative_bias`. A mask or a partition would become windows here.
    7. *Rotations* come last, since their angles are stored window by window.

    A stretch that equals no known step raises `Unrecognised`, and one that is plainly a slip raises `Faulty`. The
    order above decides which of two faults is named.
    """
    wiring = _read_wiring(reading, part, inputs, layers)
    where, heads, size = layers.scores[0].location, wiring.query.heads, wiring.query.size
    projections = {
        "query": (inputs.queries, wiring.columns["query"]),
        "key": (inputs.context, wiring.columns["key"]),
        "value": (inputs.context, wiring.columns["value"]),
    }
    in_words = dict(zip(("queries", "keys", "values"), projections.values(), strict=True))
    measure_projections(reading, in_words, layers.mixes[0].location)

    query, key = _read_queries_and_keys(reading, part, inputs, wiring)
    pairs = _read_pairs(reading, inputs, layers, wiring)
    scale = _read_scale(wiring, query, key, pairs, where)
    has_temperature = scale.temperature is not None
    cosine = _is_cosine(query, key, scale.fixed, size, has_temperature)
    reading.measure(
        Logits(
            scale.location,
            scale=scale.fixed,
            head_size=size,
            heads=heads,
            tokens=inputs.count,
            width=inputs.start.stream.width,
            is_free=cosine or has_temperature,
        )
    )
    value_steps = _read_values(reading, part, inputs, layers, wiring)

    reading.assign(part, where)
    reading.assign(f"{part}.scale", scale.location)
    reading.assign(f"{part}.{STEPS['temperature'].path}", scale.location, factors=scale.temperature)
    has_bias = {}
    for name, (layer, columns) in projections.items():
        has_bias[name] = layer.assign(reading, f"{part}.{name}", columns.flatten())
    spec = AttentionSpec(
        heads=heads,
        head_size=size,
        value_size=wiring.mix.columns.shape[1],
        scale=scale.fixed,
        query_bias=has_bias["query"],
        key_bias=has_bias["key"],
        value_bias=has_bias["value"],
        key_heads=heads // wiring.key_run if wiring.key_run > 1 else None,
        value_heads=heads // wiring.value_run if wiring.value_run > 1 else None,
        cosine=cosine,
    )
    spec = spec.with_steps(
        query_norm=query.norm, key_norm=key.norm, temperature=has_temperature, **value_steps, **wiring.route.steps
    )

    for name, pool in inputs.pools.items():
        spec = spec.with_steps(
            **{f"{name}_pool": pool.assign(reading, f"{part}.after_{name}.pool", wiring.columns[name])}
        )

    queries = _projected_queries(reading, inputs, wiring, query, scale)
    spec, layout = logits.read_terms(reading, part, spec, inputs.start, pairs, layers.beside, queries)
    if query.rotation and key.rotation:  # both or neither: a side that is not turned has angles of zero
        if inputs.pools:
            raise Unrecognised("rotary positions on pooled queries or keys", where)
        turned = [
            (query.rotation, _in_order(wiring.query, wiring.order)),
            (key.rotation, _in_order(wiring.key, wiring.order)),
        ]
        spec = rotary.assign_rotations(reading, part, spec, inputs.start, turned, layout)
    if inputs.pools and layers.after:
        of_tokens, merged = read_query_residual(query, wiring.mix.gives, layers.after, inputs.start.stream.prefix)
        return spec.with_steps(query_residual=of_tokens), merged
    return spec, wiring.mix.gives


def read_projection(
    reading: Reading,
    part: str,
    spec: AttentionSpec,
    merged: TensorView,
    nodes: Sequence[Node],
    scope: Scope,
    gate: Linear | None = None,
) -> tuple[AttentionSpec, Linear]:
    """Read the linear layer after the merged heads, and any norm before it, or a gate that the layer `gate` makes."""
    try:
        projection = linear_after(merged, nodes, scope)
    except Misaligned as misaligned:
        raise merge_fault(merged, misaligned) from misaligned
    segment = Segment(merged, projection.reads)
    if gate:
        spec = spec.with_steps(output_gate=read_output_gate(reading, part, spec.heads, gate, segment))
    elif not is_identity(segment):
        fit = fit_norm(reading, segment)
        if fit is None:
            raise _bad_output_step(reading, segment)
        spec = spec.with_steps(inner_norm=fit.assign(reading, f"{part}.inner_norm"))
    return replace(spec, projection_bias=projection.assign(reading, f"{part}.proj")), projection


def merge_fault(merged: TensorView, misaligned: Misaligned) -> Unrecognised:
    """Explain why the rows that follow the heads are not the tokens, each with its heads side by side."""
    if misaligned.how is Misalignment.POOLED:
        path = Segment(merged, TensorView.whole(misaligned.operand)).path
        reducing = [node for node in path if node.kind is Kind.OTHER]
        location = reducing[0].location if reducing else misaligned.location
        return Faulty(faults.MiswiredHeads(location, faults.Heads.POOLED))
    location = scrambled_at(merged, misaligned.operand) or misaligned.location
    return Faulty(faults.MiswiredHeads(location, faults.Heads.MERGED_ACROSS_TOKENS, misaligned.how))


def measure_projections(reading: Reading, made: Mapping[str, tuple[Linear, Tensor]], location: Location | None) -> None:
    """Number the rows of the model's own weights that make q, k and v. `made` has the layer and the columns of each."""
    origins: list[str | Value] = []
    for layer, _ in made.values():
        origins += [piece.origin for piece in layer.weight.pieces]
    rows = {}
    for name, (layer, columns) in made.items():
        identity = torch.zeros(layer.weight.shape[0], dtype=torch.long)
        for piece in layer.weight.pieces:
            # A row is known by its tensor and by where it begins there, which the first part of an index tells.
            firsts = piece.parts[0][:, 0]
            identity = torch.where(firsts >= 0, firsts * len(origins) + origins.index(piece.origin), identity)
        rows[name] = identity[columns.flatten()]
    last, _ = list(made.values())[-1]
    repeated = [name for name, numbers in rows.items() if len(numbers.unique()) < len(numbers)]
    if repeated and "queries" not in repeated:
        raise Unrecognised(f"heads that share the weights of their {' and '.join(repeated)}", last.location)
    reused_at = None
    for (layer, columns), (other_layer, other_columns) in combinations(made.values(), 2):
        if layer is other_layer and torch.isin(columns, other_columns).any():
            reused_at = location
    reading.measure(Projections(last.nodes[-1].location, rows, reused_at))


def _read_wiring(reading: Reading, part: str, inputs: Inputs, layers: AttentionLayers) -> _Wiring:
    where = layers.scores[0].location
    is_padded = len(inputs.queries.gives.index) > inputs.count
    projected = inputs.queries.gives, inputs.context.gives
    scores = read_scores(*projected, layers.scores, inputs.start.is_first_grid, is_padded)
    route, mix = _follow_to_values(reading, part, inputs, layers, scores)
    _, key = mix.queries_and_keys(scores)
    by_keys = _grouped_by_keys(key)
    if not (by_keys.diff() == 1).all():  # the reference has the heads that share their keys side by side
        scores = scores.with_heads(by_keys)
        route, mix = _follow_to_values(reading, part, inputs, layers, scores)

    query, key = mix.queries_and_keys(scores)
    key_run, value_run = shared_heads(key, mix, where)
    is_rotated = rotary.is_rotated(query) or rotary.is_rotated(key)
    order, query_columns, key_columns = torch.arange(query.size)[None], query.columns, key.columns
    if is_rotated:
        if query.size % 2:
            raise Unrecognised("queries or keys whose features are mixed", where)
        order, query_columns, key_columns = rotary.pair_up(query, key, where)
    columns = {"query": query_columns, "key": key_columns[::key_run], "value": mix.columns[::value_run]}
    return _Wiring(scores, route, mix, query, key, key_run, value_run, is_rotated, order, columns)


def _grouped_by_keys(key: Operand) -> Tensor:
    """Order the heads so that those with the same keys follow each other: the keys a, b, a, b give [0, 2, 1, 3]."""
    first_columns = key.columns[:, 0].tolist()
    first_head_alike = [first_columns.index(column) for column in first_columns]
    return torch.tensor(first_head_alike).argsort(stable=True)


def _follow_to_values(
    reading: Reading, part: str, inputs: Inputs, layers: AttentionLayers, scores: Scores
) -> tuple[Route, ValueProduct]:
    route = read_route(reading, part, scores.view, layers.mixings)
    members = scores.sides[0].members, scores.sides[1].members
    return route, read_value_product(inputs.context.gives, route.last, members, layers.mixes)


def _read_queries_and_keys(reading: Reading, part: str, inputs: Inputs, wiring: _Wiring) -> tuple[Prepared, Prepared]:
    def read(name: str, layer: Linear, operand: TensorView) -> Prepared:
        columns = wiring.columns[name]
        projected = layer.gives[:, columns.flatten()]
        return prepare(reading, f"{part}.after_{name}", projected, operand, len(columns), wiring.is_rotated)

    query = read("query", inputs.queries, _in_order(wiring.query, wiring.order))
    key = read("key", inputs.context, _in_order(wiring.key.every(wiring.key_run), wiring.order[:: wiring.key_run]))
    return query, key


def _read_pairs(reading: Reading, inputs: Inputs, layers: AttentionLayers, wiring: _Wiring) -> logits.Pairs:
    """Lay the logits and the weights out as [heads, queries, keys], and read the softmax between them."""
    route, mix, where = wiring.route, wiring.mix, layers.scores[0].location
    token_order = wiring.query.members.flatten().argsort()

    def by_query(view: TensorView, is_swapped: bool) -> TensorView:
        index = (view.index.mT if is_swapped else view.index).flatten(1, 2)
        if len(token_order) != index.shape[1] or not is_serial(token_order):
            index = index[:, token_order]
        return reading.interned(TensorView(view.values, index[:, : inputs.count]))

    weights = by_query(mix.weights, False)
    if route.maps:
        late = Segment(by_query(route.last, mix.swapped), weights)
        if not is_identity(late):
            raise Unrecognised("attention weights that are changed just before they meet the values", late.location)
        weights = by_query(route.maps, mix.swapped)
    terms = {node.output: torch.zeros(node.output.shape, dtype=torch.float64) for node in layers.beside}
    segment = Segment(by_query(route.logits, mix.swapped), weights, terms)
    keys = wiring.key.members.repeat_interleave(wiring.query.members.shape[1], 0)[token_order][: inputs.count]
    may_be_single = wiring.scores.is_cut or not inputs.start.is_first_grid
    softmax = read_softmax(reading, segment, keys, may_be_single, route.largest_logit)
    cut_at = _cutting_line(inputs, wiring.query) or where
    return logits.Pairs(segment, softmax, keys, wiring.scores.is_cut, cut_at, where)


def _read_scale(wiring: _Wiring, query: Prepared, key: Prepared, pairs: logits.Pairs, where: Location | None) -> _Scale:
    route, softmax = wiring.route, pairs.softmax
    to_logits = between(wiring.scores.view.values, route.logits.values)
    line = scaling_line([*query.segment.path, *key.segment.path, *to_logits, *pairs.segment.path]) or where
    places = softmax.temperature, route.temperature, query.temperature, key.temperature
    learned = [source for source in places if source]
    temperature = learned[0] if learned else None
    is_per_head = temperature is None or temperature.shape == (wiring.query.heads,)
    if len(learned) > 1 or not is_per_head:
        raise Unrecognised("learned factors on the logits that are not one temperature", line)
    _check_late_factors(route, softmax, line)
    return _Scale(query.factor * key.factor * route.factor * softmax.factor, temperature, line)


def _check_late_factors(route: Route, softmax: SoftmaxFit, line: Location | None) -> None:
    """The reference applies all factors before the steps on the logits. Only a linear step lets a plain one through."""
    kinds = [STEPS[name] for name in route.steps if STEPS[name].slot is Slot.LOGITS]
    if kinds and softmax.temperature:
        raise Unrecognised("learned factors on the logits that are not one temperature", line)
    is_scaled_late = not math.isclose(softmax.factor, 1, rel_tol=EXACT)
    if is_scaled_late and any(isinstance(kind, Elementwise) for kind in kinds):
        raise Unrecognised("logits that are scaled after a step that is not linear", line)


def _read_values(
    reading: Reading, part: str, inputs: Inputs, layers: AttentionLayers, wiring: _Wiring
) -> dict[str, Any]:
    """Return the settings of the steps on the values. The first attention's values are noted for later blends."""
    values = wiring.mix.every(wiring.value_run)
    heads = len(values.columns)
    operand = TensorView(values.values.values, values.values.index.flatten(1))
    segment = Segment(inputs.context.gives[:, values.columns.flatten()], operand)
    blends = [node for node in segment.path if node in reading.spine.blends]
    steps: dict[str, Any]
    if layers.gate:
        gate = linear_after(inputs.start.view, layers.gate, reading.spine.scope)
        if not gate.reads.read().equal(inputs.context.reads.read()):
            raise Unrecognised("a gate on the values that reads other tokens than they do", gate.location)
        steps = {"value_gate": read_gated_blend(reading, part, segment, gate, wiring.query.heads)}
    elif blends:
        steps = {"value_norm": read_blend(reading, part, segment, blends[0], heads), "value_blend": True}
    else:
        steps = {"value_norm": prepare_values(reading, f"{part}.after_value", segment, heads)}
    has_padding = wiring.scores.is_cut and operand.shape[0] > inputs.count
    if f"{part}.values" == FIRST_VALUES and wiring.value_run == 1 and not has_padding:
        reading.spine.first_values = operand
    return steps


def _projected_queries(
    reading: Reading, inputs: Inputs, wiring: _Wiring, query: Prepared, scale: _Scale
) -> ProjectedQueries:
    """Take the factors off the traced queries, which leaves them as the reference has them."""
    values = query.segment.end.read()[: inputs.count].unflatten(1, wiring.query.columns.shape) / query.factor
    temperature, names = None, set()
    if scale.temperature:
        temperature, names = scale.temperature.read(reading.weights), scale.temperature.names
        if query.temperature:
            values = values / temperature[:, None]
    return ProjectedQueries(values, inputs.queries.gives, wiring.columns["query"], temperature, names)


def _bad_output_step(reading: Reading, segment: Segment) -> Unrecognised:
    factor = plain_factor(segment)
    if factor is None:
        return not_a_norm(reading, segment, faults.NormPlace.AFTER_HEADS)
    return Faulty(faults.MisplacedScale(segment.location, "output", factor))


def _in_order(side: Operand, order: Tensor) -> TensorView:
    """Lay out an operand as [tokens, heads * size], with the places of each head in that order."""
    index = side.operand.index
    return TensorView(side.operand.values, index.gather(2, order.expand_as(index)).flatten(1))


def _is_cosine(query: Prepared, key: Prepared, scale: float, size: int, has_temperature: bool) -> bool:
    """Tell whether q and k have unit length, and a factor sharpens their product. Too small a one is a slip."""
    is_unit = math.isclose(scale * size, 1, rel_tol=NEARLY)  # then any learned gain is that factor
    gains = []
    for side in (query, key):
        if side.norm is None:
            return False
        norm = side.norm.norm
        keeps_direction = is_unit or not norm.gain or side.gain_is_by_head
        gives_unit_length = norm.kind == "rms" and not norm.bias and (norm.eps < _UNIT_EPS or norm.eps_outside)
        if not (keeps_direction and gives_unit_length):
            return False
        gains.append(norm.gain)
    if has_temperature or (is_unit and all(gains)) or query.gain_is_by_head or key.gain_is_by_head:
        return True
    is_usual = any(math.isclose(scale, usual, rel_tol=NEARLY) for usual in (size**-0.5, 1))
    return scale * size > 1 + NEARLY and not is_usual


def _cutting_line(inputs: Inputs, query: Operand) -> Location | None:
    """Find the line that deals the tokens out to their windows, before their projection or else after it."""
    windows, slots = query.members.shape
    if windows == 1:
        return None
    for start, end in ((earliest(inputs.start.view), inputs.queries.reads), (inputs.queries.gives, query.operand)):
        path = between(start.values, end.values)
        for number, node in enumerate(path):
            if node.kind is Kind.MOVE and node.output.ndim > 2 and node.output.shape[-2] == slots:
                return last_reordering(path[: number + 1], start.labels(path))
    return None
