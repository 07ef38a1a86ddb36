"""Make a copy of the caller's built model to work on, so that nothing that vitspec does can reach theirs."""

import copy
import io
import pickle
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from vitspec.locations import is_users

_PLAIN = (str, bytes, int, float, bool, type(None), tuple, list, dict, set, frozenset, bytearray)
_TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


class Entangled(BaseException):
    """A copy has reached a tensor of the original. Not an Exception, so that the model's handlers let it through."""


class Copier(cloudpickle.Pickler):
    """Copies by pickling in memory. `copy.deepcopy` would leave a hook or a lambda pointing at the original, and it
    refuses a model that holds a lock, an open file or a tensor with a history."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._stand_ins: dict[int, tuple[object, object]] = {}  # the original is kept, so that its id is not reused

    def copy(self, model: nn.Module) -> nn.Module:
        self.dump(model)
        # They change the gradients, so they are part of the model; and they too may refer to it.
        hooks = [
            (tensor, register, hook)
            for tensor, _ in list(self._stand_ins.values())
            if isinstance(tensor, Tensor) and not is_lazy(tensor)
            for kept_in, register in _TENSOR_HOOKS.items()
            for hook in (getattr(tensor, kept_in) or {}).values()
        ]
        self.dump(hooks)
        reader = _Reader(io.BytesIO(self._buffer.getvalue()))
        reader.stand_ins = self._stand_ins
        model = reader.load()
        for tensor, register, hook in reader.load():
            requires_grad = tensor.requires_grad  # it may have been frozen since
            getattr(tensor.requires_grad_(), register)(hook)
            tensor.requires_grad_(requires_grad)
        return model

    def originals_barred(self) -> TorchFunctionMode:
        """While it is entered, an operator that is given one of the tensors that were copied raises Entangled."""
        return _Barrier({key for key, (original, _) in self._stand_ins.items() if isinstance(original, Tensor)})

    def persistent_id(self, item: Any) -> int | None:
        if id(item) not in self._stand_ins:
            if isinstance(item, Tensor):
                self._stand_ins[id(item)] = item, _clone(item)
            elif isinstance(item, torch.jit.ScriptModule):
                self._stand_ins[id(item)] = item, _clone_scripted(item)
            elif _is_shared(item):
                self._stand_ins[id(item)] = item, item
            else:
                return None
        return id(item)

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, nn.Module):
            return super().reducer_override(item)
        try:
            return item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # as a parametrised layer does, since it could not be read back from a file
            return object.__new__, (type(item),), dict(vars(item)), None, None, _set_attributes


class _Reader(pickle.Unpickler):
    stand_ins: dict[int, tuple[object, object]]

    def persistent_load(self, key: int) -> object:
        return self.stand_ins[key][1]


class _Barrier(TorchFunctionMode):
    def __init__(self, barred: set[int]) -> None:
        super().__init__()
        self.barred = barred

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            if not self.barred.isdisjoint(map(id, argument if isinstance(argument, list | tuple) else [argument])):
                raise Entangled
        return func(*args, **(kwargs or {}))


def _set_attributes(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)


def _clone(tensor: Tensor) -> Tensor:
    """An ordinary tensor, even of one that was made under inference_mode, and with no path back to the original."""
    clone: Tensor
    if is_lazy(tensor) or isinstance(tensor, nn.Parameter):
        clone = copy.deepcopy(tensor)
    else:
        clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    clone = clone if tensor.is_leaf else clone.clone()
    vars(clone).update(vars(tensor))
    return clone


def _clone_scripted(module: nn.Module) -> nn.Module:
    with torch.no_grad():  # or its parameters would pass their gradients on to the original's
        clone = copy.deepcopy(module)
    for ours, theirs in zip(clone.parameters(), module.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return clone


def _is_shared(item: Any) -> bool:
    """Code, and what has no copy: a lock, a file, a connection."""
    if type(item) in _PLAIN or isinstance(item, nn.Module):
        return False
    if isinstance(item, FunctionType):
        # A lambda or an inner function may refer to the model, and is copied together with what it refers to.
        return not item.__closure__ and not ("<" in item.__qualname__ and is_users(item.__code__.co_filename))
    # A bare object is a marker, known by its identity. A copy's finaliser would close what the original still uses.
    if isinstance(item, type | ModuleType) or type(item) is object or hasattr(type(item), "__del__"):
        return True
    if hasattr(type(item), "__getattr__"):  # a config or a proxy, which would answer pickle's questions in its own way
        return True
    if type(item) in Copier.dispatch_table:
        return False
    try:
        return isinstance(item.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)  # the name of a global
    except Exception:  # each kind of object refuses in its own way
        return True
