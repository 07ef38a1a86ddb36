"""Run the statements that a notebook's models depend on, from top to bottom, each under a watch of its own.

A statement that raises, connects, trains, would lose a file or takes too long is left out. So is every global that it
could have changed: reading one is an error that names the statement. No model is judged on a stale value.
"""

import ast
import builtins
import os
import re
import runpy
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.guarding.hooks import watched
from vitspec.guarding.watch import Stopped
from vitspec.implementations.finding.mentions import is_model_class, signs
from vitspec.implementations.finding.notebook.cells import IPYTHON, SKIP_TAG, Cell, read_cells, remember
from vitspec.implementations.finding.notebook.changes import How, Mutation
from vitspec.implementations.finding.notebook.damage import damaged, without_dunders
from vitspec.implementations.finding.notebook.effects import Effects, may_set_weights
from vitspec.implementations.finding.notebook.slicing import ChosenStatement, Slicer
from vitspec.implementations.finding.notebook.statements import (
    EVERYTHING,
    Definition,
    Function,
    Import,
    bound,
    bound_by_any,
    in_scope,
    is_variable,
    read,
)
from vitspec.implementations.finding.signs import is_factory_name
from vitspec.locations import locate, place_in_words, shown_path
from vitspec.running.guard import OutOfTime, time_limit

_OF_MODELS = re.compile("Module|Sequential|Model|Transformer|ViT|Classifier")
_SHARE_OF_THE_TIME = 1 / 8  # for one statement, so that a few slow ones leave time for the rest


class ImportedNotebook(NamedTuple):
    """A notebook as a module, and how it differs from what Jupyter would hold."""

    module: ModuleType
    taken: tuple[str, ...]  # the fixed arguments that stand in for globals
    untrained: str | None  # why the weights of the model that was asked for are not those that it has in Jupyter


def import_notebook(path: Path, asked: str, settings: Settings) -> ImportedNotebook:
    """Run what a notebook's models depend on. `asked` is a further name to provide, or empty."""
    cells = read_cells(path)
    try:
        return _import_cells(cells, path, asked, settings)
    except RecursionError:
        raise VitspecError(
            f"{shown_path(str(path))} has an expression that is nested too deeply. Split it up."
        ) from None


def _import_cells(cells: Sequence[Cell], path: Path, asked: str, settings: Settings) -> ImportedNotebook:
    module = ModuleType(f"notebook_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = f"{path}:cells"
    remember(module.__file__, "\n".join(ast.unparse(cell.tree) for cell in cells))
    sys.modules[module.__name__] = module
    statements = []
    filenames = []  # of the cell that each statement stands in
    for cell in cells:
        for statement in _as_jupyter_runs(cell.tree.body):
            statements.append(statement)
            filenames.append(cell.filename)

    models = _model_names(statements)
    effects = Effects(statements, path.parent)
    slicer = Slicer(statements, effects)
    to_run = slicer.choose({*models, *_factory_names(statements, models), asked})

    variables = bound_by_any(statements) & slicer.needed
    overridden = (settings.arguments.keys() & variables) - _declared_arguments(statements)
    runner = _NotebookRunner(module, path.parent, effects, settings, overridden)
    ran_whole = set()
    with _without_windows():
        for chosen in to_run:
            has_run = runner.run(chosen, filenames[chosen.index])
            if has_run and ast.dump(chosen.statement) == ast.dump(statements[chosen.index]):
                ran_whole.add(chosen.index)
    runner.check_nothing_is_lost(asked, models)
    return ImportedNotebook(module, tuple(runner.taken), _why_untrained(asked, statements, filenames, ran_whole))


def _why_untrained(
    asked: str, statements: Sequence[ast.stmt], filenames: Sequence[str], ran_whole: set[int]
) -> str | None:
    """Name the first statement that may set the weights of the model `asked` once it is made, and did not run whole."""
    why = None
    for index, statement in enumerate(statements):
        if asked in bound(statement) - read(statement):  # the model is made anew
            why = None
        elif asked and why is None and index not in ran_whole and may_set_weights(statement, asked):
            place = _place_of(statement, filenames[index])
            why = (
                f"they may be changed by the statement{place}, which was not run. Save them from "
                "the notebook, and give that checkpoint."
            )
    return why


def _place_of(statement: ast.stmt, filename: str) -> str:
    return place_in_words(locate(filename, statement.lineno, ""))


def _as_jupyter_runs(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, and in place of a guard by `__name__` those under it: a notebook is the main module."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.body
        else:
            yield statement


def _model_names(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the names of the classes that have a `forward`, or a base that is or sounds like a model."""
    names: set[str] = set()
    for statement in statements:
        for node in in_scope(statement):
            if isinstance(node, ast.ClassDef):
                bases = [ast.unparse(base) for base in node.bases]
                has_forward = any(isinstance(member, Function) and member.name == "forward" for member in node.body)
                if has_forward or any(base in names or _OF_MODELS.search(base) for base in bases):
                    names.add(node.name)
    return names


def _factory_names(statements: Sequence[ast.stmt], models: set[str]) -> set[str]:
    """Return the names of the functions that read one of the models, and are named like a factory."""
    names = set()
    for statement in statements:
        if isinstance(statement, Function) and read(statement) & models and is_factory_name(statement.name):
            names.add(statement.name)
    return names


def _declared_arguments(statements: Sequence[ast.stmt]) -> set[str]:
    """Return what `--vit-arg` may mean other than a global: the arguments of constructors and factories, and fields."""
    names = set()
    for statement in statements:
        members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
        for member in members:
            if isinstance(member, Function) and (member.name == "__init__" or is_factory_name(member.name)):
                names |= {node.arg for node in ast.walk(member.args) if isinstance(node, ast.arg)}
            elif member is not statement:
                names |= bound(member)
    return names


@contextmanager
def _without_windows() -> Iterator[None]:
    """Give matplotlib a backend without windows, so that a statement that shows a plot does not wait for the user."""
    is_unset = "MPLBACKEND" not in os.environ
    os.environ.setdefault("MPLBACKEND", "agg")
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop("MPLBACKEND", None)


class _Builtins(dict[str, Any]):
    """The notebook's builtins. Python looks here last, so this is where a name that was left out is missed."""

    def __init__(self) -> None:
        super().__init__(vars(builtins), display=print)
        self.left_out: dict[str, str] = {}  # each name, with the error that reading it gives
        self.missed: list[str] = []  # since a statement may catch that error, and go on with a default

    def __missing__(self, name: str) -> Any:
        if name in self.left_out:
            self.missed.append(name)
            raise VitspecError(self.left_out[name])
        raise KeyError(name)


class _LeftOutAttribute:
    """Takes the place of a class's attribute that could not be computed."""

    def __init__(self, error: str) -> None:
        self.error = error

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise VitspecError(self.error)


class _Magics:
    """What cells.py translates IPython's magics into."""

    environ = os.environ
    chdir = staticmethod(os.chdir)
    attribute = _LeftOutAttribute

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def output(self) -> NoReturn:
        raise RuntimeError("shell lines and magics are not run")

    def unparsed(self) -> NoReturn:
        raise SyntaxError("its cell is not valid in this version of Python")

    def run(self, script: str) -> None:
        found = runpy.run_path(script, without_dunders(self._names), "__main__")
        self._names.update(without_dunders(found))

    def writefile(self, name: str, text: str) -> None:
        """Write nothing, and fail unless the file already holds the cell's text."""
        if Path(name).read_text(encoding="utf-8").strip() != text.strip():
            raise RuntimeError(f"{name} is not what this cell would write")


class _StatementFailure(NamedTuple):
    """Why a statement did not run to its end."""

    why: str  # ends a sentence about the statement: "which raised ..."
    line: int | None = None  # in a class's body
    earlier: str | None = None  # the error of a name that it needs, if that is the cause


class _NotebookRunner:
    """Runs chosen statements in a module, and takes out of it each global that a failed one has left in doubt."""

    def __init__(
        self, module: ModuleType, folder: Path, effects: Effects, settings: Settings, overridden: set[str]
    ) -> None:
        self.names = vars(module)
        self.folder = str(folder)  # Jupyter starts in the notebook's own
        self.effects = effects
        self.settings = settings
        self.overridden = overridden  # the globals for which `--vit-arg` gives a value
        self.names["__builtins__"] = self.builtins = _Builtins()
        self.builtins[IPYTHON] = _Magics(self.names)
        self.left_out = self.builtins.left_out
        self.taken: dict[str, None] = {}  # the arguments that have stood in for globals, in order
        self.lost_vits: set[str] = set()  # the classes that looked like a ViT when they were left out
        self.reads: dict[str, frozenset[str]] = {}  # of each class and function

    def run(self, chosen: ChosenStatement, filename: str) -> bool:
        """Run a statement, and return whether it ran to its end."""
        statement = chosen.statement
        failure = self._attempt(chosen, filename)
        while failure and isinstance(statement, ast.ClassDef) and _give_up_attribute(statement, filename, failure):
            failure = self._attempt(chosen, filename)
        if failure is None:
            self._note_success(chosen)
        elif isinstance(statement, ast.Import) and len(statement.names) > 1:  # one that is missing spoils no other
            for alias in statement.names:
                alone = ast.copy_location(ast.Import([alias]), statement)
                changes = frozenset(change for change in chosen.changes if change.path.name in bound(alone))
                self.run(ChosenStatement(alone, chosen.index, frozenset(read(alone)), changes), filename)
        else:
            self._leave_out_damaged(chosen, filename, failure)
        for name in self.overridden & bound(statement):
            self._stand_in(name)
        return failure is None

    def check_nothing_is_lost(self, asked: str, models: set[str]) -> None:
        """Raise if the name that was asked for has been left out or, with none asked for, a model that matters.

        Where a ViT remains, only another ViT matters.
        """
        required = {asked} if asked else models
        has_a_vit = any(map(_looks_like_a_vit, self.names.values()))
        if has_a_vit and not asked:
            required = required & self.lost_vits
        for name, error in self.left_out.items():
            if name in required and name not in self.names:
                raise VitspecError(error)

    def _attempt(self, chosen: ChosenStatement, filename: str) -> _StatementFailure | None:
        """Run a statement under a watch and a time limit. Return why it failed, or None if it did not."""
        # No lookup would miss a file or an environment variable that was left out.
        for text in sorted(chosen.reads & self.left_out.keys()):
            if not is_variable(text) and not any(change.path.name == text for change in chosen.changes):
                return _StatementFailure(f"which reads {text}", earlier=self.left_out[text])
        seconds = self.settings.time_limit
        if not isinstance(chosen.statement, Import):
            seconds *= _SHARE_OF_THE_TIME
        self.builtins.missed.clear()
        try:
            futures = getattr(self.names.get("annotations"), "compiler_flag", 0)  # `from __future__ import annotations`
            code = compile(ast.Module([chosen.statement], []), filename, "exec", futures, dont_inherit=True)
            with watched("the statement", offline=True, contained=True), time_limit(seconds), self._in_its_folder():
                exec(code, self.names)
        except Stopped as stop:
            return _StatementFailure(f"which was stopped, since it {stop.deed or 'would lose a file'}")
        except OutOfTime:
            return _StatementFailure(f"which was stopped after {seconds:g} s (an eighth of --vit-time-limit)")
        except (Exception, SystemExit) as error:
            lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == filename]
            line = lines[1] if len(lines) > 1 else None  # the first is the statement's own
            if self.builtins.missed:
                return self._for_want_of(self.builtins.missed[0], line)
            return _StatementFailure(f"which raised {one_line(error)}", line)
        if self.builtins.missed:
            return self._for_want_of(self.builtins.missed[0], None)
        return None

    def _for_want_of(self, name: str, line: int | None) -> _StatementFailure:
        return _StatementFailure(f"which needs `{name}`, and that was left out", line, self.left_out[name])

    @contextmanager
    def _in_its_folder(self) -> Iterator[None]:
        """Enter the notebook's working directory for one statement only, since locations are shown from the user's."""
        before = os.getcwd()
        os.chdir(self.folder)
        try:
            yield
        finally:
            self.folder = os.getcwd()
            os.chdir(before)

    def _note_success(self, chosen: ChosenStatement) -> None:
        if isinstance(chosen.statement, Definition):
            self.reads[chosen.statement.name] = chosen.reads
        for change in chosen.changes:
            if change.how is How.BOUND and not is_variable(change.path.name):  # a file that is now written anew
                self.left_out.pop(change.path.name, None)

    def _leave_out_damaged(self, chosen: ChosenStatement, filename: str, failure: _StatementFailure) -> None:
        """Leave out each global that a failed statement could have changed."""
        place = _place_of(chosen.statement, filename)
        # A binding comes last, so that its error is the one that stays.
        changes = sorted(chosen.changes, key=lambda change: change.how is How.BOUND)
        # All are looked at before any name is taken away.
        damage = [(change, damaged(change, self.names, self.effects.imported)) for change in changes]
        for change, names in damage:
            for name in sorted(names):
                self._leave_out(name, _explained(name, change, chosen.statement, place, failure))

    def _leave_out(self, name: str, error: str) -> None:
        """Take a global away, so that reading it raises `error`, unless `--vit-arg` gives a value for it."""
        if name == EVERYTHING:
            raise VitspecError(error)
        if not is_variable(name):  # a file or an environment variable, which no lookup will miss
            for reader, reads in self.reads.items():
                if name in reads:
                    self._leave_out(reader, error)
        if _looks_like_a_vit(self.names.pop(name, None)):
            self.lost_vits.add(name)
        if name in self.settings.arguments:
            self._stand_in(name)
        else:
            self.left_out[name] = error

    def _stand_in(self, name: str) -> None:
        self.names[name] = self.settings.arguments[name]
        self.taken[name] = None


def _looks_like_a_vit(value: Any) -> bool:
    return is_model_class(value) and signs(value).is_a_vit


def _give_up_attribute(definition: ast.ClassDef, filename: str, failure: _StatementFailure) -> bool:
    """Replace the class attribute that failed by one that raises when read. Return whether to try the class again.

    This lets a class of settings live without one that the model may never read, such as a table of labels.
    """
    if failure.line is None:
        return False
    for member in definition.body:
        is_at_fault = member.lineno <= failure.line <= (member.end_lineno or 0)
        if is_at_fault and isinstance(member, ast.Assign) and IPYTHON not in read(member):
            place = _place_of(member, filename)
            error = f"The model needs an attribute of `{definition.name}` that is set{place}, {failure.why}."
            stand_in = ast.parse(f"{IPYTHON}.attribute({error!r})", mode="eval").body
            member.value = ast.increment_lineno(stand_in, member.lineno - 1)
            # In the class's body, reading the stand-in would not raise.
            names = bound(member)
            return not any(names & read(other) for other in definition.body if not isinstance(other, Function))
    return False


def _explained(name: str, change: Mutation, statement: ast.stmt, place: str, failure: _StatementFailure) -> str:
    """Return the error for a model that reads a name which the statement has left in doubt."""
    is_bound = change.how is How.BOUND and change.path.name == name and is_variable(name)
    if is_bound and isinstance(statement, Definition | Import):
        told = f"`{name}` comes from the statement{place}, {failure.why}. Correct that, or install what it lacks."
        return failure.earlier or told
    if is_bound:
        return f"The model needs `{name}`. It is set{place}, {failure.why}. Add --vit-arg {name}=VALUE."
    subject = "a library" if name == EVERYTHING else f"`{name}`"
    return (
        f"The model depends on {subject}, which may be changed by the statement{place}, {failure.why}. Make that "
        f"statement run. If it does not change the model, give its cell the tag `{SKIP_TAG}`."
    )
