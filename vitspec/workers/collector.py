"""Spare the garbage collector the million objects that importing torch and a model library makes.

It would go through them again and again, and once more at exit, which is over a second of each run. This is only for a
process that does nothing but vitspec's work, since whatever else lives at the time is never collected either.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100  # an import of fewer is not worth freezing all that lives

_is_ours = False  # whether this process does nothing but vitspec's work


@contextmanager
def whole_process() -> Iterator[None]:
    """Declare that the enclosed code is all that this process does, so that its objects may be frozen."""
    global _is_ours
    was_ours = _is_ours
    _is_ours = True
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        _is_ours = was_ours
        if not was_ours:
            gc.unfreeze()


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Pause the collector during the enclosed imports and, if they were large, exempt their objects from it."""
    if not (_is_ours and gc.isenabled()):
        yield
        return
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before + _MANY_MODULES:
            gc.freeze()
        gc.enable()
