"""A first ViT, one step at a time: loops over images, patches and heads, and tensors filled in place."""

import torch
from torch import nn


def cut_up(pictures, per_side):
    count, colours, height, _ = pictures.shape
    step = height // per_side
    pieces = pictures.new_zeros(count, per_side * per_side, colours * step * step)
    for n in range(count):
        for row in range(per_side):
            for col in range(per_side):
                piece = pictures[n, :, row * step : (row + 1) * step, col * step : (col + 1) * step]
                pieces[n, row * per_side + col] = piece.flatten()
    return pieces


class OneHead(nn.Module):
    def __init__(self, hidden, small):
        super().__init__()
        self.make_q = nn.Linear(hidden, small)
        self.make_k = nn.Linear(hidden, small)
        self.make_v = nn.Linear(hidden, small)

    def forward(self, tokens):
        q = self.make_q(tokens)
        k = self.make_k(tokens)
        scores = q @ k.mT
        scores /= q.shape[-1] ** 0.5
        # Taking away the largest score keeps exp from overflowing.
        scores = torch.exp(scores - scores.max(dim=-1, keepdim=True).values)
        return (scores / scores.sum(dim=-1, keepdim=True)) @ self.make_v(tokens)


class EncoderStep(nn.Module):
    def __init__(self, hidden, head, mlp_hidden):
        super().__init__()
        self.first_norm = nn.LayerNorm(hidden, eps=1e-6)
        self.all_heads = nn.ModuleList([OneHead(hidden, hidden // head) for _ in range(head)])
        self.combine = nn.Linear(hidden, hidden)
        self.second_norm = nn.LayerNorm(hidden, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(hidden, mlp_hidden), nn.GELU(), nn.Linear(mlp_hidden, hidden))

    def forward(self, tokens):
        normed = self.first_norm(tokens)
        middle = self.combine(torch.cat([one(normed) for one in self.all_heads], dim=-1))
        # The sum goes into the branch's tensor, because the norm needs `tokens` unchanged for its gradient.
        middle += tokens
        result = self.mlp(self.second_norm(middle))
        result += middle
        return result


class MyVisionTransformer(nn.Module):
    def __init__(self, chw=(1, 12, 12), n_patches=3, hidden=16, num_encoders=2, head=2, mlp_hidden=24, out_d=10):
        super().__init__()
        assert chw[1] == chw[2], "pictures must be square"
        assert chw[1] % n_patches == 0, "n_patches is the number of patches along one side"
        assert hidden % head == 0
        self.chw = tuple(chw)
        self.n_patches = n_patches
        self.to_token = nn.Linear(chw[0] * (chw[1] // n_patches) ** 2, hidden)
        self.class_token = nn.Parameter(torch.rand(1, hidden))
        self.places = nn.Parameter(torch.rand(n_patches**2 + 1, hidden))
        self.steps = nn.ModuleList([EncoderStep(hidden, head, mlp_hidden) for _ in range(num_encoders)])
        self.last_norm = nn.LayerNorm(hidden, eps=1e-6)
        self.to_class = nn.Linear(hidden, out_d)

    def forward(self, pictures):
        assert tuple(pictures.shape[1:]) == self.chw
        tokens = self.to_token(cut_up(pictures, self.n_patches))
        tokens += self.places[1:]
        start = self.class_token + self.places[0]
        tokens = torch.stack([torch.vstack([start, one_picture]) for one_picture in tokens])
        for step in self.steps:
            tokens = step(tokens)
        return self.to_class(self.last_norm(tokens)[:, 0])
