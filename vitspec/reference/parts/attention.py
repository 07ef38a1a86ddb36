"""Attention, with all that may happen to its queries, keys, values and logits."""

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Tokens
from vitspec.reference.parts.base import Earlier, PartSpec, ReadsEarlier, Stream, chosen
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.reference.parts.graph import GraphSpec
from vitspec.reference.parts.grid_attention import GridAttention, PooledAttention
from vitspec.reference.parts.norm import Norm, NormSpec, optional_norm
from vitspec.reference.windows import Windows

FIRST_VALUES = "blocks.0.attn.values"  # among the earlier stages


@dataclass(frozen=True)
class HeadNormSpec(PartSpec):
    norm: NormSpec
    over: Literal["head", "head, own gains", "all heads"]


@dataclass(frozen=True)
class GateSpec(PartSpec):
    opens_for: Literal["own", "first"]  # the values that its sigmoid weighs; the others get the rest
    bias: bool


@dataclass(frozen=True)
class AttentionSpec(PartSpec):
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
    key_heads: int | None = None  # if there are fewer than of the queries, each for a run of those
    value_heads: int | None = None
    value_norm: HeadNormSpec | None = None
    temperature: bool = False  # a learned factor on each head's logits, beside `scale`
    cosine: bool = False  # the two norms are meant to give unit length, so the scale is free
    learned_angles: bool = False
    windows: Windows | None = None
    offset_bias: bool = False  # one number for each head and each offset within a window
    offset_keys: tuple[
        tuple[int, ...], ...
    ] = ()  # the axes of each table of offsets that the queries are multiplied by
    value_residual: bool = False  # the values are blended with the first block's
    pooling: GraphSpec | None = None  # from the tokens to what the keys and values are made of
    value_gate: GateSpec | None = None  # then each token decides that blend for each head
    hides_self: bool = False  # its mask keeps each token from itself, and from no other (Lee et al., 2021)

    layer: ClassVar[type[FlexibleAttention]] = FlexibleAttention

    def build(self, stream: Stream) -> FlexibleAttention:
        dim, values, context = stream.width, self.heads * self.value_size, self._context(stream)
        kinds = {
            GatedBlendingAttention: self.value_gate,
            GridAttention: self.windows or self.offset_keys,
            PooledAttention: self.pooling,
            BlendingAttention: self.value_residual,
        }
        layer = next((kind for kind, is_needed in kinds.items() if is_needed), self.layer)(
            dim, self.heads, self.scale, self.head_size
        )
        key_heads, value_heads = self.key_heads or self.heads, self.value_heads or self.heads
        layer.query = nn.Linear(dim, self.heads * self.head_size, self.query_bias)
        layer.key = nn.Linear(dim, key_heads * self.head_size, self.key_bias)
        layer.value = nn.Linear(dim, value_heads * self.value_size, self.value_bias)
        slots = self._slots(stream)
        layer.after_query = self._after(self.query_norm, self.heads, self.head_size, slots.numel(), self.temperature)
        layer.after_key = self._after(self.key_norm, key_heads, self.head_size, slots.numel())
        layer.after_value = self._after(self.value_norm, value_heads, self.value_size)
        if self.relative_bias or self.masked:
            keys = context.tokens if self.pooling else slots[1]
            layer.logit_bias = nn.Parameter(torch.zeros(self.heads, slots[1], keys))
        layer.inner_norm = optional_norm(self.inner_norm, values)
        layer.proj = nn.Linear(values, dim, self.projection_bias) if self.projection else nn.Identity()
        if isinstance(layer, GridAttention):
            self._put_on_grid(layer, stream)
        elif isinstance(layer, GatedBlendingAttention) and self.value_gate:
            layer.gate, layer.opens_for = nn.Linear(dim, self.heads, self.value_gate.bias), self.value_gate.opens_for
        elif self.value_residual:
            layer.own_share, layer.first_share = (nn.Parameter(torch.ones(self.heads)) for _ in range(2))
        elif self.pooling:
            layer.add_module("pooling", self.pooling.build(stream))
        return layer

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        slots, pooled = self._slots(stream), self._context(stream).tokens
        queries, (keys, met) = queries or slots.numel(), (pooled, pooled) if self.pooling else (slots.numel(), slots[1])
        inner, values = self.heads * self.head_size, self.heads * self.value_size
        made = (self.key_heads or self.heads) * self.head_size + (self.value_heads or self.heads) * self.value_size
        made += self.heads if self.value_gate else 0
        projections = stream.width * (queries * inner + keys * made + queries * values * self.projection)
        sides = self.windows.size if self.windows else stream.grid
        offsets = sum(math.prod(sides[axis] for axis in axes) for axes in self.offset_keys)
        products = queries * (met * (inner + values) + offsets * inner)
        return 2 * (projections + products) + (self.pooling.flops(stream) if self.pooling else 0)

    @property
    def has_free_scale(self) -> bool:
        return self.temperature or self.cosine

    def words(self) -> str:
        return "attention"

    def variants(self, stream: Stream) -> list[str]:
        biases = self.query_bias, self.key_bias, self.value_bias
        biased = [name for name, has in zip("qkv", biases, strict=True) if has]
        normed = [name for name, has in zip("qk", (self.query_norm, self.key_norm), strict=True) if has]
        return chosen(
            {
                f"bias on {' and '.join(biased)} only" if biased else "no qkv bias": len(biased) < 3,
                f"{''.join(normed)}-norm": normed,
                "norm on the values": self.value_norm,
                "cosine attention": self.cosine,
                "learned temperature": self.temperature,
                "shared key or value heads": self.key_heads or self.value_heads,
                f"{len(stream.grid)}-D rotary positions ({self.rotary})": self.rotary,
                "learned rotary angles": self.learned_angles,
                "relative position bias": self.relative_bias or self.offset_bias,
                "relative bias from the queries": self.offset_keys,
                self.windows.words() if self.windows else "": self.windows,
                "windows that see their padding": self.windows and self.windows.sees_padding,
                f"{'gated ' * bool(self.value_gate)}value residuals": self.value_residual,
                "no token attends to itself": self.hides_self,
                "pooled keys": self.pooling,
                "norm inside attention": self.inner_norm,
                "heads x d differs from the width": self.heads * self.head_size != stream.width,
                "no output projection": not self.projection,
                "no bias on the attention output": self.projection and not self.projection_bias,
                "one head": self.heads == 1,
            }
        )

    def _corrected(self, clauses: Collection[str]) -> "AttentionSpec":
        is_off = not math.isclose(self.scale, self.head_size**-0.5, rel_tol=1e-6)  # one made in float32 stays
        scale = (
            self.head_size**-0.5
            if is_off and not self.has_free_scale and "scaling.attention" in clauses
            else self.scale
        )
        return replace(self, scale=scale, masked=self.masked and "permutation.reach" not in clauses)

    def _slots(self, stream: Stream) -> torch.Size:
        """How many windows there are, and how many tokens in each."""
        return self.windows.slots(stream.grid).shape if self.windows else torch.Size([1, stream.tokens])

    def _context(self, stream: Stream) -> Stream:
        return self.pooling.output(stream) if self.pooling else stream

    def _after(
        self, norm: HeadNormSpec | None, heads: int, size: int, turned: int = 0, temperature: bool = False
    ) -> nn.Sequential:
        """`turned` is the number of tokens that rotary positions would turn."""
        steps: OrderedDict[str, nn.Module] = OrderedDict()
        if norm:
            steps["heads"] = HeadNorm(norm, heads, size)
        if self.rotary and turned:
            steps["rotary"] = Rotary(turned, heads * size, self.learned_angles)
        if temperature:
            steps["temperature"] = Temperature(heads)
        if heads < self.heads:
            steps["shared"] = SharedHeads(heads, self.heads // heads)
        return nn.Sequential(steps)

    def _put_on_grid(self, layer: GridAttention, stream: Stream) -> None:
        layer.grid, layer.key_axes = stream.grid, self.offset_keys
        layer.windows = windows = self.windows or Windows.plain(stream.grid)
        layer.offset_bias = nn.Parameter(torch.zeros(self.heads, windows.offset_count())) if self.offset_bias else None
        tables = (torch.zeros(windows.offset_count(axes), self.head_size) for axes in self.offset_keys)
        layer.offset_keys = nn.ParameterList(tables)


class BlendingAttention(FlexibleAttention, ReadsEarlier):
    """Each head weighs a blend of its own values and those of the first block."""

    own_share: Tensor  # [heads]
    first_share: Tensor

    @shape_checked
    def forward(self, x: Tokens, earlier: Earlier) -> Tokens:  # type: ignore[override]  # it takes no context
        own, first = self.after_value(self.value(x)), (earlier or {})[FIRST_VALUES]
        shares = torch.stack([self.own_share, self.first_share])
        shares = repeat(shares, "two h -> two (h d)", d=own.shape[-1] // self.num_heads)
        return self.attend(self.query(x), self.key(x), shares[0] * own + shares[1] * first)


class GatedBlendingAttention(FlexibleAttention, ReadsEarlier):
    """The same, with shares that a linear layer and a sigmoid give for each token."""

    gate: nn.Linear
    opens_for: str

    @shape_checked
    def forward(self, x: Tokens, earlier: Earlier) -> Tokens:  # type: ignore[override]  # it takes no context
        own, first = self.value(x), (earlier or {})[FIRST_VALUES]
        opened, other = (own, first) if self.opens_for == "own" else (first, own)
        share = repeat(self.gate(x).sigmoid(), "b t h -> b t (h d)", d=own.shape[-1] // self.num_heads)
        return self.attend(self.query(x), self.key(x), share * opened + (1 - share) * other)


class Temperature(nn.Module):
    """A factor on one head's queries is that factor on its logits."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.ones(heads))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch tokens width"]:
        return x * repeat(self.factors, "h -> (h d)", d=x.shape[-1] // len(self.factors))


class SharedHeads(nn.Module):
    """Give each head of keys or values to a run of `repeats` heads of queries."""

    def __init__(self, heads: int, repeats: int) -> None:
        super().__init__()
        self.heads, self.repeats = heads, repeats

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens shared"]) -> Float[Tensor, "batch tokens width"]:
        return repeat(x, "b t (h d) -> b t (h repeats d)", h=self.heads, repeats=self.repeats)


class HeadNorm(nn.Module):
    """qk-norm: normalise queries or keys before their product."""

    def __init__(self, spec: HeadNormSpec, heads: int, size: int) -> None:
        super().__init__()
        self.dim = heads * size
        self.groups = 1 if spec.over == "all heads" else heads
        self.norm = Norm(spec.norm, self.dim // self.groups, (heads,) if spec.over == "head, own gains" else ())

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        return rearrange(self.norm(rearrange(x, "b t (h d) -> b t h d", h=self.groups)), "b t h d -> b t (h d)")


class Rotary(nn.Module):
    """Turn neighbouring features as pairs, by an angle for each token.

    Models that pair the two halves of a head have their q and k rows reordered to fit, which leaves q·k as it is.
    """

    def __init__(self, tokens: int, dim: int, learned: bool = False) -> None:
        super().__init__()
        self.dim = dim
        kind = nn.Parameter if learned else nn.Buffer
        self.cos, self.sin = kind(torch.ones(tokens, dim // 2)), kind(torch.zeros(tokens, dim // 2))

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        windows = len(self.cos) // x.shape[1]
        first, second = rearrange(x, "(b w) t (pairs two) -> two b (w t) pairs", two=2, w=windows)
        turned = [first * self.cos - second * self.sin, first * self.sin + second * self.cos]
        return rearrange(turned, "two b (w t) pairs -> (b w) t (pairs two)", w=windows)
