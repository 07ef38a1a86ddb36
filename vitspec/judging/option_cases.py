"""`--vit-options`: judge the model again with each boolean or enumerated argument changed, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.blueprint import dotted, literal
from vitspec.measuring.builds import Builds, TooLarge
from vitspec.outcome import Crash
from vitspec.reporting.narrative import is_blocking, is_selected
from vitspec.results import Check, OptionCase, Result

MOST_SIZES = 3  # for each option
_GRAVITY = {"failed": 3, "unverified": 2, "warned": 1}


@dataclass(frozen=True)
class Change:
    argument: str
    value: str
    settings: Settings
    crash: Crash | None  # in the constructor

    def __str__(self) -> str:
        return f"{self.argument}={self.value}"


def changes(builds: Builds, settings: Settings) -> Iterator[Change]:
    """An argument that the user has fixed stays so. The lock is of the model as it stands, and is left out."""
    for path, value in builds.switches:
        if path not in builds.implementation.plan.given:
            crash = None
            try:
                builds.changed({path: value})
            except Crash as error:
                crash = error
            except TooLarge:
                pass  # the run itself then says what is too large
            other = replace(
                settings,
                arguments={**settings.arguments, dotted(path): value},
                examples=min(settings.examples, MOST_SIZES),
                locked=None,
                options=False,
                is_option_case=True,
            )
            yield Change(dotted(path), literal(value), other, crash)


def as_case(change: Change, result: Result | None) -> OptionCase:
    """`result` is None if the constructor has refused the change."""
    if result is None:
        return OptionCase(change.argument, change.value, "refused", str(change.crash))
    if change.crash:
        return OptionCase(change.argument, change.value, "fail", str(change.crash))
    why = result.error or result.cause or next((check.message for check in result.checks if is_blocking(check)), "")
    return OptionCase(change.argument, change.value, result.verdict if why else "pass", why)


def with_options(
    cause: str | None, checks: Sequence[Check], others: Sequence[tuple[Change, Result]]
) -> tuple[str | None, list[Check]]:
    """The model's own cause comes first, then that of the first option that fails."""
    checks = [_merged(check, others) if is_selected(check) else check for check in checks]
    failed = [check.id for check in checks if check.status == "failed"]
    causes = (cause, *(result.cause for _, result in others), *failed)
    return next((one for one in causes if one in failed), None), checks


def _merged(own: Check, others: Sequence[tuple[Change, Result]]) -> Check:
    """The gravest of a clause's outcomes. What fails in the model as it stands is told of it alone."""
    found = [(change, _check_of(own.id, change, result)) for change, result in others]
    worst = max((_GRAVITY.get(check.status, 0) for _, check in found), default=0)
    if own.waiver and not own.findings:  # it may be needed for an option alone
        own = next((check for _, check in found if check.status == "waived"), own)
    if worst <= _GRAVITY.get(own.status, 0):
        return own
    gravest = [(change, check) for change, check in found if _GRAVITY.get(check.status, 0) == worst]
    change, first = min(gravest, key=lambda pair: pair[1].because is not None)
    findings = tuple(
        replace(one, seen=f"With {change}: {one.seen}")
        for change, check in gravest
        if check is first or not check.because
        for one in check.findings
    )
    return replace(first, message=f"With {change}: {first.message}", findings=findings)


def _check_of(clause: str, change: Change, result: Result) -> Check:
    """A model that cannot be built or run with the change has failed to give an output."""
    check = next(check for check in result.checks if check.id == clause)
    if result.error is None:
        return check
    if clause != "shape.output":
        return Check(clause, "not-applicable")
    if change.crash:
        finding = replace(change.crash.finding("Make it work, or refuse it with an error of your own."), clause=clause)
        return Check(clause, "failed", finding.seen, (finding,), finding.location, case=change.crash.case, sizes=1)
    return Check(clause, "unverified", result.error, sizes=1)
