"""Tell from the call stack whose doing something is: the project's, or an installed library's.

The frames of this package are passed over, so the answers do not depend on how deep in the hooks they are asked for.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

from vitspec.locations import Stack, is_installed, is_projects, is_reference, is_users

_THIS_PACKAGE = os.path.dirname(__file__)
_TYPED_CODE = ("<stdin>", "<string>", "<ipython", "<python-input")  # which is in no file
_LONGEST_PATH = 4096


def running_lines() -> Stack:
    """Return the lines of the project's own files that this thread is running, or else those of its libraries."""
    users = []
    projects = []
    for frame in _frames():
        file = frame.f_code.co_filename
        if is_users(file):
            users.append((frame.f_code, frame.f_lineno))
        if is_projects(file):
            projects.append((frame.f_code, frame.f_lineno))
    return tuple(reversed(projects or users))


def is_librarys_choice(path: str) -> bool:
    """Tell whether a library is acting on a path that the project's code has not handed to it.

    `torch.save(weights, "/tmp/best.pt")` and `model.save_pretrained("/tmp")` hand over /tmp/best.pt. `torch.compile`
    chooses the paths of its cache itself.
    """
    called = None  # the frame that the one in hand has called
    for frame in _frames():
        file = frame.f_code.co_filename
        if is_projects(file) or file.startswith(_TYPED_CODE):
            if called is None:
                return False
            return not any(Path(path).is_relative_to(given) for given in _paths_given_to(called))
        if frame.f_code.co_name == "<module>":
            return True
        called = frame
    # With none of the project's lines running, a thread may still have been given `path.unlink` as its task.
    for frame in _frames():
        if Path(path) in _paths_given_to(frame):
            return _is_vitspecs_call()
    return True


def is_library_starting() -> bool:
    """Tell whether the innermost import that is under way is that of an installed library."""
    for frame in _frames():
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and not file.startswith("<"):
            return not is_projects(file)
    return False


def is_projects_call() -> bool:
    """Tell whether the innermost line that is not of Python's own library is the project's."""
    for frame in _frames():
        file = frame.f_code.co_filename
        if is_projects(file):
            return True
        if is_installed(file):
            return False
    return False


def _frames() -> Iterator[FrameType]:
    """Yield this thread's frames, from the inside out, as far as the line of vitspec's that called them."""
    for frame, _ in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_THIS_PACKAGE):
            continue
        if _is_vitspecs(file):
            return
        yield frame


def _is_vitspecs(file: str) -> bool:
    return not file.startswith("<") and is_reference(file) and not is_users(file)


def _is_vitspecs_call() -> bool:
    """Tell whether vitspec is running anywhere on this thread's stack, other than as the guard."""
    for frame, _ in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if _is_vitspecs(file) and not file.startswith(_THIS_PACKAGE):
            return True
    return False


def _paths_given_to(frame: FrameType) -> list[Path]:
    """Return each local variable of a frame that could be a path, made absolute and with its links followed."""
    values: list[Any] = []
    for value in frame.f_locals.values():
        if type(value) is dict:  # a decorator holds the arguments as *args and **kwargs
            values += value.values()
        elif type(value) in (tuple, list):
            values += value
        else:
            values.append(value)
    paths = []
    for value in values:
        # By `type`, since `isinstance` would wake a lazy object.
        if issubclass(type(value), str | bytes | os.PathLike):
            text = os.fsdecode(value)
            if text and "\0" not in text and len(text) < _LONGEST_PATH:
                paths.append(Path(os.path.realpath(text)))
    return paths
