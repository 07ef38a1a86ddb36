"""What a graph's constants were before they were stored: the number that was rounded, or a formula's table."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

# Of the activations: GELU in its three forms, and the hard ones.
_NAMED = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702, 1 / 6, math.pi, 2 * math.pi)
_LARGEST_RADICAND = 4096


@cache
def unrounded(value: float, dtype: torch.dtype) -> float:
    """The simplest number that `dtype` stores as `value`, such as 1e-6 or 48**-0.5; failing that, `value`.

    A graph holds sqrt(2) as 1.4142135, which would make its GELU another function than its source's in float64.
    """
    if dtype is torch.float64 or not math.isfinite(value) or value.is_integer():
        return value
    info, size = torch.finfo(dtype), abs(value)
    step = info.eps * max(2.0 ** math.floor(math.log2(size)), info.tiny)
    found = next((one for one, steps in _candidates(size) if abs(one - size) <= steps * step), size)
    return math.copysign(found, value)


def _candidates(size: float) -> Iterator[tuple[float, float]]:
    """Each with the steps of the dtype by which it may be off. An exporter rounds a fourth root several times."""
    yield from ((one, 0.5) for one in (float(f"{size:.1g}"), *_NAMED))
    for power, steps in ((-1, 0.5), (-2, 1), (2, 1), (-4, 1.5)) if 1e-4 < size < 1e2 else ():
        if 1 < (whole := round(size**power)) <= _LARGEST_RADICAND:
            yield whole ** (1 / power), steps
    yield from ((float(f"{size:.{digits}g}"), 0.5) for digits in range(2, 6))


def is_whole_numbers(tensor: Tensor) -> bool:
    """Whole numbers that differ, as signs, coordinates and permutations are."""
    return bool(tensor.min() != tensor.max()) and bool((tensor == tensor.round()).all())


def is_computed(table: Tensor) -> bool:
    """Sines and cosines give rows of one length, or many entries of 1. Training leaves no two rows exactly alike."""
    rows = table.detach().double().reshape(-1, table.shape[-1] if table.ndim else 1)
    if rows.min() == rows.max():
        return False
    has_one_length = (rows.square().sum(1) - rows.shape[1] / 2).abs().lt(1e-2).sum() > len(rows) / 2
    has_ones = int((rows == 1).sum()) >= max(rows.shape[1] // 4, 1)
    return bool(has_one_length) or has_ones or len(rows.unique(dim=0)) < len(rows)
