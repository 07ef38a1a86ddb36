"""One trace of a batch, and what it shows: whether images mix, and what the products cost."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from vitspec.clauses.outcome import Crash, Unseen
from vitspec.clauses.specimen import TOLERANCE, Outputs, Specimen
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, between
from vitspec.tracing.products import flops
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class Batch:
    outputs: Outputs  # by image, with attention written out
    mixes: bool
    mixed_at: Location | None
    flops: int
    wasteful_at: Location | None  # a product that is thrown away, or that grows faster than the batch


def batch(specimen: Specimen) -> Batch:
    single, count = specimen.trace, specimen.batch
    images = specimen.images(count)
    try:
        trace = specimen.record(images, f"on a batch of {count}")
    except Crash as crash:
        raise Unseen("The model does not run on a batch.", crash.location, "shape.output") from None
    outputs = specimen.by_image({name: value.tensor for name, value in trace.outputs.items()}, count)
    mixer = _first_mixer(trace, [trace.outputs[name] for name in outputs], images, specimen.images(2, salt=1))
    cost = sum(flops(node) for node in trace.nodes if node.output.varying)
    return Batch(outputs, mixer is not None, mixer and mixer.location, cost, _wasteful(trace, single, count))


def _first_mixer(trace: Trace, outputs: list[Value], images: Tensor, others: Tensor) -> Node | None:
    """An element that changes with the first image and also with the last holds something of both."""
    variations = [images.clone(), images.clone()]
    variations[0][0], variations[1][-1] = others

    def first_mixed(values: list[Value]) -> Value | None:
        first, second = (replay(values, {trace.image: variation}) for variation in variations)
        for value, *changed in zip(values, first, second, strict=True):
            noticed = TOLERANCE * value.tensor.abs().nan_to_num(posinf=0).max()
            if (((changed[0] - value.tensor).abs() > noticed) & ((changed[1] - value.tensor).abs() > noticed)).any():
                return value
        return None

    # Only what reaches the stream counts: a product over all pairs of images may keep just its diagonal.
    cuts = [cut for output in outputs[:1] for cut in Scope([output]).cuts([trace.image], lambda _: True)]
    watched = [value for value in dict.fromkeys([*cuts, *outputs]) if value.tensor.is_floating_point()]
    if not watched or (mixed := first_mixed(watched)) is None:
        return None
    clean = [value for value in cuts if value.order < mixed.order][-1:] or [trace.image]
    inside = [node.output for node in between(clean, [mixed]) if node.output.tensor.is_floating_point()]
    return (first_mixed(inside) or mixed).node


def _wasteful(trace: Trace, single: Trace, count: int) -> Location | None:
    def by_line(nodes: list[Node]) -> Counter[object]:
        costs: Counter[object] = Counter()
        for node in nodes:
            costs[node.stack] += flops(node) * node.output.varying
        return costs

    alone, together = by_line(single.nodes), by_line(trace.nodes)
    live = set(Scope(list(trace.outputs.values())).nodes)
    products = (node for node in trace.nodes if node.kind is Kind.PRODUCT and node.output.varying)
    wasteful = (node for node in products if node not in live or together[node.stack] > count * alone[node.stack])
    return next((node.location for node in wasteful), None)
