"""The attention that every variant is made of. An `nn.Identity` attribute is a slot where a part plugs in."""

from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Keys, Queries, Tokens


class FlexibleAttention(Attention):
    def __init__(self, dim: int, num_heads: int, scale: float, head_size: int) -> None:
        super().__init__(dim, num_heads, qk_scale=scale, head_size=head_size)
        self.after_query: nn.Module = nn.Identity()
        self.after_key: nn.Module = nn.Identity()
        self.after_value: nn.Module = nn.Identity()
        self.logit_bias: Tensor | None = None
        self.inner_norm: nn.Module = nn.Identity()
        # An optimiser's saved state goes by the order of the parameters, in which the projection comes last.
        self._modules["proj"] = self._modules.pop("proj")

    def bias(self, query: Tensor) -> Tensor | None:
        """What is added to the logits."""
        return self.logit_bias

    @shape_checked
    def weights(  # type: ignore[override]  # a mask is a part of its bias
        self, query: Queries, key: Keys
    ) -> Float[Tensor, "batch heads queries keys"]:
        logits = einsum(query, key, "b h q d, b h k d -> b h q k") * self.scale
        if (bias := self.bias(query)) is not None:
            logits = logits + bias
        return self.maps(logits.softmax(dim=-1))

    @shape_checked
    def forward(  # type: ignore[override]  # likewise
        self, x: Tokens, context: Float[Tensor, "batch keys width={self.dim}"] | None = None
    ) -> Tokens:
        context = x if context is None else context
        return self.attend(self.query(x), self.key(context), self.after_value(self.value(context)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [B, T, heads * d]."""
        query, key, value = map(self.split_heads, (self.after_query(query), self.after_key(key), value))
        if self.fused:
            drop = self.attn_drop.p if self.training else 0.0
            mixed = scaled_dot_product_attention(query, key, value, self.bias(query), drop, scale=self.scale)
        else:
            mixed = self.attn_drop(self.weights(query, key)) @ value
        return self.proj_drop(self.proj(self.inner_norm(rearrange(mixed, "b h t d -> b t (h d)"))))
