"""Compare the code of two models: carry one's weights into the other, and run both."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.measuring.by_part import FRESH
from vitspec.port_results import Comparison, Effect, StageError
from vitspec.porting.accounts import reasons
from vitspec.porting.differences import differences
from vitspec.porting.host import Host
from vitspec.porting.measuring import doubts, ignores_images, images_for, returned_errors, run, stage_errors
from vitspec.porting.pairing import Pair
from vitspec.porting.rounding import ROUNDED
from vitspec.porting.sides import POSITIONS, Progress, Side
from vitspec.porting.transfer import errors_by_role, is_exact_copy, transfer, unmatched
from vitspec.results import TOLERANCE


def on_shared_weights(comparison: Comparison, pair: Pair, progress: Progress) -> Comparison:
    a, b, found = pair.a, pair.b, differences(pair)
    decisive = [one for one in found if one.effect is not Effect.NONE]
    giver, receiver = (b, a) if b.origin else (a, b)
    progress(f"Carrying weights from {giver.label} into {receiver.label}")
    # One direction is not enough: a model that shares or lacks weights fits into a sound one.
    obstacles = [] if decisive else _obstacles(_drawn(receiver), giver)
    words = f"{giver.label}'s from {giver.origin}" if giver.origin else f"drawn for {giver.label}"
    giver = giver if giver.origin else _drawn(giver)
    receiver = _receiving(giver, receiver)
    a, b = (receiver, giver) if b.origin else (giver, receiver)
    errors = errors_by_role(a, b)
    obstacles += [] if decisive else reasons(giver, receiver, unmatched(errors))
    progress("Running both models and their references in float64")
    images = images_for(a)
    ours, theirs = run(a, images), run(b, images)
    stages, outputs = list(stage_errors(ours.stages, theirs.stages)), returned_errors(a, ours, theirs)
    tolerance = tolerance_for(a, b, errors)
    return replace(
        comparison,
        weights=f"{words}, carried into {receiver.label}",
        differences=tuple(found),
        decisive=tuple(decisive),
        stages=tuple(stages),
        outputs=tuple(outputs),
        diverges=_first_over([*stages, *outputs], tolerance),
        tolerance=tolerance,
        doubts=(*obstacles, *doubts(a, b, ours, theirs)),
        is_blind=ignores_images(ours.returned) and ignores_images(theirs.returned),
    )


def tolerance_for(a: Side, b: Side, errors: dict[str, float]) -> float:
    """The wider one only where rounding is all that sets the two apart."""
    return TOLERANCE if is_exact_copy(a, b, errors) or unmatched(errors) else ROUNDED


def _first_over(stages: Sequence[StageError], tolerance: float) -> StageError | None:
    """Heads may come in any order, so maps count only if their block's result does."""
    over = [stage for stage in stages if stage.error > tolerance]
    results = {stage.name for stage in over if not stage.name.endswith(".maps")}
    return next((one for one in over if one.name.replace(".attn.maps", ".attended") in results), None)


def _drawn(side: Side) -> Side:
    return replace(side, weights=side.worker.call(Host.draw, side.request.settings.seed + FRESH))


def _receiving(giver: Side, receiver: Side) -> Side:
    writable = receiver.saved | receiver.trainable
    if giver.architecture.positions == receiver.architecture.positions == "fixed":
        writable -= receiver.roles[POSITIONS].names  # to overwrite a computed table would hide a slip in its formula
    return replace(receiver, weights=transfer(giver, receiver, writable).weights)


def _obstacles(giver: Side, receiver: Side) -> list[str]:
    return list(reasons(giver, receiver, unmatched(errors_by_role(giver, _receiving(giver, receiver)))))
