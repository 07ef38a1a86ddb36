"""Find the dropout masks in a trace, and put each one's mean in its place."""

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
    drawn: Node
    applied: Node
    operand: Value
    outcomes: tuple[Tensor, Tensor]
    chance: float  # of the first outcome
    draws: tuple[Tensor, Tensor]  # what is drawn for each outcome

    def results(self) -> list[Tensor]:
        """Of the applying node on its recorded inputs, for each outcome."""
        node = self.applied
        return [node.run(lambda value: one if value is self.operand else value.tensor)[0] for one in self.outcomes]  # noqa: B023

    def rates(self) -> list[float]:
        """The chance of the outcome that gives zeros. If neither does, either may be the drop."""
        chances = [self.chance, 1 - self.chance]
        return [chance for chance, result in zip(chances, self.results(), strict=True) if not result.any()] or chances

    def averaged(self) -> Node:
        """The applying node, giving its expected value."""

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
        is_masking = applied.name in APPLYING and len(operands) == 1 and not writes_other_numbers(applied)
        mask = _two_valued(drawn, applied, operands[0]) if is_masking else None
        if mask is None or any(result.min() < SHUT for result in mask.results()):
            return []
        masks.append(mask)
    return masks


def writes_other_numbers(node: Node) -> bool:
    """Whether it is an assignment such as `x[kept] = y`, as opposed to `x[dropped] = 0`."""
    if node.name != "index_put":
        return False
    _, indices, written, *_ = node.args
    by_flags = all(index is None or index.dtype is torch.bool for index in indices)
    return not by_flags or written.varying or written.stored or written.numel() > 1


def _quantile(drawn: Node, share: float) -> Tensor:
    """The operator's result, filled with the number that this share of its draws lie below."""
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
    def given(share: float) -> Tensor:
        """The operand, were every draw at this quantile."""
        return replay([operand], {drawn.output: _quantile(drawn, share)})[0]

    if drawn.name == "bernoulli":
        chances = [arg for arg in (*drawn.args, *drawn.kwargs.values()) if isinstance(arg, float | Value)]
        chance = chances[-1] if chances else 0.5
        if isinstance(chance, Value):
            if chance.tensor.min() != chance.tensor.max():
                return None
            chance = float(chance.tensor.max())
        return Mask(drawn, applied, operand, (given(1), given(0)), chance, (_quantile(drawn, 1), _quantile(drawn, 0)))
    bounds = [arg for arg in drawn.args if isinstance(arg, int | float)]
    if drawn.name not in UNIFORM + NORMAL + WHOLE or (drawn.name in WHOLE and not bounds):
        return None
    low, high = 2.0**-BISECTIONS, 1 - 2.0**-52
    outcomes, draws = (given(low), given(high)), (_quantile(drawn, low), _quantile(drawn, high))
    for _ in range(BISECTIONS):
        middle = given((low + high) / 2)
        if torch.equal(middle, outcomes[0]):
            low = (low + high) / 2
        elif torch.equal(middle, outcomes[1]):
            high = (low + high) / 2
        else:
            return None
    return Mask(drawn, applied, operand, outcomes, high, draws)


def steering(trace: Trace) -> list[Node]:
    """The draws that may steer Python's control flow. One that meets an activation and is then lost does nothing."""
    draws = [node for node in trace.nodes if node.kind is Kind.RANDOM]
    meeting = set(ancestors(node.output for node in trace.nodes if node.output.varying)) if draws else set()
    return [*(node for node in draws if node not in meeting), *trace.after_draws]
