"""Look at the operators of a run in the model's own dtypes, which a trace would replace by float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, Generic, TypeVar

from torch import Tensor

from vitspec.locations import innermost
from vitspec.results import Location
from vitspec.tracing.private import Mode, Operator, base_name, unwinding

Seen = TypeVar("Seen")


class _Watcher(Mode, Generic[Seen]):
    def __init__(self, notice: Callable[[Operator, Any, Any], Seen | None]) -> None:
        super().__init__()
        self.notice = notice
        self.seen: list[tuple[Seen, Location | None]] = []

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if (noticed := self.notice(op, args, result)) is not None:
            self.seen.append((noticed, innermost(walk_stack(None))))
        return result


@contextmanager
def noticing(notice: Callable[[Operator, Any, Any], Seen | None]) -> Iterator[list[tuple[Seen, Location | None]]]:
    """`notice` gets each operator, its arguments and its result. What it returns is listed with the user's line."""
    with unwinding(), _Watcher(notice) as watcher:
        yield watcher.seen


def not_finite(op: Operator, _: Any, result: Any) -> bool | None:
    """To be given to `noticing`. Minus infinity is how a mask is written, and fresh memory holds anything."""
    result = result[0] if isinstance(result, tuple | list) and result else result
    if not (isinstance(result, Tensor) and result.is_floating_point()) or "empty" in base_name(op):
        return None
    return bool(result.isnan().any() | result.isposinf().any()) or None
