"""Read the user's TOML files, and write files whole or not at all."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from vitspec.compat import tomllib
from vitspec.errors import VitspecError, cannot_read

_removed: dict[Path, os.stat_result] = {}  # the earlier reports that this process has removed, and may write again


def write_whole(path: Path | str, data: str | bytes) -> None:
    """Replace a file in one step, so that an interrupted run leaves the old one or the new one.

    The file keeps its mode and, where that is allowed, its owner. A symbolic link stays, and its target is replaced.
    """
    path = Path(path)
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a pipe or a device, such as /dev/stdout, must not be replaced
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise VitspecError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.part")
    try:
        before: os.stat_result | None = path.stat()
    except FileNotFoundError:
        before = _removed.get(path)
    try:
        with draft.open("xb") as file:
            if before is not None:  # first, so that nobody else can read a private file's draft
                _copy_rights(before, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_rights(status: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    with suppress(PermissionError):  # some mounts have one mode for all files
        path.chmod(stat.S_IMODE(status.st_mode))


def remove_until_written(path: Path) -> None:
    """Remove a file, or the target of a link. If `write_whole` writes it again, it has the mode that it had."""
    file = Path(os.path.realpath(path))
    _removed[file] = file.stat()
    file.unlink()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise cannot_read(path, error) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise VitspecError(f"{path} is not UTF-8 (at line {line}). Save it as UTF-8, as TOML requires.") from error
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # tomllib gives no line for a file that was cut short.
        reason = str(error).replace("at end of document", f"at line {len(text.splitlines())}, the end of the file")
        raise VitspecError(f"{path} is not valid TOML: {reason}.") from error
