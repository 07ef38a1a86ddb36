"""Attention, with its norm and its skip connection."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from vitspec.recovery import faults
from vitspec.recovery.fitting import attention, miswired, windows
from vitspec.recovery.fitting.attention import AttentionLayers, Inputs
from vitspec.recovery.fitting.branches import ReadBranch, close_branch, open_branch
from vitspec.recovery.fitting.linear import Linear, Misaligned, Misalignment, linear_as_it_lies, operand_values
from vitspec.recovery.fitting.output_gate import GATED
from vitspec.recovery.fitting.residual import check_alignment, find_join, joining_node
from vitspec.recovery.fitting.route import has_reduction
from vitspec.recovery.measurements import Projections
from vitspec.recovery.opaque import OF_ATTENTION
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.reading import Faulty, Reading, SingleToken, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, computing, no_product, reads

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    """Read the attention that begins here, with any of the steps in `attention_steps.STEPS`."""
    spine, scored = region.spine, region.start.level + 2
    if not region.is_linear(True, False):
        return None
    mixed = _level_of_mixes(spine, scored)
    if mixed != scored + 1 and scored not in spine.attentions:
        _check_weights_are_used(spine.products(scored)[0], spine.scope)
    if mixed is None or not (region.follows_part or region.start is region.fork) or region.stream is None:
        return None
    mixings = [spine.products(level) for level in range(scored + 1, mixed)]
    layers = sort_layers(
        spine, region.products(1), spine.products(scored), mixings, spine.products(mixed), spine.products(mixed + 1)
    )
    if not has_room_for_softmax(layers):
        return None
    for node in (*layers.scores, *layers.mixes):
        if products.is_linear(node):
            raise Unrecognised("a branch that runs beside attention", node.location)
    inputs, block = open_attention(region, reading, layers), f"blocks.{region.blocks_before}"
    is_gated = _reads_any(layers.after, layers.first)
    if _reads_any(layers.after, layers.scores) or (is_gated and spine.as_released):
        raise Unrecognised(GATED, layers.after[0].location)
    try:
        body = read_body(reading, f"{block}.attn", replace(inputs, is_gated=is_gated), layers)
    except Faulty:
        if not is_gated:
            raise
        raise Unrecognised(GATED, layers.after[0].location) from None
    if is_gated and body.body is None:  # it may be any design, and the laws of a core judge it
        raise Unrecognised(GATED, layers.after[0].location)
    return close_branch(region, reading, block, body)


def _reads_any(layers: Sequence[Node], earlier: Sequence[Node]) -> bool:
    return any(reads(value, [node.output for node in earlier]) for value in operand_values(layers))


def sort_layers(
    spine: Spine,
    first: Sequence[Node],
    scores: Sequence[Node],
    mixings: Sequence[Sequence[Node]],
    mixes: Sequence[Node],
    after: Sequence[Node],
) -> AttentionLayers:
    """Take an attention's products level by level, and set apart a gate on the values and terms of the logits."""
    later_operands: list[Value] = []
    for node in chain(*mixings, mixes):
        later_operands += products.operands(node)
    beside = []
    for node in scores:
        if products.is_linear(node) and any(reads(operand, node.outputs) for operand in later_operands):
            beside.append(node)
    gate = [node for node in first if spine.blends and _is_a_gate(node, spine.scope)]
    first = [node for node in first if node not in gate]
    scores = [node for node in scores if node not in beside]
    return AttentionLayers(first, scores, mixes, after, beside, mixings, gate)


def has_room_for_softmax(layers: AttentionLayers) -> bool:
    """Tell a single mixing of heads from the linear layer that another design has between its two products."""
    if len(layers.mixings) != 1:
        return True
    return has_reduction([node.output for node in layers.scores], layers.mixes)


def _level_of_mixes(spine: Spine, scored: int) -> int | None:
    """Find the level at which the weights meet the values. Only mixings of heads may lie between."""
    if scored + 1 in spine.bilinear:
        return scored + 1
    for mixed in spine.attentions:
        if spine.scores_of(mixed) == scored:
            return mixed
    return None


def _is_a_gate(layer: Node, scope: Scope) -> bool:
    """Tell whether a layer's result goes into a sigmoid, and into nothing else but its bias."""
    steps = computing(scope.downstream(layer.outputs, lambda node: node.kind is Kind.MOVE or node.name == "add"))
    return {step.name for step in steps} - {"add"} == {"sigmoid"}


def open_attention(region: Region, reading: Reading, layers: AttentionLayers) -> Inputs:
    """Read the layer that makes q, k and v from the stream."""
    start = region.stream
    assert start is not None
    if start.stream.tokens < 2:
        reason = "attention over a single token, which shows nothing of how it is wired"
        raise SingleToken(reason, layers.scores[0].location)
    try:
        qkv = open_branch(region, reading, ATTENTION, layers.first)
    except Faulty as faulty:
        if isinstance(faulty.fault, faults.MiswiredHeads):
            miswired.measure_logits(reading, layers.scores, start.view.shape)
        raise
    return Inputs(qkv, qkv, start, start.stream.tokens)


def read_body(reading: Reading, role: str, inputs: Inputs, layers: AttentionLayers) -> ReadBranch:
    """Read from the projections to the branch's result.

    After a fault in the heads, the branch has no body, but its last layer is still read, so that its norm and its sum
    can be judged too.
    """
    scope, stream, after = reading.spine.scope, inputs.start.view, layers.after
    projects = bool(after) and not any(reads(value, stream.values) for value in operand_values(after))
    spec: AttentionSpec | None
    try:
        spec, gives = _read_to_result(reading, role, inputs, layers, projects)
    except Faulty as faulty:
        miswired.measure_logits(reading, layers.scores, stream.shape)
        miswired.measure_softmax(reading, layers.scores, layers.mixes, faulty.fault)
        is_among_all = layers.scores[0].output.shape[-1] == inputs.count == len(inputs.queries.order)
        if not projects or isinstance(faulty.fault, faults.WindowFault) or not is_among_all:
            raise
        unread = [kind for kind in OF_ATTENTION if not reading.has(kind)]
        if isinstance(faulty.fault, faults.MiswiredHeads):
            unread.append(Projections)
        reading.give_up(faulty, *unread)
        spec, gives = None, linear_as_it_lies(after, inputs.queries.order, scope).gives
    return ReadBranch("attn", spec, inputs.queries, gives, "proj" if projects else None, layers.scores[0].location)


def _read_to_result(
    reading: Reading, role: str, inputs: Inputs, layers: AttentionLayers, projects: bool
) -> tuple[AttentionSpec, TensorView]:
    scope, stream, count = reading.spine.scope, inputs.start.view, inputs.count
    spec, merged = attention.read_attention(reading, role, inputs, layers)
    _check_padding(spec, inputs.queries, count)
    if projects:
        spec, gives = _projected(reading, role, spec, merged, inputs, layers.after)
    else:
        spec = replace(spec, projection=False, projection_bias=False)
        gives = merged[:count] if spec.windows else _unprojected(stream[:count], merged, scope)
    if spec.windows:
        join = joining_node(gives, scope)
        if join:
            windows.check_return(reading, stream, gives, join)
    return spec, gives


def _check_padding(spec: AttentionSpec, first: Linear, count: int) -> None:
    """The reference pads only to fill windows, and with zeros. That matters wherever the padding gets a weight."""
    if len(first.order) <= count:
        return
    if spec.windows:
        is_weighed = spec.windows.sees_padding or spec.may_weigh_masked_keys
        if not (is_weighed and first.reads[count:].read().any()):
            return
    raise Unrecognised("attention to padding that is not zeros, or that fills no window", first.location)


def _projected(
    reading: Reading, role: str, heads: AttentionSpec, merged: TensorView, inputs: Inputs, after: Sequence[Node]
) -> tuple[AttentionSpec, TensorView]:
    """Read the projection after the heads. Any padding may be cut off before it or after it."""
    count, gate = inputs.count, inputs.queries if inputs.is_gated else None
    takes_padding = products.activation(after[0]).numel() >= merged.index.numel()
    rows = merged if takes_padding else merged[:count]
    try:
        spec, projection = attention.read_projection(reading, role, heads, rows, after, reading.spine.scope, gate)
    except Faulty as faulty:
        misaligned = faulty.__cause__
        if not (
            rows.shape != merged.shape
            and isinstance(misaligned, Misaligned)
            and misaligned.how is not Misalignment.SCRAMBLED
        ):
            raise
        raise Faulty(faults.UnreturnedWindows(misaligned.operand.location, faults.Return.PADDING_KEPT)) from None
    return spec, projection.gives[:count]


def _unprojected(stream: TensorView, merged: TensorView, scope: Scope) -> TensorView:
    if merged.shape != stream.shape:
        raise Unrecognised("heads that do not add up to the width, with no projection after them", merged.location)
    try:
        step = _next_step(merged.values, scope)
        if step and step.name in ("mean", "sum"):
            raise Misaligned(Misalignment.POOLED, step, step.output)
        check_alignment(stream, merged, find_join(merged, scope))
    except Misaligned as misaligned:
        raise attention.merge_fault(merged, misaligned) from misaligned
    return merged


def _next_step(values: Sequence[Value], scope: Scope) -> Node | None:
    """Find the first operator that computes with `values`, and does not just move them."""
    for node in scope.downstream(values, lambda node: node.kind is Kind.MOVE):
        if node.kind is not Kind.MOVE:
            return node
    return None


def _check_weights_are_used(scores: Node, scope: Scope) -> None:
    """Raise if the result of a softmax is summed by itself, as a wrong letter in an einsum makes it."""
    for softmax in scope.downstream(scores.outputs, no_product):
        if "softmax" not in softmax.name:
            continue
        for step in scope.downstream(softmax.outputs, lambda node: node.kind is not Kind.OTHER):
            if step.kind not in (Kind.OTHER, Kind.PRODUCT):
                continue
            if step.name == "sum" and step.output.numel() < softmax.output.numel():
                raise Faulty(faults.CutOff(step.location, faults.Cut.WEIGHTS_SUMMED))
            break
