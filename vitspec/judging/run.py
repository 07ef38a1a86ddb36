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
from vitspec.implementations.implementation import Implementation, SizeCase
from vitspec.judging import remarks
from vitspec.judging.cases import Cases, Target
from vitspec.judging.checks import check_of, explained, with_findings
from vitspec.judging.option_cases import OptionChange, as_case, changes, with_options
from vitspec.judging.origins import Origins
from vitspec.judging.summary import summary
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.fingerprint import fingerprint
from vitspec.measuring.likeness import Likeness
from vitspec.measuring.verification import verification
from vitspec.outcome import NotLookedAt, Unverified, findings_of, is_refuted
from vitspec.results import Check, Facts, Result, left_out
from vitspec.rules import load_rules
from vitspec.scratch import scratch_storage

LOCKED, MANY_SIZES = "structure.locked", "scaling.resolution"
_NOT_EXAMINED = "The model could not be examined."


class SuiteRun:
    """One run of the suite on one implementation. Bad input is never raised: it ends in `error`, and in the result."""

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
        self._failing: dict[str, SizeCase] = {}
        self._option_runs: list[tuple[OptionChange, Result | None]] | None = None

    def check(self, clause: str) -> Check:
        """Judge a clause, unless that has been done or the model cannot be examined."""
        if clause not in self._checks and self.error is None and self._untranslated is None:
            try:
                self._checks[clause] = self._judge(clause)
            except Untranslated as missing:
                self._untranslated = missing
            except VitspecError as error:
                self.error = str(error)
        if clause not in self._checks and self._untranslated is not None:
            location = self._untranslated.location
            self._checks[clause] = Check(clause, "unverified", str(self._untranslated), location=location)
        return self._checks.get(clause) or Check(clause, "unverified", _NOT_EXAMINED)

    def check_all(self, clauses: Iterable[str]) -> bool:
        """Judge these clauses, and tell whether the model could be examined."""
        for clause in clauses:
            self.check(clause)
        return self.error is None and self._untranslated is None

    def run(self, clauses: Iterable[str] = CLAUSES) -> Result:
        self.check_all(clauses)
        return self.result()

    def describe(self) -> Result:
        """Judge every clause at a single size."""
        self.settings = self.cases.settings = replace(self.settings, examples=1)
        return self.run()

    def fingerprint(self) -> Facts:
        """Return the facts that a lock keeps of the model's architecture."""
        try:
            return fingerprint(self.cases.model(self.cases.canonical))
        except Unverified as unverified:
            location = f" ({unverified.outcome.location})" if unverified.outcome.location else ""
            raise VitspecError(f"The architecture of {self.name} was not recovered. {unverified}{location}") from None

    def result(self) -> Result:
        """Make the result of the clauses that have been judged so far."""
        judged = [self._check_so_far(clause) for clause in CLAUSES]
        is_examined = self.error is None and bool(self.cases.models)
        options = self._judge_options() if is_examined and self.settings.options else []
        option_results = [(change, result) for change, result in options if result]
        unused = self._unused_accepts([result for _, result in option_results])
        if unused and self.settings.strict and not self.settings.is_option_case:
            judged = [_failing_for_unused(check) for check in judged]
        own_cause, checks = explained(judged)
        if not is_examined:
            return Result(self.name, tuple(checks), self.error, own_cause, seed=self.settings.seed)

        drawn = list(self.cases.models.values())  # before shrinking adds others
        checks = [self._with_case_and_origins(check) for check in checks]
        cause = own_cause
        if option_results:
            cause, checks = with_options(own_cause, checks, option_results)
        shown = self._model_to_show(own_cause, drawn)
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

    def _check_so_far(self, clause: str) -> Check:
        if clause in self._checks:
            return self._checks[clause]
        if self.error is None:
            return left_out(clause)
        return Check(clause, "unverified", _NOT_EXAMINED)

    def _model_to_show(self, cause: str | None, drawn: list[ModelCase]) -> ModelCase:
        """Choose the model to summarise: the one that fails, unless only others were recovered."""
        if cause in self._failing:
            failing = self.cases.models[self._failing[cause]]
            if failing.studied(recovered) or not any(model.studied(recovered) for model in drawn):
                return failing
        return _representative(drawn)

    def _judge_options(self) -> list[tuple[OptionChange, Result | None]]:
        """Judge the same clauses under each change of an option. One that the constructor refuses has no result."""
        if self._option_runs is None:
            self._option_runs = []
            for change in changes(self.cases.builds, self.settings):
                result = None
                if change.crash is None or not change.crash.is_refusal:
                    result = SuiteRun(self.target, change.settings, self.cases.suite).run(self._checks)
                self._option_runs.append((change, result))
        return self._option_runs

    @property
    def name(self) -> str:
        return name_of(self.target)

    def _sizes_for(self, clause: str) -> list[SizeCase]:
        """List the sizes at which a clause is judged. All clauses share them, so that each is built and traced once."""
        drawn = self.cases.drawn
        if clause == LOCKED and self.settings.locked is not None:
            locked = self.cases.as_locked()
            case = locked.canonical
            if locked is not self.cases:
                case = replace(case, seed=-1)  # built another way, it must not be taken for one of the drawn
            self.cases.models[case] = locked.model(locked.canonical)
            return [case]
        if clause == LOCKED or all(rule.once for rule in load_rules(self.cases.suite) if rule.clause == clause):
            return drawn[:1]
        return drawn

    def _judge(self, clause: str) -> Check:
        """Judge a clause at each of its sizes, smallest first, up to the first that refutes it."""
        cases = self._sizes_for(clause)
        by_size = []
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

    def _with_case_and_origins(self, check: Check) -> Check:
        """Return a check with the smallest case that is found to fail, and with the origin of each finding."""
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

    def _unused_accepts(self, option_results: list[Result]) -> dict[str, str]:
        """Return the entries of `accept` that match no opaque part, at any size and under any option."""
        recoveries = list(filter(None, (model.studied(recovered) for model in self.cases.models.values())))
        if not recoveries:
            return {}
        unused = {}
        for path, reason in self.settings.accept.items():
            if any(recovery.opaque_at(path) for recovery in recoveries):
                continue
            if all(path in result.unused_accepts for result in option_results if result.error is None):
                unused[path] = reason
        return unused


def _representative(models: list[ModelCase]) -> ModelCase:
    """Choose the model that shows most: one in which some attention was read, and then one with an opaque part."""

    def merit(model: ModelCase) -> tuple[bool, bool, bool]:
        recovery = model.studied(recovered)
        return (
            bool(recovery and recovery.attentions),
            bool(recovery and recovery.opaque),
            bool(model.studied(verification)),
        )

    return max(models, key=merit)


def _failing_for_unused(check: Check) -> Check:
    """Fail `equivalence.forward` for an unused entry of `accept`, as a strict run fails a needless waiver."""
    message = "An entry of `accept` matches no opaque part, so it is no longer needed. Remove it."
    is_due = (check.id, check.status) == ("equivalence.forward", "passed")
    return replace(check, status="failed", message=message) if is_due else check
