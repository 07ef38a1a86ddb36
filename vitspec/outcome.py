"""How one clause ends at one size."""

from dataclasses import dataclass
from typing import Literal

from vitspec.errors import one_line
from vitspec.locations import raised_at
from vitspec.results import Finding, Location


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


def held(message: str) -> Outcome:
    return Outcome("held", message)


def absent(message: str) -> Outcome:
    """The clause's subject does not exist."""
    return Outcome("absent", message)


def broken(*findings: Finding) -> Outcome:
    distinct = {(finding.seen, str(finding.location)): finding for finding in reversed(findings)}
    kept = tuple(finding for finding in findings if distinct[finding.seen, str(finding.location)] is finding)
    return Outcome("broken", f"{kept[0].seen} {kept[0].expected}".strip(), kept, kept[0].location)


class Unverified(Exception):
    """A clause cannot look."""

    def __init__(self, reason: str, location: Location | None = None, because: str | None = None) -> None:
        super().__init__(reason)
        self.outcome = Outcome("unverified", reason, (), location, because)


class Crash(Exception):
    """The model raised."""

    def __init__(self, error: Exception, when: str) -> None:
        super().__init__(f"The model crashes {when}: {one_line(error)}")
        self.location = raised_at(error)

    def finding(self, clause: str, expected: str = "") -> Finding:
        return Finding(clause, str(self), expected, self.location)
