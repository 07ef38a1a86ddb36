"""One ViT that can be configured into each published variant, and made wrong in one named way.

`catalogue.VARIANTS` and `catalogue.FAULTS` hold the settings. The layers are in `parts/`. Every fault has exactly
one line that ends in a comment with its name; where the fault is an omission, that is the line that omits.
`fault_lines` says where each must be shown.
"""

from types import SimpleNamespace

from torch import nn

from .parts.block import Block
from .parts.embedding import Embedding
from .parts.readout import Readout

CHOICES = {
    "patch_norm": ("none", "before", "after", "both"),
    "class_token": ("first", "last", "none"),
    "positions": ("learned", "sincos_1d", "sincos_2d", "none"),
    "rotary": ("none", "interleaved", "halves"),
    "interpolate": ("none", "bilinear", "bicubic"),
    "norm": ("layer", "rms"),
    "norm_affine": ("full", "gain", "offset_gain", "none"),
    "qkv_bias": ("qkv", "qk", "qv", "kv", "q", "k", "v", ""),
    "activation": ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu"),
    "gate": ("none", "packed", "split"),
    "pooling": ("class", "mean", "max", "attention", "class_and_mean"),
    "final_norm": ("before_pooling", "after_pooling"),
    "classifier": ("linear", "mlp", "projection"),
    "returns": ("logits", "log_probs", "tokens", "pooled", "both"),
}


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)


def _check(o):
    for name, values in CHOICES.items():
        if getattr(o, name) not in values:
            raise ValueError(f"{name} must be one of {values}")
    if o.image_size[0] % o.patch_size[0] or o.image_size[1] % o.patch_size[1]:
        raise ValueError("patch_size must divide image_size")
    if o.embed_dim % o.num_heads:
        raise ValueError("num_heads must divide embed_dim")
    if o.rotary != "none" and o.embed_dim // o.num_heads % 4:
        raise ValueError("2-D rotary positions need a head size that is a multiple of 4")
    if o.positions.startswith("sincos") and o.embed_dim % 4:
        raise ValueError("sin-cos positions need a width that is a multiple of 4")
    if o.class_token == "none" and (o.distillation or o.pooling.startswith("class")):
        raise ValueError("this readout needs a class token")
    if o.wide_heads and not o.out_projection:
        raise ValueError("wide heads need an output projection to get back to the width")
    if o.patch_dropout and (o.rotary != "none" or o.relative_bias):
        raise ValueError("patch dropout needs positions that are added to the tokens")
    if o.relative_bias and o.interpolate != "none":
        raise ValueError("the relative bias is not resampled")


class Variant(nn.Module):
    """With no options, the plain ViT. `CHOICES` lists the values of the string options."""

    def __init__(
        self,
        image_size: int | tuple[int, int] = 16,
        patch_size: int | tuple[int, int] = 4,
        in_channels: int = 3,
        num_classes: int = 5,
        embed_dim: int = 24,
        depth: int = 2,
        num_heads: int = 3,
        *,
        patch_bias: bool = True,
        patch_norm: str = "none",
        pad: bool = False,  # pad ragged images instead of refusing them
        class_token: str = "first",
        distillation: bool = False,  # a second token with a head of its own; the two heads are averaged
        registers: int = 0,
        positions: str = "learned",
        prefix_positions: bool = True,  # whether the table has rows for the tokens that are not patches
        rotary: str = "none",
        relative_bias: bool = False,
        interpolate: str = "none",  # anything else makes the model accept other image sizes
        norm: str = "layer",
        norm_eps: float = 1e-6,
        norm_affine: str = "full",
        embedding_norm: bool = False,
        qk_norm: bool = False,
        attention_norm: bool = False,
        mlp_norm: bool = False,
        qkv_bias: str = "qkv",
        wide_heads: bool = False,  # heads x d exceeds the width
        out_projection: bool = True,
        fused: bool = False,
        activation: str = "gelu",
        gate: str = "none",
        layer_scale: bool = False,
        alternate: bool = False,  # every second block has another activation, eps and set of biases
        post_norm: bool = False,
        pooling: str = "class",
        final_norm: str = "before_pooling",
        classifier: str = "linear",
        returns: str = "logits",
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        patch_dropout: float = 0.0,
        fault: str | None = None,
    ):
        # Every part gets all the options, so that a new one needs no plumbing.
        o = SimpleNamespace(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})
        super().__init__()
        o.image_size, o.patch_size = _pair(image_size), _pair(patch_size)
        _check(o)
        o.grid = (o.image_size[0] // o.patch_size[0], o.image_size[1] // o.patch_size[1])
        o.extra = (class_token != "none") + distillation + registers
        self.fault = fault

        self.embedding = Embedding(o)
        if fault == "depth_off_by_one":
            depth += 1  # fault: depth_off_by_one
        blocks = [Block(self._block_options(o, index)) for index in range(depth)]
        if fault == "blocks_in_plain_list":
            self.blocks = blocks  # fault: blocks_in_plain_list
        elif fault == "blocks_shared":
            self.blocks = nn.ModuleList([blocks[0]] * depth)  # fault: blocks_shared
        else:
            self.blocks = nn.ModuleList(blocks)
        self.readout = Readout(o)

    @staticmethod
    def _block_options(o, index):
        changes = {"activation": "relu", "norm_eps": 1e-3, "qkv_bias": "q"} if o.alternate and index % 2 else {}
        return SimpleNamespace(**vars(o) | changes, is_last=index == o.depth - 1)

    def forward(self, images):
        embedded, grid = self.embedding(images)
        x = embedded
        for index, block in enumerate(self.blocks):
            if self.fault == "blocks_recomputed":
                x = embedded
                for earlier in self.blocks[:index]:
                    x = earlier(x, grid)  # fault: blocks_recomputed
            if self.fault == "token_lost_between_blocks" and index == 1:
                x = x[:, :-1]  # fault: token_lost_between_blocks
            if self.fault == "blocks_not_chained":
                x = embedded  # fault: blocks_not_chained
            x = block(x, grid)
        return self.readout(x)
