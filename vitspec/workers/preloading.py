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
from pathlib import Path
from types import ModuleType

from vitspec.compat import warnings_ignored

_LIBRARIES = ("timm", "torchvision", "transformers")
_PREFIXES = {"hf": "transformers"}  # of `--impl`, where it is not the library's name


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
    absent = [library for library in _LIBRARIES if library not in sys.modules and _is_installed(library)]
    try:
        yield
    finally:
        for library in absent:
            if library in sys.modules:
                _SHELF.put(library)


def library_of(impl: str) -> list[str]:
    """The library that an implementation's name begins with, if any."""
    first = impl.replace(":", ".").partition(".")[0]
    return [library for library in _LIBRARIES if library == _PREFIXES.get(first, first)]


def imported_libraries() -> tuple[str, ...]:
    """The modules of the installed libraries that this process has imported."""
    installed = {library for library in _LIBRARIES if _is_in_site(getattr(sys.modules.get(library), "__file__", None))}
    return tuple(name for name in list(sys.modules) if _root(name) in installed)


def preload(modules: Iterable[str]) -> None:
    installed = set(filter(_is_installed, _LIBRARIES))
    with shelving(), warnings_ignored():
        for name in modules:
            if _root(name) in installed and name not in sys.modules:
                with suppress(Exception):  # the worker then meets the same error, and reports it as its model's
                    import_module(name)


def _root(name: str) -> str:
    return name.partition(".")[0]


def _is_installed(library: str) -> bool:
    """A copy in the user's own folders is their code, which the parent never runs."""
    spec = PathFinder.find_spec(library)
    return spec is not None and _is_in_site(spec.origin)


def _is_in_site(file: str | None) -> bool:
    return file is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
