"""Tell a Git LFS pointer from the file that it stands for, since every reader would call it damaged."""

import os
from pathlib import Path

from vitspec.errors import VitspecError, cannot_read

_LARGEST = 1024  # bytes, by the specification of Git LFS
_OPENING = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    """Raise VitspecError if `path` is a pointer. A path that is no file is left for its reader to report."""
    if not os.path.isfile(path) or path.stat().st_size > _LARGEST:
        return
    try:
        content = path.read_bytes()
    except OSError as error:
        raise cannot_read(path, error) from error
    if content.startswith(_OPENING):
        raise VitspecError(
            f"{path} is a Git LFS pointer: the file that it stands for was never downloaded. Run `git lfs pull` in "
            "its repository. In GitHub Actions, give actions/checkout the option `lfs: true`."
        )
