"""Undo what a model's code caches where a copy of the model does not reach: on its classes, and in globals.

A table that was cached there during an examination would be in float64, and made from vitspec's drawn weights.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import _lru_cache_wrapper
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from vitspec.implementations.arguments.signatures import names_in
from vitspec.locations import is_users

_CONTAINERS = (dict, list, deque)
_DEEPEST = 4  # containers within containers, in which a table is still looked for
_ABSENT = object()

Slot = tuple[type | ModuleType, str]  # an attribute of a class, or a global


@contextmanager
def caches_restored(model: nn.Module) -> Iterator[None]:
    """Only what holds a tensor is put back, and only where the model's own code can have changed it."""
    slots, defaults = _reached(model)
    before = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in slots}
    attributes = [value for module in model.modules() for value in vars(module).values()]
    members = [value.__func__ if isinstance(value, staticmethod | classmethod) else value for value in before.values()]
    values = [*members, *defaults, *attributes]
    contents = [(container, _entries(container)) for container in _containers(values)]
    memos = [(value, value.cache_info().currsize) for value in values if isinstance(value, _lru_cache_wrapper)]
    try:
        yield
    finally:
        for (owner, name), value in before.items():
            now = vars(owner).get(name, _ABSENT)
            if now is not value and _holds_tensor(now):
                delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        for container, entries in contents:
            if _identities(_entries(container)) != _identities(entries) and _holds_tensor(container):
                container.clear()
                container.update(entries) if isinstance(container, dict) else container.extend(entries.values())
        for memo, size in memos:
            if memo.cache_info().currsize != size:
                memo.cache_clear()


def _reached(model: nn.Module) -> tuple[set[Slot], list[Any]]:
    """The slots that the model's methods name, directly or through other functions, and those functions' defaults."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__ if _is_users(kind)}
    slots: set[Slot] = {(kind, name) for kind in classes for name in vars(kind)}
    pending = [vars(kind)[name] for kind, name in slots]
    defaults: list[Any] = []
    while pending:
        function = pending.pop()
        function = function.fget if isinstance(function, property) else function
        if isinstance(function, staticmethod | classmethod | _lru_cache_wrapper) or inspect.isfunction(function):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if not (inspect.isfunction(function) and _is_users(function)):
            continue
        home, names = sys.modules[function.__module__], set(names_in(function.__code__))
        named = (vars(home).get(name) for name in names)
        owners = [home, *classes, *(one for one in named if isinstance(one, type | ModuleType) and _is_users(one))]
        fresh = {(owner, name) for owner in owners for name in names} - slots
        slots |= fresh
        pending += (vars(owner)[name] for owner, name in fresh if name in vars(owner))
        defaults += function.__defaults__ or ()
    return slots, defaults


def _is_users(item: Any) -> bool:
    """Of a module, a class or a function. A notebook's have no file."""
    module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
    if module is None:
        return False
    file = vars(module).get("__file__")
    return is_users(file) if file else module.__name__ == "__main__"


def _containers(values: Iterable[Any], depth: int = _DEEPEST) -> Iterator[Any]:
    for value in values:
        if depth and isinstance(value, _CONTAINERS):
            yield value
            yield from _containers(_entries(value).values(), depth - 1)


def _entries(container: Any) -> dict[Any, Any]:
    return dict(dict.items(container) if isinstance(container, dict) else enumerate(container))


def _identities(entries: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in entries.items()]


def _holds_tensor(value: Any, depth: int = _DEEPEST) -> bool:
    if depth and isinstance(value, (*_CONTAINERS, tuple)):
        return any(_holds_tensor(entry, depth - 1) for entry in _entries(value).values())
    return isinstance(value, Tensor)
