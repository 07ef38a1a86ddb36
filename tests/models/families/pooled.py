"""A pyramid with overlapping patches, whose keys and values come from a smaller map, after PVT."""

import torch
from torch import nn


def as_map(tokens, rows, columns):
    return tokens.transpose(1, 2).reshape(len(tokens), -1, rows, columns)


class ReducedAttention(nn.Module):
    def __init__(self, dim, heads, ratio):
        super().__init__()
        self.heads, self.ratio = heads, ratio
        self.scale = (dim // heads) ** -0.5
        self.q, self.kv, self.proj = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        if ratio > 1:
            self.shrink = nn.Conv2d(dim, dim, ratio, stride=ratio)
            self.norm = nn.LayerNorm(dim)

    def forward(self, x, rows, columns):
        batch, count, dim = x.shape
        context = x
        if self.ratio > 1:
            small = self.shrink(as_map(x, rows, columns))
            context = self.norm(small.flatten(2).transpose(1, 2))
        q = self.q(x).view(batch, count, self.heads, -1)
        k, v = self.kv(context).view(batch, -1, 2, self.heads, dim // self.heads).unbind(2)
        weights = torch.softmax(torch.einsum("bqhd,bkhd->bhqk", q, k) * self.scale, dim=-1)
        return self.proj(torch.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, count, dim))


class Block(nn.Module):
    def __init__(self, dim, heads, ratio):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attn = ReducedAttention(dim, heads, ratio)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x, rows, columns):
        x = x + self.attn(self.norm1(x), rows, columns)
        return x + self.mlp(self.norm2(x))


class Stage(nn.Module):
    def __init__(self, channels, dim, stride, count, depth, heads, ratio):
        super().__init__()
        self.embed = nn.Conv2d(channels, dim, 2 * stride - 1, stride, padding=stride - 1)
        self.entry, self.exit = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.table = nn.Parameter(0.2 * torch.randn(1, count, dim))
        self.blocks = nn.ModuleList(Block(dim, heads, ratio) for _ in range(depth))

    def forward(self, features):
        features = self.embed(features)
        rows, columns = features.shape[2:]
        x = self.entry(features.flatten(2).transpose(1, 2)) + self.table
        for block in self.blocks:
            x = block(x, rows, columns)
        return as_map(self.exit(x), rows, columns)


class Net(nn.Module):
    def __init__(self, img_size=(16, 24), patch_size=4, embed_dim=16, depth=1, num_heads=2, num_classes=10):
        super().__init__()
        self.size = (img_size, img_size) if isinstance(img_size, int) else tuple(img_size)
        if any(side % (2 * patch_size) for side in self.size) or embed_dim % num_heads:
            raise ValueError("each side must hold an even number of patches, and heads must divide the width")
        count = self.size[0] * self.size[1] // patch_size**2
        self.stages = nn.Sequential(
            Stage(3, embed_dim, patch_size, count, depth, num_heads, ratio=2),
            Stage(embed_dim, 2 * embed_dim, 2, count // 4, depth, 2 * num_heads, ratio=1),
        )
        self.head = nn.Linear(2 * embed_dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        return self.head(self.stages(images).flatten(2).mean(2))
