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
from vitspec.numerics import noise
from vitspec.outcome import Crash, NotApplicable, Unverified
from vitspec.recovery.spine import is_bilinear
from vitspec.reference.part_list import PartList
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.results import Location
from vitspec.tracing.differences import occurs
from vitspec.tracing.draws import only_chooses
from vitspec.tracing.graph import Node, Scope, Trace, between, varying_input
from vitspec.tracing.masks import random_draws
from vitspec.tracing.replay import replay

RATE, GRID = 0.4, (3, 3)  # several patches are then dropped, and several kept
BATCH = 6  # so that a class token that can be dropped is dropped in some image. A large model takes them in steps


@dataclass(frozen=True)
class KeptPatches:
    """What patch dropout has kept in one training step."""

    tokens: int  # that enter the first block
    patches: list[int]  # that reach the output, for each image
    keeps_places: bool
    location: Location | None
    prefix: int
    case: str


def selections(builds: Builds) -> Iterator[KeptPatches]:
    """Yield what each module keeps that passes on only some patches in train mode. A rate for that is switched on."""
    model = builds.model
    on = {option.path: RATE for option in builds.options if option.sets is Sets.PATCH_DROPOUT and not option.is_fixed}
    if on or model.study(training).random_modules:
        with suppress(Crash):  # it refuses that rate, or that grid
            other = builds.changed(on, grid=GRID if model.recovery.is_plain else builds.draw.size.grid)
            other.as_built(other.batch)
            model = other
    train, images = model.study(training), model.images(BATCH if model.is_small else model.batch)
    for module in sorted(train.random_modules):
        for step in range(0, BATCH, len(images)):
            selection = _selection(model, images, train.eval_modules - {module}, step)
            if selection is None:
                break
            yield selection


def _selection(model: ModelCase, images: Tensor, eval_modules: frozenset[str], step: int) -> KeptPatches | None:
    """Trace one training step, and return None if all the tokens enter the first block.

    Dropping a token gives the others what hiding it from every attention does. So the reference runs with the dropped
    tokens hidden, and its last stream must occur in the model's own step, where each mask is replaced by its mean.
    """
    trace = model.record(model.in_training(images, "in train mode", eval_modules, seed=model.seed + step))
    scope = Scope([value for value in trace.outputs.values() if value.varying and value.is_floating_point()])
    masks, others = random_draws(scope)
    picks = [node for node in scope.downstream([node.output for node in others], _is_constant) if node.output.varying]
    picks = picks or _picks_by_constants(trace, scope)
    tokens, usual = _first_keys(scope), _first_keys(model.scope)
    if not (picks and tokens and usual and only_chooses(others, scope)) or tokens >= usual:
        return None
    whole = _comparable(model, picks[0].location)
    averaged = {mask.applied: mask.averaged() for mask in masks}
    path = [averaged.get(node, node) for node in between([trace.image], scope.targets)]
    kept = _reaching_the_output(model, trace, path, picks[0])
    expected = _last_stream(model, images, kept)
    ends = [node.output for node in path if node.output.shape[-1:] == expected.shape[-1:]]
    keeps_places = occurs(expected, replay(ends, {trace.image: images}, path=path))
    trace.discard()
    patches = kept.sum(1).tolist()
    return KeptPatches(tokens, patches, keeps_places, picks[0].location, whole.prefix_tokens, model.built.call)


def _first_keys(scope: Scope) -> int | None:
    """Count the keys of the first attention, if there is one."""
    for node in scope.nodes:
        if is_bilinear(node):
            return node.output.shape[-1]
    return None


def _picks_by_constants(trace: Trace, scope: Scope) -> list[Node]:
    """List the operators that index the tokens after a draw by NumPy or Python, whose indices are constants."""
    first = trace.after_draws[0].order if trace.after_draws else len(trace.nodes)
    later = [node for node in scope.nodes if node.order >= first and node.output.varying]
    return [node for node in later if node.name in ("gather", "index", "index_select")]


def _comparable(model: ModelCase, location: Location | None) -> PartList:
    """Return the architecture, or raise unless hiding tokens in the reference is the same as dropping them."""
    model.recovery.require_whole()
    whole = model.whole
    if not matches_the_reference(model):
        reason = "The model differs from the reference in eval mode already."
        raise Unverified(reason, location, "equivalence.forward")
    if any(attention.masked for attention in model.recovery.attentions):
        raise NotApplicable("Its attention has a mask that goes by the order of the tokens, so they have no places.")
    if model.recovery.has_layout or whole.class_blocks:
        raise Unverified("Patch dropout is not compared beside windows, stages or class attention.", location)
    return whole


def _is_constant(node: Node) -> bool:
    return not node.output.varying


def _reaching_the_output(model: ModelCase, trace: Trace, path: list[Node], pick: Node) -> Tensor:
    """Mark the [images, patches] that have a gradient. A stem's patches overlap, so there it is read at `pick`."""
    whole, count = model.whole, trace.image.shape[0]
    source = trace.image if model.recovery.is_plain else varying_input(pick)
    with torch.enable_grad():
        leaf = source.tensor.clone().requires_grad_()
        (result,) = replay([path[-1].output], {trace.image: trace.image.tensor, source: leaf}, path=path)
        (gradient,) = torch.autograd.grad(result, leaf, noise(result.shape))
    if model.recovery.is_plain:
        (rows, columns), (height, width) = whole.grid, whole.patch_size
        return gradient.abs().view(count, -1, rows, height, columns, width).sum((1, 3, 5)).flatten(1) > 0
    if gradient.shape not in (
        (count, whole.patches.patches, whole.width),
        (count, whole.first_stream.tokens, whole.width),
    ):
        raise Unverified("Patch dropout picks from a tensor that is not [images, tokens, width].", pick.location)
    return gradient[:, -whole.patches.patches :].abs().sum(2) > 0


@torch.no_grad()
def _last_stream(model: ModelCase, images: Tensor, kept: Tensor) -> Tensor:
    """Return the prefix and the kept patches of all the images, after the reference's last block."""
    reference, whole = model.reference(model.weights), model.whole
    visible = torch.cat([kept.new_ones(len(kept), whole.prefix_tokens), kept], dim=1)
    hidden = torch.where(visible, 0, -torch.inf).double()[:, None, None]  # [images, heads, queries, keys]
    for attention in [module for module in reference.blocks.modules() if isinstance(module, FlexibleAttention)]:
        own = attention.logit_bias
        attention.logit_bias = torch.nn.Parameter(hidden if own is None else own + hidden)
    return reference.stages(images)[f"blocks.{len(whole.blocks) - 1}.output"][visible]
