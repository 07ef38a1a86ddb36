"""Prove a model that was not read against one that was: its parts tell what each stretch of the other must compute."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from vitspec.measuring.verification import bound_outputs
from vitspec.porting.boundaries import boundaries, stages_of
from vitspec.porting.differences import norms_within
from vitspec.porting.forcing import Yardstick, forced, in_float32, with_noise
from vitspec.porting.host import Host
from vitspec.porting.measuring import Stages, paired_outputs, run
from vitspec.porting.messages import Returned
from vitspec.porting.rounding import FOLDS, ROUNDED
from vitspec.porting.sides import Side, Unread
from vitspec.porting.streams import Found
from vitspec.recovery.views import NEARLY
from vitspec.reference.parts import BranchSpec, NormSpec, PoolSpec
from vitspec.results import TOLERANCE

_SIZES = (1, 1e-4, 1e3)  # of the noise. A small stream shows a norm's eps, and a large one a clamp


def doubt_about(other: Unread, known: Side, images: Tensor, ours: Returned, theirs: Returned) -> str | None:
    """What keeps the two from being shown to be equivalent, or None. `ours` is what `known` has returned."""
    own = run(known, images, ours.outputs)
    pairs = paired_outputs(ours.outputs, theirs.outputs)
    if own.reference_error > TOLERANCE or not len(pairs) == len(ours.outputs) == len(theirs.outputs):
        return f"{known.label} cannot stand for it, since it leaves its own reference or has other outputs."
    stages = boundaries(name for name in own.stages if not name.startswith("outputs."))
    streams = {name: own.stages[name][0] for name in stages}
    near = other.worker.call(
        Host.nearest, other.weights, images[:1], torch.float64, streams, dict.fromkeys(stages, ROUNDED)
    )
    found = _in_order(near)
    readouts = {one.stage: name for name, one in known.outputs.items() if one.is_readout}
    given = with_noise({name: own.stages[name] for name in (*found, *readouts)}, _SIZES)
    batch = images[torch.arange(1 + len(_SIZES)) % len(images)]

    def as_returned(results: Stages) -> Stages:
        laid = bound_outputs({stage: known.outputs[name] for stage, name in readouts.items()}, results)
        return {**results, **{stage: one.flatten(1) for stage, one in laid.items()}}

    expected, rounded = (as_returned(forced(known, batch, given, precision)) for precision in (None, in_float32))
    runs = other.worker.call(Host.replacing, other.weights, batch, found, {name: given[name] for name in found})
    actual = {name: torch.stack([arrived[name] for _, arrived in runs]) for name in found}
    for stage, name in readouts.items():
        actual[stage] = torch.stack([outputs[pairs[name]].flatten() for outputs, _ in runs])
    yardstick = Yardstick(expected, given, {name: len(one.rows) for name, one in found.items()})
    for name, stretch in _stretches(stages, list(found), list(readouts)):
        error = yardstick.error(name, actual, expected)
        if error > max(NEARLY, FOLDS * yardstick.error(name, rounded, expected)):
            return f"On the same small or large noise, the two differ by {error:.1e} at `{name}`, as with another eps."
        if not yardstick.responds(name) or (error > TOLERANCE and _may_hide_a_norm(known, other, stretch, stages)):
            return f"The part that ends at `{name}` agrees, but another eps or a zero weight could hide in it."
    return None


def _in_order(near: Mapping[str, Found]) -> dict[str, Found]:
    """The streams that were found, each after the one before it."""
    found, last = {}, -1
    for name, one in near.items():
        if one.error <= ROUNDED and one.number > last:
            found[name], last = one, one.number
    return found


def _stretches(stages: Sequence[str], found: Sequence[str], readouts: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each boundary that both have, with the stages of all the parts since the one before."""
    pending: list[str] = []
    for name in stages:
        pending.append(name)
        if name in found:
            yield name, pending
            pending = []
    yield from ((name, [*pending, name]) for name in readouts)


def _may_hide_a_norm(known: Side, other: Unread, stretch: Sequence[str], stages: Sequence[str]) -> bool:
    """A small stream shows only the eps of a norm that reads it directly. Any other must have been read."""
    whole, everywhere = known.architecture, [*stages, stretch[-1]]
    read = dict(one for path, branch in other.branches.items() for one in _norms_of(path, branch))
    first = {
        f"readouts.{n}.{int(bool(steps) and isinstance(steps[0], PoolSpec))}" for n, steps in enumerate(whole.readouts)
    }
    blocks = {f"blocks.{number}": block for number, block in enumerate(whole.blocks) if number or not whole.input_norm}
    first |= {
        f"{path}.{branch.name}_residual.norm"
        for path, block in blocks.items()
        for branch in block.branches
        if branch.residual.placement == "pre"
    }
    return any(
        not (path in first and stretch[0] in at) and _shift(read.get(path)) != _shift(norm)
        for path, norm in norms_within("", whole)
        if set(at := stages_of(path, everywhere)) & set(stretch)
    )


def _norms_of(path: str, branch: BranchSpec) -> Iterator[tuple[str, NormSpec]]:
    yield from norms_within(path, branch.body)
    yield from norms_within(f"{path}_residual", branch.residual)


def _shift(norm: NormSpec | None) -> tuple[float, bool, bool] | None:
    return None if norm is None else (norm.eps, norm.unbiased, norm.eps_outside)
