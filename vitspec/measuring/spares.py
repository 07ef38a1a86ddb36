"""The layers that are built and never called, and the empty place that each would fit."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from vitspec.implementations.arguments.signatures import names_in
from vitspec.locations import is_users
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import first_uses
from vitspec.measuring.train_mode import training
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.measurements import FinalNorm, Readout
from vitspec.recovery.part import ATTENTION, MLP
from vitspec.recovery.views import noise, same
from vitspec.reference.parts import AttentionSpec, BranchSpec, DenseSpec
from vitspec.results import Location
from vitspec.tracing.graph import ancestors, common_module

_SETS_UP = re.compile("init|reset|load|decay|freeze|repr")  # methods that name a layer without meaning to call it
_SCALE_FREE = 1e-3  # how far a norm's eps may move its result when the input is doubled


@dataclass(frozen=True)
class Vacancy:
    name: str  # of the spare layer or tensor
    place: str  # in words
    location: Location | None


def spare_tensors(model: ModelCase) -> list[str]:
    """The parameters that no operator takes in either mode, or whose result is multiplied by 0."""
    trace, contents = model.trace, model.contents
    zeroed = {*(one.name for one in trace.zeroed), *first_uses(ancestors(trace.zeroed))}
    touched = first_uses(trace.nodes).keys() - (zeroed - first_uses(model.scope.nodes).keys())
    spare = [name for name in contents.tensors if name in (contents.trainable & contents.registered) - touched]
    with suppress(Crash, Unverified):  # equivalence.paths tells of it
        in_training = model.study(training).touched - zeroed if spare else frozenset()
        return [name for name in spare if name not in in_training]
    return spare


def vacancies(model: ModelCase, spare: Sequence[str], classes: int | None) -> Iterator[Vacancy]:
    """`spare` are the tensors that no operator takes, and `classes` is the count that the constructor names."""
    recovery, tensors = model.recovery, model.contents.tensors
    owners = {name: name.rpartition(".")[0] for name in spare}
    idle = [path for path in dict.fromkeys(owners.values()) if all(n in spare for n in tensors if _lies_in(n, path))]
    branches = [part for part in recovery.parts if part.kind in (ATTENTION, MLP) and part.start]
    homes = {
        part: common_module(node for one in branches if one.role == part.role for node in one.nodes)
        for part in branches
    }
    for part in branches:
        if not (isinstance(spec := part.spec, BranchSpec) and part.start):
            continue
        width, site = part.start.stream.width, recovery.sites.get(f"{part.role}.{spec.name}_residual")
        if isinstance(attention := spec.body, AttentionSpec):
            matrix = sorted((width, attention.heads * attention.value_size))
            for name in (name for name in spare if _lies_in(name, part.module) and not attention.projection):
                if sorted(tensors[name].squeeze().shape) == matrix:
                    last = [node for node in part.nodes if _lies_in(node.module + ".", part.module)][-1]
                    yield Vacancy(
                        owners[name] if owners[name] in idle else name, "the output projection", last.location
                    )
            if not (attention.query_norm and attention.key_norm):
                for path in (path for path in idle if _lies_in(path, part.module) and attention.heads > 1):
                    if _does(model, path, attention.head_size) == "norm" and not _is_optional(model, path):
                        yield Vacancy(path, "the norm on queries or keys", part.location)
        if not spec.residual.layer_scale and homes[part]:
            scales = [path for path in idle if _lies_in(path, homes[part]) and _does(model, path, width) == "scale"]
            for name in (name for name in spare if owners[name] == homes[part] and tensors[name].numel() == width):
                scales += [name] * bool(tensors[name].min() == tensors[name].max() != 0)
            yield from (Vacancy(name, "LayerScale", site) for name in scales if not _is_optional(model, name))
    outside = [path for path in idle if not any(home and _lies_in(path, home) for home in homes.values())]
    outside = [path for path in outside if not _is_optional(model, path)]
    width = next((part.start.stream.width for part in reversed(branches) if part.start), 0)
    for final in (one for one in recovery.measured(FinalNorm) if not one.found):
        yield from (
            Vacancy(path, "the final norm", final.location) for path in outside if _does(model, path, width) == "norm"
        )
    for readout in recovery.measured(Readout) if classes and recovery.architecture else ():
        has_head = any(isinstance(step, DenseSpec) for steps in recovery.architecture.readouts for step in steps)
        for name in (name for name in spare if owners[name] in outside and not has_head):
            if tensors[name].shape == (classes, width):
                yield Vacancy(owners[name], "the head", readout.location)


def _lies_in(name: str, module: str) -> bool:
    return not module or name.startswith(f"{module}.")


def _does(model: ModelCase, path: str, width: int) -> str | None:
    """Whether a module is a "norm" or a "scale" of tokens of that width."""
    x, module = noise((1, 3, width)), model.contents.modules.get(path)
    with suppress(Crash), model.running(model.weights, "alone"), torch.no_grad():
        once, twice = module(x), module(2 * x)  # type: ignore[misc]
        if same(twice, once, _SCALE_FREE) and not same(module(x.flip(1)), once):  # type: ignore[misc]
            return "norm"
        if same(once, x * module(torch.ones_like(x))):  # type: ignore[misc]
            return "scale"
    return None


def _is_optional(model: ModelCase, path: str) -> bool:
    """Whether some method of its owner would use it, under another flag or for another task."""
    owner_path, _, name = path.rpartition(".")
    owner: nn.Module = model.contents.modules[owner_path]
    for kind in type(owner).__mro__:
        for label, member in vars(kind).items():
            code = getattr(inspect.unwrap(member) if inspect.isfunction(member) else member, "__code__", None)
            if code and is_users(code.co_filename) and not _SETS_UP.search(label) and name in names_in(code):
                return True
    return False
