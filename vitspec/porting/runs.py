"""Run one side of a port and its reference in float64, and measure how far two such runs are apart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.threads import suitable_threads
from vitspec.numerics import relative_error
from vitspec.port_results import StageError
from vitspec.porting.host import Host
from vitspec.porting.messages import Unrecovered
from vitspec.porting.sides import Opened, Side
from vitspec.recovery.outputs import HEAD_MEAN, with_head_means
from vitspec.reference.watching import at_stages
from vitspec.tolerances import TOLERANCE
from vitspec.workers.memory import leaving_no_waste

Stages = Mapping[str, Tensor]

_BATCH = 2  # so that a model which mixes images gives itself away
_UNSEEN = 3  # salts the images, which recovery must not have met


@dataclass(frozen=True, eq=False)
class SideRun:
    stages: Stages  # of the model's reference, for the first image
    returned: Stages  # by the model itself, laid out as the reference's stages; NaN where it returns nothing

    @property
    def reference_error(self) -> float:
        """How far the model is from the reference that was recovered from it."""
        return max(shared_error(output[:1], self.stages[stage]) for stage, output in self.returned.items())


def images_for(side: Opened) -> Tensor:
    return side.worker.call(Host.images, _BATCH, _UNSEEN)


def run_side(side: Side, images: Tensor, outputs: Stages | None = None, every_stage: bool = True) -> SideRun:
    """Run a model and its reference. `outputs` are the model's for these images, if it has been run on them.

    Without `every_stage`, only the stages that the model returns are kept: the attention maps of a large image take a
    gigabyte.
    """
    stages = _reference_stages(side, images, every_stage)
    outputs = outputs or side.worker.call(Host.run, side.weights, images)
    returned: dict[str, Tensor] = {}
    for name, binding in side.outputs.items():
        by_image = split_batch(outputs[name], binding.index.shape, len(images)) if name in outputs else None
        if by_image is None:
            raise Unrecovered(f"Cannot run {side.label} ({side.request.name}). Its output `{name}` has no batch axis.")
        if binding.stage not in returned:
            shape = (len(images), *stages[binding.stage].shape[1:])
            returned[binding.stage] = by_image.new_full(shape, math.nan, dtype=torch.float64)
        # NaN marks what is not returned, so a NaN that is returned must count as an error.
        returned[binding.stage].flatten(1)[:, binding.index] = by_image.double().nan_to_num(
            math.inf, math.inf, -math.inf
        )
    return SideRun(with_tails(side, stages), with_tails(side, returned))


def reference_stages(side: Side, images: Tensor, every_stage: bool = True) -> Stages:
    """Run only the reference of a side, on the first of the images."""
    return with_tails(side, _reference_stages(side, images, every_stage))


def with_tails(side: Side, stages: Stages) -> Stages:
    """Apply the last steps that the other side takes, and that this one leaves to its caller."""
    finished = dict(stages)
    for stage, steps in side.tails.items():
        for step in steps:
            finished[stage] = step.build(side.parts.last_stream)(finished[stage])
    return finished


def stage_errors(a: Stages, b: Stages) -> list[StageError]:
    """Measure how far B is from A at each stage that both have."""
    return [StageError(name, shared_error(b[name], a[name])) for name in a if name in b]


def returned_errors(a: Side, ours: SideRun, theirs: SideRun) -> list[StageError]:
    """Measure how far apart the outputs of the two models are, under A's names for them."""
    names: dict[str, str] = {}
    for name, binding in a.outputs.items():
        names.setdefault(binding.stage, name)
    return [replace(error, output=names[error.name]) for error in stage_errors(ours.returned, theirs.returned)]


def paired_outputs(ours: Stages, theirs: Stages) -> dict[str, str]:
    """Pair the outputs of models that were not both read: by name and shape, and then in their order by shape alone."""
    pairs: dict[str, str] = {}
    for by_name in (True, False):
        for name, output in ours.items():
            for other, other_output in theirs.items():
                if name in pairs or other in pairs.values() or (by_name and other != name):
                    continue
                if other_output.squeeze().shape == output.squeeze().shape:
                    pairs[name] = other
    return pairs


def doubts(a: Side, b: Side, ours: SideRun, theirs: SideRun) -> list[str]:
    """List what keeps the two references from speaking for the two models."""
    found = []
    for side, measured in ((a, ours), (b, theirs)):
        if measured.reference_error > TOLERANCE:
            found.append(
                f"{side.label} leaves its own recovered architecture by {measured.reference_error:.1e} on a batch "
                "under no_grad. It may mix images, draw random numbers or take another path there. `vitspec check` "
                "finds the line."
            )
    for stage in ours.returned:
        if stage not in theirs.returned:
            continue
        in_a = ~ours.returned[stage][0].isnan()
        in_b = ~theirs.returned[stage][0].isnan()
        if in_a.shape == in_b.shape and not in_a.equal(in_b):
            counts = f"{int(in_a.sum())} and {int(in_b.sum())}"
            found.append(f"A and B return different tokens of `{stage}`: {counts} values.")
    return found


def ignores_images(outputs: Stages) -> bool:
    """Tell whether each output is the same for all the images of a batch, as it is behind a head of zeros."""
    batches = [output.nan_to_num(0.0) for output in outputs.values() if output.ndim and len(output) == _BATCH]
    return bool(batches) and all(batch[0].equal(batch[1]) for batch in batches)


def shared_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error over the elements that both tensors have. NaN marks one that is not there."""
    if actual.shape != expected.shape:
        return math.inf
    in_both = ~(actual.isnan() | expected.isnan())
    if in_both.all():
        return relative_error(actual, expected)
    if not in_both.any():
        return math.inf
    return relative_error(actual[in_both], expected[in_both])


@leaving_no_waste()
def _reference_stages(side: Side, images: Tensor, every_stage: bool) -> Stages:
    reference = side.reference()
    returned = {binding.stage.removesuffix(HEAD_MEAN) for binding in side.outputs.values()}
    stages: dict[str, Tensor] = {}
    with torch.no_grad(), suitable_threads(side.is_small):
        if every_stage or any(name.endswith(".maps") for name in returned):
            stages = reference.stages(images[:1])
        else:
            kept = returned | {f"outputs.{number}" for number in range(len(reference.outputs))}
            with at_stages(reference, stages.__setitem__, kept):
                reference(images[:1])
    return with_head_means(stages, side.outputs)
