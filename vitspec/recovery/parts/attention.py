"""Attention, with its norm and its skip connection."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.recovery.fitting import attention, miswired, windows
from vitspec.recovery.fitting.attention import Inputs, Layers
from vitspec.recovery.fitting.branches import Branch, close_branch, open_branch
from vitspec.recovery.fitting.linear import POOLED, SCRAMBLED, Linear, Misaligned, linear_as_it_lies, operand_values
from vitspec.recovery.fitting.residual import check_alignment, find_join, joining_node
from vitspec.recovery.measurements import Projections
from vitspec.recovery.opaque import OF_ATTENTION
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised, Violation
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, computing, no_product, reads

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    if region.is_linear(True, False, False):
        return read_branch(region, reading, by_level(region))
    if region.is_linear(True, False) and region.start.level + 2 not in region.spine.attentions:
        _check_weights_are_used(region.products(2)[0], region.spine.scope)
    return None


def by_level(region: Region, layers_between: int = 0, find_route: attention.FindRoute = attention.direct) -> Layers:
    """A variant with linear layers between its scores and its values passes their number, and the way through them."""
    first, scores, mixes, after = (region.products(n) for n in (1, 2, 3 + layers_between, 4 + layers_between))
    operands = [operand for node in mixes for operand in products.operands(node)]
    beside = [node for node in scores if products.is_linear(node) and any(reads(one, node.outputs) for one in operands)]
    gate = [node for node in first if region.spine.blends and _is_a_gate(node, region.spine.scope)]
    first, scores = [node for node in first if node not in gate], [node for node in scores if node not in beside]
    return Layers(first, scores, mixes, after, beside, find_route, gate)


def _is_a_gate(layer: Node, scope: Scope) -> bool:
    """Whether its result goes into a sigmoid and into nothing else but its bias."""
    steps = computing(scope.downstream(layer.outputs, lambda node: node.kind is Kind.MOVE or node.name == "add"))
    return {step.name for step in steps} - {"add"} == {"sigmoid"}


def read_branch(region: Region, reading: Reading, layers: Layers) -> Part | None:
    if not (region.follows_part or region.start is region.fork) or region.stream is None:
        return None
    if other := next(filter(products.is_linear, (*layers.scores, *layers.mixes)), None):
        raise Unrecognised("a branch that runs beside attention", other.location)
    inputs, block = open_attention(region, reading, layers), f"blocks.{region.blocks_before}"
    for node in layers.after:
        if reads(products.activation(node), [one.output for one in (*layers.first, *layers.scores)]):
            raise Unrecognised(
                "attention whose result is gated, renormalised or joined by another branch", node.location
            )
    return close_branch(region, reading, block, read_body(reading, f"{block}.attn", inputs, layers))


def open_attention(region: Region, reading: Reading, layers: Layers) -> Inputs:
    start = region.stream
    assert start is not None
    if start.stream.tokens < 2:
        reason = "attention over a single token, which shows nothing of how it is wired"
        raise SingleToken(reason, layers.scores[0].location)
    try:
        qkv = open_branch(region, reading, attention.HEADS, layers.first)
    except Violation as violation:
        if violation.clause == attention.HEADS:
            miswired.measure_logits(reading, layers.scores, start.view.shape)
        raise
    return Inputs(qkv, qkv, start, start.stream.tokens)


def read_body(reading: Reading, role: str, inputs: Inputs, layers: Layers) -> Branch:
    """From the projections to the branch's result. Past a fault of the heads, it goes on to the last layer."""
    scope, stream, after = reading.spine.scope, inputs.start.view, layers.after
    projects = bool(after) and not any(reads(value, stream.values) for value in operand_values(after))
    spec: AttentionSpec | None = None
    try:
        heads, merged = attention.read_attention(reading, role, inputs, layers)
        check_padding(heads, inputs.queries, inputs.count)
        if projects:
            spec, gives = _projected(reading, role, heads, merged, inputs.count, after)
        else:
            gives = merged[: inputs.count] if heads.windows else _unprojected(stream[: inputs.count], merged, scope)
            spec = replace(heads, projection=False, projection_bias=False)
        if spec.windows and (join := joining_node(gives, scope)):
            windows.check_return(reading, stream, gives, join)
    except Violation as violation:
        miswired.measure_logits(reading, layers.scores, stream.shape)
        miswired.measure_softmax(reading, layers.scores, layers.mixes, violation)
        rows = layers.scores[0].output.shape[-1]
        if not projects or violation.clause == windows.CLAUSE or not rows == inputs.count == len(inputs.queries.order):
            raise
        unread = [kind for kind in OF_ATTENTION if not reading.has(kind)]
        reading.give_up(violation, *unread, *[Projections] * (violation.clause == attention.HEADS))
        spec, gives = None, linear_as_it_lies(after, inputs.queries.order, scope).gives
    return Branch("attn", spec, inputs.queries, gives, "proj" if projects else None, layers.scores[0].location)


def check_padding(spec: AttentionSpec, first: Linear, count: int) -> None:
    if len(first.order) > count and (
        not spec.windows or (spec.windows.sees_padding and first.reads[count:].read().any())
    ):
        raise Unrecognised("attention to padding that is not zeros, or that fills no window", first.location)


def _projected(
    reading: Reading, role: str, heads: AttentionSpec, merged: TensorView, count: int, after: Sequence[Node]
) -> tuple[AttentionSpec, TensorView]:
    """The padding may be cut off before the projection or after it."""
    takes_padding = products.activation(after[0]).numel() >= merged.index.numel()
    rows = merged if takes_padding else merged[:count]
    try:
        spec, projection = attention.read_projection(reading, role, heads, rows, after, reading.spine.scope)
    except Violation as violation:
        misaligned = violation.__cause__
        if not (rows.shape != merged.shape and isinstance(misaligned, Misaligned) and misaligned.how != SCRAMBLED):
            raise
        seen = "The windows do not go back where they came from: padding is kept, and patches are cut off."
        raise Violation(windows.CLAUSE, seen, windows.UNDO, misaligned.operand.location) from None
    return spec, projection.gives[:count]


def _unprojected(stream: TensorView, merged: TensorView, scope: Scope) -> TensorView:
    if merged.shape != stream.shape:
        raise Unrecognised("heads that do not add up to the width, with no projection after them", merged.location)
    try:
        step = _next_step(merged.values, scope)
        if step and step.name in ("mean", "sum"):
            raise Misaligned(POOLED, step, step.output)
        check_alignment(stream, merged, find_join(merged, scope))
    except Misaligned as misaligned:
        raise attention.merge_fault(merged, misaligned) from misaligned
    return merged


def _next_step(values: Sequence[Value], scope: Scope) -> Node | None:
    path = scope.downstream(values, lambda node: node.kind is Kind.MOVE)
    return next((node for node in path if node.kind is not Kind.MOVE), None)


def _check_weights_are_used(scores: Node, scope: Scope) -> None:
    for node in (node for node in scope.downstream(scores.outputs, no_product) if "softmax" in node.name):
        later = scope.downstream(node.outputs, lambda step: step.kind is not Kind.OTHER)
        step = next((step for step in later if step.kind in (Kind.OTHER, Kind.PRODUCT)), None)
        if step and step.name == "sum" and step.output.numel() < node.output.numel():
            seen = "The attention weights are summed over the keys by themselves, so they never weigh the values."
            hint = "In an einsum, the weights' keys and the values' tokens must have the same letter."
            raise Violation("permutation.reach", seen, hint, step.location)
