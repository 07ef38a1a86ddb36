"""Patch dropout in train mode, against the reference with the dropped tokens hidden from attention."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.implementations.arguments.options import Sets
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import matches_the_reference
from vitspec.outcome import Crash
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import noise
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.results import Location
from vitspec.tracing.differences import occurs
from vitspec.tracing.draws import only_chooses
from vitspec.tracing.graph import Node, Scope, Trace, between
from vitspec.tracing.masks import random_draws
from vitspec.tracing.replay import replay

RATE, GRID = 0.4, (3, 3)
BATCH = 6  # so that a class token that can be dropped is dropped in some image


@dataclass(frozen=True)
class Selection:
    tokens: int  # that enter the first block
    patches: list[int]  # that reach the output, for each image
    keeps_places: bool
    location: Location | None
    prefix: int
    case: str


def selections(builds: Builds) -> Iterator[Selection]:
    """One for each module that, in train mode, passes on only some of the patches. A rate for that is switched on."""
    model = builds.model
    on = {one.path: RATE for one in builds.options if one.sets is Sets.PATCH_DROPOUT and not one.is_fixed}
    # A mask that was waived goes by the order of the tokens, which dropping some of them changes.
    is_masked = any(attention.masked for attention in model.recovery.attentions)
    if model.is_small and model.recovery.is_plain and not is_masked and matches_the_reference(model):
        if on or model.study(training).random_modules:
            with suppress(Crash):  # it refuses that rate, or that grid
                model = builds.changed(on, grid=GRID)
        yield from _selections(model)


def _selections(model: ModelCase) -> Iterator[Selection]:
    train, whole = model.study(training), model.architecture
    images = model.images(BATCH)
    for module in sorted(train.random_modules):
        trace = model.record(images, "in train mode", eval_modules=train.eval_modules - {module})
        scope = Scope([value for value in trace.outputs.values() if value.varying and value.is_floating_point()])
        masks, others = random_draws(scope)
        picks = [node for node in scope.downstream([one.output for one in others], _is_constant) if node.output.varying]
        scores = next(filter(is_bilinear, scope.nodes), None)
        if (
            not (picks and scores and only_chooses(others, scope))
            or (tokens := scores.output.shape[-1]) >= whole.tokens
        ):
            continue
        averaged = {mask.applied: mask.averaged() for mask in masks}
        path = [averaged.get(node, node) for node in between([trace.image], scope.targets)]
        kept = _reaching_the_output(model, trace, path, images)
        values = replay([node.output for node in path], {trace.image: images}, path=path)
        expected = _last_stream(model, images, kept)
        yield Selection(
            tokens,
            kept.sum(1).tolist(),
            occurs(expected, values),
            picks[0].location,
            whole.prefix_tokens,
            model.built.call,
        )


def _is_constant(node: Node) -> bool:
    return not node.output.varying


def _reaching_the_output(model: ModelCase, trace: Trace, path: list[Node], images: Tensor) -> Tensor:
    """[images, patches]."""
    (rows, columns), (height, width) = model.architecture.grid, model.architecture.patch_size
    with torch.enable_grad():
        leaf = images.clone().requires_grad_()
        (result,) = replay([path[-1].output], {trace.image: leaf}, path=path)
        (gradient,) = torch.autograd.grad(result, leaf, noise(result.shape))
    return gradient.abs().view(len(images), -1, rows, height, columns, width).sum((1, 3, 5)).flatten(1) > 0


@torch.no_grad()
def _last_stream(model: ModelCase, images: Tensor, kept: Tensor) -> Tensor:
    """The prefix and the kept patches of all the images, after the reference's last block."""
    reference, whole = model.reference(model.weights), model.architecture
    visible = torch.cat([kept.new_ones(len(kept), whole.prefix_tokens), kept], dim=1)
    hidden = torch.where(visible, 0, -torch.inf).double()[:, None, None]  # [images, heads, queries, keys]
    for attention in [module for module in reference.blocks.modules() if isinstance(module, FlexibleAttention)]:
        own = attention.logit_bias
        attention.logit_bias = torch.nn.Parameter(hidden if own is None else own + hidden)
    return reference.stages(images)[f"blocks.{len(whole.blocks) - 1}.output"][visible]
