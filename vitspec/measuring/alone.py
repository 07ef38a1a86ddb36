"""One image by itself, on the model's own kernels. It is always the same one, so that rules can share its runs."""

from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from vitspec.measuring.case import ModelCase, Outputs
from vitspec.numerics import distance
from vitspec.outcome import Crash
from vitspec.results import TOLERANCE
from vitspec.tracing.graph import MEAN_DROPOUT


@dataclass(frozen=True)
class Repeated:
    first: Outputs
    change: float  # how far further calls get from the first


def last_image(model: ModelCase) -> Tensor:
    return model.images(model.batch)[-1:]


def last_alone(model: ModelCase) -> Outputs:
    if not (model.is_small or model.crash_alone or any(node.name == MEAN_DROPOUT for node in model.trace.nodes)):
        with suppress(Crash):  # which may be of the second call
            return model.study(called_twice).first
    return model.run(last_image(model), "on a batch of 1")


def called_twice(model: ModelCase) -> Repeated:
    return repeated(model, 1)


def repeated(model: ModelCase, repeats: int) -> Repeated:
    """Calls in eval mode, with dropout left as it is. They stop at the first that differs."""
    images, error = model.images(model.batch) if model.crash_alone else last_image(model), 0.0
    with model.session(model.in_float64(images, "when it is called again", mean_dropout=False)) as session:
        first = {name: output.detach().clone() for name, output in session.call().items()}
        for _ in range(repeats):
            error = max(error, distance(session.call(), first))
            if error > TOLERANCE:
                break
    return Repeated(first, error)
