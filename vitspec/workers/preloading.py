"""Import a model library once in the parent, and not for seconds in each worker.

A preloaded library is shelved: it is kept out of `sys.modules` until an import finds those very files. So a checkout
that brings its own copy of timm still gets that one, and no model can tell what the one before it imported.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from vitspec.compat import warnings_ignored
from vitspec.locations import is_installed
from vitspec.workers.collector import importing_for_good

_LIBRARIES = ("timm", "torchvision", "transformers")
# By the first word of `--impl`. transformers is lazy, so the module that costs the seconds is named.
_NEEDED = {"timm": "timm", "torchvision": "torchvision"} | dict.fromkeys(
    ("hf", "transformers"), "transformers.modeling_utils"
)
_LATE_IN_TORCH = "torch.fx.experimental.symbolic_shapes"  # with sympy; a backward pass would import it in each worker


class _Shelf(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.libraries: dict[str, dict[str, ModuleType]] = {}

    def put(self, library: str) -> None:
        names = [name for name in sys.modules if _root(name) == library]
        self.libraries[library] = {name: sys.modules.pop(name) for name in names}
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in self.libraries else None
        if spec is None or spec.origin != self.libraries[name][name].__file__:
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self.libraries.pop(module.__name__))  # an import returns what it then finds there


_SHELF = _Shelf()


@contextmanager
def shelving() -> Iterator[None]:
    """Shelve the libraries that the enclosed code imports. Those that the caller has imported stay."""
    absent = [library for library in _LIBRARIES if library not in sys.modules and _is_preloadable(library)]
    try:
        yield
    finally:
        for library in absent:
            if library in sys.modules:
                _SHELF.put(library)


def library_of(impl: str) -> list[str]:
    """What to preload for an implementation whose name begins with a library."""
    first = impl.replace(":", ".").partition(".")[0]
    return [_NEEDED[first]] if first in _NEEDED else []


def imported_libraries() -> tuple[str, ...]:
    """The modules of the installed libraries that this process has imported."""
    installed = {library for library in _LIBRARIES if is_installed(getattr(sys.modules.get(library), "__file__", None))}
    return tuple(name for name in list(sys.modules) if _root(name) in installed)


def preload(modules: Iterable[str]) -> None:
    installed = {"torch", *filter(_is_preloadable, _LIBRARIES)}
    with shelving(), warnings_ignored(), importing_for_good():
        for name in (_LATE_IN_TORCH, *modules):
            if _root(name) in installed and name not in sys.modules:
                with suppress(Exception):  # the worker then meets the same error, and reports it as its model's
                    import_module(name)


def _root(name: str) -> str:
    return name.partition(".")[0]


def _is_preloadable(library: str) -> bool:
    """A copy in the user's own folders is their code, which the parent never runs."""
    spec = PathFinder.find_spec(library)
    return spec is not None and is_installed(spec.origin)
