"""A ViT with a switch for each rewrite that is made for inference, and the folds of its weights that go with them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, DEPTH, PATCHES = 24, 3, 3, 16
SCALE = (WIDTH // HEADS) ** -0.5
MEAN, DEVIATION = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.25, 0.3])


class Doubled(nn.Module):
    """Twice a GELU, whose half is in the next layer. It is no known activation."""

    def forward(self, x):
        return x * (1 + torch.erf(x * 0.5**0.5))


def make_norm(affine, eps, rms):
    return (nn.RMSNorm if rms else nn.LayerNorm)(WIDTH, eps, elementwise_affine=affine)


class Block(nn.Module):
    def __init__(self, norm, gains, scale, biases, tokens):
        super().__init__()
        self.before_attention, self.before_mlp, self.scale = norm(), norm(), scale
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, name in biases) for name in "qkv")
        self.out, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.gains = nn.Parameter(torch.ones(2, WIDTH)) if gains else (1, 1)
        self.table = nn.Parameter(torch.zeros(HEADS, tokens, tokens)) if tokens else None
        self.activation = nn.GELU()

    def forward(self, x, queries=None, keys=None, visible=None):
        normed = self.before_attention(x)
        q, k, v = (one(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for one in (self.q, self.k, self.v))
        logits = q[:, :, :queries] @ k[:, :, :keys].mT * self.scale
        logits = logits if self.table is None else logits + self.table[:, :queries]
        logits = logits if visible is None else logits.masked_fill(~visible, -torch.inf)
        mixed = (logits.softmax(-1) @ v[:, :, :keys]).transpose(1, 2).flatten(2)
        x = x[:, :queries] + self.gains[0] * self.out(mixed)
        return x + self.gains[1] * self.down(self.activation(self.up(self.before_mlp(x))))


class Net(nn.Module):
    def __init__(
        self,
        *,
        affine=True,
        eps=1e-6,
        rms=False,
        gains=True,
        scale=SCALE,
        biases="qkv",
        scales_pixels=True,
        prefix=1,
        has_table=False,
        last_queries=None,
        last_keys=None,
        padding=0,
        masked_blocks=DEPTH,
        smooths=False,
    ):
        super().__init__()

        def norm():
            return make_norm(affine, eps, rms)

        self.cut, self.scales_pixels, self.smooths = nn.Conv2d(3, WIDTH, 4, 4), scales_pixels, smooths
        self.prefix = nn.Parameter(torch.zeros(1, prefix, WIDTH))
        self.places = nn.Parameter(torch.zeros(1, prefix + PATCHES, WIDTH))
        tokens = (prefix + PATCHES) * has_table
        self.blocks = nn.ModuleList(Block(norm, gains, scale, biases, tokens) for _ in range(DEPTH))
        self.norm, self.head = norm(), nn.Linear(WIDTH, 5)
        self.last, self.padding, self.masked_blocks = (last_queries, last_keys), padding, masked_blocks

    def forward(self, images):
        if self.scales_pixels:
            images = (images - MEAN.view(3, 1, 1)) / DEVIATION.view(3, 1, 1)
        x = self.cut(images).flatten(2).mT
        x = x + x.cumsum(1).sin() / 8 if self.smooths else x  # which is no known part
        x = torch.cat([self.prefix.expand(len(x), -1, -1), x], 1) + self.places
        visible = torch.arange(x.shape[1] + self.padding) < x.shape[1]
        x = F.pad(x, (0, 0, 0, self.padding)) if self.padding else x
        for number, block in enumerate(self.blocks):
            mask = visible if self.padding and number < self.masked_blocks else None
            x = block(x, *(self.last if number == DEPTH - 1 else ()), visible=mask)
        return self.head(self.norm(x)[:, 0])


def fold_norm(w, norm, layers):
    for layer in layers:
        w[f"{layer}.bias"] = w[f"{layer}.bias"] + w[f"{layer}.weight"] @ w[f"{norm}.bias"]
        w[f"{layer}.weight"] = w[f"{layer}.weight"] * w[f"{norm}.weight"]
    w[f"{norm}.weight"], w[f"{norm}.bias"] = torch.ones(WIDTH), torch.zeros(WIDTH)


def norms(w):
    for block in blocks():
        fold_norm(w, f"{block}.before_attention", [f"{block}.{name}" for name in "qkv"])
        fold_norm(w, f"{block}.before_mlp", [f"{block}.up"])
    fold_norm(w, "norm", ["head"])


def gains(w):
    for block in blocks():
        for gain, layer in zip(w[f"{block}.gains"], (f"{block}.out", f"{block}.down"), strict=True):
            w[f"{layer}.weight"], w[f"{layer}.bias"] = w[f"{layer}.weight"] * gain[:, None], w[f"{layer}.bias"] * gain


def scale_into(names):
    def fold(w):
        for key in (f"{block}.{name}.{kind}" for block in blocks() for name in names for kind in ("weight", "bias")):
            w[key] = w[key] * SCALE ** (1 / len(names))

    return fold


def value_biases(w):
    for block in blocks():
        w[f"{block}.out.bias"] = w[f"{block}.out.bias"] + w[f"{block}.out.weight"] @ w[f"{block}.v.bias"]


def pixels(w):
    w["cut.weight"] = w["cut.weight"] / DEVIATION.view(3, 1, 1)
    w["cut.bias"] = w["cut.bias"] - w["cut.weight"].sum((2, 3)) @ MEAN


def patch_bias(w):
    w["places"] = w["places"] + F.pad(w["cut.bias"].expand(PATCHES, -1), (0, 0, w["prefix"].shape[1], 0))
    w["cut.bias"] = torch.zeros(WIDTH)


def centring(w):
    """All that is added to the stream gets a mean of 0, so that an RMSNorm does what a LayerNorm did."""
    layers = ["cut", *(f"{block}.{name}" for block in blocks() for name in ("out", "down"))]
    for key in (f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")):
        w[key] = w[key] - w[key].mean(0, keepdim=True)
    for key in ("prefix", "places"):
        w[key] = w[key] - w[key].mean(-1, keepdim=True)


def blocks():
    return [f"blocks.{number}" for number in range(DEPTH)]
