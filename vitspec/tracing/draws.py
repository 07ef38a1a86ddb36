"""The random choice of a model that masks patches by design, and a way to make it choose the same again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vitspec.torch_private import Mode, Operator, base_name
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value
from vitspec.tracing.replay import carries_numbers

RecordedDraw = tuple[str, Tensor]  # an operator's name, and what it gave for one image


def returned_draws(trace: Trace) -> list[Node]:
    """List the draws of a model that chooses among its tokens at random and returns its choice, as MAE does.

    The list is empty for any other model.
    """
    if not any(value.random and not value.varying for value in trace.outputs.values()):
        return []
    scope = Scope(list(trace.outputs.values()))
    draws = [node for node in scope.nodes if node.kind is Kind.RANDOM]
    return draws if only_chooses(draws, scope) else []


def only_chooses(draws: Sequence[Node], scope: Scope) -> bool:
    """Tell whether the draws reach the tokens through indices alone. Noise, or a jitter of positions, does not."""
    drawn: set[Value] = set()
    for node in draws:
        drawn.update(filter(carries_numbers, node.outputs))
    for node in scope.nodes:
        if not drawn.isdisjoint(node.inputs):
            drawn.update(filter(carries_numbers, node.outputs))
    return not any(value.varying for value in drawn)


class OneGenerator(Mode):
    """Draws everything from torch's global generator, which can be seeded, so that two runs get the same masks."""

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "generator" in kwargs:
            kwargs = kwargs | {"generator": None}
        return op(*args, **kwargs or {})


class SameDraw(Mode):
    """Gives every image of every batch the draws that one image had."""

    def __init__(self, draws: Sequence[RecordedDraw]) -> None:
        super().__init__()
        self.draws = draws

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for name, drawn in self.draws:
            if name == base_name(op) and _differs_only_in_batch(result, drawn):
                return result.copy_(drawn)
        return result


def _differs_only_in_batch(result: Tensor, drawn: Tensor) -> bool:
    if drawn.ndim <= 1:  # it has no batch axis
        return result.shape == drawn.shape
    return result.shape[1:] == drawn.shape[1:]
