"""The numbers that another framework hands over: NumPy's arrays as tensors, and what they were before being stored."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WITHOUT_KERNELS = ("uint16", "uint32", "uint64")  # torch has these types, but can compute little in them

# The constants of the activations: GELU in its three forms, and the hard ones.
_NAMED = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702, 1 / 6, math.pi, 2 * math.pi)
# A scale is a root of a whole number. Each power has the steps of the dtype by which its root may be off, since an
# exporter rounds a fourth root several times.
_ROOTS = {-1: 0.5, -2: 1.0, 2: 1.0, -4: 1.5}
_LARGEST_RADICAND = 4096


def torch_dtype(dtype: Any) -> torch.dtype:
    """Return the dtype in which torch holds the numbers of a NumPy dtype."""
    name = np.dtype(dtype).name
    if name in _WITHOUT_KERNELS:
        return torch.int64
    return getattr(torch, name)


def as_tensor(array: Any) -> Tensor:
    """Copy an array into a contiguous tensor."""
    array = np.asarray(array)
    if array.dtype.name == "bfloat16":  # which torch cannot take from NumPy
        return torch.from_numpy(array.astype(np.float32, order="C")).bfloat16()
    if array.dtype.name in _WITHOUT_KERNELS:
        return torch.from_numpy(array.astype(np.int64, order="C"))
    return torch.from_numpy(array.astype(array.dtype, order="C"))


def as_array(tensor: Tensor, dtype: Any) -> np.ndarray:
    """Return a tensor's values as an array of this dtype, which may share the tensor's memory."""
    tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy().astype(dtype, copy=False)


def in_float64(tensor: Tensor) -> Tensor:
    """Cast floats to float64, and leave indices and masks as they are."""
    if tensor.is_floating_point():
        return tensor.double()
    return tensor


def widened_constant(tensor: Tensor) -> Tensor:
    """Return a graph's constant for a run in float64. A single float becomes the number that it was rounded from."""
    if tensor.is_floating_point() and tensor.numel() == 1:
        return torch.full(tensor.shape, unrounded(tensor.item(), tensor.dtype), dtype=torch.float64)
    return in_float64(tensor)


@cache
def unrounded(value: float, dtype: torch.dtype) -> float:
    """Return the simplest number that `dtype` stores as `value`, such as 1e-6 or 48**-0.5, or else `value` itself.

    A graph holds sqrt(2) as 1.4142135, which would make its GELU another function than its source's in float64.
    """
    if dtype is torch.float64 or not math.isfinite(value) or value.is_integer():
        return value
    info = torch.finfo(dtype)
    size = abs(value)
    step = info.eps * max(2.0 ** math.floor(math.log2(size)), info.tiny)
    for candidate, steps in _simple_numbers_near(size):
        if abs(candidate - size) <= steps * step:
            return math.copysign(candidate, value)
    return value


def _simple_numbers_near(size: float) -> Iterator[tuple[float, float]]:
    """Yield what `size` may stand for, the simplest first, each with the steps of the dtype by which it may be off."""
    yield float(f"{size:.1g}"), 0.5
    for constant in _NAMED:
        yield constant, 0.5
    if 1e-4 < size < 1e2:
        for power, steps in _ROOTS.items():
            radicand = round(size**power)
            if 1 < radicand <= _LARGEST_RADICAND:
                yield radicand ** (1 / power), steps
    for digits in range(2, 6):
        yield float(f"{size:.{digits}g}"), 0.5


def is_uniform(tensor: Tensor) -> bool:
    """Return whether a tensor is one number throughout."""
    return bool(tensor.min() == tensor.max())


def is_whole_numbers(tensor: Tensor) -> bool:
    """Return whether a tensor holds whole numbers that differ, as signs, coordinates and permutations do."""
    return not is_uniform(tensor) and bool((tensor == tensor.round()).all())


def has_equal_rows(rows: Tensor) -> bool:
    return len(rows.unique(dim=0)) < len(rows)


def is_computed(table: Tensor) -> bool:
    """Return whether a table looks as if a formula had made it, and not training.

    Sines and cosines give rows of one length, or many entries of 1. Training leaves no two rows exactly alike.
    """
    width = table.shape[-1] if table.ndim else 1
    rows = table.detach().double().reshape(-1, width)
    if is_uniform(rows):
        return False
    has_length_of_sines = (rows.square().sum(1) - width / 2).abs() < 1e-2
    if has_length_of_sines.sum() > len(rows) / 2:
        return True
    if (rows == 1).sum() >= max(width // 4, 1):
        return True
    return has_equal_rows(rows)
