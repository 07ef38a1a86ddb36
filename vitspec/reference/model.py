"""The plain Vision Transformer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Block, Mlp, PatchEmbed, Stage, TokenEmbed

Images = Float[
    Tensor,
    "batch channels={self.patch_embed.in_channels} height={self.patch_embed.height} width={self.patch_embed.width}",
]

PRESETS: dict[str, dict[str, Any]] = {
    "Ti": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "S": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "B": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "L": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
    "H": {"embed_dim": 1280, "depth": 32, "num_heads": 16, "patch_size": 14},
}
HEAD_ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU}
INITIAL_STD = 0.02  # small enough that every block starts near the identity


class ViT(nn.Module):
    """Images [B, C, H, W] to logits [B, K], or to the class token's features [B, D] when `num_classes=0`.

    `representation_size` gives the pre-training head: one hidden layer of that width.
    """

    def __init__(
        self,
        image_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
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
    ) -> None:
        super().__init__()
        if head_activation not in HEAD_ACTIVATIONS:
            raise ValueError(f"head_activation must be 'tanh' or 'gelu', not {head_activation!r}")
        norm_layer = partial(nn.LayerNorm, eps=norm_eps)
        self.patch_embed = PatchEmbed(image_size, patch_size, in_channels, embed_dim)
        self.token_embed = TokenEmbed(self.patch_embed.num_patches, embed_dim, drop)
        rates = [drop_path * index / max(depth - 1, 1) for index in range(depth)]
        self.blocks = nn.Sequential(
            *(
                Block(embed_dim, num_heads, mlp_ratio, qkv_bias, qk_scale, drop, attn_drop, rate, act_layer, norm_layer)
                for rate in rates
            )
        )
        self.norm = norm_layer(embed_dim)
        self.head: nn.Module = nn.Identity()
        if num_classes and representation_size:
            self.head = Mlp(embed_dim, representation_size, num_classes, HEAD_ACTIVATIONS[head_activation])
        elif num_classes:
            self.head = nn.Linear(embed_dim, num_classes)
        self.num_outputs = num_classes or embed_dim
        self.patches, self.tokens, self.encoded, self.pooled, self.output = (Stage() for _ in range(5))
        self._initialise()

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "ViT":
        """ViT-Ti, S, B, L or H, as in `ViT.preset("S", num_classes=10)`."""
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
        return cls(**PRESETS[name] | overrides)

    @shape_checked
    def forward(self, images: Images) -> Float[Tensor, "batch outputs={self.num_outputs}"]:
        x = self.patches(self.patch_embed(images))
        x = self.tokens(self.token_embed(x))
        x = self.encoded(self.norm(self.blocks(x)))
        return self.output(self.head(self.pooled(x[:, 0])))

    def stages(self, images: Tensor) -> dict[str, Tensor]:
        """Every intermediate tensor by name, attention maps included, in the order computed."""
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


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """`ViT.watch`, for any module that is made of the reference's layers."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as undo:
        for name, module in model.named_modules():
            if isinstance(module, Stage):
                undo.enter_context(module.register_forward_hook(partial(_keep, seen, name)))
            if isinstance(module, Attention):
                undo.callback(setattr, module, "fused", module.fused)
                module.fused = False
        yield seen


def _keep(seen: dict[str, Tensor], name: str, _stage: nn.Module, _inputs: object, tensor: Tensor) -> None:
    seen[name] = tensor
