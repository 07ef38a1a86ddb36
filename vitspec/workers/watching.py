"""The parent's side of the limits: keep a worker's clock, and watch its memory."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.guarding.watch import would_lose_a_file
from vitspec.locations import is_reference, place_in_words
from vitspec.results import Location
from vitspec.workers import stops
from vitspec.workers.child import EXAMINING, SHOW_STACK
from vitspec.workers.launching import Child
from vitspec.workers.messages import Status

INTERVAL = 0.005  # seconds between looks, in which a process can fill some tens of megabytes
GRACE = 1.0  # seconds past a deadline, in which the worker may stop the step by itself and go on
_STARTUP = 600.0  # seconds for a spawned worker to import torch, from a cold network disk
_FAMILY_INTERVAL = 0.1  # seconds between searches for the model's own subprocesses, which cost milliseconds
_STACK_POLLS = 25  # intervals to wait for a stack, which takes about a millisecond to write
_LOG_BYTES = 2**16


class Watch:
    def __init__(self, child: Child, settings: Settings, log: Path) -> None:
        self.child, self.settings, self.log = child, settings, log
        self.status = Status("starting a process for the model", time.monotonic() + _STARTUP)
        self._next_sample, self._suspect = math.inf, False
        self._next_search, self._family_bytes = 0.0, 0

    def hear(self, status: Status) -> None:
        self.status, self._suspect = status, False
        self._next_sample = time.monotonic() + self.settings.time_limit

    def breach(self) -> VitspecError | None:
        """Why the worker should be killed at once: it has broken a limit, or is about to lose a file."""
        status, now = self.status, time.monotonic()
        if loss := self.child.guard.loss:
            place = place_in_words(self._line(own_first=True))
            return would_lose_a_file(status.doing or EXAMINING, loss.in_words() + place)
        # A step that began after the memory was read may have another allowance.
        if self._resident(now) > status.most_bytes and status is self.status:
            return stops.out_of_memory(status.doing, self.settings, self._line())
        if now > status.deadline + GRACE:
            return stops.out_of_time(status.doing, self.settings, self._line())
        if status.doing is None and now > self._next_sample:
            return self._stall(now)
        return None

    def death(self) -> VitspecError:
        assert self.child.exit_code is not None
        return stops.died(self.status.doing, self.child.exit_code, self._logged(0))

    def _stall(self, now: float) -> VitspecError | None:
        """vitspec's own work has no time limit, but it may call the model's: `state_dict`, a hook or a `__del__`."""
        line = self._line()
        in_model = line is not None and not is_reference(line.file)
        if in_model and self._suspect:
            return stops.out_of_time("the model's code", self.settings, line)
        self._next_sample, self._suspect = now + GRACE, in_model
        return None

    def _resident(self, now: float) -> int:
        if now > self._next_search:
            self.child.find_descendants()
            self._next_search, self._family_bytes = now + _FAMILY_INTERVAL, 0
            for process in self.child.descendants:
                with suppress(psutil.Error):
                    self._family_bytes += process.memory_full_info().uss  # without what it shares with the worker
        try:
            return self.child.process.memory_info().rss + self._family_bytes
        except psutil.Error:  # it has just ended
            return 0

    def _line(self, own_first: bool = False) -> Location | None:
        """Where the worker stands."""
        if SHOW_STACK is None:
            return None
        start = size = self.log.stat().st_size
        os.kill(self.child.pid, SHOW_STACK)
        for _ in range(_STACK_POLLS):
            time.sleep(INTERVAL)
            before, size = size, self.log.stat().st_size
            if size == before > start:
                break
        line = stops.users_line(self._logged(start), own_first)
        os.truncate(self.log, start)  # or a later crash that leaves no stack would be given this line
        return line

    def _logged(self, start: int) -> str:
        with self.log.open("rb") as log:
            log.seek(max(start, self.log.stat().st_size - _LOG_BYTES))
            return log.read().decode(errors="replace")
