"""One batch that is larger than any micro-batch, made of copies of the images whose outputs are known.

Where its arithmetic would take too long, the model runs on images that have a shape and no numbers.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.running.observation import UsedTensors
from vitspec.measuring.builds import TooLarge
from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs
from vitspec.outcome import Crash, Unverified
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator, is_fake, without_numbers
from vitspec.tracing.graph import Scope
from vitspec.tracing.products import flops
from vitspec.tracing.watcher import first_result

COUNTS = (263, 67, 37)  # primes, just past the usual sizes of a chunk
BYTES_PER_NUMBER = 32  # of the largest tensor: float64, and a few of its kind at a time
_QUICK_SECONDS, _QUICK_SHARE = 1.0, 1 / 4  # of time and of the memory limit, that are spent without need
_COPIES = 2  # of a mask, that exist at a time
_MOST_CALLS = 60_000  # on shapes alone, which takes about half a minute

FLOPS_PER_SECOND = 2e10  # in float64 on two slow cores. It is fixed, so that a verdict does not depend on the machine

Step = tuple[str, Location | None]  # an operator's name and its line


@dataclass(frozen=True)
class ShapeRun:
    calls: Counter[Step]  # of the operators whose results depend on the images
    constants: dict[Step, int]  # the bytes of the largest result of each of the others, which do hold numbers
    shapes: dict[str, torch.Size]  # of the outputs
    taken: set[int]  # the `id` of each tensor that some function was given


def on_shapes_alone(model: ModelCase, count: int) -> ShapeRun:
    """Run the model on `count` images without numbers, and list its operators.

    Raise Crash if it does not run so. It may need a number to choose its way, so that proves no fault.
    """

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
        UsedTensors() as used,
    ):
        outputs, operators = session.watch(notice, images)
    calls, constants = Counter[Step](), dict[Step, int]()
    for (name, size), line in operators:
        if size is None:
            calls[name, line] += 1
        else:
            constants[name, line] = max(size, constants.get((name, line), 0))
    return ShapeRun(calls, constants, {name: output.shape for name, output in outputs.items()}, used.taken)


@dataclass(frozen=True)
class LargeBatch:
    slots: list[int]  # for each image that was run, the slot in the small batch that it is a copy of
    outputs: Outputs  # empty if there was no need to run any
    listed: int | None = None  # the size of a batch that takes the same operators as a small one


def large_batch(model: ModelCase) -> LargeBatch:
    """Run the largest batch that is quick. If that is not the largest of all, list the operators on that one.

    A model that takes other operators there works in chunks, and is run on the least batch that shows it. Raises
    Crash, or TooLarge if that would not keep to the limits.
    """
    count = _largest_within(model, _QUICK_SECONDS, _QUICK_SHARE)
    listed = None
    if count != COUNTS[0]:
        trend = _Trend.of(model)
        listable = [size for size in COUNTS if trend and trend.can_list(size)]
        if not (trend and listable):
            count = count or COUNTS[-1]
        elif trend.holds_at(listable[0]):
            listed = listable[0]
        else:
            count = listable[0]
            for size in reversed(listable[1:]):
                if not trend.holds_at(size):
                    count = size
                    break
    if count is None:
        return LargeBatch([], {}, listed)
    if count > (_largest_within(model, model.settings.time_limit, 1 / 2) or 0):
        raise TooLarge(
            f"A batch of {count} is needed to see whether the model works in chunks, and would not keep to the limits. "
            "Raise --vit-time-limit and --vit-memory-limit."
        )
    # The order has no short period, so that chunks which change places show.
    slots = [(number * number + number // model.batch) % model.batch for number in range(count)]
    images = model.images(model.batch)[slots]
    return LargeBatch(slots, model.run(images, f"on a batch of {count}", grad=False), listed)


@dataclass(frozen=True)
class _Trend:
    """How a run on shapes alone changes from the small batch to one of one more image."""

    model: ModelCase
    first: ShapeRun
    second: ShapeRun

    @classmethod
    def of(cls, model: ModelCase) -> "_Trend | None":
        try:
            return cls(model, on_shapes_alone(model, model.batch), on_shapes_alone(model, model.batch + 1))
        except (Crash, Unverified):
            return None

    def calls_at(self, count: int) -> Counter[Step]:
        """Foretell how often each operator is called on `count` images.

        A loop over the images calls its operators once more for each. Any other operator is called as often as before.
        """
        calls = self.first.calls.copy()
        for step in self.second.calls:
            calls[step] += (self.second.calls[step] - self.first.calls[step]) * (count - self.model.batch)
        return calls

    def can_list(self, count: int) -> bool:
        """Tell whether a run of `count` images on shapes alone keeps to the limits.

        A model that packs its images into one sequence builds a true mask, which grows with their square.
        """
        batch, largest = self.model.batch, 0.0
        for step, size in self.second.constants.items():
            before = self.first.constants.get(step)
            if size and before:
                power = math.log(size / before) / math.log((batch + 1) / batch)
                largest = max(largest, size * (count / (batch + 1)) ** min(power, 2))
        fits = largest <= _QUICK_SHARE * self.model.settings.memory_limit * 1e9 / _COPIES
        return fits and self.calls_at(count).total() <= _MOST_CALLS

    def holds_at(self, count: int) -> bool:
        """Tell whether so many images take the operators that the trend foretells, and each gets its result."""
        try:
            run, main = on_shapes_alone(self.model, count), self.model.main
        except (Crash, Unverified):
            return False
        if run.calls != self.calls_at(count) or main not in run.shapes:
            return False
        return run.shapes[main].numel() == count * self.model.main_value.numel()


def _largest_within(model: ModelCase, seconds: float, memory_share: float) -> int | None:
    """Return the largest of `COUNTS` that is estimated to keep to this time and this share of the memory limit."""
    nodes = model.trace.nodes
    work = sum(flops(node) for node in nodes)
    largest = max(node.output.numel() for node in nodes if node.output.varying)
    by_time = seconds * FLOPS_PER_SECOND / max(work, 1)
    by_memory = memory_share * model.settings.memory_limit * 1e9 / BYTES_PER_NUMBER / largest
    return max((count for count in COUNTS if count <= min(by_time, by_memory)), default=None)


def loses_images_at(model: ModelCase) -> Location | None:
    """Find the first line after which the stream of the large batch has no whole share for each image."""
    slots = model.study(large_batch).slots
    trace = model.record(model.in_float64(model.images(model.batch)[slots], "on a large batch", grad=False))
    for cut in Scope(list(trace.outputs.values())).cuts([trace.image], lambda _: True):
        if cut.numel() % len(slots):
            return cut.location
    return None


def reordered_at(model: ModelCase) -> Location | None:
    """Find the first line that joins more pieces than on a small batch, or else that does not run on one."""
    slots, images = model.study(large_batch).slots, model.images(model.batch)
    small = model.record(model.in_float64(images, "on a batch", grad=False))
    large = model.record(model.in_float64(images[slots], "on a large batch", grad=False))
    known = {(node.stack, node.name, len(node.inputs)) for node in small.nodes}
    fresh = [node for node in large.nodes if (node.stack, node.name, len(node.inputs)) not in known]
    suspects = [node for node in fresh if node.name == "cat"] or fresh
    return suspects[0].location if suspects else None
