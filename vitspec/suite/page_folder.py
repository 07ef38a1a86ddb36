"""`--vit-html-dir`: a folder with an index and a page for each model, among which the user may keep other files."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitspec.destinations import is_report, remove_report
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.results import Result

_DIGEST = 8  # hexadecimal digits
_LONGEST_STEM = 100  # characters; file systems allow 255 bytes


@dataclass(frozen=True)
class PageFolder:
    path: Path

    @property
    def index(self) -> Path:
        return self.path / "index.html"

    def check(self) -> None:
        """Its user has named only the folder, so no file in it but an earlier report is replaced."""
        if blocking := next((one for one in (self.path, *self.path.parents) if os.path.isfile(one)), None):
            raise VitspecError(f"Cannot write pages into {self.path}, since {blocking} is a file. Name a folder.")
        _check_free(self.index)

    def clear(self) -> None:
        """The page of a model that has left the run must not pass for this run's."""
        for page in (self.index, *self.path.glob(f"*-{'[0-9a-f]' * _DIGEST}.html")):
            remove_report(page)

    def write(self, results: Sequence[Result], flags: Sequence[str]) -> None:
        """The index comes last, so that every link in it leads somewhere."""
        from vitspec.reporting.html import html_index, html_report  # matplotlib takes a second to load

        names = {result.impl: page_name(result.impl) for result in results}
        for result in results:
            _check_free(page := self.path / names[result.impl])
            write_whole(page, html_report([result], flags))
        write_whole(self.index, html_index(results, names))


def page_name(impl: str) -> str:
    """It depends on no other model of the run. The digest parts names that differ only in case or in punctuation."""
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", impl))[-_LONGEST_STEM:].strip("-") or "model"
    return f"{stem}-{hashlib.sha256(os.fsencode(impl)).hexdigest()[:_DIGEST]}.html"


def _check_free(path: Path) -> None:
    if os.path.lexists(path) and not is_report(path):
        raise VitspecError(f"Will not write over {path}, which is no report of vitspec's. Name another folder.")
