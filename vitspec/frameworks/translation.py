"""What a model of another framework looks like to the rest of vitspec: a torch module that takes [B, C, H, W]."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.errors import VitspecError
from vitspec.results import Location

_MOST_CHANNELS = 4


class Untranslated(VitspecError):
    """The model does something that vitspec cannot say in torch. That is no fault of the model."""

    def __init__(self, what: str, location: Location | None = None) -> None:
        super().__init__(what)
        self.what, self.location = what, location

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return f"{self.what}{place} is not translated, so the model could not be run."


@dataclass(frozen=True)
class Order:
    """How the model is to be built and called. The call is made in its own framework."""

    names: tuple[str, ...]  # the path to a submodule, which may end in a method
    arguments: Mapping[str, Any]
    function: Callable[..., Any] | None
    seed: int
    exact: bool  # the weights must be the very ones that the constructor gives, and not just drawn like them
    check_size: Callable[[int], None]  # raises if that many parameters are too many
    memory: dict[Any, Any]  # what one build has learned for the next
    is_given: bool = False  # the model existed before


@dataclass(frozen=True)
class Traits:
    framework: str
    left_out: Mapping[str, str] = field(default_factory=dict)  # clauses that do not apply, with the reason
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # in which it can be run for its rounding error
    fixed_batch: int | None = None
    sample_shape: tuple[int, ...] | None = None  # as the model declares it, with the channels first
    takes_any_image: bool = False  # its weights are made to fit the first one
    borrowed: bool = False  # it came with its weights
    notes: tuple[str, ...] = ()


class Source(Protocol):
    """The model in its own framework."""

    traits: Traits
    kind: type

    def attach(self, root: "Translation") -> None:
        """Register the tensors that exist before the first call."""

    def run(self, root: "Translation", images: Tensor) -> Any: ...

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        """None unless the file is in one of the framework's own formats."""


class Holder(nn.Module):
    """Stands for one of the model's own modules, and holds its tensors."""


class _Convolutions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d:
            stride = args[3] if len(args) > 3 else (kwargs or {}).get("stride", 1)
            self.seen.append((args[1].shape, stride if isinstance(stride, int) else tuple(map(int, stride))))
        return func(*args, **(kwargs or {}))


class Translation(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.is_unfinished, self.first_run = source, True, _Convolutions()
        source.attach(self)

    def forward(self, images: Tensor) -> Any:
        if not self.is_unfinished:
            return self.source.run(self, images)
        with _Convolutions() as watch:
            output = self.source.run(self, images)
        self.is_unfinished, self.first_run = False, watch
        return output

    def convolutions(self) -> Iterator[nn.Conv2d]:
        """Like those of its first run, without weights. They tell which images it is made for.

        Before that run, a kernel on a few channels is taken for the one that cuts the patches.
        """
        shapes = (tuple(one.shape) for one in self.parameters() if one.ndim == 4 and self.is_unfinished)
        either_way = (shape for one in shapes for shape in (one, (one[3], one[2], one[0], one[1])))
        kernels: list[Any] = [
            (one, one[2:]) for one in either_way if one[1] <= _MOST_CHANNELS < one[0] and one[2] == one[3] > 1
        ]
        for (width, channels, rows, columns), stride in self.first_run.seen or kernels[:1]:
            yield nn.Conv2d(channels, width, (rows, columns), stride, device="meta")

    def holder(self, path: str) -> nn.Module:
        # Not by add_module, since another framework's names may be those of torch's methods.
        module: nn.Module = self
        for name in path.split(".") if path else ():
            if (child := module._modules.get(name)) is None:
                child = module._modules[name] = Holder().train(self.training)
            module = child
        return module

    def hold(self, name: str, tensor: Tensor) -> None:
        """As a parameter if it is one, and otherwise as a buffer, in place of any other of that name."""
        path, _, last = name.rpartition(".")
        holder = self.holder(path)
        holder._parameters.pop(last, None)
        if isinstance(tensor, nn.Parameter):
            holder._parameters[last] = tensor
        else:
            holder._buffers[last] = tensor

    def mirror(self, path: str, attributes: Mapping[str, Any]) -> None:
        """Show a module's plain numbers, from which the sizes that it was built with are read."""
        own = vars(self.holder(path))
        for name, value in attributes.items():
            parts = value if isinstance(value, tuple) else (value,)
            if name not in own and not name.startswith("_") and all(type(one) in (int, float) for one in parts):
                own[name] = value


def translation_of(source: Source) -> Translation:
    return _named_after(source.kind)(source)


def traits_of(model: object) -> Traits | None:
    """None for a model that is written in torch."""
    return model.source.traits if isinstance(model, Translation) else None


@cache
def _named_after(kind: type) -> type[Translation]:
    """So that messages speak of the user's class."""
    return type(kind.__name__, (Translation,), {"__module__": kind.__module__})
