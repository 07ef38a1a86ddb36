"""Give the memory of finished work back to the system."""

import ctypes
import gc
import platform


def release_memory() -> None:
    gc.collect()  # a trace is full of cycles, and takes gigabytes
    if platform.libc_ver()[0] == "glibc":  # its allocator keeps freed pages, a gigabyte of them after a large model
        ctypes.CDLL(None).malloc_trim(0)
