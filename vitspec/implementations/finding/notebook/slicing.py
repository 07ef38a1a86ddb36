"""Choose the statements of a notebook that some names depend on. Data loading, training and plots then fall away."""

import ast
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass

from vitspec.implementations.finding.notebook.changes import Aliases, How, Mutation, binding
from vitspec.implementations.finding.notebook.effects import Effects
from vitspec.implementations.finding.notebook.statements import (
    BLOCKS,
    EVERYTHING,
    Definition,
    bound,
    bound_by_any,
    in_scope,
    read,
)

_PRUNABLE = ast.If | ast.For | ast.While | ast.With  # not `try`, in which any line may decide what runs next
_LITERAL = ast.Constant | ast.Tuple | ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop | ast.expr_context


@dataclass(frozen=True)
class ChosenStatement:
    """A top-level statement to run, without those of its inner statements that nothing depends on."""

    statement: ast.stmt
    index: int  # among the notebook's statements
    reads: frozenset[str]
    changes: frozenset[Mutation]


class Slicer:
    """Finds a backward slice of a notebook: the statements that may change the wanted names, or what those read.

    With `ViT` wanted, of these lines the first, the second and the last are chosen:

        config = {"width": 64}
        config["width"] *= 2
        loader = DataLoader(images)
        class ViT(nn.Module): ...  # which reads `config`
    """

    def __init__(self, statements: Sequence[ast.stmt], effects: Effects) -> None:
        self._statements = statements
        self._effects = effects
        self._constants = _constants(statements)
        # Of a statement that can be pruned, these two hold only what its first line does.
        self._changes: dict[ast.stmt, set[Mutation]] = {}
        self._reads: dict[ast.stmt, set[str]] = {}
        self._wanted: set[str] = set()
        self.needed: set[str] = set()  # the wanted names, and all that the chosen statements read
        self._read_by_code: set[str] = set()  # by the classes and functions among the chosen statements

        aliases: Aliases = {}
        for statement in statements:
            fresh = effects.aliases(in_scope(statement))
            for name, referents in fresh.items():
                aliases[name] = aliases.get(name, set()) | referents
            self._analyse(statement, aliases)
            if isinstance(statement, ast.Assign):  # the name no longer stands for what it did before
                for name in bound(statement) - read(statement):
                    aliases[name] = fresh.get(name, set())

    def choose(self, wanted: set[str]) -> list[ChosenStatement]:
        """Return the statements that the wanted names depend on. They are chosen anew until no more is needed."""
        self._wanted = wanted
        self.needed = wanted | {EVERYTHING}
        while True:
            slice_so_far = self._statements_that_matter()
            all_read: set[str] = set()
            read_by_code: set[str] = set()
            for chosen in slice_so_far:
                all_read |= chosen.reads
                if isinstance(chosen.statement, Definition):
                    read_by_code |= chosen.reads
            if all_read <= self.needed and read_by_code == self._read_by_code:
                return slice_so_far
            self.needed |= all_read
            self._read_by_code = read_by_code

    def _statements_that_matter(self) -> list[ChosenStatement]:
        found = []
        for index, statement in enumerate(self._statements):
            kept: list[ast.stmt] = []
            pruned = self._pruned(statement, kept)
            if pruned is None:
                continue
            reads: set[str] = set()
            changes: set[Mutation] = set()
            for part in kept:
                reads |= self._reads[part]
                changes |= self._changes[part]
            found.append(ChosenStatement(pruned, index, frozenset(reads), frozenset(changes)))
        return found

    def _analyse(self, statement: ast.stmt, aliases: Aliases) -> None:
        """Note what a statement reads and may change and, if it can be pruned, the same for each one inside it."""
        own_part = statement
        if isinstance(statement, _PRUNABLE):
            for inner in _inner_statements(statement):
                self._analyse(inner, aliases)
            own_part = copy(statement)
            for block in BLOCKS:
                setattr(own_part, block, [])
        changes = self._effects.changes(in_scope(own_part), aliases)
        if isinstance(statement, ast.ClassDef):
            changes |= self._changes_by_body(statement, aliases)
        changes = {change for change in changes if change.how is How.BOUND or change.path.name not in self._constants}
        self._changes[statement] = changes | {binding(name) for name in bound(own_part)}
        self._reads[statement] = read(own_part)

    def _changes_by_body(self, definition: ast.ClassDef, aliases: Aliases) -> set[Mutation]:
        """Return what a class's body changes outside the class. It runs at once, in a scope of its own."""
        nodes: list[ast.AST] = []
        for member in definition.body:
            nodes += in_scope(member)
        members = bound_by_any(definition.body)
        return {change for change in self._effects.changes(nodes, aliases) if change.path.name not in members}

    def _matters(self, change: Mutation) -> bool:
        name = change.path.name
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
        """Return the statement without its parts that do not matter, or None if none does. With `whole`, all do.

        The parts that stay are added to `kept`.
        """
        matters_itself = any(map(self._matters, self._changes[statement]))
        if not isinstance(statement, _PRUNABLE):
            if not (matters_itself or whole):
                return None
            kept.append(statement)
            return statement
        if not (matters_itself or whole or any(self._pruned(inner, []) for inner in _inner_statements(statement))):
            return None
        kept.append(statement)
        if matters_itself and isinstance(statement, ast.With):
            whole = True  # what `with open("config.json", "w")` changes is done by the lines inside it
        pruned = copy(statement)
        for block in BLOCKS:
            body = getattr(statement, block, None)
            if body:
                setattr(pruned, block, self._pruned_body(body, kept, whole))
        return pruned

    def _pruned_body(self, body: list[ast.stmt], kept: list[ast.stmt], whole: bool) -> list[ast.stmt]:
        remaining = []
        for statement in body:
            pruned = self._pruned(statement, kept, whole or _jumps(statement))
            if pruned is not None:
                remaining.append(pruned)
        return remaining or [ast.copy_location(ast.Pass(), body[0])]


def _inner_statements(statement: ast.stmt) -> Iterator[ast.stmt]:
    for block in BLOCKS:
        yield from getattr(statement, block, ())


def _jumps(statement: ast.stmt) -> bool:
    """Tell whether a statement holds a `break` or a `continue`, which decides how often the others run."""
    return any(isinstance(node, ast.Break | ast.Continue) for node in in_scope(statement))


def _constants(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the names that only ever hold numbers, texts and tuples of those, which no call can change."""
    set_to_literals: set[str] = set()
    set_otherwise: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign) and _is_literal(statement.value, set_to_literals - set_otherwise):
            set_to_literals |= bound(statement)
        else:
            set_otherwise |= bound(statement)
    return set_to_literals - set_otherwise


def _is_literal(value: ast.expr, constants: set[str]) -> bool:
    for node in ast.walk(value):
        is_constant = isinstance(node, ast.Name) and node.id in constants
        if not (is_constant or isinstance(node, _LITERAL)):
            return False
    return True
