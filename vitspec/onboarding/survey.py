"""Choose the classes of a repo that may be ViTs. Files are only read here, and none is imported."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError, one_line
from vitspec.implementations.finding.notebook import cells
from vitspec.implementations.finding.project_files import MOST_BYTES, source_files
from vitspec.implementations.finding.signs import MATMUL, Sign, Signs, signs_of

_OF_A_LIBRARY = re.compile(".*(Block|Attention|Transformer|Encoder|ViT).*")  # what an imported class may be called
_CALLS = ("forward", "call", "__call__")


@dataclass(frozen=True)
class Candidate:
    impl: str  # as it is written in pyproject.toml
    obstacle: str | None = None  # why its file could not be read
    inner: tuple["Candidate", ...] = ()  # the ViTs that it holds, to try if it cannot be built without a download


@dataclass(eq=False)
class _Definition:
    """A class or a function; or, with no name, all the definitions that some name may stand for."""

    name: str = ""
    names: set[str] = field(default_factory=set)  # those that its code mentions
    is_class: bool = False
    bases: tuple[str, ...] = ()
    required: int | None = None  # the arguments that its `forward` needs, `self` included, if it has one
    uses: list["_Definition"] = field(default_factory=list)
    signs: Sign = Sign.NONE  # of its own code, and then of all that it uses


@dataclass(frozen=True)
class _File:
    path: Path
    definitions: dict[str, _Definition]
    imported: dict[str, tuple[str, str]]  # each name, with the last word of its module and the name that it has there


def candidates(root: Path) -> list[Candidate]:
    """List the classes under `root` that look like ViTs, and then the files that could not be read.

    A class looks like a ViT if its code, with all that it uses in any file, shows signs of images and of attention. Of
    a trainer that holds a ViT, only the ViT is listed. The time grows with the size of the repo, and no faster.
    """
    files, unread = [], []
    for path in source_files(root):
        try:
            files.append(_read(path))
        except VitspecError as error:
            unread.append(Candidate(path.relative_to(root).as_posix(), str(error)))
    repo = _Repo(files, root)
    found = []
    for file in files:
        vits = [node for node in file.definitions.values() if repo.is_a_model(node, file)]
        if vits:
            found += repo.outermost(vits, file, _impl(file.path, root))
    return found + unread


def _read(path: Path) -> _File:
    try:
        if os.path.isdir(path):
            raise VitspecError("The folder cannot be listed.")
        if re.search("[\ud800-\udfff]", path.name):
            raise VitspecError("Its name is not UTF-8, so pyproject.toml could not list it.")
        most = MOST_BYTES[path.suffix]
        if path.stat().st_size > most:
            raise VitspecError(f"It is larger than {most // 10**6} MB, and was not read.")
        if path.suffix == cells.SUFFIX:
            statements = []
            for cell in cells.read_cells(path):
                statements += cell.tree.body
            return _outline(path, statements)
        with warnings_ignored():
            return _outline(path, ast.parse(path.read_bytes()).body)
    except (RecursionError, MemoryError):
        raise VitspecError("It is nested too deeply to be read.") from None
    except (SyntaxError, ValueError, LookupError, OSError) as error:
        raise VitspecError(f"It cannot be read as Python: {one_line(error)}.") from None


def _outline(path: Path, statements: list[ast.stmt]) -> _File:
    """Note what a file defines and imports. Its tree is not kept, since a large repo's would fill gigabytes."""
    file = _File(path, {}, {})
    for statement in statements:
        names = set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, ast.Attribute):
                names.add(node.attr)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, ast.MatMult):
                names.add(MATMUL)
            elif isinstance(node, ast.Subscript):
                key = getattr(node.slice, "value", None)
                if isinstance(key, str):
                    names.add(key[:100])  # of a config
            elif isinstance(node, ast.ImportFrom):
                module = (node.module or "").rpartition(".")[2]
                for alias in node.names:
                    file.imported[alias.asname or alias.name] = (module, alias.name)
        if isinstance(statement, ast.FunctionDef):
            file.definitions[statement.name] = _Definition(statement.name, names)
        elif isinstance(statement, ast.ClassDef):
            bases = tuple(map(ast.unparse, statement.bases))
            file.definitions[statement.name] = _Definition(statement.name, names, True, bases, _required(statement))
    return file


def _required(definition: ast.ClassDef) -> int | None:
    """Count the arguments that a class's own `forward` needs, `self` included. It is None if there is none."""
    methods = {member.name: member for member in definition.body if isinstance(member, ast.FunctionDef)}
    for name in _CALLS:
        if name in methods:
            return len(methods[name].args.args) - len(methods[name].args.defaults)
    return None


def _impl(path: Path, root: Path) -> str:
    """Name a file by its module if it lies in a package, and else by its path, which lets it import its neighbours."""
    start = root / "src" if path.is_relative_to(root / "src") else root
    parts = path.relative_to(start).with_suffix("").parts
    in_package = len(parts) > 1 and os.path.isfile(start / parts[0] / "__init__.py")
    if in_package and all(map(str.isidentifier, parts)) and path.suffix == ".py":
        return ".".join(parts).removesuffix(".__init__")
    return path.relative_to(root).as_posix()


class _Repo:
    """The graph of which definition uses which."""

    def __init__(self, files: list[_File], root: Path) -> None:
        self._root = root
        # By a name, a module or "", and a folder: the definitions of that name, in such a module, under that folder.
        self._groups: dict[tuple[str, str, tuple[str, ...]], _Definition] = defaultdict(_Definition)
        self._defined: set[str] = set()
        self._classes: set[str] = set()
        for file in files:
            if file.path.suffix == ".py":
                self._register(file)
        definitions = []
        for file in files:
            for node in file.definitions.values():
                self._link(node, file)
                definitions.append(node)
        _spread_signs([*definitions, *self._groups.values()])

    def _folders(self, file: _File) -> list[tuple[str, ...]]:
        """List the folders that hold a file, the nearest first."""
        parts = file.path.parts[len(self._root.parts) : -1]
        return [parts[:length] for length in range(len(parts), -1, -1)]

    def _register(self, file: _File) -> None:
        module = file.path.parent.name if file.path.stem == "__init__" else file.path.stem
        for name, node in file.definitions.items():
            self._defined.add(name)
            if node.is_class:
                self._classes.add(name)
            for folder in self._folders(file):
                self._groups[name, module, folder].uses.append(node)
                self._groups[name, "", folder].uses.append(node)

    def _link(self, node: _Definition, file: _File) -> None:
        node.signs = signs_of(node.names).seen
        for name in node.names:
            used = self._resolve(name, file)
            if used:
                node.uses.append(used)
            elif name in file.imported and _OF_A_LIBRARY.fullmatch(name):
                node.signs |= Sign.ATTENTION

    def _resolve(self, name: str, file: _File) -> _Definition | None:
        """Find what a name stands for in a file.

        That is the file's own definition, or else the group of the nearest ones, if possible in the module that the
        file imports the name from.
        """
        if name in file.definitions:
            return file.definitions[name]
        module, original = file.imported.get(name, ("", name))
        # As `layers.Block`, or after `import *`, only a class is told by its name alone.
        known = self._defined if name in file.imported else self._classes
        if original not in known:
            return None
        for key in (module, ""):
            for folder in self._folders(file):
                group = self._groups.get((original, key, folder))
                if group:
                    return group
        return None

    def is_a_model(self, node: _Definition, file: _File) -> bool:
        """Tell whether a class looks like a ViT, and is no trainer or pair of towers that only holds one."""
        if not _is_a_vit(node):
            return False
        if node.required is None:
            takes_images = any(self._resolve(base, file) or "Sequential" in base for base in node.bases)
        else:
            takes_images = node.required <= 2
        return takes_images or not any(map(_is_a_vit, self._parts(node, file)))

    def outermost(self, vits: list[_Definition], file: _File, module: str) -> list[Candidate]:
        """Make a candidate of each of a file's ViTs that no other holds, with those that it holds inside it."""
        holds: dict[_Definition, list[_Definition]] = {node: [] for node in vits}
        if len(vits) > 1:
            for node in vits:
                parts = set(self._parts(node, file))
                holds[node] = [other for other in vits if other in parts]

        def among(nodes: list[_Definition]) -> Iterator[Candidate]:
            held = set()
            for node in nodes:
                held.update(holds[node])
            for node in nodes:
                if node not in held and not node.name.startswith("_"):
                    inner = [part for part in holds[node] if part in nodes]
                    yield Candidate(f"{module}:{node.name}", inner=tuple(among(inner)))

        return list(among(vits))

    def _parts(self, node: _Definition, file: _File) -> Iterator[_Definition]:
        """Yield all that a class uses, however indirectly, and that has to do with images, but not its bases."""
        bases = set()
        for name in node.bases:
            base = self._resolve(name, file)
            if base:
                bases.add(base)
                if not base.name:  # a group, any member of which may be the base
                    bases.update(base.uses)
        pending, seen = [node], {node}
        while pending:
            for used in pending.pop().uses:
                if used not in seen and Sign.IMAGES in used.signs:
                    seen.add(used)
                    pending.append(used)
                    if used not in bases:
                        yield used


def _is_a_vit(node: _Definition) -> bool:
    return bool(node.bases) and Signs(node.signs).may_be_a_vit


def _spread_signs(nodes: Iterable[_Definition]) -> None:
    """Give each node the signs of all that it uses. A node is taken up again only when it has gained one."""
    pending = list(nodes)
    users = defaultdict(list)
    for node in pending:
        for used in node.uses:
            users[used].append(node)
    while pending:
        node = pending.pop()
        for user in users[node]:
            if node.signs not in user.signs:
                user.signs |= node.signs
                pending.append(user)
