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
from vitspec.implementations.finding.notebook.damage import damaged
from vitspec.implementations.finding.notebook.effects import Change, Effects, How, may_set_weights
from vitspec.implementations.finding.notebook.slicing import Slicer, Step
from vitspec.implementations.finding.notebook.statements import (
    EVERYTHING,
    Definition,
    Function,
    Import,
    bound,
    now,
    read,
)
from vitspec.implementations.finding.signs import is_factory_name
from vitspec.implementations.running.guard import OutOfTime, time_limit
from vitspec.locations import locate, place_in_words, shown_path

_OF_MODELS = re.compile("Module|Sequential|Model|Transformer|ViT|Classifier")
_SHARE_OF_THE_TIME = 1 / 8  # for one statement, so that a few slow ones leave time for the rest


class Imported(NamedTuple):
    module: ModuleType
    taken: tuple[str, ...]  # the fixed arguments that stand in for globals
    untrained: str | None  # why the weights of the model that was asked for are not those that it has in Jupyter


def import_notebook(path: Path, asked: str, settings: Settings) -> Imported:
    """`asked` is a name in the notebook, or empty."""
    cells = read_cells(path)
    try:
        return _import_cells(cells, path, asked, settings)
    except RecursionError:
        raise VitspecError(
            f"{shown_path(str(path))} has an expression that is nested too deeply. Split it up."
        ) from None


def _import_cells(cells: Sequence[Cell], path: Path, asked: str, settings: Settings) -> Imported:
    module = ModuleType(f"notebook_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = f"{path}:cells"
    remember(module.__file__, "\n".join(ast.unparse(cell.tree) for cell in cells))
    sys.modules[module.__name__] = module
    located = [(cell.filename, statement) for cell in cells for statement in _as_jupyter_runs(cell.tree.body)]
    statements = [statement for _, statement in located]
    models = _model_names(statements)
    factories = {node.name for node in statements if isinstance(node, Function) and read(node) & models}
    effects = Effects(statements, path.parent)
    slicer = Slicer(statements, effects)
    steps = slicer.steps({*models, *filter(is_factory_name, factories), asked})

    runner = _Runner(module, path.parent, effects, settings)
    variables = set().union(*map(bound, statements)) & slicer.needed
    runner.overridden = (settings.arguments.keys() & variables) - _declared_arguments(statements)
    done = set()
    with _without_windows():
        for step in steps:
            filename, whole = located[step.index]
            if runner.run(step, filename) and ast.dump(step.statement) == ast.dump(whole):
                done.add(step.index)

    names = vars(module)
    lost = [name for name in runner.left_out if name not in names and (name == asked if asked else name in models)]
    has_a_vit = any(signs(value).is_a_vit for value in names.values() if is_model_class(value))
    if has_a_vit and not asked:
        lost = [name for name in lost if name in runner.lost_vits]
    if lost:
        raise VitspecError(runner.left_out[lost[0]])
    return Imported(module, tuple(runner.taken), _why_untrained(asked, located, done))


def _why_untrained(asked: str, located: Sequence[tuple[str, ast.stmt]], done: set[int]) -> str | None:
    """`done` are the places of the statements that ran whole."""
    why = None
    for index, (filename, statement) in enumerate(located):
        if asked in bound(statement) - read(statement):
            why = None
        elif asked and why is None and index not in done and may_set_weights(statement, asked):
            place = place_in_words(locate(filename, statement.lineno, ""))
            why = (
                f"they may be changed by the statement{place}, which was not run. Save them from "
                "the notebook, and give that checkpoint."
            )
    return why


def _as_jupyter_runs(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """A notebook is the main module, so what it guards by `__name__` runs."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.body
        else:
            yield statement


def _model_names(statements: Sequence[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement in statements:
        for node in now(statement):
            if isinstance(node, ast.ClassDef):
                bases = [ast.unparse(base) for base in node.bases]
                has_forward = any(isinstance(member, Function) and member.name == "forward" for member in node.body)
                if has_forward or any(base in names or _OF_MODELS.search(base) for base in bases):
                    names.add(node.name)
    return names


def _declared_arguments(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that `--vit-arg` may mean other than a global: arguments of constructors and factories, and fields."""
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
    """A statement that shows a plot must not wait for its window to be closed."""
    is_unset = "MPLBACKEND" not in os.environ
    os.environ.setdefault("MPLBACKEND", "agg")
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop("MPLBACKEND", None)


class _Builtins(dict[str, Any]):
    """Python looks here last, so this is where a name that was left out is missed."""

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
        given = {name: value for name, value in self._names.items() if not name.startswith("__")}
        found = runpy.run_path(script, given, "__main__")
        self._names.update({name: value for name, value in found.items() if not name.startswith("__")})

    def writefile(self, name: str, text: str) -> None:
        if Path(name).read_text(encoding="utf-8").strip() != text.strip():
            raise RuntimeError(f"{name} is not what this cell would write")


class _Failure(NamedTuple):
    why: str  # ends a sentence about the statement: "which raised ..."
    line: int | None = None  # in a class's body
    earlier: str | None = None  # the error of a name that it needs, if that is the cause


class _Runner:
    def __init__(self, module: ModuleType, folder: Path, effects: Effects, settings: Settings) -> None:
        self.names, self.effects, self.settings = vars(module), effects, settings
        self.folder = str(folder)  # Jupyter starts in the notebook's own
        self.names["__builtins__"] = self.builtins = _Builtins()
        self.builtins[IPYTHON] = _Magics(self.names)
        self.left_out = self.builtins.left_out
        self.overridden: set[str] = set()
        self.taken: dict[str, None] = {}
        self.lost_vits: set[str] = set()
        self.reads: dict[str, frozenset[str]] = {}  # of each class and function

    def run(self, step: Step, filename: str) -> bool:
        """Returns whether it ran to its end."""
        statement = step.statement
        failure = self._attempt(step, filename)
        while failure and isinstance(statement, ast.ClassDef) and self._give_up_attribute(statement, filename, failure):
            failure = self._attempt(step, filename)
        if failure is None:
            if isinstance(statement, Definition):
                self.reads[statement.name] = step.reads
            for change in step.changes:
                if change.how is How.BOUND and not change.place.name.isidentifier():
                    self.left_out.pop(change.place.name, None)
        elif isinstance(statement, ast.Import) and len(statement.names) > 1:  # one that is missing spoils no other
            for alias in statement.names:
                alone = ast.copy_location(ast.Import([alias]), statement)
                changes = frozenset(change for change in step.changes if change.place.name in bound(alone))
                self.run(Step(alone, step.index, frozenset(read(alone)), changes), filename)
        else:
            place = place_in_words(locate(filename, statement.lineno, ""))
            found = [(change, damaged(change, self.names, self.effects.imported)) for change in step.changes]
            for change, names in sorted(found, key=lambda pair: pair[0].how is How.BOUND):
                for name in sorted(names):
                    self._leave_out(name, _explained(name, change, statement, place, failure))
        for name in self.overridden & bound(statement):
            self._stand_in(name)
        return failure is None

    def _attempt(self, step: Step, filename: str) -> _Failure | None:
        for text in sorted(step.reads & self.left_out.keys()):
            if not text.isidentifier() and not any(change.place.name == text for change in step.changes):
                return _Failure(f"which reads {text}", earlier=self.left_out[text])
        is_unhurried = isinstance(step.statement, Import)
        seconds = self.settings.time_limit * (1 if is_unhurried else _SHARE_OF_THE_TIME)
        self.builtins.missed.clear()
        try:
            futures = getattr(self.names.get("annotations"), "compiler_flag", 0)
            code = compile(ast.Module([step.statement], []), filename, "exec", futures, dont_inherit=True)
            with watched("the statement", offline=True, contained=True), time_limit(seconds), self._in_its_folder():
                exec(code, self.names)
        except Stopped as stop:
            return _Failure(f"which was stopped, since it {stop.deed or 'would lose a file'}")
        except OutOfTime:
            return _Failure(f"which was stopped after {seconds:g} s (an eighth of --vit-time-limit)")
        except (Exception, SystemExit) as error:
            lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == filename]
            line = lines[1] if len(lines) > 1 else None
            if self.builtins.missed:
                return self._for_want_of(self.builtins.missed[0], line)
            return _Failure(f"which raised {one_line(error)}", line)
        return self._for_want_of(self.builtins.missed[0], None) if self.builtins.missed else None

    def _for_want_of(self, name: str, line: int | None) -> _Failure:
        return _Failure(f"which needs `{name}`, and that was left out", line, self.left_out[name])

    @contextmanager
    def _in_its_folder(self) -> Iterator[None]:
        """Only while the statement runs, since locations are shown from the user's working directory."""
        before = os.getcwd()
        os.chdir(self.folder)
        try:
            yield
        finally:
            self.folder = os.getcwd()
            os.chdir(before)

    def _give_up_attribute(self, definition: ast.ClassDef, filename: str, failure: _Failure) -> bool:
        """Let a class of settings live without one that the model may never read, such as a table of labels."""
        for member in definition.body:
            is_at_fault = failure.line is not None and member.lineno <= failure.line <= (member.end_lineno or 0)
            if is_at_fault and isinstance(member, ast.Assign) and IPYTHON not in read(member):
                place = place_in_words(locate(filename, member.lineno, ""))
                error = f"The model needs an attribute of `{definition.name}` that is set{place}, {failure.why}."
                stand_in = ast.parse(f"{IPYTHON}.attribute({error!r})", mode="eval").body
                member.value = ast.increment_lineno(stand_in, member.lineno - 1)
                names = bound(member)
                return not any(names & read(other) for other in definition.body if not isinstance(other, Function))
        return False

    def _leave_out(self, name: str, error: str) -> None:
        if name == EVERYTHING:
            raise VitspecError(error)
        if not name.isidentifier():  # a file or an environment variable, which no lookup will miss
            for reader in [reader for reader, reads in self.reads.items() if name in reads]:
                self._leave_out(reader, error)
        value = self.names.pop(name, None)
        if is_model_class(value) and signs(value).is_a_vit:
            self.lost_vits.add(name)
        if name in self.settings.arguments:
            self._stand_in(name)
        else:
            self.left_out[name] = error

    def _stand_in(self, name: str) -> None:
        self.names[name] = self.settings.arguments[name]
        self.taken[name] = None


def _explained(name: str, change: Change, statement: ast.stmt, place: str, failure: _Failure) -> str:
    """The error for a model that reads a name which the statement has left in doubt."""
    is_bound = change.how is How.BOUND and change.place.name == name and name.isidentifier()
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
