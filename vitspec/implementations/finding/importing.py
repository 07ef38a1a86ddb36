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
from vitspec.implementations.finding.notebook.running import ImportedNotebook, import_notebook
from vitspec.locations import is_installed, is_reference, project_file, raised_at, shown_path, where
from vitspec.running.guard import guarded
from vitspec.workers.child import in_worker
from vitspec.workers.preloading import package_of, pop_modules

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+(\.+)", re.MULTILINE)
_PATH_SEPARATOR = re.compile(r"[/\\]")
_FILE_SUFFIX = re.compile(r"\.(py|ipynb|onnx|keras)$")


class Resolved(NamedTuple):
    """What an implementation's name leads to, before anything is built."""

    found: Any  # a module, a class, a factory or a built model
    names: tuple[str, ...]  # what is to be looked up in the model, once that is built
    taken: tuple[str, ...]  # the fixed arguments that were a notebook's globals
    untrained: str | None = None  # why a notebook's built model lacks the weights that it has in Jupyter


def resolve(impl: str, settings: Settings) -> Resolved:
    """Import the module, file or notebook that `impl` names, under guard, and follow the attributes after its colon."""
    source, attribute = _split(impl)
    names = [name for name in attribute.split(".") if name]
    for folder in (Path.cwd() / "src", Path.cwd()):
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with guarded(settings, f"importing {source}", importing=True), keras_on_torch():
            return _resolve_unguarded(source, names, settings)
    except VitspecError:
        raise
    except Exception as error:
        raise import_failure(source, error) from None


def _resolve_unguarded(source: str, names: list[str], settings: Settings) -> Resolved:
    if registry.is_model_file(source):
        return Resolved(registry.open_file(source), tuple(names), taken=())
    found: Any
    taken: tuple[str, ...] = ()
    untrained = None
    if source.endswith(cells.SUFFIX):
        asked = names[0] if names else ""
        found, taken, untrained = _import_notebook(Path(source).expanduser(), asked, settings)
    elif in_worker():
        found = _import_unshadowed(source)
    else:
        found = _import(source)
    while names and not _is_of_the_model(found, names[0]):
        found = _attribute(found, names[0], source)
        names = names[1:]
    return Resolved(found, tuple(names), taken, untrained)


def import_failure(source: str, error: Exception) -> VitspecError:
    """Explain an error that importing `source` raised, and say what to do about it."""
    if isinstance(error, SyntaxError):
        line = f"{shown_path(error.filename or source)}:{error.lineno}"
        return VitspecError(f"{source} has a syntax error at {line}: {error.msg}. Correct that line first.")
    if isinstance(error, ModuleNotFoundError):
        command = registry.install_command(error.name or "")
        ending = f": {command}" if command else "."
        return VitspecError(
            f"{source} needs the module {error.name or error}{where(error)}, which is not installed. Install it in "
            f"the environment that runs vitspec{ending}"
        )
    lines = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    statement = statement_to_guard(reversed(lines))
    if statement == raised_at(error):  # the message names that line already
        statement = None
    return VitspecError(
        f"Importing {source} raised {one_line(error)}{where(error)}. The module must import cleanly. "
        f"{guard_advice(statement)}"
    )


def _split(impl: str) -> tuple[str, str]:
    """Split `vit.py:ViT` into what is imported and the attribute, which may be empty."""
    source, colon, attribute = impl.rpartition(":")
    # A colon may also belong to the path, as after a drive letter.
    if not colon or _PATH_SEPARATOR.search(attribute) or _FILE_SUFFIX.search(attribute.lower()):
        return impl, ""
    return source, attribute


def _import(source: str) -> Any:
    if source.endswith(".py") or _PATH_SEPARATOR.search(source):
        return _import_file(Path(source).expanduser())
    return _import_dotted(source)


def _import_unshadowed(source: str) -> Any:
    """Import in a worker, which has inherited its parent's modules. One of those may be another checkout's `layers`.

    If the model's own change of `sys.path` leads such a name to another file, it is imported again without the first.
    """
    inherited = dict(sys.modules)
    files = {}  # of the project's top-level modules, where an import would find them now
    for name, module in inherited.items():
        if "." not in name:
            file = _checkout_file(module)
            if file and _found_at(name) == file:
                files[name] = file

    def forget_shadowed() -> bool:
        """If a name now leads elsewhere, forget it, and all of the project's that may have imported it since."""
        shadowed = {name for name, file in files.items() if _found_at(name) not in (file, None)}
        if not shadowed:
            return False
        for name, module in list(sys.modules.items()):
            if package_of(name) in shadowed or (name not in inherited and _checkout_file(module)):
                del sys.modules[name]
        return True

    try:
        found = _import(source)
    except Exception:
        if not forget_shadowed():
            raise
        return _import(source)
    if forget_shadowed():
        return _import(source)
    return found


def _found_at(name: str) -> str | None:
    """Return the file to which `sys.path` leads a top-level name, whatever has been imported under it."""
    spec = PathFinder.find_spec(name)
    return spec.origin if spec else None


def _checkout_file(module: object) -> str | None:
    """Return a module's file, unless it is installed, or part of Python or of vitspec."""
    file = project_file(module)
    if file is None or is_reference(file):
        return None
    return file


def _is_of_the_model(holder: Any, name: str) -> bool:
    """Tell whether an attribute can be looked up only once the model is built, as a method or a layer can.

    A nested class, or a classmethod that builds the model, is looked up at once. So is a built model's submodule, which
    is a model itself.
    """
    if registry.is_foreign(holder):
        return True
    if isinstance(holder, nn.Module):
        return not isinstance(getattr(holder, name, None), nn.Module)
    if registry.is_model_kind(holder):
        member = inspect.getattr_static(holder, name, None)
        if member is None or inspect.isfunction(member) or isinstance(member, property):
            return True
        # Other frameworks wrap their methods in objects of their own.
        return bool(registry.framework_of(holder)) and not isinstance(member, type | classmethod | staticmethod)
    is_factory = inspect.isfunction(holder) or isinstance(holder, partial)
    return is_factory and not hasattr(holder, name)


def _attribute(holder: Any, name: str, source: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        names = dir(holder)
        names += [submodule.name for submodule in pkgutil.iter_modules(getattr(holder, "__path__", []))]
        advice = suggestion(name, names) or " Name a model class, a factory or a built model in it."
        raise VitspecError(f"{source} has no attribute {name!r}.{advice}") from None


def _import_dotted(source: str) -> Any:
    """Follow a dotted name word by word. Each word is a submodule if there is one, and otherwise an attribute."""
    words = source.split(".")
    if not all(words):
        raise VitspecError(f"{source!r} names no module or file. Write --impl as mypkg.vit or path/to/vit.py.")
    found: Any = None
    for index, word in enumerate(words):
        holder_name = ".".join(words[:index])
        name = ".".join(words[: index + 1])
        if found is not None and not hasattr(found, "__path__"):  # it is no package
            found = _attribute(found, word, holder_name)
            continue
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            if found is None:
                raise _no_such_module(word) from None
            found = _attribute(found, word, holder_name)
    return found


def _no_such_module(name: str) -> VitspecError:
    importable = {module.name for module in pkgutil.iter_modules()} - sys.stdlib_module_names
    advice = suggestion(name, importable)
    advice = advice or " Install it, run from the folder that holds it, or give the path of its file."
    return VitspecError(f"There is no module named {name!r}.{advice}")


def _import_notebook(given: Path, asked: str, settings: Settings) -> ImportedNotebook:
    file = given.resolve()
    _require_file(given, file, cells.SUFFIX, "notebook")
    with _importable(file.parent, file.parent):
        return import_notebook(file, asked, settings)


def _require_file(given: Path, file: Path, suffix: str, kind: str) -> None:
    """Raise unless `file`, to which the user's path `given` leads, exists and has this suffix."""
    if file.is_file() and file.suffix == suffix:
        return
    neighbours = [neighbour.name for neighbour in given.parent.glob(f"*{suffix}")]
    advice = suggestion(given.name, neighbours) or f" Paths start from {Path.cwd()}."
    raise VitspecError(f"There is no {kind} {given}.{advice}")


def _import_file(given: Path) -> ModuleType:
    """Import a file or a package's folder: under its dotted name if it lies in a package, and otherwise by itself."""
    file = given / "__init__.py" if given.is_dir() else given
    file = file.resolve()
    _require_file(given, file, ".py", "Python file")
    source = file.read_bytes()
    root = _folder_above_packages(file, source)
    words = file.with_suffix("").relative_to(root).parts
    if root != file.parent and not any("." in word for word in words):
        with _importable(root, file.parent):
            return importlib.import_module(".".join(words).removesuffix(".__init__"))
    # Named after its whole path, so that it collides neither with another file nor with an installed module.
    stem = re.sub(r"[^0-9A-Za-z]", "_", file.stem)
    name = f"{stem}_{zlib.crc32(bytes(file)):08x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _importable(file.parent, file.parent):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _folder_above_packages(file: Path, source: bytes) -> Path:
    """Return the folder from which a file's dotted name starts. For a file in no package, that is its own."""
    # Folders without __init__.py are packages too, if the file's relative imports say so.
    levels = max(map(len, _RELATIVE_IMPORT.findall(source)), default=0)
    root = file.parent
    while root != root.parent and (levels > 0 or (root / "__init__.py").is_file()):
        root = root.parent
        levels -= 1
    return root


@contextmanager
def _importable(root: Path, beside: Path) -> Iterator[None]:
    """Let a file import its neighbours in these two folders, even if others of the same names have been imported."""
    clashing = set()
    for entry in (*root.iterdir(), *beside.iterdir()):
        name = entry.stem
        if _is_code(entry) and name in sys.modules and _is_from_another_project(sys.modules[name], root):
            clashing.add(name)
    hidden = pop_modules(clashing)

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
            pop_modules(clashing)
            sys.modules.update(hidden)


def _is_code(entry: Path) -> bool:
    return entry.suffix == ".py" or (entry.name.isidentifier() and entry.is_dir())


def _is_from_another_project(module: Any, root: Path) -> bool:
    """Tell whether a module comes from another folder than `root`. Installed ones are never hidden, so do not count."""
    origin = getattr(module, "__file__", None)
    if not origin:  # a package without __init__.py has only its folders
        origin = next(iter(getattr(module, "__path__", ())), None)
    if origin is None or module.__name__ in (*sys.stdlib_module_names, "vitspec", "__main__"):
        return False
    path = Path(origin).resolve()
    is_in_root = root / module.__name__ in (path.with_suffix(""), path.parent)
    return not is_in_root and not is_installed(str(path))
