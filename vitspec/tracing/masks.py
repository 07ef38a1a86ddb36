"""Find the dropout masks in a trace, and put each one's mean in its place.

A mask is known by what it does, since models spell dropout in many ways. In

    keep = (0.9 + torch.rand(batch, 1, 1)).floor()
    x = x * keep

`rand` is the node that is `drawn`, `mul` is the one that is `applied`, and `keep` is its `operand`. Whatever is drawn,
the operand has one of two `outcomes`, and bisection finds the chance of each.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, ancestors
from vitspec.tracing.replay import replay

UNIFORM, NORMAL = ("rand", "rand_like", "uniform"), ("randn", "randn_like", "normal")
WHOLE = ("randint", "randint_like", "random")
APPLYING = ("mul", "masked_fill", "where", "index_put")
BISECTIONS = 54  # down to the last bit of a float64
SHUT = -1e3  # a logit this low takes its key out of the softmax. That is no dropout, and has no mean


@dataclass(frozen=True, eq=False)
class Mask:
    """A random draw that reaches an activation as one of two outcomes."""

    drawn: Node
    applied: Node
    operand: Value
    outcomes: tuple[Tensor, Tensor]
    chance: float  # of the first outcome
    draws: tuple[Tensor, Tensor]  # what is drawn for each outcome

    def results(self) -> list[Tensor]:
        """Run the applying node on its recorded inputs, once for each outcome."""
        return [self._result_of(outcome) for outcome in self.outcomes]

    def _result_of(self, outcome: Tensor) -> Tensor:
        return self.applied.run(lambda value: outcome if value is self.operand else value.tensor)[0]

    def rates(self) -> list[float]:
        """List the chance of the outcome that gives zeros. If neither does, either may be the drop, so list both."""
        chances = [self.chance, 1 - self.chance]
        return [chance for chance, result in zip(chances, self.results(), strict=True) if not result.any()] or chances

    def averaged(self) -> Node:
        """Return a copy of the applying node that gives its expected value."""

        def given(outcome: Tensor, recorded: Any, actual: Any) -> Any:
            if type(recorded) in (list, tuple):
                return [given(outcome, ours, theirs) for ours, theirs in zip(recorded, actual, strict=True)]
            return outcome if recorded is self.operand else actual

        def mean(*args: Any, **kwargs: Any) -> Tensor:
            node = self.applied
            first, second = (node.op(*given(outcome, node.args, args), **kwargs) for outcome in self.outcomes)
            return self.chance * first + (1 - self.chance) * second

        return replace(self.applied, op=mean)


def random_draws(scope: Scope) -> tuple[list[Mask], list[Node]]:
    """Return the masks, and the random operators that are something else: a shuffle, a jitter, added noise."""
    masks, others = [], []
    for node in scope.nodes:
        if node.kind is not Kind.RANDOM:
            continue
        found = _as_masks(node, scope)
        if found:
            masks += found
        else:
            others.append(node)
    return masks, others


def _as_masks(drawn: Node, scope: Scope) -> list[Mask]:
    """Return a mask for each place where a draw meets an activation, or none unless it is a mask in all of them."""
    steps = list(scope.downstream(drawn.outputs, lambda node: not node.output.varying))
    if drawn.output.varying or any(node.kind not in (Kind.MOVE, Kind.POINTWISE) for node in steps):
        return []
    masks = []
    for applied in steps:
        if not applied.output.varying:
            continue
        operands = [value for value in applied.inputs if value.random and not value.varying]
        if applied.name not in APPLYING or len(operands) != 1 or writes_other_numbers(applied):
            return []
        mask = _two_valued(drawn, applied, operands[0])
        if mask is None or any(result.min() < SHUT for result in mask.results()):
            return []
        masks.append(mask)
    return masks


def writes_other_numbers(node: Node) -> bool:
    """Tell whether a node is an assignment such as `x[kept] = y`, as opposed to `x[dropped] = 0`."""
    if node.name != "index_put":
        return False
    _, indices, written, *_ = node.args
    by_flags = all(index is None or index.dtype is torch.bool for index in indices)
    return not by_flags or written.varying or written.stored or written.numel() > 1


def _quantile(drawn: Node, share: float) -> Tensor:
    """Return a random operator's result, filled with the number that this share of its draws lie below."""
    shares = torch.full(drawn.output.shape, share, dtype=torch.float64)
    numbers: list[float] = [arg for arg in drawn.args if isinstance(arg, int | float)]
    given = numbers + [0.0, 1.0][len(numbers) :]  # an argument at its default is not recorded
    if drawn.name in NORMAL:
        mean, deviation = given
        draws = mean + deviation * torch.special.ndtri(shares)
    elif drawn.name in WHOLE:
        low, high = ([0.0] + numbers)[-2:]
        draws = (low + (high - low) * shares).floor().clamp(max=high - 1)
    else:
        low, high = given if drawn.name == "uniform" else [0, 1]
        draws = low + (high - low) * shares
    return draws.to(drawn.output.dtype)


def _two_valued(drawn: Node, applied: Node, operand: Value) -> Mask | None:
    """Return the mask if the operand has one outcome for all draws below some quantile, and another above it."""

    def operand_at(share: float) -> Tensor:
        return replay([operand], {drawn.output: _quantile(drawn, share)})[0]

    def mask_between(first: float, second: float, chance: float) -> Mask:
        outcomes = operand_at(first), operand_at(second)
        return Mask(drawn, applied, operand, outcomes, chance, (_quantile(drawn, first), _quantile(drawn, second)))

    if drawn.name == "bernoulli":
        chance = _bernoulli_chance(drawn)
        return None if chance is None else mask_between(1.0, 0.0, chance)
    if drawn.name not in UNIFORM + NORMAL + WHOLE:
        return None
    if drawn.name in WHOLE and not any(isinstance(arg, int | float) for arg in drawn.args):
        return None  # it has no bounds

    low, high = 2.0**-BISECTIONS, 1 - 2.0**-52
    mask = mask_between(low, high, chance=high)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        outcome = operand_at(middle)
        if torch.equal(outcome, mask.outcomes[0]):
            low = middle
        elif torch.equal(outcome, mask.outcomes[1]):
            high = middle
        else:
            return None
    return replace(mask, chance=high)


def _bernoulli_chance(drawn: Node) -> float | None:
    """Return the chance that a `bernoulli` node gives 1, or None if that differs among its elements."""
    chances = [arg for arg in (*drawn.args, *drawn.kwargs.values()) if isinstance(arg, float | Value)]
    if not chances:
        return 0.5
    if isinstance(chances[-1], float):
        return chances[-1]
    lowest, highest = chances[-1].tensor.aminmax()
    return float(highest) if lowest == highest else None


def steering(trace: Trace) -> list[Node]:
    """List the draws that may steer Python's control flow. One that meets an activation and is lost does nothing."""
    draws = [node for node in trace.nodes if node.kind is Kind.RANDOM]
    if draws:
        meeting = set(ancestors(node.output for node in trace.nodes if node.output.varying))
        draws = [node for node in draws if node not in meeting]
    return [*draws, *trace.after_draws]
