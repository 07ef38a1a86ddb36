"""How far apart two tensors, two sets of outputs or two functions are."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vitspec.tolerances import EXACT

Outputs = dict[str, Tensor]
Result = Tensor | Mapping[str, Tensor]


def noise(shape: Sequence[int], seed: int = 0) -> Tensor:
    """Draw normal noise in float64, in numbers that float32 holds exactly."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), dtype=torch.float32).double()


def largest(tensor: Tensor) -> float:
    """Return the largest size of any element: NaN if one is NaN, and 0 if there are none."""
    if not tensor.numel():
        return 0.0
    real = tensor.abs() if tensor.is_complex() else tensor.detach()
    low, high = real.aminmax()  # reading the two ends makes no copy
    return max(-float(low), float(high))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference, as a share of the largest expected element. A NaN is infinitely far off."""
    if not expected.numel():
        return 0.0
    return as_share(largest(actual - expected), largest(expected))


def as_share(difference: float, scale: float) -> float:
    """Divide a difference by the size of what was expected, so that a NaN exceeds every tolerance."""
    share = difference / max(scale, 1e-300)
    return math.inf if math.isnan(share) else share


def same(actual: Tensor, expected: Tensor, tolerance: float = EXACT) -> bool:
    """Tell whether two tensors have one shape, and differ by no more than the tolerance."""
    return actual.shape == expected.shape and relative_error(actual, expected) <= tolerance


def distance(actual: Result, expected: Result) -> float:
    """Return the relative error of a tensor, or the worst among named ones.

    A tensor that is missing, or that has another shape, is infinitely far off. Further names in `actual` do not count.
    """
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        if actual.shape != expected.shape:
            return math.inf
        if actual.is_complex() or expected.is_complex():
            return relative_error(actual, expected)
        return relative_error(actual.double(), expected.double())
    if isinstance(actual, Tensor) or isinstance(expected, Tensor) or not expected.keys() <= actual.keys():
        return math.inf
    return max((distance(actual[name], expected[name]) for name in expected), default=0.0)


@torch.no_grad()
def compare(actual: Callable[..., Result], expected: Callable[..., Result], *inputs: Tensor) -> float:
    """Give two functions the same inputs, and return the `distance` between their results."""
    return distance(actual(*inputs), expected(*inputs))


def rms_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Return the worst relative error of any output as a root mean square, which luck moves less than a maximum.

    It is for rounding in low precision, where one error is held against another.
    """
    errors = []
    for name, exact in expected.items():
        errors.append(as_share(float((actual[name].cpu().double() - exact).norm()), float(exact.norm())))
    return max(errors)
