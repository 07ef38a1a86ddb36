"""The gradients of a training step as users take it: in train mode, on images that ask for none."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from vitspec.measuring.case import ModelCase, Outputs
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import beyond_unread_cuts, gradient_errors, projection, verification
from vitspec.recovery.views import noise, same
from vitspec.results import TOLERANCE, Location
from vitspec.tracing.graph import Stack, Trace, parting_line
from vitspec.tracing.promotion import Float64
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class TrainGradients:
    missing: tuple[str, ...]  # the tensors that get a gradient in eval mode, and none here
    error: float | None  # None if the masks cannot be drawn again, or eval's own gradients are wrong
    cut_at: Location | None


def train_gradients(model: ModelCase) -> TrainGradients:
    """The trace stands in for the reference: it has the same masks, and no cut in its gradient."""
    train, in_eval, images = model.study(training), model.study(verification), model.images(model.batch)
    trace = model.record(images, "in train mode", eval_modules=train.eval_modules)
    directions = {name: noise(trace.outputs[name].shape, n) for n, name in enumerate(train.compared)}
    with model.running(model.weights, "in a training step", train.eval_modules), Float64(mean_dropout=False).running():
        returned = model.call(images)
        outputs = {name: returned[name] for name in train.compared if name in returned}
        # An attention map may be returned detached, for plotting.
        outputs = {name: one for name, one in outputs.items() if one.requires_grad} or outputs
        if (total := projection(outputs, directions)).requires_grad:
            total.backward()
        actual = {
            name: one.grad for name, one in model.contents.tensors.items() if one.is_leaf and one.grad is not None
        }
    due = beyond_unread_cuts(model) & in_eval.connected
    expected = _by_replay(trace, outputs, directions, [name for name in model.contents.tensors if name in due])
    missing = tuple(name for name in model.contents.tensors if name in due and name not in actual)
    error = None
    if expected is not None:
        missing = tuple(name for name in missing if name in expected)
    if expected and max(in_eval.gradients.values(), default=0) <= TOLERANCE:
        error = max(gradient_errors(actual, expected).values())
    usual = {node.stack for node in model.trace.nodes if not node.has_graph}
    return TrainGradients(missing, error, _cut_at(trace, usual) or train.detour or _cut_at(trace, ()))


def _by_replay(trace: Trace, outputs: Outputs, directions: Outputs, names: list[str]) -> Outputs | None:
    if not all(
        name in trace.outputs and same(trace.outputs[name].tensor, one.detach()) for name, one in outputs.items()
    ):
        return None
    leaves = {name: trace.named[name].tensor.detach().requires_grad_() for name in names}
    with torch.enable_grad():
        given = {trace.named[name]: leaf for name, leaf in leaves.items()}
        results = replay([trace.outputs[name] for name in outputs], given)
        if (total := projection(dict(zip(outputs, results, strict=True)), directions)).requires_grad:
            total.backward()
    return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None and leaf.numel()}


def _cut_at(trace: Trace, usual: Collection[Stack]) -> Location | None:
    """Where a stretch is entered that builds no graph, as in a checkpoint if none of its inputs asks for one."""
    ungraphed = [node for node in trace.nodes if node.output.varying and node.output.learned and not node.has_graph]
    ungraphed = [node for node in ungraphed if node.stack not in usual]
    if not ungraphed:
        return None
    earlier = [node for node in trace.nodes[: ungraphed[0].order] if node.output.varying]
    return parting_line(earlier[-1], ungraphed[0]) if earlier else ungraphed[0].location
