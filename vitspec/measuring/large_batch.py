"""One batch that is larger than any micro-batch, made of copies of the images whose outputs are known."""

from dataclasses import dataclass

from vitspec.measuring.builds import LeftOut
from vitspec.measuring.case import ModelCase, Outputs
from vitspec.results import Location
from vitspec.tracing.graph import Scope
from vitspec.tracing.products import flops

COUNTS = (263, 67, 37)  # primes, just past the usual sizes of a chunk
MOST_FLOPS = 2e10  # about a second in float64
BYTES_PER_NUMBER = 32  # of the largest tensor: float64, and a few of its kind at a time


@dataclass(frozen=True)
class LargeBatch:
    slots: list[int]  # for each image, the slot in the small batch that it is a copy of
    outputs: Outputs


def large_batch(model: ModelCase) -> LargeBatch:
    """Raises Crash, or LeftOut if even the least of the counts would not keep to the limits."""
    nodes = model.trace.nodes
    work, largest = sum(map(flops, nodes)), max(node.output.numel() for node in nodes if node.output.varying)
    most = min(MOST_FLOPS / max(work, 1), model.settings.memory_limit * 1e9 / 4 / BYTES_PER_NUMBER / largest)
    count = next((count for count in COUNTS if count <= most), None)
    if count is None:
        raise LeftOut("A large batch was left out, since it would take too long or too much memory.")
    slots = [(number * number + number // model.batch) % model.batch for number in range(count)]
    return LargeBatch(slots, model.run(model.images(model.batch)[slots], f"on a batch of {count}", grad=False))


def loses_images_at(model: ModelCase) -> Location | None:
    """The first line after which the stream has no whole share for each image."""
    slots = model.study(large_batch).slots
    trace = model.record(model.images(model.batch)[slots], "on a large batch", grad=False)
    cuts = Scope(list(trace.outputs.values())).cuts([trace.image], lambda _: True)
    return next((cut.location for cut in cuts if cut.numel() % len(slots)), None)


def reordered_at(model: ModelCase) -> Location | None:
    """The first line that joins more pieces than on a small batch, or else that does not run on one."""
    slots, usual = model.study(large_batch).slots, model.record(model.images(model.batch), "on a batch", grad=False)
    trace = model.record(model.images(model.batch)[slots], "on a large batch", grad=False)
    known = {(node.stack, node.name, len(node.inputs)) for node in usual.nodes}
    fresh = [node for node in trace.nodes if (node.stack, node.name, len(node.inputs)) not in known]
    return next((node.location for node in sorted(fresh, key=lambda node: node.name != "cat")), None)
