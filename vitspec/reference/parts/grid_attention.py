"""Attention that knows the grid: in windows, with a bias for each offset, or to keys that are pooled."""

import torch
from einops import einsum, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Tokens
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.reference.windows import Windows


class GridAttention(FlexibleAttention):
    """Without windows of its own, it has one that is the whole grid."""

    grid: tuple[int, ...]
    windows: Windows
    offset_bias: Tensor | None  # [heads, offsets]
    offset_keys: nn.ParameterList  # each [offsets along its axes, size]: q times it is added to the logit
    key_axes: tuple[tuple[int, ...], ...]

    @shape_checked
    def bias(self, query: Float[Tensor, "all heads slots size"]) -> Float[Tensor, "all heads slots slots"]:
        allowed = self.windows.allowed(self.grid).to(query.device)
        allowed = repeat(allowed, "windows q k -> (b windows) h q k", b=len(query) // len(allowed), h=self.num_heads)
        bias = query.new_zeros(()) if self.logit_bias is None else self.logit_bias
        if self.offset_bias is not None:
            bias = bias + self.offset_bias[:, self.windows.offsets()]
        for table, axes in zip(self.offset_keys, self.key_axes, strict=True):
            by_offset = einsum(query, table, "b h q d, offsets d -> b h q offsets")
            bias = bias + by_offset.gather(3, self.windows.offsets(axes).to(query.device).expand(allowed.shape))
        return torch.where(allowed, bias, -torch.inf)

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:  # type: ignore[override]  # windows take no context
        return self.windows.merge(super().forward(self.windows.split(x, self.grid)), self.grid)


class PooledAttention(FlexibleAttention):
    """The keys and values come from a coarser map of the same tokens."""

    pooling: nn.Module

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:  # type: ignore[override]  # it makes its own context
        return super().forward(x, self.pooling(x))
