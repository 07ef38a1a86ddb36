"""Choose the classes of a repo that may be ViTs. Files are only read here, and none is imported."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError
from vitspec.implementations.finding import cells
from vitspec.implementations.finding.signs import MATMUL, asks_for_weights, may_fetch, signs_of
from vitspec.implementations.finding.statements import now
from vitspec.locations import shown_path

MOST_BYTES = 100_000_000  # of one file; a notebook holds its outputs too

_NOT_SOURCE = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|build|dist|tests?|test_.*|conftest\.py|setup\.py"
)
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_TRAINS = re.compile(r".*\.(backward|fit|zero_grad)")
_OF_A_LIBRARY = re.compile(".*(Block|Attention|Transformer|Encoder|ViT).*")  # what an imported class may be called

Definition = ast.ClassDef | ast.FunctionDef


@dataclass(frozen=True)
class Candidate:
    impl: str  # as it is written in pyproject.toml
    obstacle: str | None = None  # why it is not to be imported or built


@dataclass(eq=False)
class _File:
    path: Path
    statements: list[ast.stmt]
    definitions: dict[str, Definition] = field(init=False)
    imported: dict[str, str] = field(init=False)  # each name, with the one that it has where it comes from

    def __post_init__(self) -> None:
        self.definitions = {one.name: one for one in self.statements if isinstance(one, Definition)}
        imports = (one for node in self.statements for one in ast.walk(node) if isinstance(one, ast.ImportFrom))
        self.imported = {name.asname or name.name: name.name for one in imports for name in one.names}


def candidates(root: Path) -> list[Candidate]:
    files, found = [], []
    for path in _sources(root):
        try:
            files.append(_read(path))
        except VitspecError as error:
            found.append(Candidate(path.relative_to(root).as_posix(), str(error)))
    repo = _Repo(files)
    return [one for file in files for one in repo.candidates_in(file, _impl(file.path, root))] + found


def _sources(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        is_environment = Path(folder) != root and any(marker in (*folders, *names) for marker in _ENVIRONMENT)
        folders[:] = [] if is_environment else sorted(one for one in folders if not _NOT_SOURCE.fullmatch(one))
        for name in sorted(names) if not is_environment else ():
            if name.endswith((".py", cells.SUFFIX)) and not _NOT_SOURCE.fullmatch(name):
                yield from filter(Path.is_file, [Path(folder, name)])


def _read(path: Path) -> _File:
    if path.stat().st_size > MOST_BYTES:
        raise VitspecError(f"It is larger than {MOST_BYTES // 10**6} MB, and was not read.")
    if path.suffix == cells.SUFFIX:
        return _File(path, [node for cell in cells.read_cells(path) for node in cell.tree.body])
    try:
        with warnings_ignored():
            return _File(path, ast.parse(path.read_bytes()).body)
    except (SyntaxError, ValueError, OSError) as error:
        raise VitspecError(f"It cannot be read as Python: {error}.") from None


def _impl(path: Path, root: Path) -> str:
    """By its module if it lies in a package, and else by its path, which lets it import its neighbours."""
    start = root / "src" if path.is_relative_to(root / "src") else root
    parts = path.relative_to(start).with_suffix("").parts
    in_package = len(parts) > 1 and (start / parts[0] / "__init__.py").is_file() and all(map(str.isidentifier, parts))
    if in_package and path.suffix == ".py":
        return ".".join(parts).removesuffix(".__init__")
    return path.relative_to(root).as_posix()


class _Repo:
    def __init__(self, files: list[_File]) -> None:
        self.homes = {node: file for file in files for node in file.definitions.values()}
        self.by_name: dict[str, list[Definition]] = {}
        for node in (node for node, file in self.homes.items() if file.path.suffix == ".py"):
            self.by_name.setdefault(node.name, []).append(node)
        self._names = {node: set(_names(node)) for node in self.homes}

    def candidates_in(self, file: _File, module: str) -> Iterator[Candidate]:
        vits = [node for node in file.definitions.values() if self._is_a_vit(node) and not self._only_wraps(node)]
        fetching = [node for node in vits if self._fetches(node, frozenset())]
        inner = {part for node in vits if node not in fetching for part in self._parts(node)}
        script = self._script(file) if vits and file.path.suffix == ".py" else None
        for node in (node for node in vits if node not in inner and not node.name.startswith("_")):
            download = "Building it may download weights. List it yourself, if that is what you want."
            yield Candidate(f"{module}:{node.name}", script or (download if node in fetching else None))

    def _is_a_vit(self, node: Definition) -> bool:
        reached = self._reached(node)
        names = {name for one in reached for name in self._names[one]}
        foreign = {name for one in reached for name in self._names[one] & self.homes[one].imported.keys()}
        borrows_attention = any(_OF_A_LIBRARY.fullmatch(name) and name not in self.by_name for name in foreign)
        signs = signs_of(names)
        is_module = isinstance(node, ast.ClassDef) and bool(node.bases)
        return is_module and signs.takes_images and (signs.attends or borrows_attention)

    def _only_wraps(self, node: Definition) -> bool:
        """Whether it holds a ViT of the repo's, and is not called with images alone: a trainer, or two towers."""
        forward = _method(node, "forward") or _method(node, "call") or _method(node, "__call__")
        if forward is None:
            inherits = any(self._resolve(ast.unparse(base), node) for base in getattr(node, "bases", ()))
            takes_images = inherits or any("Sequential" in ast.unparse(base) for base in getattr(node, "bases", ()))
        else:
            takes_images = len(forward.args.args) - len(forward.args.defaults) <= 2
        return not takes_images and any(map(self._is_a_vit, self._parts(node)))

    def _resolve(self, name: str, user: Definition) -> list[Definition]:
        file = self.homes[user]
        if name in file.definitions:
            return [file.definitions[name]]
        found = self.by_name.get(file.imported.get(name, name), [])
        # As `layers.Block`, or after `import *`, only a class is told by its name alone.
        return found if name in file.imported else [one for one in found if isinstance(one, ast.ClassDef)]

    def _reached(self, node: Definition) -> list[Definition]:
        found = [node]
        for one in found:
            found += {each for name in self._names[one] for each in self._resolve(name, one)} - set(found)
        return found

    def _parts(self, node: Definition) -> list[Definition]:
        bases = {one for base in getattr(node, "bases", ()) for one in self._resolve(ast.unparse(base), node)}
        return [one for one in self._reached(node)[1:] if one not in bases]

    def _fetches(self, node: Definition, entered: frozenset[Definition]) -> bool:
        function = node if isinstance(node, ast.FunctionDef) else _method(node, "__init__")

        def callee_fetches(name: str) -> bool:
            return any(self._fetches(one, entered | {node}) for one in self._resolve(name, node))

        return function is not None and node not in entered and may_fetch(function, callee_fetches)

    def _script(self, file: _File) -> str | None:
        """What keeps a file from being imported: the first top-level statement that trains or downloads."""
        for statement in file.statements:
            is_guarded = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
            calls = [] if is_guarded or isinstance(statement, Definition) else _calls(now(statement))
            own = [file.definitions.get(ast.unparse(call.func)) for call in calls]
            functions = (each for one in own if isinstance(one, ast.FunctionDef) for each in self._reached(one))
            inner = (call for one in functions if isinstance(one, ast.FunctionDef) for call in _calls(ast.walk(one)))
            if any(_TRAINS.fullmatch(ast.unparse(one.func)) or asks_for_weights(one) for one in (*calls, *inner)):
                return (
                    f"Importing it would train or download, at {shown_path(str(file.path))}:{statement.lineno}. Put "
                    'that statement, and the script code around it, under `if __name__ == "__main__":`.'
                )
        return None


def _calls(nodes: Iterator[ast.AST]) -> list[ast.Call]:
    return [one for one in nodes if isinstance(one, ast.Call)]


def _method(node: Definition, name: str) -> ast.FunctionDef | None:
    return next((one for one in node.body if isinstance(one, ast.FunctionDef) and one.name == name), None)


def _names(node: Definition) -> Iterator[str]:
    for one in ast.walk(node):
        if isinstance(one, ast.MatMult):
            yield MATMUL
        elif isinstance(one, ast.Subscript) and isinstance(one.slice, ast.Constant):
            yield str(one.slice.value)  # the key of a config
        elif isinstance(one, ast.Name | ast.Attribute | ast.arg):
            yield one.id if isinstance(one, ast.Name) else one.attr if isinstance(one, ast.Attribute) else one.arg
