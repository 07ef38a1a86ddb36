"""Gather the results of a run, from however many workers, and write every report from them."""

import base64
import os
import pickle
import sys
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest.terminal import TerminalReporter
from rich.console import RenderableType

from vitspec.reporting import github, terminal
from vitspec.results import Result
from vitspec.suite.examiner import not_examined
from vitspec.suite.ledger import ClauseLedger
from vitspec.suite.nodes import ClauseItem, SharedRun, clause_of, impl_of
from vitspec.suite.report_files import ReportFiles
from vitspec.workers.progress import is_terminal

OWED = "vitspec_owed"  # in what a worker of xdist's hands back
_LOG_WIDTH = 160  # a log has no width, and pytest's 80 columns would cut the reasons in a sweep's table short


def attach(report: pytest.TestReport, item: ClauseItem) -> None:
    """Put a test's outcome on its report, as the plain values that xdist can carry between processes."""
    vars(report)["vitspec_status"] = item.status
    if item.examined is not None:
        vars(report)["vitspec_result"] = base64.b64encode(pickle.dumps(item.examined)).decode()


def _result_on(report: pytest.TestReport, impl: str) -> Result | None:
    """Take a model's result off the report of the test that examined it, or that failed before it could."""
    packed = vars(report).pop("vitspec_result", None)
    if packed:
        return pickle.loads(base64.b64decode(packed))
    if report.failed:  # the model killed xdist's worker, or another plugin stopped the test
        crash = getattr(report.longrepr, "reprcrash", None)
        return not_examined(impl, crash.message if crash else report.longreprtext)
    return None


class Reporter:
    """The plugin that answers for the verdicts, in the one process that hears of every test."""

    def __init__(self, config: pytest.Config, run: SharedRun) -> None:
        self.config, self.run = config, run
        self.files, self.ledger = ReportFiles(config, run), ClauseLedger()
        self.tests: dict[str, str] = {}  # the selected tests' ids, in order, each with its implementation
        self.remarks: list[str] = []
        self.interrupted = self.passed = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)
        # Nothing is captured just now. During a test, the descriptor itself leads into a file of pytest's.
        if self.tests and self._terminal() and is_terminal(sys.stdout):
            self.run.terminal = open(os.dup(sys.stdout.fileno()), "w", encoding="ascii")  # noqa: SIM115
            self.config.add_cleanup(self.run.terminal.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.ledger.owed = getattr(node, "workeroutput", {}).get(OWED, self.ledger.owed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._select(ids)
        if self.ledger.owed is None:  # until a worker ends, and tells what was dropped too
            self.ledger.owed = {}
            for nodeid, impl in self.tests.items():
                self.ledger.owed.setdefault(impl, {})[clause_of(nodeid)] = None

    def _select(self, nodeids: Iterable[str]) -> None:
        self.tests = {}
        for nodeid in nodeids:
            impl = impl_of(nodeid)
            if impl is not None:
                self.tests[nodeid] = impl
        reporter = self._terminal()
        if self.tests and reporter:
            reporter.showfspath = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        impl = self.tests.get(report.nodeid)
        if impl is None:
            return
        if report.skipped and not getattr(report, "vitspec_status", ""):
            why = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "xfail"
            reason = f"a conftest or a plugin skipped them ({why})"
            self.ledger.skipped.setdefault(impl, {})[clause_of(report.nodeid)] = reason
        if impl in self.ledger.received:
            return
        result = _result_on(report, impl)
        if result is not None:
            self.ledger.received[impl] = result
            self._show_progress(result)

    def _show_progress(self, result: Result) -> None:
        total, reporter = len(set(self.tests.values())), self._terminal()
        if total > 1 and reporter:
            reporter.write_line(self._render(terminal.progress(result, len(self.ledger.received), total)))
            reporter.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Count clauses by their own statuses. A model's line of progress stands in for its row of dots."""
        status = getattr(report, "vitspec_status", "")
        if report.nodeid not in self.tests or not (status or report.failed):
            return None
        if report.failed and status not in ("failed", "unverified"):
            status = "error"  # the model's, or that of another plugin around the test
        return status, "", status.upper() if self.config.get_verbosity() > 0 else ""

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # xdist stops `-x` with a subclass

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        if session.exitstatus != pytest.ExitCode.USAGE_ERROR:  # a `-k` that pytest cannot parse
            session.exitstatus = self._conclude(session.exitstatus)
        code = session.exitstatus
        try:
            yield
        finally:
            session.exitstatus = session.exitstatus or code  # a conftest may turn "no tests ran" into 0
            self.passed = code == pytest.ExitCode.OK

    def _conclude(self, code: int) -> int:
        """Write the reports, and turn pytest's exit code into the run's."""
        self.remarks += self.ledger.remarks()
        if self.interrupted:
            self.remarks.append(self.files.abandon())
        else:
            self.remarks += self.files.write(self.ledger.results)
        if self.files.refused:
            return pytest.ExitCode.USAGE_ERROR
        code = code or self.ledger.exit_code()
        if code == pytest.ExitCode.OK and not self.files.complete:
            return pytest.ExitCode.USAGE_ERROR
        return code

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> Generator[None]:
        # pytest would list each failure twice more, with no cause first. They still count in its last line.
        stats = terminalreporter.stats
        listed: dict[str, list[Any]] = {kind: stats[kind] for kind in ("failed", "error") if kind in stats}
        for kind, reports in listed.items():
            stats[kind] = [report for report in reports if report.nodeid not in self.tests]
        try:
            yield
        finally:
            stats.update(listed)

        # Models that an interrupted sweep never reached are only counted, so that they do not bury the others.
        results = [result for result in self.ledger.results if result.impl in self.ledger.received]
        if results:
            terminalreporter.write_sep("=", "vitspec")
            text = self._render(terminal.summary(results, self.run.flags, self.config.get_verbosity() > 0))
            if os.environ.get("GITHUB_ACTIONS") == "true":
                text = self._for_github(text, results)
            # Line by line, since pytest escapes all of a text, its line ends too, if one character cannot be encoded.
            for line in text.split("\n"):
                terminalreporter.write_line(line)
        for remark in self.remarks:
            terminalreporter.write_line(remark)

    def _for_github(self, text: str, results: Sequence[Result]) -> str:
        """Add to the step's summary, and put the annotations before the text for the log."""
        path = os.environ.get("GITHUB_STEP_SUMMARY")
        if path and not self.interrupted:
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as summary:
                summary.write(github.step_summary(results, self.run.flags))
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", "."))
        return "\n".join([*github.annotations(results, workspace, self.run.flags), github.without_commands(text)])

    def _terminal(self) -> TerminalReporter | None:
        return self.config.pluginmanager.get_plugin("terminalreporter")

    def _render(self, renderable: RenderableType) -> str:
        writer = self.config.get_terminal_writer()
        width = writer.fullwidth if sys.stdout.isatty() else max(writer.fullwidth, _LOG_WIDTH)
        return terminal.render(renderable, width, writer.hasmarkup)
