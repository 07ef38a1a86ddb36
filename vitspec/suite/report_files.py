"""The files that a run writes. One is there only if this run got to its end, and none replaces the user's own."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from vitspec.compat import discard_junit, warnings_ignored
from vitspec.config.settings import HTML, HTML_DIR, JSON
from vitspec.destinations import Readers, check_report_path, is_report, named_files, remove_report
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.reporting.json_report import json_report
from vitspec.results import Result
from vitspec.suite.nodes import SharedRun

_JUNIT = "junit"  # pytest's own option; each other kind of report goes by the key of its option
_DIGEST = 8  # hexadecimal digits in the name of a model's page
_LONGEST_STEM = 100  # characters; file systems allow 255 bytes


@dataclass(frozen=True)
class _Report:
    kind: str
    path: Path
    shown: str  # the path as the user gave it


class ReportFiles:
    def __init__(self, config: pytest.Config, run: SharedRun) -> None:
        """Raise VitspecError if a report would replace something else, and remove the reports of an earlier run."""
        self.config, self.run = config, run
        self.reports = self._asked_for()
        self.refused = False  # a report was to replace a file that the run read
        self.complete = True
        self._check_paths()
        for report in self.reports:
            if report.kind == HTML_DIR.key:
                PageFolder(report.path).clear()
            remove_report(report.path)
        self._readers = Readers([report.path for report in self.reports])
        config.add_cleanup(self._readers.close)

    def write(self, results: Sequence[Result]) -> list[str]:
        """Write the reports, and say what became of each. pytest writes the JUnit file itself, later."""
        remarks = []
        for report in self.reports:
            try:
                self._check_unread(report)
                if report.kind == _JUNIT:
                    write_whole(report.path, b"")  # so that the file which pytest fills has the mode of the earlier one
                else:
                    with warnings_ignored():  # matplotlib's, under a repo's `filterwarnings = error`
                        remarks.append(f"Wrote {self._write(report, results)}")
            except VitspecError as error:
                self.complete = False
                remarks.append(str(error))
        return remarks

    def abandon(self) -> str:
        """Keep an interrupted run from writing any report, and say so."""
        discard_junit(self.config)
        return "The run was interrupted, so no report was written." if self.reports else "The run was interrupted."

    def _asked_for(self) -> list[_Report]:
        folder = self.config.invocation_params.dir
        reports = []
        for option in (JSON, HTML, HTML_DIR):
            typed = self.config.getoption(option.pytest_flag)
            in_project = self.run.plan.project.report_path(option.key)
            if typed:
                reports.append(_Report(option.key, folder / typed, typed))
            elif in_project:
                reports.append(_Report(option.key, in_project, str(in_project)))
        junit = getattr(self.config.option, "xmlpath", None)
        if junit:
            reports.append(_Report(_JUNIT, folder / os.path.expanduser(os.path.expandvars(junit)), junit))
        return reports

    def _check_paths(self) -> None:
        inputs: list[Path] = []
        for impl in self.run.plan.impls:
            inputs += named_files(impl, self.run.plan.settings(impl))
        taken = set()
        for report in self.reports:
            path = report.path
            if report.kind == HTML_DIR.key:
                PageFolder(path).check()
                path = PageFolder(path).index
            check_report_path(path, inputs)
            file = os.path.realpath(path)
            is_device = os.path.exists(path) and not os.path.isfile(file)  # /dev/stdout can take several
            if file in taken and not is_device:
                raise VitspecError(f"Two reports are to be written to {path}. Give each a file of its own.")
            taken.add(file)

    def _check_unread(self, report: _Report) -> None:
        try:
            self._readers.check_unread(report.path)
        except VitspecError:
            self.refused = True
            if report.kind == _JUNIT:
                discard_junit(self.config)
            raise

    def _write(self, report: _Report, results: Sequence[Result]) -> str:
        """Write one report, and return what to call it."""
        if report.kind == HTML_DIR.key:
            PageFolder(report.path).write(results, self.run.flags)
            return f"{PageFolder(Path(report.shown)).index} and a page for each model"
        if report.kind == JSON.key:
            write_whole(report.path, json_report(results))
        else:
            from vitspec.reporting.html import html_report  # matplotlib takes a second to load

            write_whole(report.path, html_report(results, self.run.flags))
        return report.shown


@dataclass(frozen=True)
class PageFolder:
    """The folder of `--vit-html-dir`: an index and a page for each model, among which the user may keep other files."""

    path: Path

    @property
    def index(self) -> Path:
        return self.path / "index.html"

    def check(self) -> None:
        """Raise VitspecError unless pages can go here. The user named only the folder, so no file of theirs may go."""
        for path in (self.path, *self.path.parents):
            if os.path.isfile(path):
                raise VitspecError(f"Cannot write pages into {self.path}, since {path} is a file. Name a folder.")
        _check_free(self.index)

    def clear(self) -> None:
        """Remove the pages of an earlier run, so that that of a model which has left cannot pass for this run's."""
        for page in (self.index, *self.path.glob(f"*-{'[0-9a-f]' * _DIGEST}.html")):
            remove_report(page)

    def write(self, results: Sequence[Result], flags: Sequence[str]) -> None:
        """Write each model's page, and then the index, so that every link in it leads somewhere."""
        from vitspec.reporting.html import html_index, html_report  # matplotlib takes a second to load

        names = {result.impl: page_name(result.impl) for result in results}
        for result in results:
            page = self.path / names[result.impl]
            _check_free(page)
            write_whole(page, html_report([result], flags))
        write_whole(self.index, html_index(results, names))


def page_name(impl: str) -> str:
    """Name the page of a model, whichever others the run has.

    The digest keeps apart names that differ only in case or in punctuation.
    """
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", impl))[-_LONGEST_STEM:].strip("-") or "model"
    return f"{stem}-{hashlib.sha256(os.fsencode(impl)).hexdigest()[:_DIGEST]}.html"


def _check_free(path: Path) -> None:
    if os.path.lexists(path) and not is_report(path):
        raise VitspecError(f"Will not write over {path}, which is no report of vitspec's. Name another folder.")
