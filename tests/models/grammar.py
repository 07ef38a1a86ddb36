"""Random cores from a grammar of element-wise functions, products and sums over tokens, each in two packings.

An expression is a role's number, or a tuple of an operator's name and its operands. Each role is a projection of the
tokens, laid out as [batch, heads, tokens, size].
"""

import random

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import nn

from tests.models.editable import Net

# Each operator in two spellings.
UNARY = {
    "tanh": (torch.tanh, lambda x: 2 * torch.sigmoid(2 * x) - 1),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + torch.exp(-x))),
    "softplus": (F.softplus, lambda x: torch.logaddexp(x, x.new_zeros(()))),
    "cos": (torch.cos, lambda x: 1 - 2 * torch.sin(x / 2) ** 2),
    "silu": (F.silu, lambda x: x * torch.sigmoid(x)),
}
BINARY = {
    "plus": (torch.add, lambda x, y: y + x),
    "minus": (torch.sub, lambda x, y: -y + x),
    "times": (torch.mul, lambda x, y: y * x),
}
OVER_TOKENS = {
    "mean": (lambda x: x.mean(2, keepdim=True).expand_as(x), lambda x: x.sum(2, True) / x.shape[2] + 0 * x),
    "pooled": (
        lambda x: (x.softmax(2) * x).sum(2, True).expand_as(x),
        lambda x: (x * x.softmax(2)).sum(2, True) + 0 * x,
    ),
}
PRODUCTS = {
    "tokens first": (
        lambda q, k, v: q @ (k.mT @ v) / k.shape[2],
        lambda q, k, v: einsum(q, k, v, "b h i d, b h j d, b h j e -> b h i e") / k.shape[2],
    ),
    "pairs first": (
        lambda q, k, v: (q @ k.mT).tanh() @ v,
        lambda q, k, v: (v.mT @ (k @ q.mT).tanh()).mT,
    ),
    "features": (
        lambda q, k, v: ((q.mT @ k).softmax(-1) @ v.mT).mT,
        lambda q, k, v: v @ (k.mT @ q).softmax(-2),
    ),
}
OPERATORS = UNARY | BINARY | OVER_TOKENS | PRODUCTS


def random_expression(seed):
    """Return an expression that mixes tokens, and how many roles it has."""
    draw, roles = random.Random(seed), []

    def leaf():
        roles.append(len(roles))
        return draw.choice(list(UNARY)), roles[-1]

    def grown(depth):
        if depth == 0 or draw.random() < 0.4:
            return leaf()
        if draw.random() < 0.4:
            return draw.choice(list(UNARY)), grown(depth - 1)
        return draw.choice(list(BINARY)), grown(depth - 1), grown(depth - 1)

    if draw.random() < 0.6:
        mixed = draw.choice(list(PRODUCTS)), grown(1), grown(1), grown(1)
    else:
        mixed = draw.choice(list(OVER_TOKENS)), grown(2)
    return (draw.choice(list(BINARY)), mixed, grown(1)), len(roles)


def with_one_change(expression, seed):
    """Replace one operator by another that takes as many operands."""
    draw = random.Random(seed)

    def places(inner, path=()):
        if isinstance(inner, tuple):
            yield path
            for number, operand in enumerate(inner[1:], 1):
                yield from places(operand, (*path, number))

    def changed(inner, path):
        if path:
            return (*inner[: path[0]], changed(inner[path[0]], path[1:]), *inner[path[0] + 1 :])
        (table,) = [table for table in (UNARY, BINARY, OVER_TOKENS, PRODUCTS) if inner[0] in table]
        return draw.choice([name for name in table if name != inner[0]]), *inner[1:]

    return changed(expression, draw.choice(list(places(expression))))


def evaluated(expression, roles, spelling):
    if isinstance(expression, int):
        return roles[expression]
    name, *operands = expression
    return OPERATORS[name][spelling](*(evaluated(operand, roles, spelling) for operand in operands))


class Packed(nn.Module):
    """One matrix holds all the roles, one after the other."""

    def __init__(self, expression, roles, dim, heads):
        super().__init__()
        self.expression, self.roles, self.heads = expression, roles, heads
        self.into, self.out = nn.Linear(dim, roles * dim), nn.Linear(dim, dim)

    def forward(self, x):
        roles = rearrange(self.into(x), "b t (r h d) -> r b h t d", r=self.roles, h=self.heads)
        return self.out(rearrange(evaluated(self.expression, roles, 0), "b h t d -> b t (h d)"))


class Apart(nn.Module):
    """Each role has a matrix, the last first. The heads are interleaved, and each has its features in a drawn order."""

    def __init__(self, expression, roles, dim, heads):
        super().__init__()
        self.expression, self.heads = expression, heads
        self.layers, self.back = nn.ModuleList(nn.Linear(dim, dim) for _ in range(roles)), nn.Linear(dim, dim)
        self.orders = [random.Random(role).sample(range(dim), dim) for role in range(roles)]

    def forward(self, x):
        projected = [layer(x)[..., order] for layer, order in zip(self.layers, self.orders, strict=True)]
        roles = [rearrange(role, "b t (d h) -> b h t d", h=self.heads) for role in reversed(projected)]
        return self.back(rearrange(evaluated(self.expression, roles, 1), "b h t d -> b t (d h)"))


def model_with(packing, expression, roles, dim=12, heads=3, depth=2, image_size=8):
    model = Net(image_size, patch_size=4, dim=dim, depth=depth, heads=heads, num_classes=5)
    for layer in model.layers:
        layer.mixer = packing(expression, roles, dim, heads)
    return model.eval()
