"""One line on a terminal that says what is being done to a model, and is gone afterwards. A log gets nothing."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_INTERVAL = 0.1  # seconds between drawings of one step
_LONGEST_NAME = 40

# The text begins at the cursor, is cut at the edge, and leaves the cursor where it was: pytest -v may be in mid-line.
# rich cannot do that. It has no code to save the cursor, and its live displays erase the whole line.
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_WRAPPING_OFF = "\x1b[?7l"
_WRAPPING_ON = "\x1b[?7h"
_ERASE_TO_THE_EDGE = "\x1b[K"
_NOT_PRINTABLE = re.compile(r"[^ -~]")


class _StatusLine:
    def __init__(self, name: str, terminal: TextIO) -> None:
        if len(name) > _LONGEST_NAME:
            name = "..." + name[-(_LONGEST_NAME - len("...")) :]
        self.name = name
        self.terminal = terminal
        self.step = ""
        self.started_at = self.drawn_at = time.monotonic()

    def show(self, step: str | None) -> None:
        """Draw a new step at once, and one that goes on only now and then."""
        now = time.monotonic()
        is_new = step is not None and step != self.step
        if is_new or now > self.drawn_at + _INTERVAL:
            self.step = step or self.step
            self.drawn_at = now
            self.write(f"[{now - self.started_at:.0f} s] {self.name}: {self.step}")

    def write(self, text: str) -> None:
        printable = _NOT_PRINTABLE.sub("?", text)
        drawing = _SAVE_CURSOR + _WRAPPING_OFF + printable + _ERASE_TO_THE_EDGE + _WRAPPING_ON + _RESTORE_CURSOR
        with suppress(OSError):  # a terminal that has gone must not end the run
            self.terminal.write(drawing)
            self.terminal.flush()


# In a worker, what is reported goes to the parent instead.
_listener: ContextVar[Callable[[str | None], None] | None] = ContextVar("listener", default=None)


def is_terminal(stream: TextIO | None) -> bool:
    """Tell whether a stream leads to a terminal that moves its cursor as asked."""
    moves = os.environ.get("TERM") != "dumb" and (os.name != "nt" or "WT_SESSION" in os.environ)
    return moves and stream is not None and not stream.closed and stream.isatty()


@contextmanager
def showing(name: str, step: str, terminal: TextIO | None = None) -> Iterator[None]:
    """Show each step that is reported inside, on `terminal` or else on stderr. A line that is showing goes on."""
    terminal = terminal or sys.stderr
    if _listener.get() or not is_terminal(terminal):
        yield
        return
    line = _StatusLine(name, terminal)
    token = _listener.set(line.show)
    try:
        line.show(step)
        yield
    finally:
        _listener.reset(token)
        line.write("")


def report(step: str | None) -> None:
    """Say that `step` begins now or, with None, that the last one goes on."""
    listener = _listener.get()
    if listener is not None:
        listener(step)


def relay_to(listener: Callable[[str | None], None]) -> None:
    """Send all that is reported from now on to `listener`, and to no terminal."""
    _listener.set(listener)
