"""Correct models that the specification does not describe. None may pass, and none may fail.

At its default sizes each takes 3x16x16 images.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn


class _Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        if dim % heads:
            raise ValueError("heads must divide dim")
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def mix(self, q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    def forward(self, x):
        q, k, v = rearrange(self.qkv(x), "b t (r h d) -> r b h t d", r=3, h=self.heads)
        return self.proj(rearrange(self.mix(q, k, v), "b h t d -> b t (h d)"))


class _KernelAttention(_Attention):
    def mix(self, q, k, v):
        # Positive features stand in for the softmax, so no token-by-token matrix is ever formed.
        q, k = F.elu(q) + 1, F.elu(k) + 1
        return q @ (k.mT @ v) / (q @ k.sum(-2).unsqueeze(-1))


class _Block(nn.Module):
    def __init__(self, dim, heads, attention=_Attention):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(dim), attention(dim, heads))
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        x = x + self.attend(x)
        return x + self.mlp(x)


class _PooledViT(nn.Module):
    """A plain mean-pooled ViT, of which each model below replaces one part."""

    def __init__(self, image_size=16, patch_size=4, channels=3, num_classes=5, dim=24, depth=2, heads=3):
        super().__init__()
        if image_size % patch_size:
            raise ValueError("patch_size must divide image_size")
        self.image_size, self.side = image_size, image_size // patch_size
        self.stem = nn.Conv2d(channels, dim, patch_size, patch_size)
        self.positions = nn.Parameter(0.1 * torch.randn(self.side**2, dim))
        self.blocks = nn.Sequential(*(self.make_block(dim, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, num_classes)

    def make_block(self, dim, heads):
        return _Block(dim, heads)

    def embed(self, images):
        if images.shape[-2:] != (self.image_size, self.image_size):
            raise ValueError(f"expected {self.image_size}x{self.image_size} images")
        return self.stem(images).flatten(2).mT + self.positions

    def classify(self, tokens):
        return self.head(self.norm(self.blocks(tokens)).mean(1))

    def forward(self, images):
        return self.classify(self.embed(images))


class LinearAttentionViT(_PooledViT):
    """Kernel attention, linear in the number of tokens."""

    def make_block(self, dim, heads):
        return _Block(dim, heads, _KernelAttention)


class PlainCNN(nn.Module):
    """No tokens and no attention."""

    def __init__(self, channels=3, num_classes=5):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()
        )
        self.head = nn.Linear(16, num_classes)

    def forward(self, images):
        return self.head(self.features(images).mean((2, 3)))
