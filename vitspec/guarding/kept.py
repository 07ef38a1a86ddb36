"""Keep the files that were there before the run: foresee which changes would lose one, and undo a truncation."""

import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitspec.guarding.made import note_linked, note_made, was_linked, was_made
from vitspec.locations import Stack, shown_path

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
OVERWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

# These lead to the open files of whichever process asks, or to the kernel's settings.
_NO_FILES = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/|/sys/")
_NAMES_A_CACHE = re.compile(r".+_HOME|.*CACHE(_DIR|_PATH)?|.*(CONFIG|EXTENSIONS)_?DIR")  # HF_HOME, TRITON_CACHE_DIR
_HEAD_BYTES = 4096  # a file that is no shorter, and starts as it did, has only grown
_MOST_COPIED_BYTES = 16 * 2**20  # of a file that is appended to, which may be copied for every forward pass


@dataclass(frozen=True)
class Loss:
    """A change that would lose a file of the user's."""

    verb: str  # "overwrite", "rename" or "remove"
    path: str

    def in_words(self) -> str:
        return f"would {self.verb} {shown_path(self.path)}"


@dataclass(frozen=True)
class FileKeeper:
    """Judges changes to the file system before they are made.

    Each method that is named for a change takes its absolute paths, and returns what it would lose. If that is
    nothing, the method notes any new file as the run's own, so that it can be written again.
    """

    project: str  # the working directory
    is_librarys_choice: Callable[[str], bool]  # whether a library chose this path itself, and was not given it
    new_paths: list[str]  # to which each new file and folder is added

    def opening(self, path: str, flags: int) -> Loss | None:
        """Judge the opening of a file with the flags of `os.open`. Appending loses nothing."""
        if _NO_FILES.match(path):
            return None
        file = os.path.realpath(path)
        if not os.path.exists(file):
            if flags & os.O_CREAT:
                self.creating(file)
            return None
        writes_in_place = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
        truncates = flags & os.O_TRUNC
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL  # so the call fails by itself
        if (writes_in_place or truncates) and not must_be_new and self.keeps_data(file):
            return Loss("overwrite", file)
        return None

    def creating(self, path: str) -> None:
        """Note a new file, folder or link, which takes the place of nothing."""
        entry = _directory_entry(path)
        if not os.path.lexists(entry):
            note_made(entry)
            self.new_paths.append(entry)

    def linking(self, source: str, target: str) -> None:
        """Note a hard link. Its name is the run's, but the data that it leads to may be the user's."""
        if not _NO_FILES.match(source) and not was_made(os.path.realpath(source)):
            note_linked(source)
        self.creating(target)

    def removing(self, path: str) -> Loss | None:
        entry = _directory_entry(path)
        if self.keeps(entry):
            return Loss("remove", entry)
        return None

    def renaming(self, source: str, target: str) -> Loss | None:
        source = _directory_entry(source)
        target = _directory_entry(target)
        if not was_made(source) and any(self.keeps(file) for file in _files_at(source)):
            return Loss("rename", source)
        if self.keeps(target):
            return Loss("overwrite", target)
        self.creating(target)
        return None

    def keeps_data(self, file: str) -> bool:
        """Tell whether what a file holds must stay as it is, even if the run made this name for it."""
        return self.keeps(file) or was_linked(file)

    def keeps(self, path: str) -> bool:
        """Tell whether there is a file or a link at the path that must stay as it is.

        All must, apart from what the run has made, what tools derive and remake, and the caches and locks of libraries.
        """
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        file = Path(path)
        if _is_derived(file) or was_made(path):
            return False
        if _leads_to_device(path):  # CUDA removes and remakes its links in /dev/char each time that it starts
            return False
        is_scratch = any(self._lies_in(folder, file) for folder in _scratch_folders(file))
        is_lock = status.st_size == 0
        if self._lies_in(_user_cache(), file) or ((is_scratch or is_lock) and self.is_librarys_choice(path)):
            note_made(path)  # a worker's parent judges the same call, and has other environment variables
            return False
        return True

    def _lies_in(self, folder: str, file: Path) -> bool:
        """Tell whether a file lies in a cache or a temporary folder. A project that lies in one keeps its own files."""
        folder = os.path.realpath(folder)
        if Path(self.project).is_relative_to(folder) and file.is_relative_to(self.project):
            return False
        return file.is_relative_to(folder)


def _directory_entry(path: str) -> str:
    """Follow all links in a path but the last, since renaming or removing a link acts on the link itself."""
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _files_at(path: str) -> Iterator[str]:
    """Yield the path and, if it is a folder, every file below it."""
    yield path
    if not os.path.islink(path):
        for folder, _, names in os.walk(path):
            for name in names:
                yield os.path.join(folder, name)


def _is_derived(file: Path) -> bool:
    # Python writes bytecode as it imports, and git refreshes its index even for `git describe`.
    return file.suffix == ".pyc" or "__pycache__" in file.parts or file.parts[-2:] == (".git", "index")


def _leads_to_device(path: str) -> bool:
    try:
        return stat.S_ISCHR(os.stat(path).st_mode)
    except OSError:  # `Path.is_char_device` would raise for a link into a folder that is closed to us
        return False


def _user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def _scratch_folders(file: Path) -> Iterator[str]:
    """Yield the folders in which libraries keep files of their own. People keep checkpoints in some of these too."""
    yield from (tempfile.gettempdir(), "/dev/shm", os.path.expanduser("~/Library/Caches"))
    for variable, value in os.environ.items():
        if value and (_NAMES_A_CACHE.fullmatch(variable) or variable == "LOCALAPPDATA"):
            yield os.path.expanduser(value)
    home = Path(os.path.realpath(os.path.expanduser("~")))
    for folder in file.parents:
        is_hidden_at_home = folder.parent == home and folder.name.startswith(".")
        # The system's or an environment's. Importing matplotlib may refresh the list of fonts in one.
        is_cache = folder.parts[-2:] == ("var", "cache") or os.path.exists(folder / "CACHEDIR.TAG")
        if is_hidden_at_home or is_cache:
            yield str(folder)


@dataclass(frozen=True)
class _Backup:
    content: bytes
    lines: Stack  # which opened the file


class AppendedFiles:
    """The user's files that one step has opened for appending, as they were then.

    Such a file can still be emptied by `file.truncate()`. Python tells no hook of that call, so it is undone later.
    """

    def __init__(self) -> None:
        self._backups: dict[str, _Backup] = {}

    def remember(self, path: str, lines: Stack) -> None:
        with suppress(OSError):  # it may be writable and not readable
            if path not in self._backups and os.path.getsize(path) <= _MOST_COPIED_BYTES:
                with open(path, "rb") as file:
                    self._backups[path] = _Backup(file.read(), lines)

    def restore(self) -> list[tuple[str, Stack]]:
        """Put back each file that has lost content. Return those files, each with the lines that opened it."""
        restored = []
        for path, backup in self._backups.items():
            if os.path.isfile(path) and not _has_only_grown(path, backup.content):
                # An outer watch lets nothing but appending through, and takes no backup for `os.open`.
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                    file.truncate(0)
                    file.write(backup.content)
                restored.append((path, backup.lines))
        return restored


def _has_only_grown(path: str, before: bytes) -> bool:
    with open(path, "rb") as file:
        return os.path.getsize(path) >= len(before) and file.read(_HEAD_BYTES).startswith(before[:_HEAD_BYTES])
