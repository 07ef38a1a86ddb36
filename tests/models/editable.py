"""A short, correct ViT. Tests rewrite single lines of it, so each step has a line of its own."""

import math  # noqa: F401  (for the rewritten lines)

import torch
import torch.nn.functional as F
from torch import nn


class Mixer(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.size = heads, dim // heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT
        scores = scores * self.size**-0.5
        weights = scores.softmax(-1)
        mixed = weights @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.first, self.second = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.mixer = Mixer(dim, heads)
        self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        hidden = self.up(self.second(x))
        hidden = F.gelu(hidden)
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):
        super().__init__()
        side = image_size // patch_size
        self.cut = nn.Conv2d(3, dim, patch_size, patch_size)
        self.token = nn.Parameter(torch.zeros(1, 1, dim))
        self.table = nn.Parameter(torch.randn(side * side + 1, dim))
        self.layers = nn.Sequential(*(Layer(dim, heads) for _ in range(depth)))
        self.last = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, images):
        x = self.cut(images).flatten(2).mT
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)
        x = x + self.table
        x = self.last(self.layers(x))
        pooled = x[:, 0]
        return self.head(pooled)
