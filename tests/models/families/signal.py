"""Patches along the one axis of a signal [B,C,L], with fixed sinusoids for positions."""

import torch
import torch.nn.functional as F
from torch import nn


def sinusoids(count, dim):
    angles = torch.outer(torch.arange(float(count)), 1000.0 ** -(torch.arange(0.0, dim, 2) / dim))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.inward, self.outward = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = self.inward(x).unflatten(2, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.outward(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Net(nn.Module):
    def __init__(self, seq_len=40, patch_size=4, channels=3, dim=32, depth=2, heads=4, num_classes=10):
        super().__init__()
        if seq_len % patch_size or dim % heads or dim % 2:
            raise ValueError("patches must divide the signal, and both 2 and the heads must divide the width")
        self.shape, self.patch = (channels, seq_len), patch_size
        self.embed = nn.Linear(channels * patch_size, dim)
        self.register_buffer("positions", sinusoids(seq_len // patch_size, dim))
        self.summary = nn.Parameter(0.2 * torch.randn(1, 1, dim))
        self.body = nn.Sequential()
        for _ in range(depth):
            self.body.append(Residual(nn.LayerNorm(dim), Attention(dim, heads)))
            self.body.append(Residual(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, num_classes))

    def forward(self, series):
        if series.shape[1:] != self.shape:
            raise ValueError(f"expected signals of {self.shape}")
        x = self.embed(series.unfold(2, self.patch, self.patch).transpose(1, 2).flatten(2))
        x = x + self.positions
        x = torch.cat([self.summary.expand(len(x), -1, -1), x], 1)
        return self.head(self.body(x)[:, 0])
