"""Compare the code of two models: carry one's weights into the other, and run both."""

from collections.abc import Sequence
from dataclasses import replace

from vitspec.measuring.by_part import FRESH
from vitspec.port_results import Comparison, Effect, StageError
from vitspec.porting.accounts import reasons
from vitspec.porting.differences import differences
from vitspec.porting.host import Host
from vitspec.porting.pairing import Pair
from vitspec.porting.rounding import ROUNDED
from vitspec.porting.runs import doubts, ignores_images, images_for, returned_errors, run_side, stage_errors
from vitspec.porting.sides import POSITIONS, Progress, Side
from vitspec.porting.transfer import errors_by_role, is_exact_copy, transfer, unmatched
from vitspec.recovery.limits import GUARD
from vitspec.tolerances import TOLERANCE


def on_shared_weights(comparison: Comparison, pair: Pair, progress: Progress) -> Comparison:
    """Give both models the same weights, those of a checkpoint if there is one, and find where they diverge."""
    a, b = pair.a, pair.b
    found = differences(pair)
    decisive = [difference for difference in found if difference.effect is not Effect.NONE]
    giver, receiver = (b, a) if b.origin else (a, b)
    progress(f"Carrying weights from {giver.label} into {receiver.label}")
    # One direction is not enough: a model that shares or lacks weights fits into a sound one.
    obstacles = [] if decisive else _obstacles(_drawn(receiver), giver)
    words = f"{giver.label}'s from {giver.origin}" if giver.origin else f"drawn for {giver.label}"
    giver = giver if giver.origin else _drawn(giver)
    receiver = _receiving(giver, receiver)
    a, b = (receiver, giver) if b.origin else (giver, receiver)
    errors = errors_by_role(a, b)
    if not decisive:
        obstacles += reasons(giver, receiver, unmatched(errors))
    for side, other in ((a, b), (b, a)):
        obstacles += [f"Only {side.label} has a {limit}." for limit in sorted(side.limits - other.limits - {GUARD})]
    progress("Running both models and their references in float64")
    images = images_for(a)
    ours, theirs = run_side(a, images), run_side(b, images)
    stages = stage_errors(ours.stages, theirs.stages)
    outputs = returned_errors(a, ours, theirs)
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
    """Choose the tolerance for a comparison: the wider one only where rounding is all that sets the two apart."""
    return TOLERANCE if is_exact_copy(a, b, errors) or unmatched(errors) else ROUNDED


def _first_over(stages: Sequence[StageError], tolerance: float) -> StageError | None:
    """Find the first stage that is off. Heads may come in any order, so maps count only if their result does."""
    over = [stage for stage in stages if stage.error > tolerance]
    results = {stage.name for stage in over if not stage.name.endswith(".maps")}
    for stage in over:
        if stage.name.replace(".attn.maps", ".attended") in results:
            return stage
    return None


def _drawn(side: Side) -> Side:
    return replace(side, weights=side.worker.call(Host.draw, side.request.settings.seed + FRESH))


def _receiving(giver: Side, receiver: Side) -> Side:
    writable = receiver.saved | receiver.trainable
    if giver.parts.token_embed.positions == receiver.parts.token_embed.positions == "fixed":
        writable -= receiver.roles[POSITIONS].names  # to overwrite a computed table would hide a slip in its formula
    return replace(receiver, weights=transfer(giver, receiver, writable).weights)


def _obstacles(giver: Side, receiver: Side) -> list[str]:
    return list(reasons(giver, receiver, unmatched(errors_by_role(giver, _receiving(giver, receiver)))))
