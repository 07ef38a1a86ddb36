"""A masked autoencoder's parts: keep some patches, put them back among mask tokens, and score the prediction.

Each holds one draw, as `kept`: 1 for each patch that is kept, and 0 for the others.
"""

from dataclasses import dataclass

import torch
from einops import reduce, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import TokenEmbed
from vitspec.reference.parts.base import IMAGES, Earlier, PartSpec, ReadsEarlier, Stream
from vitspec.reference.parts.maps import MergeSpec


@dataclass(frozen=True)
class RestoreSpec(PartSpec):
    grid: tuple[int, ...]

    step = "restoring"

    def build(self, stream: Stream) -> nn.Module:
        return Restore(stream, self.output(stream))

    def output(self, stream: Stream) -> Stream:
        return Stream(stream.prefix, self.grid, stream.width)

    def variants(self, stream: Stream) -> list[str]:
        return ["a decoder with mask tokens"]


@dataclass(frozen=True)
class PixelLossSpec(PartSpec):
    """The mean squared error of the patches that were removed, against their own pixels."""

    patch_size: tuple[int, ...]
    by_channel: bool  # the pixels of one channel lie together in a prediction
    eps: float | None = None  # if each patch's pixels are standardised first

    step = "loss on the removed patches"

    def build(self, stream: Stream) -> nn.Module:
        return PixelLoss(self, stream)

    def output(self, stream: Stream) -> Stream:
        return Stream(0, (1, 1), 1)


class MaskedTokenEmbed(TokenEmbed):
    """Give each patch its position, and then keep the prefix and the drawn patches, in the order of the grid."""

    def __init__(self, num_patches: int, dim: int, num_prefix: int) -> None:
        super().__init__(num_patches, dim, num_prefix=num_prefix)
        self.kept = nn.Buffer(torch.ones(num_patches))

    @shape_checked
    def forward(self, patches: Float[Tensor, "batch patches width"]) -> Float[Tensor, "batch kept width"]:
        return super().forward(patches)[:, _with_prefix(self.kept, len(self.prefix))]


class Restore(nn.Module):
    def __init__(self, takes: Stream, gives: Stream) -> None:
        super().__init__()
        self.takes, self.gives = takes, gives
        self.token = nn.Parameter(torch.zeros(gives.width))
        self.kept = nn.Buffer(torch.ones(gives.patches))

    @shape_checked
    def forward(
        self, x: Float[Tensor, "batch kept={self.takes.tokens} width"]
    ) -> Float[Tensor, "batch tokens={self.gives.tokens} width"]:
        blank = repeat(self.token.to(x.dtype), "d -> b t d", b=len(x), t=self.gives.tokens)
        return blank.index_copy(1, _with_prefix(self.kept, self.gives.prefix), x)


class PixelLoss(ReadsEarlier):
    """The loss of each image. A model returns their mean."""

    def __init__(self, spec: PixelLossSpec, stream: Stream) -> None:
        super().__init__()
        self.spec, self.prefix = spec, stream.prefix
        self.kept = nn.Buffer(torch.ones(stream.patches))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens pixels"], earlier: Earlier) -> Float[Tensor, "batch one=1"]:
        images = (earlier or {})[IMAGES]
        pixels = MergeSpec(self.spec.patch_size).apply(images).flatten(2).mT
        if self.spec.by_channel:
            pixels = pixels.unflatten(2, (-1, images.shape[1])).mT.flatten(2)
        if self.spec.eps is not None:
            pixels = (pixels - pixels.mean(-1, keepdim=True)) / (pixels.var(-1, keepdim=True) + self.spec.eps).sqrt()
        errors = (x[:, self.prefix :] - pixels)[:, self.kept == 0]
        return reduce(errors**2, "b t pixels -> b 1", "mean")


def _with_prefix(kept: Tensor, prefix: int) -> Tensor:
    """Return the numbers of the tokens that are kept: the prefix, and the patches that `kept` marks."""
    return torch.cat([kept.new_ones(prefix), kept]).nonzero().flatten()
