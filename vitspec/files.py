"""Read the user's TOML files, and write files whole or not at all."""

import os
from pathlib import Path
from typing import Any
from uuid import uuid4

from vitspec.compat import tomllib
from vitspec.errors import VitspecError, cannot_read


def write_whole(path: Path | str, data: str | bytes) -> None:
    """Replace a file in one step, so that an interrupted run leaves the old one or the new one."""
    path = Path(path)
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a pipe or a device, such as /dev/stdout, must not be replaced
        else:
            _replace(path.resolve(), content)
    except OSError as error:
        raise VitspecError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
