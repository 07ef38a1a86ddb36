"""Find the globals that a statement could have changed, had it run to its end. A model must not read those."""

import gc
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from vitspec.implementations.finding.notebook.effects import IN_PLACE, Change, How
from vitspec.implementations.finding.notebook.statements import EVERYTHING
from vitspec.locations import is_installed, is_users

_UNCHANGEABLE = (type(None), int, float, complex, str, bytes, range, PurePath, np.generic, torch.device, torch.dtype)
_ARRAYS = (torch.Tensor, np.ndarray)


def damaged(change: Change, names: Mapping[str, Any], imported: Mapping[str, str]) -> set[str]:
    """The names whose values can no longer be trusted. EVERYTHING is among them if a library was to be patched."""
    place = change.place
    if change.how is How.PERHAPS:
        return set()
    if place.name == EVERYTHING:
        return {name for name, value in names.items() if not name.startswith("__") and not _is_a_librarys(value)}
    if change.how is How.BOUND:
        value = names.get(place.name)
        is_imported_already = isinstance(value, ModuleType) and imported.get(place.name) == value.__name__
        return set() if is_imported_already else {place.name}
    if place.name not in names:
        return set()
    target, is_exact = names[place.name], place.is_exact
    for step in place.steps:
        if isinstance(target, _ARRAYS):  # `.data` and `.T` are other objects with the same memory
            break
        try:
            target = getattr(target, step)
        except Exception:  # the statement itself might have added it
            is_exact = False
            break
    if change.word == "__call__" and not isinstance(getattr(target, "__self__", sys), ModuleType):
        target = target.__self__  # a bound method
    if change.how is How.INSIDE:
        target = target if isinstance(target, ModuleType) else inspect.getmodule(target)
    if not _could_change(target, is_exact, change, names, imported):
        return set()
    if _is_a_librarys(target):
        replaces_code = inspect.isclass(target) or callable(getattr(target, change.word, None))
        return {EVERYTHING} if change.how is How.SET and replaces_code else set()
    return {name for name, value in names.items() if not name.startswith("__") and _reaches(value, target)}


def _could_change(
    target: Any, is_exact: bool, change: Change, names: Mapping[str, Any], imported: Mapping[str, str]
) -> bool:
    if _is_unchangeable(target):
        return False
    if change.how in (How.SET, How.INSIDE):
        return True
    may_be_itself = is_exact or (change.how is How.CALLED and hasattr(target, change.word))
    if not may_be_itself and all(map(_is_unchangeable, _contents(target))):  # `plt.title(class_names[index])`
        return False
    is_in_place = change.word.endswith("_") or change.word in IN_PLACE
    if isinstance(target, _ARRAYS):
        return is_in_place
    if change.how is How.CALLED:
        called = target if change.word == "__call__" else getattr(target, change.word, None)
        return not isinstance(called, nn.Module)  # a forward pass
    if is_in_place or (isinstance(target, nn.Module | type) and change.how is How.HANDED):
        return True
    # Plots and loggers are handed lists and configs all the time, and a library leaves those alone.
    if change.caller in names:
        caller = names[change.caller]
        return _is_projects_module(caller if isinstance(caller, ModuleType) else inspect.getmodule(caller))
    return change.caller in imported and not change.by_keyword


def _is_unchangeable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_unchangeable, value))
    return isinstance(value, _UNCHANGEABLE)


def _contents(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return value
    return [value]


def _is_projects_module(value: Any) -> bool:
    file = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    return file is not None and is_users(file) and not is_installed(file)


def _is_a_librarys(value: Any) -> bool:
    """Whether it is a module, a class or a function that the project did not write."""
    if isinstance(value, ModuleType):
        return not _is_projects_module(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return not _is_projects_module(sys.modules.get(getattr(value, "__module__", None) or ""))
    return False


def _reaches(start: Any, target: Any) -> bool:
    """Whether an object is the target or holds it. What a function reads from the globals is missed when it runs."""
    pending, seen = [start], set()
    while pending:
        value = pending.pop()
        if value is target:
            return True
        if id(value) not in seen and not isinstance(value, _UNCHANGEABLE):
            seen.add(id(value))
            pending += _held_by(value)
    return False


def _held_by(value: Any) -> list[Any]:
    if _is_a_librarys(value):
        return []
    if isinstance(value, FunctionType):
        is_imported = value.__code__.co_filename.endswith(".py")  # so its globals are not the notebook's
        module = sys.modules.get(value.__module__) if is_imported else None
        return [value.__defaults__, value.__kwdefaults__, value.__closure__, module]
    return gc.get_referents(value)
