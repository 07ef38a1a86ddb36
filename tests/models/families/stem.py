"""A residual convolutional stem with a squeeze-and-excitation gate, and then plain blocks."""

import torch
import torch.nn.functional as F
from torch import nn

STRIDE = 8


def normed_convolution(inputs, outputs, kernel, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(channels, 4, 1), nn.Conv2d(4, channels, 1)

    def forward(self, x):
        summary = x.mean((2, 3), keepdim=True)
        return x * self.excite(F.silu(self.squeeze(summary))).sigmoid()


class Stem(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.entry = normed_convolution(3, 8, 3, 2)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.first, self.second = normed_convolution(8, 16, 3, 2), normed_convolution(16, 16, 3, 1)
        self.gate = Gate(16)
        self.shortcut = normed_convolution(8, 16, 1, 2)
        self.widen = nn.Conv2d(16, dim, 1)

    def forward(self, images):
        x = self.pool(F.relu(self.entry(images)))
        x = self.shortcut(x) + self.gate(self.second(F.relu(self.first(x))))
        return self.widen(F.relu(x))


class Block(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        y = self.ln_1(x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        return x + self.mlp(self.ln_2(x))


class Net(nn.Module):
    def __init__(self, image_size=32, hidden_dim=32, num_layers=2, num_heads=4, num_classes=10):
        super().__init__()
        if image_size % STRIDE or hidden_dim % num_heads:
            raise ValueError(f"{STRIDE} must divide the image, and heads the width")
        self.size = (image_size, image_size)
        self.stem = Stem(hidden_dim)
        self.cls = nn.Parameter(0.2 * torch.randn(1, 1, hidden_dim))
        self.positions = nn.Parameter(0.2 * torch.randn(1, 1 + (image_size // STRIDE) ** 2, hidden_dim))
        self.blocks = nn.Sequential(*(Block(hidden_dim, num_heads) for _ in range(num_layers)))
        self.ln = nn.LayerNorm(hidden_dim)
        self.head = nn.Linear(hidden_dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        features = self.stem(images)
        x = features.flatten(2).permute(0, 2, 1)
        x = torch.cat([self.cls.repeat(len(x), 1, 1), x], 1) + self.positions
        return self.head(self.ln(self.blocks(x)[:, 0]))
