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

WIRED_AT = "_vitspec_wired_at"  # the attribute of an operation that holds the lines that wired it
_SETTINGS = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}


class _KerasFinder(MetaPathFinder):
    """Gives the import of `keras` a _KerasLoader."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "keras":
            return None
        spec = PathFinder.find_spec(name)
        if spec and spec.loader:
            spec.loader = _KerasLoader(spec.loader)
        return spec


class _KerasLoader(Loader):
    """Imports Keras with the environment variables that choose its backend, and then restores them."""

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
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
        _note_wiring()


@contextmanager
def keras_on_torch() -> Iterator[None]:
    """Surround code that may import Keras, or build a functional model. Keras itself is not imported for it."""
    _note_wiring()
    finder = _KerasFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _note_wiring() -> None:
    """Make operations remember the lines that wire them. A functional model runs none of those when it is called."""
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
