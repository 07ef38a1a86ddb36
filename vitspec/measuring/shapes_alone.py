"""Run a model on images that have a shape and no numbers, for the runs whose arithmetic would take too long."""

from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.running.observation import Takings
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash, Unverified
from vitspec.results import Location
from vitspec.torch_private import Operator, without_numbers
from vitspec.tracing.watcher import noticing

FLOPS_PER_SECOND = 2e10  # in float64 on two slow cores. It is fixed, so that a verdict does not depend on the machine


@dataclass(frozen=True)
class ShapeRun:
    operators: list[tuple[str, Location | None]]  # those that compute or move numbers, each with its line
    shapes: dict[str, torch.Size]  # of the outputs
    taken: set[int]  # the `id` of each tensor that some function was given


def on_shapes_alone(model: ModelCase, count: int) -> ShapeRun | None:
    """None if the model does not run so. It may need a number to choose its way, so that is no fault."""

    def notice(op: Operator, *_: Any) -> str | None:
        return None if op.namespace == "prim" else op.name()

    try:
        with (
            without_numbers((count, *model.built.input_shape), model.like) as images,
            model.running(None, "on shapes alone"),
            torch.no_grad(),
            Takings() as takings,
            noticing(notice) as operators,
        ):
            outputs = model.call(images, copy=False)
    except (Crash, Unverified):
        return None
    return ShapeRun(operators, {name: output.shape for name, output in outputs.items()}, takings.taken)
