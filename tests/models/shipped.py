"""A correct ViT with the options of a training recipe. shipped_edits.py rewrites single lines of it."""

import random  # noqa: F401  (this and the next are for the rewritten lines)

import numpy as np  # noqa: F401
import torch
import torch.nn.functional as F  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401


def skip_some(branch, rate, training):
    if not training or not rate:
        return branch
    kept = torch.rand(len(branch), 1, 1) >= rate
    return branch * kept / (1 - rate)


def waves(rows, columns, width):
    pitch = 50 ** -torch.linspace(0, 1, width // 4)
    down, across = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    angles = torch.cat([down.reshape(-1, 1) * pitch, across.reshape(-1, 1) * pitch], dim=1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Mixer(nn.Module):
    def __init__(self, dim, heads, qkv_bias=False, attn_dropout=0.0, dropout=0.0):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.out = nn.Linear(dim, dim)
        self.thin_weights, self.thin = nn.Dropout(attn_dropout), nn.Dropout(dropout)

    def mix(self, q, k, v):
        logits = q @ k.mT * q.shape[-1] ** -0.5
        return self.thin_weights(logits.softmax(-1)) @ v

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.mix(q, k, v)
        return self.thin(self.out(mixed.transpose(1, 2).flatten(2)))


class Layer(nn.Module):
    def __init__(self, dim, heads, mlp_ratio=4.0, act_layer=nn.GELU, eps=1e-5, start=1e-4, rate=0.0, **mixing):
        super().__init__()
        self.rate = rate
        self.first, self.second = nn.LayerNorm(dim, eps), nn.LayerNorm(dim, eps)
        self.mixer = Mixer(dim, heads, **mixing)
        hidden = int(dim * mlp_ratio)
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), act_layer(), nn.Linear(hidden, dim))
        self.gain = nn.Parameter(torch.full((dim,), start))

    def forward(self, x):
        x = x + skip_some(self.mixer(self.first(x)), self.rate, self.training)
        x = x + skip_some(self.gain * self.mlp(self.second(x)), self.rate, self.training)
        return x


class Net(nn.Module):
    def __init__(
        self,
        image_size=(24, 24),
        patch_size=4,
        dim=48,
        depth=6,
        heads=4,
        num_classes=10,
        mlp_ratio=2.0,
        qkv_bias=True,
        act_layer=nn.GELU,
        norm_eps=1e-6,
        init_values=0.1,
        dropout=0.0,
        attn_dropout=0.0,
        drop_path=0.0,
        pool="token",
    ):
        super().__init__()
        if pool not in ("token", "mean"):
            raise ValueError("no such pooling")
        self.size, self.pool = tuple(image_size), pool
        rows, columns = image_size[0] // patch_size, image_size[1] // patch_size
        self.cut = nn.Conv2d(3, dim, patch_size, patch_size)
        self.token = nn.Parameter(torch.zeros(1, 1, dim))
        self.register_buffer("table", waves(rows, columns, dim), persistent=False)
        self.layers = nn.ModuleList()
        for number in range(depth):
            mixing = dict(qkv_bias=qkv_bias, attn_dropout=attn_dropout, dropout=dropout)
            rate = drop_path * number / max(depth - 1, 1)
            self.layers.append(Layer(dim, heads, mlp_ratio, act_layer, norm_eps, init_values, rate, **mixing))
        self.last = nn.LayerNorm(dim, norm_eps)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, images):
        if images.shape[-2:] != self.size:
            raise ValueError("another image size")
        x = self.cut(images).flatten(2).mT
        x = x + self.table
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)
        for layer in self.layers:
            x = layer(x)
        x = self.last(x)
        pooled = x[:, 0] if self.pool == "token" else x[:, 1:].mean(1)
        return self.head(pooled)
