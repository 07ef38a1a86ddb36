"""Find the user's own line among the frames of torch, einops and the harness."""

import dis
import inspect
import linecache
import os
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import replace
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
_PLUMBING = ("torch", "einops", "jaxtyping", "beartype", "numpy", "hypothesis", "_pytest", "pluggy", "psutil")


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


def at(code: CodeType, line: int, module: str = "") -> Location:
    return locate(code.co_filename, line, qualified_name(code), module)


def running(stack: Sequence[tuple[CodeType, int]], module: str = "") -> Location:
    """The innermost of some running lines, which remembers the others."""
    return replace(at(*stack[-1], module), stack=tuple((code.co_filename, line) for code, line in stack))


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
    return next((at(frame.f_code, line) for frame, line in frames if is_users(frame.f_code.co_filename)), None)


def where(error: BaseException) -> str:
    """The user's line in a traceback, as the end of a sentence."""
    return in_words(raised_at(error))


def in_words(location: Location | None) -> str:
    return f" at {location} (`{location.source}`)" if location else ""


def defined_at(target: Any) -> Location | None:
    """Where a function, or a class's constructor, begins."""
    code = getattr(inspect.unwrap(target.__init__ if inspect.isclass(target) else target), "__code__", None)
    return at(code, code.co_firstlineno) if code and is_users(code.co_filename) else None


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
