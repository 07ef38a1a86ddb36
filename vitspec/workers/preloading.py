"""Import a model library once in the parent, and not for seconds in each worker.

A preloaded library is shelved: it is kept out of `sys.modules` until an import finds those very files. So a checkout
that brings its own copy of timm still gets that one, and no model can tell what the one before it imported.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from vitspec.compat import warnings_ignored
from vitspec.locations import is_installed
from vitspec.workers.collector import importing_for_good

_LIBRARIES = ("timm", "torchvision", "transformers")
# By the first word of `--impl`. transformers is lazy, so the module that costs the seconds is named.
_MODULE_TO_PRELOAD = {
    "timm": "timm",
    "torchvision": "torchvision",
    "hf": "transformers.modeling_utils",
    "transformers": "transformers.modeling_utils",
}
_LATE_IN_TORCH = "torch.fx.experimental.symbolic_shapes"  # with sympy; a backward pass would import it in each worker


class _Shelf(MetaPathFinder, Loader):
    """Holds the modules of each shelved library, and hands them all back when the library is imported."""

    def __init__(self) -> None:
        self.libraries: dict[str, dict[str, ModuleType]] = {}

    def put(self, library: str) -> None:
        self.libraries[library] = pop_modules({library})
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.libraries:
            return None
        shelved_package = self.libraries[name][name]
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin != shelved_package.__file__:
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


def pop_modules(packages: Collection[str]) -> dict[str, Any]:
    """Take these packages and all their submodules out of `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if package_of(name) in packages]
    return {name: sys.modules.pop(name) for name in names}


def package_of(module: str) -> str:
    """Return the first word of a module's name: `timm` for `timm.models.deit`."""
    return module.partition(".")[0]


def library_of(impl: str) -> list[str]:
    """Return the modules to preload for an implementation whose name begins with a library."""
    first_word = package_of(impl.replace(":", "."))
    if first_word in _MODULE_TO_PRELOAD:
        return [_MODULE_TO_PRELOAD[first_word]]
    return []


def imported_libraries() -> tuple[str, ...]:
    """Return the modules of the installed libraries that this process has imported."""
    installed = set()
    for library in _LIBRARIES:
        file = getattr(sys.modules.get(library), "__file__", None)
        if is_installed(file):
            installed.add(library)
    return tuple(name for name in list(sys.modules) if package_of(name) in installed)


def preload(modules: Iterable[str]) -> None:
    """Import those of the modules that belong to an installed library, and shelve them."""
    installed = {"torch", *filter(_is_preloadable, _LIBRARIES)}
    with shelving(), warnings_ignored(), importing_for_good():
        for name in (_LATE_IN_TORCH, *modules):
            if package_of(name) in installed and name not in sys.modules:
                with suppress(Exception):  # the worker then meets the same error, and reports it as its model's
                    import_module(name)


def _is_preloadable(library: str) -> bool:
    """Tell whether an import finds an installed copy. One in the user's folders is code that the parent never runs."""
    spec = PathFinder.find_spec(library)
    return spec is not None and is_installed(spec.origin)
