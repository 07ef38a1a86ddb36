"""A training script's ViT: every size is a constant at the top, so the model comes in one size only."""

import torch
import torch.nn as nn
from torch.nn import functional as F

IMG = 16
PATCH = 4
COLOURS = 3
N_EMBD = 24
N_HEAD = 3
N_LAYER = 2
N_LABEL = 5
N_PATCH = (IMG // PATCH) ** 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1 = nn.LayerNorm(N_EMBD, eps=1e-6)
        self.mha = nn.MultiheadAttention(N_EMBD, N_HEAD, batch_first=True)
        self.ln2 = nn.LayerNorm(N_EMBD, eps=1e-6)
        self.up = nn.Linear(N_EMBD, 2 * N_EMBD)
        self.down = nn.Linear(2 * N_EMBD, N_EMBD)

    def forward(self, x):
        z = self.ln1(x)
        x = x + self.mha(z, z, z)[0]
        return x + self.down(F.gelu(self.up(self.ln2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Linear(PATCH * COLOURS * PATCH, N_EMBD)
        self.cls = nn.Parameter(torch.randn(1, 1, N_EMBD) * 0.02)
        self.wpe = nn.Parameter(torch.randn(1, N_PATCH + 1, N_EMBD) * 0.02)
        self.h = nn.Sequential(*(Block() for _ in range(N_LAYER)))
        self.ln = nn.LayerNorm(N_EMBD, eps=1e-6)
        self.head = nn.Linear(N_EMBD, N_LABEL)

    def forward(self, xb):
        assert xb.shape[1:] == (COLOURS, IMG, IMG)
        tiles = xb.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH)
        # Pixels end up ordered (column, colour, row): unusual, but the same in every patch.
        x = self.wte(tiles.permute(0, 2, 3, 5, 1, 4).reshape(len(xb), N_PATCH, -1))
        x = torch.cat([self.cls.expand(len(xb), 1, N_EMBD), x], dim=1) + self.wpe
        return self.head(self.ln(self.h(x))[:, 0, :])
