"""One trace of a batch, and what it shows: whether images mix, and what the products cost."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from vitspec.measuring.case import ModelCase, first_trace
from vitspec.numerics import Outputs, distance, relative_error
from vitspec.outcome import Crash, Unverified
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.differences import departures
from vitspec.tracing.draws import returned_draws
from vitspec.tracing.graph import MEAN_DROPOUT, Kind, Node, Scope, Stack, Trace, Value, ancestors, between
from vitspec.tracing.products import flops
from vitspec.tracing.replay import replay
from vitspec.tracing.slots import keeps_images_apart


@dataclass(frozen=True)
class Batch:
    outputs: Outputs  # by image, with attention written out
    mixes: bool
    mixed_at: Location | None
    flops: int
    wasteful_at: Location | None  # a product that is thrown away, or that grows faster than the batch
    route: list[tuple[Stack, bool]]


def select_images(outputs: Outputs, slots: int | slice | list[int]) -> Outputs:
    """Return what each output holds for the images in these slots of the batch."""
    return {name: rows[slots] for name, rows in outputs.items()}


def batch(model: ModelCase) -> Batch:
    single, count = model.trace, model.batch
    images = model.images(count)
    try:
        trace = model.record(model.in_float64(images.clone().requires_grad_(), f"on a batch of {count}"))
    except Crash as crash:
        raise Unverified("The model does not run on a batch.", crash.location, "shape.output") from None
    outputs = model.by_image({name: value.tensor for name, value in trace.outputs.items()}, count)
    mixer = _first_mixer(trace, [trace.outputs[name] for name in outputs], images, model.images(2, salt=1))
    cost = sum(flops(node) for node in trace.nodes if node.output.varying)
    study = Batch(
        outputs,
        mixer is not None,
        mixer.location if mixer else None,
        cost,
        _wasteful(trace, single, count),
        route(trace),
    )
    trace.discard()
    return study


def mixer_of_a_graph(model: ModelCase) -> Node | None:
    """Where a graph that runs on no single image mixes those of the batch that it does run on.

    An exporter writes the number of tokens into a graph. If attention runs along the batch, that is the batch's size.
    """
    with suppress(Crash):
        model.study(first_trace)
        return None
    for count in dict.fromkeys((model.batch, 2, 3, 4)) if model.built.traits else ():
        with suppress(Crash):
            images = model.images(count)
            trace = model.record(model.in_float64(images, "on a batch"))
            return _first_mixer(trace, list(trace.outputs.values()), images, model.images(2, salt=1))
    return None


def slot_enters_at(model: ModelCase) -> Location | None:
    copies = model.record(model.in_float64(model.images(1)[[0] * model.batch], "on a batch"))
    parted = departures(copies.outputs.values(), model.trace)
    if not parted:
        return None
    # A mask or an index that is built for the batch is at fault where it gets its batch axis.
    alone = {(node.stack, node.name, node.output.shape) for node in model.trace.nodes}
    # Beside a mask's huge numbers, a wrong logit shows only after the softmax.
    near = (node for node in ancestors([parted[0].output]) if node.output.level == parted[0].output.level)
    constants = (value for node in near if node.output.varying for value in node.inputs if not value.varying)
    built = ancestors(value for value in constants if not value.learned)
    grown = (node for node in built if (node.stack, node.name, node.output.shape) not in alone)
    return next(grown, parted[0]).location


def route(trace: Trace) -> list[tuple[Stack, bool]]:
    """The lines that lead to each product, and those at which the gradient is cut."""
    return [(node.stack, node.detached) for node in trace.nodes if node.kind is Kind.PRODUCT or node.detached]


def _first_mixer(trace: Trace, outputs: list[Value], images: Tensor, others: Tensor) -> Node | None:
    """An element that changes with the first image and also with the last holds something of both."""
    if keeps_images_apart(trace, outputs):
        return None
    variations = [images.clone(), images.clone()]
    variations[0][0], variations[1][-1] = others

    def owners(values: list[Value]) -> Iterator[tuple[Value, Tensor, Tensor]]:
        first, last = (replay(values, {trace.image: variation}) for variation in variations)
        for value, ours, theirs in zip(values, first, last, strict=True):
            recorded = value.tensor
            noticed = TOLERANCE * recorded.abs().nan_to_num(posinf=0, neginf=0).max()
            yield value, (ours - recorded).abs() > noticed, (theirs - recorded).abs() > noticed

    def first_mixed(values: list[Value]) -> Value | None:
        return next((value for value, first, last in owners(values) if (first & last).any()), None)

    # Only what reaches the stream counts: a product over all pairs of images may keep just its diagonal.
    cuts = [cut for output in outputs[:1] for cut in Scope([output]).cuts([trace.image], lambda _: True)]
    watched = [value for value in dict.fromkeys([*cuts, *outputs]) if value.is_floating_point()]
    if not watched or (mixed := first_mixed(watched)) is None:
        return None
    clean = [value for value in cuts if value.order < mixed.order][-1:] or [trace.image]
    inside = [node.output for node in between(clean, [mixed]) if node.output.is_floating_point()]
    culprit = first_mixed(inside) or mixed
    # If the stream had lost its batch axis already, the operator that mixes is not to blame.
    for value, first, last in reversed(list(owners([value for value in watched if value.order < mixed.order]))):
        if _has_batch_axis(first, last, len(images)):
            break
        culprit = value
    return culprit.node


def _has_batch_axis(first: Tensor, last: Tensor, count: int) -> bool:
    """`first` and `last` mark the elements that come from those two of `count` images."""
    for axis, length in enumerate(first.shape):
        ours, theirs = (marks.movedim(axis, 0).reshape(length, -1).any(dim=1) for marks in (first, last))
        if length % count == 0 and ours.sum() * count <= length and not (ours & theirs).any():
            return True
    return False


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
