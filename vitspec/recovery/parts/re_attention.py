"""Attention whose weights are mixed across the heads after the softmax, and perhaps normalised across them."""

from collections.abc import Sequence
from functools import partial

from vitspec.recovery.fitting.attention import Route
from vitspec.recovery.fitting.norms import leading_norm
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.parts.attention import by_level, read_branch
from vitspec.recovery.parts.talking_heads import by_head, by_pair, mixing
from vitspec.recovery.reading import Reading
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec
from vitspec.reference.parts.re_attention import ReAttentionSpec
from vitspec.tracing.graph import Kind, Node, between, no_product

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    """The levels hold the projections, the scores, the mixing and the product with the values."""
    if not region.is_linear(True, False, True, False) or region.start.level + 4 not in region.spine.attentions:
        return None
    before = between([node.output for node in region.products(2)], [node.output for node in region.products(3)])
    if not any(node.kind is Kind.OTHER for node in before):
        return None  # the softmax comes later, so it is the logits that are mixed
    return read_branch(region, reading, by_level(region, 1, partial(_route, region.products(3))))


def _route(nodes: Sequence[Node], reading: Reading, part: str, scores: TensorView) -> Route:
    layer = mixing(reading, by_pair(scores), nodes)
    later = reading.spine.scope.downstream(layer.gives.values, no_product)
    ends = [node.output for node in later if no_product(node) and node.output.numel() == scores.index.numel()]
    fit = leading_norm(reading, layer.gives, ends)
    bias, norm = layer.assign(reading, f"{part}.mix_weights"), fit.assign(reading, f"{part}.mix_norm") if fit else None

    def vary(spec: AttentionSpec) -> AttentionSpec:
        return ReAttentionSpec(**vars(spec), mix_weights_bias=bias, mix_norm=norm)

    return Route(scores, by_head(layer.reads, scores), by_head(fit.gives if fit else layer.gives, scores), 1.0, vary)
