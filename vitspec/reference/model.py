"""The plain Vision Transformer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Block, Images, ImageShape, Mlp, OutputOf, PatchEmbed, Stage, Staged, TokenEmbed
from vitspec.reference.resampling import ResamplingTokenEmbed
from vitspec.reference.watching import watching

PRESETS: dict[str, dict[str, Any]] = {
    "Ti": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "S": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "B": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "L": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
    "H": {"embed_dim": 1280, "depth": 32, "num_heads": 16, "patch_size": 14},
}
HEAD_ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU}
Encoded = Float[Tensor, "batch tokens width"]
Outputs = Float[Tensor, "batch outputs"]

INITIAL_STD = 0.02  # small enough that every block starts near the identity


class ViT(Staged):
    """Images [B, C, H, W] to logits [B, K], or to the pooled features [B, D] when `num_classes=0`.

    `representation_size` gives the pre-training head: one hidden layer of that width. `pool="mean"` gives the head the
    mean of the patches in place of the class token. `dynamic_size` takes any image that divides into patches.
    """

    STAGES = {
        "patches": OutputOf("patch_embed"),
        "tokens": OutputOf("token_embed"),
        "encoded": OutputOf("norm"),
        "output": OutputOf("head"),
    }

    def __init__(
        self,
        image_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        in_channels: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop: float = 0.0,
        attn_drop: float = 0.0,
        drop_path: float = 0.0,
        act_layer: Callable[[], nn.Module] = nn.GELU,
        norm_eps: float = 1e-6,
        representation_size: int | None = None,
        head_activation: Literal["tanh", "gelu"] = "tanh",
        pool: Literal["token", "mean"] = "token",
        num_registers: int = 0,
        dynamic_size: bool = False,
    ) -> None:
        super().__init__()
        _check_arguments(pool, num_classes, num_registers, head_activation)
        norm_layer = partial(nn.LayerNorm, eps=norm_eps)
        self.pool, self.num_prefix, self.dynamic_size = pool, 1 + num_registers, dynamic_size

        self.patch_embed = PatchEmbed(image_size, patch_size, in_channels, embed_dim, dynamic_size)
        self.token_embed: TokenEmbed
        if dynamic_size:
            self.token_embed = ResamplingTokenEmbed(self.patch_embed, drop, self.num_prefix)
        else:
            self.token_embed = TokenEmbed(self.patch_embed.num_patches, embed_dim, drop, self.num_prefix)

        self.blocks = nn.Sequential()
        for index in range(depth):
            rate = drop_path * index / max(depth - 1, 1)
            self.blocks.append(
                Block(embed_dim, num_heads, mlp_ratio, qkv_bias, qk_scale, drop, attn_drop, rate, act_layer, norm_layer)
            )
        self.norm = norm_layer(embed_dim)

        self.pooled = Stage()
        self.head: nn.Module = nn.Identity()
        if num_classes and representation_size:
            self.head = Mlp(embed_dim, representation_size, num_classes, HEAD_ACTIVATIONS[head_activation])
        elif num_classes:
            self.head = nn.Linear(embed_dim, num_classes)
        self._initialise()

    @shape_checked
    def forward(self, images: Images) -> Outputs:
        return self.forward_head(self.forward_features(images))

    @shape_checked
    def forward_features(self, images: Images) -> Encoded:
        """Return the class token, any registers and then the patches, after the final norm."""
        x = self.patch_embed(images)
        x = self.token_embed(x, images.shape[2:]) if self.dynamic_size else self.token_embed(x)
        x = self.blocks(x)
        return self.norm(x)

    @shape_checked
    def forward_head(self, x: Encoded, pre_logits: bool = False) -> Outputs:
        """Pool the tokens, and apply the head unless `pre_logits` is set."""
        x = x[:, 0] if self.pool == "token" else x[:, self.num_prefix :].mean(dim=1)
        x = self.pooled(x)
        return x if pre_logits else self.head(x)

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "ViT":
        """Build ViT-Ti, S, B, L or H, as in `ViT.preset("S", num_classes=10)`."""
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
        return cls(**PRESETS[name] | overrides)

    def expects(self, images: Tensor) -> ImageShape:
        """Return the shape that these images must have. A stem of one's own checks that by itself."""
        if isinstance(self.patch_embed, PatchEmbed):
            return self.patch_embed.expects(images)
        return ImageShape(*images.shape[1:])

    def stages(self, images: Tensor) -> dict[str, Tensor]:
        """Return every intermediate tensor by name, attention maps included, in the order computed."""
        with self.watch() as seen:
            self(images)
        return seen

    def watch(self) -> AbstractContextManager[dict[str, Tensor]]:
        """Collect the stages of any forward pass made inside. Attention takes the explicit path meanwhile."""
        return watching(self)

    def _initialise(self) -> None:
        for parameter in self.token_embed.parameters():
            nn.init.normal_(parameter, std=INITIAL_STD)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=INITIAL_STD)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)


def _check_arguments(pool: str, num_classes: int | None, num_registers: int, head_activation: str) -> None:
    if pool not in ("token", "mean"):
        raise ValueError(f"pool must be 'token' or 'mean', not {pool!r}")
    for name, count in (("num_classes", num_classes or 0), ("num_registers", num_registers)):
        if count < 0:
            raise ValueError(f"{name} must be at least 0, not {count}")
    if head_activation not in HEAD_ACTIVATIONS:
        raise ValueError(f"head_activation must be 'tanh' or 'gelu', not {head_activation!r}")
