"""Talking heads: a linear layer mixes the heads' logits, and another their weights (Shazeer et al., 2020; CaiT)."""

from dataclasses import dataclass, field

from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Keys, Queries
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.base import Stream
from vitspec.reference.parts.flexible_attention import FlexibleAttention


class TalkingHeads(FlexibleAttention):
    mix_logits: nn.Linear
    mix_weights: nn.Linear

    @shape_checked
    def weights(  # type: ignore[override]
        self, query: Queries, key: Keys
    ) -> Float[Tensor, "batch heads queries keys"]:
        logits = self.mix_logits(einsum(query, key, "b h q d, b h k d -> b q k h") * self.scale)
        logits = rearrange(logits, "b q k h -> b h q k")
        maps = self.maps((logits if self.logit_bias is None else logits + self.logit_bias).softmax(dim=-1))
        return rearrange(self.mix_weights(rearrange(maps, "b h q k -> b q k h")), "b q k h -> b h q k")


@dataclass(frozen=True)
class TalkingHeadsSpec(AttentionSpec):
    # With no default, each is always in a lock, which so tells this attention from the plain one.
    mix_logits_bias: bool = field(kw_only=True)
    mix_weights_bias: bool = field(kw_only=True)

    layer = TalkingHeads

    def build(self, stream: Stream) -> FlexibleAttention:
        layer = super().build(stream)
        layer.fused = False  # no kernel has it
        layer.add_module("mix_logits", nn.Linear(self.heads, self.heads, self.mix_logits_bias))
        layer.add_module("mix_weights", nn.Linear(self.heads, self.heads, self.mix_weights_bias))
        return layer

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        return super().flops(stream, queries) + 4 * (queries or stream.tokens) * stream.tokens * self.heads**2

    def words(self) -> str:
        return "talking heads"

    def variants(self, stream: Stream) -> list[str]:
        return [self.words(), *super().variants(stream)]
