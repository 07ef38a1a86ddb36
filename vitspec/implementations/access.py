"""The way from what a constructor builds to the ViT in it, and the call that gives that ViT a batch of images."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from vitspec.errors import Misnamed, suggestion
from vitspec.implementations.harness import Harness

if TYPE_CHECKING:
    from torch import Tensor, nn

Call = Callable[["nn.Module", "Tensor"], Any]

_NAMED = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PLAIN_TYPES = ("bool", "int", "float", "str")


class Channels(Enum):
    """Where the model wants them. Everywhere else in vitspec, they follow the batch."""

    FIRST = "images"
    LAST = "images.movedim(1, -1)"
    ABSENT = "images[:, 0]"
    ABSENT_AND_TURNED = "images[:, 0].mT"  # as in a spectrogram [time, frequency]

    @property
    def is_absent(self) -> bool:
        return self in (Channels.ABSENT, Channels.ABSENT_AND_TURNED)

    def arranged(self, images: "Tensor") -> "Tensor":
        if self.is_absent:
            return images[:, 0] if self is Channels.ABSENT else images[:, 0].mT.contiguous()
        return images if self is Channels.FIRST else images.movedim(1, -1).contiguous()

    def as_image(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """From the shape of one sample as the model takes it."""
        if self.is_absent:
            return 1, *(shape if self is Channels.ABSENT else reversed(shape))
        return shape if self is Channels.FIRST else (shape[-1], *shape[:-1])


@dataclass(frozen=True)
class Access:
    """The default is `model(images)`, on the model as it is built."""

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

    def find(self, whole: "nn.Module") -> tuple["nn.Module", str]:
        """The submodule, and the name of its method if one is named."""
        from torch import nn

        from vitspec.frameworks.translation import Translation

        module = whole
        for place, name in enumerate(() if isinstance(whole, Translation) else self.names):
            found = getattr(module, name, None)
            if isinstance(found, nn.Module):
                module = found
            elif callable(found) and place == len(self.names) - 1:
                return module, name
            else:
                own = [one for one in vars(type(module)) if not one.startswith("_")]
                choices = [*dict(module.named_children()), *own]
                advice = suggestion(name, choices) or f" It has {', '.join(choices) or 'none'}."
                raise Misnamed(f"{type(module).__name__} has no submodule or method {name!r}.{advice}")
        return module, ""

    def call(self, module: "nn.Module", given: "Tensor", method: str = "") -> Any:
        target = getattr(module, method) if method else module
        if self.function:
            return self.function(target, given, **self.arguments)
        if self.arguments and (free := self._free(module, method)) and free[0] != parameters_of(module, method)[0]:
            return target(**{free[0].name: given}, **self.arguments)
        return target(given, **self.arguments)

    def call_on_images(self, module: "nn.Module", images: "Tensor", method: str = "") -> Any:
        given = self.channels.arranged(images)
        if self.channels is not Channels.LAST or given.is_inference():
            return self.call(module, given, method)
        version = given._version
        output = self.call(module, given, method)
        if given._version != version:  # the model wrote to its input, which its caller must get to see
            images.detach().copy_(given.detach().movedim(-1, 1))
        return output

    def lacking(self, module: "nn.Module", method: str = "") -> list[str]:
        """The required arguments that the call leaves out."""
        return [] if self.function else [one.name for one in self._free(module, method)[1:] if one.default is one.empty]

    def _free(self, module: "nn.Module", method: str) -> list[inspect.Parameter]:
        """The parameters that have no value yet, that for the images first."""
        free = [one for one in parameters_of(module, method) if one.name not in self.arguments]
        return sorted(free, key=lambda one: getattr(one.annotation, "__name__", one.annotation) in _PLAIN_TYPES)


def parameters_of(module: "nn.Module", method: str = "") -> list[inspect.Parameter]:
    """The named ones. A scripted or compiled module shows none."""
    function = getattr(module, method or "forward")
    found = inspect.signature(function).parameters.values() if inspect.ismethod(function) else ()
    return [one for one in found if one.kind in _NAMED]


def plain_call(module: "nn.Module", images: "Tensor") -> Any:
    return module(images)
