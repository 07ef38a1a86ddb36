"""Look at the operators of a run in the model's own dtypes, which a trace would replace by float64."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, Generic, TypeVar

from torch import Tensor

from vitspec.locations import innermost
from vitspec.results import Location
from vitspec.torch_private import Mode, Operator, base_name, storage_id, unwinding, written_by

Seen = TypeVar("Seen")


class _Watcher(Mode, Generic[Seen]):
    def __init__(self, notice: Callable[[Operator, Any, Any], Seen | None]) -> None:
        super().__init__()
        self.notice = notice
        self.seen: list[tuple[Seen, Location | None]] = []

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        noticed = self.notice(op, args, result)
        if noticed is not None:
            self.seen.append((noticed, innermost(walk_stack(sys._getframe()))))
        return result


@contextmanager
def noticing(notice: Callable[[Operator, Any, Any], Seen | None]) -> Iterator[list[tuple[Seen, Location | None]]]:
    """Show `notice` each operator, its arguments and its result, and list what it returns with the user's line."""
    with unwinding(), _Watcher(notice) as watcher:
        yield watcher.seen


class _WriteWatcher(Mode):
    def __init__(self, lines: Mapping[int, list[Location | None]]) -> None:
        super().__init__()
        self.lines = lines  # by storage

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in self.lines.keys() & map(storage_id, written_by(op, args, kwargs or {})):
            self.lines[storage].append(innermost(walk_stack(sys._getframe())))
        return op(*args, **kwargs or {})


@contextmanager
def writes(*groups: Iterable[Tensor]) -> Iterator[list[list[Location | None]]]:
    """List, for each group of tensors, the user's lines that write to one of them."""
    found: list[list[Location | None]] = [[] for _ in groups]
    by_storage = {}
    for group, lines in zip(groups, found, strict=True):
        for tensor in group:
            by_storage[storage_id(tensor)] = lines
    with unwinding(), _WriteWatcher(by_storage):
        yield found


def first_result(result: Any) -> Tensor | None:
    """Return the tensor that an operator gives, or the first of several."""
    if isinstance(result, tuple | list) and result:
        result = result[0]
    return result if isinstance(result, Tensor) else None


def not_finite(op: Operator, _: Any, result: Any) -> bool | None:
    """Notice an operator that gives NaN or +inf. Minus infinity is how a mask is written."""
    first = first_result(result)
    if first is None or not first.is_floating_point() or "empty" in base_name(op):  # fresh memory holds anything
        return None
    return bool(first.isnan().any() | first.isposinf().any()) or None
