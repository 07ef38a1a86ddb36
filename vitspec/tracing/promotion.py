"""Run a model wholly in float64, whatever casts it makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vitspec.compat import eager
from vitspec.torch_private import Mode, Operator, aten, unwinding, writes_first_argument
from vitspec.tracing.epsilons import OwnEpsilons, with_own_epsilon
from vitspec.tracing.lines import unfollowed

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def widen(item: Any) -> Any:
    """Return an operator's argument with each tensor and each dtype in it widened."""
    if isinstance(item, Tensor):
        return item.to(WIDER[item.dtype]) if item.dtype in WIDER else item
    if isinstance(item, torch.dtype):
        return WIDER.get(item, item)
    if type(item) in (list, tuple):
        return type(item)(map(widen, item))
    return item


class Float64(Mode):
    """The dispatch mode that widens the arguments of every operator, so that `x.half()` gives float64 too.

    With `mean_dropout`, a dropout mask is replaced by its mean, so that one left on in eval hides no other fault.
    Each of `epsilons` is replaced by the one that the model takes in its own dtype.
    """

    def __init__(self, mean_dropout: bool = True, epsilons: OwnEpsilons | None = None) -> None:
        super().__init__()
        self.mean_dropout, self.epsilons = mean_dropout, epsilons or {}

    @unfollowed
    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, args, kwargs = self.rewrite(op, args, kwargs or {})
        return self.compute(op, args, kwargs)

    def rewrite(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Operator, Any, dict[str, Any]]:
        """Return the call to make in place of this one: with the model's own epsilon, or a dropout mask's mean."""
        if self.mean_dropout and op is aten.bernoulli_.float:
            chance = args[1] if len(args) > 1 else 0.5
            return aten.fill_.Scalar, (args[0], chance), {}
        if self.epsilons:
            args = with_own_epsilon(op, args, self.epsilons)
        return op, args, self.options(kwargs) if kwargs else kwargs

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {key: widen(value) for key, value in kwargs.items()}

    def compute(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on wide arguments. A view or a write must keep to the storage that it was given."""
        if op.is_view:
            return op(*args, **kwargs)
        if writes_first_argument(op):
            return op(args[0], *widen(args[1:]), **kwargs)
        return op(*widen(args), **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Switch the mode on, with float64 as the default dtype and with nothing compiled."""
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with eager(), unwinding(), self:
                yield
        finally:
            torch.set_default_dtype(before)
