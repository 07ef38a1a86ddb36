"""A small batch against its images alone: whether images mix, whether a slot matters, and what the products cost."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from vitspec.measuring.by_part import replayed_outputs
from vitspec.measuring.case import ModelCase, first_trace
from vitspec.numerics import Outputs, distance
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
    """What one trace of a batch shows."""

    outputs: Outputs  # by image, with attention written out
    returned: Outputs  # the same, as the model lays them out
    mixes: bool
    mixed_at: Location | None
    flops: int
    wasteful_at: Location | None  # a product that is thrown away, or that grows faster than the batch
    main_lines: list[tuple[Stack, bool]]  # as `main_lines` gives them


def select_images(outputs: Outputs, slots: int | slice | list[int]) -> Outputs:
    """Return what each output holds for the images in these slots of the batch."""
    return {name: rows[slots] for name, rows in outputs.items()}


def batch(model: ModelCase) -> Batch:
    """Trace a batch in float64, and keep what the rules need of it."""
    single, count = model.trace, model.batch
    images = model.images(count)
    try:
        trace = model.record(model.in_float64(images.clone().requires_grad_(), f"on a batch of {count}"))
    except Crash as crash:
        raise Unverified("The model does not run on a batch.", crash.location, "shape.output") from None
    outputs = model.by_image({name: value.tensor for name, value in trace.outputs.items()}, count)
    mixer = _first_mixer(trace, [trace.outputs[name] for name in outputs], images, model.images(2, salt=1))
    study = Batch(
        outputs=outputs,
        returned={name: trace.outputs[name].tensor for name in outputs},
        mixes=mixer is not None,
        mixed_at=mixer.location if mixer else None,
        flops=_flops_by_line(trace).total(),
        wasteful_at=_wasteful_at(trace, single, count),
        main_lines=main_lines(trace),
    )
    trace.discard()
    return study


def mixer_of_a_graph(model: ModelCase) -> Node | None:
    """Find where a graph that runs on no single image mixes those of the batch that it does run on.

    An exporter writes the number of tokens into a graph. If attention runs along the batch, that is the batch's size.
    """
    with suppress(Crash):
        model.study(first_trace)
        return None
    if not model.built.traits:
        return None
    for count in dict.fromkeys((model.batch, 2, 3, 4)):
        with suppress(Crash):
            images = model.images(count)
            trace = model.record(model.in_float64(images, "on a batch"))
            return _first_mixer(trace, list(trace.outputs.values()), images, model.images(2, salt=1))
    return None


def slot_enters_at(model: ModelCase) -> Location | None:
    """Find the first line at which copies of one image in a batch get other numbers than that image alone."""
    copies = model.record(model.in_float64(model.images(1)[[0] * model.batch], "on a batch"))
    parted = departures(copies.outputs.values(), model.trace)
    alone = {(node.stack, node.name, node.output.shape) for node in model.trace.nodes}
    if not parted:  # as with a maximum over the batch, which copies leave as it is
        reducing = [node for node in copies.nodes if node.kind is Kind.OTHER and node.output.varying]
        return next((node.location for node in reducing if (node.stack, node.name, node.output.shape) in alone), None)
    # Beside a mask's huge numbers, a wrong logit shows only after the softmax, so the operators before it count too.
    constants = []
    for node in ancestors([parted[0].output]):
        if node.output.varying and node.output.level == parted[0].output.level:
            constants += [value for value in node.inputs if not value.varying and not value.learned]
    # A mask or an index that is built for the batch is at fault where it gets its batch axis.
    for node in ancestors(constants):
        if (node.stack, node.name, node.output.shape) not in alone:
            return node.location
    return parted[0].location


def main_lines(trace: Trace) -> list[tuple[Stack, bool]]:
    """List the lines that lead to each product, and those at which the gradient is cut."""
    return [(node.stack, node.detached) for node in trace.nodes if node.kind is Kind.PRODUCT or node.detached]


def _first_mixer(trace: Trace, outputs: list[Value], images: Tensor, others: Tensor) -> Node | None:
    """Find the operator that mixes the images of a traced batch, or return None if none does.

    The trace is replayed twice: with the first image exchanged for one of `others`, and with the last. An element that
    changes both times holds something of both images. The values that all of the stream passes through are searched
    first, and then the operators between the last clean one and the first mixed one.
    """
    if keeps_images_apart(trace, outputs):
        return None
    variations = [images.clone(), images.clone()]
    variations[0][0], variations[1][-1] = others

    def owners(values: list[Value]) -> Iterator[tuple[Value, Tensor, Tensor]]:
        """Yield each value, with the elements that change with the first image and those that do with the last."""
        first = replay(values, {trace.image: variations[0]})
        last = replay(values, {trace.image: variations[1]})
        for value, ours, theirs in zip(values, first, last, strict=True):
            recorded = value.tensor
            if not recorded.numel() or not ours.shape == theirs.shape == recorded.shape:
                continue  # the numbers have chosen other rows, which cannot be told by image
            noticed = TOLERANCE * recorded.abs().nan_to_num(posinf=0, neginf=0).max()
            yield value, (ours - recorded).abs() > noticed, (theirs - recorded).abs() > noticed

    def first_mixed(values: list[Value]) -> Value | None:
        for value, first, last in owners(values):
            if (first & last).any():
                return value
        return None

    # Only what reaches the stream counts: a product over all pairs of images may keep just its diagonal.
    cuts = list(Scope(outputs[:1]).cuts([trace.image], lambda _: True)) if outputs else []
    watched = [value for value in dict.fromkeys([*cuts, *outputs]) if value.is_floating_point()]
    mixed = first_mixed(watched) if watched else None
    if mixed is None:
        return None
    clean = [value for value in cuts if value.order < mixed.order][-1:] or [trace.image]
    inside = [node.output for node in between(clean, [mixed]) if node.output.is_floating_point()]
    culprit = first_mixed(inside) or mixed
    # If the stream had lost its batch axis already, the operator that mixes is not to blame.
    earlier = [value for value in watched if value.order < mixed.order]
    for value, first, last in reversed(list(owners(earlier))):
        if _has_batch_axis(first, last, len(images)):
            break
        culprit = value
    return culprit.node


def _has_batch_axis(first: Tensor, last: Tensor, count: int) -> bool:
    """Tell whether some axis keeps apart the elements that `first` and `last` mark, of two of `count` images."""
    for axis, length in enumerate(first.shape):
        ours = first.movedim(axis, 0).reshape(length, -1).any(dim=1)
        theirs = last.movedim(axis, 0).reshape(length, -1).any(dim=1)
        if length % count == 0 and ours.sum() * count <= length and not (ours & theirs).any():
            return True
    return False


def _flops_by_line(trace: Trace) -> Counter[Stack]:
    costs: Counter[Stack] = Counter()
    for node in trace.nodes:
        if node.output.varying:
            costs[node.stack] += flops(node)
    return costs


def _wasteful_at(trace: Trace, single: Trace, count: int) -> Location | None:
    """Find the first product that is thrown away, or that costs more than `count` times as much as on one image."""
    alone, together = _flops_by_line(single), _flops_by_line(trace)
    live = set(Scope(list(trace.outputs.values())).nodes)
    products = [node for node in trace.nodes if node.kind is Kind.PRODUCT and node.output.varying]
    for node in products:
        if node not in live or together[node.stack] > count * alone[node.stack]:
            return node.location
    return None


@dataclass(frozen=True)
class Repeated:
    """What the same call gives when it is made several times."""

    first: Outputs
    change: float  # how far further calls get from the first


def last_image(model: ModelCase) -> Tensor:
    """Return the image that is run by itself. It is always the same one, so that rules can share its runs."""
    return model.images(model.batch)[-1:]


def last_alone(model: ModelCase) -> Outputs:
    """Run the last image of the batch by itself, on the model's own kernels."""
    has_dropout = any(node.name == MEAN_DROPOUT for node in model.trace.nodes)
    if not (model.is_small or model.crash_alone or has_dropout):  # a large model saves a run
        with suppress(Crash):  # which may be of the second call
            return model.study(called_twice).first
    return model.run(last_image(model), "on a batch of 1")


def called_twice(model: ModelCase) -> Repeated:
    return repeated(model, 1)


def repeated(model: ModelCase, repeats: int) -> Repeated:
    """Repeat a call in eval mode, with dropout left as it is, and stop at the first result that differs."""
    images = model.images(model.batch) if model.crash_alone else last_image(model)
    error = 0.0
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
    """Compare a batch in which each image has a draw of its own with each image alone, given that draw."""
    single, images = model.trace, model.images(model.batch)
    together = model.record(model.in_float64(images, "on a batch", draws=()))
    draws_alone = returned_draws(single)
    if len(draws_alone) != 1:
        raise Unverified("The patches come of several draws, which cannot be dealt out to the images of a batch.")
    draw = draws_alone[0].output
    numbers: list[Tensor] = []  # for each image, or once for all
    for node in returned_draws(together):
        numbers += node.output.tensor.view(-1, draw.numel()).unbind()
    outputs = model.by_image({name: value.tensor for name, value in together.outputs.items()}, len(images))
    error = 0.0
    for slot, image in enumerate(images):
        given = {single.image: image[None], draw: numbers[slot % len(numbers)].view(draw.shape)}
        expected = replayed_outputs(single, outputs, given)
        error = max(error, distance(select_images(outputs, slot), expected))
    picks = [node for node in model.scope.nodes if node.output.random and node.output.varying]
    return OwnDraws(error, picks[0].location)
