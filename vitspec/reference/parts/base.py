"""What every part of the reference can do, and the stream that passes between parts."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor, nn

Features = Float[Tensor, "*batch width={self.dim}"]
Earlier = Mapping[str, Tensor] | None  # the stages so far, by name

IMAGES = "images"  # the name of the first of them


@dataclass(frozen=True)
class Stream:
    """The tokens of one image: the prefix first, then the patches row by row. Pooling leaves a grid of one."""

    prefix: int
    grid: tuple[int, ...]  # two axes for an image, three for a clip, one for a signal
    width: int

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def tokens(self) -> int:
        return self.prefix + self.patches


@dataclass(frozen=True)
class PartSpec:
    """What a part computes, but for its weights. A field's default is the plain ViT's choice.

    A field is also a key in lock files, under its name or the `key` in its metadata.
    """

    step: ClassVar[str] = ""  # its name in a lock file, where it is a step of a readout

    def build(self, stream: Stream) -> nn.Module:
        raise NotImplementedError

    def output(self, stream: Stream) -> Stream:
        return stream

    def flops(self, stream: Stream) -> int:
        """Count the FLOPs for one image: two for each multiplication in a matrix product."""
        return 0

    def words(self) -> str:
        return self.step

    def variants(self, stream: Stream) -> list[str]:
        """Name each choice of the part's own in which it differs from the plain ViT."""
        return []


class ReadsEarlier(nn.Module):
    """A module that is called with the stream and with the stages before it, as a long skip needs."""


class StepSequence(nn.Sequential, ReadsEarlier):
    """An `nn.Sequential` that hands the earlier stages to the modules that read them."""

    def forward(self, x: Tensor, earlier: Earlier = None) -> Tensor:
        for module in self:
            x = called(module, x, earlier)
        return x


def called(module: nn.Module, x: Tensor, earlier: Earlier) -> Tensor:
    """Call a module on the stream, with the earlier stages if it reads them."""
    return module(x, earlier=earlier) if isinstance(module, ReadsEarlier) else module(x)


def walk(item: Any) -> Iterator[PartSpec]:
    """Yield every part in a part or in a tuple of parts, each before those that it holds."""
    if isinstance(item, PartSpec):
        yield item
        yield from walk(tuple(vars(item).values()))
    elif isinstance(item, tuple):
        for inner in item:
            yield from walk(inner)


def mapped(item: Any, change: Callable[[PartSpec], PartSpec]) -> Any:
    """Apply `change` to every part in a part or in a tuple of parts, each after those that it holds."""
    if isinstance(item, PartSpec):
        inner = {field.name: mapped(getattr(item, field.name), change) for field in fields(item)}
        return change(replace(item, **inner))
    if isinstance(item, tuple):
        return tuple(mapped(inner, change) for inner in item)
    return item


def chosen(options: Mapping[str, object]) -> list[str]:
    """List the names whose values are true."""
    return [name for name, holds in options.items() if holds]
