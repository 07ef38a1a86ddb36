"""The one loop that interprets a foreign graph.

ONNX and JAX each read their own graph into a flat list of torch calls, with a table of their operators. From there on
they are alike: each call reads some named values and defines others.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitspec.locations import SourcePlace, run_at

# By the name of a value: a function whose result takes its place, as soon as it is computed.
Edits = Mapping[Any, Callable[[Tensor], Tensor]]


@dataclass(frozen=True, eq=False)
class Instruction:
    """One torch call. `function` returns a tensor, or a sequence with one result for each of `outputs`."""

    function: Callable[..., Any]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    place: SourcePlace  # the user's lines that the call stands for


class Program:
    """Instructions in the order in which they run. Any hashable object can name a value.

    For example, `y = x + bias` with a stored bias is:

        add = Instruction(torch.add, ["x", "bias"], ["y"], place)
        (y,) = Program([add], constants={"bias": bias}, outputs=["y"]).run({"x": x})
    """

    def __init__(
        self, instructions: Sequence[Instruction], constants: Mapping[Any, Any], outputs: Sequence[Hashable]
    ) -> None:
        self.instructions = instructions
        self.constants = constants
        self.outputs = outputs
        # A value is dropped after its last reader, or all of a model's activations would be held at once.
        self._last_reader: dict[Hashable, Instruction] = {}
        for instruction in instructions:
            for name in instruction.inputs:
                self._last_reader[name] = instruction
        for name in outputs:
            self._last_reader.pop(name, None)

    def run(self, given: Mapping[Any, Any], edits: Edits | None = None) -> list[Any]:
        """Compute the outputs. A value that is given or computed replaces a constant of the same name."""
        values = {**self.constants, **given}
        for instruction in self.instructions:
            results = run_at(instruction.place, instruction.function, *[values[name] for name in instruction.inputs])
            if isinstance(results, Tensor):
                results = [results]
            for name, result in zip(instruction.outputs, results, strict=True):
                values[name] = result
                if edits and name in edits:
                    values[name] = edits[name](result)
            for name in instruction.inputs:
                if self._last_reader.get(name) is instruction:
                    values.pop(name, None)
        return [values[name] for name in self.outputs]


# Operators on which ONNX and JAX agree with each other, and differ from torch.


def divide(left: Tensor, right: Tensor) -> Tensor:
    """Divide, and round the quotient of integers towards zero."""
    if left.is_floating_point() or left.is_complex():
        return left / right
    return torch.div(left, right, rounding_mode="trunc")


def top_k(x: Tensor, count: int, axis: int, largest: bool = True) -> list[Tensor]:
    """Return the extreme values and their indices. Equal values keep their order, which `torch.topk` may change."""
    values, indices = x.sort(dim=axis, descending=largest, stable=True)
    return [values.narrow(axis, 0, count), indices.narrow(axis, 0, count)]
