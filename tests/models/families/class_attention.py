"""Talking heads over the patches alone, and then blocks in which only the class token asks, after CaiT."""

import torch
from einops import einsum, rearrange
from einops.layers.torch import Rearrange
from torch import nn


class Attention(nn.Module):
    def __init__(self, dim, heads, talking):
        super().__init__()
        self.heads, self.scale = heads, (dim // heads) ** -0.5
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.before = nn.Linear(heads, heads, bias=False) if talking else nn.Identity()
        self.after = nn.Linear(heads, heads, bias=False) if talking else nn.Identity()

    def forward(self, asking, context):
        parts = self.q(asking), self.k(context), self.v(context)
        q, k, v = (rearrange(part, "b n (h d) -> b n h d", h=self.heads) for part in parts)
        logits = einsum(q * self.scale, k, "b i h d, b j h d -> b i j h")
        weights = self.after(self.before(logits).softmax(2))
        return self.out(einsum(weights, v, "b i j h, b j h d -> b i h d").flatten(2))


class Block(nn.Module):
    def __init__(self, dim, heads, talking):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attn = Attention(dim, heads, talking)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        self.gamma1, self.gamma2 = (nn.Parameter(torch.full((dim,), 0.1)) for _ in range(2))


class PatchBlock(Block):
    def forward(self, x):
        y = self.norm1(x)
        x = x + self.gamma1 * self.attn(y, y)
        return x + self.gamma2 * self.mlp(self.norm2(x))


class ClassBlock(Block):
    def forward(self, token, patches):
        both = self.norm1(torch.cat([token, patches], 1))
        token = token + self.gamma1 * self.attn(both[:, :1], both)
        return token + self.gamma2 * self.mlp(self.norm2(token))


class Net(nn.Module):
    def __init__(self, image_size=16, patch_size=4, dim=32, depth=2, cls_depth=2, heads=4, num_classes=10):
        super().__init__()
        if image_size % patch_size or dim % heads or cls_depth < 1:
            raise ValueError("patches must divide the image and heads the width, and the class token needs a block")
        self.size = (image_size, image_size)
        self.embed = nn.Sequential(
            Rearrange("b c (y p) (x q) -> b (y x) (p q c)", p=patch_size, q=patch_size),
            nn.Linear(3 * patch_size**2, dim),
        )
        self.table = nn.Parameter(0.2 * torch.randn((image_size // patch_size) ** 2, dim))
        self.token = nn.Parameter(0.2 * torch.randn(1, 1, dim))
        self.patch_blocks = nn.Sequential(*(PatchBlock(dim, heads, talking=True) for _ in range(depth)))
        self.class_blocks = nn.ModuleList(ClassBlock(dim, heads, talking=False) for _ in range(cls_depth))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        patches = self.patch_blocks(self.embed(images) + self.table)
        token = self.token.expand(len(images), -1, -1)
        for block in self.class_blocks:
            token = block(token, patches)
        return self.head(self.norm(token[:, 0]))
