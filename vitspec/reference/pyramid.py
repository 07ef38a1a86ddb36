"""The layers of a pyramid such as Swin. They take and give maps [B, H, W, D]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import pair
from vitspec.reference.windows import Windows

Map = Float[Tensor, "batch rows columns width={self.dim}"]


class WindowAttention(nn.Module):
    """Attention inside windows, with a learned bias for each offset. Any grid is padded to fit; padding is masked."""

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        window_size: int | Sequence[int] = 7,
        shift: int | Sequence[int] = 0,
        qkv_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"a width of {dim} does not divide into {num_heads} heads")
        if not all(0 <= step < side for step, side in zip(pair(shift), pair(window_size), strict=True)):
            raise ValueError(f"the shift must be at least 0 and below the window's size, not {shift} of {window_size}")
        self.dim, self.num_heads, self.attn_drop = dim, num_heads, attn_drop
        self.windows = Windows.plain(pair(window_size), pair(shift))
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.offset_bias = nn.Parameter(torch.zeros(num_heads, self.windows.offset_count()))
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    @shape_checked
    def forward(self, x: Map) -> Map:
        batch, rows, columns, _ = x.shape
        grid = rows, columns
        windows = self.windows.split(rearrange(x, "b h w d -> b (h w) d"), grid)
        query, key, value = rearrange(self.qkv(windows), "b t (three h d) -> three b h t d", three=3, h=self.num_heads)
        allowed = repeat(self.windows.allowed(grid).to(x.device), "windows q k -> (b windows) 1 q k", b=batch)
        bias = torch.where(allowed, self.offset_bias[:, self.windows.offsets()], -torch.inf)
        drop = self.attn_drop if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, bias, drop)
        merged = self.windows.merge(rearrange(mixed, "b h t d -> b t (h d)"), grid)
        return self.proj_drop(self.proj(rearrange(merged, "b (h w) d -> b h w d", h=rows)))


class PatchMerging(nn.Module):
    """Join each 2x2 tokens, normalise them and project them: [B, H, W, D] -> [B, H/2, W/2, 2D], rounded up."""

    def __init__(self, dim: int, out_dim: int | None = None, norm_eps: float = 1e-6) -> None:
        super().__init__()
        self.dim, self.out_dim = dim, out_dim or 2 * dim
        self.norm = nn.LayerNorm(4 * dim, eps=norm_eps)
        self.reduction = nn.Linear(4 * dim, self.out_dim, bias=False)

    @shape_checked
    def forward(self, x: Map) -> Float[Tensor, "batch fewer_rows fewer_columns width={self.out_dim}"]:
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        return self.reduction(self.norm(rearrange(x, "b (h p) (w q) d -> b h w (p q d)", p=2, q=2)))
