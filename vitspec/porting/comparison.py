"""`diff`: do two models compute the same?"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from vitspec.errors import VitspecError, internal_error
from vitspec.locations import line_of
from vitspec.outcome import Crash, Unverified
from vitspec.port_results import Comparison, Effect
from vitspec.porting.cores import unproved_cores, with_cores_matched
from vitspec.porting.differences import differences, undecided_cores
from vitspec.porting.host import Host
from vitspec.porting.messages import Request, Returned, Unrecovered
from vitspec.porting.own_weights import on_own_weights
from vitspec.porting.pairing import Pair, paired
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.runs import images_for, run_side
from vitspec.porting.shared_weights import on_shared_weights
from vitspec.porting.sides import Mapped, Opened, Progress, Side, as_far_as_read, open_model, recovered_past_faults
from vitspec.porting.unread import by_outputs, by_streams, located
from vitspec.recovery.wording import headline
from vitspec.workers.progress import report

# "given": checkpoints and a hub's weights, where there are any. "own": those, or else what the model was built with.
Choice = Literal["given", "drawn", "own"]

_RUN_BOTH = (
    "\nSo no weights can be carried across. To compare the outputs of two models that hold their own, give a "
    "checkpoint for each, or add --as-built (in Python, own_weights=True)."
)
_BLIND = (
    "Both models return the same for every image, as with a head of zeros. So the output error says nothing about "
    "what comes before, and --tolerance cannot decide by it."
)


def compare(
    first: Request,
    second: Request,
    weights: Choice = "given",
    progress: Progress = report,
    tolerance: float | None = None,
) -> Comparison:
    """Load two models and compare them. With `tolerance`, the output error alone decides."""
    published = weights != "drawn"
    with open_model(first, "A", progress, published, second) as a, open_model(second, "B", progress, published, a) as b:
        _check_key_is_used(a, b)
        own_weights = weights == "own" or bool(a.origin and b.origin)
        for side in (a, b):
            if side.origin or own_weights:
                check_reproducible(side, progress)
        if not own_weights or a.input_shape != b.input_shape:
            try:
                sides = recovered_past_faults(a, progress), recovered_past_faults(b, progress)
            except Unrecovered as problem:
                raise Unrecovered(f"{problem}{'' if own_weights else _RUN_BOTH}") from None
            comparison = compare_sides(*sides, own_weights, progress, tolerance)
        else:
            comparison = _each_on_its_own(a, b, progress, tolerance)
        if comparison.equivalent and tolerance is None:
            return _on_other_routes(comparison, a, b, progress)
        return comparison


def _on_other_routes(comparison: Comparison, a: Opened, b: Opened, progress: Progress) -> Comparison:
    """Let an equivalence stand only if each model keeps to the compared route in every dtype and grad mode.

    If both leave it, they may do so alike, which was not compared.
    """
    progress("Listing the routes of both models")
    try:
        found = list(filter(None, [side.worker.call(Host.other_route) for side in (a, b)]))
    except (Crash, Unverified) as problem:
        return replace(comparison, unread=(*comparison.unread, f"Other routes could not be listed. {problem}"))
    if len(found) == 1:
        return replace(comparison, doubts=(*comparison.doubts, *found))
    return replace(comparison, unread=(*comparison.unread, *found))


def _each_on_its_own(first: Opened, second: Opened, progress: Progress, tolerance: float | None) -> Comparison:
    """The models are run before they are read, so that nothing which fails later can cost the output error."""
    progress("Running both models")
    images = images_for(first)
    ours = first.worker.call(Host.run_somehow, first.weights, images)
    theirs = second.worker.call(Host.run_somehow, second.weights, images)
    a, b = as_far_as_read(first, progress), as_far_as_read(second, progress)
    comparison = by_outputs(_begun(a, b), a, b, ours, theirs)
    try:
        if isinstance(a, Side) and isinstance(b, Side) and not (ours.crash or theirs.crash):
            return compare_sides(a, b, True, progress, tolerance, (images, ours, theirs))
        progress("Looking for the streams of one model in the other")
        comparison = by_streams(comparison, a, b, images, ours, theirs)
    except Exception as error:  # it is told, and leaves the parts unverified
        why = str(error) if isinstance(error, VitspecError | Crash | Unverified) else internal_error(error)
        comparison = replace(comparison, unread=(*comparison.unread, f"The parts could not be compared: {why}"))
    return _judged(comparison, a, b, tolerance)


def compare_sides(
    a: Side,
    b: Side,
    own_weights: bool = False,
    progress: Progress = report,
    tolerance: float | None = None,
    ran: tuple[Tensor, Returned, Returned] | None = None,
) -> Comparison:
    """Compare two models that were read whole. `ran` has the images and their outputs, if they have been run."""
    a, b = with_cores_matched(a, b, progress)
    pair = paired(a, b)
    comparison = _begun(a, b)
    undecided = undecided_cores(a)
    if undecided and not own_weights and not differences(pair):
        return replace(comparison, weights="none: they cannot be carried across", unread=tuple(undecided))
    if a.input_shape != b.input_shape:
        found = tuple(differences(pair))
        return replace(
            comparison, weights="none: the models take different images, so neither was run", differences=found
        )
    if tolerance is not None:  # it is for the outputs as they are returned, with no pooling or log-softmax added
        pair = Pair(replace(pair.a, tails={}), replace(pair.b, tails={}), pair.unpaired)
    if not own_weights:
        return _judged(on_shared_weights(comparison, pair, progress), a, b, tolerance)
    progress("Running the references in float64")
    images = ran[0] if ran else images_for(a)
    if ran and not a.parts.token_embed.kept_patches:  # a model that masks must run on the draw that recovery has kept
        ours, theirs = run_side(pair.a, images, ran[1].outputs), run_side(pair.b, images, ran[2].outputs)
    else:
        ours, theirs = run_side(pair.a, images), run_side(pair.b, images)
    comparison = on_own_weights(comparison, pair, images, ours, theirs, progress)
    if comparison.equivalent:
        comparison = replace(comparison, unread=(*comparison.unread, *unproved_cores(a, b)))
    if (
        comparison.diverges and a.parts.first_stream.tokens != b.parts.first_stream.tokens
    ):  # as with padding that is let in
        comparison = located(comparison, pair.a, pair.b, images[:1], (torch.float64, torch.float64))
    return _judged(comparison, a, b, tolerance)


def _begun(a: Mapped, b: Mapped) -> Comparison:
    first, second = [headline(side.parts) or "not read whole" for side in (a, b)]
    origins = [f"from {side.origin}" if side.origin else "as built" for side in (a, b)]
    notes = tuple(dict.fromkeys([*a.notes, *b.notes]))
    weights = f"A's {origins[0]}, and B's {origins[1]}"
    return Comparison((a.request.name, b.request.name), (first, second), weights, notes=notes)


def _judged(comparison: Comparison, a: Mapped, b: Mapped, tolerance: float | None) -> Comparison:
    notes = [*_deviations(comparison, a, b), *comparison.notes]
    if comparison.is_blind:
        notes.append(_BLIND)
    comparison = replace(comparison, notes=tuple(notes))
    if tolerance is None:
        return comparison
    comparison = replace(comparison, tolerance=tolerance, is_tolerance_given=True)
    return replace(comparison, diverges=None) if comparison.equivalent and comparison.explained_by else comparison


def _check_key_is_used(a: Opened, b: Opened) -> None:
    keys = []
    for side in (a, b):
        checkpoint = side.request.checkpoint
        if checkpoint and checkpoint.may_lack_key:
            if side.is_by_key:
                return
            keys.append(checkpoint.key)
    if keys:
        raise VitspecError(f"Neither checkpoint has weights under --weights-key {keys[0]}. Each holds one set.")


def _deviations(comparison: Comparison, a: Mapped, b: Mapped) -> list[str]:
    """Tell of the first deviation of each side under each clause, which shows the side to correct."""
    scale_effects = set()
    for difference in comparison.differences:
        if any(path.endswith("attn.scale") for path in difference.paths):
            scale_effects.add(difference.effect)
    notes = []
    for side in (a, b):
        if not isinstance(side, Side):
            continue
        earliest = {finding.clause: finding for finding in reversed(side.findings)}
        if scale_effects == {Effect.REWRITE}:  # a scale that is folded into the weights needs no correcting
            earliest.pop("scaling.attention", None)
        for clause, finding in earliest.items():
            line = line_of(finding.location) if side.parts.cores else ""  # no difference shows a line inside those
            notes.append(f"{side.label} deviates under {clause}. {finding.seen}{line}")
    return notes
