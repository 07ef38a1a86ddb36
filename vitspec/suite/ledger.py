"""Set the results of a run against the clauses that it owes, and decide whether it may exit 0."""

from collections.abc import Iterator
from dataclasses import replace

import pytest

from vitspec.catalogue import CLAUSES
from vitspec.naming import some
from vitspec.reporting.narrative import is_blocking, is_selected
from vitspec.results import Check, Result
from vitspec.suite.examiner import not_examined
from vitspec.suite.selection import BY_A_HOOK, Owed

_JUDGED = ("passed", "failed", "warned", "waived")
_UNREACHED = "the run stopped first, or its tests were never called"
_NAMED_MODELS = 3  # in a remark; more are only counted


class Ledger:
    def __init__(self) -> None:
        self.owed: Owed | None = None  # until the suite has been collected
        self.received: dict[str, Result] = {}
        self.skipped: Owed = {}

    @property
    def results(self) -> list[Result]:
        """One for each model that owes a clause, in the order of naming."""
        return [self._result(impl) for impl in dict.fromkeys([*(self.owed or ()), *self.received])]

    def exit_code(self) -> pytest.ExitCode:
        """pytest is content when no test failed, even if none ran or another plugin excused them."""
        results = self.results
        checks = [check for result in results for check in result.checks]
        unjudged = self.owed is None or any(self._unjudged(result.impl) for result in results)
        if unjudged or any(result.error is not None for result in results) or any(map(is_blocking, checks)):
            return pytest.ExitCode.TESTS_FAILED
        judged = any(check.status in _JUDGED for check in checks)
        return pytest.ExitCode.OK if judged else pytest.ExitCode.NO_TESTS_COLLECTED

    def remarks(self) -> Iterator[str]:
        """Why clauses were not judged."""
        if self.owed is None:
            yield "Not examined: the run ended before the suite was collected."
            return
        if missed := len(self.owed.keys() - self.received.keys()):
            yield f"Not examined: {missed} of {len(self.owed)} models."
        reasons: dict[str, list[str]] = {}
        for impl in self.owed:
            for reason in self._unjudged(impl).values():
                reasons.setdefault(reason, []).append(impl)
        for reason, impls in reasons.items():
            models = some(dict.fromkeys(impls), most=_NAMED_MODELS)
            yield f"Not judged: {len(impls)} of the clauses of {models}, because {reason}."
        if reasons.keys() - {_UNREACHED}:
            yield (
                "That is no pass. Narrow a run with -k, excuse a clause with a waiver, or run `vitspec check`, which "
                "ignores the repo's pytest setup."
            )
        if not self.owed:
            families = ", ".join(dict.fromkeys(id.partition(".")[0] for id in CLAUSES))
            yield "No clause is selected, so nothing has passed. Check -k, in addopts too."
            yield f"The families are {families}."
        elif self.exit_code() == pytest.ExitCode.NO_TESTS_COLLECTED:
            yield "None of the selected clauses could be judged, so nothing has passed."

    def _unjudged(self, impl: str) -> dict[str, str]:
        """Each clause that a model owes and lacks, with the reason."""
        owed, skipped = (self.owed or {}).get(impl, {}), self.skipped.get(impl, {})
        if impl not in self.received:
            return {clause: skipped.get(clause) or dropped or _UNREACHED for clause, dropped in owed.items()}
        left_out = (check.id for check in self.received[impl].checks if check.id in owed and not is_selected(check))
        return {clause: owed[clause] or BY_A_HOOK for clause in left_out} | skipped

    def _result(self, impl: str) -> Result:
        unjudged = self._unjudged(impl)
        if impl not in self.received:
            return not_examined(impl, f"Its clauses were not judged, because {next(iter(unjudged.values()))}.")
        checks = (
            Check(check.id, "unverified", f"These clauses were not judged, because {unjudged[check.id]}.")
            if check.id in unjudged and check.status != "failed"
            else check
            for check in self.received[impl].checks
        )
        return replace(self.received[impl], checks=tuple(checks))
