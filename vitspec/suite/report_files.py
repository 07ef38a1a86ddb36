"""The files that a run writes. One is there only if this run got to its end, and none replaces the user's own."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from vitspec.compat import discard_junit, warnings_ignored
from vitspec.destinations import Readers, check_report_path, named_files, remove_report
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.reporting.json_report import json_report
from vitspec.results import Result
from vitspec.suite.nodes import Run
from vitspec.suite.page_folder import PageFolder

PAGES = "html-dir"


class ReportFiles:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        """Raises VitspecError if a report would replace something else. Removes the reports of an earlier run."""
        self.config, self.run = config, run
        self.paths = dict(self._paths())
        self.refused = False  # a report was to replace a file that the run read
        self.complete = True
        self._check()
        if folder := self.paths.get(PAGES):
            PageFolder(folder).clear()
        for path in self.paths.values():
            remove_report(path)
        self._readers = Readers(self.paths.values())
        config.add_cleanup(self._readers.close)

    def write(self, results: Sequence[Result]) -> Iterator[str]:
        """Says what became of each. pytest writes the JUnit file itself, later."""
        for kind, path in self.paths.items():
            try:
                self._check_unread(kind, path)
                if kind == "junit":
                    write_whole(path, b"")  # so that the file which pytest fills has the mode of the earlier one
                else:
                    with warnings_ignored():  # matplotlib's, under a repo's `filterwarnings = error`
                        written = self._write(kind, path, results)
                    yield f"Wrote {written}"
            except VitspecError as error:
                self.complete = False
                yield str(error)

    def abandon(self) -> Iterator[str]:
        discard_junit(self.config)
        yield "The run was interrupted, so no report was written." if self.paths else "The run was interrupted."

    def _paths(self) -> Iterator[tuple[str, Path]]:
        folder = self.config.invocation_params.dir
        for kind in ("json", "html", PAGES):
            given = self.config.getoption(f"--vit-{kind}")
            if path := folder / given if given else self.run.plan.project.report_path(kind):
                yield kind, path
        if junit := getattr(self.config.option, "xmlpath", None):
            yield "junit", folder / os.path.expanduser(os.path.expandvars(junit))

    def _check(self) -> None:
        plan, taken = self.run.plan, set()
        inputs = [file for impl in plan.impls for file in named_files(impl, plan.settings(impl))]
        for kind, path in self.paths.items():
            if kind == PAGES:
                PageFolder(path).check()
                path = PageFolder(path).index
            check_report_path(path, inputs)
            if (file := os.path.realpath(path)) in taken and (os.path.isfile(file) or not os.path.exists(path)):
                raise VitspecError(f"Two reports are to be written to {path}. Give each a file of its own.")
            taken.add(file)

    def _check_unread(self, kind: str, path: Path) -> None:
        try:
            self._readers.check_unread(path)
        except VitspecError:
            self.refused = True
            if kind == "junit":
                discard_junit(self.config)
            raise

    def _write(self, kind: str, path: Path, results: Sequence[Result]) -> str:
        """Returns what was written, by the name that the user gave it."""
        shown = self.config.getoption(f"--vit-{kind}") or str(path)
        if kind == PAGES:
            PageFolder(path).write(results, self.run.flags)
            return f"{PageFolder(Path(shown)).index} and a page for each model"
        if kind == "json":
            write_whole(path, json_report(results))
        else:
            from vitspec.reporting.html import html_report  # matplotlib takes a second to load

            write_whole(path, html_report(results, self.run.flags))
        return shown
