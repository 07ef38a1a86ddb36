"""Have Linux pause each system call that could lose a file or connect, until a supervisor has judged it.

A seccomp filter holds for the thread that adds it, and for all threads and processes that this one then starts. It
cannot be removed, and no second supervisor can be added under it. `man 2 seccomp_unotify` describes the structures.
"""

import ctypes
import errno
import os
import platform
import select
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from vitspec.guarding.kept import OVERWRITING, WRITING, Keeper, Loss


@dataclass(frozen=True)
class _Machine:
    architecture: int  # AUDIT_ARCH_*
    seccomp: int
    calls: dict[int, str]


_X86_64 = {2: "open", 42: "connect", 76: "truncate", 82: "rename", 83: "mkdir", 85: "creat", 87: "unlink"}
_X86_64 |= {257: "openat", 258: "mkdirat", 263: "unlinkat", 264: "renameat", 316: "renameat"}
_X86_64 |= {86: "link", 88: "symlink", 265: "linkat", 266: "symlinkat"}
_ARM64 = {34: "mkdirat", 35: "unlinkat", 38: "renameat", 45: "truncate", 56: "openat", 203: "connect", 276: "renameat"}
_ARM64 |= {36: "symlinkat", 37: "linkat"}
_MACHINES = {"x86_64": _Machine(0xC000003E, 317, _X86_64), "aarch64": _Machine(0xC00000B7, 277, _ARM64)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # instructions of a filter
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_FLAGS_OF = {"open": 1, "openat": 2}  # which argument holds the flags
_NO_NEW_PRIVILEGES, _SET_FILTER, _CONTINUE = 38, 1, 1
_NEW_LISTENER, _FULL_SPEED = 8, 4  # without the second, kernels before 5.16 slow a filtered thread's arithmetic
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("QIIiIQ6Q")  # struct seccomp_notif
_ANSWER = struct.Struct("QqiI")  # struct seccomp_notif_resp
_WORKING_DIRECTORY = -100  # AT_FDCWD
_LONGEST_PATH = 4096
_FIRST_KERNEL = (5, 8)  # which tells the supervisor when the last program has ended


class Answer(Enum):
    GO_ON = auto()
    FAIL = auto()
    STAY_PAUSED = auto()


class CannotSupervise(Exception):
    """This system has no such filters, or the thread has a supervisor already."""


def can_filter() -> bool:
    return sys.platform == "linux" and platform.machine() in _MACHINES and _kernel() >= _FIRST_KERNEL


def _kernel() -> tuple[int, ...]:
    major, minor, *_ = platform.release().replace("-", ".").split(".")
    return int(major), int(minor)


def add_filter() -> int:
    """Filter the calling thread for good. Returns the descriptor from which the paused calls are read."""
    if not can_filter():
        raise CannotSupervise
    machine = _MACHINES[platform.machine()]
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
    numbers = machine.seccomp, _SET_FILTER, _NEW_LISTENER | _FULL_SPEED
    listener: int = libc.syscall(*map(ctypes.c_long, numbers), program)
    if listener < 0:
        raise CannotSupervise
    return listener


@dataclass(frozen=True)
class Call:
    """A paused system call of another process. Its methods raise OSError if that process's memory cannot be read."""

    name: str
    pid: int
    arguments: list[int]

    def loss(self, keeper: Keeper) -> Loss | None:
        match self.name:
            case "open":
                return keeper.opening(self._path(0), self.arguments[1])
            case "openat":
                return keeper.opening(self._path(1, folder=0), self.arguments[2])
            case "creat" | "truncate":
                return keeper.opening(self._path(0), OVERWRITING)
            case "unlink":
                return keeper.removing(self._path(0))
            case "unlinkat":
                return keeper.removing(self._path(1, folder=0))
            case "rename":
                return keeper.renaming(self._path(0), self._path(1))
            case "renameat":
                return keeper.renaming(self._path(1, folder=0), self._path(3, folder=2))
            case "mkdir":
                keeper.creating(self._path(0))
            case "mkdirat":
                keeper.creating(self._path(1, folder=0))
            case "link":
                keeper.linking(self._path(0), self._path(1))
            case "linkat":
                keeper.linking(self._path(1, folder=0), self._path(3, folder=2))
            case "symlink":
                keeper.creating(self._path(1))
            case "symlinkat":
                keeper.creating(self._path(2, folder=1))
        return None

    def address(self) -> str | None:
        """Where a `connect` leads, unless that is a socket in the file system."""
        if self.name != "connect":
            return None
        raw = self._read(1, 24)
        family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
        if family not in (socket.AF_INET, socket.AF_INET6):
            return None
        return f"{socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24])}:{port}"

    def _path(self, place: int, folder: int | None = None) -> str:
        """The absolute path in the argument at `place`. `folder` is the place of the descriptor that it starts from."""
        descriptor = _WORKING_DIRECTORY if folder is None else ctypes.c_int(self.arguments[folder]).value
        path = os.fsdecode(self._read(place, _LONGEST_PATH).partition(b"\0")[0])
        if os.path.isabs(path):
            return path
        start = "cwd" if descriptor == _WORKING_DIRECTORY else f"fd/{descriptor}"
        return os.path.join(os.readlink(f"/proc/{self.pid}/{start}"), path)

    def _read(self, place: int, count: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, self.arguments[place])


def supervise(listener: int, judge: Callable[[Call], Answer]) -> None:
    """Answer the paused calls until the last filtered thread has ended, and close the listener."""
    import fcntl

    names, poll = _MACHINES[platform.machine()].calls, select.poll()
    poll.register(listener, select.POLLIN)
    try:
        while poll.poll()[0][1] & select.POLLIN:
            with suppress(OSError):  # the caller was killed or interrupted while it waited
                question = fcntl.ioctl(listener, _RECEIVE, bytes(_QUESTION.size))
                key, pid, _, number, _, _, *arguments = _QUESTION.unpack(question)
                answer = judge(Call(names[number], pid, arguments))
                if answer is Answer.GO_ON:
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, 0, 0, _CONTINUE))
                elif answer is Answer.FAIL:
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, 0, -errno.EPERM, 0))
    finally:
        os.close(listener)
