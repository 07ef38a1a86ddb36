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
# The attribute in which a tensor keeps each kind of hook, and the method that adds one.
_TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


class Entangled(BaseException):
    """A copy has reached a tensor of the original. Not an Exception, so that the model's handlers let it through."""


class Copier(cloudpickle.Pickler):
    """Copies a model by pickling it in memory.

    `copy.deepcopy` would leave a hook or a lambda pointing at the original, and it refuses a model that holds a lock,
    an open file or a tensor with a history. Here, tensors and what cannot be copied stay out of the pickle. It holds
    their ids, and reading it back puts a stand-in in the place of each: a tensor's clone, or the shared object itself.
    """

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        # Both by the id of the original, which is kept so that its id is not reused.
        self._originals: dict[int, object] = {}
        self._stand_ins: dict[int, object] = {}

    def copy(self, model: nn.Module) -> nn.Module:
        self.dump(model)
        # They change the gradients, so they are part of the model; and they too may refer to it.
        self.dump(self._tensor_hooks())
        reader = _CopyReader(io.BytesIO(self._buffer.getvalue()), self._stand_ins)
        copied = reader.load()
        for tensor, register, hook in reader.load():
            requires_grad = tensor.requires_grad  # it may have been frozen since
            tensor.requires_grad_()
            getattr(tensor, register)(hook)
            tensor.requires_grad_(requires_grad)
        return copied

    def _tensor_hooks(self) -> list[tuple[Tensor, str, Any]]:
        """Return each hook on the tensors that have been met, with its tensor and the method that registers it."""
        found = []
        for tensor in self._originals.values():
            if not isinstance(tensor, Tensor) or is_lazy(tensor):
                continue
            for attribute, register in _TENSOR_HOOKS.items():
                hooks = getattr(tensor, attribute) or {}
                for hook in hooks.values():
                    found.append((tensor, register, hook))
        return found

    def originals_barred(self) -> TorchFunctionMode:
        """Return a mode in which an operator raises Entangled if it is given one of the tensors that were copied."""
        return _Barrier({key for key, original in self._originals.items() if isinstance(original, Tensor)})

    def persistent_id(self, item: Any) -> int | None:
        """Make a stand-in for an item and return its key, or return None to have the item pickled."""
        if id(item) in self._stand_ins:
            return id(item)
        stand_in: object
        if isinstance(item, Tensor):
            stand_in = _clone(item)
        elif isinstance(item, torch.jit.ScriptModule):
            stand_in = _clone_scripted(item)
        elif _is_shared(item):
            stand_in = item
        else:
            return None
        self._originals[id(item)] = item
        self._stand_ins[id(item)] = stand_in
        return id(item)

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, nn.Module):
            return super().reducer_override(item)
        try:
            return item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # as a parametrised layer does, since it could not be read back from a file
            return object.__new__, (type(item),), dict(vars(item)), None, None, _set_attributes


class _CopyReader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, stand_ins: dict[int, object]) -> None:
        super().__init__(file)
        self._stand_ins = stand_ins

    def persistent_load(self, key: int) -> object:
        return self._stand_ins[key]


class _Barrier(TorchFunctionMode):
    def __init__(self, barred: set[int]) -> None:
        super().__init__()
        self.barred = barred

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            items = argument if isinstance(argument, list | tuple) else [argument]
            if not self.barred.isdisjoint(map(id, items)):
                raise Entangled
        return func(*args, **kwargs)


def _set_attributes(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)


def _clone(tensor: Tensor) -> Tensor:
    """Return an ordinary copy of a tensor, even of one made under inference_mode, with no path back to the original."""
    clone: Tensor
    if is_lazy(tensor) or isinstance(tensor, nn.Parameter):
        clone = copy.deepcopy(tensor)
    else:
        clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if not tensor.is_leaf:  # nor must its copy be
        clone = clone.clone()
    vars(clone).update(vars(tensor))
    return clone


def _clone_scripted(module: nn.Module) -> nn.Module:
    with torch.no_grad():  # or its parameters would pass their gradients on to the original's
        clone = copy.deepcopy(module)
    for ours, theirs in zip(clone.parameters(), module.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return clone


def _is_shared(item: Any) -> bool:
    """Tell whether the copy is to hold this very item: code, or what has no copy, such as a lock or a file."""
    if type(item) in _PLAIN or isinstance(item, nn.Module):
        return False
    if isinstance(item, FunctionType):
        # A lambda or an inner function may refer to the model, and is copied together with what it refers to.
        if item.__closure__:
            return False
        is_lambda_or_inner = "<" in item.__qualname__
        return not (is_lambda_or_inner and is_users(item.__code__.co_filename))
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
