"""Standard streams for the model's code: they discard everything, and nothing that it does to them lasts."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vitspec.compat import warnings_ignored


class _Void(io.RawIOBase):
    """A stream that discards everything, and cannot be closed.

    A stream that a model wraps around it would close it when dropped, and a logging handler that was made during an
    import keeps the stream that it found.
    """

    _null = -1

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        return len(content)

    def close(self) -> None:
        pass

    def fileno(self) -> int:
        with suppress(OSError):  # the model may have closed the last one
            if os.path.samestat(os.fstat(_Void._null), os.stat(os.devnull)):
                return _Void._null
        _Void._null = os.open(os.devnull, os.O_WRONLY)
        return _Void._null


def _sink() -> io.TextIOWrapper:
    return io.TextIOWrapper(_Void(), encoding="utf-8", errors="replace")  # type: ignore[arg-type]


@contextmanager
def silenced() -> Iterator[None]:
    """Give the enclosed code no input and no command line, and discard what it prints and warns."""
    before = sys.stdin, sys.stdout, sys.stderr, sys.argv
    sys.stdin, sys.stdout, sys.stderr, sys.argv = io.StringIO(), _sink(), _sink(), sys.argv[:1]
    try:
        with warnings_ignored():
            yield
    finally:
        sys.stdin, sys.stdout, sys.stderr, sys.argv = before
