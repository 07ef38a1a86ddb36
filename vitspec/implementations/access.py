"""The way from what a constructor builds to the ViT in it, and the call that gives that ViT a batch of images."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor, nn

from vitspec.errors import Misnamed, suggestion
from vitspec.frameworks.translation import Translation
from vitspec.implementations.harness import Harness

Call = Callable[[nn.Module, Tensor], Any]

_NAMED = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PLAIN_TYPES = ("bool", "int", "float", "str")


class Channels(Enum):
    """Where the model wants the channels. Everywhere else in vitspec, they follow the batch."""

    FIRST = "images"
    LAST = "images.movedim(1, -1)"
    ABSENT = "images[:, 0]"
    ABSENT_AND_TURNED = "images[:, 0].mT"  # as in a spectrogram [time, frequency]

    @property
    def is_absent(self) -> bool:
        return self in (Channels.ABSENT, Channels.ABSENT_AND_TURNED)

    def arranged(self, images: Tensor) -> Tensor:
        """Lay images [B, C, H, W] out as the model takes them."""
        match self:
            case Channels.LAST:
                return images.movedim(1, -1).contiguous()
            case Channels.ABSENT:
                return images[:, 0]
            case Channels.ABSENT_AND_TURNED:
                return images[:, 0].mT.contiguous()
        return images

    def as_image(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Put the channels first in the shape of one sample as the model takes it."""
        match self:
            case Channels.LAST:
                return shape[-1], *shape[:-1]
            case Channels.ABSENT:
                return 1, *shape
            case Channels.ABSENT_AND_TURNED:
                return 1, *reversed(shape)
        return shape


@dataclass(frozen=True)
class Access:
    """Which part of a built model is called, and how. The default is `model(images)`, on all of it."""

    names: tuple[str, ...] = ()  # the path to a submodule, which may end in a method of it
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of the call
    function: Call | None = None  # makes the call
    channels: Channels = Channels.FIRST
    harness: Harness | None = None  # for one layer, which takes tokens
    cell: int | None = None  # if it takes any image: the patches along a side that the grid must divide into
    windows_in_pixels: bool = False  # as opposed to tokens
    memory: dict[Any, Any] = field(default_factory=dict, compare=False)  # of a translated model, from build to build

    @property
    def is_of_a_part(self) -> bool:
        """Whether the constructor may build more than the call reaches."""
        return bool(self.names or self.function)

    @property
    def is_chosen(self) -> bool:
        """Whether the call is one of several that the model may answer in different ways."""
        return bool(self.arguments or self.function)

    def find(self, whole: nn.Module) -> tuple[nn.Module, str]:
        """Return the submodule, and the name of its method if one is named."""
        if isinstance(whole, Translation):  # which has followed the names in its own framework
            return whole, ""
        module = whole
        for place, name in enumerate(self.names):
            found = getattr(module, name, None)
            if isinstance(found, nn.Module):
                module = found
            elif callable(found) and place == len(self.names) - 1:
                return module, name
            else:
                own = [attribute for attribute in vars(type(module)) if not attribute.startswith("_")]
                choices = [*dict(module.named_children()), *own]
                advice = suggestion(name, choices) or f" It has {', '.join(choices) or 'none'}."
                raise Misnamed(f"{type(module).__name__} has no submodule or method {name!r}.{advice}")
        return module, ""

    def call(self, module: nn.Module, given: Tensor, method: str = "") -> Any:
        """Call a module or its method on a tensor that is laid out for it already."""
        target = getattr(module, method) if method else module
        if self.function:
            return self.function(target, given, **self.arguments)
        if self.arguments:
            free = self._free(module, method)
            if free and free[0] != parameters_of(module, method)[0]:  # the images do not come first
                return target(**{free[0].name: given}, **self.arguments)
        return target(given, **self.arguments)

    def call_on_images(self, module: nn.Module, images: Tensor, method: str = "") -> Any:
        """Call a module or its method on images [B, C, H, W]."""
        given = self.channels.arranged(images)
        if self.channels is not Channels.LAST or given.is_inference():
            return self.call(module, given, method)
        version = given._version
        output = self.call(module, given, method)
        if given._version != version:  # the model wrote to its input, which its caller must get to see
            images.detach().copy_(given.detach().movedim(-1, 1))
        return output

    def lacking(self, module: nn.Module, method: str = "") -> list[str]:
        """List the required arguments that the call leaves out."""
        if self.function:
            return []
        beside_images = self._free(module, method)[1:]
        return [parameter.name for parameter in beside_images if parameter.default is parameter.empty]

    def _free(self, module: nn.Module, method: str) -> list[inspect.Parameter]:
        """List the parameters that have no value yet, that for the images first."""
        free = [parameter for parameter in parameters_of(module, method) if parameter.name not in self.arguments]
        return sorted(free, key=_takes_a_plain_value)


def _takes_a_plain_value(parameter: inspect.Parameter) -> bool:
    return getattr(parameter.annotation, "__name__", parameter.annotation) in _PLAIN_TYPES


def parameters_of(module: nn.Module, method: str = "") -> list[inspect.Parameter]:
    """List the named parameters of a method, by default `forward`. A scripted or compiled module shows none."""
    function = getattr(module, method or "forward")
    if not inspect.ismethod(function):
        return []
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.kind in _NAMED]


def plain_call(module: nn.Module, images: Tensor) -> Any:
    return module(images)
