"""The three ways in which a rule can end: held, broken, or not looked at."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vitspec.errors import internal_error, one_line
from vitspec.locations import is_deliberate, lacks_a_library, raised_at
from vitspec.results import Finding, Location


@dataclass(frozen=True)
class Note:
    """Something that a rule has noticed, which the user should hear of and which decides no verdict."""

    text: str


@dataclass(frozen=True)
class Agreement:
    """The worst error against the reference, once all of a model has been compared with it."""

    error: float


Remark = Note | Agreement


@dataclass(frozen=True)
class _Ending:
    remarks: tuple[Remark, ...] = field(default=(), kw_only=True)  # that the rule has yielded on its way


@dataclass(frozen=True)
class Held(_Ending):
    """The rule looked, and found no counterexample."""

    seen: str


@dataclass(frozen=True)
class Broken(_Ending):
    """The rule has found counterexamples."""

    findings: tuple[Finding, ...]

    @property
    def only_warns(self) -> bool:
        return all(finding.only_warns for finding in self.findings)


@dataclass(frozen=True)
class NotLookedAt(_Ending):
    """The rule did not look. That keeps its clause from passing, unless there was nothing to look at."""

    reason: str
    location: Location | None = None
    because: str | None = None  # the clause whose failure is in the way
    is_absent: bool = False  # the rule's subject does not exist


Outcome = Held | Broken | NotLookedAt


def gravest(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the first of the outcomes that matter most for a verdict."""
    return min(outcomes, key=_rank)


def _rank(outcome: Outcome) -> int:
    if isinstance(outcome, Broken):
        return 1 if outcome.only_warns else 0
    if isinstance(outcome, Held):
        return 3
    return 4 if outcome.is_absent else 2


def findings_of(outcomes: Iterable[Outcome]) -> tuple[Finding, ...]:
    """Return the findings of all the broken rules, in the order of the forward pass."""
    findings: list[Finding] = []
    for outcome in outcomes:
        if isinstance(outcome, Broken):
            findings += outcome.findings
    return tuple(sorted(findings, key=lambda finding: (finding.only_warns, finding.stage or 0)))


def is_refuted(outcomes: Iterable[Outcome]) -> bool:
    """Tell whether there is a counterexample that does more than warn. Looking further then changes no verdict."""
    return any(isinstance(outcome, Broken) and not outcome.only_warns for outcome in outcomes)


def unreadable(error: Exception) -> NotLookedAt:
    """Return the outcome for a model that defeats vitspec's own code, which must not stop the other clauses."""
    return NotLookedAt(f"vitspec could not read this model ({internal_error(error)})")


class Unverified(Exception):
    """Raised wherever it turns out that a rule cannot look. It ends the rule as not looked at."""

    def __init__(self, reason: str, location: Location | None = None, because: str | None = None) -> None:
        super().__init__(reason)
        self.outcome = NotLookedAt(reason, location, because)


class NotApplicable(Unverified):
    """The rule's subject does not exist, or lies only in a part that the user has vouched for."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.outcome = NotLookedAt(reason, is_absent=True)


class Unsupported(Unverified):
    """torch lacks an operator for this device or dtype, which says nothing about the model."""


class Crash(Exception):
    """The model raised."""

    def __init__(self, error: Exception, when: str, case: str | None = None) -> None:
        super().__init__(f"The model crashes {when}: {one_line(error)}")
        self.case, self.error = case, one_line(error)
        self.location, self.is_refusal = raised_at(error), is_deliberate(error)
        self.lacks_a_library = lacks_a_library(error)

    def finding(self, expected: str = "", origin: Location | None = None) -> Finding:
        return Finding("", str(self), expected, self.location, origin=origin, case=self.case)
