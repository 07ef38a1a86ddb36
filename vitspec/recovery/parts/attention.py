"""Attention, with its norm and its skip connection."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.recovery.fitting import attention, miswired
from vitspec.recovery.fitting.branches import Branch, close_branch, open_branch
from vitspec.recovery.fitting.linear import POOLED, Misaligned, linear_as_it_lies, operand_values
from vitspec.recovery.fitting.residual import check_alignment, find_join
from vitspec.recovery.measurements import Projections
from vitspec.recovery.opaque import OF_ATTENTION
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised, Violation
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, no_product, reads

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    if region.is_linear(True, False, False):
        return read_branch(region, reading)
    if region.is_linear(True, False) and region.start.level + 2 not in region.spine.attentions:
        _check_weights_are_used(region.products(2)[0], region.spine.scope)
    return None


def read_branch(
    region: Region, reading: Reading, layers_between: int = 0, find_route: attention.FindRoute = attention.direct
) -> Part | None:
    """A variant with linear layers between its scores and its values passes their number, and the way through them."""
    scores, mixes, after = (region.products(ahead) for ahead in (2, 3 + layers_between, 4 + layers_between))
    if not (region.follows_part or region.start is region.fork) or (start := region.stream) is None:
        return None
    if beside := next(filter(products.is_linear, (*scores, *mixes)), None):
        raise Unrecognised("a branch that runs beside attention, as in parallel blocks", beside.location)
    if start.stream.tokens < 2:
        raise SingleToken("attention over a single token, which shows nothing of how it is wired", scores[0].location)
    role, scope = f"blocks.{region.blocks_before}.attn", region.spine.scope
    try:
        qkv = open_branch(region, reading, attention.HEADS)
    except Violation as violation:
        if violation.clause == attention.HEADS:
            miswired.measure_logits(reading, scores, start.view.shape)
        raise
    for node in after:
        if reads(products.activation(node), [one.output for one in (*qkv.nodes, *scores)]):
            raise Unrecognised(
                "attention whose result is gated, renormalised or joined by another branch", node.location
            )
    projects = bool(after) and not any(reads(value, start.view.values) for value in operand_values(after))
    spec, gives = None, None
    try:
        heads, merged = attention.read_attention(reading, role, qkv, scores, mixes, start, find_route)
        if projects:
            spec, projection = attention.read_projection(reading, role, heads, merged, after, scope)
            gives = projection.gives
        else:
            gives = _unprojected(start.view, merged, scope)
            spec = replace(heads, projection=False, projection_bias=False)
    except Violation as violation:
        miswired.measure_logits(reading, scores, start.view.shape)
        miswired.measure_softmax(reading, scores, mixes, violation)
        if not projects:
            raise
        unread = [kind for kind in OF_ATTENTION if not reading.has(kind)]
        reading.give_up(violation, *unread, *[Projections] * (violation.clause == attention.HEADS))
    gives = gives or linear_as_it_lies(after, qkv.order, scope).gives
    branch = Branch("attn", spec, qkv, gives, "proj" if projects else None, scores[0].location)
    return close_branch(region, reading, f"blocks.{region.blocks_before}", branch)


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
        if step and step.name == "sum" and step.output.tensor.numel() < node.output.tensor.numel():
            seen = "The attention weights are summed over the keys by themselves, so they never weigh the values."
            hint = "In an einsum, the weights' keys and the values' tokens must have the same letter."
            raise Violation("permutation.reach", seen, hint, step.location)
