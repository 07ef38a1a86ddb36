"""Find the user's own line among the frames of torch, einops and the harness."""

import inspect
import linecache
import os
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from types import CodeType
from typing import Any

from vitspec.results import Location

_PACKAGE = Path(__file__).parent
_MOST_LINES = 5
_LIBRARY = sysconfig.get_path("stdlib")
_PLUMBING = ("torch", "einops", "jaxtyping", "beartype", "numpy", "hypothesis", "_pytest", "pluggy")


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
    if path.is_relative_to(_PACKAGE):
        return path.parent.name == "reference" and path.name != "checking.py"
    return not path.is_relative_to(_LIBRARY) or "site-packages" in path.parts


def at(code: CodeType, line: int, module: str = "") -> Location:
    return _locate(code.co_filename, line, code.co_qualname, module)


def raised_at(error: BaseException) -> Location | None:
    """The user's innermost line in a traceback."""
    frames = [
        (frame.f_code, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)
    ]
    return at(*frames[-1]) if frames else None


def defined_at(target: Any) -> Location | None:
    """Where a function, or a class's constructor, begins."""
    code = getattr(inspect.unwrap(target.__init__ if inspect.isclass(target) else target), "__code__", None)
    return at(code, code.co_firstlineno) if code and is_users(code.co_filename) else None


def _locate(filename: str, line: int, function: str, module: str) -> Location:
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
