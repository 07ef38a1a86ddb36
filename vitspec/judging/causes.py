"""Which failure explains which."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.results import Check

FIRST = ("shape.output", "training.eval", "permutation.batch")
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


def stage_of(check: Check) -> float | None:
    return min((finding.stage for finding in check.findings if finding.stage is not None), default=None)


def precedence(check: Check) -> tuple[float, float]:
    if check.id in FIRST:
        return 0, FIRST.index(check.id)
    if not check.findings:
        return 4, 0  # a waiver that is not needed, under --vit-strict
    if (stage := stage_of(check)) is not None:
        return 1, stage
    rank = next((rank for rank, start in enumerate(LAST) if check.id.startswith(start)), None)
    return (3, 0) if rank is None else (2, rank + (0.5 if check.findings[0].follows else 0))


def explained(checks: Sequence[Check]) -> tuple[str | None, list[Check]]:
    """The cause, and the checks with `because` set on those that only follow from another."""
    failed = sorted((check for check in checks if check.status == "failed"), key=precedence)
    if not failed:
        return None, list(checks)
    roots: list[Check] = []
    because: dict[str, str | None] = {}
    for check in failed:
        because[check.id] = _explanation(check, roots, {one.id for one in failed})
        roots += [] if because[check.id] else [check]
    cause = roots[0].id
    for check in checks:
        if check.status == "unverified" and check.sizes:
            reason = check.because or (cause if cause in FIRST else None)
            because[check.id] = because.get(reason or "") or reason
        elif check.status == "warned" and check.id in DOWNSTREAM:
            because[check.id] = cause
        elif check.status == "warned" and check.findings:
            because[check.id] = next((one for one in check.findings[0].follows if one in because), None)
    return cause, [replace(check, because=because.get(check.id, check.because)) for check in checks]


def _explanation(check: Check, roots: Sequence[Check], failed: set[str]) -> str | None:
    if follows := next((one for one in check.findings[0].follows if one in failed), None) if check.findings else None:
        return follows
    # A crash at some size explains the least of what was measured where the model runs.
    for root in sorted(roots, key=lambda root: root.id == "shape.output") if check.findings else ():
        same_line = check.location is not None and check.location == root.location
        # One image alone shows a fault of the batch as something else, on the same line.
        if same_line and (root.id in FIRST or stage_of(check) is None):
            return root.id
        if (
            check.id in DOWNSTREAM
            and stage_of(check) is None
            and not check.findings[0].follows
            and root.id not in APART
        ):
            return root.id
        if check.id == "equivalence.paths" and root.id in FIRST:
            return root.id
    return None
