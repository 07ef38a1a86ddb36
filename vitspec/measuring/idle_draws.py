"""Tell the draws by Python or NumPy that a model depends on from those that change nothing.

A trace shows only that one of their generators has moved. A run-time type checker moves it too, and so does an id for
a log. Taken for the model's own randomness, such a draw would keep its module in eval mode, and hide the faults there.
"""

import random

import numpy as np
import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs, distance
from vitspec.outcome import Crash
from vitspec.running.guard import seed_generators
from vitspec.running.runner import Session
from vitspec.tolerances import UNMOVED
from vitspec.tracing.draws import OneGenerator
from vitspec.tracing.graph import Node, Trace
from vitspec.tracing.masks import steering

STEPS = 24  # one of 12 layers that are each skipped one time in a hundred then shows in 19 of 20 runs
MOST_IMAGES = 44  # in each step. A mask that keeps 9 samples of 10 then has its mean to about 0.01
_SHARE = 1 / 16  # of the memory limit, for the trace of one step


def steering_draws(model: ModelCase, trace: Trace) -> list[Node]:
    """List the draws of a trace in train mode that may steer the model, other than as a mask does."""
    found = steering(trace)
    if not trace.after_draws:
        return found
    are_idle: bool = model.study(_other_generators_are_idle)
    return [node for node in found if not (are_idle and node in trace.after_draws)]


def many_images(model: ModelCase) -> Tensor:
    """Repeat the batch as often as fits the memory that the trace of one step may take."""
    size = sum(node.output.nbytes for node in model.trace.nodes if node.output.varying)
    count = min(MOST_IMAGES, int(model.settings.memory_limit * 1e9 * _SHARE / size))
    return torch.cat([model.images(model.batch)] * max(count // model.batch, 1))


def _other_generators_are_idle(model: ModelCase) -> bool:
    """Tell whether train mode gives one result for one seed of torch's, however Python and NumPy are seeded."""
    try:
        with model.session(model.in_training(many_images(model), "in train mode", grad=False)) as session:
            first, first_ends = _step(session, model.seed)
            for number in range(1, STEPS):
                outputs, ends = _step(session, model.seed + number)
                # A generator that ends as it did before was seeded by the model, so its draws were not varied at all.
                if distance(outputs, first) > UNMOVED or ends & first_ends:
                    return False
    except Crash:  # then nothing shows that they are idle
        return False
    return True


def _step(session: Session, seed: int) -> tuple[Outputs, set[float]]:
    """Call the model with this seed for Python and NumPy. Return the outputs, and the next number of each generator."""
    seed_generators(seed)
    torch.default_generator.manual_seed(0)
    with OneGenerator():
        outputs = {name: output.clone() for name, output in session.call().items()}
    return outputs, {random.random(), np.random.rand()}
