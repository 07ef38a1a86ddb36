"""Attention, with qk-norm, rotary positions and a relative bias."""

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from einops import rearrange
from torch import nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Tokens
from vitspec.reference.parts.base import PartSpec, Stream, chosen
from vitspec.reference.parts.norm import Norm, NormSpec, optional_norm


@dataclass(frozen=True)
class HeadNormSpec(PartSpec):
    norm: NormSpec
    over: Literal["head", "head, own gains", "all heads"]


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

    layer: ClassVar[type[Attention]] = Attention

    def build(self, stream: Stream) -> Attention:
        dim, inner, values = stream.width, self.heads * self.head_size, self.heads * self.value_size
        layer = self.layer(dim, self.heads, qk_scale=self.scale, head_size=self.head_size)
        layer.query = nn.Linear(dim, inner, self.query_bias)
        layer.key = nn.Linear(dim, inner, self.key_bias)
        layer.value = nn.Linear(dim, values, self.value_bias)
        layer.after_query, layer.after_key = self._after(self.query_norm, stream), self._after(self.key_norm, stream)
        if self.relative_bias or self.masked:
            layer.logit_bias = nn.Parameter(torch.zeros(self.heads, stream.tokens, stream.tokens))
        layer.inner_norm = optional_norm(self.inner_norm, values)
        layer.proj = nn.Linear(values, dim, self.projection_bias) if self.projection else nn.Identity()
        return layer

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        queries, keys = queries or stream.tokens, stream.tokens
        inner, values = self.heads * self.head_size, self.heads * self.value_size
        projections = stream.width * (queries * inner + keys * (inner + values) + queries * values * self.projection)
        return 2 * (projections + queries * keys * (inner + values))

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
                f"2-D rotary positions ({self.rotary})": self.rotary,
                "relative position bias": self.relative_bias,
                "norm inside attention": self.inner_norm,
                "heads x d differs from the width": self.heads * self.head_size != stream.width,
                "no output projection": not self.projection,
                "no bias on the attention output": self.projection and not self.projection_bias,
                "one head": self.heads == 1,
            }
        )

    def _corrected(self, clauses: Collection[str]) -> "AttentionSpec":
        is_off = not math.isclose(self.scale, self.head_size**-0.5, rel_tol=1e-6)  # one made in float32 stays
        scale = self.head_size**-0.5 if is_off and "scaling.attention" in clauses else self.scale
        return replace(self, scale=scale, masked=self.masked and "permutation.reach" not in clauses)

    def _after(self, norm: HeadNormSpec | None, stream: Stream) -> nn.Sequential:
        steps: OrderedDict[str, nn.Module] = OrderedDict()
        if norm:
            steps["heads"] = HeadNorm(norm, self.heads, self.head_size)
        if self.rotary:
            steps["rotary"] = Rotary(stream.tokens, self.heads * self.head_size)
        return nn.Sequential(steps)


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

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.cos = nn.Buffer(torch.ones(tokens, dim // 2))
        self.sin = nn.Buffer(torch.zeros(tokens, dim // 2))

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        first, second = rearrange(x, "b t (pairs two) -> two b t pairs", two=2)
        turned = [first * self.cos - second * self.sin, first * self.sin + second * self.cos]
        return rearrange(turned, "two b t pairs -> b t (pairs two)")
