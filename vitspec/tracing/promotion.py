"""Run a model wholly in float64, whatever casts it makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vitspec.compat import eager
from vitspec.torch_private import Mode, Operator, aten, unwinding, writes_first_argument

WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}


def _widen(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.to(WIDER[item.dtype]) if item.dtype in WIDER else item
    if isinstance(item, torch.dtype):
        return WIDER.get(item, item)
    return type(item)(map(_widen, item)) if type(item) in (list, tuple) else item


class Float64(Mode):
    """With `mean_dropout`, a dropout mask is replaced by its mean, so that one left on in eval hides no other fault."""

    def __init__(self, mean_dropout: bool = True) -> None:
        super().__init__()
        self.mean_dropout = mean_dropout

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, args, kwargs = self.rewrite(op, args, kwargs or {})
        return op(*self.widened(op, args), **kwargs)

    def rewrite(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Operator, Any, dict[str, Any]]:
        if self.mean_dropout and op is aten.bernoulli_.float:
            return aten.fill_.Scalar, (args[0], args[1] if len(args) > 1 else 0.5), {}
        return op, args, {key: _widen(value) for key, value in kwargs.items()} if kwargs else kwargs

    def widened(self, op: Operator, args: Any) -> Any:
        # A view or a write must keep to the storage that it was given.
        if op.is_view:
            return args
        return (args[0], *_widen(args[1:])) if writes_first_argument(op) else _widen(args)

    @contextmanager
    def running(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with eager(), unwinding(), self:
                yield
        finally:
            torch.set_default_dtype(before)
