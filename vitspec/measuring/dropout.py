"""Where the random masks of train mode lie, and the mean of those that torch does not draw."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import torch
from torch import Tensor

from vitspec import locations
from vitspec.measuring.case import ModelCase
from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spine import Spine, skipping
from vitspec.recovery.views import noise, same
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Scope, Value, between, common_caller, no_product, reads
from vitspec.tracing.masks import APPLYING, Mask
from vitspec.tracing.replay import replay

STEPS, MANY = 24, 24  # a layer that is skipped one time in ten then shows in 9 of 10 sizes; and the images in each
_SHARE = 1 / 16  # of the memory limit
SAMPLES = 1024  # images. A mask that keeps 9 samples of 10 then has its mean to about 0.01


@dataclass(frozen=True)
class Sampled:
    mean: float
    standard_error: float
    location: Location | None


def on_logits(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """The masks that lie between an attention's scores and its softmax."""
    for mask in masks:
        if any(spine.scores_of(mixed) == mask.applied.output.level for mixed in spine.attentions):
            later = spine.scope.downstream(mask.applied.outputs, no_product)
            if any("softmax" in node.name or node.name == "exp" for node in later):
                yield mask.applied.location


def on_stream(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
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


def foreign_masks(model: ModelCase, eval_modules: Collection[str]) -> Iterator[Sampled]:
    """The masks that NumPy or Python draws. Their chances cannot be read from a trace, so they are counted."""
    usual = {(node.stack, node.name) for node in model.trace.nodes}
    images = _many_images(model, SAMPLES)
    trace = model.record(images, "in train mode", eval_modules=eval_modules)
    scope = Scope(list(trace.outputs.values()))
    for node in scope.nodes if trace.after_draws else ():
        operands = [one for one in node.inputs if not (one.varying or one.random or one.stored)]
        if node.name in APPLYING and node.output.varying and (node.stack, node.name) not in usual and operands:
            numbers = operands[0].tensor.double()
            before, after = _scalings_around(node, scope)
            kept = float((after.tensor != 0).sum() / (before.tensor != 0).sum().clamp(min=1))
            if len(numbers.unique()) == 2 and 0 < kept < 1 and before.numel() == after.numel():
                mean = float(after.tensor.abs().sum() / before.tensor.abs().sum())
                yield Sampled(mean, mean * ((1 - kept) / (kept * numbers.numel())) ** 0.5, node.location)


def _scalings_around(node: Node, scope: Scope) -> tuple[Value, Value]:
    """The values before and after the run of plain factors that `node` lies in."""
    before, after = next(one for one in node.inputs if one.varying), node.output
    while before.node and len(linear_terms(before.node)) == 1:
        before = next(one for one in before.node.inputs if one.varying)
    while len(users := scope.users.get(after, [])) == 1 and len(linear_terms(users[0])) == 1:
        after = users[0].output
    return before, after


def skipped_for_the_batch(model: ModelCase, eval_modules: Collection[str]) -> list[Location | None]:
    """The line that calls a layer in some training steps, and in others for no image at all."""
    images, most = _many_images(model, MANY), model.settings.memory_limit
    steps: list[list[Node]] = []
    with model.running(model.weights, "in train mode", eval_modules):
        for _ in range(STEPS):
            trace = model.contents.trace(images, mean_dropout=True, split=False, most_gb=most)
            # Only their lines are kept, and not their tensors.
            layers = (node for node in trace.nodes if node.kind is Kind.PRODUCT)
            steps.append([replace(node, args=(), inputs=[], outputs=[]) for node in layers])
            trace.discard()
    for step in steps if len(images) >= MANY // 2 else ():  # among fewer, each may be dropped by a draw of its own
        ran = {node.module for node in step}
        if lost := [node for node in max(steps, key=len) if node.module not in ran]:
            return [_line_of_all(lost)]
    return []


def _many_images(model: ModelCase, count: int) -> Tensor:
    """Or as many as a trace can hold in a small share of the memory limit."""
    size = sum(node.output.nbytes for node in model.trace.nodes if node.output.varying)
    count = min(count, int(model.settings.memory_limit * 1e9 * _SHARE / size))
    return torch.cat([model.images(model.batch)] * max(count // model.batch, 1))


def _line_of_all(nodes: Sequence[Node]) -> Location | None:
    """The innermost line that leads to all of `nodes`."""
    shared = commonprefix([node.stack for node in nodes])
    return locations.at(*shared[-1]) if shared else nodes[0].location
