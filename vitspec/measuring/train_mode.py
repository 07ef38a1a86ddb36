"""One trace in train mode, compared with eval once each random mask is replaced by its mean."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from vitspec import locations
from vitspec.measuring.batch import batch, route
from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs, noise, relative_error, same
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.outputs import is_loss
from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spine import Spine, skipping
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.differences import departures
from vitspec.tracing.graph import Kind, Node, Scope, Stack, Trace, Value, between, common_caller, no_product, reads
from vitspec.tracing.masks import Mask, random_draws, steering
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class SharedMask:
    """One that is drawn for the whole batch."""

    location: Location | None
    is_of_token_pairs: bool  # one matrix of queries and keys, for every image and head


@dataclass(frozen=True)
class Training:
    masks: int
    shared: tuple[SharedMask, ...]
    on_stream: tuple[Location | None, ...]
    on_logits: tuple[Location | None, ...]
    eval_modules: frozenset[str]  # which stayed in eval mode
    random_modules: frozenset[str]  # those of them whose randomness is no mask
    compared: tuple[str, ...]  # the outputs of train mode that stand for those of eval
    touched: frozenset[str]  # the model's tensors that some operator takes
    error: float  # against eval mode
    variants: tuple[str, ...]  # those that show only in training
    draws_elsewhere: bool  # from Python's generator or NumPy's, or for Python's control flow
    departs_at: Location | None = None
    detour: Location | None = None  # where train mode takes another route, as through checkpoints
    mask_mean: float = 1.0  # of the mask, if one explains the error
    mask_at: Location | None = None


def training(model: ModelCase) -> Training:
    images, unread = model.images(model.batch), _kept_in_eval(model)
    trace, eval_modules, draws_elsewhere, variants = _with_masks_alone(model, images, unread)
    scope = Scope([value for value in trace.outputs.values() if value.varying])
    masks = random_draws(scope)[0]
    returned = {
        name: one for name, one in trace.outputs.items() if one.varying and one.is_floating_point() and not is_loss(one)
    }
    averaged = {mask.applied: mask.averaged() for mask in masks}
    path = [averaged.get(node, node) for node in between([trace.image], returned.values())]
    outputs = list(returned.values())
    means = replay(outputs, {trace.image: images}, path=path) if masks else [value.tensor for value in outputs]
    error, compared = _against_eval(model, dict(zip(returned, means, strict=True)))
    if list(returned) != list(model.study(batch).outputs):
        variants.append("other outputs in train mode")
    spine = Spine(trace, returned[compared[0]]) if masks else None
    train = Training(
        len(masks),
        _shared_by_the_batch(model, masks, eval_modules),
        tuple(masks_on_stream(masks, spine)) if spine else (),
        tuple(masks_on_logits(masks, spine)) if spine else (),
        frozenset(eval_modules),
        frozenset(eval_modules - unread),
        compared,
        frozenset(value.name for node in trace.nodes for value in node.inputs if value.name),
        error,
        tuple(variants),
        draws_elsewhere,
    )
    if error <= TOLERANCE:
        train = replace(train, detour=_detour(trace, set(model.study(batch).route)))
        trace.discard()
        return train

    values = [node.output for node in path]
    mean_of = dict(zip(values, replay(values, {trace.image: images}, path=path), strict=True)) | {trace.image: images}
    in_eval = model.record(model.in_float64(images, "on a batch"))
    parted = departures([returned[name] for name in compared], in_eval, lambda one: mean_of.get(one, one.tensor))
    if not parted and list(returned) != list(model.study(batch).outputs):
        return replace(train, error=0.0)  # it returns what eval mode goes on to combine
    found = _mask_at(parted, masks, scope)
    train = replace(train, departs_at=parted[0].location if parted else None)
    unknown = {(node.stack, node.module) for part in model.recovery.opaque for node in part.nodes}
    if found is None and parted and (parted[0].stack, parted[0].module) in unknown:
        raise Unverified("A part that is not recognised computes something else in train mode.", train.departs_at)
    if found is None:
        return train
    mask, before, after = found
    mean = float(mean_of[after].abs().sum() / mean_of[before].abs().sum())
    return replace(train, mask_mean=mean, mask_at=mask.applied.location)


def _with_masks_alone(model: ModelCase, images: Tensor, unread: set[str]) -> tuple[Trace, set[str], bool, list[str]]:
    """Patch dropout and the like have no mean to stand in for them, so their modules stay in eval mode."""
    eval_modules, draws_elsewhere = set(unread), False
    variants: list[str] = []
    in_eval = {node.stack for node in model.trace.nodes if node.kind is Kind.RANDOM}
    while True:
        trace = model.record(model.in_training(images.clone().requires_grad_(), "in train mode", eval_modules))
        others = random_draws(Scope([value for value in trace.outputs.values() if value.varying]))[1]
        others = [node for node in others if not (model.draws and node.stack in in_eval)]
        # What is drawn whatever the mode, and changes no result, as an id for a log may be, is no concern here.
        steers = [node for node in steering(trace) if node.stack not in in_eval and "" not in eval_modules]
        others, draws_elsewhere = others + steers, draws_elsewhere or bool(steers)
        if not others:
            return trace, eval_modules, draws_elsewhere, variants
        if "" in eval_modules:
            raise Unverified("The model makes random choices whatever its mode.", others[0].location, "training.eval")
        tried = set(eval_modules)
        for node in others:
            module = node.module
            while module in tried and module:
                module = module.rpartition(".")[0]
            eval_modules.add(module if module in model.contents.modules else "")
            variants.append(f"train-only randomness in {node.location.function if node.location else module}")


def _against_eval(model: ModelCase, means: Outputs) -> tuple[float, tuple[str, ...]]:
    """The error, and the outputs that it is of.

    A model may return more in train mode, such as each of two heads. Then one of them, or a mean, is eval's output.
    """
    expected = model.study(batch).outputs
    is_alike = list(means) == list(expected)
    errors: list[float] = []
    compared: list[str] = []
    for name, rows in expected.items():
        single = model.trace.outputs[name].shape
        split = {key: one for key, mean in means.items() if (one := split_batch(mean, single, len(rows))) is not None}
        keys = [key for key in split if key == name or not is_alike]
        choices = dict.fromkeys([*combinations(keys, 1), *combinations(keys, 2), *[tuple(keys)] * bool(keys)])
        found = [(relative_error(torch.stack([split[key] for key in one]).mean(0), rows), one) for one in choices]
        if not found and (is_alike or name == model.main):
            raise Unverified("In train mode the model returns other outputs than in eval mode.")
        # A further output of eval's, such as its features, need not be among them.
        if found and (min(found)[0] <= TOLERANCE or name in means or name == model.main):
            errors.append(min(found)[0])
            compared += min(found)[1]
    return max(errors), tuple(dict.fromkeys(compared))


def _kept_in_eval(model: ModelCase) -> set[str]:
    """The modules that stay in eval mode: batch norms, and those that run only opaque parts, which may hold one."""
    norms = {node.module for node in model.scope.nodes if "batch_norm" in node.name}
    read = {node.module for part in model.recovery.parts if not part.unknown for node in part.nodes}
    return ({node.module for part in model.recovery.opaque for node in part.nodes} - read - {""}) | norms


def _detour(trace: Trace, in_eval: Collection[tuple[Stack, bool]]) -> Location | None:
    """The first line that only train mode takes on its way to a product, or to a cut in the gradient."""
    lines = {line for stack, _ in in_eval for line in stack}
    for stack, _ in (step for step in route(trace) if step not in in_eval and step[0]):
        return locations.at(*next((line for line in stack if line not in lines), stack[-1]))
    return None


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
    last = [node for node in run if node.kind is not Kind.MOVE or node in applying][-1:]
    return (mask, before, last[0].output) if mask else None


def _shared_by_the_batch(model: ModelCase, masks: list[Mask], eval_modules: set[str]) -> tuple[SharedMask, ...]:
    """A mask that differs between samples draws more numbers for more samples."""
    if not masks:
        return ()
    try:
        other = _draws(model.record(model.in_training(model.images(1), "in train mode", eval_modules)))
    except (Crash, Unverified):  # a batch norm needs several images in train mode
        other = _draws(model.record(model.in_training(model.images(model.batch + 1), "in train mode", eval_modules)))
    together: Counter[object] = Counter()
    for node in {mask.drawn for mask in masks}:
        together[node.stack] += node.output.numel()
    shared = (mask for mask in masks if together[mask.drawn.stack] == other[mask.drawn.stack])
    return tuple(SharedMask(mask.drawn.location, _is_of_token_pairs(mask)) for mask in shared)


def _is_of_token_pairs(mask: Mask) -> bool:
    drawn, dropped = mask.drawn.output.tensor, mask.applied.output.tensor
    if dropped.ndim < 4 or not 1 < drawn.numel() == dropped.shape[-2:].numel():
        return False
    weights = next(value.tensor for value in mask.applied.inputs if value.varying).sum(-1)
    return relative_error(weights, weights.mean().expand_as(weights)) <= TOLERANCE


def _draws(trace: Trace) -> Counter[object]:
    counts: Counter[object] = Counter()
    for node in Scope(list(trace.outputs.values())).nodes:
        counts[node.stack] += node.output.numel() * (node.kind is Kind.RANDOM)
    return counts


def masks_on_logits(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """The masks that lie between an attention's scores and its softmax."""
    for mask in masks:
        if any(spine.scores_of(mixed) == mask.applied.output.level for mixed in spine.attentions):
            later = spine.scope.downstream(mask.applied.outputs, no_product)
            if any("softmax" in node.name or node.name == "exp" for node in later):
                yield mask.applied.location


def masks_on_stream(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """The masks between two branches that change what goes past them.

    Being on that path is not enough: `x + mask * (block(x) - x)` lets x through whatever is drawn.
    """
    sums = [(node, older) for node in spine.scope.nodes if (older := skipping(node))]
    for mask in masks if spine.attentions else ():
        applied = mask.applied
        start = next((cut for cut in reversed(spine.cuts) if cut.order < applied.order), None)
        end = next((cut for cut in spine.cuts if cut.order >= applied.order), None)
        if start is None or end is None:
            continue
        follows_block = end.node is not applied or any(reads(start, node.outputs) for node, _ in sums)
        is_skipped = any(node.output is end or reads(older, [end]) for node, older in sums)
        # After the last block it is the head's dropout, unless it takes all of a sample.
        is_by_sample = mask.drawn.output.numel() <= len(spine.trace.image.tensor)
        if (
            follows_block
            and (is_skipped or (is_by_sample and applied.output.level >= spine.attentions[0]))
            and _changes_the_skip(mask, start, end)
        ):
            beside = start.node if end.node is applied else end.node
            yield common_caller(beside, applied) if beside else applied.location


def _changes_the_skip(mask: Mask, start: Value, end: Value) -> bool:
    """With every branch held still, whether the way from `start` to `end` depends on what is drawn."""
    reached = {start, mask.drawn.output}
    path: list[Node] = []
    for node in between(reached, [end]):
        if node.kind is not Kind.PRODUCT and not reached.isdisjoint(node.inputs):
            path.append(node)
            reached.update(node.outputs)
    nudged = start.tensor + noise(start.shape)
    gains = [
        replay([end], {start: nudged, mask.drawn.output: draws}, path=path)[0]
        - replay([end], {start: start.tensor, mask.drawn.output: draws}, path=path)[0]
        for draws in mask.draws
    ]
    return not same(gains[0] + 1, gains[1] + 1)
