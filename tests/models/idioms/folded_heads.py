"""Heads folded into the batch for `baddbmm` and `bmm`, with q projected apart from a packed (v, k)."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class SelfAttn(nn.Module):
    def __init__(self, size, n_heads):
        super().__init__()
        assert size % n_heads == 0
        self.n_heads = n_heads
        self.head_size = size // n_heads
        self.w_q = nn.Linear(size, size)
        self.w_vk = nn.Linear(size, 2 * size)
        self.w_o = nn.Linear(size, size)

    def fold(self, t):
        bsz, length, _ = t.size()
        t = t.reshape(bsz, length, self.n_heads, self.head_size)
        return t.transpose(1, 2).reshape(bsz * self.n_heads, length, self.head_size)

    def forward(self, h):
        bsz, length, size = h.size()
        q = self.fold(self.w_q(h))
        v, k = map(self.fold, self.w_vk(h).chunk(2, dim=2))
        # The scale rides on alpha, so no multiplication by it ever appears.
        energy = torch.baddbmm(
            q.new_zeros(q.size(0), length, length), q, k.transpose(1, 2), beta=0, alpha=self.head_size**-0.5
        )
        ctx = torch.bmm(F.softmax(energy, dim=2), v)
        ctx = ctx.view(bsz, self.n_heads, length, self.head_size).transpose(1, 2)
        return self.w_o(ctx.reshape(bsz, length, size))


class Layer(nn.Module):
    def __init__(self, size, n_heads, d_ff):
        super().__init__()
        self.ln = nn.ModuleList([nn.LayerNorm(size, eps=1e-6) for _ in range(2)])
        self.slf_attn = SelfAttn(size, n_heads)
        self.w_1 = nn.Linear(size, d_ff)
        self.w_2 = nn.Linear(d_ff, size)

    def forward(self, h):
        h = self.slf_attn(self.ln[0](h)) + h
        rows = self.ln[1](h).flatten(0, 1)
        return self.w_2(F.gelu(self.w_1(rows))).view_as(h) + h


class PatchClassifier(nn.Module):
    def __init__(self, img_dim=12, patch_dim=4, n_channels=3, out_dim=7, emb_size=32, n_layers=2, n_heads=2, d_ff=40):
        super().__init__()
        assert img_dim % patch_dim == 0
        self.img_dim = img_dim
        self.unfold = nn.Unfold(patch_dim, stride=patch_dim)
        self.w_in = nn.Linear(n_channels * patch_dim**2, emb_size)
        self.bos = nn.Parameter(torch.randn(emb_size))
        self.pos_emb = nn.Embedding((img_dim // patch_dim) ** 2 + 1, emb_size)
        self.stack = nn.Sequential(*[Layer(emb_size, n_heads, d_ff) for _ in range(n_layers)])
        self.ln_f = nn.LayerNorm(emb_size, eps=1e-6)
        self.w_out = nn.Linear(emb_size, out_dim)

    def forward(self, img):
        assert img.size(2) == img.size(3) == self.img_dim
        h = self.w_in(self.unfold(img).transpose(1, 2))
        h = torch.cat((self.bos.repeat(h.size(0), 1, 1), h), 1)
        h = h + self.pos_emb(torch.arange(h.size(1), device=h.device))
        # Only the token that is read goes through the last norm.
        return self.w_out(self.ln_f(self.stack(h).select(1, 0)))
