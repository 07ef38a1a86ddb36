"""`diff`: do two models compute the same?"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from vitspec.errors import VitspecError, internal_error
from vitspec.outcome import Crash, Unverified
from vitspec.port_results import Comparison, Effect
from vitspec.porting.differences import differences
from vitspec.porting.host import Host
from vitspec.porting.measuring import images_for, run
from vitspec.porting.messages import Request, Returned, Unrecovered
from vitspec.porting.own_weights import on_own_weights
from vitspec.porting.pairing import Pair, paired
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.shared_weights import on_shared_weights
from vitspec.porting.sides import Mapped, Opened, Progress, Side, as_far_as_read, open_model, recovered
from vitspec.porting.unread import by_outputs, by_streams, located
from vitspec.recovery.facts import headline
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
    """With `tolerance`, the output error alone decides."""
    published = weights != "drawn"
    with open_model(first, "A", progress, published, second) as a, open_model(second, "B", progress, published, a) as b:
        _check_key_is_used(a, b)
        own_weights = weights == "own" or bool(a.origin and b.origin)
        for side in (a, b):
            if side.origin or own_weights:
                check_reproducible(side, progress)
        if not own_weights or a.input_shape != b.input_shape:
            try:
                sides = recovered(a, progress), recovered(b, progress)
            except Unrecovered as problem:
                raise Unrecovered(f"{problem}{'' if own_weights else _RUN_BOTH}") from None
            return compare_sides(*sides, own_weights, progress, tolerance)
        return _each_on_its_own(a, b, progress, tolerance)


def _each_on_its_own(first: Opened, second: Opened, progress: Progress, tolerance: float | None) -> Comparison:
    """The models are run before they are read, so that nothing which fails later can cost the output error."""
    progress("Running both models")
    images = images_for(first)
    ours, theirs = (side.worker.call(Host.run_somehow, side.weights, images) for side in (first, second))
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
    """`ran` has the images and the outputs of the two, if they have been run on their own weights."""
    pair, comparison = paired(a, b), _begun(a, b)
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
    # A model that masks at random runs on the draw that recovery has kept.
    outputs = [one.outputs for one in ran[1:]] if ran and not a.architecture.kept_patches else [None, None]
    ours, theirs = run(pair.a, images, outputs[0]), run(pair.b, images, outputs[1])
    comparison = on_own_weights(comparison, pair, images, ours, theirs, progress)
    if comparison.diverges and a.architecture.tokens != b.architecture.tokens:  # as with padding that is let in
        comparison = located(comparison, pair.a, pair.b, images[:1], (torch.float64, torch.float64))
    return _judged(comparison, a, b, tolerance)


def _begun(a: Mapped, b: Mapped) -> Comparison:
    first, second = (headline(side.architecture) if isinstance(side, Side) else "not read whole" for side in (a, b))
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
    given = [(side, one) for side in (a, b) if (one := side.request.checkpoint) and one.may_lack_key]
    if given and not any(side.is_by_key for side, _ in given):
        raise VitspecError(f"Neither checkpoint has weights under --weights-key {given[0][1].key}. Each holds one set.")


def _deviations(comparison: Comparison, a: Mapped, b: Mapped) -> list[str]:
    """They tell which side to correct. An attention scale that is folded into the weights needs no correcting."""
    scales = {one.effect for one in comparison.differences if any(path.endswith("attn.scale") for path in one.paths)}
    sides = (side for side in (a, b) if isinstance(side, Side))
    first = {(side.label, finding.clause): finding for side in sides for finding in reversed(side.findings)}
    return [
        f"{label} deviates under {clause}. {finding.seen}"
        for (label, clause), finding in first.items()
        if not (clause == "scaling.attention" and scales == {Effect.REWRITE})
    ]
