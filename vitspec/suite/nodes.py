"""The suite as pytest sees it: a file for each family, and in it a test for each clause and implementation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import pytest

from vitspec.catalogue import CLAUSES
from vitspec.compat import warnings_ignored
from vitspec.config.plan import Job, RunPlan
from vitspec.errors import VitspecError
from vitspec.reporting.narrative import fault, root_cause
from vitspec.reporting.terminal import item_text, render
from vitspec.results import Check, Result, is_blocking
from vitspec.rules import rules_in
from vitspec.suite.examiner import examine
from vitspec.workers.memory import release_memory


class SharedRun:
    """What the tests of one process share."""

    def __init__(self, plan: RunPlan, flags: Sequence[str]) -> None:
        self.plan = plan
        self.flags = flags  # the options that a replay needs
        self.terminal: TextIO | None = None  # for progress, past pytest's capture
        self.results: dict[str, Result] = {}
        self.collected: dict[tuple[str, str], ClauseItem] = {}  # by model and clause, before any is deselected

    @cached_property
    def jobs(self) -> list[Job]:
        from vitspec.implementations.finding.names import expand

        return self.plan.jobs(expand)


RUN = pytest.StashKey[SharedRun]()


def impl_of(nodeid: str) -> str | None:
    """Read the implementation from a test's id. It is None if the test is not one of the suite's."""
    path, _, name = nodeid.partition("::")
    if not (path.startswith("conformance/") and "[" in name):
        return None
    return name.partition("[")[2].removesuffix("]")


def clause_of(nodeid: str) -> str:
    return nodeid.partition("::")[2].partition("[")[0]


def file_of(clause: str) -> str:
    return f"test_{clause.partition('.')[0]}.py"


class Family(pytest.File):
    """A file of the suite, which holds the rules of one family of clauses."""

    def collect(self) -> Iterator["ClauseItem"]:
        run = self.config.stash[RUN]
        with warnings_ignored():
            clauses, jobs = self._clauses(), run.jobs
        for clause, line in clauses.items():
            for job in jobs:
                name = f"{clause}[{job.impl}]"
                # The same id wherever the suite is installed, so that JUnit histories line up.
                nodeid = f"conformance/{self.path.name}::{name}"
                item = ClauseItem.from_parent(self, name=name, nodeid=nodeid, clause=clause, line=line, job=job)
                run.collected[job.impl, clause] = item
                yield item

    def _clauses(self) -> dict[str, int]:
        """Give each clause of this file the line of its first rule. One with no rule is still owed, and unverified."""
        lines = {clause: 1 for clause in CLAUSES if file_of(clause) == self.path.name}
        with suppress(VitspecError):  # this torch cannot be traced, which is then told as each model's error
            for rule in reversed(rules_in(self.path)):
                lines[rule.clause] = rule.test.__code__.co_firstlineno
        return lines


class ClauseItem(pytest.Item):
    """The test of one clause for one model."""

    def __init__(self, *, clause: str, line: int, job: Job, **node: Any) -> None:
        super().__init__(**node)
        self.clause, self.line = clause, line
        self.job = job
        self.examined: Result | None = None  # on the one test of each model that did the work
        self.status = ""
        self.add_marker(pytest.mark.filterwarnings("ignore"))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line - 1, f"{self.clause} of {self.job.impl}"

    def runtest(self) -> None:
        result = self._result()
        if result.error is not None and self.examined:
            self.status = "error"
            pytest.fail(result.error, pytrace=False)
        checks = {check.id: check for check in result.checks}
        check = checks[self.clause]
        self.user_properties += [("not_looked_at", omission.reason) for omission in check.not_looked_at]
        if result.error is not None:
            self.status = "unverified"
            pytest.skip("unverified: the model could not be examined.")
        self.status = check.status
        if check.status != "passed":
            self._conclude(result, check)

    def _result(self) -> Result:
        """Get the model's result. The first of its tests to run examines it, for all of its selected clauses."""
        run = self.config.stash[RUN]
        if self.job.impl in run.results:
            return run.results[self.job.impl]
        clauses = []
        for item in self.session.items:
            if isinstance(item, ClauseItem) and item.job is self.job:
                clauses.append(item.clause)
        self.examined = examine(self.job, clauses, self.config.option.fulltrace, run.terminal)
        run.results[self.job.impl] = self.examined
        if self.job.settings.in_process and len(run.jobs) > 1:
            release_memory()  # or the largest model of a sweep sets the cost of all that follow it
        return self.examined

    def _conclude(self, result: Result, check: Check) -> None:
        """Fail or skip the test of a clause that did not pass."""
        cause = root_cause(result, check)
        if check.status == "failed" and cause is check:
            pytest.fail(render(item_text(fault(result, check, self.config.stash[RUN].flags))), pytrace=False)
        elif check.status == "failed":
            pytest.fail(f"Because of {cause.id}: {check.message}", pytrace=False)
        elif is_blocking(check) and cause is check:
            pytest.fail(f"unverified: {check.message}", pytrace=False)
        elif check.status == "waived":
            pytest.skip(f"waived: {check.waiver}")
        else:
            pytest.skip(f"{check.status}: {check.message}")
