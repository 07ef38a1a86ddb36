"""Run a model on images that have a shape and no numbers, for the runs whose arithmetic would take too long."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.running.observation import Takings
from vitspec.measuring.case import ModelCase
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator, is_fake, without_numbers
from vitspec.tracing.watcher import first_result

FLOPS_PER_SECOND = 2e10  # in float64 on two slow cores. It is fixed, so that a verdict does not depend on the machine

Step = tuple[str, Location | None]  # an operator's name and its line


@dataclass(frozen=True)
class ShapeRun:
    calls: Counter[Step]  # of the operators whose results depend on the images
    constants: dict[Step, int]  # the bytes of the largest result of each of the others, which do hold numbers
    shapes: dict[str, torch.Size]  # of the outputs
    taken: set[int]  # the `id` of each tensor that some function was given


def on_shapes_alone(model: ModelCase, count: int) -> ShapeRun:
    """Raises Crash if the model does not run so. It may need a number to choose its way, so that proves no fault."""

    def notice(op: Operator, _: Any, result: Any) -> tuple[str, int | None] | None:
        first = first_result(result)
        if first is None:
            return None
        if is_fake(first):
            return op.name(), None
        return op.name(), 0 if op.is_view else first.numel() * first.element_size()

    with (
        without_numbers((count, *model.built.input_shape), model.contents.like) as images,
        model.session(Run(images, "on shapes alone", grad=False)) as session,
        Takings() as takings,
    ):
        outputs, operators = session.watch(notice, images)
    calls, constants = Counter[Step](), dict[Step, int]()
    for (name, size), line in operators:
        if size is None:
            calls[name, line] += 1
        else:
            constants[name, line] = max(size, constants.get((name, line), 0))
    return ShapeRun(calls, constants, {name: output.shape for name, output in outputs.items()}, takings.taken)
