"""An ONNX graph as a list of torch calls, each at the place that its node comes from."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, GraphProto, NodeProto
from torch import Tensor

from vitspec.errors import VitspecError
from vitspec.frameworks.arrays import as_tensor, torch_dtype
from vitspec.frameworks.constants import unrounded
from vitspec.frameworks.onnx.fused import FUSED
from vitspec.frameworks.onnx.layers import LAYERS
from vitspec.frameworks.onnx.operators import OPERATORS, Unwritten
from vitspec.frameworks.onnx.ordering import needed_nodes, values_read
from vitspec.frameworks.onnx.places import Places
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.frameworks.translation import Untranslated
from vitspec.locations import Place, run_at

_DTYPES = re.compile("bool|u?int(8|16|32|64)|b?float(16|32|64)")  # those that torch computes in
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}

Edits = Mapping[str, Callable[[Tensor], Tensor]]  # by the name of the value that each replaces


@dataclass(frozen=True)
class Step:
    node: NodeProto
    place: Place
    attributes: dict[str, Any]


class Program:
    def __init__(self, file: OnnxFile, graph: GraphProto, places: Places) -> None:
        """Raises Untranslated for the first operator that an output needs and vitspec lacks."""
        self.file, self.outputs = file, [one.name for one in graph.output]
        self.stored = {one.name: self._tensor(one) for one in graph.initializer}
        if graph.sparse_initializer:
            raise Untranslated(f"The sparse tensor `{graph.sparse_initializer[0].values.name}`")
        self.steps: list[Step] = []
        needed = set(self.outputs)
        for number, node in needed_nodes(graph):
            needed.update(values_read(node))
            place = places.of(node, number)
            attributes = {one.name: self._attribute(one, places) for one in node.attribute}
            if node.op_type == "Constant" and (value := _constant(attributes)) is not None:
                self.stored[node.output[0]] = value
            else:
                implied = {"num_outputs": len(node.output)} if node.op_type == "Split" else {}
                self.steps.append(Step(node, place, attributes | implied))
                _check(self.steps[-1])
        self._needed, self._wide = needed, dict[str, Tensor]()

    def widen(self, names: Sequence[str]) -> None:
        """Keep these constants in float64 too, and a single number as the one that it was rounded from."""
        self._wide = {name: _widened(self.stored[name]) for name in names if self.stored[name].is_floating_point()}

    def run(self, given: Mapping[str, Any], wide: bool, edits: Edits | None = None) -> list[Tensor]:
        """If `wide`, all is computed in float64. Otherwise the graph's own casts hold."""
        values = {**self.stored, **(self._wide if wide else {}), **given}
        last_use = {name: step for step in self.steps for name in values_read(step.node)}
        for step in self.steps:
            operands = [values[name] if name else None for name in _inputs(step.node)]
            try:
                results = run_at(step.place, self._function(step, values, wide), *operands)
            except Unwritten as unwritten:
                raise _untranslated(step, f" with {unwritten}") from None
            except (RuntimeError, ValueError, IndexError) as error:
                named = zip(_inputs(step.node), operands, strict=True)
                shapes = ", ".join(f"`{name}` {list(one.shape)}" for name, one in named if isinstance(one, Tensor))
                error.args = (f"{step.node.op_type} of {shapes}: {error}",)
                raise
            results = [results] if isinstance(results, Tensor) else results
            values |= {name: one for name, one in zip(step.node.output, results, strict=False) if one is not None}
            if edits and (name := step.node.output[0]) in edits:
                values[name] = edits[name](values[name])
            if any(name in self._needed and name not in values for name in step.node.output):
                raise _untranslated(step, " with further outputs")
            for name in step.node.input:
                if last_use.get(name) is step and name not in self.outputs:
                    values.pop(name, None)
        return [values[name] for name in self.outputs]

    def _function(self, step: Step, values: Mapping[str, Any], wide: bool) -> Callable[..., Any]:
        attributes = step.attributes
        match step.node.op_type:
            case "Cast":
                dtype = torch_dtype(onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
                return lambda x: x.to(torch.float64 if wide and dtype.is_floating_point else dtype)
            case "CastLike":
                return lambda x, like: x.to(like.dtype)
            case "If":
                return lambda holds: attributes["then_branch" if holds else "else_branch"].run(values, wide)
            case "ConstantOfShape" if wide:
                attributes = {"value": _widened(attributes.get("value", torch.zeros(1)))}
        return partial(_FUNCTIONS[_name(step.node)], **attributes)

    def _tensor(self, proto: onnx.TensorProto) -> Tensor:
        array = self.file.content_of(proto)
        if not _DTYPES.fullmatch(array.dtype.name):
            raise Untranslated(f"The tensor `{proto.name}` of type {array.dtype.name}", None)
        return as_tensor(array)

    def _attribute(self, attribute: AttributeProto, places: Places) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            branch = Program(self.file, value, places)
            branch.widen(list(branch.stored))
            return branch
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value)
        if isinstance(value, float) and attribute.name != "value_float":
            return unrounded(value, torch.float32)
        if attribute.name == "activation_params":
            return [unrounded(number, torch.float32) for number in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


_FUNCTIONS = OPERATORS | LAYERS | FUSED
_CONTROL = ("Cast", "CastLike", "If")


def _name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _inputs(node: NodeProto) -> list[str]:
    """Without the optional ones at the end that are left out."""
    names = list(node.input)
    while names and not names[-1]:
        names.pop()
    return names


def _check(step: Step) -> None:
    name = _name(step.node)
    if name == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(step.attributes["to"])
        if not _DTYPES.fullmatch(dtype.name):
            raise _untranslated(step, f" to {dtype.name}")
    if name in _CONTROL:
        return
    if name not in _FUNCTIONS:
        raise _untranslated(step)
    try:
        inspect.signature(_FUNCTIONS[name]).bind(*_inputs(step.node), **step.attributes)
    except TypeError as error:
        raise _untranslated(step, f" in this form ({error})") from None


def _untranslated(step: Step, how: str = "") -> VitspecError:
    named = f" (node {step.node.name})" if step.node.name else ""
    return Untranslated(f"The ONNX operator {_name(step.node)}{how}{named}", step.place.location)


def _constant(attributes: Mapping[str, Any]) -> Tensor | None:
    plain = (
        as_tensor(np.array(attributes[key], dtype)) for key, dtype in _PLAIN_CONSTANTS.items() if key in attributes
    )
    return attributes.get("value", next(plain, None))


def _widened(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    if tensor.numel() != 1:
        return tensor.double()
    return torch.full(tensor.shape, unrounded(tensor.item(), tensor.dtype), dtype=torch.float64)
