"""Judge one implementation: each clause as a Hypothesis test over the drawn sizes, then one result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from textwrap import shorten
from typing import Any

import hypothesis
import torch
from hypothesis import HealthCheck, Phase, Verbosity, given
from hypothesis import strategies as st
from torch import nn

from vitspec.catalogue import CLAUSES
from vitspec.clauses import equivalence, permutation, scaling, shape, structure, training  # noqa: F401
from vitspec.clauses.judging import JUDGES
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.implementations.implementation import Draw, Implementation
from vitspec.implementations.loading import load
from vitspec.judging.causes import explained
from vitspec.judging.summary import summary
from vitspec.measuring.case import ModelCase
from vitspec.measuring.fingerprint import fingerprint
from vitspec.measuring.verification import verification
from vitspec.outcome import Outcome, Unverified
from vitspec.results import Check, Facts, Result, Status
from vitspec.scratch import scratch_storage
from vitspec.tracing.trust import check_tracing

SHRINK_STEPS = 8  # builds that may be spent on a smaller failing case
# Over several sizes, the first of these that occurs decides.
STATUSES: dict[str, Status] = {
    "broken": "failed",
    "unverified": "unverified",
    "held": "passed",
    "absent": "not-applicable",
}
LOCKED = "structure.locked"


class SuiteRun:
    """Bad input is never raised: it ends in `error`, and in a result that says so."""

    def __init__(self, target: str | nn.Module | Callable[..., Any], settings: Settings) -> None:
        self.target, self.settings = target, settings
        self.error: str | None = None
        self._specimens: dict[Draw, ModelCase] = {}
        self._checks: dict[str, Check] = {}
        self._failing: dict[str, Draw] = {}

    def check(self, clause: str, test: Callable[[ModelCase], None] | None = None) -> Check:
        """`test` asserts the clause's function on one specimen."""
        if clause not in self._checks:
            try:
                if self.error is None:
                    self._checks[clause] = self._judge(clause, test)
            except VitspecError as error:
                self.error = str(error)
        return self._checks.get(clause) or Check(clause, "unverified", "The model could not be examined.")

    def run(self) -> Result:
        for clause in CLAUSES:
            self.check(clause)
        return self.result()

    def describe(self) -> Result:
        """Every clause, at one size."""
        self.settings = replace(self.settings, examples=1)
        return self.run()

    def fingerprint(self) -> Facts:
        try:
            return fingerprint(self._specimen(self._canonical))
        except Unverified as unverified:
            location = f" ({unverified.outcome.location})" if unverified.outcome.location else ""
            raise VitspecError(f"The architecture of {self._name} was not recovered. {unverified}{location}") from None

    def result(self) -> Result:
        missing = "not selected" if self.error is None else "The model could not be examined."
        cause, checks = explained([self._checks.get(one) or Check(one, "unverified", missing) for one in CLAUSES])
        if self.error is not None or not self._specimens:
            return Result(self._name, tuple(checks), self.error, cause, seed=self.settings.seed)
        drawn = list(self._specimens.values())
        checks = [self._shrunk(check) if check.status == "failed" and not check.because else check for check in checks]
        shown = self._specimens[self._failing[cause]] if cause in self._failing else self._representative(drawn)
        studies = [model.studied(verification) for model in drawn if "equivalence.forward" in model.outcomes]
        errors = [stage.error or 0.0 for study in studies if study for stage in study.stages]
        variants = tuple(dict.fromkeys(variant for model in drawn for variant in model.variants))
        notes = (*self._implementation.notes, *dict.fromkeys(note for model in drawn for note in model.notes))
        picture = summary(shown, variants)
        return Result(
            self._name, tuple(checks), None, cause, max(errors, default=None), picture, notes, self.settings.seed
        )

    @property
    def _name(self) -> str:
        target = self.target
        return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)

    @cached_property
    def _implementation(self) -> Implementation:
        check_tracing()
        check_device(self.settings.device)
        return load(self.target, self.settings)

    @cached_property
    def _canonical(self) -> Draw:
        return self._implementation.canonical() if self._implementation.resizable else self._implementation.cases()[0]

    def _specimen(self, case: Draw) -> ModelCase:
        if case not in self._specimens:
            model = ModelCase(self._implementation.build(case), self.settings, case.seed, case.batch)
            model.defaults, model.location = self._implementation.defaults(), self._implementation.location
            self._specimens[case] = model
        return self._specimens[case]

    def _judge(self, clause: str, test: Callable[[ModelCase], None] | None) -> Check:
        cases = self._implementation.cases()
        if clause == LOCKED:
            cases = cases[:1] if self.settings.locked is None else [self._canonical]
        outcomes: dict[Draw, Outcome] = {}

        def holds(case: Draw) -> None:
            model = self._specimen(case)
            outcomes[case] = JUDGES[clause](model)
            if test:
                test(model)
            elif not outcomes[case]:
                raise AssertionError(clause)

        try:
            _for_all(cases, holds, self.settings.seed)
        except AssertionError:
            if all(outcomes.values()):
                raise
        judged = {case: outcomes[case] for case in cases if case in outcomes}
        if failing := next((case for case, outcome in judged.items() if not outcome), None):
            self._failing[clause] = failing
        return self._summary(clause, list(judged.values()))

    def _summary(self, clause: str, outcomes: list[Outcome]) -> Check:
        # A crash at some sizes is the failure of `shape.output`; the other clauses are judged on the sizes that run.
        outcomes = [outcome for outcome in outcomes if outcome.because != "shape.output"] or outcomes
        outcome = min(outcomes, key=lambda outcome: list(STATUSES).index(outcome.state))
        waiver, strict = self.settings.waivers.get(clause), self.settings.strict
        status, message = STATUSES[outcome.state], outcome.message
        if status == "failed":
            status = "waived" if waiver else "failed" if CLAUSES[clause].must or strict else "warned"
        elif status == "passed" and not self._implementation.enough:
            status, message = "unverified", f"The constructor accepted only {len(outcomes)} of the drawn sizes."
        elif status != "unverified" and waiver and strict:
            status, message = "failed", "The clause holds, so its waiver is no longer needed. Remove the waiver."
        call = self._specimens[self._failing[clause]].built.call if clause in self._failing else None
        waiver = None if status == "unverified" else waiver
        return Check(
            clause, status, message, outcome.findings, outcome.location, outcome.because, call, len(outcomes), waiver
        )

    def _shrunk(self, check: Check) -> Check:
        """Hypothesis has found the smallest drawn size that fails; go on from there, one size at a time."""
        if (
            check.id not in self._failing
            or check.id == LOCKED
            or self._failing[check.id] == self._implementation.cases()[0]
        ):
            return check
        case, budget = self._failing[check.id], SHRINK_STEPS
        with suppress(VitspecError):  # a limit met while shrinking takes nothing from the failure already found
            while budget > 0:
                for smaller in islice(self._implementation.smaller(case), budget):
                    budget -= 1
                    if not JUDGES[check.id](self._specimen(smaller)):
                        case = smaller
                        break
                else:
                    break
        self._failing[check.id], model = case, self._specimens[case]
        outcome = model.outcomes[check.id]
        return replace(
            check,
            message=outcome.message,
            findings=outcome.findings,
            location=outcome.location,
            case=model.built.call,
        )

    def _representative(self, specimens: list[ModelCase]) -> ModelCase:
        return next((one for one in specimens if one.studied(verification)), specimens[0])


def check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise VitspecError(
            f"The device {device!r} is not available here ({shorten(one_line(error), 120)}). "
            "Leave out --vit-device to use the CPU."
        ) from None


def _for_all(cases: list[Draw], holds: Callable[[Draw], None], seed: int) -> None:
    """The sizes were drawn once for all clauses, smallest first, so that each is built and traced once."""
    if not hypothesis.currently_in_test_context():  # it refuses to run inside a property test of the user's
        with scratch_storage():
            hypothesis.seed(seed)(_own_settings(len(cases))(given(st.sampled_from(cases))(holds)))()
    for case in cases:  # any that Hypothesis has judged cost nothing more
        holds(case)


def _own_settings(count: int) -> hypothesis.settings:
    """All of them, so that no profile of the user's changes a verdict."""
    return hypothesis.settings(
        max_examples=count,
        phases=(Phase.generate, Phase.shrink),
        database=None,
        deadline=None,
        derandomize=False,
        backend="hypothesis",
        print_blob=False,
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
