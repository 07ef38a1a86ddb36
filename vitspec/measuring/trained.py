"""The model at its own size, on the weights of a checkpoint."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitspec.checkpoints import loading
from vitspec.checkpoints.reading import read_checkpoint
from vitspec.checkpoints.sets import Checkpoint
from vitspec.errors import OverLimit, VitspecError
from vitspec.implementations.running.construction import BYTES_PER_PARAMETER
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.threads import suitable_threads
from vitspec.naming import enclosing
from vitspec.numerics import Outputs, largest
from vitspec.outcome import Crash, NotApplicable, Unverified
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator
from vitspec.tracing.drawn_weights import Weights
from vitspec.tracing.watcher import first_result, not_finite
from vitspec.workers.memory import leaving_no_waste

BYTES_WHILE_LOADING = 24  # for each parameter: the model, the file and the result in float32, and room to convert them
_MATRICES = 2  # in a block, an attention or an MLP. One alone may be a tied layer, or a table that is saved twice


@dataclass(frozen=True)
class Overflow:
    location: Location | None
    largest: float  # that the line gives in float32


@dataclass(frozen=True)
class Trained:
    """What a model does on the weights of a checkpoint."""

    case: str  # the constructor call
    tensors: int
    not_finite: tuple[str, ...]  # the tensors
    first_uses: dict[str, Location | None]  # of each tensor that an operator takes
    is_output_finite: bool
    first_not_finite: Location | None
    overflow: Overflow | Crash | Unverified | None  # in float16
    twins: tuple[tuple[str, str], ...] | None  # modules with the same weights; None if none have the same shapes


@dataclass(frozen=True)
class CheckpointRun:
    notes: tuple[str, ...]  # on how the file was read, which hold even if the model then crashes
    result: Trained | Crash | Unverified


@dataclass(frozen=True)
class _Operation:
    """What one operator has taken and given."""

    taken: list[str]  # the model's tensors
    is_finite: bool
    largest: float  # of its finite results


def trained(builds: Builds) -> Trained:
    """Return what the model does on its checkpoint, or raise what stopped it."""
    result = builds.study(run_on_checkpoint).result
    if isinstance(result, Exception):
        raise result
    return result


@leaving_no_waste()
def run_on_checkpoint(builds: Builds) -> CheckpointRun:
    """Load the checkpoint and run it. One that cannot be used is an error of the whole run, as it is in `diff`."""
    settings, implementation = builds.model.settings, builds.implementation
    if settings.weights is None or settings.is_variation:
        raise NotApplicable("No checkpoint was given.")
    if builds.model.built.access.harness:
        raise VitspecError(f"{implementation.impl} is one layer, and a checkpoint is checked only on a whole model.")
    roomier = replace(settings, memory_limit=settings.memory_limit * BYTES_PER_PARAMETER / BYTES_WHILE_LOADING)
    try:
        model = builds.case_of(implementation.own(limits=roomier))
    except OverLimit:
        raise VitspecError(
            f"Loading {settings.weights} into {implementation.impl} would not keep to the memory limit of "
            f"{settings.memory_limit:g} GB. Raise it with --vit-memory-limit GB."
        ) from None
    checkpoint = Checkpoint(Path(settings.weights), settings.weights_key)
    chosen = read_checkpoint(model.built.model, checkpoint, model.built.whole)
    weights = loading.loaded(model.contents, chosen.state, f"Cannot load {settings.weights} into {model.built.call}")
    if not model.built.borrowed:
        loading.keep_packed_weights(model.built.model, chosen.state)
    try:
        with suitable_threads(model.is_small):
            return CheckpointRun(tuple(chosen.notes), _measured(model, weights))
    except (Crash, Unverified) as problem:
        return CheckpointRun(tuple(chosen.notes), problem.with_traceback(None))


def _measured(model: ModelCase, weights: Weights) -> Trained:
    images = model.images(model.batch)
    outputs, steps = _watched(model, weights, images)
    first_uses: dict[str, Location | None] = {}
    for operation, location in reversed(steps):
        first_uses |= dict.fromkeys(operation.taken, location)
    unusual = [location for operation, location in steps if not operation.is_finite]
    is_finite = all(bool(output.isfinite().all()) for output in outputs.values())
    overflow: Overflow | Crash | Unverified | None = None
    if is_finite:
        try:
            overflow = _overflow(model, weights, images, steps)
        except (Crash, Unverified) as problem:
            overflow = problem.with_traceback(None)
    in_use = first_uses.keys() & model.contents.trainable
    return Trained(
        case=model.built.call,
        tensors=len(loading.saved_names(model.contents)),
        not_finite=tuple(loading.not_finite(model.contents, weights)),
        first_uses=first_uses,
        is_output_finite=is_finite,
        first_not_finite=unusual[0] if unusual else None,
        overflow=overflow,
        twins=_twins({name: tensor for name, tensor in weights.items() if name in in_use}),
    )


def _watched(
    model: ModelCase, weights: Weights, images: Tensor
) -> tuple[Outputs, list[tuple[_Operation, Location | None]]]:
    """Run the model in float32, and return its outputs and each operation with its line."""
    names: dict[int, str] = {}

    def notice(op: Operator, arguments: Any, result: Any) -> _Operation:
        taken = []
        for argument in arguments:
            items = argument if isinstance(argument, list | tuple) else [argument]
            taken += [names[id(item)] for item in items if id(item) in names]
        first, size = first_result(result), 0.0
        if first is not None and first.is_floating_point() and not op.is_view:
            size = largest(first.nan_to_num(0, 0, 0))
        return _Operation(taken, not not_finite(op, arguments, result), size)

    with model.session(Run(images, "on its trained weights", weights, torch.float32, grad=False)) as session:
        names |= {id(tensor): name for name, tensor in model.contents.tensors.items()}
        return session.watch(notice)


def _overflow(
    model: ModelCase, weights: Weights, images: Tensor, in_float32: list[tuple[_Operation, Location | None]]
) -> Overflow | None:
    """Find the first line that gives an infinity in float16 alone. A norm can make a finite, wrong result of one."""
    by_design = {str(location) for operation, location in in_float32 if not operation.is_finite}
    with model.session(Run(images, "in float16", weights, torch.float16, grad=False)) as session:
        _, seen = session.watch(not_finite)
    for _, line in seen:
        if str(line) not in by_design:
            sizes = [operation.largest for operation, location in in_float32 if location == line]
            return Overflow(line, max(sizes, default=0.0))
    return None


def _twins(weights: Weights) -> tuple[tuple[str, str], ...] | None:
    """Pair the largest modules that hold the same tensors, or return None if no two have the same shapes.

    A layer that is used twice has one set of tensors, and so is no twin.
    """
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        for path in enclosing(name)[:-1]:
            modules.setdefault(path, {})[name[len(path) :]] = tensor
    digests = {id(tensor): hashlib.blake2b(tensor.float().numpy().tobytes()).digest() for tensor in weights.values()}
    firsts: dict[frozenset[tuple[str, bytes]], str] = {}
    twins: dict[str, str] = {}
    shapes = []
    for path, own in modules.items():
        matrices = [tensor for tensor in own.values() if tensor.squeeze().ndim > 1 and tensor.min() < tensor.max()]
        if len(matrices) < _MATRICES:
            continue
        shapes.append(frozenset((name, tensor.shape) for name, tensor in own.items()))
        contents = frozenset((name, digests[id(tensor)]) for name, tensor in own.items())
        first = firsts.setdefault(contents, path)
        if first != path and twins.keys().isdisjoint(enclosing(path)[:-1]):
            twins[path] = first
    if len(set(shapes)) == len(shapes):
        return None
    return tuple((first, path) for path, first in twins.items())
