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

from vitspec.implementations.finding.notebook.changes import AccessPath, How, Mutation
from vitspec.implementations.finding.notebook.effects import IN_PLACE
from vitspec.implementations.finding.notebook.statements import EVERYTHING
from vitspec.locations import project_file

_UNCHANGEABLE = (type(None), int, float, complex, str, bytes, range, PurePath, np.generic, torch.device, torch.dtype)
_ARRAYS = (torch.Tensor, np.ndarray)


def damaged(change: Mutation, names: Mapping[str, Any], imported: Mapping[str, str]) -> set[str]:
    """Return the globals whose values can no longer be trusted, since this change may have been left undone.

    `names` are the notebook's globals as they are now. EVERYTHING is returned if a library was to be patched.
    """
    path = change.path
    if change.how is How.PERHAPS:
        return set()
    own = without_dunders(names)
    if path.name == EVERYTHING:
        return {name for name, value in own.items() if not _is_a_librarys(value)}
    if change.how is How.BOUND:
        value = names.get(path.name)
        is_imported_already = isinstance(value, ModuleType) and imported.get(path.name) == value.__name__
        return set() if is_imported_already else {path.name}
    if path.name not in names:
        return set()

    target, is_exact = _object_at(path, names)
    if change.word == "__call__" and hasattr(target, "__self__") and not isinstance(target.__self__, ModuleType):
        target = target.__self__  # it was a bound method
    if change.how is How.INSIDE:
        target = _module_of(target)
    if not _could_change(target, is_exact, change, names, imported):
        return set()
    if _is_a_librarys(target):
        replaces_code = inspect.isclass(target) or callable(getattr(target, change.word, None))
        return {EVERYTHING} if change.how is How.SET and replaces_code else set()
    return {name for name, value in own.items() if _reaches(value, target)}


def without_dunders(names: Mapping[str, Any]) -> dict[str, Any]:
    """Return a module's globals without Python's own, such as `__builtins__`."""
    return {name: value for name, value in names.items() if not name.startswith("__")}


def _object_at(path: AccessPath, names: Mapping[str, Any]) -> tuple[Any, bool]:
    """Follow a path as far as it leads. Return the object there, and whether it is the very one that is meant."""
    target = names[path.name]
    for attribute in path.attributes:
        if isinstance(target, _ARRAYS):  # `.data` and `.T` are other objects with the same memory
            break
        try:
            target = getattr(target, attribute)
        except Exception:  # the statement itself might have added it
            return target, False
    return target, path.is_exact


def _module_of(value: Any) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    return inspect.getmodule(value)


def _could_change(
    target: Any, is_exact: bool, change: Mutation, names: Mapping[str, Any], imported: Mapping[str, str]
) -> bool:
    """Tell from the real object whether a change that the syntax allows could have happened to it."""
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
        return project_file(_module_of(names[change.caller])) is not None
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


def _is_a_librarys(value: Any) -> bool:
    """Tell whether a value is a module, a class or a function that the project did not write."""
    if isinstance(value, ModuleType):
        return project_file(value) is None
    if inspect.isclass(value) or inspect.isroutine(value):
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        return project_file(module) is None
    return False


def _reaches(start: Any, target: Any) -> bool:
    """Tell whether an object is the target or holds it.

    A notebook's function does not count as holding the globals: one that was left out is missed when the function runs.
    """
    pending = [start]
    seen = set()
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
