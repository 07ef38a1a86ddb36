"""Find the user's own line among the frames of the frameworks, einops and the harness."""

import ast
import dis
import inspect
import linecache
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType, ModuleType
from typing import Any

from vitspec import SUITE
from vitspec.compat import CALLS_NONE, qualified_name
from vitspec.results import Location

_PACKAGE = Path(__file__).parent
_MOST_LINES = 5
_ASSERTING = ("_assert", "_check_with")  # torch's functions that raise on a model's behalf
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = ("torch", "jax", "jaxlib", "flax", "equinox", "keras")
_PLUMBING = (*_FRAMEWORKS, "einops", "jaxtyping", "beartype", "numpy", "hypothesis", "_pytest", "pluggy", "psutil")


@dataclass(frozen=True, eq=False)
class Recorded:
    """Stands for the code of a function that ran elsewhere, as an exported graph tells of it."""

    co_filename: str
    co_name: str
    sources: dict[int, str] = field(default_factory=dict)  # by line


Line = tuple[CodeType | Recorded, int]
Stack = tuple[Line, ...]  # the user's running lines, outermost first


@dataclass(frozen=True)
class SourcePlace:
    """Where a step of a translated model comes from."""

    stack: Stack
    module: str

    @property
    def location(self) -> Location | None:
        if not self.stack:
            return None
        return at(*self.stack[-1], self.module)


def run_at(place: SourcePlace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` so that, to all that looks at frames, the lines of `place` are running meanwhile."""
    return function(*args, **kwargs)


_RUN_AT_CODE = inspect.unwrap(run_at).__code__  # a run-time type checker may have wrapped it


def place_in(frame: FrameType) -> SourcePlace | None:
    """Return the place that a frame of `run_at` stands for, or None for any other frame."""
    if frame.f_code is _RUN_AT_CODE:
        return frame.f_locals.get("place")
    return None


def lines_in(frame: FrameType, line: int) -> Stack:
    """Return the user's lines that a frame stands for: its own, those of a translated step, or none."""
    place = place_in(frame)
    if place is not None:
        return place.stack
    if is_users(frame.f_code.co_filename):
        return ((frame.f_code, line),)
    return ()


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    """Return the user's lines, outermost first, among frames that run from the inside out."""
    lines: list[Line] = []
    for frame, line in reversed(list(frames)):
        lines += lines_in(frame, line)
    return tuple(lines)


@cache
def _plumbing_folders() -> tuple[str, ...]:
    folders = []
    for name in _PLUMBING:
        spec = find_spec(name)
        if spec and spec.origin:
            folders.append(os.path.dirname(spec.origin) + os.sep)
    return tuple(folders)


@cache
def is_users(filename: str) -> bool:
    """Tell whether a file belongs to the model under test, be it the project's or a library's such as timm.

    The reference counts, since it can be that model. Python, the frameworks and the rest of vitspec do not.
    """
    if filename.startswith("<") or filename.startswith(_plumbing_folders()):
        return False
    path = Path(filename)
    if path.is_relative_to(_PACKAGE) or path.is_relative_to(SUITE):
        return path.is_relative_to(_PACKAGE / "reference") and path.name != "checking.py"
    return not path.is_relative_to(_STANDARD_LIBRARY) or "site-packages" in path.parts


def is_installed(filename: str | None) -> bool:
    if filename is None:
        return False
    folders = Path(filename).parts
    return "site-packages" in folders or "dist-packages" in folders


def is_projects(filename: str) -> bool:
    """Tell whether a file is the user's own, as opposed to that of a library which they have installed."""
    return is_users(filename) and not is_installed(filename)


def project_file(module: object) -> str | None:
    """Return the file of a module that is the project's own, and None for any other module or object."""
    if not isinstance(module, ModuleType):
        return None
    file = vars(module).get("__file__")  # `getattr` would wake a lazy module
    if file and is_projects(file):
        return file
    return None


def is_reference(filename: str) -> bool:
    """Tell whether a file lies anywhere in vitspec's own package."""
    return Path(filename).absolute().is_relative_to(_PACKAGE)


def at(code: CodeType | Recorded, line: int, module: str = "") -> Location:
    if isinstance(code, Recorded):
        return Location(shown_path(code.co_filename), line, code.co_name, module, code.sources[line])
    return locate(code.co_filename, line, qualified_name(code), module)


def running(stack: Sequence[Line], module: str = "") -> Location:
    """Return the location of the innermost of some running lines. It remembers those that can be read here."""
    readable = tuple((code.co_filename, line) for code, line in stack if isinstance(code, CodeType))
    return replace(at(*stack[-1], module), stack=readable)


def raised_at(error: BaseException) -> Location | None:
    """Return the user's innermost line in an error's traceback."""
    return innermost(reversed(list(walk_tb(error.__traceback__))))


def is_deliberate(error: BaseException) -> bool:
    """Tell whether the model's own `raise` or `assert` made an error, and not an operator or a slip of Python."""
    last = error.__traceback__
    if last is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_own = is_users(code.co_filename) or is_reference(code.co_filename) or code.co_name in _ASSERTING
    is_scripted = type(error).__module__ == "torch.jit"  # an operator's error comes out of a script as it is
    return is_scripted or (is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS")


def lacks_a_library(error: BaseException) -> bool:
    """Tell whether an error comes of a library that is not installed.

    An optional kernel that fails to import is commonly set to None at the top of a file, and called all the same.
    """
    if isinstance(error, ImportError):
        return True
    frames = list(walk_tb(error.__traceback__))
    if not frames or not CALLS_NONE.search(str(error)):
        return False
    frame, line = frames[-1]
    file, own = frame.f_code.co_filename, frame.f_globals
    named = re.findall(r"\w+", linecache.getline(file, line))
    names = [*named, *_imported_names(file)]  # an imported kernel may have been stored under another name
    modules = [vars(own[name]) for name in named if isinstance(own.get(name), ModuleType)]
    return any(name in space and space[name] is None for space in (own, *modules) for name in names)


def _imported_names(file: str) -> list[str]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook, or the file has changed since it ran
        return []
    return [node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]


def innermost(frames: Iterable[tuple[FrameType, int]]) -> Location | None:
    """Return the first of the user's lines among frames that run from the inside out."""
    for frame, line in frames:
        lines = lines_in(frame, line)
        if lines:
            return at(*lines[-1])
    return None


def where(error: BaseException) -> str:
    """Return the user's line in an error's traceback, as the end of a sentence."""
    return place_in_words(raised_at(error))


def place_in_words(location: Location | None) -> str:
    """Word a location as the end of a sentence: " at vit.py:12 (`x = x + pos`)"."""
    if location is None:
        return ""
    return f" at {location} (`{location.source}`)"


def line_of(location: Location | None) -> str:
    """Word a location as a further, indented line of a message."""
    if location is None:
        return ""
    return f"\n  {location}   {location.source}"


def defined_at(target: Any) -> Location | None:
    """Return where a function, or a class's constructor, begins. A dataclass has none, so its call stands in."""
    functions = [target]
    if inspect.isclass(target):
        functions = [target.__init__, target.__call__]
    for function in functions:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and is_users(code.co_filename):
            return at(code, code.co_firstlineno)
    return None


def locate(filename: str, line: int, function: str, module: str = "") -> Location:
    return Location(shown_path(filename), line, function, module, _source(filename, line))


def shown_path(filename: str) -> str:
    """Return a path as messages show it: from the working directory if it lies there, and with forward slashes."""
    path = Path(filename).absolute()
    folder = Path.cwd()
    if path.is_relative_to(folder):
        path = path.relative_to(folder)
    return path.as_posix()


def _source(filename: str, line: int) -> str:
    """Return the text of a line, joined with the next few if it leaves a bracket open."""
    text = linecache.getline(filename, line).strip()
    if not _leaves_a_bracket_open(text):
        return text
    for number in range(line + 1, line + _MOST_LINES):
        text += " " + linecache.getline(filename, number).strip()
        if not _leaves_a_bracket_open(text):
            break
    return text.replace("( ", "(").replace(" )", ")")


def _leaves_a_bracket_open(text: str) -> bool:
    return text.count("(") > text.count(")")
