"""Attention with a linear layer across the heads on each side of its softmax."""

from collections.abc import Sequence
from functools import partial

from vitspec.recovery.fitting.attention import FindRoute, Route
from vitspec.recovery.fitting.features import plain_factor
from vitspec.recovery.fitting.linear import Linear, linear_after
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.parts.attention import by_level, read_branch
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import AttentionSpec
from vitspec.reference.parts.talking_heads import TalkingHeadsSpec
from vitspec.tracing.graph import Node

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    """The levels hold the projections, the scores, the two mixings and the product with the values."""
    if not region.is_linear(True, False, True, True, False) or region.start.level + 5 not in region.spine.attentions:
        return None
    return read_branch(region, reading, by_level(region, 2, route_through(region.products(3), region.products(4))))


def route_through(before_softmax: Sequence[Node], after_softmax: Sequence[Node]) -> FindRoute:
    return partial(_route, (before_softmax, after_softmax))


def _route(mixings: Sequence[Sequence[Node]], reading: Reading, part: str, scores: TensorView) -> Route:
    pairs = by_pair(scores)
    first = mixing(reading, pairs, mixings[0])
    second = mixing(reading, first.gives, mixings[1])
    before = Segment(pairs, first.reads)
    if (factor := plain_factor(before)) is None:
        raise Unrecognised("logits that are changed before they are mixed across heads", before.location)
    biases = first.assign(reading, f"{part}.mix_logits"), second.assign(reading, f"{part}.mix_weights")

    def vary(spec: AttentionSpec) -> AttentionSpec:
        return TalkingHeadsSpec(**vars(spec), mix_logits_bias=biases[0], mix_weights_bias=biases[1])

    logits, maps, last = (by_head(one, scores) for one in (first.gives, second.reads, second.gives))
    return Route(logits, maps, last, factor, vary)


def by_pair(scores: TensorView) -> TensorView:
    """As [pairs of tokens, heads]."""
    return TensorView(scores.values, scores.index.flatten(1).T)


def by_head(pairs: TensorView, scores: TensorView) -> TensorView:
    return TensorView(pairs.values, pairs.index.T.reshape(scores.shape))


def mixing(reading: Reading, pairs: TensorView, nodes: Sequence[Node]) -> Linear:
    layer = linear_after(pairs, nodes, reading.spine.scope)
    if layer.gives.shape != pairs.shape:
        raise Unrecognised("a layer that changes the number of heads", layer.location)
    return layer
