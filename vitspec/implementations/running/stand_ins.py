"""Build a large model in little time and memory, for a run that asks only whether it works."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LEAST = 2**16  # elements. Smaller tensors cost nothing, and are as the constructor makes them


class StandIns(TorchFunctionMode):
    """Large matrices of one shape share one tensor, and what is done to initialise them is left out.

    That tensor is random, or with `hollow` never written, so that a model of any size takes no memory.
    """

    def __init__(self, hollow: bool = False) -> None:
        super().__init__()
        self.hollow = hollow
        self.shared: dict[tuple[object, ...], Tensor] = {}
        self.addresses: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        fills = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if fills and type(first) in (Tensor, torch.nn.Parameter) and first.data_ptr() in self.addresses:
            return first
        if func is not torch.empty:
            return func(*args, **kwargs)
        asked = func(*args, **kwargs | {"device": "meta"})
        if asked.ndim < 2 or asked.numel() < _LEAST or not asked.is_floating_point():
            return func(*args, **kwargs)
        key = asked.shape, asked.dtype, kwargs.get("device")
        if key not in self.shared:
            if self.hollow:
                shared = torch.empty_like(asked, device=kwargs.get("device") or "cpu")
            else:
                bound = (asked.numel() / len(asked)) ** -0.5
                shared = func(*args, **kwargs).detach().uniform_(-bound, bound)
            self.shared[key] = shared
            self.addresses.add(shared.data_ptr())
        return self.shared[key].detach().requires_grad_(asked.requires_grad)
