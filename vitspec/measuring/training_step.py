"""The gradients of a training step as users take it: in train mode, on images that ask for none."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node as GraphNode
from torch.autograd.graph import saved_tensors_hooks

from vitspec.errors import VitspecError
from vitspec.measuring.case import ModelCase
from vitspec.measuring.train_mode import training
from vitspec.measuring.verification import beyond_unread_cuts, projection, verification
from vitspec.numerics import Outputs, largest, noise, same
from vitspec.outcome import Crash
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator, next_graph_number, number_in_graph, storage_id, written_by
from vitspec.tracing.drawn_weights import Weights, copied
from vitspec.tracing.draws import OneGenerator
from vitspec.tracing.graph import Stack, Trace, parting_line
from vitspec.tracing.replay import replay
from vitspec.tracing.watcher import not_finite

MOST_STEPS = 8  # each zero on the way back costs one: a head, LayerScale, a projection. Dropped branches cost more
STEP = 1e-3  # Adam's first step moves each weight by its learning rate, whatever the size of the gradient
BATCH = 4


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


@dataclass(frozen=True)
class Start:
    steps: int
    still: tuple[str, ...] = ()  # the tensors that have had no gradient but zero
    is_finite: bool = True  # the output
    not_finite: tuple[str, ...] = ()  # the tensors whose gradient is not
    crash: Crash | None = None  # in a backward pass


def start(model: ModelCase) -> Start:
    """It stops once every tensor has moved that has a gradient on drawn weights."""
    still, held = set(model.study(verification).moving), model.contents.tensors
    count = BATCH if model.is_small else 2
    batches = [model.images(count, salt=step).float() for step in range(MOST_STEPS if model.is_small else 1)]
    run = Run(batches[0], "in a first training step", _constructed(model), torch.float32, train=True)
    with model.session(run) as session:
        for step in range(1, MOST_STEPS + 1):
            session.go_on_with(replace(run, images=batches[step % len(batches)]))
            outputs = [output for output in session.call().values() if output.is_floating_point()]
            if not all(one.isfinite().all() for one in outputs):
                return Start(step, is_finite=False)
            if sums := [(one * noise(one.shape, step).to(one)).sum() for one in outputs if one.requires_grad]:
                try:
                    session.backward(sums)
                except (VitspecError, MemoryError):
                    raise
                except Exception as error:
                    return Start(step, crash=Crash(error, "in the backward pass, in float32", model.built.call))
            gradients = session.gradients()
            sizes = {name: largest(gradient) for name, gradient in gradients.items()}
            if bad := tuple(name for name, size in sizes.items() if not math.isfinite(size)):
                return Start(step, not_finite=bad)
            still -= {name for name, size in sizes.items() if size}
            if not still:
                break
            with torch.no_grad():
                for name, gradient in gradients.items():
                    held[name].data = held[name].data.clone()  # it may be the model's own
                    held[name].sub_(gradient.sign(), alpha=STEP).grad = None
    return Start(step, tuple(name for name in held if name in still))


def not_finite_at(model: ModelCase) -> Location | None:
    """The first line of a first call that gives NaN or infinity."""
    images = model.images(BATCH if model.is_small else 2, salt=1).float()
    run = Run(images, "in train mode", _constructed(model), torch.float32, train=True, grad=False)
    with model.session(run) as session:
        _, seen = session.watch(not_finite)
    return seen[0][1] if seen else None


def _constructed(model: ModelCase) -> Weights:
    own = model.contents.own(torch.float32)
    return copied(own) if model.is_small or model.changes_weights(trains=True) else own


def overwrites_at(model: ModelCase, dtype: torch.dtype, train: bool) -> Location | None:
    """The first line that writes to a tensor which autograd has kept for the backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[storage_id(tensor)] = tensor.detach()
        return kept[storage_id(tensor)]

    def notice(op: Operator, arguments: Any, _: Any) -> bool | None:
        return any(storage_id(tensor) in kept for tensor in written_by(op, arguments, {})) or None

    run = Run(model.images(model.batch).requires_grad_(), "on a batch", model.weights, dtype, train=train)
    with model.session(run) as session, saved_tensors_hooks(keep, lambda tensor: tensor):
        _, writes = session.watch(notice)
    return writes[0][1] if writes else None


def cannot_go_back_at(model: ModelCase, dtype: torch.dtype, train: bool) -> Location | None:
    """The line that has made the node of the autograd graph at which the backward pass stops."""
    started: list[int] = []
    numbers: list[tuple[int, Location | None]] = []
    run = Run(model.images(model.batch).requires_grad_(), "in the backward pass", model.weights, dtype, train=train)
    with suppress(Crash), model.session(run) as session:
        outputs, numbers = session.watch(lambda *_: next_graph_number())
        total = torch.stack([output.sum() for output in outputs.values() if output.requires_grad]).sum()
        for node in _graph(total):
            node.register_prehook(partial(lambda number, _: started.append(number), number_in_graph(node)))
        session.backward([total])
    return next((line for number, line in numbers if started and number > started[-1]), None)


def _graph(total: Tensor) -> set[GraphNode]:
    nodes, pending = set(), [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
