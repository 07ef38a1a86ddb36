"""Padded windows and global blocks, a bias made from the queries, and a neck that returns a map, after SAM."""

import torch
import torch.nn.functional as F
from torch import nn


def by_offset(table):
    """Spread a table of 2n-1 offsets over the n x n pairs of places."""
    n = (len(table) + 1) // 2
    steps = torch.arange(n, device=table.device)
    return table[steps[:, None] - steps + n - 1]


def split(x, side):
    x = F.pad(x, (0, 0, 0, -x.shape[2] % side, 0, -x.shape[1] % side))
    tiles = x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
    return tiles.flatten(0, 2), tiles.shape[1:3]


def join(tiles, counts, rows, columns):
    down, across = counts
    _, side, _, width = tiles.shape
    x = tiles.reshape(-1, down, across, side, side, width).permute(0, 1, 3, 2, 4, 5)
    x = x.reshape(-1, down * side, across * side, width)
    return x[:, :rows, :columns]


class Attention(nn.Module):
    def __init__(self, dim, heads, extent):
        super().__init__()
        self.heads, self.scale = heads, (dim // heads) ** -0.5
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.vertical = nn.Parameter(0.2 * torch.randn(2 * extent[0] - 1, dim // heads))
        self.horizontal = nn.Parameter(0.2 * torch.randn(2 * extent[1] - 1, dim // heads))

    def forward(self, x):
        count, rows, columns, _ = x.shape
        packed = self.qkv(x).reshape(count, rows * columns, 3, self.heads, -1)
        q, k, v = packed.permute(2, 0, 3, 1, 4).flatten(1, 2)
        placed = q.unflatten(1, (rows, columns))
        to_row = torch.einsum("nyxd,yid->nyxi", placed, by_offset(self.vertical))
        to_column = torch.einsum("nyxd,xjd->nyxj", placed, by_offset(self.horizontal))
        bias = (to_row[..., :, None] + to_column[..., None, :]).flatten(3).flatten(1, 2)
        mixed = (self.scale * q @ k.mT + bias).softmax(-1) @ v
        mixed = mixed.reshape(count, self.heads, rows, columns, -1).permute(0, 2, 3, 1, 4)
        return self.proj(mixed.flatten(3))


class Block(nn.Module):
    def __init__(self, dim, heads, grid, window):
        super().__init__()
        self.window = window
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps=1e-6), nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, heads, (window, window) if window else grid)
        self.lin1, self.lin2 = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x):
        branch = self.norm1(x)
        if self.window:
            tiles, counts = split(branch, self.window)
            branch = join(self.attn(tiles), counts, *x.shape[1:3])
        else:
            branch = self.attn(branch)
        x = x + branch
        return x + self.lin2(F.gelu(self.lin1(self.norm2(x))))


class ChannelNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt() * self.gain + self.bias


class Net(nn.Module):
    def __init__(self, img_size=(20, 28), patch_size=4, embed_dim=24, depth=2, num_heads=3, window_size=3, out_chans=8):
        super().__init__()
        self.size = (img_size, img_size) if isinstance(img_size, int) else tuple(img_size)
        if self.size[0] % patch_size or self.size[1] % patch_size or embed_dim % num_heads:
            raise ValueError("patches must divide the image, and heads the width")
        grid = [side // patch_size for side in self.size]
        self.patches = nn.Conv2d(3, embed_dim, patch_size, patch_size)
        self.positions = nn.Parameter(0.2 * torch.randn(1, *grid, embed_dim))
        self.blocks = nn.ModuleList(
            Block(embed_dim, num_heads, grid, 0 if i % 2 else window_size) for i in range(depth)
        )
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6)
        self.neck = nn.Sequential(
            nn.Conv2d(embed_dim, out_chans, 1, bias=False),
            ChannelNorm(out_chans),
            nn.Conv2d(out_chans, out_chans, 3, padding=1, bias=False),
            ChannelNorm(out_chans),
        )

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.patches(images).movedim(1, -1) + self.positions
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.neck(x.movedim(-1, 1))
