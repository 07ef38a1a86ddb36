"""Values that are blended with those of the first block (Zhou et al., 2024)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitspec.recovery.fitting.features import prepare_values
from vitspec.recovery.fitting.linear import Linear
from vitspec.recovery.provenance import expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, earliest, noise, same
from vitspec.reference.parts import HeadNormSpec
from vitspec.reference.parts.attention import FIRST_VALUES, GateSpec
from vitspec.tracing.graph import Kind, Node, Scope, between, no_product, takes_weights


def read_blend(reading: Reading, part: str, own: Segment, blend: Node, heads: int) -> HeadNormSpec | None:
    """`own` goes from the projection to the values that are weighed, by way of `blend`. Returns their norm, if any."""
    unknown = Unrecognised("values that are blended with something other than the first block's", blend.location)
    first = reading.spine.first_values
    if first is None or first.shape != own.end.shape:
        raise unknown
    first = reading.taps[FIRST_VALUES] = earliest(first)
    scope = Scope(own.end.values, min(value.order for value in own.start.values))
    cuts = [cut for cut in scope.cuts(own.start.values, no_product) if cut.order < blend.order]
    last_norm = max((node.order for node in own.path if node.kind is Kind.OTHER), default=-1)
    ends = [own.start.at(cut) for cut in cuts if cut.order >= last_norm] if last_norm >= 0 else [own.start]
    for end in (end for end in reversed(ends) if end.is_complete):
        try:
            norm = prepare_values(reading, f"{part}.after_value", Segment(own.start, end), heads)
        except Unrecognised:
            continue  # the norm ends before this place
        shares = [_share(reading, one, other, own.end, heads) for one, other in ((end, first), (first, end))]
        if not (shares[0] and shares[1]) or not _is_sum(end, first, own.end):
            break
        reading.assign(part, None, own_share=shares[0], first_share=shares[1])
        return norm
    raise unknown


def read_gated_blend(reading: Reading, part: str, own: Segment, gate: Linear, heads: int) -> GateSpec:
    """`own` goes from the projection to the values that are weighed, and `gate` gives a number for each head."""
    unknown = Unrecognised("values that are gated, and not between their own and the first block's", gate.location)
    first = reading.spine.first_values
    if first is None or first.shape != own.end.shape or gate.gives.shape[1] != heads:
        raise unknown
    first = reading.taps[FIRST_VALUES] = earliest(first)
    x, y, logits = noise(first.shape), noise(first.shape, seed=1), noise(gate.gives.shape, seed=2)
    blended = Segment(own.start, own.end, first.fill(y) | gate.gives.fill(logits))(x)
    share = logits.sigmoid().repeat_interleave(first.shape[1] // heads, dim=1)
    if same(blended, y.lerp(x, share)):
        return GateSpec("own", gate.assign(reading, f"{part}.gate"))
    if same(blended, x.lerp(y, share)):
        return GateSpec("first", gate.assign(reading, f"{part}.gate"))
    raise unknown


def _is_sum(own: TensorView, first: TensorView, total: TensorView) -> bool:
    x, y = noise(own.shape), noise(own.shape, seed=1)
    both, ours, theirs = (Segment(own, total, first.fill(b))(a) for a, b in ((x, y), (x, y * 0), (x * 0, y)))
    return same(both, ours + theirs)


def _share(reading: Reading, term: TensorView, other: TensorView, total: TensorView, heads: int) -> Source | None:
    """[heads]: the weight of `term`, which is a plain number, one of the model's, or 1 less that."""
    segment = Segment(term, total, other.fill(torch.zeros(other.shape, dtype=torch.float64)))
    x = noise(term.shape)
    weight = (segment(x) / x)[0].view(heads, -1)[:, 0]
    if not same(segment(x), x * weight.repeat_interleave(term.shape[1] // heads)):
        return None
    learned = list(_learned(segment, heads))
    options = [*learned, *(one.through(_rest, reading.trace.named) for one in learned)]
    found = next((one for one in options if same(one.read(reading.weights), weight)), None)
    is_plain = not takes_weights(between(term.values, total.values))
    return found or (Source.constant(weight) if is_plain else None)


def _rest(share: Tensor) -> Tensor:
    return 1 - share


def _learned(segment: Segment, heads: int) -> Iterator[Source]:
    for constant in segment.constants("mul", "lerp"):
        index = constant.index[0].view(heads, -1)[:, 0]
        if constant.value.learned and index.min() >= 0:
            yield expand(constant.value, index)
