"""What each block shows of the thing that an option sets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vitspec.implementations.arguments.options import Option, Sets
from vitspec.measuring.builds import Builds, Changes
from vitspec.measuring.case import ModelCase
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import Norm
from vitspec.recovery.part import READOUT, Part
from vitspec.recovery.views import same
from vitspec.reference.parts import AttentionSpec, BranchSpec, MlpSpec
from vitspec.results import TOLERANCE, Location

_RIVALS = {Sets.RATIO: Sets.HIDDEN, Sets.HIDDEN: Sets.RATIO, Sets.EPS: Sets.NORM}


@dataclass(frozen=True)
class Shown:
    where: str  # in words
    value: Any
    location: Location | None
    is_main: bool = True  # otherwise a norm other than the two of a block
    is_gated: bool = False
    width: int = 0


def shown(sets: Sets, model: ModelCase) -> list[Shown]:
    """In the order of the forward pass, from each part that was read in full."""
    return [one for part in model.recovery.parts if part.spec for one in _of_part(sets, part, model)]


def acts_alike(first: ModelCase, second: ModelCase) -> bool:
    """Whether two builds from one seed start from the same tensors, and compute the same on drawn ones."""
    ours, theirs = first.contents.tensors, second.contents.tensors
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
        return False
    outputs = first.trace.outputs, second.trace.outputs
    return outputs[0].keys() == outputs[1].keys() and all(
        same(one.tensor.double(), outputs[1][name].tensor.double(), TOLERANCE) for name, one in outputs[0].items()
    )


def circumstances(option: Option, builds: Builds) -> Iterator[Changes]:
    """Changes of one other argument, beside which an option may come into force."""
    yield from ({one.path: None} for one in builds.options if one.sets is _RIVALS.get(option.sets))
    yield from ({path: value} for path, value in builds.switches if path != option.path)


def _of_part(sets: Sets, part: Part, model: ModelCase) -> Iterator[Shown]:
    spec, sites = part.spec, model.recovery.sites
    own = spec.residual.norm if isinstance(spec, BranchSpec) else None
    if sets in (Sets.EPS, Sets.NORM):
        for norm in (one for one in part.reading.measurements if isinstance(one, Norm)):
            if norm.spec is own or sets is Sets.EPS or part.kind == READOUT:
                value = norm.spec.eps if sets is Sets.EPS else norm.spec.kind
                yield Shown(f"a norm of `{part.name}`", value, norm.location, is_main=norm.spec is own)
    if not isinstance(spec, BranchSpec) or part.start is None:
        return
    width, residual = part.start.stream.width, f"{part.role}.{spec.name}_residual"

    def of(value: Any, site: str, is_gated: bool = False) -> Shown:
        return Shown(f"`{part.name}`", value, site_of(site, sites), is_gated=is_gated, width=width)

    match sets, spec.body:
        case Sets.HIDDEN | Sets.RATIO, MlpSpec() as mlp:
            yield of(mlp.hidden, f"{part.name}.fc1", mlp.gated)
        case Sets.ACTIVATION, MlpSpec() as mlp if mlp.activation.name != "identity":
            name = "gelu" if "gelu" in mlp.activation.name else mlp.activation.name
            yield of(name, f"{part.name}.activation", mlp.gated)
        case Sets.MLP_BIAS, MlpSpec() as mlp:
            yield from (of(mlp.first_bias, f"{part.name}.fc1"), of(mlp.second_bias, f"{part.name}.fc2"))
        case Sets.QKV_BIAS | Sets.QUERY_BIAS | Sets.VALUE_BIAS | Sets.ANY_BIAS, AttentionSpec() as attention:
            yield from [of(attention.query_bias, f"{part.name}.query")] * (sets is not Sets.VALUE_BIAS)
            yield from [of(attention.value_bias, f"{part.name}.value")] * (sets is not Sets.QUERY_BIAS)
        case Sets.PROJECTION_BIAS, AttentionSpec() as attention if attention.projection:
            yield of(attention.projection_bias, f"{part.name}.proj")
        case Sets.QK_NORM, AttentionSpec() as attention:
            yield from (of(norm is not None, part.name) for norm in (attention.query_norm, attention.key_norm))
        case Sets.HAS_LAYER_SCALE, _:
            yield of(spec.residual.layer_scale, residual)
        case Sets.LAYER_SCALE, _:
            source = model.recovery.weights.get(f"{residual}.scale.weight")
            own_values = {name: model.contents.tensors[name].detach().cpu() for name in source.names} if source else {}
            start = float(source.read(own_values).double().mean()) if source else None
            yield of(start, f"{residual}.scale")
