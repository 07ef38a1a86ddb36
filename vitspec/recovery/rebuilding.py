"""From a recovery to a reference that holds the model's weights."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.recovery.sources import WeightMap
from vitspec.recovery.views import NEARLY
from vitspec.reference import architecture as specs
from vitspec.reference.assembly import AssembledViT

PLAIN_NORM = specs.NormSpec("layer", 1e-6, gain=False, bias=False)


def without_deviations(architecture: specs.Architecture, failing: Collection[str]) -> specs.Architecture:
    """Put back what the specification says, wherever the model deviates under one of the clauses `failing`."""

    def mend(spec: Any) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(mend, spec))
        if not is_dataclass(spec) or isinstance(spec, type):
            return spec
        return _mended(replace(spec, **{one.name: mend(getattr(spec, one.name)) for one in fields(spec)}), failing)

    mended: specs.Architecture = mend(architecture) if failing else architecture
    if "structure.readout" in failing:
        mended = replace(mended, readouts=(_plain_readout(mended), *mended.readouts[1:]))
    return mended


def _mended(spec: Any, failing: Collection[str]) -> Any:
    if isinstance(spec, specs.AttentionSpec):
        if "scaling.attention" in failing and abs(spec.scale * spec.head_size**0.5 - 1) > NEARLY:
            spec = replace(spec, scale=spec.head_size**-0.5)
        return replace(spec, masked=False) if "permutation.reach" in failing else spec
    if isinstance(spec, specs.ResidualSpec):
        if "structure.residual" in failing:
            spec = replace(
                spec, skip_weight=1.0, branch_weight=1.0, placement="post" if spec.placement == "post" else "pre"
            )
        if "structure.norm" in failing:
            spec = replace(
                spec, norm=spec.norm or PLAIN_NORM, placement="pre" if spec.placement == "post" else spec.placement
            )
    if isinstance(spec, specs.NormSpec) and "structure.norm" in failing:
        return replace(spec, unbiased=False, eps_outside=spec.eps_outside and spec.kind == "rms")
    if isinstance(spec, specs.MlpSpec) and "structure.mlp" in failing and spec.activation.name == "identity":
        return replace(spec, activation=specs.ActivationSpec("gelu"))
    return spec


def _plain_readout(architecture: specs.Architecture) -> tuple[specs.StepSpec, ...]:
    prefix = architecture.prefix_tokens
    usual = specs.Pooling("token", (0,)) if prefix else specs.Pooling("mean", (), patches=True)
    steps = [
        specs.PoolSpec(tuple(usual if max(part.tokens, default=-1) >= prefix else part for part in step.parts))
        if isinstance(step, specs.PoolSpec)
        else step
        for step in architecture.readouts[0]
    ]
    while steps and isinstance(steps[-1], specs.ActivationSpec):
        steps.pop()
    return tuple(steps)


class _Uninitialised(TorchFunctionMode):
    """Memory that is never written costs nothing. The meta device would do too, but is ten times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            kwargs["tensor"] if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **kwargs or {})
        )


def build_empty(architecture: specs.Architecture) -> AssembledViT:
    """The reference, waiting for its weights."""
    with _Uninitialised():
        return AssembledViT(architecture).eval()


def load_weights(reference: AssembledViT, roles: WeightMap, weights: Mapping[str, Tensor]) -> AssembledViT:
    """Load a skeleton with the tensors that `roles` take from `weights`."""
    for role, placeholder in reference.state_dict().items():
        path, _, name = role.rpartition(".")
        tensor = roles[role].read(weights)
        if tensor.shape != placeholder.shape:
            raise ValueError(f"{role} was recovered as {list(tensor.shape)}, but must be {list(placeholder.shape)}")
        module = reference.get_submodule(path)
        is_parameter = isinstance(getattr(module, name), nn.Parameter)
        setattr(module, name, nn.Parameter(tensor.detach()) if is_parameter else tensor.detach())
    return reference
