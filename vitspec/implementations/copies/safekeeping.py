"""Keep a built model of the caller's as it was.

vitspec works on a copy wherever one can be made. What the model's code caches where a copy does not reach, on its
classes and in globals, is undone afterwards: a table that was cached there during an examination would be in float64,
and made from vitspec's drawn weights.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import _lru_cache_wrapper
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from vitspec.config.settings import Settings
from vitspec.errors import one_line
from vitspec.frameworks.registry import is_foreign
from vitspec.implementations.arguments.introspection import names_in
from vitspec.implementations.copies.copying import Copier, Entangled
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.loading import load, owner_of
from vitspec.implementations.running.construction import check_size
from vitspec.locations import is_users
from vitspec.tracing.weights import is_unfinished

_CONTAINERS = (dict, list, deque)
_DEEPEST = 4  # containers within containers, in which a table is still looked for
_ABSENT = object()

_Variable = tuple[type | ModuleType, str]  # an attribute of a class, or a global of a module


@dataclass(frozen=True)
class Kept:
    """What vitspec may work on in place of the caller's model."""

    model: Any
    caveat: str | None = None  # set if that is the caller's own model
    loaded: Implementation | None = None  # of the copy, which had to be run once


@contextmanager
def safely(target: Any, settings: Settings) -> Iterator[Kept]:
    """Give a copy of a built torch model, or of a method of one. Any other target is passed on as it is."""
    model = target if isinstance(target, nn.Module) else owner_of(target)
    if model is None or is_foreign(model):
        yield Kept(target)
        return
    check_size(model, f"{type(model).__name__}(...)", settings)
    with _caches_restored(model):
        yield _copied(model, target, settings)


def _copied(model: nn.Module, target: Any, settings: Settings) -> Kept:
    """Copy a model, and run the copy once to see that it reaches none of the original's tensors."""
    copier = Copier()
    try:
        copy = copier.copy(model)
    except Exception as error:  # anything that the model holds may refuse, in its own way
        return _uncopied(model, target, one_line(error))
    if target is not model:  # it is a method
        copy = getattr(copy, target.__name__)
    try:
        with copier.originals_barred():
            loaded = load(copy, settings)
    except Entangled:
        return _uncopied(model, target, "its code reaches its tensors through a global variable")
    if is_unfinished(model):  # that run has finished the lazy copy, which must be loaded anew
        return Kept(copy)
    return Kept(copy, loaded=loaded)


def _uncopied(model: nn.Module, target: Any, why: str) -> Kept:
    return Kept(
        target,
        f"{type(model).__name__} cannot be copied ({why}), so vitspec ran the model itself. Its tensors were set aside "
        "meanwhile and are back as they were, but its hooks have run, and another thread could not have used it.",
    )


@contextmanager
def _caches_restored(model: nn.Module) -> Iterator[None]:
    """Undo afterwards what the model's code has cached in a variable, in a container or with `lru_cache`.

    Only what holds a tensor is put back, and only where the model's own code can have changed it.
    """
    variables, defaults = _reached_by_code(model)
    values_before = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in variables}

    reached = []
    for value in values_before.values():
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        reached.append(value)
    reached += defaults
    for module in model.modules():
        reached += vars(module).values()
    entries_before = [(container, _entries(container)) for container in _containers(reached)]
    memos = [value for value in reached if isinstance(value, _lru_cache_wrapper)]
    sizes_before = [(memo, memo.cache_info().currsize) for memo in memos]

    try:
        yield
    finally:
        for (owner, name), value in values_before.items():
            _restore_variable(owner, name, value)
        for container, entries in entries_before:
            _restore_container(container, entries)
        for memo, size in sizes_before:
            if memo.cache_info().currsize != size:
                memo.cache_clear()


def _restore_variable(owner: type | ModuleType, name: str, before: Any) -> None:
    now = vars(owner).get(name, _ABSENT)
    if now is before or not _holds_tensor(now):
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _restore_container(container: Any, before: dict[Any, Any]) -> None:
    if _identities(_entries(container)) == _identities(before) or not _holds_tensor(container):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(before)
    else:
        container.extend(before.values())


def _reached_by_code(model: nn.Module) -> tuple[set[_Variable], list[Any]]:
    """Return the variables that the model's methods name, directly or through other functions, and their defaults.

    Bytecode tells which names a function uses, but not on what. So for `Tables.sines`, both `Tables` and `sines` are
    counted on the function's module, on the model's classes, and on each class or module that the function names.
    """
    classes: set[type] = set()
    for module in model.modules():
        classes.update(filter(_is_users_code, type(module).__mro__))
    variables: set[_Variable] = set()
    pending = []
    for kind in classes:
        for name, member in vars(kind).items():
            variables.add((kind, name))
            pending.append(member)

    defaults: list[Any] = []
    while pending:
        function = _users_function(pending.pop())
        if function is None:
            continue
        defaults += function.__defaults__ or ()
        home = sys.modules[function.__module__]
        names = set(names_in(function.__code__))
        owners: list[type | ModuleType] = [home, *classes]
        for name in names:
            value = vars(home).get(name)
            if isinstance(value, type | ModuleType) and _is_users_code(value):
                owners.append(value)
        for owner in owners:
            for name in names:
                if (owner, name) not in variables:
                    variables.add((owner, name))
                    pending.append(vars(owner).get(name))
    return variables, defaults


def _users_function(member: Any) -> FunctionType | None:
    """Return the user's plain function behind a method, a property or a decorator, if there is one."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod | _lru_cache_wrapper | FunctionType):
        member = inspect.unwrap(member)  # type: ignore[arg-type]
    if isinstance(member, FunctionType) and _is_users_code(member):
        return member
    return None


def _is_users_code(code: Any) -> bool:
    """Tell whether a module, a class or a function is the user's."""
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None:
        return False
    file = vars(module).get("__file__")
    if not file:  # a notebook has none
        return module.__name__ == "__main__"
    return is_users(file)


def _containers(values: Iterable[Any], depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield the containers among the values, and those inside them."""
    if depth == 0:
        return
    for value in values:
        if isinstance(value, _CONTAINERS):
            yield value
            yield from _containers(_entries(value).values(), depth - 1)


def _entries(container: Any) -> dict[Any, Any]:
    """Return a container's items by key or by index."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    return dict(enumerate(container))


def _identities(entries: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in entries.items()]


def _holds_tensor(value: Any, depth: int = _DEEPEST) -> bool:
    if depth > 0 and isinstance(value, (*_CONTAINERS, tuple)):
        return any(_holds_tensor(entry, depth - 1) for entry in _entries(value).values())
    return isinstance(value, Tensor)
