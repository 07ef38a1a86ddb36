"""A repo's `[tool.vitspec]` table, and the settings that it gives each implementation."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from vitspec.config.kinds import PathTo, is_table, is_text
from vitspec.config.options import apply, validate
from vitspec.config.settings import ALL_OPTIONS, MODEL_OPTIONS, Settings
from vitspec.errors import VitspecError, suggestion
from vitspec.files import read_toml

LOCK_FILE = "vitspec.lock"
_BEFORE_FOLDERS = ("hf:", "timm:local-dir:")  # prefixes of a name that the path of a folder may follow


@dataclass(frozen=True)
class Project:
    root: Path  # paths in pyproject.toml and in the lock file start here
    table: Mapping[str, Any]

    @property
    def lock_path(self) -> Path:
        return self.root / LOCK_FILE

    @property
    def implementations(self) -> list[str]:
        """The listed implementations, as they would be typed in the working directory."""
        return list(map(self.as_typed, self.table.get("implementations", ())))

    def as_typed(self, impl: str) -> str:
        """Turn a name in the project's files into the one that means the same in the working directory."""
        return _rebase(impl, self.root, Path.cwd())

    def name(self, impl: str) -> str:
        """Turn a name that was typed in the working directory into the one that the project's files use."""
        return _rebase(impl, Path.cwd(), self.root)

    def report_path(self, key: str) -> Path | None:
        return self.root / self.table[key] if key in self.table else None

    def settings(self, impl: str, command_line: Mapping[str, Any]) -> Settings:
        """Lay the shared options, then the overrides that match `impl`, then the command line over the defaults."""
        settings = apply(Settings(), self.table)
        for pattern, overrides in self.table.get("overrides", {}).items():
            if _matches(self.name(impl), pattern):
                settings = apply(settings, overrides)
        return apply(self._with_paths_as_typed(settings), command_line)

    def make_importable(self) -> None:
        """Let the project's modules be found from one of its subfolders too."""
        if self.root == Path.cwd():
            return
        for folder in (self.root, self.root / "src"):
            if str(folder) not in sys.path:
                sys.path.append(str(folder))

    def _with_paths_as_typed(self, settings: Settings) -> Settings:
        """Respell the options that hold a path from the project's root, so that it starts at the working directory."""
        respelt: dict[str, Any] = {}
        for option in MODEL_OPTIONS.values():
            value = getattr(settings, option.field_name)
            if isinstance(value, str) and option.kind.path_to is PathTo.CODE:
                respelt[option.field_name] = self.as_typed(value)
            elif isinstance(value, str) and option.kind.path_to is PathTo.FILE:
                respelt[option.field_name] = os.path.relpath(self.root / value)
        return replace(settings, **respelt)


def load_project() -> Project:
    """Read the project around the working directory. pytest's rootdir would move with the paths that it is given."""
    root = _nearest_root(Path.cwd())
    path = root / "pyproject.toml"
    table = {}
    if path.is_file():
        tools = read_toml(path).get("tool", {})
        if is_table(tools):
            table = tools.get("vitspec", {})
    if not is_table(table):
        raise VitspecError(f"{path}: tool.vitspec must be a table, written [tool.vitspec].")
    validate(table, f"{path}, [tool.vitspec]", ALL_OPTIONS)
    _validate_overrides(table, path)
    return Project(root, table)


def _nearest_root(here: Path) -> Path:
    for folder in (here, *here.parents):
        if (folder / "pyproject.toml").is_file() or (folder / LOCK_FILE).is_file():
            return folder
    return here


def _validate_overrides(table: Mapping[str, Any], path: Path) -> None:
    """Check that each override has valid options, and is for a listed model or for one that `like` names."""
    listed, overrides = table.get("implementations", []), table.get("overrides", {})
    known = list(listed)
    for options in (table, *overrides.values()):
        if is_text(options.get("like")):
            known.append(options["like"])
    for pattern, options in overrides.items():
        where = f'{path}, [tool.vitspec.overrides."{pattern}"]'
        is_known = any(_matches(impl, pattern) or _matches(pattern, impl) for impl in known)
        if listed and not is_known:
            hint = suggestion(pattern, listed) or " Put its name in quotes, as it is listed."
            raise VitspecError(f"{where}: {pattern!r} is not among the implementations.{hint}")
        validate(options, where)


def dotted(name: str) -> str:
    """Give `pkg.vit:ViT`, `pkg.vit.ViT` and `src/pkg/vit.py:ViT` one spelling, without importing anything."""
    for prefix in _BEFORE_FOLDERS:
        if name.startswith(f"{prefix}./"):
            name = prefix + name.removeprefix(f"{prefix}./")
    file, attribute = _split_file(name)
    if file is not None:
        module = Path(file).as_posix().removesuffix(".py").removeprefix("src/").removesuffix("/__init__")
        name = module.replace("/", ".") + attribute
    return name.replace(":", ".")


def _matches(name: str, pattern: str) -> bool:
    return dotted(name) == dotted(pattern) or fnmatchcase(name, pattern)


def _split_file(impl: str) -> tuple[str | None, str]:
    """Split "vit.py:ViT" into "vit.py" and ":ViT". The file is None if the name has none."""
    found = re.fullmatch(r"(.+\.(?:py|ipynb))(:.*)?", impl, re.DOTALL)
    if found is None:
        return None, ""
    return found[1], found[2] or ""


def _rebase(impl: str, old: Path, new: Path) -> str:
    """Respell a name whose path starts at the folder `old`, so that it starts at `new`."""
    for prefix in _BEFORE_FOLDERS:
        if impl.startswith(prefix):
            return _rebase_folder(prefix, impl.removeprefix(prefix), old, new)
    file, attribute = _split_file(impl)
    if file is None:
        return impl
    is_absolute = Path(file).is_absolute()
    if old == new and not is_absolute:
        return impl
    path = Path(os.path.normpath(old / file))
    if path.is_relative_to(new) or not is_absolute:
        path = Path(os.path.relpath(path, new))
    return path.as_posix() + attribute


def _rebase_folder(prefix: str, folder: str, old: Path, new: Path) -> str:
    # After `hf:`, a name that is no folder is one on the Hub. A leading dot marks a folder.
    is_folder = prefix != "hf:" or folder.startswith(".") or (old / folder).is_dir()
    if old == new or not is_folder or folder.startswith("~") or Path(folder).is_absolute():
        return prefix + folder
    path = Path(os.path.relpath(old / folder, new)).as_posix()
    if prefix == "hf:" and not path.startswith("."):
        path = f"./{path}"
    return prefix + path
