"""The steps that an attention may take beside the plain formula. Each is a row of `STEPS`.

    q, k, v = QUERIES(query(x)), KEYS(key(x)), VALUES(value(x))
    weights = WEIGHTS(softmax(LOGITS(q·k * scale) + BIAS))
    result  = proj(OUTPUT(weights @ v))

A name in capitals is a `Slot`, which runs the steps that the attention has in it, in the order of the table. The class
of a row says what the step holds and computes. Recovery tries each row of LOGITS and WEIGHTS by its class, so a further
`Elementwise` row there needs no other code. In the other slots it reads each row by name.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Tokens
from vitspec.reference.parts.activation import ActivationSpec
from vitspec.reference.parts.base import PartSpec, Stream
from vitspec.reference.parts.maps import PatchPoolSpec
from vitspec.reference.parts.norm import Norm, NormSpec
from vitspec.reference.windows import Windows

Members = dict[str, nn.Module | nn.Parameter]  # by their paths in the attention, which the state dict shows


class Slot(Enum):
    """A place in the formula of attention."""

    QUERIES = auto()  # [batch, tokens, heads * size], as are the keys, the values and the output
    KEYS = auto()
    VALUES = auto()
    LOGITS = auto()  # [batch, heads, queries, keys], as are the bias and the weights
    BIAS = auto()
    WEIGHTS = auto()
    OUTPUT = auto()


@dataclass(frozen=True)
class HeadNormSpec(PartSpec):
    norm: NormSpec
    over: Literal["head", "head, own gains", "all heads"]


@dataclass(frozen=True)
class RotarySpec(PartSpec):
    axes: str  # in words: which axis of the grid turns each pair of features
    learned: bool


@dataclass(frozen=True)
class GateSpec(PartSpec):
    opens_for: Literal["own", "first"]  # the values that its sigmoid weighs; the others get the rest
    bias: bool


@dataclass(frozen=True)
class OutputGateSpec(PartSpec):
    activation: ActivationSpec
    by_head: bool  # it has one number for each head, and not for each feature
    bias: bool


@dataclass(frozen=True)
class HeadMixSpec(PartSpec):
    bias: bool


@dataclass(frozen=True)
class QueryBiasSpec(PartSpec):
    axes: tuple[tuple[int, ...], ...]  # for each table, the axes along which it counts the offset
    skips_temperature: bool = False  # the attention has a temperature, which leaves this term as it is


@dataclass(frozen=True)
class AttentionSizes:
    """The sizes of one attention on one stream, from which a step takes the shapes of its tensors."""

    width: int
    heads: int
    key_heads: int
    value_heads: int
    head_size: int
    value_size: int
    window_count: int  # an attention without windows has one that is the whole stream
    window: Stream  # the tokens of one, with any padding
    window_queries: Stream  # which are fewer if they are pooled
    window_keys: Stream

    @property
    def queries(self) -> int:
        """Count those of one image."""
        return self.window_count * self.window_queries.tokens

    @property
    def keys(self) -> int:
        return self.window_count * self.window_keys.tokens

    def offsets(self, axes: tuple[int, ...] | None = None) -> Tensor:
        """Number the pairs of a window's patches, as `Windows.offsets` does."""
        return Windows.plain(self.window_queries.grid).offsets(axes, self.window_keys.grid)

    def offset_count(self, axes: tuple[int, ...] | None = None) -> int:
        return Windows.plain(self.window_queries.grid).offset_count(axes, self.window_keys.grid)

    def heads_in(self, slot: Slot) -> tuple[int, int]:
        """Return how many heads the queries, the keys or the values have, and the size of each."""
        if slot is Slot.QUERIES:
            return self.heads, self.head_size
        if slot is Slot.KEYS:
            return self.key_heads, self.head_size
        return self.value_heads, self.value_size


@dataclass(frozen=True)
class StepInputs:
    """What a step may read beside the tensor in its slot."""

    layer: Any  # the attention, which holds the step's members
    tokens: Tensor  # those that the keys and the values are made from
    first_values: Tensor | None = None  # of the first block
    queries: Tensor | None = None  # [batch, heads, queries, size], once they are made


@dataclass(frozen=True)
class StepKind:
    """A row of the table. Unless its class says otherwise, the step is the module at `path`.

    An attention that takes the step has a *setting* for it, such as a `NormSpec`, a number or just True.
    """

    slot: Slot
    words: str | Callable[[Collection[str]], str]  # for reports; a function gets the names of the attention's steps
    path: str = ""

    fits_kernel: ClassVar[bool] = True  # false if it needs the logits or the weights written out

    def build(self, setting: Any, sizes: AttentionSizes) -> Members:
        return {}

    def apply(self, x: Tensor, setting: Any, inputs: StepInputs) -> Tensor:
        return inputs.layer.get_submodule(self.path)(x)

    def flops(self, setting: Any, sizes: AttentionSizes) -> int:
        """Count those of one image, apart from `flops_per_pair`."""
        return 0

    def flops_per_pair(self, heads: int) -> int:
        """Count those that the step spends on one query and one key."""
        return 0

    def variants(self, setting: Any, names: Collection[str], stream: Stream) -> list[str]:
        words = self.words if isinstance(self.words, str) else self.words(names)
        return [words] if words else []


class PoolOfHeads(StepKind):
    """Pool the projected queries, keys or values within their window (Fan et al., 2021; MViT and Hiera)."""

    def build(self, setting: PatchPoolSpec, sizes: AttentionSizes) -> Members:
        return {self.path: setting.build(self._projected(sizes))}

    def flops(self, setting: PatchPoolSpec, sizes: AttentionSizes) -> int:
        return sizes.window_count * setting.flops(self._projected(sizes))

    def _projected(self, sizes: AttentionSizes) -> Stream:
        return replace(sizes.window, width=math.prod(sizes.heads_in(self.slot)))


class AddQueries(StepKind):
    """Add the queries to the heads' results (Li et al., 2022; MViTv2). The setting says of which tokens."""

    def apply(self, x: Tensor, setting: Literal["all", "patches"], inputs: StepInputs) -> Tensor:
        assert inputs.queries is not None
        skipped = inputs.layer.sizes.window.prefix if setting == "patches" else 0
        return x + F.pad(rearrange(inputs.queries, "b h t d -> b t (h d)")[:, skipped:], (0, 0, skipped, 0))


class NormOfHeads(StepKind):
    """Normalise the queries, the keys or the values: each head by itself, or all as one."""

    def build(self, setting: HeadNormSpec, sizes: AttentionSizes) -> Members:
        return {self.path: HeadNorm(setting, *sizes.heads_in(self.slot))}


class NormOfTokens(StepKind):
    """Normalise the merged heads of each token."""

    def build(self, setting: NormSpec, sizes: AttentionSizes) -> Members:
        return {self.path: Norm(setting, sizes.heads * sizes.value_size)}


class RotaryTurn(StepKind):
    """Turn the queries or the keys by angles that depend on the token's place."""

    def build(self, setting: RotarySpec, sizes: AttentionSizes) -> Members:
        heads, size = sizes.heads_in(self.slot)
        return {self.path: RotaryPositions(sizes.queries, heads * size, setting.learned)}

    def variants(self, setting: RotarySpec, names: Collection[str], stream: Stream) -> list[str]:
        variants = [f"{len(stream.grid)}-D {self.words} ({setting.axes})"]
        if setting.learned:
            variants.append("learned rotary angles")
        return variants


class ValueBlend(StepKind):
    """Blend each head's values with those of the first block, by two numbers for each head (Zhou et al., 2024)."""

    def build(self, setting: bool, sizes: AttentionSizes) -> Members:
        return {name: nn.Parameter(torch.ones(sizes.value_heads)) for name in ("own_share", "first_share")}

    def apply(self, x: Tensor, setting: bool, inputs: StepInputs) -> Tensor:
        own_share, first_share = _per_feature(inputs.layer.own_share, x), _per_feature(inputs.layer.first_share, x)
        assert inputs.first_values is not None
        return own_share * x + first_share * inputs.first_values


class GatedValueBlend(ValueBlend):
    """Blend the values with the first block's, by shares that a linear layer and a sigmoid give for each token."""

    def build(self, setting: Any, sizes: AttentionSizes) -> Members:
        return {self.path: nn.Linear(sizes.width, sizes.heads, setting.bias)}

    def apply(self, x: Tensor, setting: Any, inputs: StepInputs) -> Tensor:
        share = _per_feature(inputs.layer.get_submodule(self.path)(inputs.tokens).sigmoid(), x)
        assert inputs.first_values is not None
        if setting.opens_for == "own":
            return share * x + (1 - share) * inputs.first_values
        return share * inputs.first_values + (1 - share) * x

    def flops(self, setting: GateSpec, sizes: AttentionSizes) -> int:
        return 2 * sizes.keys * sizes.width * sizes.heads


class GateOnOutput(StepKind):
    """Multiply the merged heads by an activation of a further projection of each token (Qiu et al., 2025)."""

    def build(self, setting: OutputGateSpec, sizes: AttentionSizes) -> Members:
        activation = setting.activation.build(Stream(0, (), self._outputs(setting, sizes)))
        layer = nn.Linear(sizes.width, self._outputs(setting, sizes), setting.bias)
        return {f"{self.path}.layer": layer, f"{self.path}.activation": activation}

    def apply(self, x: Tensor, setting: OutputGateSpec, inputs: StepInputs) -> Tensor:
        gate = inputs.layer.get_submodule(self.path)
        return x * _per_feature(gate.activation(gate.layer(inputs.tokens)), x)

    def flops(self, setting: OutputGateSpec, sizes: AttentionSizes) -> int:
        return 2 * sizes.queries * sizes.width * self._outputs(setting, sizes)

    def _outputs(self, setting: OutputGateSpec, sizes: AttentionSizes) -> int:
        return sizes.heads * (1 if setting.by_head else sizes.value_size)


class FactorPerHead(StepKind):
    """Multiply each head's logits by a learned number. A fused kernel gets that factor on the queries instead."""

    def build(self, setting: bool, sizes: AttentionSizes) -> Members:
        return {f"{self.path}.factors": nn.Parameter(torch.ones(sizes.heads))}

    def apply(self, x: Tensor, setting: bool, inputs: StepInputs) -> Tensor:
        return x * inputs.layer.get_submodule(self.path).factors[:, None, None]


class AcrossHeads(StepKind):
    """Run a module on the logits or the weights that the heads give to one pair of tokens."""

    fits_kernel = False

    def apply(self, x: Tensor, setting: Any, inputs: StepInputs) -> Tensor:
        pairs = rearrange(x, "b h q k -> b q k h")
        return rearrange(super().apply(pairs, setting, inputs), "b q k h -> b h q k")


class LinearAcrossHeads(AcrossHeads):
    """Mix the heads: talking heads (Shazeer et al., 2020; CaiT) and re-attention (Zhou et al., 2021; DeepViT)."""

    def build(self, setting: HeadMixSpec, sizes: AttentionSizes) -> Members:
        return {self.path: nn.Linear(sizes.heads, sizes.heads, setting.bias)}

    def flops_per_pair(self, heads: int) -> int:
        return 2 * heads**2


class NormAcrossHeads(AcrossHeads):
    def build(self, setting: NormSpec, sizes: AttentionSizes) -> Members:
        return {self.path: Norm(setting, sizes.heads)}


@dataclass(frozen=True, kw_only=True)
class Elementwise(StepKind):
    """Put each logit or weight through `formula(x, constant)`. The setting is the constant in the model's code."""

    formula: Callable[[Tensor, float], Tensor]

    fits_kernel = False

    def apply(self, x: Tensor, setting: float, inputs: StepInputs) -> Tensor:
        return self.formula(x, setting)


class TableOfPairs(StepKind):
    """Hold a number for each head, query and key. It is the `logit_bias` with which every attention begins its bias."""

    def build(self, setting: bool, sizes: AttentionSizes) -> Members:
        shape = sizes.heads, sizes.window_queries.tokens, sizes.window_keys.tokens
        return {"logit_bias": nn.Parameter(torch.zeros(shape))}

    def apply(self, x: Tensor, setting: bool, inputs: StepInputs) -> Tensor:
        return x


class TableOfOffsets(StepKind):
    """Add a number for each head and each offset within a window."""

    def build(self, setting: bool, sizes: AttentionSizes) -> Members:
        return {self.path: nn.Parameter(torch.zeros(sizes.heads, sizes.offset_count()))}

    def apply(self, x: Tensor, setting: bool, inputs: StepInputs) -> Tensor:
        return x + getattr(inputs.layer, self.path)[:, inputs.layer.sizes.offsets()]


class QueryTimesOffsets(StepKind):
    """Between two patches, add the product of the query and a learned vector for its offset, as SAM does."""

    def build(self, setting: QueryBiasSpec, sizes: AttentionSizes) -> Members:
        tables = [torch.zeros(sizes.offset_count(axes), sizes.head_size) for axes in setting.axes]
        return {self.path: nn.ParameterList(tables)}

    def apply(self, x: Tensor, setting: QueryBiasSpec, inputs: StepInputs) -> Tensor:
        layer, queries = inputs.layer, inputs.queries
        assert queries is not None
        if layer.spec.temperature and not setting.skips_temperature:
            queries = STEPS["temperature"].apply(queries, True, inputs)
        prefix = layer.sizes.window.prefix
        for table, axes in zip(layer.get_submodule(self.path), setting.axes, strict=True):
            by_offset = einsum(queries[:, :, prefix:], table, "b h q d, offsets d -> b h q offsets")
            offsets = layer.sizes.offsets(axes).to(queries.device)
            term = by_offset.gather(3, offsets.expand(*queries.shape[:2], -1, -1))
            x = x + (F.pad(term, (prefix, 0, prefix, 0)) if prefix else term)
        return x

    def flops(self, setting: QueryBiasSpec, sizes: AttentionSizes) -> int:
        offsets = 0
        for axes in setting.axes:
            offsets += math.prod(sizes.window_keys.grid[axis] for axis in axes)
        return 2 * sizes.window_count * sizes.window_queries.patches * offsets * sizes.heads * sizes.head_size


def _qk_norm(names: Collection[str]) -> str:
    if "query_norm" in names and "key_norm" in names:
        return "qk-norm"
    return "q-norm" if "query_norm" in names else "k-norm"


def _mixed_logits(names: Collection[str]) -> str:
    return "talking heads" if "mix_weights" in names else "logits mixed across heads"


def _mixed_weights(names: Collection[str]) -> str:
    return "talking heads" if "mix_logits" in names else "re-attention"


def _normed_weights(names: Collection[str]) -> str:
    return "weights normalised across heads" if "mix_logits" in names else "re-attention"


# A row's name is its key in lock files, and its path begins its keys in state dicts, so neither may change.
STEPS: dict[str, StepKind] = {
    "query_pool": PoolOfHeads(Slot.QUERIES, "pooled queries", "after_query.pool"),
    "key_pool": PoolOfHeads(Slot.KEYS, "pooled keys", "after_key.pool"),
    "value_pool": PoolOfHeads(Slot.VALUES, "pooled keys", "after_value.pool"),
    "query_residual": AddQueries(Slot.OUTPUT, "queries added to the heads"),
    "query_norm": NormOfHeads(Slot.QUERIES, _qk_norm, "after_query.heads"),
    "key_norm": NormOfHeads(Slot.KEYS, _qk_norm, "after_key.heads"),
    "inner_norm": NormOfTokens(Slot.OUTPUT, "norm inside attention", "inner_norm"),
    "output_gate": GateOnOutput(Slot.OUTPUT, "output gate", "output_gate"),
    "value_norm": NormOfHeads(Slot.VALUES, "norm on the values", "after_value.heads"),
    "query_rotary": RotaryTurn(Slot.QUERIES, "rotary positions", "after_query.rotary"),
    "key_rotary": RotaryTurn(Slot.KEYS, "rotary positions", "after_key.rotary"),
    "value_blend": ValueBlend(Slot.VALUES, "value residuals"),
    "value_gate": GatedValueBlend(Slot.VALUES, "gated value residuals", "gate"),
    "temperature": FactorPerHead(Slot.LOGITS, "learned temperature", "after_query.temperature"),
    "logit_cap": Elementwise(Slot.LOGITS, "soft-capped logits", formula=lambda x, cap: cap * torch.tanh(x / cap)),
    "logit_clamp": Elementwise(Slot.LOGITS, "clamped logits", formula=lambda x, most: x.clamp(-abs(most), abs(most))),
    "logit_floor": Elementwise(Slot.LOGITS, "clamped logits", formula=lambda x, least: x.clamp(min=least)),
    "logit_ceiling": Elementwise(Slot.LOGITS, "clamped logits", formula=lambda x, most: x.clamp(max=most)),
    "mix_logits": LinearAcrossHeads(Slot.LOGITS, _mixed_logits, "mix_logits"),
    "relative_bias": TableOfPairs(Slot.BIAS, "relative position bias"),
    "masked": TableOfPairs(Slot.BIAS, ""),
    "offset_bias": TableOfOffsets(Slot.BIAS, "relative position bias", "offset_bias"),
    "offset_keys": QueryTimesOffsets(Slot.BIAS, "relative bias from the queries", "offset_keys"),
    "mix_weights": LinearAcrossHeads(Slot.WEIGHTS, _mixed_weights, "mix_weights"),
    "mix_norm": NormAcrossHeads(Slot.WEIGHTS, _normed_weights, "mix_norm"),
}


@dataclass(frozen=True)
class AttentionStep(PartSpec):
    """One step that an attention takes: the name of its row, and its setting."""

    name: str
    setting: Any

    @property
    def kind(self) -> StepKind:
        return STEPS[self.name]


class HeadNorm(nn.Module):
    """The module of `NormOfHeads`."""

    def __init__(self, spec: HeadNormSpec, heads: int, size: int) -> None:
        super().__init__()
        self.dim = heads * size
        self.groups = 1 if spec.over == "all heads" else heads
        self.norm = Norm(spec.norm, self.dim // self.groups, (heads,) if spec.over == "head, own gains" else ())

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        groups = rearrange(x, "b t (h d) -> b t h d", h=self.groups)
        return rearrange(self.norm(groups), "b t h d -> b t (h d)")


class RotaryPositions(nn.Module):
    """Turn neighbouring features as pairs, by an angle for each token.

    Models that pair the two halves of a head have their q and k rows reordered to fit, which leaves q·k as it is.
    """

    def __init__(self, tokens: int, dim: int, learned: bool = False) -> None:
        super().__init__()
        self.dim = dim
        kind = nn.Parameter if learned else nn.Buffer
        self.cos = kind(torch.ones(tokens, dim // 2))
        self.sin = kind(torch.zeros(tokens, dim // 2))

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        windows = len(self.cos) // x.shape[1]
        first, second = rearrange(x, "(b w) t (pairs two) -> two b (w t) pairs", two=2, w=windows)
        turned = [first * self.cos - second * self.sin, first * self.sin + second * self.cos]
        return rearrange(turned, "two b (w t) pairs -> (b w) t (pairs two)", w=windows)


def _per_feature(per_head: Tensor, features: Tensor) -> Tensor:
    """Repeat a number for each head over that head's share of the last axis of `features`."""
    return repeat(per_head, "... h -> ... (h d)", d=features.shape[-1] // per_head.shape[-1])
