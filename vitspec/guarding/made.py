"""Remember which files a run has made, for all of its processes. Only those may be written again.

The list is a temporary file of paths, each ended by a zero byte, to which every process of the run appends.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_VARIABLE = "VITSPEC_MADE_FILES"  # names the list, so that workers inherit it, and those of pytest-xdist too

_made_here: set[str] = set()  # as much of the list as this process has written or read


@contextmanager
def one_run() -> Iterator[None]:
    """Enclose a command, a pytest session or a call from Python. Inside another run, it is a part of that."""
    if current_run() is not None:
        yield
        return
    descriptor, path = tempfile.mkstemp(prefix="vitspec-made-")
    os.close(descriptor)
    os.environ[_VARIABLE] = path
    _made_here.clear()
    try:
        yield
    finally:
        _made_here.clear()
        os.environ.pop(_VARIABLE, None)
        Path(path).unlink(missing_ok=True)


def current_run() -> str | None:
    """Return the path of the run's list, which also tells one run from another, or None outside a run."""
    return os.environ.get(_VARIABLE)


def note_made(path: str) -> None:
    """Record that the run may do as it likes at this absolute path, since nothing of the user's is there."""
    if _is_within(path, _made_here):
        return
    _made_here.add(path)
    run = current_run()
    if run is not None:
        with suppress(FileNotFoundError):  # a process may outlive its run
            descriptor = os.open(run, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, os.fsencode(path) + b"\0")
            os.close(descriptor)


def was_made(path: str) -> bool:
    """Tell whether the run made what is at this absolute path, or a folder that it lies in."""
    if _is_within(path, _made_here):
        return True
    run = current_run()
    if run is not None:  # another process may have made it
        with suppress(FileNotFoundError):
            _made_here.update(map(os.fsdecode, Path(run).read_bytes().split(b"\0")))
    return _is_within(path, _made_here)


def note_linked(path: str) -> None:
    """Record that the run gives a further name to a file that it did not make. The name is the run's, the data not."""
    with suppress(OSError):  # then no link is made either
        note_made(_link_to(path))


def was_linked(path: str) -> bool:
    """Tell whether this is any name of a file that `note_linked` was given."""
    return os.path.isfile(path) and was_made(_link_to(path))


def _link_to(path: str) -> str:
    """Return an entry for the list that is the same for all names of a file, and that no absolute path can equal."""
    status = os.stat(path)
    return f"link to {status.st_dev}:{status.st_ino}"


def _is_within(path: str, places: set[str]) -> bool:
    return path in places or any(str(folder) in places for folder in Path(path).parents)
