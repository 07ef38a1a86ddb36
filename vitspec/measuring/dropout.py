"""One trace in train mode, compared with eval once each random mask is replaced by its mean."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from vitspec import locations
from vitspec.measuring.batch import batch, route
from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import gradient_pass, random_directions
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, Location
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import Kind, Node, Scope, Stack, Trace, Value, between
from vitspec.tracing.masks import Mask, random_draws
from vitspec.tracing.promotion import Float64
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class Training:
    masks: int
    shared_at: tuple[Location | None, ...]  # where one mask is drawn for the whole batch
    error: float  # against eval mode
    departs_at: Location | None
    mask_mean: float = 1.0  # of the mask, if one explains the error
    mask_at: Location | None = None
    gradient_error: float = 0.0  # against eval mode, where train mode takes another route, as through checkpoints


def training(model: ModelCase) -> Training:
    expected, images = model.study(batch).outputs, model.images(model.batch)
    eval_modules = _only_unread(model)
    while True:
        trace = model.record(images.clone().requires_grad_(), "in train mode", eval_modules=eval_modules)
        scope = Scope([value for value in trace.outputs.values() if value.varying])
        masks, others = random_draws(scope)
        if not others:
            break
        if "" in eval_modules:
            raise Unverified("The model makes random choices whatever its mode.", others[0].location, "training.eval")
        # Patch dropout and the like have no mean to stand in for them, so their modules stay in eval mode.
        for node in others:
            module = node.module
            while module in eval_modules and module:
                module = module.rpartition(".")[0]
            eval_modules.add(module if module in model.contents.modules else "")
            model.variants.append(f"train-only randomness in {node.location.function if node.location else module}")
    names = [name for name in expected if name in trace.outputs]
    outputs = [trace.outputs[name] for name in names]
    averaged = {mask.applied: mask.averaged() for mask in masks}
    path = [averaged.get(node, node) for node in between([trace.image], outputs)]
    means = replay(outputs, {trace.image: images}, path=path) if masks else [value.tensor for value in outputs]
    if len(names) < len(expected) or any(
        mean.numel() != expected[name].numel() for name, mean in zip(names, means, strict=True)
    ):
        raise Unverified("In train mode the model returns other outputs than in eval mode.")
    actual = model.by_image(dict(zip(names, means, strict=True)), len(images))
    error = max((relative_error(actual[name], expected[name]) for name in names), default=0.0)
    shared = _shared_by_the_batch(model, masks, eval_modules)
    if error <= TOLERANCE:
        detour = _detour(trace, set(model.study(batch).route))
        trace.discard()
        off = _gradient_error(model, images, eval_modules) if detour else 0.0
        return Training(len(masks), shared, error, detour, gradient_error=off)

    values = [node.output for node in path]
    mean_of = dict(zip(values, replay(values, {trace.image: images}, path=path), strict=True)) | {trace.image: images}
    parted = departures(outputs, model.record(images, "on a batch"), lambda value: mean_of.get(value, value.tensor))
    found = _mask_at(parted, masks, scope)
    departure = parted[0].location if parted else None
    unread = {(node.stack, node.module) for part in model.recovery.opaque for node in part.nodes}
    if found is None and parted and (parted[0].stack, parted[0].module) in unread:
        raise Unverified("A part that is not recognised computes something else in train mode.", departure)
    if found is None:
        return Training(len(masks), shared, error, departure)
    mask, before, after = found
    mean = float(mean_of[after].abs().sum() / mean_of[before].abs().sum())
    return Training(len(masks), shared, error, departure, mean, mask.applied.location)


def _only_unread(model: ModelCase) -> set[str]:
    """The modules that run nothing but opaque parts. They stay in eval mode, since they may hold a batch norm."""
    read = {node.module for part in model.recovery.parts if not part.unknown for node in part.nodes}
    return {node.module for part in model.recovery.opaque for node in part.nodes} - read - {""}


def _detour(trace: Trace, in_eval: Collection[tuple[Stack, bool]]) -> Location | None:
    """The first line that only train mode takes on its way to a product, or to a cut in the gradient."""
    lines = {line for stack, _ in in_eval for line in stack}
    for stack, _ in (step for step in route(trace) if step not in in_eval and step[0]):
        return locations.at(*next((line for line in stack if line not in lines), stack[-1]))
    return None


def _gradient_error(model: ModelCase, images: Tensor, eval_modules: Collection[str]) -> float:
    directions = random_directions(model, len(images))
    passes = (gradient_pass(model, model.weights, images, directions, modules) for modules in (None, eval_modules))
    (expected, theirs, _), (actual, ours, crash) = passes
    if crash:
        raise crash
    if not theirs or any(relative_error(actual[name], expected[name]) > TOLERANCE for name in expected):
        return 0.0  # a hand-made mask is still random here, so there is nothing to compare
    largest = max(float(gradient.abs().max()) for gradient in theirs.values())
    return max(float((gradient - ours.get(name, 0)).abs().max()) for name, gradient in theirs.items()) / (largest or 1)


def _mask_at(parted: list[Node], masks: list[Mask], scope: Scope) -> tuple[Mask, Value, Value] | None:
    """The mask, if any, in the first run of scalings that departs from eval; and the values around that run."""
    applying = {mask.applied: mask for mask in masks}

    def scales(node: Node) -> bool:
        return node in applying or node.kind is Kind.MOVE or len(linear_terms(node)) == 1

    if not parted or not scales(parted[0]):
        return None
    run = [parted[0], *(node for node in scope.downstream(parted[0].outputs, scales) if scales(node))]
    mask = next((applying[node] for node in run if node in applying), None)
    before = next(value for value in parted[0].inputs if value.varying)
    last = [node for node in run if node.kind is not Kind.MOVE][-1:]
    return (mask, before, last[0].output) if mask else None


def _shared_by_the_batch(model: ModelCase, masks: list[Mask], eval_modules: set[str]) -> tuple[Location | None, ...]:
    """A mask that differs between samples draws more numbers for more samples."""
    if not masks:
        return ()
    try:
        other = _draws(model.record(model.images(1), "in train mode", eval_modules=eval_modules))
    except (Crash, Unverified):  # a batch norm needs several images in train mode
        other = _draws(model.record(model.images(model.batch + 1), "in train mode", eval_modules=eval_modules))
    together: Counter[object] = Counter()
    for node in {mask.drawn for mask in masks}:
        together[node.stack] += node.output.tensor.numel()
    return tuple(mask.drawn.location for mask in masks if together[mask.drawn.stack] == other[mask.drawn.stack])


def _draws(trace: Trace) -> Counter[object]:
    counts: Counter[object] = Counter()
    for node in Scope(list(trace.outputs.values())).nodes:
        counts[node.stack] += node.output.tensor.numel() * (node.kind is Kind.RANDOM)
    return counts


def change_when_repeated(model: ModelCase, repeats: int, enough: float) -> float:
    """How far further calls in eval mode get from the first, with dropout left as it is."""
    images, error = model.images(model.batch if model.crash_alone else 1), 0.0
    with model.running(model.weights, "when it is called again"), Float64(mean_dropout=False).running():
        first = {name: output.detach().double() for name, output in model.call(images).items()}
        for _ in range(repeats):
            for name, output in model.call(images).items():
                is_alike = name in first and output.shape == first[name].shape
                error = max(error, relative_error(output.detach().double(), first[name]) if is_alike else float("inf"))
            if error > enough:
                break
    return error
