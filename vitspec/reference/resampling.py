"""Positions for another grid of patches than the one that they were learned on."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import PatchEmbed, Patches, TokenEmbed, Tokens


class ResamplingTokenEmbed(TokenEmbed):
    """`TokenEmbed` for the patches of an image of any size."""

    def __init__(self, tiles: PatchEmbed, drop: float, num_prefix: int) -> None:
        super().__init__(tiles.num_patches, tiles.dim, drop, num_prefix)
        self.image_size, self.patch_size = tiles.image_size, tiles.patch_size

    @shape_checked
    def forward(self, patches: Patches, image_size: tuple[int, int]) -> Tokens:  # type: ignore[override]
        """The image's size is needed too, since the number of patches does not tell their grid."""
        positions = resampled(self.positions, len(self.prefix), self._grid(self.image_size), self._grid(image_size))
        prefix = repeat(self.prefix, "t d -> b t d", b=patches.shape[0])
        return self.drop(torch.cat([prefix, patches], dim=1) + positions)

    def _grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        return image_size[0] // self.patch_size[0], image_size[1] // self.patch_size[1]


def resampled(table: Tensor, prefix: int, before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
    """Resample a table [prefix + patches, width] to another grid, frame by frame. The prefix keeps its rows."""
    if before == after:
        return table
    rows, columns = (1, *before)[-2:]  # a signal is a map of one row
    size = (1, *after)[-2:]
    maps = rearrange(table[prefix:], "(frames h w) d -> frames d h w", h=rows, w=columns)
    wide = maps.to(torch.promote_types(maps.dtype, torch.float32))  # the CPU has no such kernel for half precision
    maps = F.interpolate(wide, size, mode="bicubic", antialias=True).to(table.dtype)
    return torch.cat([table[:prefix], rearrange(maps, "frames d h w -> (frames h w) d")])
