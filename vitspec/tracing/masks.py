"""Find the dropout masks in a trace, and put each one's mean in its place."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Scope, Value
from vitspec.tracing.replay import replay

UNIFORM, NORMAL = ("rand", "rand_like", "uniform"), ("randn", "randn_like", "normal")
APPLYING = ("mul", "masked_fill", "where")
BISECTIONS = 54  # down to the last bit of a float64


@dataclass(frozen=True, eq=False)
class Mask:
    drawn: Node
    applied: Node
    operand: Value
    outcomes: tuple[Tensor, Tensor]
    chance: Tensor | float  # of the first outcome

    def averaged(self) -> Node:
        """The applying node, giving its expected value."""

        def mean(*args: Any, **kwargs: Any) -> Tensor:
            first, second = (
                self.applied.op(
                    *(
                        outcome if ours is self.operand else arg
                        for ours, arg in zip(self.applied.args, args, strict=True)
                    ),
                    **kwargs,
                )
                for outcome in self.outcomes
            )
            return self.chance * first + (1 - self.chance) * second

        return replace(self.applied, op=mean)


def random_draws(scope: Scope) -> tuple[list[Mask], list[Node]]:
    """The masks, and the random operators that are something else: a shuffle, a jitter, added noise."""
    masks, others = [], []
    for node in scope.nodes:
        if node.kind is Kind.RANDOM:
            found = _as_masks(node, scope)
            masks += found
            others += [] if found else [node]
    return masks, others


def _as_masks(drawn: Node, scope: Scope) -> list[Mask]:
    steps = list(scope.downstream(drawn.outputs, lambda node: not node.output.varying))
    if drawn.output.varying or any(node.kind not in (Kind.MOVE, Kind.POINTWISE) for node in steps):
        return []
    masks = []
    for applied in (node for node in steps if node.output.varying):
        operands = [value for value in applied.inputs if value.random and not value.varying]
        mask = _two_valued(drawn, applied, operands[0]) if applied.name in APPLYING and len(operands) == 1 else None
        if mask is None:
            return []
        masks.append(mask)
    return masks


def _two_valued(drawn: Node, applied: Node, operand: Value) -> Mask | None:
    def given(number: float) -> Tensor:
        """The operand, were every draw at this quantile."""
        draws = torch.full_like(drawn.output.tensor, number)
        return replay([operand], {drawn.output: torch.special.ndtri(draws) if drawn.name in NORMAL else draws})[0]

    if drawn.name == "bernoulli":
        chances = [arg for arg in (*drawn.args, *drawn.kwargs.values()) if isinstance(arg, float | Value)]
        chance = chances[-1] if chances else 0.5
        if isinstance(chance, Value):
            if chance.tensor.min() != chance.tensor.max():
                return None
            chance = float(chance.tensor.max())
        return Mask(drawn, applied, operand, (given(1), given(0)), chance)
    if drawn.name not in UNIFORM + NORMAL or any(isinstance(arg, float) and arg not in (0, 1) for arg in drawn.args):
        return None
    low, high = 2.0**-BISECTIONS, 1 - 2.0**-52
    outcomes = given(low), given(high)
    for _ in range(BISECTIONS):
        middle = given((low + high) / 2)
        if torch.equal(middle, outcomes[0]):
            low = (low + high) / 2
        elif torch.equal(middle, outcomes[1]):
            high = (low + high) / 2
        else:
            return None
    return Mask(drawn, applied, operand, outcomes, high)
