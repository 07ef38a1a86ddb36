"""From images to the tokens that enter the first block."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from .common import Norm, coordinates, join, separate

TILES = "b c (r y) (s x) -> b (r s) (c y x)"


def _sincos(o):
    def angles(index, count):
        return index[:, None] * 100.0 ** -(torch.arange(count) / count)

    rows, cols = coordinates(o.grid)
    if o.positions == "sincos_1d":
        index = torch.arange(len(rows))
        if o.fault == "sincos_index_halved":
            index = index // 2  # fault: sincos_index_halved
        phase = angles(index, o.embed_dim // 2)
        return torch.stack([phase.sin(), phase.cos()], -1).flatten(1)
    if o.fault == "sincos_rows_twice":
        cols = rows  # fault: sincos_rows_twice
    down, across = angles(rows, o.embed_dim // 4), angles(cols, o.embed_dim // 4)
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], -1)


class Patches(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        pixels = o.in_channels * o.patch_size[0] * o.patch_size[1]
        self.before = Norm(o, pixels) if o.patch_norm in ("before", "both") else None
        self.project = nn.Linear(pixels, o.embed_dim, bias=o.patch_bias)
        self.after = Norm(o, o.embed_dim) if o.patch_norm in ("after", "both") else None

    def fit(self, images):
        o, (height, width), (y, x) = self.o, images.shape[-2:], self.o.patch_size
        if o.fault == "silent_crop":
            images = images[..., : height - height % y, : width - width % x]  # fault: silent_crop
        elif o.pad and (height % y or width % x):
            images = F.pad(images, (0, -width % x, 0, -height % y))
        height, width = images.shape[-2:]
        if height % y or width % x:
            raise ValueError(f"a {height}x{width} image does not divide into {y}x{x} patches")
        if o.interpolate == "none" and (height, width) != o.image_size:
            raise ValueError(f"expected images of size {o.image_size}")
        return images, (height // y, width // x)

    def cut(self, images, grid):
        fault, (y, x) = self.o.fault, self.o.patch_size
        if fault == "patches_by_reshape":
            return images.reshape(len(images), grid[0] * grid[1], -1)  # fault: patches_by_reshape
        if fault == "patches_strided":
            return rearrange(images, "b c (y r) (x s) -> b (r s) (c y x)", y=y, x=x)  # fault: patches_strided
        if fault == "patch_stride_short":
            tiles = images.unfold(2, y, y - 1).unfold(3, x, x - 1)  # fault: patch_stride_short
            return rearrange(tiles[:, :, : grid[0], : grid[1]], "b c r s y x -> b (r s) (c y x)")
        if fault == "patch_sides_swapped":
            return rearrange(images, TILES, y=x, x=y)  # fault: patch_sides_swapped
        if fault == "grid_assumed_square":
            return rearrange(images, TILES, r=grid[0], s=grid[0], y=y, x=x)  # fault: grid_assumed_square
        return rearrange(images, TILES, y=y, x=x)

    def forward(self, images):
        fault = self.o.fault
        images, grid = self.fit(images)
        x = self.cut(images, grid)
        if fault == "pixel_norm_over_image":
            x = self.before(x, axis=(1, 2))  # fault: pixel_norm_over_image
        elif self.before is not None:
            x = self.before(x)
        x = self.project(x)
        if fault == "feature_map_reshaped":
            x = x.mT.reshape(x.shape)  # fault: feature_map_reshaped
        if fault == "patch_norm_over_tokens":
            x = self.after(x, axis=1)  # fault: patch_norm_over_tokens
        elif self.after is not None:
            x = self.after(x)
        return x, grid


class Positions(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        self.covers_extra = o.prefix_positions and o.extra > 0
        extra = o.extra * self.covers_extra
        if o.positions == "learned":
            self.table = nn.Parameter(0.1 * torch.randn(1, extra + o.grid[0] * o.grid[1], o.embed_dim))
        else:
            self.register_buffer("table", join(o, torch.zeros(1, extra, o.embed_dim), _sincos(o)[None]))

    def resampled(self, grid):
        o, count = self.o, grid[0] * grid[1]
        extra, patches = separate(o, self.table) if self.covers_extra else (self.table[:, :0], self.table)
        if o.fault == "resize_slices_table":
            return self.table[:, : extra.shape[1] + count]  # fault: resize_slices_table
        if o.fault == "resize_in_one_dimension":
            return join(o, extra, F.interpolate(patches.mT, count, mode="linear").mT)  # fault: resize_in_one_dimension
        if o.fault == "resize_miscounts_prefix":
            patches = self.table[:, 1 : 1 + patches.shape[1]]  # fault: resize_miscounts_prefix
        if o.fault == "resize_grid_swapped":
            grid = grid[::-1]  # fault: resize_grid_swapped
        plane = F.interpolate(patches.mT.unflatten(2, o.grid), grid, mode=o.interpolate, align_corners=False)
        return join(o, extra, plane.flatten(2).mT)

    def forward(self, x, grid):
        fault, count = self.o.fault, x.shape[1]
        table = self.table if grid == self.o.grid else self.resampled(grid)
        if fault == "positions_unused":
            return x  # fault: positions_unused
        if fault == "positions_one_row":
            return x + table[:, :1]  # fault: positions_one_row
        if fault == "positions_by_slot":
            return x + table[0, torch.arange(len(x)) % count, None]  # fault: positions_by_slot
        if fault == "positions_off_by_one":
            return x + table[:, torch.arange(1, count + 1).clamp(max=count - 1)]  # fault: positions_off_by_one
        return x + table


class Embedding(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        self.patches = Patches(o)
        self.positions = None if o.positions == "none" else Positions(o)
        self.norm = Norm(o, o.embed_dim) if o.embedding_norm else None

        def tokens(count, slots=1):
            return nn.Parameter(0.1 * torch.randn(slots, count, o.embed_dim)) if count else None

        if o.fault == "class_token_unregistered":
            self.class_token = tokens(1).detach().requires_grad_()  # fault: class_token_unregistered
        else:
            self.class_token = tokens(int(o.class_token != "none"), 16 if o.fault == "class_token_per_slot" else 1)
        self.distillation_token = tokens(int(o.distillation))
        self.registers = tokens(o.registers)

    def extra_tokens(self, x):
        fault, first = self.o.fault, self.class_token
        if fault == "class_token_per_slot":
            first = first[torch.arange(len(x)) % len(first)]  # fault: class_token_per_slot
        elif fault == "class_token_redrawn":
            first = torch.randn_like(first)  # fault: class_token_redrawn
        elif fault == "class_token_detached":
            first = first.detach()  # fault: class_token_detached
        present = [t for t in (first, self.distillation_token, self.registers) if t is not None]
        # `to` matters only for the unregistered token, which does not follow the model's dtype.
        return torch.cat([t.to(x).expand(len(x), -1, -1) for t in present], 1)

    def drop_patches(self, x):
        extra, patches = separate(self.o, x)
        batch, count, width = patches.shape
        keep = max(1, int(count * (1 - self.o.patch_dropout)))
        kept = torch.rand(batch, count, device=x.device).argsort(1)[:, :keep]
        return join(self.o, extra, patches.gather(1, kept[..., None].expand(-1, -1, width)))

    def forward(self, images):
        o = self.o
        x, grid = self.patches(images)
        if self.positions is not None and not self.positions.covers_extra:
            x = self.positions(x, grid)
        if o.fault == "class_token_overwrites_patch":
            x = torch.cat([self.extra_tokens(x), x[:, 1:], x[:, -1:]], 1)  # fault: class_token_overwrites_patch
        elif o.extra:
            x = join(o, self.extra_tokens(x), x)
        if self.positions is not None and self.positions.covers_extra:
            x = self.positions(x, grid)

        if o.fault == "patch_dropout_in_eval":
            x = self.drop_patches(x)  # fault: patch_dropout_in_eval
        elif o.patch_dropout and self.training:
            x = self.drop_patches(x)
        if o.fault == "embedding_norm_discarded":
            self.norm(x)  # fault: embedding_norm_discarded
        elif self.norm is not None:
            x = self.norm(x)
        return x, grid
