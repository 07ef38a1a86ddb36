"""The layers of the plain ViT. An `nn.Identity` attribute is a slot where a variant's part plugs in."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked

Tokens = Float[Tensor, "batch tokens width={self.dim}"]


def pair(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


class Stage(nn.Identity):
    """Names the tensor that passes through it, for `ViT.stages`."""


class PatchEmbed(nn.Module):
    """Cut the image into tiles and project each: [B, C, H, W] -> [B, N, D]."""

    def __init__(
        self,
        image_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
        in_channels: int = 3,
        embed_dim: int = 768,
    ) -> None:
        super().__init__()
        self.height, self.width = self.image_size = pair(image_size)
        rows, columns = self.patch_size = pair(patch_size)
        if min(rows, columns, self.height, self.width) < 1 or self.height % rows or self.width % columns:
            raise ValueError(f"a {self.height}x{self.width} image does not divide into {rows}x{columns} patches")
        self.in_channels, self.dim = in_channels, embed_dim
        self.num_patches = (self.height // rows) * (self.width // columns)
        self.before: nn.Module = nn.Identity()
        self.proj = nn.Linear(in_channels * rows * columns, embed_dim)
        self.after: nn.Module = nn.Identity()

    @shape_checked
    def forward(
        self, images: Float[Tensor, "batch channels={self.in_channels} height={self.height} width={self.width}"]
    ) -> Float[Tensor, "batch patches={self.num_patches} width={self.dim}"]:
        tiles = rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=self.patch_size[0], q=self.patch_size[1])
        return self.after(self.proj(self.before(tiles)))


class TokenEmbed(nn.Module):
    """Put the class token in front and add positions: [B, N, D] -> [B, N+1, D]."""

    def __init__(self, num_patches: int, dim: int, drop: float = 0.0, num_prefix: int = 1) -> None:
        super().__init__()
        self.num_patches, self.num_tokens, self.dim = num_patches, num_prefix + num_patches, dim
        self.prefix = nn.Parameter(torch.zeros(num_prefix, dim))
        self.positions = nn.Parameter(torch.zeros(self.num_tokens, dim))
        self.drop = nn.Dropout(drop)

    @shape_checked
    def forward(
        self, patches: Float[Tensor, "batch patches={self.num_patches} width={self.dim}"]
    ) -> Float[Tensor, "batch tokens={self.num_tokens} width={self.dim}"]:
        prefix = repeat(self.prefix, "t d -> b t d", b=patches.shape[0])
        return self.drop(torch.cat([prefix, patches], dim=1) + self.positions)


class Attention(nn.Module):
    """Multi-head attention of `x` to itself, or to `context`. Set `fused = False` for the explicit path."""

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        *,
        head_size: int | None = None,
        fused: bool = True,
    ) -> None:
        super().__init__()
        if num_heads < 1 or (head_size is None and dim % num_heads):
            raise ValueError(f"a width of {dim} does not divide into {num_heads} heads")
        head_size = head_size or dim // num_heads
        self.dim, self.num_heads, self.fused = dim, num_heads, fused
        self.scale = head_size**-0.5 if qk_scale is None else qk_scale
        self.query = nn.Linear(dim, num_heads * head_size, bias=qkv_bias)
        self.key = nn.Linear(dim, num_heads * head_size, bias=qkv_bias)
        self.value = nn.Linear(dim, num_heads * head_size, bias=qkv_bias)
        self.after_query: nn.Module = nn.Identity()
        self.after_key: nn.Module = nn.Identity()
        self.after_value: nn.Module = nn.Identity()
        self.logit_bias: Tensor | None = None
        self.maps = Stage()
        self.attn_drop = nn.Dropout(attn_drop)
        self.inner_norm: nn.Module = nn.Identity()
        self.proj: nn.Module = nn.Linear(num_heads * head_size, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def bias(self, query: Tensor) -> Tensor | None:
        """What is added to the logits."""
        return self.logit_bias

    @shape_checked
    def weights(
        self,
        query: Float[Tensor, "batch heads queries size"],
        key: Float[Tensor, "batch heads keys size"],
    ) -> Float[Tensor, "batch heads queries keys"]:
        logits = einsum(query, key, "b h q d, b h k d -> b h q k") * self.scale
        if (bias := self.bias(query)) is not None:
            logits = logits + bias
        return self.maps(logits.softmax(dim=-1))

    @shape_checked
    def forward(self, x: Tokens, context: Float[Tensor, "batch keys width={self.dim}"] | None = None) -> Tokens:
        context = x if context is None else context
        return self.attend(self.query(x), self.key(context), self.after_value(self.value(context)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [B, T, heads * d]."""
        query, key, value = (
            rearrange(projected, "b t (h d) -> b h t d", h=self.num_heads)
            for projected in (self.after_query(query), self.after_key(key), value)
        )
        if self.fused:
            drop = self.attn_drop.p if self.training else 0.0
            mixed = F.scaled_dot_product_attention(query, key, value, self.bias(query), drop, scale=self.scale)
        else:
            mixed = einsum(self.attn_drop(self.weights(query, key)), value, "b h q k, b h k d -> b h q d")
        return self.proj_drop(self.proj(self.inner_norm(rearrange(mixed, "b h t d -> b t (h d)"))))


class Mlp(nn.Module):
    """Linear, non-linearity, linear, on each token alone."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        act_layer: Callable[[], nn.Module] = nn.GELU,
        drop: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features or in_features
        self.fc1 = nn.Linear(in_features, hidden_features or in_features)
        self.act = act_layer()
        self.fc2 = nn.Linear(hidden_features or in_features, self.out_features)
        self.drop = nn.Dropout(drop)

    @shape_checked
    def forward(
        self, x: Float[Tensor, "*batch width={self.in_features}"]
    ) -> Float[Tensor, "*batch width={self.out_features}"]:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class DropPath(nn.Module):
    """Stochastic depth: in training, drop a branch for whole samples and rescale the rest to keep its mean."""

    def __init__(self, drop_prob: float = 0.0) -> None:
        super().__init__()
        if not 0 <= drop_prob < 1:
            raise ValueError(f"drop_prob must be at least 0 and below 1, not {drop_prob}")
        self.drop_prob = drop_prob

    @shape_checked
    def forward(self, x: Float[Tensor, "batch *rest"]) -> Float[Tensor, "batch *rest"]:  # noqa: F821
        if not self.training or self.drop_prob == 0:
            return x
        keep = 1 - self.drop_prob
        return x * (x.new_empty(x.shape[:1] + (1,) * (x.ndim - 1)).bernoulli_(keep) / keep)


class Block(nn.Module):
    """Attention, then an MLP. Each reads a normalised copy of the stream and adds its result to the stream."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop: float = 0.0,
        attn_drop: float = 0.0,
        drop_path: float = 0.0,
        act_layer: Callable[[], nn.Module] = nn.GELU,
        norm_layer: Callable[[int], nn.Module] = nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.norm1 = norm_layer(dim)
        self.attn = Attention(dim, num_heads, qkv_bias, qk_scale, attn_drop, drop)
        self.norm2 = norm_layer(dim)
        self.mlp = Mlp(dim, int(dim * mlp_ratio), act_layer=act_layer, drop=drop)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()  # spares two shape checks
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        x = self.attended(x + self.drop_path(self.attn(self.norm1(x))))
        return self.output(x + self.drop_path(self.mlp(self.norm2(x))))
