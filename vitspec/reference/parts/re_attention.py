"""Re-attention: the heads' weights are mixed by a linear layer, and then normalised (Zhou et al., 2021; DeepViT)."""

from dataclasses import dataclass, field

from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Keys, Queries
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.base import Stream
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.reference.parts.norm import NormSpec, optional_norm


class ReAttention(FlexibleAttention):
    mix_weights: nn.Linear
    mix_norm: nn.Module

    @shape_checked
    def weights(  # type: ignore[override]
        self, query: Queries, key: Keys
    ) -> Float[Tensor, "batch heads queries keys"]:
        pairs = rearrange(super().weights(query, key), "b h q k -> b (q k) h")
        return rearrange(self.mix_norm(self.mix_weights(pairs)), "b (q k) h -> b h q k", q=query.shape[2])


@dataclass(frozen=True)
class ReAttentionSpec(AttentionSpec):
    # With no default, each is always in a lock, which so tells this attention from the plain one.
    mix_weights_bias: bool = field(kw_only=True)
    mix_norm: NormSpec | None = field(kw_only=True)

    layer = ReAttention

    def build(self, stream: Stream) -> FlexibleAttention:
        layer = super().build(stream)
        layer.fused = False  # no kernel has it
        layer.add_module("mix_weights", nn.Linear(self.heads, self.heads, self.mix_weights_bias))
        layer.add_module("mix_norm", optional_norm(self.mix_norm, self.heads))
        return layer

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        return super().flops(stream, queries) + 2 * (queries or stream.tokens) * stream.tokens * self.heads**2

    def words(self) -> str:
        return "re-attention"

    def variants(self, stream: Stream) -> list[str]:
        return [self.words(), *super().variants(stream)]
