"""A notebook's ViT: one plain dict of settings, mean pooling, ReLU, dropout, and attention maps kept for plots."""

import math

import torch
from torch import nn

hparams = {
    "image_size": 12,
    "patch_size": 3,
    "channels": 1,
    "emb_dim": 32,
    "n_blocks": 3,
    "heads": 4,
    "forward_expansion": 2,
    "dropout": 0.1,
    "num_classes": 10,
    "lr": 3e-4,
    "batch_size": 64,
}


class Attention(nn.Module):
    def __init__(self, hp):
        super().__init__()
        assert hp["emb_dim"] % hp["heads"] == 0
        self.heads = hp["heads"]
        self.queries = nn.Linear(hp["emb_dim"], hp["emb_dim"], bias=False)
        self.keys = nn.Linear(hp["emb_dim"], hp["emb_dim"], bias=False)
        self.values = nn.Linear(hp["emb_dim"], hp["emb_dim"], bias=False)
        self.unify = nn.Linear(hp["emb_dim"], hp["emb_dim"])
        self.last_map = None

    def forward(self, x):
        b, t, e = x.shape
        q = self.queries(x).view(b, t, self.heads, -1).permute(0, 2, 1, 3)
        k = self.keys(x).view(b, t, self.heads, -1).permute(0, 2, 3, 1)
        v = self.values(x).view(b, t, self.heads, -1).permute(0, 2, 1, 3)
        # Kept with its graph attached, which makes the model impossible to deepcopy after a forward pass.
        self.last_map = torch.softmax(torch.matmul(q, k) / math.sqrt(e // self.heads), dim=3)
        return self.unify(torch.matmul(self.last_map, v).permute(0, 2, 1, 3).reshape(b, t, e))


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Net(nn.Module):
    def __init__(self, hp=hparams):
        super().__init__()
        assert hp["image_size"] % hp["patch_size"] == 0
        self.hp = hp
        e, wide = hp["emb_dim"], hp["emb_dim"] * hp["forward_expansion"]
        self.embed = nn.Conv2d(hp["channels"], e, hp["patch_size"], hp["patch_size"])
        side = hp["image_size"] // hp["patch_size"]
        self.where = nn.Parameter(0.1 * torch.randn(1, e, side, side))
        body = []
        for _ in range(hp["n_blocks"]):
            body.append(Skip(nn.LayerNorm(e), Attention(hp), nn.Dropout(hp.get("dropout", 0.0))))
            body.append(Skip(nn.LayerNorm(e), nn.Linear(e, wide), nn.ReLU(inplace=True), nn.Linear(wide, e)))
        self.body = nn.Sequential(*body)
        self.out = nn.Sequential(nn.LayerNorm(e), nn.Linear(e, hp["num_classes"]))

    def forward(self, x):
        assert x.shape[2] == x.shape[3] == self.hp["image_size"]
        x = (self.embed(x) + self.where).flatten(2).transpose(1, 2)
        return self.out(self.body(x).mean(dim=1))
