"""A function with a derivative of the user's own, for torch's autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Run = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Rule:
    plain: Run  # what JAX runs when nothing is differentiated
    forward: Run
    backward: Run  # from the inputs, and the gradients of the outputs
    float_inputs: list[bool]
    float_outputs: list[bool]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return _Differentiated.apply(self, *inputs) if torch.is_grad_enabled() else self.plain(inputs)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.rule = rule
        context.save_for_backward(*inputs)
        return tuple(output.clone() for output in rule.forward(inputs))

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        rule: Rule = context.rule
        given = [slope for slope, is_float in zip(slopes, rule.float_outputs, strict=True) if is_float]
        gradients = iter(rule.backward([*context.saved_tensors, *given]))
        return None, *(next(gradients) if is_float else None for is_float in rule.float_inputs)
