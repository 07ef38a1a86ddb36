"""The worker's side: answer the parent's calls, and tell it of each step of the model's own code."""

import faulthandler
import gc
import math
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NoReturn

from vitspec import scratch
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.guarding.hooks import watched
from vitspec.guarding.native import submit_to_parent
from vitspec.locations import where
from vitspec.workers import coverage_relay, progress
from vitspec.workers.memory import leaving_no_waste, resident
from vitspec.workers.messages import Reply, Status, Step, send
from vitspec.workers.modes import without_debug_modes
from vitspec.workers.preloading import imported_libraries, preload

# On this signal a worker writes its stack, even from inside C code. No library or job scheduler is likely to want it.
SHOW_STACK = getattr(signal, "SIGURG", None)
LEAST_IMPORT_GB = 0.5  # twice what importing timm or transformers takes, however small the model
LEAST_RUN_GB = 0.25  # vitspec's own work on the smallest model, with the pages of torch that it touches
EXAMINING = "examining the model"  # which runs its code outside any step too: `state_dict`, `train`, `__del__`

_exit = os._exit


@dataclass(frozen=True)
class Brief:
    """What a worker starts with. A forked one inherits it, so the host then need not be one that can be pickled."""

    host: object
    settings: Settings
    libraries: Sequence[str]  # the modules to preload
    scratch: Path  # the parent removes it, however the worker ends
    coverage: Any  # the parent's configuration, if it is measuring
    guard: int | None = None  # the descriptor through which it lets the parent judge its system calls

    @property
    def log(self) -> Path:
        """Where the worker writes its stack, and C code its last words."""
        return self.scratch / "log"


class _Parent:
    def __init__(self, replies: IO[bytes], settings: Settings) -> None:
        self.replies, self.settings, self.pid = replies, settings, os.getpid()
        self.status = Status(None, most_bytes=resident() + 1e9 * max(settings.memory_limit, LEAST_RUN_GB))

    def tell(self, message: Status | Step | Reply) -> None:
        if os.getpid() != self.pid:  # the model has forked, and its child has wandered back into vitspec's code
            _exit(0)
        if isinstance(message, Status):
            self.status = message
        send(self.replies, message)


_parent: _Parent | None = None


def in_worker() -> bool:
    return _parent is not None


@contextmanager
def announced(doing: str, seconds: float, importing: bool) -> Iterator[None]:
    """Have the parent keep the time of the enclosed step. What an import takes is not charged to the model's run."""
    progress.report(doing if importing or seconds == math.inf else None)  # a forward pass is a part of some step
    if _parent is None:
        yield
        return
    outer, before = _parent.status, resident() if importing else 0
    step = Status(doing, min(time.monotonic() + seconds, outer.deadline), outer.most_bytes)
    if importing:
        step = replace(step, most_bytes=before + 1e9 * max(_parent.settings.memory_limit, LEAST_IMPORT_GB))
    _parent.tell(step)
    try:
        yield
    finally:
        _parent.tell(replace(outer, most_bytes=outer.most_bytes + resident() - before) if importing else outer)


def unhurried(doing: str, importing: bool = False) -> AbstractContextManager[None]:
    """For vitspec's own use of the network or the disk, which has no time limit."""
    return announced(doing, math.inf, importing)


def serve(brief: Brief, requests: IO[bytes], replies: IO[bytes]) -> NoReturn:
    """Never returns: a forked worker must not go on to run its parent's code, or its exit handlers."""
    global _parent
    try:
        gc.freeze()  # a collection would write to, and so copy, every page that is shared with the parent
        _detach(os.open(brief.log, os.O_WRONLY | os.O_APPEND))
        scratch.within = brief.scratch
        preload(brief.libraries)
        if brief.guard is not None:
            submit_to_parent(brief.guard)
        if brief.coverage is not None:
            coverage_relay.begin(brief.coverage)
        parent = _parent = _Parent(replies, brief.settings)
        progress.relay_to(lambda words: parent.tell(Step(words)) if words else None)
        while requests.peek(1):  # type: ignore[attr-defined]
            _parent.tell(_parent.status)
            with leaving_no_waste(), without_debug_modes():
                _parent.tell(_answer(brief, *pickle.load(requests)))
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
    finally:
        _exit(1)


def _answer(brief: Brief, function: Any, arguments: tuple[Any, ...]) -> Reply:
    try:
        with watched(EXAMINING, brief.settings.offline):
            reply = Reply(function(brief.host, *arguments))
    except VitspecError as error:
        reply = Reply(error=error)
    except Exception as error:  # vitspec's own, which may hold anything and so is sent as text
        reply = Reply(error=RuntimeError(one_line(error)), traceback=traceback.format_exc())
    except BaseException as error:  # Ctrl-C never comes here, so this is the model's own: pytest.skip(), for one
        seen = f"The model's code raised {one_line(error)}{where(error)}."
        reply = Reply(error=VitspecError(f"{seen} Give it what it asks for, or keep that line for your own tests."))
    return replace(reply, libraries=imported_libraries(), coverage=coverage_relay.measured())


def _detach(log: int) -> None:
    """Leave the parent's terminal and signal handlers, and have a crash write its stack to the log."""
    null = os.open(os.devnull, os.O_RDWR)
    for source, stream in ((null, 0), (null, 1), (log, 2)):
        os.dup2(source, stream)
    sys.stdout = sys.stderr = open(null, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(log)
    if SHOW_STACK is not None:
        import resource

        faulthandler.register(SHOW_STACK, log)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or a crash may leave gigabytes in the user's repo
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(log)
        _exit(status)

    os._exit = exit_with_stack
