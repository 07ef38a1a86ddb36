"""The caches that all instances of a model share: in its modules' globals, and on its classes.

Putting a model's attributes back does not empty these, so a first call would find them filled.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from vitspec.locations import is_projects, is_users
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash, Unverified


@dataclass(frozen=True, eq=False)
class SharedCache:
    """A dict of tensors, or a function under `functools.lru_cache`, and the module or class that holds it."""

    holder: Any
    name: str

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Let the enclosed code start with nothing cached, and put back what was there."""
        held = vars(self.holder)[self.name]
        with ExitStack() as undo:
            if isinstance(held, dict):
                undo.callback(held.update, dict(held))
                undo.callback(held.clear)
                held.clear()
            else:
                function = getattr(held, "__func__", held)  # it may be a static method
                fresh = lru_cache(**function.cache_parameters())(function.__wrapped__)
                undo.callback(setattr, self.holder, self.name, held)
                setattr(self.holder, self.name, fresh if function is held else type(held)(fresh))
            yield


@contextmanager
def emptied(caches: Sequence[SharedCache]) -> Iterator[None]:
    with ExitStack() as stack:
        for cache in caches:
            stack.enter_context(cache.emptied())
        yield


def shared_caches(model: ModelCase) -> list[SharedCache]:
    """List the caches that a call of the model fills. A table of constants is not filled again, and so is none."""
    found = []
    for holder in _holders(model):
        for name, held in list(vars(holder).items()):
            if _may_be_a_cache(held):
                cache = SharedCache(holder, name)
                with cache.emptied(), suppress(Crash, Unverified):
                    model.as_built(model.batch)
                    if _entries(vars(holder)[name]):
                        found.append(cache)
    return found


def _holders(model: ModelCase) -> list[Any]:
    """List the model's own classes, their modules, and the modules of the project's functions that those import."""
    holders = []
    for kind in dict.fromkeys(type(module) for module in model.contents.modules.values()):
        forward = inspect.getattr_static(kind, "forward")  # a scripted module's class raises when asked for it
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code and is_users(code.co_filename) and kind.__module__ in sys.modules:
            holders += [kind, sys.modules[kind.__module__]]
    for holder in list(dict.fromkeys(holders)):
        for held in list(vars(holder).values()):
            if inspect.isfunction(held) and is_projects(held.__code__.co_filename) and held.__module__ in sys.modules:
                holders.append(sys.modules[held.__module__])
    return list(dict.fromkeys(holders))


def _may_be_a_cache(held: Any) -> bool:
    if isinstance(held, dict):
        return any(_holds_a_tensor(entry) for entry in held.values())
    function = held.__func__ if isinstance(held, staticmethod | classmethod) else held
    return isinstance(function, _CACHED_FUNCTION) and _entries(held) > 0


def _entries(cache: Any) -> int:
    if isinstance(cache, dict):
        return len(cache)
    return getattr(cache, "__func__", cache).cache_info().currsize


def _holds_a_tensor(entry: Any) -> bool:
    if isinstance(entry, tuple | list):
        return any(isinstance(item, Tensor) for item in entry)
    return isinstance(entry, Tensor)


_CACHED_FUNCTION = type(lru_cache(len))
