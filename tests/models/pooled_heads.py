"""Blocks that pool their projected heads on the grid, add the queries again, and have a bias from the queries."""

import torch
import torch.nn.functional as F
from torch import nn


def on_grid(pool, x, grid):
    """Pool the patches of [batch, heads, tokens, size]. The class token goes round."""
    maps = x[:, :, 1:].flatten(0, 1).mT.unflatten(2, grid)
    return torch.cat([x[:, :, :1], pool(maps).flatten(2).mT.unflatten(0, x.shape[:2])], 2)


def by_offset(table, queries, keys):
    """Look up a row for each pair of places along one axis, on the finer of two grids."""
    own, other = (torch.arange(count) * max(queries, keys) // count for count in (queries, keys))
    return table[own[:, None] - other + other[-1]]


class Attention(nn.Module):
    def __init__(self, dim, width, heads, grid, stride):
        super().__init__()
        self.heads, self.grid, size = heads, grid, width // heads
        self.query_grid, self.key_grid = ([side // step for side in grid] for step in (stride, 2))
        self.qkv, self.out = nn.Linear(dim, 3 * width), nn.Linear(width, width)
        self.pools = nn.ModuleList(
            nn.Conv2d(size, size, 3, step, 1, groups=size, bias=False) for step in (stride, 2, 2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(3))
        self.tables = nn.ParameterList(torch.randn(2 * side - 1, size) for side in self.query_grid)

    def forward(self, x):
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = (self.norms[n](on_grid(self.pools[n], parts[n], self.grid)) for n in range(3))
        rows, columns = map(by_offset, self.tables, self.query_grid, self.key_grid)
        laid = q[:, :, 1:].unflatten(2, self.query_grid)
        bias = torch.einsum("bhyxd,yid->bhyxi", laid, rows)[..., None]
        bias = bias + torch.einsum("bhyxd,xjd->bhyxj", laid, columns)[..., None, :]
        logits = q @ k.mT * q.shape[-1] ** -0.5 + F.pad(bias.flatten(4).flatten(2, 3), (1, 0, 1, 0))
        mixed = logits.softmax(-1) @ v + q
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim, width, heads, grid, stride):
        super().__init__()
        self.first, self.attn = nn.LayerNorm(dim), Attention(dim, width, heads, grid, stride)
        self.widen, self.shrink = (nn.Linear(dim, width), nn.MaxPool2d(3, 2, 1)) if stride > 1 else (None, None)
        self.second = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        normed = self.first(x)
        if self.widen:
            x = on_grid(self.shrink, self.widen(normed)[:, None], self.attn.grid)[:, 0]
        x = x + self.attn(normed)
        return x + self.mlp(self.second(x))


class Net(nn.Module):
    def __init__(self, num_classes=5):
        super().__init__()
        self.image_size = (16, 24)
        self.cut, self.token = nn.Conv2d(3, 10, 4, 4), nn.Parameter(torch.randn(1, 1, 10))
        self.blocks = nn.Sequential(Block(10, 10, 2, (4, 6), 1), Block(10, 24, 3, (4, 6), 2))
        self.last, self.head = nn.LayerNorm(24), nn.Linear(24, num_classes)

    def forward(self, images):
        x = torch.cat([self.token.expand(len(images), -1, -1), self.cut(images).flatten(2).mT], 1)
        return self.head(self.last(self.blocks(x))[:, 0])
