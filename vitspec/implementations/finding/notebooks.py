"""Make a module of a notebook: run the imports, definitions and constants that its models need, and nothing else."""

import ast
import builtins
import inspect
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import Any

from vitspec.errors import VitspecError, one_line
from vitspec.implementations.finding.cells import Cell, read_cells, remember
from vitspec.implementations.finding.mentions import is_model_class, signs
from vitspec.implementations.finding.signs import is_factory_name
from vitspec.implementations.finding.statements import FUNCTIONS, bound, now, read, root
from vitspec.locations import locate, place_in_words

# A constant may be computed with these, unless the name of the function says that it touches files or trains.
_PURE = re.compile(
    r"(builtins|math|numpy|einops|_?functools|itertools|_?operator|_?collections|dataclasses|enum|types|typing|copy"
    r"|argparse|pathlib|posixpath|ntpath|torch(?!\.(hub|utils|optim|serialization|distributed|multiprocessing)))\b.*"
)
_CONFIG = re.compile(".*(config|dict|namespace)", re.IGNORECASE)
_ACTING = re.compile(
    r".*(load|save|pretrained|fetch).*|(read|write)(_.*)?|open|fit|train|backward|step|mkdir|unlink|rmdir|touch|rename"
    r"|(from|to)file|exit|quit|input|breakpoint|exec|eval|next|iter|__import__"
)
_OF_MODELS = re.compile("Module|Sequential|Model|Transformer|ViT|Classifier")


class _Builtins(dict[str, Any]):
    """Python looks here last, so this is where a name that was left out is missed."""

    def __init__(self) -> None:
        super().__init__(vars(builtins))
        self.left_out: dict[str, str] = {}  # why each has no value

    def __missing__(self, name: str) -> Any:
        if name in self.left_out:
            raise VitspecError(self.left_out[name])
        raise KeyError(name)


def import_notebook(path: Path, asked: str, arguments: Mapping[str, Any]) -> tuple[ModuleType, tuple[str, ...]]:
    """The module, and those of the `arguments` that stand in for globals. `asked` is a name in it, or empty."""
    cells = read_cells(path)
    module = ModuleType(f"notebook_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = f"{path}:cells"
    remember(module.__file__, "\n".join(ast.unparse(cell.tree) for cell in cells))
    sys.modules[module.__name__] = module
    statements = [node for cell in cells for node in cell.tree.body]
    models = _model_names(statements)
    factories = {one.name for one in statements if isinstance(one, FUNCTIONS) and read(one) & models}
    runner = _Runner(module, _needed(statements, {*models, *filter(is_factory_name, factories), asked}), arguments)
    for cell in cells:
        runner.run(cell)
    lost = [name for name in ([asked] if asked else models) if name not in vars(module) and name in runner.left_out]
    if lost and (asked or not any(signs(one).is_a_vit for one in vars(module).values() if is_model_class(one))):
        raise VitspecError(runner.left_out[min(lost, key=list(runner.left_out).index)])
    return module, tuple(runner.taken)


def _model_names(statements: Sequence[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for node in (one for statement in statements for one in now(statement) if isinstance(one, ast.ClassDef)):
        bases = [ast.unparse(base) for base in node.bases]
        has_forward = any(isinstance(one, FUNCTIONS) and one.name == "forward" for one in node.body)
        if has_forward or any(base in names or _OF_MODELS.search(base) for base in bases):
            names.add(node.name)
    return names


def _needed(statements: Sequence[ast.stmt], wanted: set[str]) -> set[str]:
    """The wanted names, and all those that they depend on."""
    links = [(bound(one), read(one)) for one in statements if not isinstance(one, ast.For | ast.While | ast.With)]
    while more := {name for sets, reads in links if sets & wanted for name in reads} - wanted:
        wanted = wanted | more
    return wanted | {"*", "sys"}


class _Runner:
    def __init__(self, module: ModuleType, needed: set[str], arguments: Mapping[str, Any]) -> None:
        self.names, self.needed, self.arguments = vars(module), needed, arguments
        self.names["__builtins__"] = missed = _Builtins()
        self.left_out = missed.left_out
        self.taken: list[str] = []
        self.definitions: dict[str, ast.stmt] = {}

    def run(self, cell: Cell) -> None:
        for node in cell.tree.body:
            if not (names := bound(node) & self.needed):
                continue
            place = place_in_words(locate(cell.filename, node.lineno, ""))
            kept, why = self._harmless(node), "which does more than set a constant, and so was not run"
            try:
                for one in kept:
                    exec(compile(ast.Module([one], []), cell.filename, "exec", self._futures), self.names)
            except Exception as error:  # the name may never be read. If it is, this is told
                if isinstance(error, VitspecError) and isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                    why = str(error)
                elif not isinstance(error, VitspecError):
                    why = f"which raised {one_line(error)}"
                if isinstance(node, ast.ClassDef):  # an earlier class of that name is not the one that is meant
                    self.names.pop(node.name, None)
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                self.definitions[node.name] = node
            for name in names - self.names.keys():
                self._leave_out(name, node, place, why)

    def _leave_out(self, name: str, node: ast.stmt, place: str, why: str) -> None:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)):
            told = f"`{name}` comes from the statement{place}, {why}. Correct that, or install what it lacks."
            self.left_out[name] = told if why.startswith("which") else why
        elif name in self.arguments:
            self.names[name] = self.arguments[name]
            self.taken.append(name)
        elif not isinstance(node, ast.Expr):
            self.left_out[name] = f"The model needs `{name}`. It is set{place}, {why}. Add --vit-arg {name}=VALUE."

    @property
    def _futures(self) -> int:
        return getattr(self.names.get("annotations"), "compiler_flag", 0)

    def _harmless(self, node: ast.stmt) -> list[ast.stmt]:
        """The statement without those of its parts that may download, train or save."""
        if isinstance(node, (*FUNCTIONS, ast.Import, ast.ImportFrom, ast.Pass)):
            return [node]
        if isinstance(node, ast.ClassDef | ast.Try) or (isinstance(node, ast.If) and self._is_pure(node.test)):
            return [self._pruned(node)]
        is_setting = isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)
        # `torch.set_default_device(...)` changes a library, and `config.update(...)` a constant.
        is_update = isinstance(node, ast.Expr) and not isinstance(self.names.get(root(node.value)), ModuleType)
        is_path = isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path.")
        return [node] if (is_setting or is_update or is_path) and self._is_pure(node) else []

    def _pruned(self, node: Any) -> Any:
        node = copy(node)
        for field in ("body", "orelse", "finalbody"):
            if statements := getattr(node, field, None):
                is_of_class = isinstance(node, ast.ClassDef)
                due = (one for one in statements if is_of_class or bound(one) & self.needed)
                kept = [one for statement in due for one in self._harmless(statement)]
                setattr(node, field, kept or [ast.copy_location(ast.Pass(), statements[0])])
        if isinstance(node, ast.Try):
            node.handlers = list(map(self._pruned, node.handlers))
        return node

    def _is_pure(self, node: ast.AST, entered: frozenset[str] = frozenset()) -> bool:
        return all(self._may_call(one.func, entered) for one in now(node) if isinstance(one, ast.Call))

    def _may_call(self, callee: ast.expr, entered: frozenset[str]) -> bool:
        text = ast.unparse(callee)
        if _ACTING.fullmatch(name := text.rpartition(".")[2]):
            return False
        first, *attributes = text.split(".")
        found = self.names.get(first, vars(builtins).get(first))
        if not all(map(str.isidentifier, (first, *attributes))) or found is None:
            return first not in self.left_out  # a method of what a call has given, or of a local variable
        if definition := self.definitions.get(first):
            functions = [one for one in ast.walk(definition) if isinstance(one, FUNCTIONS)]
            run = [one for one in functions if one is definition or one.name in ("__init__", "__post_init__", name)]
            bases = (self._may_call(base, entered) for base in getattr(definition, "bases", ()))
            return first in entered or (all(self._is_pure(one, entered | {first}) for one in run) and all(bases))
        for attribute in attributes:
            holder, found = found, getattr(found, attribute, None)
            if not isinstance(holder, ModuleType) and not inspect.isclass(holder):
                return True  # a method of a constant
        home = getattr(found, "__module__", None) or type(found).__module__
        return bool(_PURE.fullmatch(home) or _CONFIG.fullmatch(name))
