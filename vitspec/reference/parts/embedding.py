"""From images to the tokens that enter the first block."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import PatchEmbed, TokenEmbed
from vitspec.reference.parts.base import PartSpec, Stream, chosen
from vitspec.reference.parts.graph import GraphSpec
from vitspec.reference.parts.masking import MaskedTokenEmbed
from vitspec.reference.parts.norm import NormSpec, Scale, optional_norm

Pixels = Float[Tensor, "batch channels *sides"]  # noqa: F821


@dataclass(frozen=True)
class PatchSpec(PartSpec):
    bias: bool = True
    pixel_affine: bool = False
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None
    repeats: int = 1  # how often each pixel is read, as where an image fills a patch that is made for several frames

    def variants(self, stream: Stream) -> list[str]:
        return chosen({f"each pixel read {self.repeats} times": self.repeats > 1})


@dataclass(frozen=True)
class PatchEmbedSpec(PartSpec):
    """The stream that it takes is the image: a grid of pixels, as wide as there are channels."""

    patch_size: tuple[int, ...]
    width: int
    patch_embed: PatchSpec

    def build(self, stream: Stream) -> nn.Module:
        spec, pixels, layer = self.patch_embed, stream.width * math.prod(self.patch_size), self._layer(stream)
        layer.before = Scale(pixels, bias=True) if spec.pixel_affine else optional_norm(spec.norm_before, pixels)
        layer.proj = (RepeatingLinear if spec.repeats > 1 else nn.Linear)(pixels * spec.repeats, self.width, spec.bias)
        layer.after = optional_norm(spec.norm_after, self.width)
        return layer

    def output(self, stream: Stream) -> Stream:
        grid = tuple(side // size for side, size in zip(stream.grid, self.patch_size, strict=True))
        return Stream(0, grid, self.width)

    def flops(self, stream: Stream) -> int:
        return 2 * stream.patches * stream.width * self.patch_embed.repeats * self.width

    def _layer(self, stream: Stream) -> "PatchEmbed | BoxEmbed":
        match stream.grid, self.patch_size:
            case (height, width), (rows, columns):
                return PatchEmbed((height, width), (rows, columns), stream.width, self.width)
        return BoxEmbed(self.patch_size)


class RepeatingLinear(nn.Linear):
    """Takes its input several times over."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(repeat(input, "... n -> ... (times n)", times=self.in_features // input.shape[-1]))


@dataclass(frozen=True)
class StemSpec(PartSpec):
    """Known steps in place of one projection of tiles."""

    graph: GraphSpec

    def build(self, stream: Stream) -> nn.Module:
        return Stem(self.graph.build(stream))

    def output(self, stream: Stream) -> Stream:
        return self.graph.output(stream)

    def flops(self, stream: Stream) -> int:
        return self.graph.flops(stream)

    def words(self) -> str:
        return f"a stem of {self.graph.words()}"

    def variants(self, stream: Stream) -> list[str]:
        return ["convolutional stem"]


@dataclass(frozen=True)
class TokenSpec(PartSpec):
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]
    kept_patches: int | None = None  # if only so many are kept, drawn at random. They then count as one row

    def build(self, stream: Stream) -> TokenEmbed:
        if self.kept_patches:
            return MaskedTokenEmbed(stream.patches, stream.width, self.prefix_tokens)
        return TokenEmbed(stream.patches, stream.width, num_prefix=self.prefix_tokens)

    def output(self, stream: Stream) -> Stream:
        grid = (1, self.kept_patches) if self.kept_patches else stream.grid
        return replace(stream, prefix=self.prefix_tokens, grid=grid)

    def variants(self, stream: Stream) -> list[str]:
        return chosen({"random masking": self.kept_patches})


class BoxEmbed(nn.Module):
    """PatchEmbed for the tubelets of a clip, or the stretches of a signal."""

    before: nn.Module
    proj: nn.Module
    after: nn.Module

    def __init__(self, patch_size: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = {f"p{axis}": size for axis, size in enumerate(patch_size)}

    @shape_checked
    def forward(self, pixels: Pixels) -> Float[Tensor, "batch patches width"]:
        axes = range(len(self.sizes))
        sides, grid = " ".join(f"(g{n} p{n})" for n in axes), " ".join(f"g{n}" for n in axes)
        boxes = rearrange(pixels, f"b c {sides} -> b ({grid}) (c {' '.join(self.sizes)})", **self.sizes)
        return self.after(self.proj(self.before(boxes)))


class Stem(nn.Module):
    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph

    @shape_checked
    def forward(self, pixels: Pixels) -> Float[Tensor, "batch patches width"]:
        return self.graph(rearrange(pixels, "b c ... -> b (...) c"))
