"""Judge one implementation: each clause at each of the drawn sizes, then one result."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import name_of
from vitspec.frameworks.translation import Untranslated
from vitspec.implementations.implementation import Draw, Implementation
from vitspec.judging import remarks
from vitspec.judging.cases import Cases, Target
from vitspec.judging.causes import explained
from vitspec.judging.checks import check_of, with_findings
from vitspec.judging.option_cases import Change, as_case, changes, with_options
from vitspec.judging.origins import Origins
from vitspec.judging.summary import summary
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.fingerprint import fingerprint
from vitspec.measuring.likeness import Likeness
from vitspec.measuring.verification import verification
from vitspec.outcome import NotLookedAt, Unverified, findings_of, is_refuted
from vitspec.reporting.narrative import NOT_SELECTED
from vitspec.results import Check, Facts, Result
from vitspec.rules import load_rules
from vitspec.scratch import scratch_storage

LOCKED, MANY_SIZES = "structure.locked", "scaling.resolution"
_NOT_EXAMINED = "The model could not be examined."


class SuiteRun:
    """Bad input is never raised: it ends in `error`, and in a result that says so."""

    def __init__(
        self, target: Target, settings: Settings, suite: Path = SUITE, loaded: Implementation | None = None
    ) -> None:
        """`loaded` is the target, if it has been loaded with these settings."""
        self.target, self.settings = target, settings
        self.error: str | None = None
        self.cases = Cases(target, settings, suite, loaded)
        self.likeness: Likeness | NotLookedAt | None = None  # under --vit-like
        self._checks: dict[str, Check] = {}
        self._untranslated: Untranslated | None = None
        self._failing: dict[str, Draw] = {}
        self._option_runs: list[tuple[Change, Result | None]] | None = None

    def check(self, clause: str) -> Check:
        if clause not in self._checks:
            try:
                if self._untranslated:
                    raise self._untranslated
                if self.error is None:
                    self._checks[clause] = self._judge(clause)
            except Untranslated as missing:
                self._untranslated = missing
                self._checks[clause] = Check(clause, "unverified", str(missing), location=missing.location)
            except VitspecError as error:
                self.error = str(error)
        return self._checks.get(clause) or Check(clause, "unverified", _NOT_EXAMINED)

    def check_all(self, clauses: Iterable[str]) -> bool:
        """Whether the model could be examined."""
        for clause in clauses:
            self.check(clause)
        return self.error is None and self._untranslated is None

    def run(self, clauses: Iterable[str] = CLAUSES) -> Result:
        self.check_all(clauses)
        return self.result()

    def describe(self) -> Result:
        """Every clause, at one size."""
        self.settings = self.cases.settings = replace(self.settings, examples=1)
        return self.run()

    def fingerprint(self) -> Facts:
        try:
            return fingerprint(self.cases.model(self.cases.canonical))
        except Unverified as unverified:
            location = f" ({unverified.outcome.location})" if unverified.outcome.location else ""
            raise VitspecError(f"The architecture of {self.name} was not recovered. {unverified}{location}") from None

    def result(self) -> Result:
        missing = NOT_SELECTED if self.error is None else _NOT_EXAMINED
        judged = [self._checks.get(one) or Check(one, "unverified", missing) for one in CLAUSES]
        options = self._judge_options() if self.settings.options and self.error is None and self.cases.models else []
        judged_too = [(change, result) for change, result in options if result]
        unused = {
            path: reason
            for path, reason in self._unused_accepts().items()
            if all(path in result.unused_accepts for _, result in judged_too if result.error is None)
        }
        is_strict = self.settings.strict and not self.settings.is_option_case
        cause, checks = explained(list(map(_failing_for_unused, judged)) if unused and is_strict else judged)
        if self.error is not None or not self.cases.models:
            return Result(self.name, tuple(checks), self.error, cause, seed=self.settings.seed)
        drawn = list(self.cases.models.values())
        checks = list(map(self._reported, checks))
        own_cause = cause
        if judged_too:
            cause, checks = with_options(cause, checks, judged_too)
        failing = self.cases.models[self._failing[own_cause]] if own_cause in self._failing else None
        was_read = failing and (failing.studied(recovered) or not any(model.studied(recovered) for model in drawn))
        shown = failing if failing and was_read else _representative(drawn)
        return Result(
            self.name,
            tuple(checks),
            None,
            cause,
            remarks.worst_error(self.cases),
            summary(shown, findings_of(self.cases.outcomes_of(shown)), remarks.training_variants(self.cases)),
            remarks.notes(self.cases),
            self.settings.seed,
            unused,
            tuple(as_case(change, result) for change, result in options),
        )

    def _judge_options(self) -> list[tuple[Change, Result | None]]:
        """The same clauses, for each change that the constructor does not refuse."""
        if self._option_runs is None:
            self._option_runs = []
            for change in changes(self.cases.builds, self.settings):
                other = SuiteRun(self.target, change.settings, self.cases.suite)
                is_refused = change.crash is not None and change.crash.is_refusal
                for clause in () if is_refused else self._checks:
                    other.check(clause)
                self._option_runs.append((change, None if is_refused else other.result()))
        return self._option_runs

    @property
    def name(self) -> str:
        return name_of(self.target)

    def _judge(self, clause: str) -> Check:
        """The sizes were drawn once for all clauses, smallest first, so that each is built and traced once."""
        cases, by_size = self.cases.drawn, []
        if clause == LOCKED and self.settings.locked is not None:
            locked = self.cases.as_locked()
            cases = [locked.canonical if locked is self.cases else replace(locked.canonical, seed=-1)]
            self.cases.models[cases[0]] = locked.model(locked.canonical)
        elif clause == LOCKED or all(rule.once for rule in load_rules(self.cases.suite) if rule.clause == clause):
            cases = cases[:1]
        with scratch_storage():
            for case in cases:
                builds = self.cases.builds if case == self.cases.drawn[0] else None
                by_size.append(self.cases.judged(clause, case, builds, self.likeness))
                if is_refuted(by_size[-1].values()):
                    self._failing[clause] = case
                    break
                if findings_of(by_size[-1].values()):  # a warning, which must not hide a fault at a later size
                    self._failing.setdefault(clause, case)
        if clause == MANY_SIZES:  # which may have pushed the drawn ones out of a model's global cache
            for model in self.cases.models.values():
                model.prime()
        return check_of(clause, by_size, self.settings, self.cases.implementation.enough)

    def _reported(self, check: Check) -> Check:
        """With the smallest case that was found to fail, and the origin of each finding."""
        if check.id not in self._failing or check.status == "unverified":
            return check
        case = self._failing[check.id]
        if check.status == "failed" and not check.because and check.id != LOCKED:
            case = self._failing[check.id] = self.cases.shrunk(check.id, case)
        model = self.cases.models[case]
        builds = self.cases.builds
        origins = Origins(model, lambda call: self.cases.implementation.build(builds.draw_of(call) or case).model)
        findings = origins.added_to(findings_of(self.cases.judged(check.id, case).values()))
        return replace(with_findings(check, findings), case=findings[0].case or model.built.call)

    def _unused_accepts(self) -> dict[str, str]:
        """The entries that match no opaque part at any size."""
        read = [recovery for model in self.cases.models.values() if (recovery := model.studied(recovered))]
        entries = self.settings.accept.items() if read else ()
        return {path: reason for path, reason in entries if not any(one.opaque_at(path) for one in read)}


def _representative(models: list[ModelCase]) -> ModelCase:
    """The first with an opaque part, if any has one; but rather one in which some attention was read."""

    def merit(model: ModelCase) -> tuple[bool, bool, bool]:
        recovery = model.studied(recovered)
        return (
            bool(recovery and recovery.attentions),
            bool(recovery and recovery.opaque),
            bool(model.studied(verification)),
        )

    return max(models, key=merit)


def _failing_for_unused(check: Check) -> Check:
    """Like a waiver that is not needed, such an entry fails a strict run."""
    message = "An entry of `accept` matches no opaque part, so it is no longer needed. Remove it."
    is_due = (check.id, check.status) == ("equivalence.forward", "passed")
    return replace(check, status="failed", message=message) if is_due else check
