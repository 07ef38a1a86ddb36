"""The Python files of a project, and what their top-level names stand for. Files are parsed, and never imported."""

import ast
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from vitspec.compat import warnings_ignored
from vitspec.implementations.finding.project_files import MOST_BYTES, source_files

_MOST_FILES = 20_000  # a folder with more is no project, but a home or a disk


@dataclass(frozen=True)
class Imported:
    """What an import binds: a module, or with `name` one of its members."""

    module: str
    level: int = 0  # of a relative import
    name: str | None = None


@dataclass(eq=False)
class SourceFile:
    path: Path
    text: bytes
    _names: dict[ast.AST, set[str]] = field(default_factory=dict)

    def names_in(self, node: ast.AST) -> set[str]:
        """Return the names and attributes that a piece of the file defines, imports or uses, annotations aside."""
        if node not in self._names:
            names = self._names[node] = set()
            pending = [node]
            for inner in pending:  # which grows meanwhile
                names.update(getattr(inner, kind, None) or "" for kind in ("id", "attr", "name"))
                hints = getattr(inner, "annotation", None), getattr(inner, "returns", None)
                pending += [child for child in ast.iter_child_nodes(inner) if child not in hints]
        return self._names[node]

    def names_for(self, defined: Collection[tuple["SourceFile", str]]) -> set[str]:
        """Return the names that may stand here for what some files define. A namesake of this file's own does not."""
        names = {name for file, name in defined if file is self or not isinstance(self.bindings.get(name), ast.AST)}
        for alias, found in self.bindings.items():
            if isinstance(found, Imported) and (found.name or found.module.rpartition(".")[2]) in names:
                names.add(alias)
        return names

    @cached_property
    def statements(self) -> list[ast.stmt]:
        try:
            with warnings_ignored():
                return ast.parse(self.text).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # it builds nothing, since it cannot be imported
            return []

    @cached_property
    def bindings(self) -> dict[str, ast.AST | Imported]:
        """What defines each top-level name: a def, a class, an import or the value that is assigned."""
        found: dict[str, ast.AST | Imported] = {}
        for statement in _unconditional_first(self.statements):
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                found[statement.name] = statement
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                found |= imported_by(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
                    if isinstance(target, ast.Name):
                        found[target.id] = statement.value
        return found

    @cached_property
    def star_imports(self) -> list[Imported]:
        stars = []
        for statement in self.statements:
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                stars.append(Imported(statement.module or "", statement.level))
        return stars


def imported_by(statement: ast.Import | ast.ImportFrom) -> dict[str, Imported]:
    names = {}
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            names[alias.asname or alias.name] = Imported(statement.module or "", statement.level, alias.name)
        else:
            top = alias.name.partition(".")[0]
            names[alias.asname or top] = Imported(alias.name if alias.asname else top)
    return names


def _unconditional_first(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a module's statements, with those of each `try`, so that the last to bind a name is the likeliest."""
    for statement in statements:
        if isinstance(statement, ast.Try):
            yield from statement.body
        else:
            yield statement


class ProjectSources:
    """The files under a root, which are read when they are asked for."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: dict[Path, SourceFile] = {}
        self.module = cache(self._module)  # each reading asks again

    def file(self, path: Path) -> SourceFile:
        """Return a file, or a package's folder, which is empty unless it has an `__init__.py`."""
        if path.is_dir() and (path / "__init__.py").is_file():
            path = path / "__init__.py"
        if path not in self._files:
            is_readable = path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MOST_BYTES[".py"]
            self._files[path] = SourceFile(path, path.read_bytes() if is_readable else b"")
        return self._files[path]

    @cached_property
    def all_files(self) -> list[SourceFile]:
        paths = islice(source_files(self.root), _MOST_FILES)
        return [self.file(path) for path in paths if path.suffix == ".py"]

    def mentioning(self, names: set[str]) -> list[SourceFile]:
        pattern = re.compile(b"\\b(" + b"|".join(re.escape(name.encode()) for name in sorted(names)) + b")\\b")
        return [file for file in self.all_files if pattern.search(file.text)]

    def _module(self, imported: Imported, importer: SourceFile) -> SourceFile | None:
        """Find the file of the module that an import names, or return None if it is not the project's."""
        folder = importer.path if importer.path.is_dir() else importer.path.parent
        if imported.level:
            starts = [folder, *folder.parents][imported.level - 1 : imported.level]
        else:
            inside = [parent for parent in (folder, *folder.parents) if parent.is_relative_to(self.root)]
            starts = [self.root, self.root / "src", *reversed(inside)]
        for start in starts:
            path = start.joinpath(*filter(None, imported.module.split(".")))
            if imported.module and path.with_name(f"{path.name}.py").is_file():
                return self.file(path.with_name(f"{path.name}.py"))
            if path.is_dir():
                return self.file(path)
        return None

    def submodule(self, package: SourceFile, name: str) -> SourceFile | None:
        if package.path.is_dir() or package.path.name == "__init__.py":
            return self.module(Imported(name, level=1), package)
        return None
