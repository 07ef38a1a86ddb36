"""From a recovery to a reference that holds the model's weights."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.recovery.sources import WeightMap
from vitspec.reference.architecture import Architecture
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import PartSpec, Stream

Module = TypeVar("Module", bound=nn.Module)


class _Uninitialised(TorchFunctionMode):
    """Memory that is never written costs nothing. The meta device would do too, but is ten times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            kwargs["tensor"] if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **kwargs or {})
        )


def build_reference(
    parts: PartList, roles: WeightMap, weights: Mapping[str, Tensor], overrides: Mapping[str, object] | None = None
) -> AssembledViT:
    """Build the reference of a whole model. `overrides` has values to use in place of its own, by a diff's paths."""
    architecture = Architecture.of(parts)
    for path, value in (overrides or {}).items():
        architecture = architecture.with_value(path, value)
    with _Uninitialised():
        reference = AssembledViT(architecture)
    return _load_weights(reference, roles, weights)


def build_part(spec: PartSpec, stream: Stream, path: str, roles: WeightMap, weights: Mapping[str, Tensor]) -> nn.Module:
    """The module that lies at `path` in the reference."""
    with _Uninitialised():
        module = spec.build(stream)
    return _load_weights(module, {role.removeprefix(f"{path}."): source for role, source in roles.items()}, weights)


def _load_weights(reference: Module, roles: WeightMap, weights: Mapping[str, Tensor]) -> Module:
    """Give it the tensors that `roles` take from `weights`."""
    for role, placeholder in reference.state_dict().items():
        path, _, name = role.rpartition(".")
        tensor = roles[role].read(weights)
        if tensor.shape != placeholder.shape:
            raise ValueError(f"{role} was recovered as {list(tensor.shape)}, but must be {list(placeholder.shape)}")
        module = reference.get_submodule(path)
        is_parameter = isinstance(getattr(module, name), nn.Parameter)
        setattr(module, name, nn.Parameter(tensor.detach()) if is_parameter else tensor.detach())
    return reference.eval()
