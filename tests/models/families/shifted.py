"""Two stages of shifted windows with a relative bias, and a 2x2 merger between them, after Swin."""

import torch
import torch.nn.functional as F
from torch import nn


def to_windows(x, side):
    batch, rows, columns, width = x.shape
    x = x.reshape(batch, rows // side, side, columns // side, side, width)
    return x.transpose(2, 3).reshape(batch, -1, side * side, width)


def from_windows(x, side, rows, columns):
    x = x.reshape(len(x), rows // side, columns // side, side, side, -1)
    return x.transpose(2, 3).reshape(len(x), rows, columns, -1)


def across_the_seam(rows, columns, side, shift, device):
    """For each window of a rolled map, the pairs of tokens that came from opposite edges."""
    wrapped_row = torch.arange(rows, device=device) >= rows - shift
    wrapped_column = torch.arange(columns, device=device) >= columns - shift
    region = 2 * wrapped_row[:, None].long() + wrapped_column.long()
    region = to_windows(region[None, :, :, None], side)[0]
    return region != region.mT


class WindowAttention(nn.Module):
    def __init__(self, dim, heads, side, shift):
        super().__init__()
        self.heads, self.side, self.shift = heads, side, shift
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        span = 2 * side - 1
        self.offsets = nn.Parameter(0.2 * torch.randn(span * span, heads))
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        down, right = (places[:, None] - places + side - 1).unbind(-1)
        self.register_buffer("lookup", down * span + right, persistent=False)

    def forward(self, x):
        side, shift = self.side, self.shift
        rows, columns = x.shape[1:3]
        x = F.pad(x, (0, 0, 0, -columns % side, 0, -rows % side))
        tall, wide = x.shape[1:3]
        if shift:
            x = x.roll((-shift, -shift), (1, 2))
        packed = self.qkv(to_windows(x, side)).unflatten(-1, (3, self.heads, -1))
        q, k, v = packed.permute(3, 0, 1, 4, 2, 5)
        logits = (q * q.shape[-1] ** -0.5) @ k.mT
        logits = logits + self.offsets[self.lookup].permute(2, 0, 1)
        if shift:
            apart = across_the_seam(tall, wide, side, shift, x.device)
            logits = logits.masked_fill(apart[:, None], float("-inf"))
        x = self.proj((logits.softmax(-1) @ v).transpose(2, 3).flatten(3))
        x = from_windows(x, side, tall, wide)
        if shift:
            x = x.roll((shift, shift), (1, 2))
        return x[:, :rows, :columns]


class Block(nn.Module):
    def __init__(self, dim, heads, side, shift):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attn = WindowAttention(dim, heads, side, shift)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduce = nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x):
        x = torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
        return self.reduce(self.norm(x))


class Net(nn.Module):
    def __init__(self, image_size=(24, 40), patch_size=4, dim=16, depth=2, heads=2, window_size=4, num_classes=10):
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if any(side % (2 * patch_size) for side in self.size):
            raise ValueError("each side must hold an even number of patches")
        if dim % heads or window_size < 2:
            raise ValueError("heads must divide dim, and a window needs a side of at least 2")
        shifts = [i % 2 * (window_size // 2) for i in range(depth)]
        self.embed = nn.Conv2d(3, dim, patch_size, patch_size)
        self.table = nn.Parameter(0.2 * torch.randn(*(side // patch_size for side in self.size), dim))
        self.fine = nn.Sequential(*(Block(dim, heads, window_size, shift) for shift in shifts))
        self.merge = Merger(dim)
        self.coarse = nn.Sequential(*(Block(2 * dim, 2 * heads, window_size, shift) for shift in shifts))
        self.norm = nn.LayerNorm(2 * dim)
        self.head = nn.Linear(2 * dim, num_classes)

    def forward(self, images):
        if images.shape[2:] != self.size:
            raise ValueError(f"expected images of {self.size}")
        x = self.embed(images).permute(0, 2, 3, 1) + self.table
        x = self.coarse(self.merge(self.fine(x)))
        return self.head(self.norm(x).mean((1, 2)))
