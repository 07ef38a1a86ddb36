"""Watch a step of the user's code, and stop it before it loses a file, connects unasked or trains.

`watching` opens a watch, and `refuse` is what the hooks in hooks.py call when they see such an attempt.
"""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from vitspec.errors import VitspecError
from vitspec.guarding import callers
from vitspec.guarding.appending import Appended
from vitspec.guarding.kept import Loss
from vitspec.guarding.made import current_run
from vitspec.guarding.scripts import guard_advice, statement_to_guard
from vitspec.locations import Stack, at, place_in_words
from vitspec.results import Location

_MESSAGE_BYTES = 8192
_STARTED_IN = "_vitspec_run"  # the attribute of a thread that watched code has started


@dataclass(frozen=True)
class Attempt:
    """What the code was about to do. It holds raw lines and paths, since the code may have changed the directory."""

    lines: Stack
    loss: Loss | None = None
    address: str | None = None  # of a connection; with neither this nor a loss, it is training

    def in_words(self) -> str:
        place = place_in_words(at(*self.lines[-1])) if self.lines else ""
        if self.loss is not None:
            return self.loss.in_words() + place
        if self.address is not None:
            return f"would connect to {self.address}{place}"
        return f"starts training{place}"


class Stopped(VitspecError):
    """The user's code was stopped before it did harm."""

    deed = ""  # as in "would remove best.pt at train.py:3"
    connects = False


class _Refused(BaseException):
    """Not an Exception, so that the code's own handlers let it through."""


@dataclass(eq=False)
class Watch:
    doing: str  # opens the sentence of an error: "importing vit.py"
    offline: bool
    importing: bool
    project: str
    thread: int = field(default_factory=threading.get_ident)
    process: int = field(default_factory=os.getpid)
    attempts: list[Attempt] = field(default_factory=list)
    stops: list[Stopped] = field(default_factory=list)  # of the watches inside this one
    appended: Appended = field(default_factory=Appended)
    new: list[str] = field(default_factory=list)  # the files and folders that this step has made
    mailbox: mmap.mmap | None = None  # in which a forked child tells of its attempt

    def expect_child(self) -> None:
        if self.mailbox is None:
            self.mailbox = mmap.mmap(-1, _MESSAGE_BYTES)

    def remove_empty(self) -> None:
        """A download that was stopped leaves an empty folder or file, which the code would later take for the data."""
        for path in reversed(self.new):
            with suppress(OSError):
                if os.path.isdir(path):
                    os.rmdir(path)
                elif os.path.getsize(path) == 0:
                    os.unlink(path)

    def outcome(self) -> Stopped | None:
        self.attempts += [Attempt(lines, Loss("overwrite", path)) for path, lines in self.appended.restore()]
        if self.attempts:
            return _stopped(self, self.attempts[0])
        if self.mailbox is not None and (message := self.mailbox[:].rstrip(b"\0")):
            return Stopped(message.decode(errors="replace"))
        return self.stops[0] if self.stops else None


_watches: list[Watch] = []  # outermost first. vitspec runs one model at a time in a process
_late: list[Attempt] = []  # of threads and programs that have outlived their step


@contextmanager
def watching(doing: str, offline: bool, importing: bool, contained: bool) -> Iterator[None]:
    """Keep a watch open for the hooks. `hooks.watched` explains the arguments."""
    outer = _watches[-1] if _watches else None
    if outer is None:
        watch = Watch(doing, offline, importing, os.getcwd())
    else:
        watch = Watch(doing, offline or outer.offline, importing or outer.importing, outer.project)
    _watches.append(watch)
    is_interrupted = False
    try:
        yield
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        _watches.remove(watch)
        watch.attempts += _late
        _late.clear()
        # The code may have caught the refusal, and then gone on or failed in some other way.
        if (stop := watch.outcome()) and not is_interrupted:
            if stop.connects:
                watch.remove_empty()
            if outer is not None and not contained:
                outer.stops.append(stop)
            raise stop from None


def current_watch() -> Watch | None:
    """The watch over the calling thread. The caller's other threads, such as Jupyter's, are left alone."""
    ident = threading.get_ident()
    if any(watch.thread == ident for watch in _watches):
        return _watches[-1]
    started_in = getattr(threading.current_thread(), _STARTED_IN, None)
    if started_in is None or started_in.run != current_run():
        return None
    if _watches:
        return _watches[-1]
    return started_in.between_steps if started_in.run is not None else None


@dataclass(frozen=True)
class _Start:
    run: str | None
    lines: Stack
    between_steps: Watch


def adopt(thread: threading.Thread, watch: Watch) -> None:
    """Watch a thread that watched code is starting, until the run ends."""
    between_steps = Watch(watch.doing, watch.offline, False, watch.project)
    setattr(thread, _STARTED_IN, _Start(current_run(), lines_to_blame(), between_steps))


def lines_to_blame() -> Stack:
    """The user's running lines. For a thread that runs none, those that started it."""
    start = getattr(threading.current_thread(), _STARTED_IN, None)
    return callers.running_lines() or (start.lines if start else ())


def record(watch: Watch, attempt: Attempt) -> None:
    if watch.process != os.getpid():
        if watch.mailbox is not None:
            message = str(_stopped(watch, attempt)).encode(errors="replace")[:_MESSAGE_BYTES]
            watch.mailbox[: len(message)] = message
    elif watch in _watches:
        watch.attempts.append(attempt)
    else:
        _late.append(attempt)


def refuse(watch: Watch, loss: Loss | None = None, address: str | None = None) -> NoReturn:
    record(watch, Attempt(lines_to_blame(), loss, address))
    raise _Refused


def _stopped(watch: Watch, attempt: Attempt) -> Stopped:
    statement = statement_to_guard(reversed(attempt.lines))
    if attempt.loss is not None:
        return would_lose_a_file(watch.doing, attempt.in_words(), statement)
    if attempt.address is None:
        return _stop(watch.doing, attempt.in_words(), guard_advice(statement))
    stop = _stop(watch.doing, attempt.in_words(), "Code that you did not name opens no connection.")
    stop.connects = True
    return stop


def would_lose_a_file(doing: str, deed: str, statement: Location | None = None) -> Stopped:
    """`statement` is the top-level one of a script, if that is what was running."""
    advice = guard_advice(statement) if statement else "Write to a new file or append, or move this one away."
    return _stop(doing, deed, f"That file was there before this run, and is unchanged. {advice}")


def _stop(doing: str, deed: str, advice: str) -> Stopped:
    stop = Stopped(f"{doing[:1].upper()}{doing[1:]} {deed}, and was stopped. {advice}")
    stop.deed = deed
    return stop
