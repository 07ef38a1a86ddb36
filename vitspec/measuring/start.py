"""The first steps of training, from the weights that the constructor gives."""

import math
from dataclasses import dataclass, replace

import torch

from vitspec.errors import VitspecError
from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import verification
from vitspec.outcome import Crash
from vitspec.recovery.views import largest, noise
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.tracing.drawn_weights import Weights, copied
from vitspec.tracing.watcher import not_finite

MOST_STEPS = 8  # each zero on the way back costs one: a head, LayerScale, a projection. Dropped branches cost more
STEP = 1e-3  # Adam's first step moves each weight by its learning rate, whatever the size of the gradient
BATCH = 4


@dataclass(frozen=True)
class Start:
    steps: int
    still: tuple[str, ...] = ()  # the tensors that have had no gradient but zero
    is_finite: bool = True  # the output
    not_finite: tuple[str, ...] = ()  # the tensors whose gradient is not
    crash: Crash | None = None  # in a backward pass


def start(model: ModelCase) -> Start:
    """It stops once every tensor has moved that has a gradient on drawn weights."""
    still, held = set(model.study(verification).moving), model.contents.tensors
    count = BATCH if model.is_small else 2
    batches = [model.images(count, salt=step).float() for step in range(MOST_STEPS if model.is_small else 1)]
    run = Run(batches[0], "in a first training step", _constructed(model), torch.float32, train=True)
    with model.session(run) as session:
        for step in range(1, MOST_STEPS + 1):
            session.go_on_with(replace(run, images=batches[step % len(batches)]))
            outputs = [output for output in session.call().values() if output.is_floating_point()]
            if not all(one.isfinite().all() for one in outputs):
                return Start(step, is_finite=False)
            if sums := [(one * noise(one.shape, step).to(one)).sum() for one in outputs if one.requires_grad]:
                try:
                    session.backward(sums)
                except (VitspecError, MemoryError):
                    raise
                except Exception as error:
                    return Start(step, crash=Crash(error, "in the backward pass, in float32", model.built.call))
            gradients = session.gradients()
            sizes = {name: largest(gradient) for name, gradient in gradients.items()}
            if bad := tuple(name for name, size in sizes.items() if not math.isfinite(size)):
                return Start(step, not_finite=bad)
            still -= {name for name, size in sizes.items() if size}
            if not still:
                break
            with torch.no_grad():
                for name, gradient in gradients.items():
                    held[name].data = held[name].data.clone()  # it may be the model's own
                    held[name].sub_(gradient.sign(), alpha=STEP).grad = None
    return Start(step, tuple(name for name in held if name in still))


def not_finite_at(model: ModelCase) -> Location | None:
    """The first line of a first call that gives NaN or infinity."""
    images = model.images(BATCH if model.is_small else 2, salt=1).float()
    run = Run(images, "in train mode", _constructed(model), torch.float32, train=True, grad=False)
    with model.session(run) as session:
        _, seen = session.watch(not_finite)
    return seen[0][1] if seen else None


def _constructed(model: ModelCase) -> Weights:
    own = model.contents.own(torch.float32)
    return copied(own) if model.is_small or model.changes_weights(trains=True) else own
