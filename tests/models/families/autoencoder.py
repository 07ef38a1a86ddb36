"""A masked autoencoder that masks at random in every mode, and returns the predicted pixels and the mask."""

import torch
import torch.nn.functional as F
from torch import nn


def pick(tokens, index):
    return tokens.gather(1, index[..., None].expand(-1, -1, tokens.shape[2]))


class Block(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.fc1, self.fc2 = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class Decoder(nn.Module):
    def __init__(self, dim, heads, count, pixels):
        super().__init__()
        width = 8 * heads
        self.narrow = nn.Linear(dim, width)
        self.mask_token = nn.Parameter(0.2 * torch.randn(1, 1, width))
        self.places = nn.Parameter(0.2 * torch.randn(1, 1 + count, width))
        self.block = Block(width, heads)
        self.last = nn.LayerNorm(width)
        self.predict = nn.Linear(width, pixels)

    def forward(self, encoded, order):
        encoded = self.narrow(encoded)
        cls, seen = encoded[:, :1], encoded[:, 1:]
        blanks = self.mask_token.expand(len(seen), order.shape[1] - seen.shape[1], -1)
        patches = pick(torch.cat([seen, blanks], 1), order.argsort(1))
        x = torch.cat([cls, patches], 1) + self.places
        return self.predict(self.last(self.block(x)))[:, 1:]


class Net(nn.Module):
    def __init__(self, img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=2, mask_ratio=0.5):
        super().__init__()
        if img_size % patch_size or embed_dim % num_heads:
            raise ValueError("patches must divide the image, and heads the width")
        count = (img_size // patch_size) ** 2
        self.size, self.kept = (img_size, img_size), int(count * (1 - mask_ratio))
        if not 0 < self.kept <= count:
            raise ValueError("the mask must keep between one patch and all of them")
        self.embed = nn.Conv2d(3, embed_dim, patch_size, patch_size)
        self.table = nn.Parameter(0.2 * torch.randn(1, count, embed_dim))
        self.cls_token = nn.Parameter(0.2 * torch.randn(1, 1, embed_dim))
        self.blocks = nn.Sequential(*(Block(embed_dim, num_heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(embed_dim)
        self.decoder = Decoder(embed_dim, num_heads, count, 3 * patch_size**2)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.embed(images).flatten(2).mT
        order = torch.rand(x.shape[:2], device=x.device).argsort(1)
        visible = order[:, : self.kept]
        mask = x.new_ones(order.shape).scatter(1, visible, 0.0)
        x = pick(x + self.table, visible)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1)
        return self.decoder(self.norm(self.blocks(x)), order), mask
