"""`diff`: do two models compute the same?"""

from dataclasses import replace
from typing import Literal

from vitspec.measuring.by_part import FRESH
from vitspec.port_results import Comparison, StageError
from vitspec.porting.accounts import reasons
from vitspec.porting.differences import differences, has_rounded_constants
from vitspec.porting.host import Host, Request
from vitspec.porting.measuring import ROUNDED, Run, images_for, run, stage_errors
from vitspec.porting.mismatches import mismatches
from vitspec.porting.naming import some
from vitspec.porting.pairing import paired
from vitspec.porting.sides import POSITIONS, Progress, Side, open_model, quiet, recovered
from vitspec.porting.transfer import errors_by_role, transfer, unmatched
from vitspec.recovery.facts import headline
from vitspec.results import TOLERANCE

# "given": checkpoints and a hub's weights, where there are any. "own": those, or else what the model was built with.
Choice = Literal["given", "drawn", "own"]

_FLOAT64_ROUNDING = 1e-14  # of a weight that went through a sum or two


def compare(first: Request, second: Request, weights: Choice = "given", progress: Progress = quiet) -> Comparison:
    published = weights != "drawn"
    with open_model(first, "A", progress, published, second) as a, open_model(second, "B", progress, published, a) as b:
        return compare_sides(recovered(a, progress), recovered(b, progress), weights == "own", progress)


def compare_sides(a: Side, b: Side, own_weights: bool = False, progress: Progress = quiet) -> Comparison:
    pair, separate = paired(a, b), own_weights or bool(a.origin and b.origin)
    comparison = Comparison(
        names=(a.request.name, b.request.name),
        headlines=(headline(a.architecture), headline(b.architecture)),
        weights="none: the models take different images, so neither was run",
        separate=separate,
        differences=tuple(differences(pair)),
        notes=_deviations(a, b),
    )
    if a.input_shape != b.input_shape:
        return comparison
    return (_on_own_weights if separate else _on_shared_weights)(comparison, pair.a, pair.b, progress)


def returned_errors(a: Side, ours: Run, theirs: Run) -> list[StageError]:
    """Under A's names for its outputs."""
    names = {binding.stage: name for name, binding in reversed(list(a.outputs.items()))}
    return [replace(one, name=f"returned `{names[one.name]}`") for one in stage_errors(ours.returned, theirs.returned)]


def tolerance_for(a: Side, b: Side, errors: dict[str, float]) -> float:
    """The wider one only where rounding is all that sets the two apart."""
    rounded = has_rounded_constants(a, b) or any(error > _FLOAT64_ROUNDING for error in errors.values())
    return ROUNDED if rounded and not unmatched(errors) else TOLERANCE


def _on_own_weights(comparison: Comparison, a: Side, b: Side, progress: Progress) -> Comparison:
    errors = errors_by_role(a, b)
    comparison = _measured(
        replace(comparison, weights=f"A's {_origin(a)}, and B's {_origin(b)}"), a, b, errors, progress
    )
    if not (wrong := unmatched(errors)):
        return comparison
    if comparison.equivalent:
        names = list(dict.fromkeys(name for role in wrong if role in b.roles for name in b.names(role)))
        return replace(comparison, notes=(*comparison.notes, f"These tensors differ to no effect: {some(names)}."))
    progress("Comparing the weights")
    return replace(comparison, mismatches=tuple(mismatches(a, b, wrong)))


def _on_shared_weights(comparison: Comparison, a: Side, b: Side, progress: Progress) -> Comparison:
    giver, receiver = (b, a) if b.origin else (a, b)
    progress(f"Carrying weights from {giver.label} into {receiver.label}")
    # One direction is not enough: a model that shares or lacks weights fits into a sound one.
    doubts = [] if comparison.decisive else _obstacles(_drawn(receiver), giver)
    words = f"{giver.label}'s {_origin(giver)}" if giver.origin else f"drawn for {giver.label}"
    giver = giver if giver.origin else _drawn(giver)
    receiver = _receiving(giver, receiver)
    a, b = (receiver, giver) if b.origin else (giver, receiver)
    errors = errors_by_role(a, b)
    doubts += [] if comparison.decisive else reasons(giver, receiver, unmatched(errors))
    comparison = replace(comparison, weights=f"{words}, carried into {receiver.label}", doubts=tuple(doubts))
    return _measured(comparison, a, b, errors, progress)


def _measured(comparison: Comparison, a: Side, b: Side, errors: dict[str, float], progress: Progress) -> Comparison:
    images, runs = images_for(a), []
    for side in (a, b):
        progress(f"Running {side.label} and its reference in float64")
        runs.append(run(side, images))
    return replace(
        comparison,
        stages=tuple(stage_errors(runs[0].stages, runs[1].stages)),
        outputs=tuple(returned_errors(a, *runs)),
        tolerance=tolerance_for(a, b, errors),
        doubts=(*comparison.doubts, *_doubts(a, runs[0]), *_doubts(b, runs[1]), *_coverage(*runs)),
    )


def _drawn(side: Side) -> Side:
    return replace(side, weights=side.worker.call(Host.draw, side.request.settings.seed + FRESH))


def _receiving(giver: Side, receiver: Side) -> Side:
    writable = receiver.saved | receiver.trainable
    if giver.architecture.positions == receiver.architecture.positions == "fixed":
        writable -= receiver.roles[POSITIONS].names  # to overwrite a computed table would hide a slip in its formula
    return replace(receiver, weights=transfer(giver, receiver, writable).weights)


def _obstacles(giver: Side, receiver: Side) -> list[str]:
    return list(reasons(giver, receiver, unmatched(errors_by_role(giver, _receiving(giver, receiver)))))


def _origin(side: Side) -> str:
    return f"from {side.origin}" if side.origin else "as built"


def _doubts(side: Side, measured: Run) -> list[str]:
    if measured.reference_error <= TOLERANCE:
        return []
    return [
        f"{side.label} leaves its own recovered architecture by {measured.reference_error:.1e} on a batch under "
        "no_grad. It may mix images, draw random numbers or take another path there. `vitspec check` finds the line."
    ]


def _coverage(ours: Run, theirs: Run) -> list[str]:
    shared = (stage for stage in ours.returned if stage in theirs.returned)
    counts = {stage: [int((~one.returned[stage][0].isnan()).sum()) for one in (ours, theirs)] for stage in shared}
    return [
        f"A and B return different tokens of `{stage}`: {first} and {second} values."
        for stage, (first, second) in counts.items()
        if ours.returned[stage].shape == theirs.returned[stage].shape
        and not ours.returned[stage].isnan().equal(theirs.returned[stage].isnan())
    ]


def _deviations(a: Side, b: Side) -> tuple[str, ...]:
    """They tell which side to correct."""
    first = {(side.label, finding.clause): finding for side in (a, b) for finding in reversed(side.findings)}
    return tuple(f"{label} deviates under {clause}. {finding.seen}" for (label, clause), finding in first.items())
