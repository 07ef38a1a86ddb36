"""The layers of the plain ViT."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float
from torch import Tensor, nn

from vitspec.reference.checking import ShapeError, parts_keep_shape, shape_checked

# A name stands for one size throughout a call, and `name={...}` ties it to a size of the layer's.
Images = Float[
    Tensor,
    "batch"
    " channels={self.expects(images).channels}"
    " height={self.expects(images).height}"
    " width={self.expects(images).width}",
]
Patches = Float[Tensor, "batch patches width={self.dim}"]
Tokens = Float[Tensor, "batch tokens width={self.dim}"]
Context = Float[Tensor, "batch keys width={self.dim}"]
Queries = Float[Tensor, "batch heads queries size"]
Keys = Float[Tensor, "batch heads keys size"]
Values = Float[Tensor, "batch heads keys value_size"]
Results = Float[Tensor, "batch heads queries value_size"]
Mask = Bool[Tensor, "batch keys"] | Bool[Tensor, "batch queries keys"]
Visible = Bool[Tensor, "batch 1 #queries keys"]


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    """Turn a size that is given as one number, or as two, into a height and a width."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


class InputOf(NamedTuple):
    path: str


class OutputOf(NamedTuple):
    path: str  # "" for the module itself


class Staged(nn.Module):
    """A module that names some of its intermediate tensors. `ViT.watch` collects them with hooks."""

    STAGES: ClassVar[dict[str, InputOf | OutputOf]] = {}


class Stage(nn.Identity, Staged):
    """A place for such a hook, where no layer takes or gives the tensor. The stage has this module's name."""

    STAGES = {"": OutputOf("")}


class PatchEmbed(nn.Module):
    """Cut the image into tiles and project each: [B, C, H, W] -> [B, N, D]."""

    def __init__(
        self,
        image_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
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

    def expects(self, images: Tensor) -> ImageShape:
        """Return the shape that these images must have. With `dynamic_size`, any that divides into patches will do."""
        height, width = map(int, images.shape[2:]) if self.dynamic_size else self.image_size
        rows, columns = self.patch_size
        if not (height and width) or height % rows or width % columns:
            raise ShapeError(f"a {height}x{width} image does not divide into {rows}x{columns} patches")
        return ImageShape(self.in_channels, height, width)

    @shape_checked
    def forward(self, images: Images) -> Patches:
        return self.proj(self.tiles(images))

    def tiles(self, images: Tensor) -> Tensor:
        rows, columns = self.patch_size
        return rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=rows, q=columns)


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

    @shape_checked
    def forward(self, x: Tokens, context: Context | None = None, mask: Mask | None = None) -> Tokens:
        context = x if context is None else context
        query = self.split_heads(self.query(x))
        key = self.split_heads(self.key(context))
        value = self.split_heads(self.value(context))
        visible = None if mask is None else self.visible(query, key, mask)
        attend = self.attend_fused if self.fused else self.attend
        merged = rearrange(attend(query, key, value, visible), "b h t d -> b t (h d)")
        return self.proj_drop(self.proj(merged))

    @shape_checked
    def attend(self, query: Queries, key: Keys, value: Values, visible: Visible | None = None) -> Results:
        """Compute softmax(q·k / sqrt(d)) v for each head."""
        logits = einsum(query, key, "b h q d, b h k d -> b h q k") * self.scale
        if visible is None:
            weights = logits.softmax(dim=-1)
        else:  # a row that is all -inf would give NaN
            weights = logits.masked_fill(~visible, torch.finfo(logits.dtype).min).softmax(dim=-1) * visible
        return einsum(self.attn_drop(self.maps(weights)), value, "b h q k, b h k d -> b h q d")

    def attend_fused(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        """Compute what `attend` does with PyTorch's kernel, which never holds all the weights at once."""
        drop = self.attn_drop.p if self.training else 0.0
        if visible is None:
            return F.scaled_dot_product_attention(query, key, value, None, drop, scale=self.scale)
        sees = visible.any(dim=-1, keepdim=True)  # kernels differ in what they give for a query that sees nothing
        return F.scaled_dot_product_attention(query, key, value, visible | ~sees, drop, scale=self.scale) * sees

    def split_heads(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t (h d) -> b h t d", h=self.num_heads)

    @shape_checked
    def visible(self, query: Queries, key: Keys, mask: Mask) -> Visible:
        """Hold a mask to the numbers of queries and keys, and give it the axes of the logits."""
        return rearrange(mask, "b k -> b 1 1 k" if mask.ndim == 2 else "b q k -> b 1 q k")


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
        per_sample = x.shape[:1] + (1,) * (x.ndim - 1)
        return x * (x.new_empty(per_sample).bernoulli_(keep) / keep)


class Block(Staged):
    """Attention, then an MLP. Each reads a normalised copy of the stream and adds its result to the stream."""

    STAGES = {"attended": InputOf("norm2"), "output": OutputOf("")}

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

    @shape_checked
    @parts_keep_shape("norm1", "attn", "norm2", "mlp", "drop_path")
    def forward(self, x: Tokens, mask: Mask | None = None) -> Tokens:
        masking = {} if mask is None else {"mask": mask}  # an attention of one's own need not take one
        x = x + self.drop_path(self.attn(self.norm1(x), **masking))
        x = x + self.drop_path(self.mlp(self.norm2(x)))
        return x
