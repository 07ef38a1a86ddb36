"""Give the memory of finished work back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_WORTH_RELEASING = 0.2e9  # bytes; for less, the collection costs more than it gives
_WORTH_A_LOOK, _MOST_HOLES = 0.03e9, 0.08e9


def resident() -> int:
    return psutil.Process().memory_info().rss


def release_memory() -> None:
    gc.collect()  # a trace is full of cycles, and takes gigabytes
    return_free_pages()


def return_free_pages() -> None:
    if platform.libc_ver()[0] == "glibc":  # its allocator keeps freed pages, a gigabyte of them after a large model
        ctypes.CDLL(None).malloc_trim(0)


class Tidy:
    """For work that frees large tensors between small ones that it keeps. The holes are seldom used again."""

    def __init__(self) -> None:
        self._freed, self._resident = 0, 0

    def freed(self, count: int) -> None:
        self._freed += count
        if self._freed > _WORTH_A_LOOK:
            self._freed = 0
            if self._resident and resident() - self._resident > _MOST_HOLES:
                return_free_pages()
                self._resident = 0
            self._resident = self._resident or resident()


@contextmanager
def leaving_no_waste() -> Iterator[None]:
    """Pages that one process has freed and kept are of no use to another, so the peaks of the two would add up."""
    before = resident()
    yield
    if resident() - before > _WORTH_RELEASING:
        release_memory()
