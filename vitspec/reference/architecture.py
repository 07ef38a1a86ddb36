"""What a ViT computes, as plain values: everything but its weights and how it stores them."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"]
    eps: float
    gain: bool = True
    bias: bool = True
    unbiased: bool = False  # the variance divides by D - 1
    eps_outside: bool = False  # eps is added after the square root


@dataclass(frozen=True)
class ActivationSpec:
    name: str
    stretch: float = 1.0  # the measured factor on a hand-written constant, within 1e-6 of 1


@dataclass(frozen=True)
class PatchSpec:
    bias: bool = True
    pixel_affine: bool = False
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None


@dataclass(frozen=True)
class HeadNormSpec:
    norm: NormSpec
    over: Literal["head", "head, own gains", "all heads"]


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    head_size: int
    value_size: int
    scale: float
    query_bias: bool = True
    key_bias: bool = True
    value_bias: bool = True
    query_norm: HeadNormSpec | None = None
    key_norm: HeadNormSpec | None = None
    rotary: str | None = None  # which grid axis turns each pair of features
    relative_bias: bool = False
    masked: bool = False
    inner_norm: NormSpec | None = None
    projection: bool = True
    projection_bias: bool = True


@dataclass(frozen=True)
class MlpSpec:
    hidden: int
    activation: ActivationSpec
    gated: bool = False
    first_bias: bool = True
    gate_bias: bool = False
    second_bias: bool = True
    inner_norm: NormSpec | None = None


@dataclass(frozen=True)
class ResidualSpec:
    norm: NormSpec | None
    # "shared": the branch and the skip connection both read the normalised stream.
    placement: Literal["pre", "post", "shared"] = "pre"
    layer_scale: bool = False
    skip_weight: float = 1.0
    branch_weight: float = 1.0


@dataclass(frozen=True)
class BlockSpec:
    attn: AttentionSpec
    attn_residual: ResidualSpec
    mlp: MlpSpec
    mlp_residual: ResidualSpec


@dataclass(frozen=True)
class Pooling:
    how: Literal["token", "mean", "max"]
    tokens: tuple[int, ...]  # single tokens, prefix first
    patches: bool = False  # and all the patches


@dataclass(frozen=True)
class PoolSpec:
    parts: tuple[Pooling, ...]  # joined side by side


@dataclass(frozen=True)
class DenseSpec:
    outputs: int
    bias: bool = True


@dataclass(frozen=True)
class AttentionPoolSpec:
    attn: AttentionSpec
    query_projection: bool = True
    skipped_tokens: int = field(default=0, metadata={"key": "skips"})  # the leading ones, which it does not attend to


@dataclass(frozen=True)
class ScorePoolSpec:
    bias: bool = True  # of the layer that scores each token
    skipped_tokens: int = field(default=0, metadata={"key": "skips"})


@dataclass(frozen=True)
class ResidualMlpSpec:
    norm: NormSpec
    mlp: MlpSpec


@dataclass(frozen=True)
class AverageSpec:
    heads: tuple[tuple["StepSpec", ...], ...]


AnyPoolSpec = PoolSpec | AttentionPoolSpec | ScorePoolSpec
StepSpec = NormSpec | ActivationSpec | AnyPoolSpec | DenseSpec | ResidualMlpSpec | AverageSpec


@dataclass(frozen=True)
class Architecture:
    """Tokens are always ordered prefix first, then patches row by row, whatever the model's own order."""

    image_size: tuple[int, int]
    patch_size: tuple[int, int]
    channels: int
    width: int
    patch_embed: PatchSpec
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]
    input_norm: NormSpec | None
    blocks: tuple[BlockSpec, ...]
    readouts: tuple[tuple[StepSpec, ...], ...]  # a chain of steps for each output, the main one first

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size[0], self.image_size[1] // self.patch_size[1]

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.patches
