"""From images to the tokens that enter the first block."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Images, PatchEmbed, TokenEmbed
from vitspec.reference.parts.base import PartSpec, Stream, chosen
from vitspec.reference.parts.graph import Graph, GraphSpec
from vitspec.reference.parts.maps import PadSpec, Sides, UnfoldSpec, cell_axes
from vitspec.reference.parts.masking import MaskedTokenEmbed
from vitspec.reference.parts.norm import NormSpec, Scale, optional_norm

Pixels = Float[Tensor, "batch channels *sides"]  # noqa: F821


@dataclass(frozen=True)
class PatchSpec(PartSpec):
    bias: bool = True
    pixel_affine: bool = False
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None
    copies: tuple[Sides, ...] = ()  # if each tile is read several times: how far from it each copy is taken

    def variants(self, stream: Stream) -> list[str]:
        if not self.copies:
            return []
        is_shifted = any(any(shift) for shift in self.copies)
        return [f"{len(self.copies)} {'shifted copies' if is_shifted else 'copies'} of each patch"]


@dataclass(frozen=True)
class PatchEmbedSpec(PartSpec):
    """One projection of tiles. The stream that it takes is the image: a grid of pixels, a channel a feature."""

    patch_size: tuple[int, ...]
    width: int
    patch_embed: PatchSpec

    def build(self, stream: Stream) -> nn.Module:
        spec, layer = self.patch_embed, self._layer(stream)
        pixels = stream.width * math.prod(self.patch_size) * (len(spec.copies) or 1)
        layer.before = Scale(pixels, bias=True) if spec.pixel_affine else optional_norm(spec.norm_before, pixels)
        layer.proj = nn.Linear(pixels, self.width, spec.bias)
        layer.after = optional_norm(spec.norm_after, self.width)
        return layer

    def output(self, stream: Stream) -> Stream:
        grid = tuple(side // size for side, size in zip(stream.grid, self.patch_size, strict=True))
        return Stream(0, grid, self.width)

    def flops(self, stream: Stream) -> int:
        return 2 * stream.patches * stream.width * (len(self.patch_embed.copies) or 1) * self.width

    def _layer(self, stream: Stream) -> "FlexiblePatchEmbed | BoxEmbed":
        if self.patch_embed.copies:
            return BoxEmbed(self.patch_size, self.patch_embed.copies)
        match stream.grid, self.patch_size:
            case (height, width), (rows, columns):
                return FlexiblePatchEmbed((height, width), (rows, columns), stream.width, self.width)
        return BoxEmbed(self.patch_size)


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
        return chosen({"convolutional stem": not any(isinstance(step, UnfoldSpec) for step in self.graph.steps)})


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


class FlexiblePatchEmbed(PatchEmbed):
    """A `PatchEmbed` with a norm or a scaling on either side of the projection."""

    before: nn.Module
    after: nn.Module

    def __init__(self, image_size: tuple[int, int], patch_size: tuple[int, int], channels: int, dim: int) -> None:
        super().__init__(image_size, patch_size, channels, dim)
        del self.proj  # its spec sets the three, in the order of their use

    @shape_checked
    def forward(self, images: Images) -> Float[Tensor, "batch patches={self.num_patches} width={self.dim}"]:
        return self.after(self.proj(self.before(self.tiles(images))))


class BoxEmbed(nn.Module):
    """PatchEmbed for the tubelets of a clip, the stretches of a signal, or several copies of each patch."""

    before: nn.Module
    proj: nn.Module
    after: nn.Module

    def __init__(self, patch_size: Sides, copies: tuple[Sides, ...] = ()) -> None:
        super().__init__()
        self.patch_size, self.copies = patch_size, copies or ((0,) * len(patch_size),)

    @shape_checked
    def forward(self, pixels: Pixels) -> Float[Tensor, "batch patches width"]:
        return self.after(self.proj(self.before(shifted_tiles(pixels, self.patch_size, self.copies))))


def shifted_tiles(pixels: Tensor, size: Sides, shifts: tuple[Sides, ...]) -> Tensor:
    """Cut shifted copies of the pixels into [batch, patches, copies * channels * tile], with zeros beyond the edge."""
    copies = []
    for shift in shifts:
        opposite = tuple(-step for step in shift)
        copies.append(PadSpec(opposite, shift).apply(pixels))
    axes = cell_axes(size)
    return rearrange(copies, f"copy b c {axes.fine} -> b ({axes.coarse}) (copy c {axes.within})", **axes.sizes)


def stem_stage(step: int) -> str:
    """Name the map that a step of the stem gives, as an earlier stage that a long skip reads."""
    return f"stem.{step}"


class Stem(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    @shape_checked
    def forward(self, pixels: Pixels, skips: dict[str, Tensor] | None = None) -> Float[Tensor, "batch patches width"]:
        """Return the patches. Each step's map is put into `skips`, if that is given."""
        _, *maps = self.graph.results(rearrange(pixels, "b c ... -> b (...) c"))
        if skips is not None:
            skips.update({stem_stage(step): result for step, result in enumerate(maps)})
        return maps[-1]
