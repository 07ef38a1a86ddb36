"""Joint attention over the tubelets of a video [B,T,C,H,W], with one table for time and one for space."""

import torch
from torch import nn


class Tubelets(nn.Module):
    def __init__(self, frames, patch, dim):
        super().__init__()
        self.frames, self.patch = frames, patch
        self.project = nn.Conv3d(3, dim, (frames, patch, patch), (frames, patch, patch))

    def forward(self, video):
        return self.project(video.transpose(1, 2)).flatten(2).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attn = nn.MultiheadAttention(dim, heads)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attn(y, y, y)[0]
        return x + self.mlp(self.norm2(x))


class Net(nn.Module):
    def __init__(
        self, image_size=(8, 12), patch_size=4, num_frames=4, tubelet_size=2, dim=32, depth=2, heads=4, num_classes=10
    ):
        super().__init__()
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        if height % patch_size or width % patch_size or num_frames % tubelet_size or dim % heads:
            raise ValueError("tubelets must divide the video, and heads the width")
        self.shape = (num_frames, 3, height, width)
        self.tubelets = Tubelets(tubelet_size, patch_size, dim)
        self.when = nn.Parameter(0.2 * torch.randn(num_frames // tubelet_size, dim))
        self.where = nn.Parameter(0.2 * torch.randn(height * width // patch_size**2, dim))
        self.blocks = nn.Sequential(*(Block(dim, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, video):
        if video.shape[1:] != self.shape:
            raise ValueError(f"expected videos of {self.shape}")
        positions = self.when.repeat_interleave(len(self.where), 0) + self.where.repeat(len(self.when), 1)
        x = self.tubelets(video) + positions
        x = self.blocks(x.transpose(0, 1))
        return self.head(self.norm(x.mean(0)))
