"""Walk a project's folders for its source files, leaving out tests, builds and environments."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from vitspec.implementations.finding.notebook import cells

# Of one file. A notebook holds its outputs too; parsing Python takes hundreds of bytes for each that is read.
MOST_BYTES = {".py": 5_000_000, cells.SUFFIX: 100_000_000}

_NOT_SOURCE = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|build|dist|tests?|test_.*|conftest\.py|setup\.py"
)
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def source_files(root: Path) -> Iterator[Path]:
    """Yield the files to read, in order, and the folders that cannot be listed. A link to a folder is not followed."""
    pending = [root]
    while pending:
        folder = pending.pop()
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            yield folder
            continue
        if folder != root and any(marker in names for marker in _ENVIRONMENT):
            continue
        folders = []
        for name in names:
            path = os.path.join(folder, name)
            if _NOT_SOURCE.fullmatch(name):
                continue
            if os.path.isdir(path) and not os.path.islink(path):
                folders.append(Path(path))
            elif name.endswith(tuple(MOST_BYTES)) and os.path.isfile(path):
                yield Path(path)
        pending += reversed(folders)
