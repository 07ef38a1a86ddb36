"""Refuse to write a report or a checkpoint over anything of the user's that is not an earlier one."""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.files import remove_until_written

_PROJECT_FILES = {
    "a source file": ".py .pyi .pyx .ipynb .c .cc .cpp .cu .h .sh",
    "a file of settings": ".toml .ini .cfg .yaml .yml",
    "a lock file": ".lock",
}
_CHECKPOINT_SUFFIXES = ".safetensors .pt .pth .ckpt .bin .npy .npz .onnx .pkl .h5"
_RESERVED = ("pyproject.toml", "vitspec.lock")  # the next run would read these, even if this one found none
_HUB_FILES = ("config.json", "model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*")
_REPORT = re.compile(
    rb'\A\s*\{\s*("format": \d+,\s*)?"(results|equivalent)":|<title>vitspec: |\A<\?xml [^>]*>\s*<testsuites'
)
_HEAD_BYTES = 1024


def named_files(impl: str, settings: Settings) -> Iterator[Path]:
    """Yield the files that a model's name and arguments point to. Only `Readers` can tell what else it reads."""
    if impl.startswith("hf:"):
        folder = Path(os.path.expanduser(impl.removeprefix("hf:")))
        for pattern in _HUB_FILES:
            yield from folder.glob(pattern)
    yield from map(Path, _texts([settings.arguments, settings.weights]))


def check_checkpoint_path(path: Path, inputs: Iterable[Path]) -> None:
    """Raise VitspecError if a checkpoint at `path` would replace a file of the project or one of the `inputs`."""
    _check_kind(path, _PROJECT_FILES)
    _check_unnamed(path, inputs)


def is_checkpoint_name(path: Path) -> bool:
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES.split()


def check_report_path(path: Path, inputs: Iterable[Path]) -> None:
    """Raise VitspecError if a report at `path` would replace a file of the project, an input or a binary file."""
    if is_report(path):
        return
    if os.path.isfile(path) or path.name in _RESERVED:
        _check_kind(path, _PROJECT_FILES | {"a checkpoint": _CHECKPOINT_SUFFIXES})
        _check_unnamed(path, inputs)
        if b"\0" in _head(path):
            raise _refusal(path, "a binary file, such as a checkpoint")


def is_report(path: Path) -> bool:
    """Tell whether a file is the JSON, HTML or JUnit report of an earlier run."""
    return bool(_REPORT.search(_head(path)))


def remove_report(path: Path) -> None:
    """Remove the report of an earlier run, so that it cannot pass for this one's. Leave any other file."""
    if is_report(path):
        with suppress(OSError):  # it cannot be written then either, which is told at the end
            remove_until_written(path)


class Readers:
    """Notices when any process reads one of these files, as a model's own code may, even from C. It needs Linux."""

    _ACCESS_OR_OPEN = 0x01 | 0x20  # inotify's IN_ACCESS and IN_OPEN
    _EVENT = struct.Struct("iIII")  # the watch comes first; an event on a file has no name after it

    def __init__(self, paths: Iterable[Path]) -> None:
        self._watches: dict[Path, int] = {}
        self._read: set[int] = set()
        self._events = -1
        files = [path for path in paths if os.path.isfile(path)]
        if files and sys.platform == "linux":
            libc = ctypes.CDLL(None)
            self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            for path in files:
                self._watches[path] = libc.inotify_add_watch(self._events, os.fsencode(path), self._ACCESS_OR_OPEN)

    def check_unread(self, path: Path) -> None:
        """Raise VitspecError if the file has been read since the watch began."""
        with suppress(BlockingIOError):
            while self._events >= 0:
                events = self._EVENT.iter_unpack(os.read(self._events, 256 * self._EVENT.size))
                for watch, mask, *_ in events:
                    if mask & self._ACCESS_OR_OPEN:
                        self._read.add(watch)
        if self._watches.get(path) in self._read:
            raise _refusal(path, "a file that was read during this run")

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
            self._events = -1


def _check_kind(path: Path, kinds: Mapping[str, str]) -> None:
    """Refuse a path whose suffix is of one of these kinds. A write follows a link, so its target counts too."""
    suffixes = {path.suffix.lower(), Path(os.path.realpath(path)).suffix.lower()}
    for kind, endings in kinds.items():
        if not suffixes.isdisjoint(endings.split()):
            raise _refusal(path, kind)


def _check_unnamed(path: Path, inputs: Iterable[Path]) -> None:
    for file in inputs:
        with suppress(OSError, ValueError):  # one of the two is no file, or no file's name
            if path.samefile(file):
                raise _refusal(path, "a file that this run reads")


def _refusal(path: Path, what: str) -> VitspecError:
    return VitspecError(f"Will not write over {path}, which is {what}. Name another file for the output.")


def _head(path: Path) -> bytes:
    if os.path.isfile(path):  # reading a pipe would wait
        with suppress(OSError), path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    return b""


def _texts(value: Any) -> Iterator[str]:
    """Yield every string in nested tables and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
