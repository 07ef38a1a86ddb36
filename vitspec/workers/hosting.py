"""Give an object that runs a model's code a process to live in, and call it there."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

import torch

from vitspec.compat import warnings_ignored
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.guarding.hooks import watched
from vitspec.guarding.made import one_run
from vitspec.workers import coverage_relay, launching, progress
from vitspec.workers.child import EXAMINING, WorkerSetup, in_worker
from vitspec.workers.messages import Progress, Reply, receive_from_worker, send
from vitspec.workers.modes import without_debug_modes
from vitspec.workers.preloading import library_of, preload
from vitspec.workers.stops import GRACE, INTERVAL, WorkerMonitor

Hosted = TypeVar("Hosted")
Value = TypeVar("Value")

_lock = threading.RLock()
_wanted: dict[str, None] = {}  # the libraries' modules that workers have imported, and the next may need too


@runtime_checkable
class Worker(Protocol[Hosted]):  # type: ignore[misc]
    """A place where a host lives, which is this process or one of its own."""

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return `function(host, *arguments)`. Raise VitspecError if the model breaks a limit or ends its process."""


@contextmanager
def hosted(host: Hosted, target: object, settings: Settings) -> Iterator[Worker[Hosted]]:
    """Give a worker for a host that runs the model `target`.

    A model that is named gets a process of its own, which ends with the block. An object can only stay in this one.
    """
    if settings.in_process or in_worker() or not isinstance(target, str):
        name = target if isinstance(target, str) else "the model"
        with one_run():
            yield InProcess(host, name, settings.offline)
        return
    with one_run(), TemporaryDirectory(prefix="vitspec-") as scratch:
        coverage = coverage_relay.running_coverage()
        coverage_config = coverage.config if coverage else None
        setup = WorkerSetup(host, settings, library_of(target), Path(scratch), coverage_config)
        with progress.showing(target, "loading the libraries"):
            worker: _InOwnProcess[Hosted] = _start(setup, target)
        try:
            yield worker
        finally:
            worker.process.kill()


@contextmanager
def exclusive() -> Iterator[None]:
    """Let one thread at a time run the enclosed code, and in torch's usual modes.

    The default dtype and `sys.stdout` belong to the whole process, so two models cannot be run side by side.
    """
    # The caller's `filterwarnings = error` would turn a library's deprecation into a crash of the model.
    no_autocast = torch.autocast("cpu", enabled=False)
    with _lock, one_run(), warnings_ignored(), torch.inference_mode(False), no_autocast, without_debug_modes():
        yield


class InProcess(Generic[Hosted]):
    """A worker whose host stays in this process. Its code is watched, but no parent can end it."""

    def __init__(self, host: Hosted, name: str = "the model", offline: bool = False) -> None:
        self.host = host
        self.name = name
        self.offline = offline

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        with exclusive(), progress.showing(self.name, "running"), watched(EXAMINING, self.offline):
            return function(self.host, *arguments)


class _InOwnProcess(Generic[Hosted]):
    """A worker whose host lives in a child process, which is killed if it breaks a limit."""

    def __init__(self, setup: WorkerSetup, name: str, fork: bool) -> None:
        setup.log.write_bytes(b"")
        self.process = launching.WorkerProcess(setup, fork)
        self.name = name
        self._monitor = WorkerMonitor(self.process, setup.settings, setup.log)
        self._progress: str | None = None
        self._fatal_error: VitspecError | None = None  # which every later call raises too

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        if self._fatal_error is not None:
            raise self._fatal_error
        # The pipes are left to a thread, so that the limits hold even while one is blocked.
        answer: Future[Reply] = Future()
        self._progress = None
        request = (function, arguments)
        threading.Thread(target=self._exchange, args=(request, answer), daemon=True).start()
        try:
            with progress.showing(self.name, "running"):
                reply = self._await_reply(answer)
        except VitspecError as error:
            self._fatal_error = error
            raise
        except BaseException:  # Ctrl-C
            self.process.kill()
            raise
        _wanted.update(dict.fromkeys(reply.libraries))
        coverage_relay.merge(reply.coverage)
        if reply.error is None:
            return reply.value
        if reply.traceback:
            raise reply.error from RuntimeError(f"In the worker:\n{reply.traceback}")
        raise reply.error from None

    def _exchange(self, request: object, answer: Future[Reply]) -> None:
        """Send a request, and read the worker's messages up to its reply."""
        try:
            send(self.process.requests, request)
            message = receive_from_worker(self.process.replies)
            while not isinstance(message, Reply):
                if isinstance(message, Progress):
                    self._progress = message.words
                else:
                    self._monitor.hear(message)
                message = receive_from_worker(self.process.replies)
        except Exception as error:
            answer.set_exception(error)
        else:
            answer.set_result(message)

    def _await_reply(self, answer: Future[Reply]) -> Reply:
        """Wait for the reply while holding the worker to its limits. Raise if it has to be killed, or dies."""
        while not wait([answer], INTERVAL).done and self.process.is_alive():
            progress.report(self._progress)
            breach = self._monitor.breach()
            if breach is not None:
                self.process.kill()
                raise breach
        if answer.done():
            is_pipe_broken = isinstance(answer.exception(), EOFError | OSError | pickle.UnpicklingError)
            if not is_pipe_broken:
                return answer.result()
        self.process.wait(GRACE)  # its pipes close just before it ends
        self.process.kill()
        wait([answer], GRACE)  # for the last steps that it told of
        raise self._monitor.death()


def _start(setup: WorkerSetup, name: str) -> _InOwnProcess[Any]:
    """Fork a worker, which saves the seconds of importing torch, or spawn one where a forked one cannot work."""
    if not launching.can_fork():
        return _InOwnProcess(setup, name, fork=False)
    with _lock:  # no other thread may be in the middle of a model, with the process's state changed
        preload([*setup.libraries, *_wanted])
        _wanted.clear()
        worker: _InOwnProcess[Any] = _InOwnProcess(setup, name, fork=True)
    if worker.call(_can_compute, setup.settings.device):
        return worker
    worker.process.kill()
    return _InOwnProcess(setup, name, fork=False)


def _can_compute(host: object, device: str) -> bool:
    """Tell whether torch runs a backward pass in this process.

    It refuses to in a forked one whose parent has a GPU, and has looked for it or run a backward pass.
    """
    try:
        torch.ones(1, device=device, requires_grad=True).backward()
    except (RuntimeError, AssertionError, ImportError):
        return False
    return True


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it is not in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
