"""Give the memory of finished work back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_WORTH_RELEASING = 0.2e9  # bytes; for less, the collection costs more than it gives
_WORTH_A_LOOK = 0.03e9  # bytes that are freed between two looks at the process's size
_MOST_HOLES = 0.08e9  # bytes by which it may grow before its free pages are returned


def resident() -> int:
    """Return the bytes of memory that this process holds."""
    return psutil.Process().memory_info().rss


def release_memory() -> None:
    gc.collect()  # a trace is full of cycles, and takes gigabytes
    return_free_pages()


def return_free_pages() -> None:
    if platform.libc_ver()[0] == "glibc":  # its allocator keeps freed pages, a gigabyte of them after a large model
        ctypes.CDLL(None).malloc_trim(0)


class Tidy:
    """Returns free pages now and then, for work that frees large tensors between small ones that it keeps.

    The holes that those leave are seldom used again.
    """

    def __init__(self) -> None:
        self._freed_bytes = 0  # since the last look
        self._baseline = 0  # the process's size at the first look, or just after pages were last returned

    def freed(self, count: int) -> None:
        """Note that this many bytes have been freed."""
        self._freed_bytes += count
        if self._freed_bytes <= _WORTH_A_LOOK:
            return
        self._freed_bytes = 0
        if not self._baseline:
            self._baseline = resident()
        elif resident() - self._baseline > _MOST_HOLES:
            return_free_pages()
            self._baseline = resident()


@contextmanager
def leaving_no_waste() -> Iterator[None]:
    """Release memory afterwards, if the enclosed code has made the process grow by much.

    Pages that one process has freed and kept are of no use to another, so the peaks of the two would add up.
    """
    before = resident()
    yield
    if resident() - before > _WORTH_RELEASING:
        release_memory()
