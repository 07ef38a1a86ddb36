"""What a worker and its parent say to each other, as pickles on a pipe."""

import math
import pickle
import sys
from dataclasses import dataclass
from functools import reduce
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor

from vitspec.errors import VitspecError

_READABLE_PACKAGES = {*sys.stdlib_module_names, "vitspec", "torch", "numpy", "cloudpickle"}
_OPERATOR_MODULES = ("torch._ops", "torch.ops")


@dataclass(frozen=True)
class Status:
    """What the worker is doing, and the limits that its parent is to hold it to."""

    doing: str | None  # as in "the forward pass"; None between the model's own steps
    deadline: float = math.inf  # on the monotonic clock, which processes share
    most_bytes: float = math.inf  # resident


@dataclass(frozen=True)
class Progress:
    """How far vitspec's own work has come, for the terminal."""

    words: str


@dataclass(frozen=True)
class Reply:
    """The result or the error of one call."""

    value: Any = None
    error: Exception | None = None
    traceback: str | None = None  # of an error that is a fault of vitspec's
    libraries: tuple[str, ...] = ()  # the modules that the parent may load once for all later workers
    coverage: bytes | None = None


def send(pipe: IO[bytes], message: object) -> None:
    _MessageWriter(pipe).dump(message)
    pipe.flush()


def receive_from_worker(pipe: IO[bytes]) -> Status | Progress | Reply:
    return _MessageReader(pipe).load()


class _MessageWriter(cloudpickle.Pickler):
    """Pickles tensors without a copy, and torch's operators by name."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Tensor:
            return _reduce_tensor(item)
        if type(item).__module__.startswith(_OPERATOR_MODULES) and not isinstance(item, type):
            return _operator_named, (str(item),)
        return super().reducer_override(item)


class _MessageReader(pickle.Unpickler):
    """Refuses the classes of the model's own modules."""

    def find_class(self, module: str, name: str) -> Any:
        # Unpickling imports, and the model's code must never run in the parent.
        if module.partition(".")[0] not in _READABLE_PACKAGES:
            raise VitspecError(
                f"The result holds an object of the model's own ({module}.{name}), which cannot leave its process. "
                "Add --vit-in-process."
            )
        return super().find_class(module, name)


def _reduce_tensor(tensor: Tensor) -> Any:
    """Pickle a tensor straight from its memory. torch's own way keeps a second copy of every tensor until the end."""
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.is_cpu or not tensor.numel():
        return NotImplemented
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((tensor.numel(),), (1,))
    content = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
    return _rebuild_tensor, (content, tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)


def _operator_named(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)
