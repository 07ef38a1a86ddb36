"""Compare two models on their own weights where one was not read whole: by their outputs, and by what was read."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.measuring.case import Outputs
from vitspec.naming import dtype_name
from vitspec.port_results import Comparison, Mismatch, PartDifference, StageError
from vitspec.porting.boundaries import PATCHES, TOKENS, place_of, stages_of
from vitspec.porting.folds import wrong_tensors
from vitspec.porting.host import Host
from vitspec.porting.measuring import ignores_images, paired_outputs, reference_stages
from vitspec.porting.messages import Returned
from vitspec.porting.one_read import doubt_about
from vitspec.porting.rounding import CHANCE, HALVES, ROUNDED, half_of, jittered
from vitspec.porting.sides import PREFIX, Mapped, Side, Unread
from vitspec.porting.transfer import errors_by_role, unmatched
from vitspec.recovery.views import relative_error


def output_errors(ours: Outputs, theirs: Outputs) -> list[StageError]:
    """An output that only one model has is left out, unless it is the first of both: the two then do not match."""
    pairs, errors = paired_outputs(ours, theirs), []
    for number, (name, output) in enumerate(ours.items()):
        if name in pairs:
            error = relative_error(theirs[pairs[name]].squeeze(), output.squeeze())
            errors.append(StageError(f"outputs.{number}", error, name))
        elif number == 0 and pairs and next(iter(theirs)) not in pairs.values():
            errors.append(StageError("outputs.0", math.inf, name))
    return errors


def by_outputs(comparison: Comparison, a: Mapped, b: Mapped, ours: Returned, theirs: Returned) -> Comparison:
    outputs = output_errors(ours.outputs, theirs.outputs)
    narrowest = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    reasons = (side.reason if isinstance(side, Unread) else run.crash for side, run in ((a, ours), (b, theirs)))
    return replace(
        comparison,
        outputs=tuple(outputs),
        precision=dtype_name(narrowest),
        tolerance=ROUNDED,
        is_blind=ignores_images(ours.outputs) and ignores_images(theirs.outputs),
        unread=tuple(filter(None, reasons)),
        notes=(*comparison.notes, *_unpaired(ours.outputs, theirs.outputs)),
    )


def by_streams(
    comparison: Comparison, a: Mapped, b: Mapped, images: Tensor, ours: Returned, theirs: Returned
) -> Comparison:
    """Where the outputs agree, a proof if there is one. Where they do not, what explains it or where it begins."""
    error = comparison.output_error
    if error is None or any(isinstance(side, Unread) and not side.is_alive for side in (a, b)):
        return comparison
    if error <= ROUNDED:
        return comparison if ours.crash or theirs.crash else _proved(comparison, a, b, images, ours, theirs)
    if (half := _half_of_one(a, b)) and not ours.crash:
        rounded = a.worker.call(Host.run_somehow, _as_if_rounded(a, half).weights, images)
        if error <= CHANCE * max(one.error for one in output_errors(ours.outputs, rounded.outputs)):
            return replace(comparison, explained_by=dtype_name(half))
    return located(comparison, a, b, images[:1], (ours.dtype, theirs.dtype))


def _proved(
    comparison: Comparison, a: Mapped, b: Mapped, images: Tensor, ours: Returned, theirs: Returned
) -> Comparison:
    """If one side was read whole, and the other computes what each of its parts does."""
    for known, other, returned in ((a, b, (ours, theirs)), (b, a, (theirs, ours))):
        if isinstance(known, Side) and isinstance(other, Unread):
            if doubt := doubt_about(other, known, images, *returned):
                return replace(comparison, unread=(*comparison.unread, doubt))
            note = (
                f"{other.label} was not read whole, so its rewrites are not listed. Between the same boundaries "
                f"it gives what each part of {known.label} does, on the image and on small and large noise."
            )
            return replace(comparison, unread=(), notes=(*comparison.notes, note))
    return comparison


def located(
    comparison: Comparison, a: Mapped, b: Mapped, image: Tensor, dtypes: tuple[torch.dtype, torch.dtype]
) -> Comparison:
    """At the part that follows the last of one side's streams which the other side computes too."""
    options = zip((a, b), (b, a), (_streams(a, image), _streams(b, image)), reversed(dtypes), strict=True)
    # Padding may count as tokens on one side, and is then more than the other computes.
    known, other, streams, dtype = max(options, key=lambda one: (len(one[2]), -sum(map(len, one[2].values()))))
    if not streams:
        return comparison
    half, names = _half_of_one(a, b), list(streams)
    rounded = _streams(_as_if_rounded(known, half), image) if half else streams
    enough = {name: max(ROUNDED, CHANCE * relative_error(rounded[name], one)) for name, one in streams.items()}
    near = other.worker.call(Host.nearest, other.weights, image, dtype, streams, enough)
    errors = {name: one.error for name, one in near.items()}
    if all(map(math.isinf, errors.values())):  # it computes nothing of that width that torch can see
        return comparison
    start = max((number + 1 for number, name in enumerate(names) if errors[name] <= enough[name]), default=0)
    if start == len(names) and not isinstance(known, Side):
        return comparison
    stage = [*names, "outputs.0"][start]
    error, wrong = errors.get(stage, comparison.output_error or 0), _wrong_tensors(a, b, stage, [*names, "outputs.0"])
    part = PartDifference(place_of(stage, a, b), stage, error, tuple(wrong), is_bound=True)
    return replace(comparison, parts=(part,), diverges=StageError(stage, error), stages=(), consequences=())


def _wrong_tensors(a: Mapped, b: Mapped, stage: str, known: list[str]) -> Iterator[Mismatch]:
    """If both sides have read that part, and it is no chain of steps, which they may number otherwise."""
    within = [TOKENS if stage == PATCHES else stage]
    ours, theirs = ([role for role in side.roles if stages_of(role, known) == within] for side in (a, b))
    roles = [role for role in dict.fromkeys([*ours, *theirs]) if not re.search(r"readouts|\.steps\.", role)]
    a, b = (replace(side, roles={role: side.roles[role] for role in roles if role in side.roles}) for side in (a, b))
    is_read = all(side.roles and (PREFIX in a.roles) == (PREFIX in side.roles) for side in (a, b))
    return wrong_tensors(a, b, roles, unmatched(errors_by_role(a, b))) if is_read else iter(())


def _half_of_one(a: Mapped, b: Mapped) -> torch.dtype | None:
    """The half precision that the weights of one side have been through, and not those of the other."""
    halves = {half_of(side.weights.values()) for side in (a, b)}
    return next((dtype for dtype in HALVES if dtype in halves), None) if len(halves) > 1 else None


def _streams(side: Mapped, image: Tensor) -> Outputs:
    """[tokens, width] after each part that was read, but for the readouts."""
    if isinstance(side, Side):
        stages = {name: stage[0] for name, stage in reference_stages(side, image).items()}
    else:
        stages = side.worker.call(Host.streams_in_part, side.weights, image)
    return {name: one for name, one in stages.items() if one.ndim == 2 and not name.startswith("outputs.")}


def _as_if_rounded(side: Mapped, dtype: torch.dtype) -> Mapped:
    generator = torch.Generator().manual_seed(0)
    moved = {name: jittered(side.weights[name], dtype, generator) for name in sorted(side.trainable)}
    return replace(side, weights=side.weights | moved)


def _unpaired(ours: Outputs, theirs: Outputs) -> Iterator[str]:
    if len(paired_outputs(ours, theirs)) < max(len(ours), len(theirs)):
        first, second = (
            ", ".join(f"`{key}` {list(one.shape)}" for key, one in side.items()) for side in (ours, theirs)
        )
        yield f"Only outputs of the same shape are compared. A returns {first}, and B {second}."
