"""The body of a branch that vitspec does not know. It has no formula: it runs the operators that the model ran."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Tokens
from vitspec.reference.parts.base import PartSpec, Stream

UNKNOWN_CORE = "unknown core"


@dataclass(frozen=True)
class CoreSpec(PartSpec):
    """All that lies between a branch's norm and its sum. Two are equal only if they have the very same function."""

    function: Callable[[Tensor, Sequence[Tensor]], Tensor]  # of one image's [tokens, width], and of the tensors
    shapes: tuple[tuple[int, ...], ...]  # of those tensors
    traced_flops: int
    mixes_tokens: bool

    def build(self, stream: Stream) -> "Core":
        return Core(self, stream.width)

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        return self.traced_flops

    def words(self) -> str:
        return UNKNOWN_CORE


class Core(nn.Module):
    def __init__(self, spec: CoreSpec, dim: int) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.tensors = nn.ParameterList(torch.empty(shape) for shape in spec.shapes)

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        results = [self.spec.function(tokens, list(self.tensors)) for tokens in x]
        return torch.stack(results)


def tensor_role(core: str, number: int) -> str:
    """Name one tensor of the core that lies at this path of the reference."""
    return f"{core}.tensors.{number}"


def is_of_a_core(role: str) -> bool:
    return ".tensors." in role
