"""Choose the statements of a notebook that some names depend on. Data loading, training and plots then fall away."""

import ast
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass

from vitspec.implementations.finding.notebook.effects import Aliases, Change, Effects, How, Place
from vitspec.implementations.finding.notebook.statements import BLOCKS, EVERYTHING, Definition, bound, now, read

_PRUNABLE = ast.If | ast.For | ast.While | ast.With  # not `try`, in which any line may decide what runs next
_LITERAL = ast.Constant | ast.Tuple | ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop | ast.expr_context


@dataclass(frozen=True)
class Step:
    """A top-level statement to run, without those of its inner statements that nothing depends on."""

    statement: ast.stmt
    index: int  # among the notebook's statements
    reads: frozenset[str]
    changes: frozenset[Change]


class Slicer:
    def __init__(self, statements: Sequence[ast.stmt], effects: Effects) -> None:
        self._statements, self._effects = statements, effects
        self._constants = _constants(statements)
        self._changes: dict[ast.stmt, set[Change]] = {}  # of a compound statement, only those of its first line
        self._reads: dict[ast.stmt, set[str]] = {}
        self.needed: set[str] = set()
        self._wanted: set[str] = set()
        self._read_by_code: set[str] = set()  # by the classes and functions among the steps
        aliases: Aliases = {}
        for statement in statements:
            fresh = effects.aliases(now(statement))
            for name, origins in fresh.items():
                aliases[name] = aliases.get(name, set()) | origins
            self._analyse(statement, aliases)
            if isinstance(statement, ast.Assign):
                for name in bound(statement) - read(statement):
                    aliases[name] = fresh.get(name, set())

    def steps(self, wanted: set[str]) -> list[Step]:
        self._wanted, self.needed = wanted, wanted | {EVERYTHING}
        while True:
            steps = []
            for index, statement in enumerate(self._statements):
                kept: list[ast.stmt] = []
                if pruned := self._pruned(statement, kept):
                    reads = frozenset().union(*(self._reads[part] for part in kept))
                    changes = frozenset().union(*(self._changes[part] for part in kept))
                    steps.append(Step(pruned, index, reads, changes))
            more = set().union(*(step.reads for step in steps)) - self.needed
            by_code = set().union(*(step.reads for step in steps if isinstance(step.statement, Definition)))
            if not more and by_code == self._read_by_code:
                return steps
            self._read_by_code = by_code
            self.needed |= more

    def _analyse(self, statement: ast.stmt, aliases: Aliases) -> None:
        own = statement
        if isinstance(statement, _PRUNABLE):
            for inner in _inner(statement):
                self._analyse(inner, aliases)
            own = copy(statement)
            for block in BLOCKS:
                setattr(own, block, [])
        nodes = list(now(own))
        changes = self._effects.changes(nodes, aliases)
        if isinstance(statement, ast.ClassDef):  # its body runs now, in a scope of its own
            inside = self._effects.changes([node for part in statement.body for node in now(part)], aliases)
            members = set().union(*map(bound, statement.body))
            changes |= {change for change in inside if change.place.name not in members}
        changes = {change for change in changes if change.how is How.BOUND or change.place.name not in self._constants}
        self._changes[statement] = changes | {Change(Place(name), How.BOUND) for name in bound(own)}
        self._reads[statement] = read(own)

    def _matters(self, change: Change) -> bool:
        name = change.place.name
        # Or every plot of the data would matter, once the number of classes is read from it.
        if self._effects.is_harmless_loan(change):
            return name in self._wanted or (change.how is How.HANDED and name in self._read_by_code)
        if name in self.needed or change.how is How.INSIDE:
            return True
        # A library or a module of the project's may be patched under another name than the model knows it by.
        if change.how is How.BOUND:
            return self._effects.is_projects(name)
        return change.how is How.SET and name in self._effects.imported

    def _pruned(self, statement: ast.stmt, kept: list[ast.stmt], whole: bool = False) -> ast.stmt | None:
        """The statement without its parts that do not matter, or None if none does. Adds those that stay to `kept`."""
        changes = [change for change in self._changes[statement] if self._matters(change)]
        if not isinstance(statement, _PRUNABLE):
            if not (changes or whole):
                return None
            kept.append(statement)
            return statement
        if not (changes or whole or any(self._pruned(inner, []) for inner in _inner(statement))):
            return None
        kept.append(statement)
        # What `with open("config.json", "w")` changes is done by the lines inside it.
        whole = whole or (bool(changes) and isinstance(statement, ast.With))
        pruned = copy(statement)
        for block in BLOCKS:
            if before := getattr(statement, block, None):
                after = [self._pruned(inner, kept, whole or _jumps(inner)) for inner in before]
                setattr(pruned, block, [*filter(None, after)] or [ast.copy_location(ast.Pass(), before[0])])
        return pruned


def _inner(statement: ast.stmt) -> Iterator[ast.stmt]:
    for block in BLOCKS:
        yield from getattr(statement, block, ())


def _jumps(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in now(statement))


def _constants(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that only ever hold numbers, texts and tuples of those, which no call can change."""
    constants: set[str] = set()
    others: set[str] = set()
    for statement in statements:
        is_literal = isinstance(statement, ast.Assign) and all(
            isinstance(node, _LITERAL) or (isinstance(node, ast.Name) and node.id in constants - others)
            for node in ast.walk(statement.value)
        )
        (constants if is_literal else others).update(bound(statement))
    return constants - others
