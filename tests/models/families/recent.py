"""Sandwich norms, a norm on the values, value residuals from the first block, and learned rotary angles."""

import torch
import torch.nn.functional as F
from torch import nn


def turn(x, angles):
    """Rotate the patches' features in halves, and leave the class token alone."""
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x[:, :, 1:].chunk(2, -1)
    return torch.cat([x[:, :, :1], torch.cat([a * cos - b * sin, b * cos + a * sin], -1)], 2)


class Attention(nn.Module):
    def __init__(self, dim, heads, is_first):
        super().__init__()
        self.heads, size = heads, dim // heads
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.value_norm = nn.RMSNorm(size, eps=1e-6)
        self.frequencies = nn.Parameter(0.5 * torch.randn(2, heads, 1, size // 2))
        self.blend = None if is_first else nn.Parameter(torch.tensor(0.4))

    def forward(self, x, row, column, first_values):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        v = self.value_norm(v)
        if self.blend is None:
            first_values = v
        else:
            v = (1 - self.blend) * v + self.blend * first_values
        per_row, per_column = self.frequencies.to(torch.promote_types(self.frequencies.dtype, torch.float32))
        angles = row[:, None] * per_row + column[:, None] * per_column
        q, k = turn(q, angles), turn(k, angles)
        mixed = F.scaled_dot_product_attention(q, k, v.to(q.dtype))
        return self.out(mixed.transpose(1, 2).flatten(2)), first_values


class Block(nn.Module):
    def __init__(self, dim, heads, is_first):
        super().__init__()
        self.before_attention, self.after_attention = nn.RMSNorm(dim, eps=1e-6), nn.RMSNorm(dim, eps=1e-6)
        self.before_mlp, self.after_mlp = nn.RMSNorm(dim, eps=1e-6), nn.RMSNorm(dim, eps=1e-6)
        self.attention = Attention(dim, heads, is_first)
        self.gate, self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x, row, column, first_values):
        mixed, first_values = self.attention(self.before_attention(x), row, column, first_values)
        x = x + self.after_attention(mixed)
        y = self.before_mlp(x)
        return x + self.after_mlp(self.down(F.silu(self.gate(y)) * self.up(y))), first_values


class Net(nn.Module):
    def __init__(self, image_size=(12, 16), patch_size=4, dim=32, depth=3, heads=4, num_classes=10):
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if any(side % patch_size for side in self.size) or dim % (2 * heads):
            raise ValueError("patches must divide the image, and each head needs an even size")
        self.embed = nn.Conv2d(3, dim, patch_size, patch_size)
        self.cls = nn.Parameter(0.5 * torch.randn(1, 1, dim))
        self.blocks = nn.ModuleList(Block(dim, heads, is_first=i == 0) for i in range(depth))
        self.norm = nn.RMSNorm(dim, eps=1e-6)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.embed(images)
        rows, columns = x.shape[2:]
        index = torch.arange(rows * columns, device=x.device)
        row, column = index // columns, index % columns
        x = torch.cat([self.cls.expand(len(x), -1, -1), x.flatten(2).mT], 1)
        first_values = None
        for block in self.blocks:
            x, first_values = block(x, row, column, first_values)
        return self.head(self.norm(x[:, 0]))
