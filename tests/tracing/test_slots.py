"""The proof that images are kept apart must fail for every way of mixing them, since it spares the numeric check."""

import pytest
import torch
import torch.nn.functional as F

from vitspec.numerics import noise
from vitspec.tracing.slots import keeps_images_apart

WEIGHT = torch.ones(4, 4, dtype=torch.float64)
KERNEL = torch.ones(2, 2, 1, 1, dtype=torch.float64)
FIRST = torch.zeros(2, dtype=torch.long)

# Each is of x [2, 2, 4, 4].
APART = {
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "fused attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "a linear layer on all rows": lambda x: F.linear(x.reshape(-1, 4), WEIGHT, WEIGHT[0]),
    "the batch axis second": lambda x: F.layer_norm(x.transpose(0, 1), (4,)).mean(0),
    "a convolution": lambda x: F.conv2d(x, KERNEL),
    "a token joined": lambda x: torch.cat([WEIGHT.expand(2, 1, 4, 4), x], 1).sum(1),
}
MIXED = {
    "a mean": lambda x: x - x.mean(0),
    "a mean of all": lambda x: x - x.mean(),
    "a softmax": lambda x: x.softmax(0),
    "a roll": lambda x: x + x.roll(1, 0),
    "the first image": lambda x: x * x[:1],
    "a norm": lambda x: F.layer_norm(x.permute(1, 2, 3, 0), (2,)),
    "a norm over all": lambda x: F.layer_norm(x, x.shape),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "a product of images": lambda x: x.flatten(1) @ x.flatten(1).T,
    "a product over images": lambda x: x.flatten(1).T @ WEIGHT[:2],
    "a product with another's rows": lambda x: x @ x.flip(0),
    "a convolution over images": lambda x: F.conv2d(x.transpose(0, 1), KERNEL),
    "a pooling over images": lambda x: F.avg_pool2d(x.permute(1, 2, 3, 0), 2),
    "a running sum": lambda x: x.cumsum(0),
    "sums by index": lambda x: torch.zeros_like(x).index_put((FIRST,), x, accumulate=True),
    "another's order": lambda x: x.gather(-1, x.flip(0).argsort(-1)),
    "another's mask": lambda x: x.masked_fill(x.flip(0) > 0, 0),
    "a write through a view": lambda x: (x[0].add_(x[1]), x)[1],
}


def is_proved(traced, function):
    trace = traced(function, noise((2, 2, 4, 4)), split=False)
    return keeps_images_apart(trace, trace.outputs.values())


@pytest.mark.parametrize("name", APART)
def test_usual_layers_are_proved(name, traced):
    assert is_proved(traced, APART[name])


@pytest.mark.parametrize("name", MIXED)
def test_nothing_that_mixes_is_proved(name, traced):
    assert not is_proved(traced, MIXED[name])
