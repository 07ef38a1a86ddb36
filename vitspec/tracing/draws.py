"""The random choice of a model that masks patches by design, and a way to make it choose the same again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vitspec.torch_private import Mode, Operator, base_name
from vitspec.tracing.graph import Kind, Node, Scope, Trace
from vitspec.tracing.replay import carries_numbers

Draw = tuple[str, Tensor]  # an operator's name, and what it gave for one image


def returned_draws(trace: Trace) -> list[Node]:
    """The draws that only choose among the tokens, in a model that returns its choice. Empty in any other."""
    if not any(value.random and not value.varying for value in trace.outputs.values()):
        return []
    scope = Scope(list(trace.outputs.values()))
    draws = [node for node in scope.nodes if node.kind is Kind.RANDOM]
    return draws if only_chooses(draws, scope) else []


def only_chooses(draws: Sequence[Node], scope: Scope) -> bool:
    """Whether the draws reach the tokens through indices alone. Noise, or a jitter of the positions, does not."""
    drawn = {value for node in draws for value in node.outputs if carries_numbers(value)}
    for node in (node for node in scope.nodes if not drawn.isdisjoint(node.inputs)):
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

    def __init__(self, draws: Sequence[Draw]) -> None:
        super().__init__()
        self.draws = draws

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for name, drawn in self.draws:
            if (
                name == base_name(op)
                and result.ndim == drawn.ndim
                and result.shape[drawn.ndim > 1 :] == drawn.shape[drawn.ndim > 1 :]
            ):
                return result.copy_(drawn)
        return result
