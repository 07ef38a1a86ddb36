"""A plain encoder, and a head that reads three of its blocks and labels every pixel, after DPT and UNETR."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def refinement(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.GELU())


class Decoder(nn.Module):
    def __init__(self, dim, num_classes, width=8):
        super().__init__()
        self.deep, self.middle = nn.Conv2d(dim, width, 1), nn.Conv2d(dim, width, 1)
        self.shallow = nn.ConvTranspose2d(dim, width, 2, stride=2)
        self.residual = refinement(width, width)
        self.fuse = refinement(2 * width, width)
        self.pixels = refinement(3, width)
        self.classify = nn.Conv2d(2 * width, num_classes, 1)

    def forward(self, images, shallow, middle, deep):
        x = self.deep(deep) + self.middle(middle)
        x = x + self.residual(x)
        x = F.interpolate(x, scale_factor=2, mode="nearest")
        x = self.fuse(torch.cat([x, self.shallow(shallow)], 1))
        x = F.interpolate(x, images.shape[2:], mode="bilinear", align_corners=False)
        return self.classify(torch.cat([x, self.pixels(images)], 1))


class Net(nn.Module):
    def __init__(self, image_size=(16, 24), patch_size=4, dim=32, depth=3, heads=4, num_classes=5):
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if any(side % patch_size for side in self.size) or dim % heads or depth < 1:
            raise ValueError("patches must divide the image and heads the width, and there must be a block to read")
        self.grid = tuple(side // patch_size for side in self.size)
        self.taps = [math.ceil(depth * third / 3) - 1 for third in (1, 2, 3)]
        self.embed = nn.Conv2d(3, dim, patch_size, patch_size)
        self.cls = nn.Parameter(0.2 * torch.randn(dim))
        self.table = nn.Parameter(0.2 * torch.randn(1 + math.prod(self.grid), dim))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, heads, 2 * dim, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(dim)
        self.decoder = Decoder(dim, num_classes)

    def reassemble(self, tokens):
        patches = self.norm(tokens)[:, 1:]
        return patches.mT.unflatten(2, self.grid)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.embed(images).flatten(2).mT
        x = torch.cat([self.cls.expand(len(x), 1, -1), x], 1) + self.table
        states = []
        for block in self.blocks:
            x = block(x)
            states.append(x)
        return self.decoder(images, *(self.reassemble(states[tap]) for tap in self.taps))
