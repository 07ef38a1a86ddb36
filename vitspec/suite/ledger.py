"""Work out which clauses a run owes, set its results against them, and decide whether it may exit 0.

Only `-k` and the paths and ids that name the suite make a run owe less. Whatever else drops a test was written with the
repo's own tests in mind, and must not turn the gate green.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.compat import matches_keywords, matches_markers
from vitspec.naming import some
from vitspec.results import Check, Result, is_blocking, is_selected
from vitspec.suite.examiner import not_examined
from vitspec.suite.nodes import RUN, ClauseItem, file_of

# By model and clause: what dropped its test, or None if it is to run. Plain values, which xdist can carry.
Owed = dict[str, dict[str, str | None]]

_JUDGED = ("passed", "failed", "warned", "waived")
_BY_A_HOOK = "a hook of a conftest or a plugin dropped them"
_UNREACHED = "the run stopped first, or its tests were never called"
_NAMED_MODELS = 3  # in a remark; more are only counted


def owed_clauses(session: pytest.Session) -> Owed:
    """List the clauses that a session owes for each model, once it has been collected."""
    config, kept = session.config, set(session.items)
    run, keywords = config.stash[RUN], config.option.keyword.strip()
    named = []
    for argument in config.args:
        path, _, test = argument.partition("::")
        named.append((Path(config.invocation_params.dir, path).resolve(), test))

    owed: Owed = {}
    for job in run.jobs:
        for clause in CLAUSES:
            item = run.collected.get((job.impl, clause))
            if item in kept:
                owed.setdefault(job.impl, {})[clause] = None
            elif item and keywords and not matches_keywords(item, keywords):
                continue
            elif _is_named(clause, job.impl, named):
                owed.setdefault(job.impl, {})[clause] = _dropped_by(config, item)
    return owed


def _is_named(clause: str, impl: str, named: list[tuple[Path, str]]) -> bool:
    """Tell whether one of pytest's arguments, each a path and a test's name or "", takes in the test of this clause."""
    file = SUITE / file_of(clause)
    spellings = ("", clause, f"{clause}[{impl}]")
    return any(file.is_relative_to(path) and test in spellings for path, test in named)


def _dropped_by(config: pytest.Config, item: ClauseItem | None) -> str:
    """Say what dropped a test. `item` is None if its file was never collected."""
    option = config.option
    if item and option.markexpr and not matches_markers(item, option.markexpr):
        return f"the marker expression `-m {option.markexpr}`, from addopts or the command line, deselected them"
    if item and item.nodeid.startswith(tuple(option.deselect or ())):
        return "--deselect dropped them"
    if getattr(option, "lf", False):
        return "--lf dropped them, since it runs only what failed last time"
    if getattr(option, "stepwise", False):
        return "--stepwise dropped them"
    if item is None:
        return "--ignore, --ignore-glob or a conftest kept their file from being collected"
    return _BY_A_HOOK


class ClauseLedger:
    """The clauses that a run owes, and the results that have come in for them."""

    def __init__(self) -> None:
        self.owed: Owed | None = None  # until the suite has been collected
        self.received: dict[str, Result] = {}
        self.skipped: dict[str, dict[str, str]] = {}  # by model and clause: what skipped its test

    @property
    def results(self) -> list[Result]:
        """A result for each model that owes a clause, in the order in which they were named."""
        impls = dict.fromkeys([*(self.owed or ()), *self.received])
        return [self._result(impl) for impl in impls]

    def exit_code(self) -> pytest.ExitCode:
        """Decide the run's exit code. pytest is content when no test failed, even if none ran or all were excused."""
        if self.owed is None:
            return pytest.ExitCode.TESTS_FAILED
        has_judged = False
        for result in self.results:
            if result.error is not None or self._unjudged(result.impl) or any(map(is_blocking, result.checks)):
                return pytest.ExitCode.TESTS_FAILED
            if any(check.status in _JUDGED for check in result.checks):
                has_judged = True
        return pytest.ExitCode.OK if has_judged else pytest.ExitCode.NO_TESTS_COLLECTED

    def remarks(self) -> Iterator[str]:
        """Yield the lines that say why clauses were not judged."""
        if self.owed is None:
            yield "Not examined: the run ended before the suite was collected."
            return
        missed = self.owed.keys() - self.received.keys()
        if missed:
            yield f"Not examined: {len(missed)} of {len(self.owed)} models."

        by_reason: dict[str | None, list[str]] = {}  # a model's name for each clause that it lacks
        for impl in self.owed:
            for reason in self._unjudged(impl).values():
                by_reason.setdefault(reason, []).append(impl)
        for reason, impls in by_reason.items():
            models = some(dict.fromkeys(impls), most=_NAMED_MODELS)
            yield f"Not judged: {len(impls)} of the clauses of {models}, because {reason or _UNREACHED}."
        if any(reason is not None for reason in by_reason):
            yield (
                "That is no pass. Narrow a run with -k, excuse a clause with a waiver, or run `vitspec check`, which "
                "ignores the repo's pytest setup."
            )

        if not self.owed:
            families = dict.fromkeys(clause.partition(".")[0] for clause in CLAUSES)
            yield "No clause is selected, so nothing has passed. Check -k, in addopts too."
            yield f"The families are {', '.join(families)}."
        elif self.exit_code() == pytest.ExitCode.NO_TESTS_COLLECTED:
            yield "None of the selected clauses could be judged, so nothing has passed."

    def _unjudged(self, impl: str) -> dict[str, str | None]:
        """Give each clause that a model owes and lacks what dropped or skipped it, or None if it was never reached."""
        owed = (self.owed or {}).get(impl, {})
        skipped = self.skipped.get(impl, {})
        if impl not in self.received:
            return {clause: skipped.get(clause, dropped) for clause, dropped in owed.items()}
        unjudged: dict[str, str | None] = {}
        for check in self.received[impl].checks:
            if check.id in owed and not is_selected(check):
                unjudged[check.id] = owed[check.id] or _BY_A_HOOK
        unjudged.update(skipped)
        return unjudged

    def _result(self, impl: str) -> Result:
        """Get a model's result, in which each clause that it owes and lacks is unverified."""
        unjudged = self._unjudged(impl)
        if impl not in self.received:
            first_reason = next(iter(unjudged.values()))
            return not_examined(impl, f"Its clauses were not judged, because {first_reason or _UNREACHED}.")
        checks = []
        for check in self.received[impl].checks:
            if check.id in unjudged and check.status != "failed":
                check = Check(check.id, "unverified", f"These clauses were not judged, because {unjudged[check.id]}.")
            checks.append(check)
        return replace(self.received[impl], checks=tuple(checks))
