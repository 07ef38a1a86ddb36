"""From scores to attention weights: the factor, any bias or mask, and the softmax itself."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.measurements import Softmax
from vitspec.recovery.provenance import expand, scalar
from vitspec.recovery.reading import Faulty, Reading, SingleToken, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Constant, Segment
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Kind, Node, takes_weights
from vitspec.tracing.replay import first_overflow
from vitspec.workers.memory import return_free_pages

MASKED = 1e-30  # a weight this small at equal scores comes from a mask, not from a learned bias
_AFFINE = ("add", "sub", "rsub", "mul", "div", "neg", "masked_fill", "where", "tril", "triu")
_ENOUGH_SCORES, _ENOUGH_QUERIES = 2**15, 16
_MOST_AT_ONCE, _MANY_SCORES = 2**20, 2**23


@dataclass(frozen=True, eq=False)
class SoftmaxFit:
    factor: float
    temperature: Source | None  # [heads]: a learned factor beside it
    bias: Source | None  # [heads, queries, keys], added after both
    allowed: Tensor  # [heads, queries, keys]: what no mask hides


def read_softmax(
    reading: Reading,
    segment: Segment,
    keys: Tensor | None = None,
    may_be_single: bool = False,
    largest: float = math.inf,
) -> SoftmaxFit:
    """Fit softmax(factor * scores + bias) to a stretch from scores to weights, both [heads, queries, keys].

    At scores of zero the weights show the bias alone, and a masked key has none. On noise, the log of their ratio to
    those is linear in the scores, and its slope is the factor. So `(scores / 8).masked_fill(mask, -inf).softmax(-1)`
    gives the factor 0.125, no bias, and the mask's complement as what is allowed.

    In windows, `keys` gives the places of the keys. `largest` is the bound that a step before has put on the scores.
    """
    temperature = _temperature(reading, segment)
    own = temperature.read(reading.weights)[:, None, None] if temperature else 1.0
    if segment.start.index.numel() > _MANY_SCORES:
        return_free_pages()  # the peak of a recovery follows
    scores = noise(segment.start.shape)
    at_rest, weights = segment(scores * 0), segment(scores / own if temperature else scores)
    _check_normalised(segment, weights, keys)
    allowed = at_rest > MASKED
    if may_be_single and allowed.sum(-1).max() == 1:
        raise SingleToken("attention in which each token sees itself alone", _softmax_line(segment))
    factor = _slope(scores, weights, at_rest, allowed)
    if abs(factor) > 8:  # the weights may have underflowed
        scores /= abs(factor)
        weights = segment(scores / own)
        factor = _slope(scores, weights, at_rest, allowed)
    if not math.isfinite(factor) or not _is_softmax(weights, at_rest, scores, factor):
        twice = sum("softmax" in node.name and "log" not in node.name for node in segment.path) > 1
        if twice:
            raise Faulty(faults.NoSoftmax(_softmax_line(segment), faults.Weights.SOFTMAX_TWICE))
        if _only_scales_before_a_softmax(segment):
            raise Faulty(faults.NoSoftmax(_softmax_line(segment), faults.Weights.UNEVEN_FACTORS))
        raise _another_function(segment)
    bias = _bias(reading, segment, at_rest, allowed, factor)
    reading.measure(Softmax(_softmax_line(segment), segment, factor, largest))
    return SoftmaxFit(factor, temperature, bias, allowed)


def _is_softmax(weights: Tensor, at_rest: Tensor, scores: Tensor, factor: float) -> bool:
    for some_weights, some_at_rest, some_scores in _some_heads(weights, at_rest, scores):
        if not same(some_weights, some_at_rest.log().add_(some_scores, alpha=factor).softmax(-1)):
            return False
    return True


def _some_heads(*maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield a few heads of each map at a time. With many tokens, a temporary for all would take as much as a block."""
    heads = max(_MOST_AT_ONCE // maps[0][0].numel(), 1)
    return zip(*(tensor.split(heads) for tensor in maps), strict=True)


def _temperature(reading: Reading, segment: Segment) -> Source | None:
    scalings = [node for node in segment.path if node.name in ("mul", "div")]
    if not takes_weights(scalings):
        return None
    found, *others = [constant for constant in segment.constants("mul", "div") if constant.value.learned]
    is_late = any(node.order < found.node.order and node.kind is Kind.OTHER for node in segment.path)
    if others or is_late or found.index.min() < 0 or not _is_per_head(found):
        raise Unrecognised("a learned factor on the attention logits or weights", found.node.location)
    source = expand(found.value, found.index[:, 0, 0])
    return source if found.node.name == "mul" else source.through(torch.reciprocal, reading.trace.named)


def _is_per_head(factor: Constant) -> bool:
    """Tell whether a factor is one number for each head. It may have been copied for each window."""
    if (factor.index == factor.index[:, :1, :1]).all():
        return True
    numbers = factor.value.tensor.take(factor.index)
    return bool((numbers == numbers[:, :1, :1]).all())


def overflows_at(softmax: Softmax, spread: int) -> Node | None:
    """Find the operator at which the weights stop being finite, for logits of that spread."""
    segment, scores = softmax.segment, noise(softmax.segment.start.shape)
    scores[:, 0] -= 4  # rows that are all far below zero underflow to 0/0, which is the same fault
    scores = (scores * (spread / (softmax.factor or 1))).clamp_(-softmax.largest, softmax.largest)
    if segment(scores).isfinite().all():
        return None
    return first_overflow(segment.path, {**segment.held, **segment.start.fill(scores)})


def scaling_line(nodes: Iterable[Node]) -> Location | None:
    """Find the line of the first multiplication by a plain number."""
    for node in sorted(nodes, key=lambda node: node.order):
        if node.name in ("mul", "div") and any(scalar(arg) not in (None, 1.0) for arg in node.args):
            return node.location
    return None


def _slope(scores: Tensor, weights: Tensor, at_rest: Tensor, allowed: Tensor) -> float:
    """Fit the factor. Some of the queries tell it to the last digit, and the caller holds all of them to it."""
    step = min(max(scores.numel() // _ENOUGH_SCORES, 1), max(scores.shape[1] // _ENOUGH_QUERIES, 1))
    scores, weights, at_rest, allowed = (tensor[:, ::step] for tensor in (scores, weights, at_rest, allowed))
    usable = allowed & (weights > 1e-300)

    def centred(tensor: Tensor) -> Tensor:
        kept = torch.where(usable, tensor, 0)
        return torch.where(usable, kept - kept.sum(-1, keepdim=True) / usable.sum(-1, keepdim=True), 0)

    x, y = centred(scores), centred((weights / at_rest).log())
    return float((x * y).sum() / (x * x).sum())


def _check_normalised(segment: Segment, weights: Tensor, keys: Tensor | None) -> None:
    def sums_to(axis: int, total: float | None = 1.0) -> bool:
        sums = weights.sum(axis)
        if axis == 1 and keys is not None:
            sums = weights.new_zeros(len(weights), int(keys.max()) + 1).index_add(1, keys.flatten(), weights.flatten(1))
        return same(sums, torch.full_like(sums, float(sums.mean()) if total is None else total), NEARLY)

    if sums_to(-1) and weights.min() >= 0:
        return
    location, total = _softmax_line(segment), float(weights.sum(-1).flatten()[0])
    softmaxes = [node for node in segment.path if "softmax" in node.name]
    later = [node for node in segment.arithmetic if softmaxes and node.order > softmaxes[-1].order]
    if _is_affine(segment):
        if _weighs_pairs_unevenly(segment):
            raise _another_function(segment)
        how = faults.Weights.BARE_LOGITS
    elif not _is_meant_as_a_softmax(segment, later):
        raise _another_function(segment)
    elif sums_to(-1, None) and later:
        how, location = faults.Weights.SCALED_AFTERWARDS, later[0].location
    elif sums_to(0):
        how = faults.Weights.OVER_HEADS
    elif sums_to(1):
        how = faults.Weights.OVER_QUERIES
    elif later:
        how, location = faults.Weights.CHANGED_AFTERWARDS, later[0].location
    else:
        how = faults.Weights.NOT_NORMALISED
    raise Faulty(faults.NoSoftmax(location, how, total))


def _another_function(segment: Segment) -> Unrecognised:
    return Unrecognised("attention with another function in the place of the softmax", _softmax_line(segment))


def _only_scales_before_a_softmax(segment: Segment) -> bool:
    """Tell whether a stretch is a softmax after fixed factors, which then differ by head or by token."""
    *earlier, last = segment.arithmetic
    for node in earlier:
        free = [value for value in node.inputs if value.varying or value.learned]
        if node.name not in ("mul", "div") or len(free) != 1:
            return False
    return "softmax" in last.name


def _is_affine(segment: Segment) -> bool:
    first, second = noise(segment.start.shape), noise(segment.start.shape, seed=1)
    return same(segment(first) + segment(second), segment(first + second) + segment(first * 0))


def _weighs_pairs_unevenly(segment: Segment) -> bool:
    """Tell whether an affine stretch has other factors for the pairs of one head, as a decay has. A mask has not."""
    ones = torch.ones(segment.start.shape, dtype=torch.float64)
    factors = (segment(ones) - segment(ones * 0)).nan_to_num(0, 0, 0).abs().flatten(1)
    greatest = factors.amax(1, keepdim=True).expand_as(factors)
    return not same(torch.where(factors > 0, factors, greatest), greatest, NEARLY)


def _is_meant_as_a_softmax(segment: Segment, later: Sequence[Node]) -> bool:
    """Tell a slip in one softmax from a design, where the weights do not sum to 1. `later` are the steps after it.

    A design has no softmax, or several, or bends its result, or lets each query keep some of its weight back.
    """
    names = [node.name for node in segment.arithmetic]
    count = sum("softmax" in name for name in names) + (names.count("sum") if "exp" in names else 0)
    if count != 1:
        return False
    if later:
        return all(node.name in _AFFINE and sum(value.varying for value in node.inputs) == 1 for node in later)
    scores = noise(segment.start.shape)
    ignores_a_shift = same(segment(scores + 1), segment(scores), NEARLY)
    return ignores_a_shift or _shares_one_sum(segment, scores)


def _shares_one_sum(segment: Segment, scores: Tensor) -> bool:
    """Tell whether the weights of one query depend on the scores of another, or of another head."""
    moved = scores.clone()
    moved[0, 0] += 1
    return not same(segment(moved).flatten(0, 1)[1:], segment(scores).flatten(0, 1)[1:])


def _softmax_line(segment: Segment) -> Location | None:
    telling = [node for node in segment.arithmetic if node.kind is not Kind.POINTWISE or node.name == "exp"]
    return telling[-1].location if telling else segment.location


def _bias(reading: Reading, segment: Segment, at_rest: Tensor, allowed: Tensor, factor: float) -> Source | None:
    """Find the added table that explains the weights at equal scores, if it is more than a mask."""
    added = [constant for constant in segment.constants("add") if constant.value.stored]
    if not any(constant.value.learned for constant in added):
        if all(same(rest, own / own.sum(-1, True, dtype=rest.dtype)) for rest, own in _some_heads(at_rest, allowed)):
            return None
        return Source.constant(torch.where(allowed, at_rest.log(), 0))
    table = sum((constant.source for constant in added[1:]), added[0].source)
    logits = table.read(reading.weights).masked_fill(~allowed, -math.inf)
    for weight in (1.0, factor):  # it may be added before the scale
        if same((logits * weight).softmax(-1), at_rest):
            reading.assign("relative_bias", added[0].node.location)
            return table * weight
    raise Unrecognised("a learned bias on the attention logits that is not simply added", added[0].node.location)


def is_causal(visible: Tensor) -> bool:
    """Tell whether one query sees a single key, another two, and so on up to all of them."""
    counts = visible.sum(1).sort().values.tolist()
    return visible.shape[0] == visible.shape[1] and counts == list(range(1, len(visible) + 1))
