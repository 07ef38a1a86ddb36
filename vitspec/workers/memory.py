"""Give the memory of finished work back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_WORTH_RELEASING = 0.2e9  # bytes; for less, the collection costs more than it gives


def resident() -> int:
    return psutil.Process().memory_info().rss


def release_memory() -> None:
    gc.collect()  # a trace is full of cycles, and takes gigabytes
    if platform.libc_ver()[0] == "glibc":  # its allocator keeps freed pages, a gigabyte of them after a large model
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def leaving_no_waste() -> Iterator[None]:
    """Pages that one process has freed and kept are of no use to another, so the peaks of the two would add up."""
    before = resident()
    yield
    if resident() - before > _WORTH_RELEASING:
        release_memory()
