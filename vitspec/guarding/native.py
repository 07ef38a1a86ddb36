"""Keep a worker's native code from losing a file, whichever library it is of. This needs Linux.

The worker filters its own system calls, and its parent answers them. A thread of the worker's could not: native code
may hold the interpreter's lock while it waits. The hooks have judged all that Python does before it comes here.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vitspec.guarding.kept import Keeper, Loss
from vitspec.guarding.programs import OwnThread, keep_a_thread_unfiltered
from vitspec.guarding.system_calls import Answer, Call, CannotSupervise, add_filter, can_filter, supervise


def submit_to_parent(descriptor: int) -> None:
    """The worker's side. `descriptor` comes from `NativeGuard.starting_worker`."""
    with socket.socket(fileno=descriptor) as channel:
        keep_a_thread_unfiltered()
        try:
            listener = add_filter()
        except CannotSupervise:
            channel.send(b"-")
        else:
            socket.send_fds(channel, [b"+"], [listener])
            os.close(listener)


class _NativeKeeper(Keeper):
    def opening(self, path: str, flags: int) -> Loss | None:
        """Only an opening that truncates counts. A database is opened for writing even to be read, or added to."""
        return super().opening(path, flags | os.O_APPEND)


class NativeGuard:
    """The parent's side. A call that would lose a file is left paused, for the parent to end the worker there."""

    def __init__(self) -> None:
        self.loss: Loss | None = None
        self._keeper = _NativeKeeper(os.getcwd(), is_librarys_choice=lambda path: True, new=[])

    @contextmanager
    def starting_worker(self) -> Iterator[int | None]:
        """Gives the descriptor that the worker is to inherit, or None if this system has no filters."""
        if not can_filter():
            yield None
            return
        own_end, workers_end = socket.socketpair()
        OwnThread(target=self._serve, args=(own_end,), daemon=True).start()
        with workers_end:
            yield workers_end.fileno()

    def _serve(self, channel: socket.socket) -> None:
        with channel:
            listeners = socket.recv_fds(channel, 1, 1)[1]
        for listener in listeners:
            supervise(listener, self._judge)

    def _judge(self, call: Call) -> Answer:
        with suppress(OSError):  # where the worker's memory cannot be read, it has the hooks alone
            if loss := call.loss(self._keeper):
                self.loss = self.loss or loss
                return Answer.STAY_PAUSED
        return Answer.GO_ON
