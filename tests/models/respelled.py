"""The editable ViT, with some of its steps computed in other ways."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.editable import Net

RANK = 3


class Adapted(nn.Module):
    """A linear layer with two small matrices beside it, which `idiom` applies."""

    def __init__(self, base, idiom):
        super().__init__()
        self.base, self.idiom = base, idiom
        outputs, inputs = base.weight.shape
        self.a, self.b = nn.Parameter(torch.randn(RANK, inputs)), nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x):
        return self.idiom(self.base, x, self.a, self.b)


def like_peft(base, x, a, b):
    return base(x) + F.linear(F.linear(F.dropout(x.to(a.dtype), 0.1, False), a), b) * 2.0


def like_loralib(base, x, a, b):
    result = base(x)
    result += (x @ a.T @ b.T) * 0.5
    return result


def by_slices(base, x, a, b):
    result, third = base(x), len(b) // 3
    result[..., :third] += x @ a.T @ b[:third].T
    result[..., -third:] += x @ a.T @ b[third:].view(2, third, -1).sum(0).T
    return result


def by_cat(base, x, a, b):
    first, _, last = (x @ a.T @ b.T).chunk(3, -1)
    return base(x) + torch.cat([first, torch.zeros_like(first), last], -1)


def by_grouped_convolution(base, x, a, b):
    update = F.conv1d(F.linear(x, a).mT, b[:, :1, None], groups=RANK).mT
    return base(x) + update


def in_heads(base, x, a, b):
    def split(y):
        return y.unflatten(-1, (2, -1)).transpose(0, -2)

    return (split(base(x)) + split(x @ a.T @ b.T)).transpose(0, -2).flatten(-2)


ON_ANY_LAYER = {
    "peft": like_peft,
    "loralib": like_loralib,
    "einsum, first": lambda base, x, a, b: torch.einsum("...i,ri,or->...o", x, a, b) / 4 + base(x),
    "before the bias": lambda base, x, a, b: x @ base.weight.T + (3 * x) @ a.T @ b.T + base.bias,
    "multiplied first": lambda base, x, a, b: torch.add(base(x), x @ (b @ a).T, alpha=0.3),
    "two adapters": lambda base, x, a, b: base(x) + x @ a[:1].T @ b[:, :1].T - x @ a[1:].T @ b[:, 1:].T,
    "a learned gain": lambda base, x, a, b: base(x) + (x @ a.T * a[:, 0]) @ b.T,
    "after a view into heads": in_heads,
}
ON_FUSED_QKV = {"slices": by_slices, "cat": by_cat, "grouped convolution": by_grouped_convolution}
NO_LORA = {
    "an activation between": lambda base, x, a, b: base(x) + (x @ a.T).relu() @ b.T,
    "the first token alone": lambda base, x, a, b: base(x) + x[:, :1] @ a.T @ b.T,
    "other tokens": lambda base, x, a, b: base(x) + x.flip(1) @ a.T @ b.T,
    "a result that is also read before": lambda base, x, a, b: ((y := base(x)) + x @ a.T @ b.T) * y,
}


def adapted(idiom, everywhere=True, frozen=False, **sizes):
    net = Net(**sizes).requires_grad_(not frozen)
    for layer in net.layers:
        layer.mixer.qkv = Adapted(layer.mixer.qkv, idiom)
        if everywhere:
            layer.mixer.out, layer.up = Adapted(layer.mixer.out, idiom), Adapted(layer.up, idiom)
            layer.down = Adapted(layer.down, idiom)
    if everywhere:
        net.head = Adapted(net.head, idiom)
    return net
