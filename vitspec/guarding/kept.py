"""Decide whether a change to the file system would lose a file that was there before the run."""

import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from vitspec.guarding.made import note_linked, note_made, was_linked, was_made
from vitspec.locations import shown_path

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
OVERWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

# These lead to the open files of whichever process asks, or to the kernel's settings.
_NO_FILES = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/|/sys/")
_NAMES_A_CACHE = re.compile(r".+_HOME|.*CACHE(_DIR|_PATH)?|.*(CONFIG|EXTENSIONS)_?DIR")  # HF_HOME, TRITON_CACHE_DIR


@dataclass(frozen=True)
class Loss:
    verb: str  # "overwrite", "rename" or "remove"
    path: str

    def in_words(self) -> str:
        return f"would {self.verb} {shown_path(self.path)}"


@dataclass(frozen=True)
class Keeper:
    """Each method takes the absolute paths of a change that is about to be made, and returns what it would lose.

    If that is nothing, the method notes any new file as the run's own.
    """

    project: str  # the working directory
    is_librarys_choice: Callable[[str], bool]  # whether a library chose this path itself, and was not given it
    new: list[str]  # to which each new file and folder is added

    def opening(self, path: str, flags: int) -> Loss | None:
        if _NO_FILES.match(path):
            return None
        file = os.path.realpath(path)
        if not os.path.exists(file):
            if flags & os.O_CREAT:
                self.creating(file)
            return None
        writes_in_place = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        if (writes_in_place or flags & os.O_TRUNC) and not must_be_new and self.keeps_data(file):
            return Loss("overwrite", file)
        return None

    def creating(self, path: str) -> None:
        """For a new file, a folder or a link, which takes the place of nothing."""
        if not os.path.lexists(entry := _entry(path)):
            note_made(entry)
            self.new.append(entry)

    def linking(self, source: str, target: str) -> None:
        """For a hard link."""
        if not _NO_FILES.match(source) and not was_made(os.path.realpath(source)):
            note_linked(source)
        self.creating(target)

    def removing(self, path: str) -> Loss | None:
        entry = _entry(path)
        return Loss("remove", entry) if self.keeps(entry) else None

    def renaming(self, source: str, target: str) -> Loss | None:
        source, target = _entry(source), _entry(target)
        if not was_made(source) and any(map(self.keeps, _files_at(source))):
            return Loss("rename", source)
        if self.keeps(target):
            return Loss("overwrite", target)
        self.creating(target)
        return None

    def keeps_data(self, file: str) -> bool:
        """Whether what the file holds must stay as it is, even if the run made this name for it."""
        return self.keeps(file) or was_linked(file)

    def keeps(self, path: str) -> bool:
        """Whether there is a file or a link at the path, and it must stay as it is."""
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
        """A project that itself lies in a cache or a temporary folder keeps its files."""
        folder = os.path.realpath(folder)
        if Path(self.project).is_relative_to(folder) and file.is_relative_to(self.project):
            return False
        return file.is_relative_to(folder)


def _entry(path: str) -> str:
    """The path with all links followed but the last, since renaming or removing a link acts on the link itself."""
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _files_at(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        for folder, _, names in os.walk(path):
            for name in names:
                yield os.path.join(folder, name)


def _is_derived(file: Path) -> bool:
    """Python writes bytecode as it imports, and git refreshes its index even for `git describe`."""
    return file.suffix == ".pyc" or "__pycache__" in file.parts or file.parts[-2:] == (".git", "index")


def _leads_to_device(path: str) -> bool:
    try:
        return stat.S_ISCHR(os.stat(path).st_mode)
    except OSError:  # `Path.is_char_device` would raise for a link into a folder that is closed to us
        return False


def _user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def _scratch_folders(file: Path) -> Iterator[str]:
    """Where libraries keep files of their own. People keep checkpoints in some of these too."""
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
