"""Gather the results of a run, from however many workers, and write every report from them."""

import base64
import os
import pickle
import sys
import warnings
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import pytest
from rich.console import RenderableType

from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.reporting import github, terminal
from vitspec.reporting.json_report import json_report
from vitspec.reporting.narrative import is_blocking
from vitspec.results import Result
from vitspec.suite.examiner import not_examined
from vitspec.suite.nodes import ClauseItem, Run, impl_of

_JUDGED = ("passed", "failed", "warned", "waived")
_MISSED = "The run stopped first, or the tests were skipped."
_LOG_WIDTH = 160  # a log has no width, and pytest's 80 columns would cut the reasons in a sweep's table short


def attach(report: pytest.TestReport, item: ClauseItem) -> None:
    """Put a test's outcome on its report, as the plain values that xdist can carry between processes."""
    vars(report)["vitspec_status"] = item.status
    if item.examined is not None:
        vars(report)["vitspec_result"] = base64.b64encode(pickle.dumps(item.examined)).decode()


class Reporter:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        self.config = config
        self.run = run
        self.tests: dict[str, str] = {}  # the selected tests' ids, in order, each with its implementation
        self.received: dict[str, Result] = {}
        self.remarks: list[str] = []

    @property
    def results(self) -> list[Result]:
        impls = dict.fromkeys(self.tests.values())
        return [self.received.get(impl) or not_examined(impl, _MISSED) for impl in impls]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._select(ids)

    def _select(self, ids: Iterable[str]) -> None:
        self.tests = {id: impl for id in ids if (impl := impl_of(id)) is not None}
        if self.tests and (reporter := self._terminal()):
            reporter.showfspath = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        impl = self.tests.get(report.nodeid)
        if impl is None or impl in self.received:
            return
        if packed := vars(report).pop("vitspec_result", None):
            self.received[impl] = pickle.loads(base64.b64decode(packed))
        elif report.failed:  # the model killed its worker, or another plugin stopped the test
            crash = getattr(report.longrepr, "reprcrash", None)
            self.received[impl] = not_examined(impl, crash.message if crash else report.longreprtext)
        else:
            return
        total = len(set(self.tests.values()))
        if total > 1 and (reporter := self._terminal()):
            reporter.write_line(self._render(terminal.progress(self.received[impl], len(self.received), total)))
            reporter.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Count clauses by their own statuses. A model's line of progress stands in for its row of dots."""
        status = getattr(report, "vitspec_status", "")
        if report.nodeid not in self.tests or not (status or report.failed):
            return None
        word = (status or "error").upper() if self.config.get_verbosity() > 0 else ""
        return "failed" if report.failed else status, "", word

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR:  # a `-k` that pytest cannot parse
            return
        results = self.results
        if missed := len(results) - len(self.received):
            self.remarks.append(f"Not examined: {missed} of {len(results)} models. {_MISSED}")
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            families = ", ".join(dict.fromkeys(id.partition(".")[0] for id in CLAUSES))
            self.remarks.append(f"No clause is selected, so nothing has passed. The families are {families}.")
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = self._exit_code(results)
        for kind in ("json", "html"):
            try:
                self._write(kind, results)
            except VitspecError as error:
                self.remarks.append(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _exit_code(self, results: Sequence[Result]) -> pytest.ExitCode:
        """pytest is content when no test failed, even if none ran or another plugin excused them."""
        checks = [check for result in results for check in result.checks]
        if any(result.error is not None for result in results) or any(map(is_blocking, checks)):
            return pytest.ExitCode.TESTS_FAILED
        if results and not any(check.status in _JUDGED for check in checks):
            self.remarks.append("None of the selected clauses could be judged, so nothing has passed.")
            return pytest.ExitCode.NO_TESTS_COLLECTED
        return pytest.ExitCode.OK

    def _write(self, kind: str, results: Sequence[Result]) -> None:
        given = self.config.getoption(f"--vit-{kind}")
        path = self.config.invocation_params.dir / given if given else self.run.plan.project.report_path(kind)
        if path is None:
            return
        write_whole(path, json_report(results) if kind == "json" else self._page(results))
        self.remarks.append(f"Wrote {given or path}")

    def _page(self, results: Sequence[Result]) -> str:
        with warnings.catch_warnings(action="ignore"):  # matplotlib's, under a repo's `filterwarnings = error`
            from vitspec.reporting.html import html_report  # matplotlib takes a second to load

            return html_report(results, self.run.flags)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        # pytest would list each failure twice more, with no cause first. They still count in its last line.
        stats = terminalreporter.stats
        failed = stats.pop("failed", [])
        stats["failed"] = [report for report in failed if report.nodeid not in self.tests]
        try:
            yield
        finally:
            stats["failed"] = failed
            if not failed:
                del stats["failed"]

        # Models that an interrupted sweep never reached are only counted, so that they do not bury the others.
        if results := [result for result in self.results if result.impl in self.received]:
            terminalreporter.write_sep("=", "vitspec")
            text = self._render(terminal.summary(results, self.run.flags))
            # Line by line, since pytest escapes all of a text, its line ends too, if one character cannot be encoded.
            for line in (self._for_github(text, results) if _on_github() else text).split("\n"):
                terminalreporter.write_line(line)
        for remark in self.remarks:
            terminalreporter.write_line(remark)

    def _for_github(self, text: str, results: Sequence[Result]) -> str:
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as summary:
                summary.write(github.step_summary(results, self.run.flags))
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", "."))
        return "\n".join([*github.annotations(results, workspace, self.run.flags), github.without_commands(text)])

    def _terminal(self) -> pytest.TerminalReporter | None:
        return self.config.pluginmanager.get_plugin("terminalreporter")

    def _render(self, renderable: RenderableType) -> str:
        writer = self.config.get_terminal_writer()
        width = writer.fullwidth if sys.stdout.isatty() else max(writer.fullwidth, _LOG_WIDTH)
        return terminal.render(renderable, width, writer.hasmarkup)


def _on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"
