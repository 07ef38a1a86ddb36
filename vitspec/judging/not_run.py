"""List the statements of a model's own classes that no run has reached, each with the condition that guards it."""

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from vitspec.compat import warnings_ignored
from vitspec.locations import is_projects, is_users, locate
from vitspec.results import NotRun

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LEAVING = (ast.Return, ast.Continue, ast.Break)
_NO_CODE = (ast.Pass, ast.Global, ast.Nonlocal)


def own_classes(modules: Iterable[nn.Module]) -> dict[str, set[str]]:
    """Name, by file, the classes of these modules. Of a library's base classes, only those with a `forward` count."""
    found: dict[str, set[str]] = {}
    for kind in dict.fromkeys(map(type, modules)):
        for base in kind.__mro__:
            for member in vars(base).values():
                code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
                if code is None or not is_users(code.co_filename):
                    continue
                if base is kind or "forward" in vars(base) or is_projects(code.co_filename):
                    found.setdefault(code.co_filename, set()).add(base.__name__)
    return found


def not_run(classes: Mapping[str, set[str]], ran: Mapping[str, set[int]], was_built: bool) -> tuple[NotRun, ...]:
    """List what never ran of these classes, and of the functions beside them that did run in part.

    Lines that a condition guards come before those of methods that were never called. Unless the model `was_built`
    here, nothing is known of its constructors, so they are left out.
    """
    guarded: list[NotRun] = []
    uncalled: list[NotRun] = []
    for file, names in classes.items():
        reader = _Reader(file, ran.get(file, set()))
        for name, function, is_method in _functions(file, names):
            if reader.has_entered(function):
                guarded += reader.missed(function.body, name, "")
            elif is_method and (was_built or function.name != "__init__"):
                uncalled += reader.missed(function.body, name, f"a call of {name}")
    return (*guarded, *uncalled)


def _functions(file: str, classes: set[str]) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef, bool]]:
    """Yield the methods of these classes and the file's functions, each with its name and whether it is a method."""
    try:
        with warnings_ignored():
            pending = list(reversed(ast.parse("".join(linecache.getlines(file))).body))
    except (SyntaxError, ValueError):  # a notebook, or the file has changed since it ran
        return
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ClassDef) and node.name in classes:
            for member in node.body:
                if isinstance(member, _FUNCTIONS):
                    yield f"{node.name}.{member.name}", member, True
        elif isinstance(node, _FUNCTIONS):
            yield node.name, node, False
            pending += [inner for inner in reversed(node.body) if isinstance(inner, ast.ClassDef)]
        elif not isinstance(node, ast.ClassDef):
            for body, _ in _branches(node):
                pending += reversed(body)


@dataclass(frozen=True)
class _Reader:
    file: str
    ran: set[int]

    def has_entered(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        return any(map(self._has_run, function.body))

    def missed(self, body: Sequence[ast.stmt], function: str, condition: str) -> Iterator[NotRun]:
        """Yield the statements of a block that never ran. `condition` is what leads into the block."""
        statements = [statement for statement in body if _has_code(statement)]
        for place, statement in enumerate(statements):
            if place and self._has_run(statements[place - 1]):
                condition = _staying(statements[place - 1]) or condition
            if self._has_run(statement):
                for branch, guard in _branches(statement):
                    yield from self.missed(branch, function, guard or condition)
            elif not _only_raises(statements[place:]):
                if not isinstance(statement, ast.Assert) and not _is_a_check(statement):
                    yield NotRun(locate(self.file, statement.lineno, function), condition or "an earlier line raises")
                for branch, _ in _branches(statement):
                    yield from self.missed(branch, function, condition)

    def _has_run(self, statement: ast.stmt) -> bool:
        return not self.ran.isdisjoint(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))


def _branches(statement: ast.stmt) -> Iterator[tuple[list[ast.stmt], str]]:
    """Yield each block inside a statement, with the condition under which it runs, or "" if it always does."""
    match statement:
        case ast.If() | ast.While():
            yield statement.body, ast.unparse(statement.test)
            yield statement.orelse, _negated(statement.test)
        case ast.For():
            yield statement.body, f"anything in {ast.unparse(statement.iter)}"
            yield statement.orelse, "no break"
        case ast.Try():
            yield statement.body, ""
            for handler in statement.handlers:
                yield handler.body, f"except {ast.unparse(handler.type) if handler.type else ''}".strip()
            yield statement.orelse, "no exception"
            yield statement.finalbody, ""
        case ast.With():
            yield statement.body, ""
        case ast.Match():
            for case in statement.cases:
                yield case.body, f"{ast.unparse(statement.subject)} matches {ast.unparse(case.pattern)}"
        case ast.FunctionDef():
            yield statement.body, f"a call of {statement.name}"


def _staying(statement: ast.stmt) -> str:
    """Return the condition under which the code goes on after an `if` that may return, and else ""."""
    if isinstance(statement, ast.If):
        if isinstance(statement.body[-1], _LEAVING):
            return _negated(statement.test)
        if statement.orelse and isinstance(statement.orelse[-1], _LEAVING):
            return ast.unparse(statement.test)
    return ""


def _negated(test: ast.expr) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.unparse(test.operand)
    text = ast.unparse(test)
    return f"not {text}" if isinstance(test, ast.Name | ast.Attribute | ast.Call) else f"not ({text})"


def _has_code(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    is_declaration = isinstance(statement, ast.AnnAssign) and statement.value is None
    return not (is_text or is_declaration or isinstance(statement, _NO_CODE))


def _only_raises(statements: Sequence[ast.stmt]) -> bool:
    """Tell whether some statements lead straight to a `raise`, as those that word its message do."""
    if not statements or any(next(_branches(statement), None) for statement in statements):
        return False
    return isinstance(statements[-1], ast.Raise)


def _is_a_check(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and _only_raises(statement.body) and not statement.orelse
