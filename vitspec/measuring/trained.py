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
    if settings.weights is None or settings.is_option_case:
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
    names: dict[int, str] = {}

    def notice(op: Operator, arguments: Any, result: Any) -> tuple[list[str], bool, float]:
        flat = (one for item in arguments for one in (item if isinstance(item, list | tuple) else [item]))
        first = first_result(result)
        largest = 0.0
        if first is not None and first.is_floating_point() and first.numel() and not op.is_view:
            largest = float(first.nan_to_num(0, 0, 0).abs().max())
        return [names[id(one)] for one in flat if id(one) in names], bool(not_finite(op, arguments, result)), largest

    images = model.images(model.batch)
    with model.session(Run(images, "on its trained weights", weights, torch.float32, grad=False)) as session:
        names |= {id(tensor): name for name, tensor in model.contents.tensors.items()}
        outputs, steps = session.watch(notice)
    first_uses = {name: location for (taken, _, _), location in reversed(steps) for name in taken}
    unusual = [location for (_, is_unusual, _), location in steps if is_unusual]
    is_finite = all(bool(one.isfinite().all()) for one in outputs.values())
    overflow: Overflow | Crash | Unverified | None
    try:
        lines = _overflows(model, weights, images, {str(location) for location in unusual}) if is_finite else []
        sizes = (largest for (_, _, largest), location in steps if lines and location == lines[0])
        overflow = Overflow(lines[0], max(sizes, default=0)) if lines else None
    except (Crash, Unverified) as problem:
        overflow = problem.with_traceback(None)
    return Trained(
        model.built.call,
        len(loading.saved_names(model.contents)),
        tuple(loading.not_finite(model.contents, weights)),
        first_uses,
        is_finite,
        next(iter(unusual), None),
        overflow,
        _twins({name: one for name, one in weights.items() if name in first_uses and name in model.contents.trainable}),
    )


def _overflows(model: ModelCase, weights: Weights, images: Tensor, by_design: set[str]) -> list[Location | None]:
    """The lines that give an infinity in float16 alone. A norm can make a finite and wrong result of one."""
    with model.session(Run(images, "in float16", weights, torch.float16, grad=False)) as session:
        _, seen = session.watch(not_finite)
    return [location for _, location in seen if str(location) not in by_design]


def _twins(weights: Weights) -> tuple[tuple[str, str], ...] | None:
    """The largest modules that hold the same tensors as an earlier one. A layer that is used twice has one set."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        for path in enclosing(name)[:-1]:
            modules.setdefault(path, {})[name[len(path) :]] = tensor
    digests = {id(one): hashlib.blake2b(one.float().numpy().tobytes()).digest() for one in weights.values()}
    firsts: dict[frozenset[tuple[str, bytes]], str] = {}
    shapes, twins = [], dict[str, str]()
    for path, own in modules.items():
        if sum(one.squeeze().ndim > 1 and bool(one.min() < one.max()) for one in own.values()) >= _MATRICES:
            shapes.append(frozenset((name, one.shape) for name, one in own.items()))
            first = firsts.setdefault(frozenset((name, digests[id(one)]) for name, one in own.items()), path)
            if first != path and twins.keys().isdisjoint(enclosing(path)[:-1]):
                twins[path] = first
    is_comparable = len(shapes) > len(set(shapes))
    return tuple((first, path) for path, first in twins.items()) if is_comparable else None
