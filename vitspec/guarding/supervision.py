"""Hold code that Python's hooks cannot see to the same rules, by supervising its system calls. This needs Linux.

There are two kinds of such code:

- A program that watched code starts, such as `os.system("rm best.pt")`. It is started from a new thread that has a
  filter on its system calls, and a second thread answers those.
- The native code in a worker, whichever library it is of. The worker filters its own system calls, and its parent
  answers them. A thread of the worker's could not: native code may hold the interpreter's lock while it waits. The
  hooks have judged all that Python does before it comes here.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from vitspec.guarding.kept import FileKeeper, Loss
from vitspec.guarding.system_calls import Answer, CannotSupervise, SystemCall, add_filter, can_filter, supervise

ReportAttempt = Callable[[Loss | None, str | None], None]  # is given the file that would be lost, or the address


class UnwatchedThread(threading.Thread):
    """A thread of vitspec's own, which the hooks leave alone."""


# By the id of each process that is filtered as a whole: the queue of its one thread that is not.
_unfiltered_starters: dict[int, SimpleQueue[UnwatchedThread]] = {}


def supervise_programs(start: Callable[[], Any], keeper: FileKeeper, offline: bool, report: ReportAttempt) -> Any:
    """Call `start`, and make each harmful system call of the programs that it starts fail.

    Where that cannot be done, raise CannotSupervise before `start` has been called.
    """
    listener: Future[int] = Future()
    result: Future[Any] = Future()

    def start_under_filter() -> None:
        try:
            listener.set_result(add_filter())
        except CannotSupervise as error:
            listener.set_exception(error)
            return
        try:
            result.set_result(start())
        except BaseException as error:
            result.set_exception(error)

    def judge(call: SystemCall) -> Answer:
        try:
            loss = call.loss(keeper)
            address = call.address() if offline else None
        except OSError:  # nothing is known of the call
            return Answer.FAIL
        if loss is None and address is None:
            return Answer.GO_ON
        report(loss, address)
        return Answer.FAIL

    _start_unfiltered(UnwatchedThread(target=start_under_filter, daemon=True))
    _start_unfiltered(UnwatchedThread(target=supervise, args=(listener.result(), judge), daemon=True))
    return result.result()


def _start_unfiltered(thread: UnwatchedThread) -> None:
    """Start a thread so that it inherits no filter, under which it could not add one of its own."""
    if os.getpid() in _unfiltered_starters:
        _unfiltered_starters[os.getpid()].put(thread)
    else:
        thread.start()


def _keep_a_thread_unfiltered() -> None:
    """Set a thread aside before the process is filtered, so that its programs can still get their own supervisor."""
    waiting: SimpleQueue[UnwatchedThread] = SimpleQueue()
    _unfiltered_starters[os.getpid()] = waiting

    def start_each() -> None:
        while True:
            waiting.get().start()

    UnwatchedThread(target=start_each, daemon=True).start()


def submit_to_parent(descriptor: int) -> None:
    """Filter this worker's system calls, and send them to the parent through `NativeGuard.starting_worker`'s socket."""
    with socket.socket(fileno=descriptor) as channel:
        _keep_a_thread_unfiltered()
        try:
            listener = add_filter()
        except CannotSupervise:
            channel.send(b"-")
        else:
            socket.send_fds(channel, [b"+"], [listener])
            os.close(listener)


class _NativeKeeper(FileKeeper):
    def opening(self, path: str, flags: int) -> Loss | None:
        """Count only an opening that truncates. A database is opened for writing even to be read, or added to."""
        return super().opening(path, flags | os.O_APPEND)


class NativeGuard:
    """Judges a worker's system calls, in its parent.

    A call that would lose a file is left paused and noted in `loss`, for the parent to end the worker there.
    """

    def __init__(self) -> None:
        self.loss: Loss | None = None
        self._keeper = _NativeKeeper(os.getcwd(), is_librarys_choice=lambda path: True, new_paths=[])

    @contextmanager
    def starting_worker(self) -> Iterator[int | None]:
        """Give the descriptor that the worker is to inherit, or None if this system has no filters."""
        if not can_filter():
            yield None
            return
        own_end, workers_end = socket.socketpair()
        UnwatchedThread(target=self._serve, args=(own_end,), daemon=True).start()
        with workers_end:
            yield workers_end.fileno()

    def _serve(self, channel: socket.socket) -> None:
        with channel:
            _, listeners, _, _ = socket.recv_fds(channel, 1, 1)
        for listener in listeners:  # there is none if the worker could add no filter
            supervise(listener, self._judge)

    def _judge(self, call: SystemCall) -> Answer:
        with suppress(OSError):  # where the worker's memory cannot be read, it has the hooks alone
            loss = call.loss(self._keeper)
            if loss is not None:
                self.loss = self.loss or loss
                return Answer.STAY_PAUSED
        return Answer.GO_ON
