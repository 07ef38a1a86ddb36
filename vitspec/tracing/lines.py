"""Note which of the user's lines run while a model is built or called, with Python's own trace function.

Trace functions run at every call and line, so they are kept from the checks that jaxtyping's import hook would add.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any, no_type_check

from vitspec.compat import SETTING_A_TRACE_IS_CHEAP
from vitspec.locations import is_users

Tracer = Callable[[FrameType, Any, Any], Any]
Dispatch = Callable[..., Any]


@dataclass(frozen=True)
class LineLog:
    """What has run, by file. Instructions tell apart the ways within a line, as in `a if flag else b`."""

    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    instructions: defaultdict[str, set[tuple[int, int]]] | None = None  # each by its line and its offset


_logs: list[LineLog | None] = []
_pausable: set[Tracer] = set()  # the trace functions that are set just now, and serve nobody else


class KindsOfRun:
    """The kinds of run that have been followed. Following one takes about as long as the run, so once is enough."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def is_new(self, kind: object) -> bool:
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new


@contextmanager
def logging_lines(log: LineLog | None) -> Iterator[None]:
    """Collect in `log` what every `followed` stretch inside runs. An outer log gets the lines too. None pauses it."""
    _logs.append(log)
    try:
        yield
    finally:
        _logs.pop()
        if log and _logs and _logs[-1]:
            for file, numbers in log.lines.items():
                _logs[-1].lines[file] |= numbers


@contextmanager
def followed() -> Iterator[None]:
    """Add the user's lines that the enclosed code runs to the open log, if there is one.

    A debugger or a measurement of coverage that is running still gets every event.
    """
    log = _logs[-1] if _logs else None
    if log is None:
        yield
        return
    earlier = sys.gettrace()
    tracer = _tracer(log) if earlier is None else _beside(earlier, _tracer(log))
    if earlier is None and SETTING_A_TRACE_IS_CHEAP:
        _pausable.add(tracer)
    sys.settrace(tracer)
    try:
        yield
    finally:
        _pausable.discard(tracer)
        if sys.gettrace() is tracer:  # or else the model has started a debugger
            sys.settrace(earlier)


@no_type_check
def unfollowed(dispatch: Dispatch) -> Dispatch:
    """Pause the trace function in a dispatch mode, which has none of the user's lines and would take twice as long."""

    @wraps(dispatch)
    def call(self, op, types, args=(), kwargs=None):
        tracer = sys.gettrace()
        if not _pausable or tracer not in _pausable:
            return dispatch(self, op, types, args, kwargs)
        sys.settrace(None)
        try:
            return dispatch(self, op, types, args, kwargs)
        finally:
            sys.settrace(tracer)

    return call


def _tracer(log: LineLog) -> Tracer:
    """Make the function that Python calls for every new frame. It must turn away all but the user's at little cost."""
    by_file: dict[str, Tracer | None] = {}

    @no_type_check
    def on_call(frame: FrameType, event: str, argument: Any) -> Tracer | None:
        file = frame.f_code.co_filename
        if file not in by_file:
            by_file[file] = _noting(log, file) if is_users(file) else None
        tracer = by_file[file]
        if tracer and log.instructions is not None:
            frame.f_trace, frame.f_trace_opcodes = tracer, True
        return tracer

    return on_call


def _noting(log: LineLog, file: str) -> Tracer:
    lines = log.lines[file]

    @no_type_check
    def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
        if event == "line":
            lines.add(frame.f_lineno)
        elif event == "opcode" and log.instructions is not None:
            log.instructions[file].add((frame.f_lineno, frame.f_lasti))
        return on_event

    return on_event


def _beside(earlier: Tracer, ours: Tracer) -> Tracer:
    """Make a trace function that serves two."""

    @no_type_check
    def on_call(frame: FrameType, event: str, argument: Any) -> Tracer | None:
        theirs, own = earlier(frame, event, argument), ours(frame, event, argument)
        if sys.gettrace() is earlier:  # coverage.py's installs itself when it is called
            sys.settrace(on_call)
        if theirs is None or own is None:
            return theirs or own

        @no_type_check
        def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
            own(frame, event, argument)
            if event != "opcode":
                theirs(frame, event, argument)
            return on_event

        return on_event

    return on_call
