"""Attention in blocks of neighbours and on a dilated grid in turn, on a channels-first map, after MaxViT."""

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import nn

NEAR = "b c (y i) (x j)"
FAR = "b c (i y) (j x)"
GROUPS = "(b y x) (i j) c"


class Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.to_qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.to_out = nn.Linear(dim, dim)

    def forward(self, tokens):
        q, k, v = rearrange(self.to_qkv(self.norm(tokens)), "g n (three h d) -> three g h n d", three=3, h=self.heads)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.to_out(rearrange(mixed, "g h n d -> g n (h d)"))


class Layer(nn.Module):
    def __init__(self, dim, heads, window, layout):
        super().__init__()
        self.window, self.layout = window, layout
        self.attend = Attention(dim, heads)
        self.feed = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, image):
        side = self.window
        sizes = dict(i=side, j=side, y=image.shape[2] // side, x=image.shape[3] // side)
        tokens = rearrange(image, f"{self.layout} -> {GROUPS}", **sizes)
        tokens = tokens + self.attend(tokens)
        tokens = tokens + self.feed(tokens)
        return rearrange(tokens, f"{GROUPS} -> {self.layout}", **sizes)


class Net(nn.Module):
    def __init__(self, image_size=(16, 24), patch_size=4, dim=32, depth=4, heads=4, window_size=2, num_classes=10):
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if any(side % (patch_size * window_size) for side in self.size) or dim % heads:
            raise ValueError("windows must divide the image, and heads the width")
        self.embed = nn.Conv2d(3, dim, patch_size, stride=patch_size)
        self.where = nn.Parameter(0.2 * torch.randn(dim, *(side // patch_size for side in self.size)))
        self.layers = nn.Sequential(*(Layer(dim, heads, window_size, FAR if i % 2 else NEAR) for i in range(depth)))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        features = self.layers(self.embed(images) + self.where)
        return self.head(self.norm(reduce(features, "b c h w -> b c", "mean")))
