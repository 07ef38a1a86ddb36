"""Run a stranger's code so that it can neither hang the run, harm a file nor leave its mark on the process."""

import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from traceback import walk_stack
from types import FrameType

import numpy as np
import torch

from vitspec.compat import FORKED_CUDA, GPU_KERNEL, NO_CUDA, NO_MEMORY, default_device
from vitspec.config.settings import Settings
from vitspec.errors import NeedsGpu, OverLimit, VitspecError, one_line
from vitspec.guarding.hooks import watched
from vitspec.guarding.scripts import guard_advice, statement_to_guard
from vitspec.guarding.watch import capitalised
from vitspec.locations import innermost, users_lines, where
from vitspec.running.silence import silenced
from vitspec.workers.child import announced
from vitspec.workers.modes import without_debug_modes
from vitspec.workers.stops import GUARD_SCRIPTS, SMALLER_MODEL, out_of_time

_AGAIN = 1.0  # seconds between alarms, since a bare `except:` can swallow one


class OutOfTime(BaseException):
    """The time limit has passed. This is not an Exception, so that the model's own handlers let it through."""

    def __init__(self, frame: FrameType | None) -> None:
        frames = list(walk_stack(frame))
        self.location = innermost(frames)
        self.statement = statement_to_guard(reversed(users_lines(frames)))


@contextmanager
def guarded(settings: Settings, doing: str, importing: bool = False) -> Iterator[None]:
    """Limit the time of the enclosed code, watch it, silence it, and undo what it does to global state.

    `doing` opens the sentence of an error: "importing vit.py", "the forward pass". Random generators are restored
    too, so two guarded passes draw the same numbers unless they are seeded inside.
    """
    subject, seconds = capitalised(doing), settings.time_limit
    try:
        with (
            announced(doing, seconds, importing),
            without_debug_modes(),
            watched(doing, settings.offline, importing),
            _state_restored(),
            silenced(),
            time_limit(seconds),
        ):
            yield
    except OutOfTime as error:
        message = str(out_of_time(doing, settings, error.location))
        if importing and error.statement:
            message += f" Or is it a script? {guard_advice(error.statement)}"
        raise VitspecError(message) from None
    except SystemExit as error:
        raise VitspecError(f"{subject} called sys.exit({error.code!r}){where(error)}. {GUARD_SCRIPTS}") from None
    except (AssertionError, RuntimeError, MemoryError, ValueError) as error:
        # None of these is a fault in the model's mathematics, so none may end as a failed clause.
        if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
            raise OverLimit(
                f"{subject} asks for more memory than this machine can give{where(error)} "
                f"({shorten(one_line(error), 160)}). {SMALLER_MODEL}"
            ) from None
        kernel = GPU_KERNEL.search(str(error))
        if kernel:
            raise NeedsGpu(
                f"{subject} calls a kernel that runs only on a GPU{where(error)} ({kernel[0]}). Give the model a way "
                "for the CPU too, such as F.scaled_dot_product_attention. --vit-device cuda then proves both."
            ) from None
        if FORKED_CUDA.search(str(error)):
            raise VitspecError(
                f"{subject} asks for CUDA{where(error)}, which cannot start in a forked process once its parent has "
                "looked for a GPU. Add --vit-in-process."
            ) from None
        if NO_CUDA.search(str(error)) and not torch.cuda.is_available():
            raise VitspecError(
                f"{subject} asks for CUDA{where(error)}, which this machine lacks ({shorten(one_line(error), 80)}). "
                "Remove the hard-coded .cuda() or device, and make new tensors on the input's device."
            ) from None
        raise


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the enclosed code after some seconds, and resume any outer timer afterwards.

    This is the gentle stop, which leaves the process fit for more work. If it is ignored, a worker's parent ends it.
    """
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[OutOfTime] = []

    def expire(number: int, frame: FrameType | None) -> None:
        raised.append(OutOfTime(frame))
        raise raised[-1]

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
        if raised:  # the model may have caught it, and gone on with part of its work undone
            raise raised[0]


def seed_generators(seed: int) -> None:
    """Seed torch's, NumPy's and Python's generators, since a model may draw from any of them."""
    torch.default_generator.manual_seed(seed % 2**63)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def _state_restored() -> Iterator[None]:
    """Put back the random generators, torch's defaults, the grad mode and the working directory afterwards."""
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    dtype, device, grad = torch.get_default_dtype(), default_device(), torch.is_grad_enabled()
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)
        if default_device() != device:
            # None, because "cpu" would leave a mode installed that slows every operator.
            torch.set_default_device(None if device.type == "cpu" else device)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(grad)
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
