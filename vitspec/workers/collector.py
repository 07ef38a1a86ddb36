"""Spare the garbage collector the million objects that importing torch and a model library makes.

It would go through them again and again, and once more at exit, which is over a second of each run. This is only for a
process that does nothing but vitspec's work, since whatever else lives at the time is never collected either.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100

_is_ours = False


@contextmanager
def whole_process() -> Iterator[None]:
    global _is_ours
    before, _is_ours = _is_ours, True
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        _is_ours = before
        if not before:
            gc.unfreeze()


@contextmanager
def importing_for_good() -> Iterator[None]:
    if not (_is_ours and gc.isenabled()):
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        gc.enable()
