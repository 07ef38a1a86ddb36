"""Blocks on a grid, of which the second pools its queries and its skip connection, and widens the stream."""

import torch
import torch.nn.functional as F
from torch import nn


def pooled(grid):
    return F.max_pool2d(grid.movedim(3, 1), 2).movedim(1, 3)


class Block(nn.Module):
    def __init__(self, dim, width, heads):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(dim), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(dim, 3 * width), nn.Linear(width, width)
        self.widen = nn.Linear(dim, width) if width != dim else None
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        normed = self.first(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(3)
        if self.widen:
            x, q = pooled(self.widen(normed)), pooled(q.flatten(3)).unflatten(3, (self.heads, -1))
        q, k, v = (part.flatten(1, 2).transpose(1, 2) for part in (q, k, v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.second(x))


class Net(nn.Module):
    def __init__(self, num_classes=5):
        super().__init__()
        self.cut = nn.Conv2d(3, 12, 4, 4)
        self.table = nn.Parameter(torch.randn(4, 4, 12))
        self.blocks = nn.Sequential(Block(12, 12, 2), Block(12, 24, 3), Block(24, 24, 3))
        self.last, self.head = nn.LayerNorm(24), nn.Linear(24, num_classes)

    def forward(self, images):
        x = self.blocks(self.cut(images).movedim(1, 3) + self.table)
        return self.head(self.last(x).mean((1, 2)))
