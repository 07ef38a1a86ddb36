"""Let Keras start on its torch backend, whichever the model's file asks for, and note where each operation is wired."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from traceback import walk_stack
from types import ModuleType
from typing import Any

from vitspec.locations import users_lines

WIRED_AT = "_vitspec_wired_at"
_SETTINGS = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "keras" else None
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    def __init__(self, own: Loader) -> None:
        self.own = own

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.own
        before = {name: os.environ.get(name) for name in _SETTINGS}
        os.environ.update(_SETTINGS)
        try:
            self.own.exec_module(module)
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
        _note_wiring()


@contextmanager
def keras_on_torch() -> Iterator[None]:
    """For code that may import Keras, or build a functional model. Keras itself is not imported for it."""
    _note_wiring()
    sys.meta_path.insert(0, finder := _Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _note_wiring() -> None:
    """A functional model runs none of its author's lines when it is called."""
    for name in ("Operation", "Layer"):
        kind: Any = getattr(sys.modules.get("keras"), name, None)
        if kind and not hasattr(kind.symbolic_call, WIRED_AT):
            kind.symbolic_call = _noting(kind.symbolic_call)


def _noting(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def symbolic_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Not by setattr, through which Keras would look into the value.
        vars(self).setdefault(WIRED_AT, users_lines(walk_stack(sys._getframe())))
        return call(self, *args, **kwargs)

    setattr(symbolic_call, WIRED_AT, True)
    return symbolic_call
