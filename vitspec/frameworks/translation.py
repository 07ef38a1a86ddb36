"""What a model of another framework looks like to the rest of vitspec: a torch module that takes [B, C, H, W]."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.errors import Misnamed, VitspecError, suggestion
from vitspec.results import Location

Outcome = TypeVar("Outcome")

_MOST_CHANNELS = 4  # of an image


class Untranslated(VitspecError):
    """The model does something that vitspec cannot say in torch. That is no fault of the model."""

    def __init__(self, what: str, location: Location | None = None) -> None:
        super().__init__(what)
        self.what = what
        self.location = location

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return f"{self.what}{place} is not translated, so the model could not be run."


@dataclass(frozen=True)
class BuildOrder:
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
    """All that the rest of vitspec knows of a foreign model, beyond what it knows of any torch module."""

    framework: str
    left_out: Mapping[str, str] = field(default_factory=dict)  # clauses that do not apply, with the reason
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # in which it can be run for its rounding error
    fixed_batch: int | None = None
    sample_shape: tuple[int, ...] | None = None  # as the model declares it, with the channels first
    takes_any_image: bool = False  # its weights are made to fit the first one
    borrowed: bool = False  # it came with its weights
    notes: tuple[str, ...] = ()


@runtime_checkable
class ForeignModel(Protocol):
    """The model in its own framework. The folder of each framework has one class of this form, in model.py."""

    traits: Traits
    kind: type  # the user's class

    def attach(self, root: "Translation") -> None:
        """Register with `root` the tensors that exist before the first call."""

    def run(self, root: "Translation", images: Tensor) -> Any:
        """Call the model on images whose channels come first, in the mode of `root`."""

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        """Read a file in one of the framework's own formats. Return None for any other file."""


class Holder(nn.Module):
    """Stands for one of the model's own modules, and holds its tensors."""


class _ConvolutionRecorder(TorchFunctionMode):
    """Notes the shape of the kernel and the stride of each 2D convolution that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d:
            stride = args[3] if len(args) > 3 else kwargs.get("stride", 1)
            if not isinstance(stride, int):
                stride = tuple(map(int, stride))
            self.seen.append((args[1].shape, stride))
        return func(*args, **kwargs)


class Translation(nn.Module):
    """A foreign model as a torch module, whose submodules and tensors have the model's own paths."""

    def __init__(self, source: ForeignModel) -> None:
        super().__init__()
        self.source = source
        self.is_unfinished = True  # until its first run, in which a model may still make tensors
        self.first_run = _ConvolutionRecorder()
        source.attach(self)

    def forward(self, images: Tensor) -> Any:
        if not self.is_unfinished:
            return self.source.run(self, images)
        with _ConvolutionRecorder() as recorder:
            output = self.source.run(self, images)
        self.is_unfinished = False
        self.first_run = recorder
        return output

    def convolutions(self) -> Iterator[nn.Conv2d]:
        """Yield layers without weights, like the convolutions of the first run. They tell which images it is made for.

        Before that run, a kernel on a few channels is taken for the one that cuts the patches.
        """
        kernels = self.first_run.seen
        if self.is_unfinished:
            patch_kernel = self._likely_patch_kernel()
            if patch_kernel is not None:
                kernels = [(patch_kernel, patch_kernel[2:])]
        for (width, channels, rows, columns), stride in kernels:
            yield nn.Conv2d(channels, width, (rows, columns), stride, device="meta")

    def _likely_patch_kernel(self) -> tuple[int, ...] | None:
        """Return the shape, in torch's layout, of the first square kernel that reads an image's few channels."""
        for parameter in self.parameters():
            if parameter.ndim != 4:
                continue
            stored = tuple(parameter.shape)
            from_channels_last = (stored[3], stored[2], stored[0], stored[1])
            for width, channels, rows, columns in (stored, from_channels_last):
                if channels <= _MOST_CHANNELS < width and rows == columns > 1:
                    return width, channels, rows, columns
        return None

    def holder(self, path: str) -> nn.Module:
        """Return the submodule at a dotted path, which is made if it does not exist."""
        module: nn.Module = self
        if not path:
            return module
        for name in path.split("."):
            child = module._modules.get(name)
            if child is None:
                child = Holder().train(self.training)
                # Not by add_module, since another framework's names may be those of torch's methods.
                module._modules[name] = child
            module = child
        return module

    def hold(self, name: str, tensor: Tensor) -> None:
        """Register a tensor as a parameter if it is one, and else as a buffer, in place of any other of that name."""
        path, _, attribute = name.rpartition(".")
        holder = self.holder(path)
        holder._parameters.pop(attribute, None)
        if isinstance(tensor, nn.Parameter):
            holder._parameters[attribute] = tensor
        else:
            holder._buffers[attribute] = tensor

    def mirror(self, path: str, attributes: Mapping[str, Any]) -> None:
        """Show a module's plain numbers, from which the sizes that it was built with are read."""
        own = vars(self.holder(path))
        for name, value in attributes.items():
            if name not in own and not name.startswith("_") and _is_plain_numbers(value):
                own[name] = value


def _is_plain_numbers(value: Any) -> bool:
    if isinstance(value, tuple):
        return set(map(type, value)) <= {int, float}
    return type(value) in (int, float)


def translation_of(source: ForeignModel) -> Translation:
    return _named_after(source.kind)(source)


@cache
def _named_after(kind: type) -> type[Translation]:
    """Return a subclass of Translation with the name of the user's class, so that messages speak of that."""
    return type(kind.__name__, (Translation,), {"__module__": kind.__module__})


def traits_of(model: object) -> Traits | None:
    """Return a foreign model's traits, or None for a model that is written in torch."""
    if isinstance(model, Translation):
        return model.source.traits
    return None


# In which layout a model takes its images, and which part of it is called.


@dataclass(frozen=True)
class Convention:
    """A way to hand images to a model."""

    channels_last: bool
    one_image: bool = False  # it takes no batch axis


def known_convention(order: BuildOrder, kind: type) -> Convention | None:
    """Return the convention that `under_its_convention` has settled on for this class, if it has run."""
    return order.memory.get((kind, order.names))


def under_its_convention(
    order: BuildOrder,
    kind: type,
    conventions: Sequence[Convention],
    attempt: Callable[[Convention], Outcome],
    is_plausible: Callable[[Convention, Outcome], bool] = lambda *_: True,
) -> Outcome:
    """Call `attempt` with each convention in turn, and return the first outcome that is plausible.

    That convention is kept for all later builds, so that another cannot paper over a crash at some size. A wrong one
    may run by chance. So if no outcome is plausible, only that of the first convention, which is the usual one, is
    returned or raised.
    """
    known = known_convention(order, kind)
    if known:
        return attempt(known)
    outcomes: list[Outcome | Exception] = []
    for convention in conventions:
        try:
            outcome = attempt(convention)
        except VitspecError:
            raise
        except Exception as error:
            outcomes.append(error)
            continue
        if is_plausible(convention, outcome):
            order.memory[kind, order.names] = convention
            return outcome
        outcomes.append(outcome)
    usual = outcomes[0]
    if isinstance(usual, Exception):
        raise usual
    order.memory[kind, order.names] = conventions[0]
    return usual


def has_channels_last(sample: Sequence[int | None]) -> bool:
    """Tell the layout from the declared shape of one sample, in which an axis of any length is None."""
    first, last = sample[0], sample[-1]
    return len(sample) > 2 and last is not None and (first is None or last < first)


def with_channels_first(sample: Sequence[int | None]) -> tuple[int | None, ...]:
    """Return the declared shape of one sample in torch's layout."""
    if has_channels_last(sample):
        return (sample[-1], *sample[:-1])
    return tuple(sample)


def fixed_shape(sample: Sequence[int | None]) -> tuple[int, ...] | None:
    """Return a declared shape, or None if one of its axes may have any length."""
    if all(sample):
        return tuple(filter(None, sample))
    return None


def part_of(model: Any, names: Sequence[str]) -> Any:
    """Follow a path of attributes and indices to a submodule or a method."""
    for name in names:
        is_index = name.isdigit() and hasattr(model, "__getitem__")
        part = model[int(name)] if is_index else getattr(model, name, None)
        if part is None:
            choices = [choice for choice in (*vars(model), *vars(type(model))) if not choice.startswith("_")]
            raise Misnamed(f"{type(model).__name__} has no submodule or method {name!r}.{suggestion(name, choices)}")
        model = part
    return model
