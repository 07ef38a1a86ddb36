"""Values that are blended with those of the first block (Zhou et al., 2024)."""

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.features import prepare_values
from vitspec.recovery.fitting.linear import Linear
from vitspec.recovery.provenance import expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, earliest
from vitspec.reference.parts import HeadNormSpec
from vitspec.reference.parts.attention_steps import GateSpec
from vitspec.reference.parts.flexible_attention import FIRST_VALUES
from vitspec.tracing.graph import Kind, Node, Scope, between, no_product, reads, takes_weights


def read_blend(reading: Reading, part: str, own: Segment, blend: Node, heads: int) -> HeadNormSpec | None:
    """Read the two shares of a blend of values. Returns the norm that the block's own values have before it, if any.

    `own` goes from the projection to the values that are weighed, by way of `blend`.
    """
    unknown = Unrecognised("values that are blended with something other than the first block's", blend.location)
    first = _tap_first_values(reading, own, unknown)
    for end in _possible_ends_of_norm(own, blend):
        try:
            norm = prepare_values(reading, f"{part}.after_value", Segment(own.start, end), heads)
        except Unrecognised:
            continue  # the norm ends before this place
        own_share = _share(reading, end, first, own.end, heads)
        first_share = _share(reading, first, end, own.end, heads)
        if not (own_share and first_share and _is_sum(end, first, own.end)):
            break
        reading.assign(part, None, own_share=own_share, first_share=first_share)
        return norm
    raise unknown


def read_gated_blend(reading: Reading, part: str, own: Segment, gate: Linear, heads: int) -> GateSpec:
    """Read a blend whose shares are the sigmoid of `gate`, which gives a number for each token and head.

    `own` goes from the projection to the values that are weighed.
    """
    unknown = Unrecognised("values that are gated, and not between their own and the first block's", gate.location)
    if gate.gives.shape[1] != heads:
        raise unknown
    first = _tap_first_values(reading, own, unknown)
    x, y, logits = noise(first.shape), noise(first.shape, seed=1), noise(gate.gives.shape, seed=2)
    blended = Segment(own.start, own.end, first.fill(y) | gate.gives.fill(logits))(x)
    share = logits.sigmoid().repeat_interleave(first.shape[1] // heads, dim=1)
    if same(blended, y.lerp(x, share)):
        return GateSpec("own", gate.assign(reading, f"{part}.gate"))
    if same(blended, x.lerp(y, share)):
        return GateSpec("first", gate.assign(reading, f"{part}.gate"))
    raise unknown


def _tap_first_values(reading: Reading, own: Segment, unknown: Unrecognised) -> TensorView:
    """Note that the part reads the first block's values, and return them. Raises `unknown` unless they fit its own."""
    first = reading.spine.first_values
    if first is None or first.shape != own.end.shape:
        raise unknown
    reading.taps[FIRST_VALUES] = earliest(first)
    return reading.taps[FIRST_VALUES]


def _possible_ends_of_norm(own: Segment, blend: Node) -> list[TensorView]:
    """List the places before the blend at which a norm on the values may end, the latest first."""
    reductions = [node.order for node in own.path if node.kind is Kind.OTHER]
    ends = [own.start]
    if reductions:
        scope = Scope(own.end.values, min(value.order for value in own.start.values))
        cuts = scope.cuts(own.start.values, no_product)
        ends = [own.start.at(cut) for cut in cuts if max(reductions) <= cut.order < blend.order]
    return [end for end in reversed(ends) if end.is_complete]


def _is_sum(own: TensorView, first: TensorView, total: TensorView) -> bool:
    def blended(own_values: Tensor, first_values: Tensor) -> Tensor:
        return Segment(own, total, first.fill(first_values))(own_values)

    x, y = noise(own.shape), noise(own.shape, seed=1)
    return same(blended(x, y), blended(x, y * 0) + blended(x * 0, y))


def _share(reading: Reading, term: TensorView, other: TensorView, total: TensorView, heads: int) -> Source | None:
    """Find the weight [heads] of `term` in a blend. It is a plain number, one of the model's, or 1 less that."""
    segment = Segment(term, total, other.fill(torch.zeros(other.shape, dtype=torch.float64)))
    x = noise(term.shape)
    weight = (segment(x) / x)[0].view(heads, -1)[:, 0]
    if not same(segment(x), x * weight.repeat_interleave(term.shape[1] // heads)):
        return None
    learned = _learned_factors(segment, heads)
    rests = [share.through(_rest, reading.trace.named) for share in learned]
    for share in learned + rests:
        if same(share.read(reading.weights), weight):
            return share
    # The first block's values also reach the blend through all the layers between, whose weights are no share.
    direct = [node for node in between(term.values, total.values) if reads(node.output, term.values)]
    return None if takes_weights(direct) else Source.constant(weight)


def _rest(share: Tensor) -> Tensor:
    return 1 - share


def _learned_factors(segment: Segment, heads: int) -> list[Source]:
    factors = []
    for constant in segment.constants("mul", "lerp"):
        index = constant.index[0].view(heads, -1)[:, 0]
        if constant.value.learned and index.min() >= 0:
            factors.append(expand(constant.value, index))
    return factors
