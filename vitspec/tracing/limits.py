"""Find the operators of a trace that hold numbers within bounds, and that the drawn ones never make act.

A `clamp(-50, 50)` on logits of about 1 changes nothing in any comparison, and is part of the model all the same.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from vitspec.tracing.graph import Kind, Node, Value, between
from vitspec.tracing.replay import replay

_BY_A_BOUND = ("clamp", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "fmin", "fmax", "threshold")
_BY_A_CONDITION = ("where", "masked_fill", "index_put")
NEARLY_INFINITE = 6e4  # float16 ends at 65504, and guards against overflow stop a little short of that
NEARLY_ZERO = 1e-4  # the floors under a norm's divisor lie below this


@dataclass(frozen=True, eq=False)
class Limit:
    """An operator that passes `operand` on as it is, until that leaves some range."""

    node: Node
    operand: Value

    def lets_through(self, *numbers: float) -> bool:
        """Tell whether it leaves each of these numbers as it is, and decides that by the operand alone."""
        if not self.is_set_by_its_operand:
            return False
        path = between([self.operand], [self.node.output])
        for number in numbers:
            probe = torch.full(self.operand.shape, number, dtype=torch.float64)
            if not (replay([self.node.output], {self.operand: probe}, path=path)[0] == number).all():
                return False
        return True

    @property
    def is_set_by_its_operand(self) -> bool:
        """Whether the operand alone decides where it acts. A router's mask, which may let all through, is another's."""
        known = {self.operand}.union(*(node.outputs for node in between([self.operand], [self.node.output])))
        return all(value in known for value in self.node.inputs if value.varying)

    @property
    def is_against_overflow(self) -> bool:
        """Whether it acts only on NaN, and on numbers that float16 could not hold."""
        return self.lets_through(-NEARLY_INFINITE, 0.0, NEARLY_INFINITE)

    @property
    def is_under_a_divisor(self) -> bool:
        """Whether it only keeps a statistic, such as a norm or a variance, away from zero."""
        value = self.operand
        while value.node and value.node.kind in (Kind.MOVE, Kind.POINTWISE):
            value = max(value.node.inputs, key=lambda earlier: earlier.varying)
        node = value.node
        is_statistic = node is not None and node.kind is Kind.OTHER and value.numel() < node.inputs[0].numel()
        return is_statistic and self.lets_through(NEARLY_ZERO, NEARLY_INFINITE)

    @property
    def words(self) -> str:
        """Name the operator with its plain numbers, as in "clamp(-50, 50)"."""
        numbers = []
        for item in (*self.node.args, *self.node.kwargs.values()):
            if isinstance(item, Value) and not (item.varying or item.learned) and item.numel() == 1:
                item = item.tensor.item()
            if type(item) in (int, float):
                numbers.append(f"{item:.6g}")
        return f"{self.node.name}({', '.join(numbers)})"


def idle_limits(nodes: Iterable[Node]) -> Iterator[Limit]:
    """Yield the limits on activations that have changed no element of the trace."""
    for node in nodes:
        if node.output.varying and _may_limit(node, lambda value: value.varying):
            output = node.output.tensor
            for value in node.inputs:
                if value.varying and value.is_floating_point() and torch.equal(value.tensor, output):
                    yield Limit(node, value)
                    break


def limits_on_weights(nodes: Iterable[Node]) -> Iterator[Limit]:
    """Yield the limits on trainable tensors, whether or not they act."""
    for node in nodes:
        if node.output.learned and not node.output.varying and _may_limit(node, lambda value: value.learned):
            yield Limit(node, next(value for value in node.inputs if value.learned and value.is_floating_point()))


def without_idle_limits(nodes: Iterable[Node]) -> None:
    """Rewrite a trace so that each idle limit is a plain copy."""
    for limit in list(idle_limits(nodes)):
        node = limit.node
        node.op, node.name, node.kind = torch.clone, "clone", Kind.MOVE
        node.args, node.kwargs, node.inputs = (limit.operand,), {}, [limit.operand]


def _may_limit(node: Node, is_free: Callable[[Value], bool]) -> bool:
    """Tell whether what an operator does to some numbers depends on how large they are."""
    if node.name not in (*_BY_A_BOUND, *_BY_A_CONDITION, "nan_to_num") or not node.output.is_floating_point():
        return False
    free = [value for value in node.inputs if is_free(value)]
    if not any(value.is_floating_point() for value in free):
        return False
    if node.name in _BY_A_CONDITION:
        return any(value.dtype is torch.bool for value in free)
    return len(free) == 1
