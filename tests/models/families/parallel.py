"""Attention and the MLP side by side behind one norm, with a key and value head for each pair of query heads."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class GroupedAttention(nn.Module):
    def __init__(self, dim, heads, group):
        super().__init__()
        self.size, self.group = dim // heads, group
        self.wq = nn.Linear(dim, dim, bias=False)
        self.wk = nn.Linear(dim, dim // group, bias=False)
        self.wv = nn.Linear(dim, dim // group, bias=False)
        self.wo = nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = (w(x).unflatten(2, (-1, self.size)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        k, v = k.repeat_interleave(self.group, 1), v.repeat_interleave(self.group, 1)
        mixed = F.softmax(torch.matmul(q, k.mT) / math.sqrt(self.size), -1).matmul(v)
        return self.wo(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, dim, heads, group):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.attention = GroupedAttention(dim, heads, group)
        self.mlp = nn.Sequential(nn.Linear(dim, 3 * dim), nn.GELU("tanh"), nn.Linear(3 * dim, dim))

    def forward(self, x):
        y = self.norm(x)
        return x + self.attention(y) + self.mlp(y)


class Net(nn.Module):
    def __init__(self, image_size=16, patch_size=4, width=32, layers=2, heads=4, group_size=2, num_classes=10):
        super().__init__()
        if image_size % patch_size or width % heads or heads % group_size:
            raise ValueError("patches must divide the image, heads the width, and groups the heads")
        self.size, self.patch = (image_size, image_size), patch_size
        self.embed = nn.Linear(3 * patch_size**2, width)
        self.places = nn.Embedding((image_size // patch_size) ** 2, width)
        self.blocks = nn.Sequential(*(Block(width, heads, group_size) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.embed(F.unfold(images, self.patch, stride=self.patch).mT)
        x = x + self.places(torch.arange(x.shape[1], device=x.device))
        return self.head(self.norm(self.blocks(x)).mean(1))
