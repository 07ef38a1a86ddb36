"""Hold a program that watched code starts, such as `os.system("rm best.pt")`, to the same rules. This needs Linux.

The program is started from a new thread with a filter on its system calls, and a second thread answers those.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from vitspec.guarding.kept import Keeper, Loss
from vitspec.guarding.system_calls import Answer, Call, CannotSupervise, add_filter, supervise

Report = Callable[[Loss | None, str | None], None]  # of a file, or of an address

_to_start: dict[int, "SimpleQueue[OwnThread]"] = {}  # by the process that has a thread to start them


class OwnThread(threading.Thread):
    """A thread of vitspec's, which is not watched itself."""


def keep_a_thread_unfiltered() -> None:
    """Call this before the whole process is filtered. Its programs can then still get a supervisor of their own."""
    waiting = _to_start[os.getpid()] = SimpleQueue()

    def start_each() -> None:
        while True:
            waiting.get().start()

    OwnThread(target=start_each, daemon=True).start()


def supervised(start: Callable[[], Any], keeper: Keeper, offline: bool, report: Report) -> Any:
    """Call `start`, and supervise the programs that it starts. Raises CannotSupervise before it has called it."""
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

    def judge(call: Call) -> Answer:
        try:
            loss, address = call.loss(keeper), call.address() if offline else None
        except OSError:  # nothing is known of the call
            return Answer.FAIL
        if loss is None and address is None:
            return Answer.GO_ON
        report(loss, address)
        return Answer.FAIL

    _start(OwnThread(target=start_under_filter, daemon=True))
    _start(OwnThread(target=supervise, args=(listener.result(), judge), daemon=True))
    return result.result()


def _start(thread: OwnThread) -> None:
    if os.getpid() in _to_start:
        _to_start[os.getpid()].put(thread)
    else:
        thread.start()
