"""A batch in which each image has a draw of its own, against each image alone with that draw."""

from dataclasses import dataclass

from vitspec.measuring.case import ModelCase
from vitspec.outcome import Unverified
from vitspec.recovery.views import relative_error
from vitspec.results import Location
from vitspec.tracing.draws import returned_draws
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class OwnDraws:
    error: float
    location: Location | None  # of the first line that picks tokens by the draw


def with_own_draws(model: ModelCase) -> OwnDraws:
    single, images = model.trace, model.images(model.batch)
    batch = model.record(model.in_float64(images, "on a batch", draws=()))
    alone, together = returned_draws(single), [node.output.tensor for node in returned_draws(batch)]
    if len(alone) != 1:
        raise Unverified("The patches come of several draws, which cannot be dealt out to the images of a batch.")
    shape, numbers = (
        alone[0].output.shape,
        [one for drawn in together for one in drawn.view(-1, alone[0].output.numel())],
    )
    outputs = model.by_image({name: value.tensor for name, value in batch.outputs.items()}, len(images))
    errors = [0.0]
    for slot, image in enumerate(images):
        given = {single.image: image[None], alone[0].output: numbers[slot % len(numbers)].view(shape)}
        expected = replay([single.outputs[name] for name in outputs], given)
        errors += [relative_error(rows[slot], one) for rows, one in zip(outputs.values(), expected, strict=True)]
    picks = (node for node in model.scope.nodes if node.output.random and node.output.varying)
    return OwnDraws(max(errors), next(picks).location)
