"""How one clause ends at one size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from vitspec.errors import internal_error, one_line
from vitspec.locations import is_deliberate, raised_at
from vitspec.results import Finding, Location

_BY_GRAVITY = ("broken", "unverified", "held", "absent")


@dataclass(frozen=True)
class Outcome:
    """True unless there is a counterexample."""

    state: Literal["held", "broken", "unverified", "absent"]
    message: str = ""
    findings: tuple[Finding, ...] = ()
    location: Location | None = None
    because: str | None = None

    def __bool__(self) -> bool:
        return self.state != "broken"


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The first in the gravest state."""
    return min(outcomes, key=lambda outcome: _BY_GRAVITY.index(outcome.state))


def broken(*findings: Finding) -> Outcome:
    return Outcome("broken", f"{findings[0].seen} {findings[0].expected}".strip(), findings, findings[0].location)


def unreadable(error: Exception) -> Outcome:
    """A model that defeats vitspec's own code must not stop its other clauses, or the other models."""
    return Outcome("unverified", f"vitspec could not read this model ({internal_error(error)})")


class Unverified(Exception):
    """A clause cannot look."""

    def __init__(self, reason: str, location: Location | None = None, because: str | None = None) -> None:
        super().__init__(reason)
        self.outcome = Outcome("unverified", reason, (), location, because)


class NotApplicable(Unverified):
    """The clause's subject does not exist, or lies only in a part that the user has vouched for."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.outcome = Outcome("absent", reason)


class Unsupported(Unverified):
    """torch lacks an operator for this device or dtype, which says nothing about the model."""


class Crash(Exception):
    """The model raised."""

    def __init__(self, error: Exception, when: str, case: str | None = None) -> None:
        super().__init__(f"The model crashes {when}: {one_line(error)}")
        self.case = case
        self.location, self.is_refusal = raised_at(error), is_deliberate(error)

    def finding(self, expected: str = "", origin: Location | None = None) -> Finding:
        return Finding("", str(self), expected, self.location, origin=origin, case=self.case)
