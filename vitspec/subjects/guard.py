"""Run a stranger's code so that it can neither hang the run nor leave its mark on the process."""

import os
import random
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import StringIO
from textwrap import shorten
from types import FrameType
from typing import TextIO

import numpy as np
import torch

from vitspec.errors import VitspecError, one_line
from vitspec.locations import raised_at
from vitspec.settings import Settings

_NO_CUDA = re.compile(r"not compiled with CUDA|NVIDIA driver|No CUDA GPUs|CUDA driver|'CUDA' backend")
_AGAIN = 1.0  # seconds between alarms, since a bare `except:` can swallow one


class _OutOfTime(BaseException):
    """Not an Exception, so that the model's own handlers let it through."""


def where(error: BaseException) -> str:
    """The user's line in a traceback, as the end of a sentence."""
    location = raised_at(error)
    return f" at {location} (`{location.source}`)" if location else ""


@contextmanager
def guarded(settings: Settings, doing: str) -> Iterator[None]:
    """Limit the time of the enclosed code, silence it, and undo what it does to global state.

    `doing` opens the sentence of an error: "importing vit.py", "the forward pass". Random generators are restored
    too, so two guarded passes draw the same numbers unless they are seeded inside.
    """
    subject = doing[:1].upper() + doing[1:]
    try:
        with _state_restored(), _silenced(), _time_limit(settings.time_limit):
            yield
    except _OutOfTime as error:
        raise VitspecError(
            f"{subject} did not end within the time limit of {settings.time_limit:g} s, and was stopped{where(error)}. "
            "If it is only slow, raise the limit with --vit-time-limit SECONDS."
        ) from None
    except SystemExit as error:
        raise VitspecError(
            f"{subject} called sys.exit({error.code!r}){where(error)}. Put script code, such as argument parsing, "
            'under `if __name__ == "__main__":`.'
        ) from None
    except (AssertionError, RuntimeError) as error:
        if not _NO_CUDA.search(str(error)) or torch.cuda.is_available():
            raise
        raise VitspecError(
            f"{subject} asks for CUDA{where(error)}, which this machine lacks ({shorten(one_line(error), 80)}). "
            "Remove the hard-coded .cuda() or device, and make new tensors on the input's device."
        ) from None


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(number: int, frame: FrameType | None) -> None:
        raise _OutOfTime

    started = time.monotonic()
    handler = signal.signal(signal.SIGALRM, expire)
    outer, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - started), 1e-3), interval)


@cache
def _sink() -> TextIO:
    # Never closed: a logging handler made during an import keeps the stream that it found.
    return open(os.open(os.devnull, os.O_WRONLY), "w", encoding="utf-8", closefd=False)


@contextmanager
def _silenced() -> Iterator[None]:
    before = sys.stdin, sys.stdout, sys.stderr, sys.argv
    sys.stdin, sys.stdout, sys.stderr, sys.argv = StringIO(), _sink(), _sink(), sys.argv[:1]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.stdin, sys.stdout, sys.stderr, sys.argv = before


@contextmanager
def _state_restored() -> Iterator[None]:
    generators = torch.get_rng_state(), np.random.get_state(), random.getstate()
    dtype, device, grad = torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)
        if torch.get_default_device() != device:
            # None, because "cpu" would leave a mode installed that slows every operator.
            torch.set_default_device(None if device.type == "cpu" else device)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(grad)
        torch.set_rng_state(generators[0])
        np.random.set_state(generators[1])
        random.setstate(generators[2])
