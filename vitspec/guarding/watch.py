"""Watch a step of the user's code, and stop it before it loses a file, connects unasked or trains.

`watching` opens a watch. When one of the hooks in hooks.py sees such an attempt, it calls `refuse`, which records the
attempt and raises into the user's code. That code may catch anything, so it is the record that counts: when the watch
closes, it raises `Stopped` for the first attempt, whatever the code did afterwards.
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
from vitspec.guarding.kept import AppendedFiles, Loss
from vitspec.guarding.made import current_run
from vitspec.guarding.scripts import guard_advice, statement_to_guard
from vitspec.locations import Stack, at, place_in_words
from vitspec.results import Location

_MAILBOX_BYTES = 8192
_ADOPTION = "_vitspec_run"  # the attribute of a thread that watched code has started


@dataclass(frozen=True)
class Attempt:
    """What the code was about to do. It holds raw lines and paths, since the code may have changed the directory."""

    lines: Stack
    loss: Loss | None = None
    address: str | None = None  # of a connection; with neither this nor a loss, it is training

    def in_words(self) -> str:
        place = ""
        if self.lines:
            place = place_in_words(at(*self.lines[-1]))
        if self.loss is not None:
            return self.loss.in_words() + place
        if self.address is not None:
            return f"would connect to {self.address}{place}"
        return f"starts training{place}"


class Stopped(VitspecError):
    """The user's code was stopped before it did harm."""

    deed = ""  # as in "would remove best.pt at train.py:3"
    connects = False


class _AttemptRefused(BaseException):
    """Raised into the user's code. It is no Exception, so that the code's own handlers let it through."""


@dataclass(eq=False)
class Watch:
    """The rules for one step of the user's code, and what the step has tried so far."""

    doing: str  # opens the sentence of an error: "importing vit.py"
    offline: bool
    importing: bool
    project: str
    thread: int = field(default_factory=threading.get_ident)
    process: int = field(default_factory=os.getpid)
    attempts: list[Attempt] = field(default_factory=list)
    inner_stops: list[Stopped] = field(default_factory=list)  # of the watches inside this one
    appended: AppendedFiles = field(default_factory=AppendedFiles)
    new_paths: list[str] = field(default_factory=list)  # the files and folders that this step has made
    mailbox: mmap.mmap | None = None  # shared memory, in which a forked child tells of its attempt

    def expect_child(self) -> None:
        """Make the mailbox, just before the watched code forks."""
        if self.mailbox is None:
            self.mailbox = mmap.mmap(-1, _MAILBOX_BYTES)

    def remove_empty(self) -> None:
        """Remove the empty folders and files of a stopped download, which the code would later take for the data."""
        for path in reversed(self.new_paths):
            with suppress(OSError):
                if os.path.isdir(path):
                    os.rmdir(path)
                elif os.path.getsize(path) == 0:
                    os.unlink(path)

    def close(self) -> Stopped | None:
        """Restore the files that were truncated, and return the error for the step's first attempt, if it made one."""
        for path, lines in self.appended.restore():
            self.attempts.append(Attempt(lines, Loss("overwrite", path)))
        if self.attempts:
            return _error_for(self, self.attempts[0])
        if self.mailbox is not None:
            message = self.mailbox[:].rstrip(b"\0")
            if message:
                return Stopped(message.decode(errors="replace"))
        if self.inner_stops:
            return self.inner_stops[0]
        return None


_watches: list[Watch] = []  # outermost first. vitspec runs one model at a time in a process
_late_attempts: list[Attempt] = []  # of threads and programs that have outlived their step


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
        watch.attempts += _late_attempts
        _late_attempts.clear()
        # The code may have caught the refusal, and then gone on or failed in some other way.
        stop = watch.close()
        if stop is not None and not is_interrupted:
            if stop.connects:
                watch.remove_empty()
            if outer is not None and not contained:
                outer.inner_stops.append(stop)
            raise stop from None


@dataclass(frozen=True)
class _Adoption:
    """What is known of a thread that watched code has started."""

    run: str | None
    lines: Stack  # which started it
    between_steps: Watch  # which holds for it while no step is being watched


def adopt(thread: threading.Thread, watch: Watch) -> None:
    """Watch a thread that watched code is starting, until the run ends."""
    between_steps = Watch(watch.doing, watch.offline, importing=False, project=watch.project)
    setattr(thread, _ADOPTION, _Adoption(current_run(), lines_to_blame(), between_steps))


def current_watch() -> Watch | None:
    """Return the watch over the calling thread. The caller's other threads, such as Jupyter's, have none."""
    thread = threading.get_ident()
    for watch in _watches:
        if watch.thread == thread:
            return _watches[-1]
    adoption = getattr(threading.current_thread(), _ADOPTION, None)
    if adoption is None or adoption.run != current_run():
        return None
    if _watches:
        return _watches[-1]
    if adoption.run is None:
        return None
    return adoption.between_steps


def lines_to_blame() -> Stack:
    """Return the user's running lines or, in a thread that runs none, the lines that started the thread."""
    adoption = getattr(threading.current_thread(), _ADOPTION, None)
    lines = callers.running_lines()
    if not lines and adoption is not None:
        return adoption.lines
    return lines


def record(watch: Watch, attempt: Attempt) -> None:
    """Note an attempt where it will be found, even from a forked child or after the watch has closed."""
    if watch.process != os.getpid():
        if watch.mailbox is not None:
            message = str(_error_for(watch, attempt)).encode(errors="replace")[:_MAILBOX_BYTES]
            watch.mailbox[: len(message)] = message
    elif watch in _watches:
        watch.attempts.append(attempt)
    else:
        _late_attempts.append(attempt)


def refuse(watch: Watch, loss: Loss | None = None, address: str | None = None) -> NoReturn:
    """Record what the running code is about to do, and raise so that it is not done."""
    record(watch, Attempt(lines_to_blame(), loss, address))
    raise _AttemptRefused


def _error_for(watch: Watch, attempt: Attempt) -> Stopped:
    statement = statement_to_guard(reversed(attempt.lines))
    if attempt.loss is not None:
        return would_lose_a_file(watch.doing, attempt.in_words(), statement)
    if attempt.address is None:
        return _stopped(watch.doing, attempt.in_words(), guard_advice(statement))
    stop = _stopped(watch.doing, attempt.in_words(), "Code that you did not name opens no connection.")
    stop.connects = True
    return stop


def would_lose_a_file(doing: str, deed: str, statement: Location | None = None) -> Stopped:
    """Make the error for a file that was kept. `statement` is the top-level one of a script, if one was running."""
    advice = "Write to a new file or append, or move this one away."
    if statement is not None:
        advice = guard_advice(statement)
    return _stopped(doing, deed, f"That file was there before this run, and is unchanged. {advice}")


def _stopped(doing: str, deed: str, advice: str) -> Stopped:
    stop = Stopped(f"{capitalised(doing)} {deed}, and was stopped. {advice}")
    stop.deed = deed
    return stop


def capitalised(doing: str) -> str:
    """Make a step's description open a sentence. `str.capitalize` would put a file's name in lower case."""
    return doing[:1].upper() + doing[1:]
