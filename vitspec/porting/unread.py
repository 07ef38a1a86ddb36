"""Compare two models on their own weights where one was not read whole: by their outputs, and by what was read.

The streams of the side that was read are looked for among all the tensors that the other computes. Where the outputs
agree, that can prove the two equivalent. Where they do not, it shows the part at which they begin to differ.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.measuring.verification import bound_outputs
from vitspec.naming import dtype_name
from vitspec.numerics import Outputs, relative_error
from vitspec.port_results import Comparison, Mismatch, PartDifference, StageError
from vitspec.porting.by_part import (
    PATCHES,
    TOKENS,
    PartErrorScale,
    boundaries,
    forced,
    in_float32,
    place_of,
    stages_of,
    with_noise,
)
from vitspec.porting.differences import norms_of
from vitspec.porting.folds import wrong_tensors
from vitspec.porting.host import Host
from vitspec.porting.messages import Returned
from vitspec.porting.rounding import CHANCE, FOLDS, HALVES, ROUNDED, half_of, jittered
from vitspec.porting.runs import Stages, ignores_images, paired_outputs, reference_stages, run_side
from vitspec.porting.sides import PREFIX, Mapped, Side, Unread
from vitspec.porting.streams import NearestTensor
from vitspec.porting.transfer import errors_by_role, unmatched
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import NormSpec, PoolSpec
from vitspec.tolerances import NEARLY, TOLERANCE

_NOISE_SIZES = (1.0, 1e-4, 1e3)  # a small stream shows a norm's eps, and a large one a clamp


def by_outputs(comparison: Comparison, a: Mapped, b: Mapped, ours: Returned, theirs: Returned) -> Comparison:
    """Fill in what the outputs alone can tell, and why each side cannot tell more."""
    reasons = []
    for side, returned in ((a, ours), (b, theirs)):
        reason = side.reason if isinstance(side, Unread) else returned.crash
        if reason:
            reasons.append(reason)
    notes = list(comparison.notes)
    if len(paired_outputs(ours.outputs, theirs.outputs)) < max(len(ours.outputs), len(theirs.outputs)):
        shapes = f"A returns {_shapes(ours.outputs)}, and B {_shapes(theirs.outputs)}"
        notes.append(f"Only outputs of the same shape are compared. {shapes}.")
    narrowest = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    return replace(
        comparison,
        outputs=tuple(_output_errors(ours.outputs, theirs.outputs)),
        precision=dtype_name(narrowest),
        tolerance=ROUNDED,
        is_blind=ignores_images(ours.outputs) and ignores_images(theirs.outputs),
        unread=tuple(reasons),
        notes=tuple(notes),
    )


def by_streams(
    comparison: Comparison, a: Mapped, b: Mapped, images: Tensor, ours: Returned, theirs: Returned
) -> Comparison:
    """Add a proof if the outputs agree and there is one. If they do not, add what explains it or where it begins."""
    error = comparison.output_error
    if error is None or any(isinstance(side, Unread) and not side.is_alive for side in (a, b)):
        return comparison
    if error <= ROUNDED:
        return comparison if ours.crash or theirs.crash else _proved(comparison, a, b, images, ours, theirs)
    half = _half_of_one(a, b)
    if half and not ours.crash:
        rounded = a.worker.call(Host.run_somehow, _as_if_rounded(a, half).weights, images)
        effect = max(output.error for output in _output_errors(ours.outputs, rounded.outputs))
        if error <= CHANCE * effect:
            return replace(comparison, explained_by=dtype_name(half))
    return located(comparison, a, b, images[:1], (ours.dtype, theirs.dtype))


def located(
    comparison: Comparison, a: Mapped, b: Mapped, image: Tensor, dtypes: tuple[torch.dtype, torch.dtype]
) -> Comparison:
    """Place the divergence at the part that follows the last of one side's streams which the other computes too."""
    streams_of_a, streams_of_b = _streams(a, image), _streams(b, image)
    if _merit(streams_of_a) >= _merit(streams_of_b):
        known, other, streams, dtype = a, b, streams_of_a, dtypes[1]
    else:
        known, other, streams, dtype = b, a, streams_of_b, dtypes[0]
    if not streams:
        return comparison

    half = _half_of_one(a, b)
    rounded = _streams(_as_if_rounded(known, half), image) if half else streams
    enough = {name: max(ROUNDED, CHANCE * relative_error(rounded[name], stream)) for name, stream in streams.items()}
    near = other.worker.call(Host.nearest, other.weights, image, dtype, streams, enough)
    if all(math.isinf(found.error) for found in near.values()):  # it computes nothing of that width that torch can see
        return comparison

    stages = [*streams, "outputs.0"]
    stage = stages[0]
    for name, following in zip(streams, stages[1:], strict=True):
        if near[name].error <= enough[name]:
            stage = following
    if stage not in streams and not isinstance(known, Side):  # all that was read agrees
        return comparison
    error = near[stage].error if stage in near else comparison.output_error or 0
    wrong = _wrong_tensors(a, b, stage, stages)
    part = PartDifference(place_of(stage, a, b), stage, error, tuple(wrong), is_bound=True)
    return replace(comparison, parts=(part,), diverges=StageError(stage, error), stages=(), consequences=())


def why_not_equivalent(other: Unread, known: Side, images: Tensor, ours: Returned, theirs: Returned) -> str | None:
    """Try to prove a model that was not read against one that was. Return what stands in the way, or None.

    `ours` is what `known` has returned. Its streams are found in the other model, and so cut that into stretches. Each
    stretch is then given the same image stream and the same noise on both sides, and must give the same result.
    """
    own = run_side(known, images, ours.outputs)
    pairs = paired_outputs(ours.outputs, theirs.outputs)
    if own.reference_error > TOLERANCE or not len(pairs) == len(ours.outputs) == len(theirs.outputs):
        return f"{known.label} cannot stand for it, since it leaves its own reference or has other outputs."

    stages = boundaries(name for name in own.stages if not name.startswith("outputs."))
    streams = {name: own.stages[name][0] for name in stages}
    enough = dict.fromkeys(stages, ROUNDED)
    found = _in_order(other.worker.call(Host.nearest, other.weights, images[:1], torch.float64, streams, enough))

    readouts = {binding.stage: name for name, binding in known.outputs.items() if binding.is_readout}
    given = with_noise({name: own.stages[name] for name in (*found, *readouts)}, _NOISE_SIZES)
    batch = images[torch.arange(1 + len(_NOISE_SIZES)) % len(images)]
    expected = _as_returned(known, readouts, forced(known, batch, given))
    rounded = _as_returned(known, readouts, forced(known, batch, given, in_float32))

    runs = other.worker.call(Host.replacing, other.weights, batch, found, {name: given[name] for name in found})
    actual = {}
    for name in found:
        actual[name] = torch.stack([arrived[name] for _, arrived in runs])
    for stage, name in readouts.items():
        actual[stage] = torch.stack([outputs[pairs[name]].flatten() for outputs, _ in runs])

    scale = PartErrorScale(expected, given, {name: len(tensor.rows) for name, tensor in found.items()})
    for name, stretch in _stretches(stages, list(found), list(readouts)).items():
        error = scale.error(name, actual, expected)
        if error > max(NEARLY, FOLDS * scale.error(name, rounded, expected)):
            return f"On the same small or large noise, the two differ by {error:.1e} at `{name}`, as with another eps."
        if not scale.responds(name) or (error > TOLERANCE and _may_hide_a_norm(known, other, stretch, stages)):
            return f"The part that ends at `{name}` agrees, but another eps or a zero weight could hide in it."
    return None


def _proved(
    comparison: Comparison, a: Mapped, b: Mapped, images: Tensor, ours: Returned, theirs: Returned
) -> Comparison:
    for known, other, returned in ((a, b, (ours, theirs)), (b, a, (theirs, ours))):
        if not (isinstance(known, Side) and isinstance(other, Unread)):
            continue
        doubt = why_not_equivalent(other, known, images, *returned)
        if doubt:
            return replace(comparison, unread=(*comparison.unread, doubt))
        note = (
            f"{other.label} was not read whole, so its rewrites are not listed. Between the same boundaries "
            f"it gives what each part of {known.label} does, on the image and on small and large noise."
        )
        return replace(comparison, unread=(), notes=(*comparison.notes, note))
    return comparison


def _output_errors(ours: Outputs, theirs: Outputs) -> list[StageError]:
    """An output that only one model has is left out, unless it is the first of both: the two then do not match."""
    pairs = paired_outputs(ours, theirs)
    errors = []
    for number, (name, output) in enumerate(ours.items()):
        if name in pairs:
            error = relative_error(theirs[pairs[name]].squeeze(), output.squeeze())
            errors.append(StageError(f"outputs.{number}", error, name))
        elif number == 0 and pairs and list(theirs)[0] not in pairs.values():
            errors.append(StageError("outputs.0", math.inf, name))
    return errors


def _shapes(outputs: Outputs) -> str:
    return ", ".join(f"`{name}` {list(output.shape)}" for name, output in outputs.items())


def _streams(side: Mapped, image: Tensor) -> Outputs:
    """Return the stream [tokens, width] after each part that was read, but for the readouts."""
    if isinstance(side, Side):
        stages = {name: stage[0] for name, stage in reference_stages(side, image).items()}
    else:
        stages = side.worker.call(Host.streams_in_part, side.weights, image)
    return {name: stage for name, stage in stages.items() if stage.ndim == 2 and not name.startswith("outputs.")}


def _merit(streams: Outputs) -> tuple[int, int]:
    """Prefer more streams, and then shorter ones: padding may count as tokens, and is more than the other computes."""
    return len(streams), -sum(len(stream) for stream in streams.values())


def _wrong_tensors(a: Mapped, b: Mapped, stage: str, known: list[str]) -> list[Mismatch]:
    """Name the wrong tensors of a part that both sides have read. They may number the steps of a chain otherwise."""
    within = [TOKENS if stage == PATCHES else stage]
    roles = []
    for role in dict.fromkeys([*a.roles, *b.roles]):
        if stages_of(role, known) == within and not re.search(r"readouts|\.steps\.", role):
            roles.append(role)
    a = replace(a, roles={role: a.roles[role] for role in roles if role in a.roles})
    b = replace(b, roles={role: b.roles[role] for role in roles if role in b.roles})
    if not (a.roles and b.roles) or (PREFIX in a.roles) != (PREFIX in b.roles):
        return []
    return list(wrong_tensors(a, b, roles, unmatched(errors_by_role(a, b))))


def _half_of_one(a: Mapped, b: Mapped) -> torch.dtype | None:
    """Find the half precision that the weights of one side have been through, and not those of the other."""
    halves = {half_of(a.weights.values()), half_of(b.weights.values())}
    for dtype in HALVES:
        if dtype in halves and len(halves) > 1:
            return dtype
    return None


def _as_if_rounded(side: Mapped, dtype: torch.dtype) -> Mapped:
    generator = torch.Generator().manual_seed(0)
    moved = {name: jittered(side.weights[name], dtype, generator) for name in sorted(side.trainable)}
    return replace(side, weights=side.weights | moved)


def _as_returned(side: Side, readouts: Mapping[str, str], stages: Stages) -> Stages:
    """Lay the results of the readouts out as the model's own outputs, each as one row for each image."""
    bindings = {stage: side.outputs[name] for stage, name in readouts.items()}
    laid_out = dict(stages)
    for stage, output in bound_outputs(bindings, stages).items():
        laid_out[stage] = output.flatten(1)
    return laid_out


def _in_order(near: Mapping[str, NearestTensor]) -> dict[str, NearestTensor]:
    """Keep the streams that were really found, each after the one before it."""
    found = {}
    last = -1
    for name, tensor in near.items():
        if tensor.error <= ROUNDED and tensor.number > last:
            found[name] = tensor
            last = tensor.number
    return found


def _stretches(stages: Sequence[str], found: Sequence[str], readouts: Sequence[str]) -> dict[str, list[str]]:
    """For each boundary that both models have, list the stages of all the parts since the one before."""
    stretches = {}
    pending: list[str] = []
    for name in stages:
        pending.append(name)
        if name in found:
            stretches[name] = pending
            pending = []
    for name in readouts:
        stretches[name] = [*pending, name]
    return stretches


def _may_hide_a_norm(known: Side, other: Unread, stretch: Sequence[str], stages: Sequence[str]) -> bool:
    """A small stream shows only the eps of a norm that reads it directly. Any other norm must have been read."""
    read = norms_of(other.parts)
    direct = _norms_on_the_stream(known.parts)
    for path, norm in norms_of(known.parts).items():
        shows_at = stages_of(path, [*stages, stretch[-1]])
        if set(shows_at).isdisjoint(stretch) or (path in direct and stretch[0] in shows_at):
            continue
        if path not in read or _formula(read[path]) != _formula(norm):
            return True
    return False


def _norms_on_the_stream(parts: PartList) -> set[str]:
    """Return the paths at which a norm would take the stream of a boundary as it is."""
    paths = set()
    for number, steps in enumerate(parts.readouts):
        is_pooled_first = bool(steps) and isinstance(steps[0], PoolSpec)
        paths.add(f"readouts.{number}.{int(is_pooled_first)}")
    for part in parts:
        if part.block is None or (part.block == 0 and parts.input_norm):
            continue
        for path, branch in part.branches.items():
            if branch.residual.placement == "pre":
                paths.add(f"{path}_residual.norm")
    return paths


def _formula(norm: NormSpec) -> tuple[float, bool, bool]:
    return norm.eps, norm.unbiased, norm.eps_outside
