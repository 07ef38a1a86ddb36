"""The steps of a stem, neck or dense head that need no grid: on each token alone, or on tokens as a list."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.base import Features, PartSpec, Stream
from vitspec.reference.parts.norm import Scale

AnyTokens = Float[Tensor, "batch tokens width"]


@dataclass(frozen=True)
class AffineSpec(PartSpec):
    """A factor or a bias for each channel, or both."""

    gain: bool = True
    bias: bool = True
    divides: bool = False  # by its weight, as by a standard deviation

    step = "scaling"

    def build(self, stream: Stream) -> nn.Module:
        return Divide(stream.width, self.bias) if self.divides else Scale(stream.width, self.bias, self.gain)


@dataclass(frozen=True)
class FactorSpec(PartSpec):
    """One fixed number by which every feature is multiplied."""

    factor: float

    step = "factor"

    def build(self, stream: Stream) -> nn.Module:
        return Factor(self.factor, stream.width)

    def words(self) -> str:
        return f"a factor of {self.factor:.4g}"


@dataclass(frozen=True)
class BatchNormSpec(PartSpec):
    """A batch norm as in eval mode, on its running statistics."""

    eps: float
    gain: bool = True
    bias: bool = True

    step = "batch norm"

    def build(self, stream: Stream) -> nn.Module:
        return BatchNorm(self, stream.width)


@dataclass(frozen=True)
class TableSpec(PartSpec):
    """Add a row of its own to each token."""

    step = "table"

    def build(self, stream: Stream) -> nn.Module:
        return Table(stream)


@dataclass(frozen=True)
class PrefixSpec(PartSpec):
    """Put learned tokens before patches that have none yet."""

    count: int

    step = "prefix tokens"

    def build(self, stream: Stream) -> nn.Module:
        return Prefix(self.count, stream.width)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, prefix=self.count)

    def variants(self, stream: Stream) -> list[str]:
        return ["prefix tokens that join between blocks"]


@dataclass(frozen=True)
class TakeSpec(PartSpec):
    """Some tokens of the prefix, or else all the patches."""

    tokens: tuple[int, ...] | None = None

    step = "choice of tokens"

    def build(self, stream: Stream) -> nn.Module:
        return Pick(self.tokens or range(stream.prefix, stream.tokens), axis=1)

    def output(self, stream: Stream) -> Stream:
        if self.tokens:
            return Stream(len(self.tokens), (0,) * len(stream.grid), stream.width)
        return replace(stream, prefix=0)


@dataclass(frozen=True)
class ChannelsSpec(PartSpec):
    """Runs of channels, each from `starts[n]` and `lengths[n]` long, side by side."""

    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    step = "choice of channels"

    def build(self, stream: Stream) -> nn.Module:
        channels: list[int] = []
        for start, length in zip(self.starts, self.lengths, strict=True):
            channels += range(start, start + length)
        return Pick(channels, axis=2)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, width=sum(self.lengths))


class Factor(nn.Module):
    def __init__(self, factor: float, dim: int) -> None:
        super().__init__()
        self.factor, self.dim = factor, dim

    @shape_checked
    def forward(self, x: Features) -> Features:
        return x * self.factor


class Divide(Scale):
    @shape_checked
    def forward(self, x: Features) -> Features:
        assert self.weight is not None
        return x / self.weight if self.bias is None else x / self.weight + self.bias


class BatchNorm(Scale):
    def __init__(self, spec: BatchNormSpec, dim: int) -> None:
        super().__init__(dim, spec.bias, spec.gain)
        self.eps = spec.eps
        self.mean, self.variance = nn.Buffer(torch.zeros(dim)), nn.Buffer(torch.ones(dim))

    @shape_checked
    def forward(self, x: Features) -> Features:
        return super().forward((x - self.mean) / (self.variance + self.eps).sqrt())


class Table(nn.Module):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(stream.tokens, stream.width))

    @shape_checked
    def forward(self, x: AnyTokens) -> AnyTokens:
        return x + self.positions


class Prefix(nn.Module):
    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.prefix = nn.Parameter(torch.zeros(count, dim))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch patches width"]) -> Float[Tensor, "batch tokens width"]:
        return torch.cat([self.prefix.to(x.dtype).expand(len(x), -1, -1), x], dim=1)


class Pick(nn.Module):
    def __init__(self, chosen: range | list[int] | tuple[int, ...], axis: int) -> None:
        super().__init__()
        self.chosen, self.axis = list(chosen), axis

    @shape_checked
    def forward(self, x: AnyTokens) -> Float[Tensor, "batch chosen_tokens chosen_width"]:
        return x.index_select(self.axis, torch.tensor(self.chosen, device=x.device))
