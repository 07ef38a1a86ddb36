"""Import what `--impl` names: a module or a file, and perhaps an attribute of it."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line, suggestion
from vitspec.frameworks import registry
from vitspec.frameworks.keras.backend import keras_on_torch
from vitspec.guarding.scripts import guard_advice, statement_to_guard
from vitspec.implementations.finding.notebook import cells
from vitspec.implementations.finding.notebook.running import Imported, import_notebook
from vitspec.implementations.running.guard import guarded
from vitspec.locations import is_installed, is_reference, is_users, raised_at, shown_path, where
from vitspec.workers.child import in_worker

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+(\.+)", re.MULTILINE)


class Resolved(NamedTuple):
    found: Any  # a module, a class, a factory or a built model
    names: tuple[str, ...]  # what is to be looked up in the model, once that is built
    taken: tuple[str, ...]  # the fixed arguments that were a notebook's globals
    untrained: str | None = None  # why a notebook's built model lacks the weights that it has in Jupyter


def resolve(impl: str, settings: Settings) -> Resolved:
    source, attribute = _split(impl)
    for folder in (Path.cwd() / "src", Path.cwd()):
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with guarded(settings, f"importing {source}", importing=True), keras_on_torch():
            names, taken, untrained = list(filter(None, attribute.split("."))), tuple[str, ...](), None
            if registry.is_model_file(source):
                return Resolved(registry.open_file(source), tuple(names), taken)
            if source.endswith(cells.SUFFIX):
                asked = names[0] if names else ""
                found, taken, untrained = _import_notebook(Path(source).expanduser(), asked, settings)
            else:
                found = _import_unshadowed(source) if in_worker() else _import(source)
            while names and not _is_of_the_model(found, names[0]):
                found = _attribute(found, names.pop(0), source)
            return Resolved(found, tuple(names), taken, untrained)
    except VitspecError:
        raise
    except Exception as error:
        raise import_failure(source, error) from None


def import_failure(source: str, error: Exception) -> VitspecError:
    if isinstance(error, SyntaxError):
        line = f"{shown_path(error.filename or source)}:{error.lineno}"
        return VitspecError(f"{source} has a syntax error at {line}: {error.msg}. Correct that line first.")
    if isinstance(error, ModuleNotFoundError):
        command = registry.install_command(error.name or "")
        return VitspecError(
            f"{source} needs the module {error.name or error}{where(error)}, which is not installed. Install it in "
            f"the environment that runs vitspec{f': {command}' if command else '.'}"
        )
    statement = statement_to_guard((frame.f_code, line) for frame, line in reversed(list(walk_tb(error.__traceback__))))
    return VitspecError(
        f"Importing {source} raised {one_line(error)}{where(error)}. The module must import cleanly. "
        f"{guard_advice(statement) if statement != raised_at(error) else guard_advice(None)}"
    )


def _import(source: str) -> Any:
    is_file = source.endswith(".py") or bool(re.search(r"[/\\]", source))
    return _import_file(Path(source).expanduser()) if is_file else _import_dotted(source)


def _import_unshadowed(source: str) -> Any:
    """A worker inherits what its parent has imported, which may be another checkout's `layers`.

    If the model's own change of `sys.path` leads such a name to another file, it is imported again without the first.
    """
    inherited = dict(sys.modules)
    files = {name: _project_file(module) for name, module in inherited.items() if "." not in name}
    findable = {name: file for name, file in files.items() if file and _found_at(name) == file}

    def forget_shadowed() -> bool:
        shadowed = {name for name, file in findable.items() if _found_at(name) not in (file, None)}
        for name, module in list(sys.modules.items()) if shadowed else ():
            if name.partition(".")[0] in shadowed or (name not in inherited and _project_file(module)):
                del sys.modules[name]
        return bool(shadowed)

    try:
        found = _import(source)
    except Exception:
        if not forget_shadowed():
            raise
        return _import(source)
    return _import(source) if forget_shadowed() else found


def _found_at(name: str) -> str | None:
    spec = PathFinder.find_spec(name)
    return spec.origin if spec else None


def _project_file(module: Any) -> str | None:
    """Its file, unless it is installed or part of Python. Not by `getattr`, which would wake a lazy module."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if file and is_users(file) and not is_installed(file) and not is_reference(file) else None


def _split(impl: str) -> tuple[str, str]:
    source, colon, attribute = impl.rpartition(":")
    # A colon may also belong to the path, as after a drive letter.
    return (
        (source, attribute)
        if colon and not re.search(r"[/\\]|\.(py|ipynb|onnx|keras)$", attribute.lower())
        else (impl, "")
    )


def _is_of_the_model(holder: Any, name: str) -> bool:
    """As opposed to a nested class, or a classmethod that builds the model. A built model's submodule is a model."""
    if registry.is_foreign(holder):
        return True
    if isinstance(holder, nn.Module):
        return not isinstance(getattr(holder, name, None), nn.Module)
    if registry.is_model_kind(holder):
        found = inspect.getattr_static(holder, name, None)
        is_method = inspect.isfunction(found) or (
            registry.framework_of(holder) and not isinstance(found, type | classmethod | staticmethod)
        )
        return found is None or bool(is_method) or isinstance(found, property)
    return (inspect.isfunction(holder) or isinstance(holder, partial)) and not hasattr(holder, name)


def _attribute(holder: Any, name: str, source: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        names = [*dir(holder), *(each.name for each in pkgutil.iter_modules(getattr(holder, "__path__", [])))]
        advice = suggestion(name, names) or " Name a model class, a factory or a built model in it."
        raise VitspecError(f"{source} has no attribute {name!r}.{advice}") from None


def _import_dotted(source: str) -> Any:
    parts = source.split(".")
    if not all(parts):
        raise VitspecError(f"{source!r} names no module or file. Write --impl as mypkg.vit or path/to/vit.py.")
    found: Any = None
    for count, part in enumerate(parts, 1):
        name = ".".join(parts[:count])
        if found is not None and not hasattr(found, "__path__"):
            found = _attribute(found, part, name.rpartition(".")[0])
            continue
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            if found is None:
                near = suggestion(part, {each.name for each in pkgutil.iter_modules()} - sys.stdlib_module_names)
                advice = near or " Install it, run from the folder that holds it, or give the path of its file."
                raise VitspecError(f"There is no module named {part!r}.{advice}") from None
            found = _attribute(found, part, name.rpartition(".")[0])
    return found


def _import_notebook(given: Path, asked: str, settings: Settings) -> Imported:
    file = _existing(given, given.resolve(), "notebook")
    with _importable(file.parent, file.parent):
        return import_notebook(file, asked, settings)


def _existing(given: Path, file: Path, kind: str) -> Path:
    suffix = cells.SUFFIX if kind == "notebook" else ".py"
    if not file.is_file() or file.suffix != suffix:
        near = suggestion(given.name, (each.name for each in given.parent.glob(f"*{suffix}")))
        raise VitspecError(f"There is no {kind} {given}.{near or f' Paths start from {Path.cwd()}.'}")
    return file


def _import_file(given: Path) -> ModuleType:
    file = _existing(given, (given / "__init__.py" if given.is_dir() else given).resolve(), "Python file")
    source = file.read_bytes()
    root = file.parent
    # Folders without __init__.py are packages too, if the file's relative imports say so.
    levels = max(map(len, _RELATIVE_IMPORT.findall(source)), default=0)
    while root != root.parent and (levels > 0 or (root / "__init__.py").is_file()):
        root, levels = root.parent, levels - 1
    parts = file.with_suffix("").relative_to(root).parts
    if root != file.parent and not any("." in part for part in parts):
        with _importable(root, file.parent):
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # Named after its whole path, so that it collides neither with another file nor with an installed module.
    name = f"{re.sub(r'[^0-9A-Za-z]', '_', file.stem)}_{zlib.crc32(bytes(file)):08x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _importable(file.parent, file.parent):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importable(root: Path, beside: Path) -> Iterator[None]:
    """Let a file import its own neighbours, even if others of the same names have been imported before."""
    local = {entry.stem for folder in (root, beside) for entry in folder.iterdir() if _is_code(entry)}
    clashing = {name for name in local if name in sys.modules and _is_foreign(sys.modules[name], root)}
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in clashing}

    sys.path.insert(0, str(root))
    # At the end too, and for good, because a constructor may import a neighbour later.
    for folder in (str(root), str(beside)):
        if folder not in sys.path[1:]:
            sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(str(root))
        if hidden:
            for name in [name for name in sys.modules if name.partition(".")[0] in clashing]:
                del sys.modules[name]
            sys.modules.update(hidden)


def _is_code(entry: Path) -> bool:
    return entry.suffix == ".py" or (entry.name.isidentifier() and entry.is_dir())


def _is_foreign(module: ModuleType, root: Path) -> bool:
    """Whether a module comes from another project's folder. Installed ones are never hidden."""
    origin = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if origin is None or module.__name__ in (*sys.stdlib_module_names, "vitspec", "__main__"):
        return False
    path = Path(origin).resolve()
    inside = root / module.__name__ in (path.with_suffix(""), path.parent)
    return not inside and not is_installed(str(path))
