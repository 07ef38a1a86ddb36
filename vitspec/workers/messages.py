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

_READABLE = {*sys.stdlib_module_names, "vitspec", "torch", "numpy", "cloudpickle"}
_OPERATOR_MODULES = ("torch._ops", "torch.ops")


@dataclass(frozen=True)
class Status:
    """What the worker is doing, and the limits that its parent is to hold it to."""

    doing: str | None  # as in "the forward pass"; None between the model's own steps
    deadline: float = math.inf  # on the monotonic clock, which processes share
    most_bytes: float = math.inf  # resident


@dataclass(frozen=True)
class Step:
    """How far vitspec's own work has come, for the terminal."""

    words: str


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None
    traceback: str | None = None  # of an error that is a fault of vitspec's
    libraries: tuple[str, ...] = ()  # the modules that the parent may load once for all later workers
    coverage: bytes | None = None


def send(pipe: IO[bytes], message: object) -> None:
    _Writer(pipe).dump(message)
    pipe.flush()


def receive_from_worker(pipe: IO[bytes]) -> Status | Step | Reply:
    return _Reader(pipe).load()


class _Writer(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if type(item) is Tensor:
            return _reduce_tensor(item)
        if type(item).__module__.startswith(_OPERATOR_MODULES) and not isinstance(item, type):
            return _operator, (str(item),)
        return super().reducer_override(item)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Unpickling imports, and the model's code must never run in the parent.
        if module.partition(".")[0] not in _READABLE:
            raise VitspecError(
                f"The result holds an object of the model's own ({module}.{name}), which cannot leave its process. "
                "Add --vit-in-process."
            )
        return super().find_class(module, name)


def _reduce_tensor(tensor: Tensor) -> Any:
    """Straight from its memory into the pipe. torch's own way keeps a second copy of every tensor until the end."""
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.is_cpu or not tensor.numel():
        return NotImplemented
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return _tensor, (pickle.PickleBuffer(flat.view(torch.uint8).numpy().data), tensor.dtype, tuple(tensor.shape))


def _tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)


def _operator(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)
