"""Hold a program that watched code starts, such as `os.system("rm best.pt")`, to the same rules. This needs Linux.

The program is started from a new thread with a seccomp filter, which the program and its children inherit. The kernel
then pauses each of their calls that could lose a file or connect, and a second thread lets it go on or makes it fail.
`man 2 seccomp_unotify` describes the structures.
"""

import ctypes
import errno
import os
import platform
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vitspec.guarding.kept import OVERWRITING, WRITING, Keeper, Loss

Report = Callable[[Loss | None, str | None], None]  # of a file, or of an address


@dataclass(frozen=True)
class _Machine:
    architecture: int  # AUDIT_ARCH_*
    seccomp: int
    calls: dict[int, str]


_X86_64 = {2: "open", 42: "connect", 76: "truncate", 82: "rename", 83: "mkdir", 85: "creat", 87: "unlink"}
_X86_64 |= {257: "openat", 258: "mkdirat", 263: "unlinkat", 264: "renameat", 316: "renameat"}
_ARM64 = {34: "mkdirat", 35: "unlinkat", 38: "renameat", 45: "truncate", 56: "openat", 203: "connect", 276: "renameat"}
_MACHINES = {"x86_64": _Machine(0xC000003E, 317, _X86_64), "aarch64": _Machine(0xC00000B7, 277, _ARM64)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # instructions of a filter
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_FLAGS_OF = {"open": 1, "openat": 2}  # which argument holds the flags
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("QIIiIQ6Q")  # struct seccomp_notif
_ANSWER = struct.Struct("QqiI")  # struct seccomp_notif_resp
_WORKING_DIRECTORY = -100  # AT_FDCWD
_LONGEST_PATH = 4096
_FIRST_KERNEL = (5, 8)  # which tells the supervisor when the last program has ended


class CannotSupervise(Exception):
    """This system has no such filters. The program has not been started."""


class OwnThread(threading.Thread):
    """A thread of vitspec's, which is not watched itself."""


def supervised(start: Callable[[], Any], keeper: Keeper, offline: bool, report: Report) -> Any:
    """Call `start`, and supervise the programs that it starts for as long as they run."""
    machine = _MACHINES.get(platform.machine())
    if sys.platform != "linux" or machine is None or _kernel() < _FIRST_KERNEL:
        raise CannotSupervise
    listener: Future[int] = Future()
    result: Future[Any] = Future()

    def start_under_filter() -> None:
        try:
            listener.set_result(_add_filter(machine))
        except CannotSupervise as error:
            listener.set_exception(error)
            return
        try:
            result.set_result(start())
        except BaseException as error:
            result.set_exception(error)

    OwnThread(target=start_under_filter, daemon=True).start()
    OwnThread(target=_Supervisor(listener.result(), machine, keeper, offline, report).serve, daemon=True).start()
    return result.result()


def _kernel() -> tuple[int, ...]:
    major, minor, *_ = platform.release().replace("-", ".").split(".")
    return int(major), int(minor)


def _add_filter(machine: _Machine) -> int:
    """Filter the calling thread for good. Returns the descriptor from which the paused calls are read."""
    # An instruction is its code, how many to skip if it is true and if it is false, and a constant.
    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, machine.architecture), allow, (_LOAD, 0, 0, _NUMBER_AT)]
    for number, name in machine.calls.items():
        decision = [ask]
        if name in _FLAGS_OF:
            decision = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * _FLAGS_OF[name]), (_IF_ANY_BIT, 0, 1, WRITING), ask, allow]
        steps += [(_IF_EQUAL, 0, len(decision), number), *decision]
    steps.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (machine.seccomp, _SET_FILTER, _NEW_LISTENER)), program)
    if listener < 0:
        raise CannotSupervise
    return listener


@dataclass(frozen=True)
class _Supervisor:
    listener: int
    machine: _Machine
    keeper: Keeper
    offline: bool
    report: Report

    def serve(self) -> None:
        import fcntl

        poll = select.poll()
        poll.register(self.listener, select.POLLIN)
        try:
            while poll.poll()[0][1] & select.POLLIN:
                with suppress(OSError):  # the program was killed while it waited
                    question = fcntl.ioctl(self.listener, _RECEIVE, bytes(_QUESTION.size))
                    key, pid, _, number, _, _, *arguments = _QUESTION.unpack(question)
                    if self._allows(_Call(pid, arguments), self.machine.calls[number]):
                        answer = _ANSWER.pack(key, 0, 0, _CONTINUE)
                    else:
                        answer = _ANSWER.pack(key, 0, -errno.EPERM, 0)
                    fcntl.ioctl(self.listener, _SEND, answer)
        finally:
            os.close(self.listener)

    def _allows(self, call: "_Call", name: str) -> bool:
        try:
            address = call.address() if name == "connect" and self.offline else None
            loss = self._loss(call, name)
        except OSError:  # its memory cannot be read, so nothing is known of the call
            return False
        if loss is None and address is None:
            return True
        self.report(loss, address)
        return False

    def _loss(self, call: "_Call", name: str) -> Loss | None:
        match name:
            case "open":
                return self.keeper.opening(call.path(0), call.arguments[1])
            case "openat":
                return self.keeper.opening(call.path(1, folder=0), call.arguments[2])
            case "creat" | "truncate":
                return self.keeper.opening(call.path(0), OVERWRITING)
            case "unlink":
                return self.keeper.removing(call.path(0))
            case "unlinkat":
                return self.keeper.removing(call.path(1, folder=0))
            case "rename":
                return self.keeper.renaming(call.path(0), call.path(1))
            case "renameat":
                return self.keeper.renaming(call.path(1, folder=0), call.path(3, folder=2))
            case "mkdir":
                self.keeper.creating(call.path(0))
            case "mkdirat":
                self.keeper.creating(call.path(1, folder=0))
        return None


@dataclass(frozen=True)
class _Call:
    """A paused system call of another process."""

    pid: int
    arguments: list[int]

    def path(self, place: int, folder: int | None = None) -> str:
        """The absolute path in the argument at `place`. `folder` is the place of the descriptor that it starts from."""
        descriptor = _WORKING_DIRECTORY if folder is None else ctypes.c_int(self.arguments[folder]).value
        path = os.fsdecode(self._read(place, _LONGEST_PATH).partition(b"\0")[0])
        if os.path.isabs(path):
            return path
        start = "cwd" if descriptor == _WORKING_DIRECTORY else f"fd/{descriptor}"
        return os.path.join(os.readlink(f"/proc/{self.pid}/{start}"), path)

    def address(self) -> str | None:
        """Where `connect` leads, unless that is a socket in the file system."""
        raw = self._read(1, 24)
        family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
        if family not in (socket.AF_INET, socket.AF_INET6):
            return None
        return f"{socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24])}:{port}"

    def _read(self, place: int, count: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, self.arguments[place])
