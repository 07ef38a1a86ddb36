"""Run a model and its reference in float64, and measure how far two such runs are apart."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.threads import suitable_threads
from vitspec.port_results import StageError
from vitspec.porting.host import Host
from vitspec.porting.messages import Unrecovered
from vitspec.porting.sides import Opened, Side
from vitspec.recovery.outputs import HEAD_MEAN, with_head_means
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE
from vitspec.workers.memory import leaving_no_waste

Stages = Mapping[str, Tensor]

_BATCH = 2  # so that a model which mixes images gives itself away
_UNSEEN = 3  # salts the images, which recovery must not have met


@dataclass(frozen=True, eq=False)
class Run:
    stages: Stages  # of the model's reference, for the first image
    returned: Stages  # by the model itself, laid out as the reference's stages; NaN where it returns nothing

    @property
    def reference_error(self) -> float:
        """How far the model is from the reference that was recovered from it."""
        return max(distance(output[:1], self.stages[stage]) for stage, output in self.returned.items())


def images_for(side: Opened) -> Tensor:
    return side.worker.call(Host.images, _BATCH, _UNSEEN)


def run(side: Side, images: Tensor, outputs: Stages | None = None, every_stage: bool = True) -> Run:
    """`outputs` are the model's for these images, if it has been run on them.

    Without `every_stage`, it keeps only those that are returned. The attention maps of a large image take a gigabyte.
    """
    stages = _reference_stages(side, images, every_stage)
    returned: dict[str, Tensor] = {}
    for name, output in _by_image(side, outputs or side.worker.call(Host.run, side.weights, images), images).items():
        binding = side.outputs[name]
        laid = returned.setdefault(
            binding.stage, output.new_full((len(images), *stages[binding.stage].shape[1:]), math.nan)
        )
        laid.flatten(1)[:, binding.index] = output.nan_to_num(math.inf, math.inf, -math.inf)
    return Run(finished(side, stages), finished(side, returned))


def reference_stages(side: Side, images: Tensor, every_stage: bool = True) -> Stages:
    return finished(side, _reference_stages(side, images, every_stage))


def stage_errors(a: Stages, b: Stages) -> Iterator[StageError]:
    return (StageError(name, distance(b[name], a[name])) for name in a if name in b)


def returned_errors(a: Side, ours: Run, theirs: Run) -> list[StageError]:
    """With A's names for its outputs."""
    names = {binding.stage: name for name, binding in reversed(list(a.outputs.items()))}
    return [replace(one, output=names[one.name]) for one in stage_errors(ours.returned, theirs.returned)]


def paired_outputs(ours: Stages, theirs: Stages) -> dict[str, str]:
    """Those of models that are not both read: by name and shape, and then in their order by shape alone."""
    pairs: dict[str, str] = {}
    for by_name in (True, False):
        for name in (name for name in ours if name not in pairs):
            free = (other for other in theirs if other not in pairs.values() and (other == name or not by_name))
            if match := next((one for one in free if theirs[one].squeeze().shape == ours[name].squeeze().shape), None):
                pairs[name] = match
    return pairs


def doubts(a: Side, b: Side, ours: Run, theirs: Run) -> Iterator[str]:
    """What keeps the two references from speaking for the two models."""
    for side, measured in ((a, ours), (b, theirs)):
        if measured.reference_error > TOLERANCE:
            yield (
                f"{side.label} leaves its own recovered architecture by {measured.reference_error:.1e} on a batch "
                "under no_grad. It may mix images, draw random numbers or take another path there. `vitspec check` "
                "finds the line."
            )
    for stage in (stage for stage in ours.returned if stage in theirs.returned):
        first, second = (~one.returned[stage][0].isnan() for one in (ours, theirs))
        if first.shape == second.shape and not first.equal(second):
            yield f"A and B return different tokens of `{stage}`: {int(first.sum())} and {int(second.sum())} values."


def ignores_images(outputs: Stages) -> bool:
    """Whether each output is the same for all the images of a batch, as it is behind a head of zeros."""
    batches = [output.nan_to_num(0.0) for output in outputs.values() if output.ndim and len(output) == _BATCH]
    return bool(batches) and all(batch[0].equal(batch[1]) for batch in batches)


def distance(actual: Tensor, expected: Tensor) -> float:
    """Over the elements that both have."""
    if actual.shape != expected.shape:
        return math.inf
    both = ~(actual.isnan() | expected.isnan())
    if both.all():
        return relative_error(actual, expected)
    return relative_error(actual[both], expected[both]) if both.any() else math.inf


@leaving_no_waste()
def _reference_stages(side: Side, images: Tensor, every_stage: bool) -> Stages:
    reference = side.reference()
    returned = {binding.stage.removesuffix(HEAD_MEAN) for binding in side.outputs.values()}
    stages: dict[str, Tensor] = {}
    with torch.no_grad(), suitable_threads(side.is_small):
        if every_stage or any(name.endswith(".maps") for name in returned):
            stages = reference.stages(images[:1])
        else:
            for name in returned | {f"outputs.{number}" for number in range(len(reference.outputs))}:
                reference.get_submodule(name).register_forward_hook(partial(_keep, stages, name))
            reference(images[:1])
    return with_head_means(stages, side.outputs)


def _keep(stages: dict[str, Tensor], name: str, _stage: object, _inputs: object, tensor: Tensor) -> None:
    stages[name] = tensor


def _by_image(side: Side, outputs: Stages, images: Tensor) -> Stages:
    by_image = {}
    for name, binding in side.outputs.items():
        split = split_batch(outputs[name], binding.index.shape, len(images)) if name in outputs else None
        if split is None:
            raise Unrecovered(f"Cannot run {side.label} ({side.request.name}). Its output `{name}` has no batch axis.")
        by_image[name] = split.double()
    return by_image


def finished(side: Side, stages: Stages) -> Stages:
    """With the last steps that the other side takes and this one leaves to its caller."""
    finished, whole = dict(stages), side.architecture
    for stage, steps in side.tails.items():
        for step in steps:
            finished[stage] = step.build(whole.last_stream)(finished[stage])
    return finished
