"""Training steps: their gradients in train mode, the first few from the constructor's weights, and why one crashes."""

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
from vitspec.measuring.verification import (
    ReplayedCall,
    beyond_unread_cuts,
    errors_against_replay,
    projection,
    verification,
)
from vitspec.numerics import distance, largest, noise
from vitspec.outcome import Crash
from vitspec.results import Location
from vitspec.running.runner import Run, Session
from vitspec.tolerances import EXACT
from vitspec.torch_private import Operator, next_graph_number, number_in_graph, storage_id, written_by
from vitspec.tracing.drawn_weights import Weights, copied
from vitspec.tracing.draws import OneGenerator
from vitspec.tracing.graph import Stack, Trace, parting_line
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
    """Take a step as users do, in train mode on images that ask for no gradient, and hold it against its trace."""
    train, in_eval = model.study(training), model.study(verification)
    # A large model's gradients and activations must fit side by side, so it gets one image if it takes one.
    takes_one_image = not model.crash_alone and model.fixed_batch == 1
    images = model.images(1 if takes_one_image and not model.is_small else model.batch)
    run = model.in_training(images, "in train mode", train.eval_modules)
    compared = train.proof.compared
    with OneGenerator():
        trace = model.record(run)
    directions = {name: noise(trace.outputs[name].shape, seed) for seed, name in enumerate(compared)}
    with model.session(replace(run, when="in a training step")) as session, OneGenerator():
        returned = session.call()
        outputs = {name: returned[name] for name in compared if name in returned}
        # An attention map may be returned detached, for plotting.
        outputs = {name: output for name, output in outputs.items() if output.requires_grad} or outputs
        session.backward([projection(outputs, directions)])
        gradients = session.gradients()

    connected = beyond_unread_cuts(model) & in_eval.connected
    due = {name: trace.named[name].tensor for name in model.contents.tensors if name in connected}
    missing = [name for name in due if name not in gradients]
    outputs = {name: output.detach() for name, output in outputs.items()}
    traced = {name: trace.outputs[name].tensor for name in compared}
    errors = None
    if distance(traced, outputs) <= EXACT:  # or else the two calls have drawn other masks
        errors = errors_against_replay(trace, [ReplayedCall({}, outputs, directions)], due, gradients)
    error = None
    if errors is not None:
        error = max(errors.values(), default=0.0)
        missing = [name for name in missing if name in errors and due[name].numel()]

    usual = {node.stack for node in model.trace.nodes if not node.has_graph}
    cut_at = _cut_at(trace, usual) or train.detour or _cut_at(trace, ())
    trace.discard()
    return TrainGradients(tuple(missing), error, cut_at)


def _cut_at(trace: Trace, usual: Collection[Stack]) -> Location | None:
    """Find where a stretch begins that builds no graph, as a checkpoint does if none of its inputs asks for one."""
    ungraphed = [node for node in trace.nodes if node.output.varying and node.output.learned and not node.has_graph]
    ungraphed = [node for node in ungraphed if node.stack not in usual]
    if not ungraphed:
        return None
    earlier = [node for node in trace.nodes[: ungraphed[0].order] if node.output.varying]
    return parting_line(earlier[-1], ungraphed[0]) if earlier else ungraphed[0].location


@dataclass(frozen=True)
class Start:
    """What the first steps of training come to."""

    steps: int
    still: tuple[str, ...] = ()  # the tensors that have had no gradient but zero
    is_finite: bool = True  # the output
    not_finite: tuple[str, ...] = ()  # the tensors whose gradient is not
    crash: Crash | None = None  # in a backward pass


def start(model: ModelCase) -> Start:
    """Train from the constructor's weights, until every tensor has moved that has a gradient on drawn weights."""
    still, tensors = set(model.study(verification).moving), model.contents.tensors
    if model.is_small:
        batches = [model.images(BATCH, salt=step).float() for step in range(MOST_STEPS)]
    else:
        batches = [model.images(2).float()]
    run = Run(batches[0], "in a first training step", _constructed(model), torch.float32, train=True)
    with model.session(run) as session:
        for step in range(1, MOST_STEPS + 1):
            session.go_on_with(replace(run, images=batches[step % len(batches)]))
            outputs = [output for output in session.call().values() if output.is_floating_point()]
            if not all(output.isfinite().all() for output in outputs):
                return Start(step, is_finite=False)
            crash = _go_back(model, session, outputs, seed=step)
            if crash:
                return Start(step, crash=crash)
            gradients = session.gradients()
            sizes = {name: largest(gradient) for name, gradient in gradients.items()}
            bad = tuple(name for name, size in sizes.items() if not math.isfinite(size))
            if bad:
                return Start(step, not_finite=bad)
            still -= {name for name, size in sizes.items() if size}
            if not still:
                break
            with torch.no_grad():
                for name, gradient in gradients.items():
                    tensors[name].data = tensors[name].data.clone()  # it may be the model's own
                    tensors[name].sub_(gradient.sign(), alpha=STEP)
                    tensors[name].grad = None
    return Start(step, tuple(name for name in tensors if name in still))


def _go_back(model: ModelCase, session: Session, outputs: list[Tensor], seed: int) -> Crash | None:
    """Run the backward pass of the outputs' projection on random directions. Return the crash, if there is one."""
    terms = [(output * noise(output.shape, seed).to(output)).sum() for output in outputs if output.requires_grad]
    try:
        session.backward(terms)
    except (VitspecError, MemoryError):
        raise
    except Exception as error:
        return Crash(error, "in the backward pass, in float32", model.built.call)
    return None


def not_finite_at(model: ModelCase) -> Location | None:
    """Find the first line that gives NaN or infinity in a first call on the constructor's weights."""
    images = model.images(BATCH if model.is_small else 2, salt=1).float()
    run = Run(images, "in train mode", _constructed(model), torch.float32, train=True, grad=False)
    with model.session(run) as session:
        _, seen = session.watch(not_finite)
    return seen[0][1] if seen else None


def _constructed(model: ModelCase) -> Weights:
    """Return the constructor's weights in float32. A large model gets copies only if it writes to them."""
    own = model.contents.own(torch.float32)
    return copied(own) if model.is_small or model.changes_weights(trains=True) else own


def overwrites_at(model: ModelCase, dtype: torch.dtype, train: bool) -> Location | None:
    """Find the first line that writes to a tensor which autograd has kept for the backward pass."""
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
    """Find the line of the forward pass that makes the backward pass raise, whose own traceback shows none.

    torch numbers the nodes of its graph as it makes them. The forward pass notes the next number after each line, and
    the backward pass notes each node that it starts. The last of those has raised.
    """
    started: list[int] = []
    numbers: list[tuple[int, Location | None]] = []
    run = Run(model.images(model.batch).requires_grad_(), "in the backward pass", model.weights, dtype, train=train)
    with suppress(Crash), model.session(run) as session:
        outputs, numbers = session.watch(lambda *_: next_graph_number())
        total = torch.stack([output.sum() for output in outputs.values() if output.requires_grad]).sum()
        for node in _graph(total):
            node.register_prehook(partial(lambda number, _: started.append(number), number_in_graph(node)))
        session.backward([total])
    for number, line in numbers:
        if started and number > started[-1]:
            return line
    return None


def _graph(total: Tensor) -> set[GraphNode]:
    """Collect all the nodes of the autograd graph behind a tensor."""
    nodes, pending = set(), [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
