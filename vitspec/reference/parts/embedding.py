"""From images to the tokens that enter the first block."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from vitspec.reference.layers import PatchEmbed, TokenEmbed
from vitspec.reference.parts.base import PartSpec, Stream
from vitspec.reference.parts.norm import NormSpec, Scale, optional_norm


@dataclass(frozen=True)
class PatchSpec(PartSpec):
    bias: bool = True
    pixel_affine: bool = False
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None


@dataclass(frozen=True)
class PatchEmbedSpec(PartSpec):
    """The stream that it takes is the image: a grid of pixels, as wide as there are channels."""

    patch_size: tuple[int, int]
    width: int
    patch_embed: PatchSpec

    def build(self, stream: Stream) -> PatchEmbed:
        layer, spec = PatchEmbed(stream.grid, self.patch_size, stream.width, self.width), self.patch_embed
        pixels = layer.proj.in_features
        layer.before = Scale(pixels, bias=True) if spec.pixel_affine else optional_norm(spec.norm_before, pixels)
        layer.proj = nn.Linear(pixels, self.width, spec.bias)
        layer.after = optional_norm(spec.norm_after, self.width)
        return layer

    def output(self, stream: Stream) -> Stream:
        return Stream(0, (stream.grid[0] // self.patch_size[0], stream.grid[1] // self.patch_size[1]), self.width)

    def flops(self, stream: Stream) -> int:
        return 2 * stream.patches * stream.width * self.width


@dataclass(frozen=True)
class TokenSpec(PartSpec):
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]

    def build(self, stream: Stream) -> TokenEmbed:
        return TokenEmbed(stream.patches, stream.width, num_prefix=self.prefix_tokens)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, prefix=self.prefix_tokens)
