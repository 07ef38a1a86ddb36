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
from vitspec.guarding.supervision import submit_to_parent
from vitspec.locations import where
from vitspec.workers import coverage_relay, progress
from vitspec.workers.memory import leaving_no_waste, resident
from vitspec.workers.messages import Progress, Reply, Status, send
from vitspec.workers.modes import without_debug_modes
from vitspec.workers.preloading import imported_libraries, preload

# On this signal a worker writes its stack, even from inside C code. No library or job scheduler is likely to want it.
SHOW_STACK = getattr(signal, "SIGURG", None)
LEAST_IMPORT_GB = 0.5  # twice what importing timm or transformers takes, however small the model
LEAST_RUN_GB = 0.25  # vitspec's own work on the smallest model, with the pages of torch that it touches
EXAMINING = "examining the model"  # which runs its code outside any step too: `state_dict`, `train`, `__del__`

_exit = os._exit  # the real one, which `_detach` replaces for the model's code


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker starts with. A forked one inherits it, so the host then need not be one that can be pickled."""

    host: object
    settings: Settings
    libraries: Sequence[str]  # the modules to preload
    scratch: Path  # the parent removes it, however the worker ends
    coverage: Any  # the parent's configuration, if it is measuring
    guard: int | None = None  # the descriptor through which it lets the parent judge its system calls

    @property
    def log(self) -> Path:
        """The file to which the worker writes its stack, and C code its last words."""
        return self.scratch / "log"


class _Parent:
    """The worker's line to its parent. It remembers the status that it last sent."""

    def __init__(self, replies: IO[bytes], settings: Settings) -> None:
        self.replies = replies
        self.settings = settings
        self.worker_pid = os.getpid()
        self.status = Status(None, most_bytes=resident() + self.allowance(LEAST_RUN_GB))

    def allowance(self, least_gb: float) -> float:
        """Return the memory limit in bytes, raised to `least_gb` if it is lower."""
        return 1e9 * max(self.settings.memory_limit, least_gb)

    def tell_progress(self, words: str | None) -> None:
        if words:
            self.tell(Progress(words))

    def tell(self, message: Status | Progress | Reply) -> None:
        if os.getpid() != self.worker_pid:  # the model has forked, and its child has wandered back into vitspec's code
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
    if importing or seconds == math.inf:
        progress.report(doing)
    else:
        progress.report(None)  # a forward pass is a part of some longer step
    if _parent is None:
        yield
        return
    outer = _parent.status
    most_bytes = outer.most_bytes
    if importing:
        bytes_before = resident()
        most_bytes = bytes_before + _parent.allowance(LEAST_IMPORT_GB)
    deadline = min(time.monotonic() + seconds, outer.deadline)
    _parent.tell(Status(doing, deadline, most_bytes))
    try:
        yield
    finally:
        if importing:
            outer = replace(outer, most_bytes=outer.most_bytes + resident() - bytes_before)
        _parent.tell(outer)


def unhurried(doing: str, importing: bool = False) -> AbstractContextManager[None]:
    """Announce a step without a time limit, for vitspec's own use of the network or the disk."""
    return announced(doing, math.inf, importing)


def serve(setup: WorkerSetup, requests: IO[bytes], replies: IO[bytes]) -> NoReturn:
    """Answer the parent's requests until it closes the pipe, and then end the process.

    This never returns: a forked worker must not go on to run its parent's code, or its exit handlers.
    """
    global _parent
    try:
        gc.freeze()  # a collection would write to, and so copy, every page that is shared with the parent
        _detach(os.open(setup.log, os.O_WRONLY | os.O_APPEND))
        scratch.within = setup.scratch
        preload(setup.libraries)
        if setup.guard is not None:
            submit_to_parent(setup.guard)
        if setup.coverage is not None:
            coverage_relay.begin(setup.coverage)
        _parent = _Parent(replies, setup.settings)
        progress.relay_to(_parent.tell_progress)
        while requests.peek(1):  # type: ignore[attr-defined]
            _parent.tell(_parent.status)
            with leaving_no_waste(), without_debug_modes():
                # In one expression, so that no variable keeps a request's or a reply's tensors alive.
                _parent.tell(_answer(setup, *pickle.load(requests)))
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
    finally:
        _exit(1)


def _answer(setup: WorkerSetup, function: Any, arguments: tuple[Any, ...]) -> Reply:
    """Call `function(host, *arguments)` under a watch, and turn its result or its error into a reply."""
    try:
        with watched(EXAMINING, setup.settings.offline):
            reply = Reply(function(setup.host, *arguments))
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
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.dup2(log, 2)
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
