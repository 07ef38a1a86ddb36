"""Decide in the parent when a worker must be stopped, and say why it was stopped or died, and at which line."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from vitspec.compat import dumped_frames, lines_beside_dumps
from vitspec.config.settings import Settings
from vitspec.errors import OverLimit, VitspecError
from vitspec.guarding.watch import capitalised, would_lose_a_file
from vitspec.locations import is_installed, is_reference, is_users, locate, place_in_words
from vitspec.results import Location
from vitspec.workers.child import EXAMINING, SHOW_STACK
from vitspec.workers.launching import WorkerProcess
from vitspec.workers.messages import Status

GUARD_SCRIPTS = 'Put script code, such as argument parsing, under `if __name__ == "__main__":`.'
SMALLER_MODEL = "Name a class or factory that takes its sizes as arguments, and leave them to be drawn."

INTERVAL = 0.005  # seconds between looks, in which a process can fill some tens of megabytes
GRACE = 1.0  # seconds past a deadline, in which the worker may stop the step by itself and go on
_STARTUP = 600.0  # seconds for a spawned worker to import torch, from a cold network disk
_DESCENDANTS_INTERVAL = 0.1  # seconds between searches for the model's own subprocesses, which cost milliseconds
_STACK_POLLS = 25  # intervals to wait for a stack, which takes about a millisecond to write
_LOG_BYTES = 2**16
_LAST_WORDS = 200  # characters


class WorkerMonitor:
    """Keeps a worker's clock, and watches its memory."""

    def __init__(self, worker: WorkerProcess, settings: Settings, log: Path) -> None:
        self.worker = worker
        self.settings = settings
        self.log = log
        self.status = Status("starting a process for the model", time.monotonic() + _STARTUP)
        self._next_stall_check = math.inf
        self._was_in_model = False  # at the last check for a stall
        self._next_search = 0.0
        self._descendants_bytes = 0

    def hear(self, status: Status) -> None:
        """Hold the worker to the limits of the step that it has just begun."""
        self.status = status
        self._was_in_model = False
        self._next_stall_check = time.monotonic() + self.settings.time_limit

    def breach(self) -> VitspecError | None:
        """Return why the worker should be killed at once: it has broken a limit, or is about to lose a file."""
        status = self.status
        now = time.monotonic()
        doing = status.doing or EXAMINING
        loss = self.worker.guard.loss
        if loss is not None:
            place = place_in_words(self._current_line(own_first=True))
            return would_lose_a_file(doing, loss.in_words() + place)
        # A step that began after the memory was read may have another allowance.
        if self._resident_bytes(now) > status.most_bytes and status is self.status:
            return _out_of_memory(doing, self.settings, self._current_line())
        if now > status.deadline + GRACE:
            return out_of_time(doing, self.settings, self._current_line())
        if status.doing is None and now > self._next_stall_check:
            return self._stall(now)
        return None

    def death(self) -> VitspecError:
        """Return the error for a worker that has ended by itself."""
        assert self.worker.exit_code is not None
        return _died(self.status.doing or EXAMINING, self.worker.exit_code, self._logged_since(0))

    def _stall(self, now: float) -> VitspecError | None:
        """Return an error if the worker stands in the model's code, outside any step, at two checks in a row.

        vitspec's own work has no time limit, but it may call the model's: `state_dict`, a hook or a `__del__`.
        """
        line = self._current_line()
        is_in_model = line is not None and not is_reference(line.file)
        if is_in_model and self._was_in_model:
            return out_of_time("the model's code", self.settings, line)
        self._next_stall_check = now + GRACE
        self._was_in_model = is_in_model
        return None

    def _resident_bytes(self, now: float) -> int:
        """Return the memory of the worker and of the processes that it has started."""
        if now > self._next_search:
            self.worker.find_descendants()
            self._next_search = now + _DESCENDANTS_INTERVAL
            self._descendants_bytes = 0
            for process in self.worker.descendants:
                with suppress(psutil.Error):
                    self._descendants_bytes += process.memory_full_info().uss  # without what it shares with the worker
        try:
            return self.worker.process.memory_info().rss + self._descendants_bytes
        except psutil.Error:  # it has just ended
            return 0

    def _current_line(self, own_first: bool = False) -> Location | None:
        """Have the worker write its stack to the log, and return the user's line in it."""
        if SHOW_STACK is None:
            return None
        start = size = self.log.stat().st_size
        os.kill(self.worker.pid, SHOW_STACK)
        for _ in range(_STACK_POLLS):
            time.sleep(INTERVAL)
            size_before = size
            size = self.log.stat().st_size
            if size > start and size == size_before:
                break
        line = _users_line(self._logged_since(start), own_first)
        os.truncate(self.log, start)  # or a later crash that leaves no stack would be given this line
        return line

    def _logged_since(self, start: int) -> str:
        with self.log.open("rb") as log:
            log.seek(max(start, self.log.stat().st_size - _LOG_BYTES))
            return log.read().decode(errors="replace")


def out_of_time(doing: str, settings: Settings, location: Location | None) -> VitspecError:
    return VitspecError(
        f"{capitalised(doing)} did not end within the time limit of {settings.time_limit:g} s, and was stopped"
        f"{place_in_words(location)}. If it is only slow, raise the limit with --vit-time-limit SECONDS."
    )


def _out_of_memory(doing: str, settings: Settings, location: Location | None) -> OverLimit:
    return OverLimit(
        f"{capitalised(doing)} went over the memory limit of {settings.memory_limit:g} GB, and was stopped"
        f"{place_in_words(location)}. Raise the limit with --vit-memory-limit GB, or check the model at a smaller size."
    )


def _died(doing: str, exit_code: int, log: str) -> VitspecError:
    """Explain a process's end, from its exit code (negative for a signal) and what it wrote to its standard error."""
    subject = capitalised(doing)
    place = place_in_words(_users_line(log))
    last_words = ""
    said = lines_beside_dumps(log)
    if said:
        last_words = f" Its last words were: {said[-1][:_LAST_WORDS]}"
    if exit_code >= 0:
        return VitspecError(
            f"{subject} ended the process with exit code {exit_code}{place}. {GUARD_SCRIPTS}{last_words}"
        )
    number = -exit_code
    if number == getattr(signal, "SIGKILL", None):
        return VitspecError(
            f"{subject} was ended by SIGKILL, which a system sends when it runs out of memory. Give it more, or set "
            "--vit-memory-limit GB below what it has."
        )
    return VitspecError(
        f"{subject} crashed the process with {_signal_name(number)} ({signal.strsignal(number)}){place}. Look for a C "
        f"extension or a custom kernel that was built for another torch, or that is given float64.{last_words}"
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # most real-time signals have no name
        return f"signal {number}"


def _users_line(log: str, own_first: bool = False) -> Location | None:
    """Return the user's innermost line in the last stack of a log.

    With `own_first`, a line of an installed library is returned only if the project has none on the stack.
    """
    frames = [(file, line, function) for file, line, function in dumped_frames(log) if is_users(file)]
    if own_first:
        frames.sort(key=lambda frame: is_installed(frame[0]))
    if not frames:
        return None
    return locate(*frames[0])
