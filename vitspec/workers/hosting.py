"""Give an object that runs a model's code a process to live in, and call it there."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, Protocol, TypeVar

import torch

from vitspec.compat import warnings_ignored
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.guarding.hooks import watched
from vitspec.guarding.made import one_run
from vitspec.workers import coverage_relay, launching, progress
from vitspec.workers.child import EXAMINING, Brief, in_worker
from vitspec.workers.messages import Reply, Step, receive_from_worker, send
from vitspec.workers.modes import without_debug_modes
from vitspec.workers.preloading import library_of, preload
from vitspec.workers.watching import GRACE, INTERVAL, Watch

Host = TypeVar("Host")
Value = TypeVar("Value")

_lock = threading.RLock()
_wanted: dict[str, None] = {}  # the libraries' modules that workers have imported, and the next may need too


class Worker(Protocol[Host]):  # type: ignore[misc]
    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """`function(host, *arguments)`. Raises VitspecError if the model breaks a limit or ends its process."""


@contextmanager
def hosted(host: Host, target: object, settings: Settings) -> Iterator[Worker[Host]]:
    """`target` is the model. One that is named gets a process of its own; an object can only stay in this one."""
    if settings.in_process or in_worker() or not isinstance(target, str):
        with one_run():
            yield InProcess(host, target if isinstance(target, str) else "the model", settings.offline)
        return
    with one_run(), TemporaryDirectory(prefix="vitspec-") as scratch:
        measuring = coverage_relay.running_coverage()
        brief = Brief(host, settings, library_of(target), Path(scratch), measuring.config if measuring else None)
        with progress.showing(target, "loading the libraries"):
            worker: _Apart[Host] = _start(brief, target)
        try:
            yield worker
        finally:
            worker.child.kill()


@contextmanager
def exclusive() -> Iterator[None]:
    """One thread at a time, in torch's usual modes. The default dtype and `sys.stdout` belong to the whole process."""
    # The caller's `filterwarnings = error` would turn a library's deprecation into a crash of the model.
    no_autocast = torch.autocast("cpu", enabled=False)
    with _lock, one_run(), warnings_ignored(), torch.inference_mode(False), no_autocast, without_debug_modes():
        yield


class InProcess(Generic[Host]):
    def __init__(self, host: Host, name: str = "the model", offline: bool = False) -> None:
        self.host, self.name, self.offline = host, name, offline

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        with exclusive(), progress.showing(self.name, "running"), watched(EXAMINING, self.offline):
            return function(self.host, *arguments)


class _Apart(Generic[Host]):
    def __init__(self, brief: Brief, name: str, fork: bool) -> None:
        brief.log.write_bytes(b"")
        self.child = launching.Child(brief, fork)
        self._watch = Watch(self.child, brief.settings, brief.log)
        self.name = name
        self._step: str | None = None
        self._ended: VitspecError | None = None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        if self._ended is not None:
            raise self._ended
        # The pipes are left to a thread, so that the limits hold even while one is blocked.
        answer: Future[Reply] = Future()
        self._step = None
        threading.Thread(target=self._exchange, args=((function, arguments), answer), daemon=True).start()
        try:
            with progress.showing(self.name, "running"):
                reply = self._awaited(answer)
        except VitspecError as error:
            self._ended = error
            raise
        except BaseException:  # Ctrl-C
            self.child.kill()
            raise
        _wanted.update(dict.fromkeys(reply.libraries))
        coverage_relay.merge(reply.coverage)
        if reply.error is not None:
            raise reply.error from RuntimeError(f"In the worker:\n{reply.traceback}") if reply.traceback else None
        return reply.value

    def _exchange(self, request: object, answer: "Future[Reply]") -> None:
        try:
            send(self.child.requests, request)
            while not isinstance(message := receive_from_worker(self.child.replies), Reply):
                if isinstance(message, Step):
                    self._step = message.words
                else:
                    self._watch.hear(message)
        except Exception as error:
            answer.set_exception(error)
        else:
            answer.set_result(message)

    def _awaited(self, answer: "Future[Reply]") -> Reply:
        while not wait([answer], INTERVAL).done and self.child.is_alive():
            progress.report(self._step)
            if breach := self._watch.breach():
                self.child.kill()
                raise breach
        if answer.done() and not isinstance(answer.exception(), EOFError | OSError | pickle.UnpicklingError):
            return answer.result()
        self.child.wait(GRACE)  # its pipes close just before it ends
        self.child.kill()
        wait([answer], GRACE)  # for the last steps that it told of
        raise self._watch.death()


def _start(brief: Brief, name: str) -> _Apart[Any]:
    if not launching.can_fork():
        return _Apart(brief, name, fork=False)
    with _lock:  # no other thread may be in the middle of a model, with the process's state changed
        preload([*brief.libraries, *_wanted])
        _wanted.clear()
        worker: _Apart[Any] = _Apart(brief, name, fork=True)
    if worker.call(_can_compute, brief.settings.device):
        return worker
    worker.child.kill()
    return _Apart(brief, name, fork=False)


def _can_compute(host: object, device: str) -> bool:
    """torch refuses to in a forked process if its parent has a GPU, and has looked for it or run a backward pass."""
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
