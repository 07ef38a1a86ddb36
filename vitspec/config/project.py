"""A repo's `[tool.vitspec]` table, and the settings that it gives each implementation."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from vitspec.config.options import OPTIONS, Rules, apply, is_table, is_text, validate
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, suggestion
from vitspec.files import read_toml

LOCK_FILE = "vitspec.lock"
_BEFORE_FOLDERS = ("hf:", "timm:local-dir:")

_KEYS: Rules = {
    "implementations": (
        lambda value: isinstance(value, list) and all(map(is_text, value)),
        'a list of names, such as ["mypkg.vit"]',
    ),
    **OPTIONS,
    "json": (is_text, "a file name"),
    "html": (is_text, "a file name"),
    "html-dir": (is_text, "the name of a folder"),
    "overrides": (
        lambda value: is_table(value) and all(map(is_table, value.values())),
        'one table for each implementation, such as [tool.vitspec.overrides."mypkg.vit"]',
    ),
}


@dataclass(frozen=True)
class Project:
    root: Path  # paths in pyproject.toml and in the lock file start here
    table: Mapping[str, Any]

    @property
    def lock_path(self) -> Path:
        return self.root / LOCK_FILE

    @property
    def implementations(self) -> list[str]:
        """Those listed, as they would be typed in the working directory."""
        return list(map(self.as_typed, self.table.get("implementations", ())))

    def as_typed(self, impl: str) -> str:
        """From a name in the project's files to the one in the working directory."""
        return _rebase(impl, self.root, Path.cwd())

    def report_path(self, kind: str) -> Path | None:
        return self.root / self.table[kind] if kind in self.table else None

    def settings(self, impl: str, command_line: Mapping[str, Any]) -> Settings:
        settings = apply(Settings(), self.table)
        for pattern, overrides in self.table.get("overrides", {}).items():
            if _matches(self.name(impl), pattern):
                settings = apply(settings, overrides)
        if isinstance(settings.call, str):
            settings = replace(settings, call=self.as_typed(settings.call))
        if settings.like is not None:
            settings = replace(settings, like=self.as_typed(settings.like))
        if settings.weights is not None:
            settings = replace(settings, weights=os.path.relpath(self.root / settings.weights))
        return apply(settings, command_line)

    def name(self, impl: str) -> str:
        """An implementation as it is written in the project's files."""
        return _rebase(impl, Path.cwd(), self.root)

    def make_importable(self) -> None:
        """Let the project's modules be found from one of its subfolders too."""
        if self.root != Path.cwd():
            sys.path.extend(str(folder) for folder in (self.root, self.root / "src") if str(folder) not in sys.path)


def load_project() -> Project:
    """The project around the working directory. Not pytest's rootdir, which moves with the paths it is given."""
    here = Path.cwd()
    marked = (
        folder
        for folder in (here, *here.parents)
        for name in ("pyproject.toml", LOCK_FILE)
        if (folder / name).is_file()
    )
    root = next(marked, here)
    path = root / "pyproject.toml"
    tools = read_toml(path).get("tool", {}) if path.is_file() else {}
    table = tools.get("vitspec", {}) if is_table(tools) else {}
    if not is_table(table):
        raise VitspecError(f"{path}: tool.vitspec must be a table, written [tool.vitspec].")
    validate(table, f"{path}, [tool.vitspec]", _KEYS)

    listed = table.get("implementations", [])
    likes = [one["like"] for one in (table, *table.get("overrides", {}).values()) if is_text(one.get("like"))]
    for pattern, overrides in table.get("overrides", {}).items():
        where = f'{path}, [tool.vitspec.overrides."{pattern}"]'
        if listed and not any(_matches(impl, pattern) or _matches(pattern, impl) for impl in (*listed, *likes)):
            hint = suggestion(pattern, listed) or " Put its name in quotes, as it is listed."
            raise VitspecError(f"{where}: {pattern!r} is not among the implementations.{hint}")
        validate(overrides, where)
    return Project(root, table)


def dotted(name: str) -> str:
    """One spelling for `pkg.vit:ViT`, `pkg.vit.ViT` and `src/pkg/vit.py:ViT`, found without importing anything."""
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
    found = re.fullmatch(r"(.+\.(?:py|ipynb))(:.*)?", impl, re.DOTALL)
    return (found[1], found[2] or "") if found else (None, "")


def _rebase_folder(prefix: str, folder: str, old: Path, new: Path) -> str:
    """After `hf:`, a name that is no folder is one on the Hub. A leading dot marks a folder."""
    is_folder = prefix != "hf:" or folder.startswith(".") or (old / folder).is_dir()
    if old == new or not is_folder or folder.startswith("~") or Path(folder).is_absolute():
        return prefix + folder
    path = Path(os.path.relpath(old / folder, new)).as_posix()
    return f"{prefix}./{path}" if prefix == "hf:" and not path.startswith(".") else prefix + path


def _rebase(impl: str, old: Path, new: Path) -> str:
    for prefix in _BEFORE_FOLDERS:
        if impl.startswith(prefix):
            return _rebase_folder(prefix, impl.removeprefix(prefix), old, new)
    file, attribute = _split_file(impl)
    if file is None or (old == new and not Path(file).is_absolute()):
        return impl
    path = Path(os.path.normpath(old / file))
    within = path.is_relative_to(new) or not Path(file).is_absolute()
    return Path(os.path.relpath(path, new) if within else path).as_posix() + attribute
