"""The ways in which tokens become one vector."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Tokens
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.base import PartSpec, Stream


@dataclass(frozen=True)
class Pooling:
    how: Literal["token", "mean", "max"]
    tokens: tuple[int, ...]  # single tokens, prefix first
    patches: bool = False  # and all the patches

    def words(self) -> str:
        names = [f"token {token}" for token in self.tokens]
        if self.patches:
            names.append("patches")
        tokens = " and ".join(names)
        return tokens if self.how == "token" else f"{self.how} of {tokens}"


class AnyPoolSpec(PartSpec):
    def output(self, stream: Stream) -> Stream:
        return Stream(0, (1, 1), stream.width)


@dataclass(frozen=True)
class PoolSpec(AnyPoolSpec):
    parts: tuple[Pooling, ...]  # joined side by side

    step = "pooling"

    def build(self, stream: Stream) -> nn.Module:
        return Pool(self, stream.prefix, stream.tokens)

    def output(self, stream: Stream) -> Stream:
        return Stream(0, (1, 1), stream.width * len(self.parts))

    def words(self) -> str:
        return " joined with ".join(part.words() for part in self.parts)


@dataclass(frozen=True)
class AttentionPoolSpec(AnyPoolSpec):
    attn: AttentionSpec
    query_projection: bool = True
    skipped_tokens: int = field(default=0, metadata={"key": "skips"})  # the leading ones, which it does not attend to

    step = "attention pooling"

    def build(self, stream: Stream) -> nn.Module:
        attention = self.attn.build(stream)
        if not self.query_projection:
            attention.add_module("query", nn.Identity())
        return AttentionPool(attention, self.skipped_tokens)

    def flops(self, stream: Stream) -> int:
        return self.attn.flops(stream, queries=1)


@dataclass(frozen=True)
class ScorePoolSpec(AnyPoolSpec):
    bias: bool = True  # of the layer that scores each token
    skipped_tokens: int = field(default=0, metadata={"key": "skips"})

    step = "pooling by a learned score"

    def build(self, stream: Stream) -> nn.Module:
        return ScorePool(stream.width, self.bias, self.skipped_tokens)

    def flops(self, stream: Stream) -> int:
        return 4 * stream.tokens * stream.width


class Pool(nn.Module):
    """One token, or the mean or maximum of several; more than one part are joined side by side."""

    def __init__(self, spec: PoolSpec, prefix: int, tokens: int) -> None:
        super().__init__()
        self.parts: list[tuple[str, list[int]]] = []  # each reduction, with the tokens that it is over
        for part in spec.parts:
            chosen = list(part.tokens)
            if part.patches:
                chosen += range(prefix, tokens)
            self.parts.append(("max" if part.how == "max" else "mean", chosen))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch pooled"]:
        return torch.cat([reduce(x[:, chosen], "b t d -> b d", how) for how, chosen in self.parts], dim=-1)


class AttentionPool(nn.Module):
    """One learned query attends to all tokens but the first `skips`."""

    def __init__(self, attn: Attention, skips: int) -> None:
        super().__init__()
        self.dim, self.skips = attn.dim, skips
        self.latent = nn.Parameter(torch.zeros(attn.dim))
        self.attn = attn

    @shape_checked
    def forward(self, x: Tokens) -> Float[Tensor, "batch width={self.dim}"]:
        return self.attn(self.latent.expand(x.shape[0], 1, -1), context=x[:, self.skips :])[:, 0]


class ScorePool(nn.Module):
    """A mean of all tokens but the first `skips`, weighted by a softmax of one learned score for each."""

    def __init__(self, dim: int, bias: bool, skips: int) -> None:
        super().__init__()
        self.dim, self.skips = dim, skips
        self.score = nn.Linear(dim, 1, bias)

    @shape_checked
    def forward(self, x: Tokens) -> Float[Tensor, "batch width={self.dim}"]:
        x = x[:, self.skips :]
        return reduce(self.score(x).softmax(dim=1) * x, "b t d -> b d", "sum")
