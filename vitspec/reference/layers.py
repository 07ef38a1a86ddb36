"""The layers of the plain ViT."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float
from torch import Tensor, nn

from vitspec.reference.checking import ShapeError, keeping_shape, shape_checked

Images = Float[
    Tensor, "batch channels={self.takes(images)[0]} height={self.takes(images)[1]} width={self.takes(images)[2]}"
]
Tokens = Float[Tensor, "batch tokens width={self.dim}"]
Context = Float[Tensor, "batch keys width={self.dim}"]
Queries = Float[Tensor, "batch heads queries size"]
Keys = Float[Tensor, "batch heads keys size"]
Values = Float[Tensor, "batch heads keys value_size"]
Results = Float[Tensor, "batch heads queries value_size"]
Mask = Bool[Tensor, "batch keys"] | Bool[Tensor, "batch queries keys"]
Visible = Bool[Tensor, "batch 1 #queries keys"]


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
        dynamic_size: bool = False,
    ) -> None:
        super().__init__()
        self.height, self.width = self.image_size = pair(image_size)
        rows, columns = self.patch_size = pair(patch_size)
        if min(rows, columns, self.height, self.width) < 1 or self.height % rows or self.width % columns:
            raise ValueError(f"a {self.height}x{self.width} image does not divide into {rows}x{columns} patches")
        self.in_channels, self.dim, self.dynamic_size = in_channels, embed_dim, dynamic_size
        self.num_patches = (self.height // rows) * (self.width // columns)
        self.proj = nn.Linear(in_channels * rows * columns, embed_dim)

    def takes(self, images: Tensor) -> Sequence[int]:
        """The channels, height and width that these images must have."""
        height, width = map(int, images.shape[2:]) if self.dynamic_size else self.image_size
        rows, columns = self.patch_size
        if not (height and width) or height % rows or width % columns:
            raise ShapeError(f"a {height}x{width} image does not divide into {rows}x{columns} patches")
        return self.in_channels, height, width

    @shape_checked
    def forward(self, images: Images) -> Float[Tensor, "batch patches width={self.dim}"]:
        tiles = rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=self.patch_size[0], q=self.patch_size[1])
        return self.proj(tiles)


class TokenEmbed(nn.Module):
    """Put the class token and any registers in front, and add positions: [B, N, D] -> [B, N+1, D]."""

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
    """Multi-head attention of `x` to itself, or to `context`. Set `fused = False` for the explicit path.

    `mask` is true where a key may be seen. A query that may see none gives every key the weight 0.
    """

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
        self.maps = Stage()
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj: nn.Module = nn.Linear(num_heads * head_size, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def split_heads(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t (h d) -> b h t d", h=self.num_heads)

    @shape_checked
    def visible(self, query: Queries, key: Keys, mask: Mask) -> Visible:
        return rearrange(mask, "b k -> b 1 1 k" if mask.ndim == 2 else "b q k -> b 1 q k")

    @shape_checked
    def weights(
        self, query: Queries, key: Keys, visible: Visible | None = None
    ) -> Float[Tensor, "batch heads queries keys"]:
        logits = einsum(query, key, "b h q d, b h k d -> b h q k") * self.scale
        if visible is None:
            return self.maps(logits.softmax(dim=-1))
        # A row that is all -inf would give NaN.
        return self.maps(logits.masked_fill(~visible, torch.finfo(logits.dtype).min).softmax(dim=-1) * visible)

    @shape_checked
    def forward(
        self, x: Tokens, context: Float[Tensor, "batch keys width={self.dim}"] | None = None, mask: Mask | None = None
    ) -> Tokens:
        context = x if context is None else context
        query, key, value = map(self.split_heads, (self.query(x), self.key(context), self.value(context)))
        visible = None if mask is None else self.visible(query, key, mask)
        drop = self.attn_drop.p if self.training else 0.0
        if not self.fused:
            weights = self.weights(query, key) if visible is None else self.weights(query, key, visible)
            mixed = einsum(self.attn_drop(weights), value, "b h q k, b h k d -> b h q d")
        elif visible is None:
            mixed = F.scaled_dot_product_attention(query, key, value, None, drop, scale=self.scale)
        else:  # kernels differ in what they give for a query that sees nothing
            sees = visible.any(dim=-1, keepdim=True)
            mixed = F.scaled_dot_product_attention(query, key, value, visible | ~sees, drop, scale=self.scale) * sees
        return self.proj_drop(self.proj(rearrange(mixed, "b h t d -> b t (h d)")))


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
    def forward(self, x: Tokens, mask: Mask | None = None) -> Tokens:
        parts = self.norm1, self.attn, self.norm2, self.mlp, self.drop_path
        norm1, attn, norm2, mlp, drop_path = map(keeping_shape, parts)
        masking = {} if mask is None else {"mask": mask}  # an attention of one's own need not take one
        x = self.attended(x + drop_path(attn(norm1(x), **masking)))
        return self.output(x + drop_path(mlp(norm2(x))))
