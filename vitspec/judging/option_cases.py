"""`--vit-options`: judge the model again with each boolean or enumerated argument changed, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.signature import dotted, literal
from vitspec.measuring.builds import Builds, TooLarge
from vitspec.outcome import Crash
from vitspec.results import Check, OptionCase, Result, is_blocking, is_selected

MOST_SIZES = 3  # for each option
_GRAVITY = {"failed": 3, "unverified": 2, "warned": 1}


@dataclass(frozen=True)
class OptionChange:
    """One argument with another value, and the settings under which the model is judged with it."""

    argument: str
    value: str
    settings: Settings
    crash: Crash | None  # in the constructor

    def __str__(self) -> str:
        return f"{self.argument}={self.value}"


def changes(builds: Builds, settings: Settings) -> Iterator[OptionChange]:
    """Yield each change of an argument that the user has not fixed.

    The lock is of the model as it stands, so it is left out of their settings.
    """
    for path, value in builds.switches:
        if path in builds.implementation.plan.given:
            continue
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
        yield OptionChange(dotted(path), literal(value), other, crash)


def as_case(change: OptionChange, result: Result | None) -> OptionCase:
    """Sum up the run with one change for the report. `result` is None if the constructor has refused it."""
    if result is None:
        return OptionCase(change.argument, change.value, "refused", str(change.crash))
    if change.crash:
        return OptionCase(change.argument, change.value, "fail", str(change.crash))
    blocking = [check.message for check in result.checks if is_blocking(check)]
    why = result.error or result.cause or (blocking[0] if blocking else "")
    return OptionCase(change.argument, change.value, result.verdict if why else "pass", why)


def with_options(
    cause: str | None, checks: Sequence[Check], others: Sequence[tuple[OptionChange, Result]]
) -> tuple[str | None, list[Check]]:
    """Merge the runs with options into the model's own checks, and return the cause and those checks.

    The model's own cause comes first, then that of the first option that fails.
    """
    checks = [_merged(check, others) if is_selected(check) else check for check in checks]
    failed = [check.id for check in checks if check.status == "failed"]
    option_causes = [result.cause for _, result in others]
    for candidate in (cause, *option_causes, *failed):
        if candidate in failed:
            return candidate, checks
    return None, checks


def _merged(own: Check, others: Sequence[tuple[OptionChange, Result]]) -> Check:
    """Return a clause's gravest check under any option. What fails in the model as it stands is told of it alone."""
    found = [(change, _check_of(own.id, change, result)) for change, result in others]
    waived = [check for _, check in found if check.status == "waived"]
    if own.waiver and not own.findings and waived:  # the waiver is needed for an option alone
        own = waived[0]
    worst = max((_gravity(check) for _, check in found), default=0)
    if worst <= _gravity(own):
        return own
    gravest = [(change, check) for change, check in found if _gravity(check) == worst]
    first_change, first = min(gravest, key=lambda pair: pair[1].because is not None)
    findings = []
    for change, check in gravest:
        if check is first or not check.because:
            findings += [replace(finding, seen=f"With {change}: {finding.seen}") for finding in check.findings]
    return replace(first, message=f"With {first_change}: {first.message}", findings=tuple(findings))


def _gravity(check: Check) -> int:
    return _GRAVITY.get(check.status, 0)


def _check_of(clause: str, change: OptionChange, result: Result) -> Check:
    """Return a clause's check under one change. A model that cannot be built or run with it gives no output."""
    check = next(check for check in result.checks if check.id == clause)
    if result.error is None:
        return check
    if clause != "shape.output":
        return Check(clause, "not-applicable")
    if change.crash:
        finding = replace(change.crash.finding("Make it work, or refuse it with an error of your own."), clause=clause)
        return Check(clause, "failed", finding.seen, (finding,), finding.location, case=change.crash.case, sizes=1)
    return Check(clause, "unverified", result.error, sizes=1)
