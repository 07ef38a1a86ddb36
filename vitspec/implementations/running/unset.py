"""Find the tensors that a constructor allocates and never fills, as `nn.Parameter(torch.empty(...))` does.

Such memory holds anything, and often harmless zeros. So a model is built with all fresh memory set to NaN. If NaN is
left in it, it is built again with zeros, which tells unset memory from a NaN that the constructor has put there.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.locations import innermost
from vitspec.naming import enclosing
from vitspec.results import Location
from vitspec.torch_private import Mode, Operator, base_name, storage_id, unwinding

_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_INITIALISERS = ("init_weights", "reset_parameters")  # by which a caller finishes a model that was built on `meta`


@dataclass(frozen=True, eq=False)
class Unset:
    """A tensor that its constructor left wholly or partly unfilled."""

    tensor: Tensor
    gaps: Tensor  # which of its elements
    location: Location | None  # the line that allocates it
    filled_by: str | None  # the model's own method that sets it, if there is one


@contextmanager
def fresh_memory_as_nan() -> Iterator[None]:
    """Have torch's deterministic mode fill new tensors with NaN, which is free. Use it inside `guarded`."""
    torch.set_deterministic_debug_mode("warn")
    yield


class FreshMemoryAsZeros(Mode):
    """Fills new tensors with zeros, and notes the line that allocates each."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[int, Location | None] = {}  # by storage

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if base_name(op) in _ALLOCATING and result.is_floating_point() and result.layout is torch.strided:
            self.lines[storage_id(result.zero_())] = innermost(walk_stack(sys._getframe()))
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        with unwinding(), self:
            yield


def holding_nan(model: nn.Module) -> dict[str, Tensor]:
    """Return, by name, the parameters and buffers that hold a NaN."""
    found = {}
    has_nan: dict[tuple[int, int], bool] = {}
    for name, tensor in _tensors(model).items():
        if is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided or not tensor.numel():
            continue
        if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            continue
        memory = tensor.data_ptr(), tensor.numel()  # stand-ins share theirs
        if memory not in has_nan:
            has_nan[memory] = bool(tensor.detach().max().isnan())
        if has_nan[memory]:
            found[name] = tensor
    return found


def settle(
    marked: nn.Module,
    zeroed: nn.Module,
    lines: dict[int, Location | None],
    guard: Callable[[], AbstractContextManager[None]],
) -> tuple[Unset, ...]:
    """List what is unset in `zeroed`, and fill it where the model has a method for that.

    `marked` is the same model, built on NaN. The methods are called on that one, and only the missing numbers are
    taken from it, since they may also overwrite weights that a factory has loaded.
    """
    gaps = {name: tensor.isnan() for name, tensor in holding_nan(marked).items()}
    tensors, own_nan = _tensors(zeroed), holding_nan(zeroed)
    names = [name for name in gaps if name in tensors and name not in own_nan]
    filled_by: dict[str, str] = {}
    for label, initialise in _initialisers(marked, names):
        if filled_by.keys() >= set(names):
            break
        with guard(), torch.no_grad():
            initialise()
        left, now = holding_nan(marked), _tensors(marked)
        for name in gaps.keys() & now.keys() & tensors.keys():
            if name in left or name in filled_by:
                continue
            tensors[name].detach().copy_(torch.where(gaps[name], now[name], tensors[name]).detach())
            filled_by[name] = label
    return tuple(
        Unset(tensors[name], gaps[name], lines.get(storage_id(tensors[name])), filled_by.get(name)) for name in names
    )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _initialisers(model: nn.Module, names: list[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield the methods without arguments that may set these tensors, from the outermost module inwards."""
    modules = dict(model.named_modules())
    owners = [""]
    for name in names:
        owners += [path for path in enclosing(name) if path in modules]
    for path in dict.fromkeys(owners):
        for name in _INITIALISERS:
            method = getattr(modules[path], name, None)
            if inspect.ismethod(method) and _needs_no_argument(method):
                yield f"{type(modules[path]).__name__}.{name}()", method


def _needs_no_argument(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
