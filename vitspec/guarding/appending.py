"""Undo `file.truncate()` on a file that was opened for appending. Python tells no hook of that call."""

import os
from contextlib import suppress
from dataclasses import dataclass

from vitspec.locations import Stack

_HEAD_BYTES = 4096  # a file that is no shorter, and starts as it did, has only grown
_MOST_BYTES = 16 * 2**20  # of a file that is copied, as it may be for every forward pass


@dataclass(frozen=True)
class _Copy:
    content: bytes
    lines: Stack  # which opened the file


class Appended:
    """The user's files that one step has opened for appending, as they were then."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}

    def remember(self, path: str, lines: Stack) -> None:
        with suppress(OSError):  # it may be writable and not readable
            if path not in self._copies and os.path.getsize(path) <= _MOST_BYTES:
                with open(path, "rb") as file:
                    self._copies[path] = _Copy(file.read(), lines)

    def restore(self) -> list[tuple[str, Stack]]:
        """Put back each file that has lost content. Returns those files, each with the lines that opened it."""
        restored = []
        for path, copy in self._copies.items():
            if os.path.isfile(path) and not _has_only_grown(path, copy.content):
                # An outer watch lets nothing else through, and takes no copy for `os.open`.
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                    file.truncate(0)
                    file.write(copy.content)
                restored.append((path, copy.lines))
        return restored


def _has_only_grown(path: str, before: bytes) -> bool:
    with open(path, "rb") as file:
        return os.path.getsize(path) >= len(before) and file.read(_HEAD_BYTES).startswith(before[:_HEAD_BYTES])
