"""Judge one implementation: each clause at each of the drawn sizes, then one result."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn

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
from vitspec.judging.further import FurtherRuns, further_runs
from vitspec.judging.merging import with_variations
from vitspec.judging.not_run import not_run, own_classes
from vitspec.judging.origins import Origins
from vitspec.judging.summary import summary
from vitspec.judging.variations import Variation
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.likeness import Likeness
from vitspec.measuring.locking import at_second_size, locked_facts
from vitspec.measuring.verification import verification
from vitspec.outcome import NotLookedAt, Unverified, findings_of, is_refuted
from vitspec.results import Check, Facts, NotRun, Result, left_out
from vitspec.scratch import scratch_storage
from vitspec.tracing.lines import LineLog, logging_lines

LOCKED, MANY_SIZES = "structure.locked", "scaling.resolution"
_NOT_EXAMINED = "The model could not be examined."


class SuiteRun:
    """One run of the suite on one implementation. Bad input is never raised: it ends in `error`, and in the result."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        suite: Path = SUITE,
        loaded: Implementation | None = None,
        is_brief: bool = False,
    ) -> None:
        """`loaded` is the target, if it has been loaded with these settings. `is_brief` is as in `Cases`."""
        self.target, self.settings = target, settings
        self.error: str | None = None
        self.cases = Cases(target, settings, suite, loaded, is_brief)
        self.likeness: Likeness | NotLookedAt | None = None  # under --vit-like
        self._checks: dict[str, Check] = {}
        self._untranslated: Untranslated | None = None
        self._failing: dict[str, SizeCase] = {}
        self._further: FurtherRuns | None = None
        self._ran = LineLog()
        self._modules: list[nn.Module] = []  # of its variations

    def check(self, clause: str) -> Check:
        """Judge a clause, unless that has been done or the model cannot be examined."""
        if clause not in self._checks and self.error is None and self._untranslated is None:
            try:
                with logging_lines(self._ran):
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
        """Judge these clauses for the model and for its variations."""
        self.check_all(clauses)
        self._judge_variations()
        return self.result()

    def describe(self) -> Result:
        """Judge every clause at a single size."""
        self.settings = self.cases.settings = replace(self.settings, examples=1)
        self.check_all(CLAUSES)
        return self.result()

    def fingerprint(self) -> Facts:
        """Return the facts that a lock keeps of the model's architecture."""
        try:
            return locked_facts(self.cases.model(self.cases.canonical), self.cases.second_model)
        except Unverified as unverified:
            location = f" ({unverified.outcome.location})" if unverified.outcome.location else ""
            raise VitspecError(f"The architecture of {self.name} was not recovered. {unverified}{location}") from None

    def result(self) -> Result:
        """Make the result of the clauses that have been judged so far."""
        judged = [self._check_so_far(clause) for clause in CLAUSES]
        is_examined = self.error is None and bool(self.cases.models)
        further = self._further or FurtherRuns()
        unused = self._unused_accepts([result for variation, result in further.results if not variation.only_warns])
        if unused and self.settings.strict and not self.settings.is_variation:
            judged = [_failing_for_unused(check) for check in judged]
        own_cause, checks = explained(judged)
        if not is_examined:
            return Result(self.name, tuple(checks), self.error, own_cause, seed=self.settings.seed)

        drawn = list(self.cases.models.values())  # before shrinking adds others
        checks = [self._with_case_and_origins(check) for check in checks]
        cause = own_cause
        if further.results:
            cause, checks = with_variations(own_cause, checks, further.results)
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
            tuple(further.options),
            tuple(further.tried),
            tuple(further.configurations),
            self._not_run(),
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

    def _judge_variations(self) -> None:
        """Judge the same clauses for each configuration of the project's, and for flags."""
        if self._further is None and self.error is None and self.cases.models and not self.settings.is_variation:
            is_sound = not any(check.status == "failed" for check in self._checks.values())
            with logging_lines(self._ran):
                self._further = further_runs(self.cases.builds, self.settings, self._judged_as, is_sound)

    def _judged_as(self, variation: Variation) -> Result:
        try:
            loaded = variation.load() if variation.load else None
        except VitspecError as error:
            return Result(self.name, tuple(map(left_out, CLAUSES)), str(error))
        run = SuiteRun(self.target, variation.settings, self.cases.suite, loaded, variation.is_brief)
        ruled = {rule.clause for rule in run.cases.rules}
        result = run.run(clause for clause in self._checks if clause in ruled or not variation.is_brief)
        self._modules += run.modules
        return result

    @property
    def modules(self) -> list[nn.Module]:
        """One module of each class that any of the judged models holds."""
        modules = list(self._modules)
        for model in self.cases.models.values():
            modules += model.contents.modules.values()
        return list({type(module): module for module in modules}.values())

    def _not_run(self) -> tuple[NotRun, ...]:
        """List the lines that never ran. A model of another framework runs as a graph, which shows none."""
        built = self.cases.builds.model.built
        if built.traits or self.settings.is_variation:
            return ()
        return not_run(own_classes(self.modules), self._ran.lines, was_built=not built.borrowed)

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
            signed = at_second_size(self.settings.locked)
            second = locked.second_model if signed else None
            if second is None:
                return [case]
            other = replace(case, seed=-2)
            self.cases.models[other] = replace(second, settings=replace(second.settings, locked=signed))
            return [case, other]
        if clause == LOCKED or all(rule.once for rule in self.cases.rules if rule.clause == clause):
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

    def _unused_accepts(self, variations: list[Result]) -> dict[str, str]:
        """Return the entries of `accept` that match no opaque part, at any size and in any variation."""
        recoveries = list(filter(None, (model.studied(recovered) for model in self.cases.models.values())))
        if not recoveries:
            return {}
        unused = {}
        for path, reason in self.settings.accept.items():
            if any(recovery.opaque_at(path) for recovery in recoveries):
                continue
            if all(path in result.unused_accepts for result in variations if result.error is None):
                unused[path] = reason
        return unused


def _representative(models: list[ModelCase]) -> ModelCase:
    """Choose the model that shows most: one that was read as a transformer, and then one with an opaque part."""

    def merit(model: ModelCase) -> tuple[bool, bool, bool]:
        recovery = model.studied(recovered)
        return (
            bool(recovery and recovery.is_a_transformer),
            bool(recovery and recovery.opaque),
            bool(model.studied(verification)),
        )

    return max(models, key=merit)


def _failing_for_unused(check: Check) -> Check:
    """Fail `equivalence.forward` for an unused entry of `accept`, as a strict run fails a needless waiver."""
    message = "An entry of `accept` matches no opaque part, so it is no longer needed. Remove it."
    is_due = (check.id, check.status) == ("equivalence.forward", "passed")
    return replace(check, status="failed", message=message) if is_due else check
