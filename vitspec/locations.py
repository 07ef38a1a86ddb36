"""Find the user's own line among the frames of the frameworks, einops and the harness."""

import dis
import inspect
import linecache
import os
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any

from vitspec import SUITE
from vitspec.compat import qualified_name
from vitspec.results import Location

_PACKAGE = Path(__file__).parent
_MOST_LINES = 5
_ASSERTING = ("_assert", "_check_with")  # torch's functions that raise on a model's behalf
_LIBRARY = sysconfig.get_path("stdlib")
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
class Place:
    """Where a step of a translated model comes from."""

    stack: Stack
    module: str

    @property
    def location(self) -> Location | None:
        return at(*self.stack[-1], self.module) if self.stack else None


def run_at(place: Place, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """To all that looks at frames, the lines of `place` are running while `function` is."""
    return function(*args, **kwargs)


def place_in(frame: FrameType) -> Place | None:
    return frame.f_locals.get("place") if frame.f_code is run_at.__code__ else None


def lines_in(frame: FrameType, line: int) -> Stack:
    """The user's lines that a frame stands for."""
    if place := place_in(frame):
        return place.stack
    return ((frame.f_code, line),) if is_users(frame.f_code.co_filename) else ()


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    """Of frames that run from the inside out."""
    return tuple(one for frame, line in reversed(list(frames)) for one in lines_in(frame, line))


@cache
def _plumbing_folders() -> tuple[str, ...]:
    found = (find_spec(name) for name in _PLUMBING)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in found if spec and spec.origin)


@cache
def is_users(filename: str) -> bool:
    """Whether a file belongs to the model under test. The reference counts, since it can be that model."""
    if filename.startswith("<") or filename.startswith(_plumbing_folders()):
        return False
    path = Path(filename)
    if path.is_relative_to(_PACKAGE) or path.is_relative_to(SUITE):
        return path.is_relative_to(_PACKAGE / "reference") and path.name != "checking.py"
    return not path.is_relative_to(_LIBRARY) or "site-packages" in path.parts


def is_installed(filename: str | None) -> bool:
    return filename is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def is_reference(filename: str) -> bool:
    return Path(filename).absolute().is_relative_to(_PACKAGE)


def at(code: CodeType | Recorded, line: int, module: str = "") -> Location:
    if isinstance(code, Recorded):
        return Location(shown_path(code.co_filename), line, code.co_name, module, code.sources[line])
    return locate(code.co_filename, line, qualified_name(code), module)


def running(stack: Sequence[Line], module: str = "") -> Location:
    """The innermost of some running lines, which remembers those that can be read here."""
    readable = tuple((code.co_filename, line) for code, line in stack if isinstance(code, CodeType))
    return replace(at(*stack[-1], module), stack=readable)


def raised_at(error: BaseException) -> Location | None:
    """The user's innermost line in a traceback."""
    return innermost(reversed(list(walk_tb(error.__traceback__))))


def is_deliberate(error: BaseException) -> bool:
    """Whether the model's own `raise` or `assert` made it, as opposed to an operator or a slip of Python."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    is_own = is_users(code.co_filename) or is_reference(code.co_filename) or code.co_name in _ASSERTING
    is_scripted = type(error).__module__ == "torch.jit"  # an operator's error comes out of a script as it is
    return is_scripted or (is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS")


def innermost(frames: Iterable[tuple[FrameType, int]]) -> Location | None:
    """The first of the user's lines among frames that run from the inside out."""
    return next((at(*lines[-1]) for frame, line in frames if (lines := lines_in(frame, line))), None)


def where(error: BaseException) -> str:
    """The user's line in a traceback, as the end of a sentence."""
    return place_in_words(raised_at(error))


def place_in_words(location: Location | None) -> str:
    return f" at {location} (`{location.source}`)" if location else ""


def line_of(location: Location | None) -> str:
    return f"\n  {location}   {location.source}" if location else ""


def defined_at(target: Any) -> Location | None:
    """Where a function, or a class's constructor, begins. A dataclass has none of its own, so its call stands in."""
    for function in (target.__init__, target.__call__) if inspect.isclass(target) else (target,):
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and is_users(code.co_filename):
            return at(code, code.co_firstlineno)
    return None


def locate(filename: str, line: int, function: str, module: str = "") -> Location:
    return Location(shown_path(filename), line, function, module, _source(filename, line))


def shown_path(filename: str) -> str:
    path, folder = Path(filename).absolute(), Path.cwd()
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _source(filename: str, line: int) -> str:
    """The line, and the next few if it leaves a bracket open."""
    text = ""
    for number in range(line, line + _MOST_LINES):
        text += " " * bool(text) + linecache.getline(filename, number).strip()
        if text.count("(") <= text.count(")"):
            break
    return text.replace("( ", "(").replace(" )", ")") if number > line else text
