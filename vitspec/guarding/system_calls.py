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
from typing import NamedTuple

from vitspec.guarding.kept import OVERWRITING, WRITING, FileKeeper, Loss


@dataclass(frozen=True)
class _Machine:
    architecture: int  # AUDIT_ARCH_*
    seccomp: int  # the number of that system call
    calls: dict[int, str]  # those to pause, by number


_X86_64_CALLS = {
    2: "open",
    42: "connect",
    76: "truncate",
    82: "rename",
    83: "mkdir",
    85: "creat",
    87: "unlink",
    257: "openat",
    258: "mkdirat",
    263: "unlinkat",
    264: "renameat",
    316: "renameat",  # renameat2, whose paths are in the same places
    86: "link",
    88: "symlink",
    265: "linkat",
    266: "symlinkat",
}
_ARM64_CALLS = {
    34: "mkdirat",
    35: "unlinkat",
    38: "renameat",
    45: "truncate",
    56: "openat",
    203: "connect",
    276: "renameat",  # renameat2
    36: "symlinkat",
    37: "linkat",
}
_MACHINES = {"x86_64": _Machine(0xC000003E, 317, _X86_64_CALLS), "aarch64": _Machine(0xC00000B7, 277, _ARM64_CALLS)}
_FIRST_KERNEL = (5, 8)  # which tells the supervisor when the last program has ended

# The operations of a filter, and what it may return.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000  # SECCOMP_RET_ALLOW
_ASK = 0x7FC00000  # SECCOMP_RET_USER_NOTIF

# What a filter reads: offsets in struct seccomp_data, and which argument holds the flags of an opening.
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}

# Adding a filter.
_NO_NEW_PRIVILEGES = 38  # PR_SET_NO_NEW_PRIVS
_SET_FILTER = 1  # SECCOMP_SET_MODE_FILTER
_NEW_LISTENER = 8  # SECCOMP_FILTER_FLAG_NEW_LISTENER
_FULL_SPEED = 4  # SECCOMP_FILTER_FLAG_SPEC_ALLOW; without it, kernels before 5.16 slow a filtered thread's arithmetic

# Answering a paused call.
_RECEIVE = 0xC0502100  # SECCOMP_IOCTL_NOTIF_RECV
_SEND = 0xC0182101  # SECCOMP_IOCTL_NOTIF_SEND
_CONTINUE = 1  # SECCOMP_USER_NOTIF_FLAG_CONTINUE
_QUESTION = struct.Struct("QIIiIQ6Q")  # struct seccomp_notif
_ANSWER = struct.Struct("QqiI")  # struct seccomp_notif_resp
_WORKING_DIRECTORY = -100  # AT_FDCWD
_LONGEST_PATH = 4096


class _Instruction(NamedTuple):
    """One step of a filter, as in struct sock_filter."""

    operation: int
    constant: int
    skip_if_true: int = 0  # a number of instructions
    skip_if_false: int = 0

    def packed(self) -> bytes:
        return struct.pack("HBBI", self.operation, self.skip_if_true, self.skip_if_false, self.constant)


class Answer(Enum):
    """What becomes of a paused system call."""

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
    """Filter the calling thread for good, and return the descriptor from which the paused calls are read."""
    if not can_filter():
        raise CannotSupervise
    machine = _MACHINES[platform.machine()]
    instructions = _filter_for(machine)
    code = ctypes.create_string_buffer(b"".join(instruction.packed() for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))  # struct sock_fprog
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    numbers = machine.seccomp, _SET_FILTER, _NEW_LISTENER | _FULL_SPEED
    listener: int = libc.syscall(*map(ctypes.c_long, numbers), program)
    if listener < 0:
        raise CannotSupervise
    return listener


def _filter_for(machine: _Machine) -> list[_Instruction]:
    """Write the filter, which the kernel runs before each system call. As Python, it would be:

    if architecture != machine.architecture:
        return ALLOW
    if number == OPENAT:  # and likewise for `open`, so that reading a file costs nothing
        return ASK if flags & WRITING else ALLOW
    if number == UNLINK:  # and likewise for each other call of the machine's table
        return ASK
    return ALLOW
    """
    allow = _Instruction(_RETURN, _ALLOW)
    ask = _Instruction(_RETURN, _ASK)
    instructions = [
        _Instruction(_LOAD, _ARCHITECTURE_AT),
        _Instruction(_IF_EQUAL, machine.architecture, skip_if_true=1),
        allow,
        _Instruction(_LOAD, _NUMBER_AT),
    ]
    for number, name in machine.calls.items():
        decision = [ask]
        if name in _FLAGS_ARGUMENT:
            load_flags = _Instruction(_LOAD, _ARGUMENTS_AT + 8 * _FLAGS_ARGUMENT[name])
            decision = [load_flags, _Instruction(_IF_ANY_BIT, WRITING, skip_if_false=1), ask, allow]
        instructions.append(_Instruction(_IF_EQUAL, number, skip_if_false=len(decision)))
        instructions += decision
    instructions.append(allow)
    return instructions


@dataclass(frozen=True)
class SystemCall:
    """A paused system call of another process. Its methods raise OSError if that process's memory cannot be read."""

    name: str
    pid: int
    arguments: list[int]

    def loss(self, keeper: FileKeeper) -> Loss | None:
        """Hand the call's paths to the keeper, and return what it would lose."""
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
        """Return where a `connect` leads. A socket in the file system, and any other call, have no address."""
        if self.name != "connect":
            return None
        raw = self._read(1, 24)  # struct sockaddr_in or sockaddr_in6
        family = int.from_bytes(raw[:2], sys.byteorder)
        port = int.from_bytes(raw[2:4], "big")
        if family == socket.AF_INET:
            return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
        if family == socket.AF_INET6:
            return f"{socket.inet_ntop(family, raw[8:24])}:{port}"
        return None

    def _path(self, place: int, folder: int | None = None) -> str:
        """Return the path in the argument at `place`, made absolute.

        `folder` is the place of the descriptor that a relative path starts from, if the call has one.
        """
        descriptor = _WORKING_DIRECTORY
        if folder is not None:
            descriptor = ctypes.c_int(self.arguments[folder]).value
        path = os.fsdecode(self._read(place, _LONGEST_PATH).partition(b"\0")[0])
        if os.path.isabs(path):
            return path
        start = "cwd" if descriptor == _WORKING_DIRECTORY else f"fd/{descriptor}"
        return os.path.join(os.readlink(f"/proc/{self.pid}/{start}"), path)

    def _read(self, place: int, count: int) -> bytes:
        """Read the bytes that the argument at `place` points to."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, self.arguments[place])


def supervise(listener: int, judge: Callable[[SystemCall], Answer]) -> None:
    """Answer the paused calls until the last filtered thread has ended, and close the listener."""
    import fcntl

    names = _MACHINES[platform.machine()].calls
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    try:
        while True:
            _, events = poll.poll()[0]
            if not events & select.POLLIN:
                return
            with suppress(OSError):  # the caller was killed or interrupted while it waited
                question = fcntl.ioctl(listener, _RECEIVE, bytes(_QUESTION.size))
                key, pid, _, number, _, _, *arguments = _QUESTION.unpack(question)
                answer = judge(SystemCall(names[number], pid, arguments))
                if answer is Answer.GO_ON:
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, 0, 0, _CONTINUE))
                elif answer is Answer.FAIL:
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, 0, -errno.EPERM, 0))
    finally:
        os.close(listener)
