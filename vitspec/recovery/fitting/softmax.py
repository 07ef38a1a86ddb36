"""From scores to attention weights: the factor, any bias or mask, and the softmax itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.measurements import Reach, Softmax
from vitspec.recovery.provenance import scalar
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.sources import Source
from vitspec.recovery.views import NEARLY, Segment, noise, same
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node
from vitspec.tracing.replay import replay

CLAUSE = "scaling.softmax"
MASKED = 1e-30  # a weight this small at equal scores comes from a mask, not from a learned bias


@dataclass(frozen=True, eq=False)
class SoftmaxFit:
    factor: float
    bias: Source | None  # [heads, queries, keys], added after the factor
    relative: bool
    masked: bool


def read_softmax(reading: Reading, segment: Segment, has_grid: bool = True) -> SoftmaxFit:
    """`segment` goes from scores to weights, both [heads, queries, keys]."""
    if any(
        value.learned and not value.varying
        for node in segment.path
        if node.name in ("mul", "div")
        for value in node.inputs
    ):
        raise Unrecognised("a learned factor on the attention logits or weights", segment.location)
    scores = noise(segment.start.shape)
    at_rest, weights = segment(scores * 0), segment(scores)
    _check_normalised(segment, weights)
    allowed = at_rest > MASKED
    factor = _slope(scores, weights, at_rest, allowed)
    if abs(factor) > 8:  # the weights may have underflowed
        scores /= abs(factor)
        weights = segment(scores)
        factor = _slope(scores, weights, at_rest, allowed)
    if not math.isfinite(factor) or not same(weights, (factor * scores + at_rest.log()).softmax(-1)):
        twice = sum("softmax" in node.name for node in segment.path) > 1
        seen = "The softmax is applied twice." if twice else "The attention weights are not a softmax of the logits."
        raise Violation(CLAUSE, seen, "Expected softmax(q·k / sqrt(d)) over the keys, once.", _softmax_line(segment))
    bias, relative = _bias(reading, segment, at_rest, allowed, factor)
    reading.measure(Softmax(_softmax_line(segment), segment, factor))
    reading.measure(_reach(segment, allowed.all(0), has_grid))
    if not allowed.all():
        bias = (bias or Source(tuple(allowed.shape))) + Source.constant(torch.where(allowed, 0.0, -math.inf).double())
    return SoftmaxFit(factor, bias, relative, not allowed.all())


def overflows_at(softmax: Softmax, spread: float) -> Node | None:
    """The operator at which the weights stop being finite, for logits of that spread."""
    segment, scores = softmax.segment, noise(softmax.segment.start.shape)
    scores[:, 0] -= 4  # rows that are all far below zero underflow to 0/0, which is the same fault
    scores *= spread / (softmax.factor or 1)
    if segment(scores).isfinite().all():
        return None
    results = zip(segment.path, replay([node.output for node in segment.path], segment.start.fill(scores)), strict=True)
    return next(node for node, result in results if (result.isnan() | result.isposinf()).any())


def scaling_line(nodes: Iterable[Node]) -> Location | None:
    """The first multiplication by a plain number."""
    for node in sorted(nodes, key=lambda node: node.order):
        if node.name in ("mul", "div") and any(scalar(arg) not in (None, 1.0) for arg in node.args):
            return node.location
    return None


def _slope(scores: Tensor, weights: Tensor, at_rest: Tensor, allowed: Tensor) -> float:
    usable = allowed & (weights > 1e-300)
    x, y = (torch.where(usable, one, 0) for one in (scores, (weights / at_rest).log()))
    x, y = (torch.where(usable, one - one.sum(-1, keepdim=True) / usable.sum(-1, keepdim=True), 0) for one in (x, y))
    return float((x * y).sum() / (x * x).sum())


def _check_normalised(segment: Segment, weights: Tensor) -> None:
    def sums_to(axis: int | tuple[int, ...], total: float | None = 1.0) -> bool:
        sums = weights.sum(axis)
        return same(sums, torch.full_like(sums, float(sums.mean()) if total is None else total), NEARLY)

    if sums_to(-1) and weights.min() >= 0:
        return
    location, total = _softmax_line(segment), float(weights.sum(-1).flatten()[0])
    softmaxes = [node for node in segment.path if "softmax" in node.name]
    later = [node for node in segment.arithmetic if softmaxes and node.order > softmaxes[-1].order]
    if sums_to(-1, None) and later:
        seen = f"The attention weights of a query sum to {total:.4g}: they are scaled after the softmax."
        hint, location = "Scale the logits, before the softmax.", later[0].location
    elif sums_to(0):
        seen, hint = "The softmax runs over the heads, or over an axis of length 1.", "Take it over the keys: dim=-1."
    elif sums_to(1):
        seen, hint = "The softmax runs over the queries.", "Take it over the keys: dim=-1."
    elif later:
        seen = f"The attention weights are changed after the softmax; those of one query sum to {total:.4g}."
        hint, location = "Add a bias or a mask to the logits, before the softmax.", later[0].location
    else:
        seen = f"The attention weights are no softmax over the keys; those of one query sum to {total:.4g}."
        hint = "They must be positive and sum to 1: softmax(logits, dim=-1)."
    raise Violation(CLAUSE, seen, hint, location)


def _softmax_line(segment: Segment) -> Location | None:
    telling = [node for node in segment.arithmetic if node.kind is not Kind.POINTWISE or node.name == "exp"]
    return telling[-1].location if telling else segment.location


def _bias(
    reading: Reading, segment: Segment, at_rest: Tensor, allowed: Tensor, factor: float
) -> tuple[Source | None, bool]:
    """The added table that explains the weights at equal scores, and whether it is more than a mask."""
    added = [constant for constant in segment.constants("add") if constant.value.stored]
    if not any(constant.value.learned for constant in added):
        if same(at_rest, allowed / allowed.sum(-1, keepdim=True, dtype=torch.float64)):
            return None, False
        return Source.constant(torch.where(allowed, at_rest.log(), 0)), True
    table = sum((constant.source for constant in added[1:]), added[0].source)
    logits = table.read(reading.weights).masked_fill(~allowed, -math.inf)
    for weight in (1.0, factor):  # it may be added before the scale
        if same((logits * weight).softmax(-1), at_rest):
            reading.assign("relative_bias", added[0].node.location)
            return table * weight, True
    raise Unrecognised("a learned bias on the attention logits that is not simply added", added[0].node.location)


def _reach(segment: Segment, visible: Tensor, has_grid: bool) -> Reach:
    if visible.all():
        return Reach(None, visible)
    location, mask = next(filter(_applies_table, segment.path), segment.path[0]).location, visible.double()
    square = mask.shape[0] == mask.shape[1]
    if square and torch.equal(mask, mask.T) and torch.equal(mask @ mask > 0, mask > 0) and mask.sum(1).median() > 1:
        raise Unrecognised("attention inside windows, by a mask", location)
    if not has_grid and not is_causal(visible):
        raise Unrecognised("a mask on tokens whose places are not known", location)
    return Reach(location, visible)


def is_causal(visible: Tensor) -> bool:
    return visible.shape[0] == visible.shape[1] and visible.sum(1).sort().values.tolist() == [
        *range(1, len(visible) + 1)
    ]


def _applies_table(node: Node) -> bool:
    return any(not value.varying and value.tensor.numel() > 1 for value in node.inputs)
