"""Build a large model in little time and memory, for a run that asks only whether it works."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LEAST = 2**16  # elements. Smaller tensors cost nothing, and are as the constructor makes them


class StandIns(TorchFunctionMode):
    """Large matrices of one shape share one random tensor, and what is done to initialise them is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.shared: dict[tuple[object, ...], Tensor] = {}
        self.addresses: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        fills = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if fills and type(first) in (Tensor, torch.nn.Parameter) and first.data_ptr() in self.addresses:
            return first
        result = func(*args, **kwargs)
        if func is not torch.empty or result.ndim < 2 or result.numel() < _LEAST or not result.is_floating_point():
            return result
        key = result.shape, result.dtype, result.device
        if key not in self.shared:
            bound = result[0].numel() ** -0.5
            self.shared[key] = result.detach().uniform_(-bound, bound)
            self.addresses.add(result.data_ptr())
        return self.shared[key].detach().requires_grad_(result.requires_grad)
