"""The gradients of a training step as users take it: in train mode, on images that ask for none."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import beyond_unread_cuts, projection, verification
from vitspec.recovery.views import largest, noise, same
from vitspec.results import Location
from vitspec.tracing.draws import OneGenerator
from vitspec.tracing.graph import Stack, Trace, parting_line
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class TrainGradients:
    missing: tuple[str, ...]  # the tensors that get a gradient in eval mode, and none here
    error: float | None  # None if the masks cannot be drawn again
    cut_at: Location | None


def train_gradients(model: ModelCase) -> TrainGradients:
    """The trace stands in for the reference: it has the same masks, and no cut in its gradient."""
    train, in_eval = model.study(training), model.study(verification)
    # A large model's gradients and activations must fit side by side.
    images = model.images(model.batch if model.is_small or model.crash_alone or model.fixed_batch > 1 else 1)
    run = model.in_training(images, "in train mode", train.eval_modules)
    with OneGenerator():
        trace = model.record(run)
    directions = {name: noise(trace.outputs[name].shape, n) for n, name in enumerate(train.compared)}
    with model.session(replace(run, when="in a training step")) as session, OneGenerator():
        returned = session.call()
        outputs = {name: returned[name] for name in train.compared if name in returned}
        # An attention map may be returned detached, for plotting.
        outputs = {name: one for name, one in outputs.items() if one.requires_grad} or outputs
        session.backward([projection(outputs, directions)])
        actual = session.gradients()
    due = beyond_unread_cuts(model) & in_eval.connected
    errors = _against_replay(
        trace, outputs, directions, [name for name in model.contents.tensors if name in due], actual
    )
    missing = tuple(name for name in model.contents.tensors if name in due and name not in actual)
    if errors is not None:
        missing = tuple(name for name in missing if name in errors)
    usual = {node.stack for node in model.trace.nodes if not node.has_graph}
    cut_at = _cut_at(trace, usual) or train.detour or _cut_at(trace, ())
    trace.discard()
    return TrainGradients(missing, None if errors is None else max(errors.values(), default=0.0), cut_at)


def _against_replay(
    trace: Trace, outputs: Outputs, directions: Outputs, names: list[str], actual: Outputs
) -> dict[str, float] | None:
    """The error of each of the `actual` gradients, beside the largest element of all. None if the masks differed."""
    if not all(
        name in trace.outputs and same(trace.outputs[name].tensor, one.detach()) for name, one in outputs.items()
    ):
        return None
    gaps: dict[str, float] = {}
    sizes: list[float] = []

    def compare(name: str, leaf: Tensor) -> None:
        expected, leaf.grad = leaf.grad, None  # so that only one set is ever held
        if expected is not None and leaf.numel():
            gaps[name] = largest(expected - actual.get(name, 0))
            sizes.append(largest(expected))

    given = {}
    for name in names:
        leaf = given[trace.named[name]] = trace.named[name].tensor.detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(partial(compare, name))
    with torch.enable_grad():
        results = replay([trace.outputs[name] for name in outputs], given)
        if (total := projection(dict(zip(outputs, results, strict=True)), directions)).requires_grad:
            total.backward()
    scale = max(sizes, default=0) or 1
    return {name: math.inf if math.isnan(gap) else gap / scale for name, gap in gaps.items()}


def _cut_at(trace: Trace, usual: Collection[Stack]) -> Location | None:
    """Where a stretch is entered that builds no graph, as in a checkpoint if none of its inputs asks for one."""
    ungraphed = [node for node in trace.nodes if node.output.varying and node.output.learned and not node.has_graph]
    ungraphed = [node for node in ungraphed if node.stack not in usual]
    if not ungraphed:
        return None
    earlier = [node for node in trace.nodes[: ungraphed[0].order] if node.output.varying]
    return parting_line(earlier[-1], ungraphed[0]) if earlier else ungraphed[0].location
