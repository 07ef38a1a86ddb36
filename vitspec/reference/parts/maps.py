"""The steps that see where a patch lies. Each takes and gives tokens, and lays them out on the grid in between."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.base import PartSpec, Stream, chosen

Sides = tuple[int, ...]  # a number for each axis of the grid


class MapSpec(PartSpec):
    """A step on a map [B, D, *grid]."""

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        raise NotImplementedError

    def tensors(self, stream: Stream) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that the step holds, by name."""
        return {}

    def build(self, stream: Stream) -> nn.Module:
        return OnMap(self, stream)


class OnMap(nn.Module):
    def __init__(self, spec: MapSpec, stream: Stream) -> None:
        super().__init__()
        self.spec, self.takes, self.gives = spec, stream, spec.output(stream)
        for name, shape in spec.tensors(stream).items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    @shape_checked
    def forward(
        self, x: Float[Tensor, "batch patches={self.takes.patches} width={self.takes.width}"]
    ) -> Float[Tensor, "batch patches={self.gives.patches} width={self.gives.width}"]:
        laid = rearrange(x, "b t d -> b d t").unflatten(2, self.takes.grid)
        return rearrange(self.spec.apply(laid, **dict(self.named_parameters())), "b d ... -> b (...) d")


@dataclass(frozen=True)
class ConvSpec(MapSpec):
    outputs: int
    kernel: Sides
    stride: Sides
    padding: Sides
    dilation: Sides
    groups: int = 1
    bias: bool = True
    extra: Sides | None = None  # if it is transposed: the rows and columns that are added behind its result

    step = "convolution"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        weight, bias, rank = tensors["weight"], tensors.get("bias"), len(self.kernel)
        if self.extra:
            convolve = getattr(F, f"conv_transpose{rank}d")
            return convolve(x, weight, bias, self.stride, self.padding, self.extra, self.groups, self.dilation)
        return getattr(F, f"conv{rank}d")(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def tensors(self, stream: Stream) -> dict[str, tuple[int, ...]]:
        first, second = (stream.width, self.outputs) if self.extra else (self.outputs, stream.width)
        shapes = {"weight": (first, second // self.groups, *self.kernel)}
        if self.bias:
            shapes["bias"] = (self.outputs,)
        return shapes

    def output(self, stream: Stream) -> Stream:
        grid = []
        for axis, (side, stride) in enumerate(zip(stream.grid, self.stride, strict=True)):
            reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1 - 2 * self.padding[axis]
            if self.extra:
                grid.append((side - 1) * stride + reach + self.extra[axis])
            else:
                grid.append((side - reach) // stride + 1)
        return Stream(0, tuple(grid), self.outputs)

    def flops(self, stream: Stream) -> int:
        places = stream.patches if self.extra else self.output(stream).patches
        return 2 * places * math.prod(self.tensors(stream)["weight"])


@dataclass(frozen=True)
class GroupNormSpec(MapSpec):
    """A norm over all places and a group of channels. With a group for each channel it is an instance norm."""

    groups: int
    eps: float
    gain: bool = True
    bias: bool = True

    step = "group norm"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        return torch.group_norm(x, self.groups, tensors.get("weight"), tensors.get("bias"), self.eps)

    def tensors(self, stream: Stream) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(chosen({"weight": self.gain, "bias": self.bias}), (stream.width,))


@dataclass(frozen=True)
class MapPoolSpec(MapSpec):
    how: Literal["max", "avg"]
    grid: Sides  # of the result
    kernel: Sides | None = None  # None for cells that divide the map evenly, one of them included
    stride: Sides | None = None
    padding: Sides | None = None
    rounds_up: bool = False
    counts_padding: bool = True

    step = "map pooling"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        name = f"{self.how}_pool{len(self.grid)}d"
        if self.kernel is None:
            return getattr(F, f"adaptive_{name}")(x, self.grid)
        options = {"count_include_pad": self.counts_padding} if self.how == "avg" else {}
        wide = x.to(torch.promote_types(x.dtype, torch.float32))  # a CPU lacks some of these in 16 bits
        return getattr(F, name)(wide, self.kernel, self.stride, self.padding, ceil_mode=self.rounds_up, **options).to(x)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, grid=self.grid)


@dataclass(frozen=True)
class PatchPoolSpec(PartSpec):
    """Pool each feature of the patches by itself. The prefix goes round."""

    pooling: MapPoolSpec | ConvSpec
    shared_by: int = 1  # so many runs of features, such as heads, have the same kernels

    def build(self, stream: Stream) -> nn.Module:
        return PatchPool(self, stream)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, grid=self.pooling.output(stream).grid)

    def flops(self, stream: Stream) -> int:
        return self.shared_by * self.pooling.flops(self.one_run(stream))

    def one_run(self, stream: Stream) -> Stream:
        return Stream(0, stream.grid, stream.width // self.shared_by)


class PatchPool(nn.Module):
    def __init__(self, spec: PatchPoolSpec, stream: Stream) -> None:
        super().__init__()
        self.takes, self.gives, self.runs = stream, spec.output(stream), spec.shared_by
        self.pooling = spec.pooling.build(spec.one_run(stream))

    @shape_checked
    def forward(
        self, x: Float[Tensor, "batch tokens={self.takes.tokens} width={self.takes.width}"]
    ) -> Float[Tensor, "batch pooled={self.gives.tokens} width={self.takes.width}"]:
        prefix, patches = x[:, : self.takes.prefix], x[:, self.takes.prefix :]
        pooled = self.pooling(rearrange(patches, "b t (run d) -> (b run) t d", run=self.runs))
        return torch.cat([prefix, rearrange(pooled, "(b run) t d -> b t (run d)", run=self.runs)], dim=1)


@dataclass(frozen=True)
class ResampleSpec(MapSpec):
    mode: str  # as F.interpolate names it
    grid: Sides
    align_corners: bool | None = None
    antialias: bool = False

    step = "resampling"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.interpolate(wide, self.grid, None, self.mode, self.align_corners, antialias=self.antialias).to(x)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, grid=self.grid)


@dataclass(frozen=True)
class PadSpec(MapSpec):
    """Padding around the map. A negative amount crops it."""

    before: Sides
    after: Sides
    fill: Literal["zeros", "lowest", "reflect", "replicate"] = "zeros"

    step = "padding"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        amounts: list[int] = []
        for before, after in zip(self.before, self.after, strict=True):
            amounts = [before, after, *amounts]  # F.pad begins with the last axis
        if self.fill in ("zeros", "lowest"):
            return F.pad(x, amounts, value=0 if self.fill == "zeros" else -math.inf)
        return F.pad(x, amounts, self.fill)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, grid=tuple(map(sum, zip(stream.grid, self.before, self.after, strict=True))))


@dataclass(frozen=True)
class MergeSpec(MapSpec):
    """Join the tokens of each cell side by side, row by row. Cells that stick out of the grid are filled with zeros."""

    cell: Sides

    step = "merging"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        missing = tuple(-side % size for side, size in zip(x.shape[2:], self.cell, strict=True))
        fine, coarse, within, sizes = cell_axes(self.cell)
        x = PadSpec((0,) * len(missing), missing).apply(x)
        return rearrange(x, f"b d {fine} -> b ({within} d) {coarse}", **sizes)

    def output(self, stream: Stream) -> Stream:
        grid = tuple(-(-side // size) for side, size in zip(stream.grid, self.cell, strict=True))
        return Stream(0, grid, stream.width * math.prod(self.cell))

    def variants(self, stream: Stream) -> list[str]:
        return [f"merging of {'x'.join(map(str, self.cell))} tokens"]


@dataclass(frozen=True)
class UnfoldSpec(MapSpec):
    """Join the tokens under each place of a sliding window, channel by channel: T2T-ViT's soft split."""

    kernel: Sides
    stride: Sides
    padding: Sides

    step = "unfolding"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        grid = self.output(Stream(0, tuple(x.shape[2:]), x.shape[1])).grid
        return F.unfold(x, self.kernel, 1, self.padding, self.stride).unflatten(2, grid)

    def output(self, stream: Stream) -> Stream:
        width = stream.width * math.prod(self.kernel)
        return ConvSpec(width, self.kernel, self.stride, self.padding, (1,) * len(self.kernel)).output(stream)

    def variants(self, stream: Stream) -> list[str]:
        return ["tokens to tokens"]


@dataclass(frozen=True)
class SpreadSpec(MapSpec):
    """Deal each token's features out over a cell of a finer grid, as a pixel shuffle does."""

    cell: Sides
    by_channel: bool = True  # the features of one new channel lie together; otherwise those of one new place do

    step = "spreading"

    def apply(self, x: Tensor, **tensors: Tensor) -> Tensor:
        fine, coarse, within, sizes = cell_axes(self.cell)
        features = f"(d {within})" if self.by_channel else f"({within} d)"
        return rearrange(x, f"b {features} {coarse} -> b d {fine}", **sizes)

    def output(self, stream: Stream) -> Stream:
        grid = tuple(side * size for side, size in zip(stream.grid, self.cell, strict=True))
        return Stream(0, grid, stream.width // math.prod(self.cell))


class CellAxes(NamedTuple):
    """The axes of a grid that is divided into cells, as einops patterns. The examples are for a cell of 2x3."""

    fine: str  # "(g0 p0) (g1 p1)"
    coarse: str  # "g0 g1"
    within: str  # "p0 p1"
    sizes: dict[str, int]  # {"p0": 2, "p1": 3}


def cell_axes(cell: Sides) -> CellAxes:
    sizes = {f"p{axis}": size for axis, size in enumerate(cell)}
    fine = " ".join(f"(g{axis} p{axis})" for axis in range(len(cell)))
    coarse = " ".join(f"g{axis}" for axis in range(len(cell)))
    return CellAxes(fine, coarse, " ".join(sizes), sizes)
