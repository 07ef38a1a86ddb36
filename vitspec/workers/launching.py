"""Start a worker's process, and end it together with all that it has started."""

import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import IO

import psutil
import torch

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError, one_line
from vitspec.guarding.supervision import NativeGuard
from vitspec.workers.child import WorkerSetup, serve
from vitspec.workers.messages import send

_POSIX = os.name == "posix"
_SHELL = "/bin/sh"
_STACK_BYTES = 16 * 2**20  # of the thread that becomes a forked worker's main one; a thread's default can be tiny
# The pipes are taken off the standard streams before anything that might print is imported.
_SPAWNED = """
import os, pickle, sys
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(requests)
from vitspec.workers.child import serve
serve(pickle.load(requests), requests, replies)
"""


def can_fork() -> bool:
    """Tell whether a fork would work. Neither macOS's system libraries nor CUDA nor JAX's threads do after one."""
    jax_bridge = sys.modules.get("jax._src.xla_bridge")
    if jax_bridge and jax_bridge.backends_are_initialized():
        return False
    return hasattr(os, "fork") and sys.platform != "darwin" and not torch.cuda.is_initialized()


class WorkerProcess:
    """A worker's process. It leads a session of its own, so Ctrl-C reaches only the parent, which then ends it."""

    def __init__(self, setup: WorkerSetup, fork: bool) -> None:
        self.descendants: set[psutil.Process] = set()
        self.exit_code: int | None = None  # negative for a signal
        self._spawned: subprocess.Popen[bytes] | None = None
        self.guard = NativeGuard()
        with self.guard.starting_worker() as descriptor:
            setup = replace(setup, guard=descriptor)
            start = self._fork if fork else self._spawn
            self.pid, self.requests, self.replies = start(setup)
        self.process = psutil.Process(self.pid)
        self._lifeline = _start_lifeline(self.pid) if os.path.exists(_SHELL) else None

    def is_alive(self) -> bool:
        if self._spawned is not None:
            self.exit_code = self._spawned.poll()
        elif self.exit_code is None:
            self._reap(os.WNOHANG)
        return self.exit_code is None

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)

    def find_descendants(self) -> None:
        """Add the processes that the worker has started since the last search, and tell the lifeline of them.

        They are remembered, since one whose own parent has ended can no longer be found.
        """
        with suppress(psutil.Error):
            before = self.descendants
            still_running = {process for process in before if process.is_running()}
            self.descendants = still_running | set(self.process.children(recursive=True))
            if self.descendants != before and self._lifeline and self._lifeline.stdin:
                pids = " ".join(str(process.pid) for process in self.descendants)
                with suppress(OSError):  # somebody has killed it
                    self._lifeline.stdin.write(pids.encode() + b"\n")

    def kill(self) -> None:
        """End the worker and its descendants, and close its pipes. A second call does nothing."""
        if self.replies.closed:
            return
        self.find_descendants()
        for process in (self.process, *self.descendants):
            with suppress(psutil.Error):
                process.kill()
        if self._lifeline is not None:
            self._lifeline.communicate(b"end\n")
        if self._spawned is not None:
            self.exit_code = self._spawned.wait()
        elif self.exit_code is None:
            self._reap(0)
        for file in (self.requests, self.replies):
            with suppress(OSError):  # a request that was cut short cannot be flushed
                file.close()

    def _reap(self, options: int) -> None:
        pid, status = os.waitpid(self.pid, options)
        self.exit_code = os.waitstatus_to_exitcode(status) if pid else None

    def _fork(self, setup: WorkerSetup) -> tuple[int, IO[bytes], IO[bytes]]:
        """Fork the worker, and return its process id and the pipes to and from it."""
        from_parent, to_child = os.pipe()
        from_child, to_parent = os.pipe()

        def fork() -> int:
            pid = os.fork()
            if pid != 0:
                return pid
            try:
                os.setsid()
                os.close(to_child)
                os.close(from_child)
                serve(setup, open(from_parent, "rb"), open(to_parent, "wb"))  # noqa: SIM115
            finally:
                os._exit(1)

        # From a new thread. OpenMP keeps a pool for each thread, and a child would wait for ever on one that the
        # caller has used, since a fork does not copy the pool's threads.
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            with warnings_ignored(), ThreadPoolExecutor(1) as thread:
                pid = thread.submit(fork).result()
        finally:
            threading.stack_size(usual_size)
            os.close(from_parent)
            os.close(to_parent)
        return pid, open(to_child, "wb"), open(from_child, "rb")  # noqa: SIM115

    def _spawn(self, setup: WorkerSetup) -> tuple[int, IO[bytes], IO[bytes]]:
        """Start the worker in a new interpreter, and return its process id and the pipes to and from it.

        multiprocessing is not used, since it would run the caller's script again.
        """
        pipe = subprocess.PIPE
        command = [sys.executable, "-c", _SPAWNED]
        inherited = () if setup.guard is None else (setup.guard,)
        with setup.log.open("ab") as log:
            child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=_POSIX, pass_fds=inherited
            )
        self._spawned = child
        assert child.stdin and child.stdout
        try:
            send(child.stdin, sys.path)
            send(child.stdin, setup)
        except (pickle.PicklingError, TypeError) as error:
            child.kill()
            child.communicate()
            raise VitspecError(
                f"An argument cannot be sent to the model's process ({one_line(error)}). Add --vit-in-process."
            ) from None
        return child.pid, child.stdin, child.stdout


def _start_lifeline(group: int) -> subprocess.Popen[bytes]:
    """Start a shell that kills the worker's process group when it reads "end", or when its input ends.

    That happens when the parent has died, even of SIGKILL. Each other line of input lists the worker's descendants,
    which may have left the group.
    """
    null = subprocess.DEVNULL
    script = f'others=; while read line && [ "$line" != end ]; do others=$line; done; kill -9 -{group} $others'
    command = [_SHELL, "-c", script]
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
