"""Make one check of how a clause's rules have ended at each size, and decide which failed check explains which."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.outcome import Held, NotLookedAt, Outcome, findings_of, gravest, is_refuted
from vitspec.results import Check, Finding, Omission

RUNS = "shape.output"
# These come before any fault at a stage, in this order: the model does not run, or not the same way twice.
FIRST = ("shape.output", "training.eval", "permutation.batch")
# The beginnings of the ids that come after those faults, in this order.
LAST = ("training.", "scaling.parameters", "structure.options", "permutation.", "structure.locked", "equivalence.")
# Any earlier fault breaks these as well, unless they have a finding at a stage of their own.
DOWNSTREAM = {
    "equivalence.forward",
    "equivalence.gradients",
    "equivalence.precision",
    "scaling.parameters",
    "scaling.compute",
    "permutation.sensitive",
    "permutation.invariant",
    "permutation.reach",
}
# These leave one call in eval mode as it should be, so they explain none of those.
APART = (
    "structure.locked",
    "structure.options",
    "training.dropout",
    "training.state",
    "training.start",
    "weights.finite",
)


def check_of(
    clause: str, by_size: Sequence[Mapping[str, Outcome]], settings: Settings, has_enough_sizes: bool
) -> Check:
    """Make a clause's check from the outcomes of its rules at each size.

    A clause passes if some rule has held, none is broken, and each of the others had nothing to look at.
    """
    by_rule = _by_rule(by_size, settings)
    outcomes = list(by_rule.values())
    omissions = []
    doubt = None  # the first rule that had a subject, and could not look at it
    for rule, outcome in by_rule.items():
        if isinstance(outcome, NotLookedAt):
            omissions.append(Omission(rule, outcome.reason, outcome.is_absent))
            if doubt is None and not outcome.is_absent:
                doubt = outcome
    held = [outcome.seen for outcome in outcomes if isinstance(outcome, Held)]
    seen = " ".join(dict.fromkeys(held))
    running = [at_size for at_size in by_size if not any(map(_is_behind_a_crash, at_size.values()))]
    sizes = len(running or by_size)
    check = Check(clause, "unverified", sizes=sizes, not_looked_at=tuple(omissions))

    waiver = settings.waivers.get(clause)
    if CLAUSES[clause].needs_weights and settings.weights is None:
        waiver = None  # it is for the runs that are given a checkpoint
    findings = findings_of(outcomes)
    if findings:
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
    if waiver and settings.strict and not settings.is_variation:
        message = "The clause holds, so its waiver is no longer needed. Remove the waiver."
        return replace(check, status="failed", message=message, waiver=waiver)
    if seen:
        return replace(check, status="passed", message=seen, waiver=waiver)
    return replace(check, status="not-applicable", message=omissions[0].reason, waiver=waiver)


def with_findings(check: Check, findings: tuple[Finding, ...]) -> Check:
    """Return the check with these findings, of which the first gives its message and its line."""
    message = f"{findings[0].seen} {findings[0].expected}".strip()
    return replace(check, message=message, findings=findings, location=findings[0].location)


def _by_rule(by_size: Sequence[Mapping[str, Outcome]], settings: Settings) -> dict[str, Outcome]:
    """Return the gravest outcome of each rule at any size.

    A crash at some sizes is the failure of `shape.output`, so a rule is judged on the sizes that run. A rule that
    cannot look past a waived failure has nothing to look at, unless the model has crashed wherever it was tried.
    """
    collected: dict[str, list[Outcome]] = {}
    for at_size in by_size:
        for rule, outcome in at_size.items():
            collected.setdefault(rule, []).append(outcome)
    by_rule = {}
    for rule, outcomes in collected.items():
        running = [outcome for outcome in outcomes if not _is_behind_a_crash(outcome)]
        by_rule[rule] = gravest(running or outcomes)
    has_run = any(isinstance(outcome, Held) for outcome in by_rule.values())
    for rule, outcome in by_rule.items():
        if _is_behind_a_crash(outcome) and not has_run:
            continue
        if isinstance(outcome, NotLookedAt) and outcome.because in settings.waivers:
            by_rule[rule] = replace(outcome, reason=f"{outcome.reason} That is waived.", is_absent=True)
    return by_rule


def _is_behind_a_crash(outcome: Outcome) -> bool:
    return isinstance(outcome, NotLookedAt) and outcome.because == RUNS


def _stage_of(check: Check) -> float | None:
    """Return how far into the model a check's earliest finding lies, if any has a place there."""
    stages = [finding.stage for finding in check.findings if finding.stage is not None]
    return min(stages, default=None)


def _precedence(check: Check) -> tuple[int, float]:
    """Return the key that sorts failed checks, with the likeliest cause first."""
    if check.id in FIRST:
        return 0, float(FIRST.index(check.id))
    if not check.findings:
        return 4, 0.0  # a waiver that is not needed, under --vit-strict
    stage = _stage_of(check)
    if stage is not None:
        return 1, stage
    for rank, start in enumerate(LAST):
        if check.id.startswith(start):
            return 2, rank + (0.5 if check.findings[0].follows else 0.0)
    return 3, 0.0


def explained(checks: Sequence[Check]) -> tuple[str | None, list[Check]]:
    """Return the id of the cause, and the checks with `because` set on those that only follow from another."""
    failed = sorted((check for check in checks if check.status == "failed"), key=_precedence)
    if not failed:
        return None, list(checks)
    failed_ids = {check.id for check in failed}
    roots: list[Check] = []
    because: dict[str, str | None] = {}
    for check in failed:
        because[check.id] = _explanation(check, roots, failed_ids)
        if not because[check.id]:
            roots.append(check)

    cause = roots[0].id
    for check in checks:
        if check.status == "unverified" and check.sizes:
            reason = check.because
            if not reason and cause in FIRST:
                reason = cause
            because[check.id] = because.get(reason or "") or reason
        elif check.status == "warned" and check.id in DOWNSTREAM:
            because[check.id] = cause
        elif check.status == "warned" and check.findings:
            because[check.id] = followed(check, because)
    return cause, [replace(check, because=because.get(check.id, check.because)) for check in checks]


def followed(check: Check, among: Container[str]) -> str | None:
    """Return the first clause of `among` from which the check's own finding says that it follows."""
    for clause in check.findings[0].follows:
        if clause in among:
            return clause
    return None


def _explanation(check: Check, roots: Sequence[Check], failed: set[str]) -> str | None:
    """Return the id of the failure that explains this one, or None if it is a root itself."""
    if not check.findings:
        return None
    cause = followed(check, failed)
    if cause:
        return cause
    has_stage = _stage_of(check) is not None
    is_downstream = check.id in DOWNSTREAM and not has_stage and not check.findings[0].follows
    # A crash at some size explains the least of what was measured where the model runs.
    for root in sorted(roots, key=lambda root: root.id == RUNS):
        is_same_line = check.location is not None and check.location == root.location
        # One image alone shows a fault of the batch as something else, on the same line.
        if is_same_line and (root.id in FIRST or not has_stage):
            return root.id
        if is_downstream and root.id not in APART:
            return root.id
        if check.id == "equivalence.paths" and root.id in FIRST:
            return root.id
    return None
