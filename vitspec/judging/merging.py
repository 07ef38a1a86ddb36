"""Merge the results of a model's variations into its own checks."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.catalogue import CLAUSES
from vitspec.judging.checks import followed
from vitspec.judging.variations import Variation
from vitspec.results import Check, Result, Verdict, is_blocking, is_selected

_GRAVITY = {"failed": 3, "unverified": 2, "warned": 1}


def in_short(variation: Variation, result: Result) -> tuple[Verdict, str]:
    """Return a variation's verdict on the clauses that it was asked, and the cause or else what stood in the way."""
    if variation.crash:
        return "fail", str(variation.crash)
    blocking = [check.message for check in result.checks if is_blocking(check) and check.sizes]
    why = result.error or result.cause or (blocking[0] if blocking else "")
    return result.verdict if why else "pass", why


def with_variations(
    cause: str | None, checks: Sequence[Check], others: Sequence[tuple[Variation, Result]]
) -> tuple[str | None, list[Check]]:
    """Merge the results into the model's own checks, and return the cause and those checks.

    The model's own cause comes first, then that of the first variation that fails.
    """
    checks = [_merged(check, others) if is_selected(check) else check for check in checks]
    failed = [check.id for check in checks if check.status == "failed"]
    for place, check in enumerate(checks):
        if check.status == "failed" and check.findings and not check.because:
            checks[place] = replace(check, because=followed(check, failed))
    roots = [check.id for check in checks if check.status == "failed" and not check.because]
    other_causes = [result.cause for variation, result in others if not variation.only_warns]
    for candidate in (cause, *other_causes, *roots, *failed):
        if candidate in (roots or failed):
            return candidate, checks
    return None, checks


def _merged(own: Check, others: Sequence[tuple[Variation, Result]]) -> Check:
    """Return a clause's gravest check in any variation. A line that is at fault in several is told of once."""
    found = [(variation, _check_of(own.id, variation, result)) for variation, result in others]
    waived = [check for variation, check in found if check.status == "waived"]
    if own.waiver and not own.findings and waived:  # the waiver is needed for a variation alone
        own = waived[0]
    worst = max((_gravity(check) for _, check in found), default=0)
    if worst == 0 or worst < _gravity(own):
        return own
    gravest = sorted(
        (pair for pair in found if _gravity(pair[1]) == worst), key=lambda pair: pair[1].because is not None
    )
    first_variation, first = gravest[0]
    if worst > _gravity(own) or (own.because and first.findings and not first.because):
        own = replace(first, message=f"{first_variation.opening}: {first.message}", findings=())
    elif not own.findings:
        return own
    findings = list(own.findings)
    for variation, check in gravest:
        known = {str(finding.location) for finding in findings}
        if not findings or not check.because:
            fresh = [finding for finding in check.findings if str(finding.location) not in known]
            findings += [replace(finding, seen=f"{variation.opening}: {finding.seen}") for finding in fresh]
    return replace(own, findings=tuple(findings))


def _gravity(check: Check) -> int:
    return _GRAVITY.get(check.status, 0)


def _check_of(clause: str, variation: Variation, result: Result) -> Check:
    """Return a clause's check in one variation. A model that cannot be built or run so gives no output."""
    check = next(check for check in result.checks if check.id == clause)
    if variation.only_warns:
        if check.status == "waived":
            return check
        is_a_cause = check.status == "failed" and not check.because and result.error is None
        return replace(check, status="warned") if is_a_cause else Check(clause, "not-applicable")
    if result.error is None:
        return check
    if not CLAUSES[clause].must or (variation.crash and clause != "shape.output"):
        return Check(clause, "not-applicable")
    if variation.crash:
        crash = variation.crash
        finding = replace(crash.finding("Make it work, or refuse it with an error of your own."), clause=clause)
        return Check(clause, "failed", finding.seen, (finding,), finding.location, case=crash.case, sizes=1)
    return Check(clause, "unverified", result.error, sizes=1)
