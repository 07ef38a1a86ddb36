"""One line on a terminal that says what is being done to a model, and is gone afterwards. A log gets nothing."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_INTERVAL = 0.1  # seconds between drawings of one step
_LONGEST_NAME = 40
# The text begins at the cursor, is cut at the edge, and leaves the cursor where it was: pytest -v may be in mid-line.
_BEFORE, _AFTER = "\x1b7\x1b[?7l", "\x1b[K\x1b[?7h\x1b8"


class _Line:
    def __init__(self, name: str, terminal: TextIO) -> None:
        self.name = name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
        self.terminal, self.step = terminal, ""
        self.start = self.drawn = time.monotonic()

    def show(self, step: str | None) -> None:
        now = time.monotonic()
        if step not in (None, self.step) or now > self.drawn + _INTERVAL:
            self.step, self.drawn = step or self.step, now
            self.write(f"[{now - self.start:.0f} s] {self.name}: {self.step}")

    def write(self, text: str) -> None:
        printable = "".join(one if " " <= one <= "~" else "?" for one in text)
        with suppress(OSError):  # a terminal that has gone must not end the run
            self.terminal.write(f"{_BEFORE}{printable}{_AFTER}")
            self.terminal.flush()


# In a worker, what is reported goes to the parent instead.
_listener: ContextVar[Callable[[str | None], None] | None] = ContextVar("listener", default=None)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether it is one that moves its cursor as asked."""
    moves = os.environ.get("TERM") != "dumb" and (os.name != "nt" or "WT_SESSION" in os.environ)
    return moves and stream is not None and not stream.closed and stream.isatty()


@contextmanager
def showing(name: str, step: str, terminal: TextIO | None = None) -> Iterator[None]:
    """Show each step that is reported inside, on `terminal` or else on stderr. A line that is showing goes on."""
    terminal = terminal or sys.stderr
    if _listener.get() or not is_terminal(terminal):
        yield
        return
    line = _Line(name, terminal)
    token = _listener.set(line.show)
    try:
        line.show(step)
        yield
    finally:
        _listener.reset(token)
        line.write("")


def report(step: str | None) -> None:
    """`step` begins now. With None, the last one goes on."""
    if listener := _listener.get():
        listener(step)


def relay_to(listener: Callable[[str | None], None]) -> None:
    _listener.set(listener)
