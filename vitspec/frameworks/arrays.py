"""Between NumPy's arrays, in which the other frameworks hand over their numbers, and tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_WITHOUT_KERNELS = ("uint16", "uint32", "uint64")


def torch_dtype(dtype: Any) -> torch.dtype:
    name = np.dtype(dtype).name
    return torch.int64 if name in _WITHOUT_KERNELS else getattr(torch, name)


def as_tensor(array: Any) -> Tensor:
    """A copy."""
    array = np.asarray(array)
    if array.dtype.name == "bfloat16":  # which torch cannot take from NumPy
        return torch.from_numpy(array.astype(np.float32, order="C")).bfloat16()
    return torch.from_numpy(array.astype(np.int64 if array.dtype.name in _WITHOUT_KERNELS else array.dtype, order="C"))


def as_array(tensor: Tensor, dtype: Any) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy().astype(dtype, copy=False)
