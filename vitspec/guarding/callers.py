"""Tell from the call stack whose doing something is: the project's, or an installed library's."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

from vitspec.locations import Stack, is_installed, is_reference, is_users

_HERE = os.path.dirname(__file__)
_TYPED = ("<stdin>", "<string>", "<ipython", "<python-input")  # code that is in no file


def running_lines() -> Stack:
    """The lines of the project's own files that this thread is running; failing those, the lines of its libraries."""
    lines = [(frame.f_code, frame.f_lineno) for frame in _frames() if is_users(frame.f_code.co_filename)]
    own = [(code, line) for code, line in lines if not is_installed(code.co_filename)]
    return tuple(reversed(own or lines))


def is_librarys_choice(path: str) -> bool:
    """Whether a library is acting on a path that the project's code has not handed to it.

    `torch.save(weights, "/tmp/best.pt")` and `model.save_pretrained("/tmp")` hand over /tmp/best.pt. `torch.compile`
    chooses the paths of its cache itself.
    """
    called = None
    for frame in _frames():
        if _is_projects(frame) or frame.f_code.co_filename.startswith(_TYPED):
            return called is not None and not any(map(Path(path).is_relative_to, _paths_given_to(called)))
        if frame.f_code.co_name == "<module>":
            return True
        called = frame
    # With none of the project's lines running, a thread may still have been given `path.unlink` as its task.
    return not any(Path(path) in _paths_given_to(frame) for frame in _frames()) or _is_vitspecs_call()


def is_library_starting() -> bool:
    """Whether the innermost import that is under way is that of an installed library."""
    for frame in _frames():
        if frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<"):
            return not _is_projects(frame)
    return False


def is_projects_call() -> bool:
    """Whether the innermost line that is not of Python's own library is the project's."""
    for frame in _frames():
        if _is_projects(frame):
            return True
        if is_installed(frame.f_code.co_filename):
            return False
    return False


def _frames() -> Iterator[FrameType]:
    """This thread's frames, from the inside out, as far as the line of vitspec's that called them."""
    for frame, _ in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_HERE):
            continue
        if _is_vitspecs(file):
            return
        yield frame


def _is_vitspecs(file: str) -> bool:
    return not file.startswith("<") and is_reference(file) and not is_users(file)


def _is_vitspecs_call() -> bool:
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe()))
    return any(_is_vitspecs(file) and not file.startswith(_HERE) for file in files)


def _is_projects(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return is_users(file) and not is_installed(file)


def _paths_given_to(frame: FrameType) -> list[Path]:
    values: list[Any] = []
    for value in frame.f_locals.values():
        if type(value) is dict:  # a decorator holds the arguments as *args and **kwargs
            values += value.values()
        elif type(value) in (tuple, list):
            values += value
        else:
            values.append(value)
    # By `type`, since `isinstance` would wake a lazy object.
    texts = [os.fsdecode(value) for value in values if issubclass(type(value), str | bytes | os.PathLike)]
    return [Path(os.path.realpath(text)) for text in texts if text and "\0" not in text and len(text) < 4096]
