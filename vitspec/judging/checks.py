"""Make one check of how a clause's rules have ended at each size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.outcome import Held, NotLookedAt, Outcome, findings_of, gravest, is_refuted
from vitspec.results import Check, Finding, Omission

RUNS = "shape.output"


def check_of(
    clause: str, by_size: Sequence[Mapping[str, Outcome]], settings: Settings, has_enough_sizes: bool
) -> Check:
    """A clause passes if some rule has held, none is broken, and each of the others had nothing to look at."""
    by_rule = _by_rule(by_size, settings)
    outcomes = list(by_rule.values())
    unseen = {rule: outcome for rule, outcome in by_rule.items() if isinstance(outcome, NotLookedAt)}
    omissions = tuple(Omission(rule, outcome.reason, outcome.is_absent) for rule, outcome in unseen.items())
    doubt = next((outcome for outcome in unseen.values() if not outcome.is_absent), None)
    seen = " ".join(dict.fromkeys(outcome.seen for outcome in outcomes if isinstance(outcome, Held)))
    sizes = sum(not any(map(_is_behind_a_crash, at_size.values())) for at_size in by_size) or len(by_size)
    check = Check(clause, "unverified", sizes=sizes, not_looked_at=omissions)

    waiver = settings.waivers.get(clause)
    if CLAUSES[clause].needs_weights and settings.weights is None:
        waiver = None  # it is for the runs that are given a checkpoint
    if findings := findings_of(outcomes):
        check = with_findings(check, findings)
        if waiver:
            return replace(check, status="waived", waiver=waiver)
        if settings.strict or (CLAUSES[clause].must and is_refuted(outcomes)):
            return replace(check, status="failed")
        if not (doubt and CLAUSES[clause].must):
            return replace(check, status="warned")
    if doubt:
        return replace(check, message=doubt.reason, location=doubt.location, because=doubt.because)
    if not outcomes:
        return replace(check, message="conformance/ has no rule for it.")
    if seen and not has_enough_sizes:
        return replace(check, message=f"The constructor accepted only {sizes} of the drawn sizes.")
    if waiver and settings.strict and not settings.is_option_case:
        message = "The clause holds, so its waiver is no longer needed. Remove the waiver."
        return replace(check, status="failed", message=message, waiver=waiver)
    if seen:
        return replace(check, status="passed", message=seen, waiver=waiver)
    return replace(check, status="not-applicable", message=omissions[0].reason, waiver=waiver)


def with_findings(check: Check, findings: tuple[Finding, ...]) -> Check:
    message = f"{findings[0].seen} {findings[0].expected}".strip()
    return replace(check, message=message, findings=findings, location=findings[0].location)


def _by_rule(by_size: Sequence[Mapping[str, Outcome]], settings: Settings) -> dict[str, Outcome]:
    """The gravest outcome of each rule.

    A crash at some sizes is the failure of `shape.output`, so a rule is judged on the sizes that run. If that failure
    is waived, the user has said that the model is not for the other sizes.
    """
    collected: dict[str, list[Outcome]] = {}
    for at_size in by_size:
        for rule, outcome in at_size.items():
            collected.setdefault(rule, []).append(outcome)
    by_rule = {}
    for rule, outcomes in collected.items():
        running = [outcome for outcome in outcomes if not _is_behind_a_crash(outcome)]
        by_rule[rule] = gravest(running or outcomes)
    if RUNS in settings.waivers and any(isinstance(outcome, Held) for outcome in by_rule.values()):
        for rule, outcome in by_rule.items():
            if isinstance(outcome, NotLookedAt) and outcome.because == RUNS:
                by_rule[rule] = replace(outcome, is_absent=True)
    return by_rule


def _is_behind_a_crash(outcome: Outcome) -> bool:
    return isinstance(outcome, NotLookedAt) and outcome.because == RUNS
