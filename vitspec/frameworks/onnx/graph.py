"""Read an ONNX graph into a Program: each node becomes a torch call, at the place that the node comes from."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, GraphProto, NodeProto
from torch import Tensor

from vitspec.frameworks.arrays import as_tensor, torch_dtype, unrounded, widened_constant
from vitspec.frameworks.onnx.fused import FUSED
from vitspec.frameworks.onnx.layers import LAYERS
from vitspec.frameworks.onnx.operators import OPERATORS, UnsupportedForm
from vitspec.frameworks.onnx.reading import OnnxFile, needed_nodes, values_captured, values_read
from vitspec.frameworks.program import Instruction, Program
from vitspec.frameworks.translation import Untranslated
from vitspec.locations import Recorded, SourcePlace

_FUNCTIONS = OPERATORS | LAYERS | FUSED
_OUTSIDE_THE_TABLES = ("Cast", "If")  # their functions depend on whether the program runs in float64
_DTYPES = re.compile("bool|u?int(8|16|32|64)|b?float(16|32|64)")  # those that torch computes in
# The attributes in which a Constant may have its value as plain numbers.
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_LEFT_OUT = ""  # the name that ONNX gives to an optional input or output that a node does without

# One frame of the traceback that torch's exporter records, and the files whose frames are not the user's.
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in (\S+)(?:\n {2,}(?!\s*File ")\s*(.*))?')
_PLUMBING = re.compile(r"^<|-packages[/\\](torch|einops|jaxtyping|beartype)[/\\]")


@dataclass(frozen=True)
class OnnxNode:
    proto: NodeProto
    place: SourcePlace
    attributes: dict[str, Any]  # as the operator's function takes them

    @property
    def operator(self) -> str:
        """The key of the tables of operators, which has the domain unless that is the standard's."""
        if self.proto.domain in ("", "ai.onnx"):
            return self.proto.op_type
        return f"{self.proto.domain}.{self.proto.op_type}"

    def untranslated(self, how: str = "") -> Untranslated:
        named = f" (node {self.proto.name})" if self.proto.name else ""
        return Untranslated(f"The ONNX operator {self.operator}{how}{named}", self.place.location)


@dataclass(frozen=True)
class OnnxGraph:
    """The nodes that the outputs need, in an order in which they can run. Graph rewriting changes it in place."""

    nodes: list[OnnxNode]
    stored: dict[str, Tensor]  # the initialisers, and the values of Constant nodes
    outputs: list[str]

    @property
    def protos(self) -> list[NodeProto]:
        return [node.proto for node in self.nodes]

    def program(self, wide: bool) -> Program:
        """Return the graph as it now is. If `wide`, all is computed in float64. Otherwise its own casts hold."""
        constants: dict[str, Tensor | None] = {_LEFT_OUT: None}
        for name, tensor in self.stored.items():
            constants[name] = widened_constant(tensor) if wide else tensor
        needed = set(self.outputs)
        for node in self.nodes:
            needed.update(values_read(node.proto))

        instructions = []
        for node in self.nodes:
            inputs = [*_inputs(node.proto), *values_captured(node.proto)]
            outputs = [name for name in node.proto.output if name in needed]
            function = partial(_run_node, node, _function_of(node, wide), outputs)
            instructions.append(Instruction(function, inputs, outputs, node.place))
        return Program(instructions, constants, self.outputs)


def graph_of(file: OnnxFile) -> OnnxGraph:
    """Read a file's graph. Raises Untranslated for the first operator that an output needs and vitspec lacks."""
    return _GraphReader(file).read(file.proto.graph)


class _GraphReader:
    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self._recorded_functions: dict[tuple[str, str, int | None], Recorded] = {}

    def read(self, graph: GraphProto) -> OnnxGraph:
        stored = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        if graph.sparse_initializer:
            raise Untranslated(f"The sparse tensor `{graph.sparse_initializer[0].values.name}`")
        nodes = []
        for number, proto in needed_nodes(graph):
            place = self._place(proto, number)
            attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
            constant = _value_of_constant(attributes) if proto.op_type == "Constant" else None
            if constant is not None:
                stored[proto.output[0]] = constant
                continue
            if proto.op_type == "Split":  # older opsets leave this implied
                attributes["num_outputs"] = len(proto.output)
            node = OnnxNode(proto, place, attributes)
            _check_translated(node)
            nodes.append(node)
        return OnnxGraph(nodes, stored, [value.name for value in graph.output])

    def _tensor(self, proto: onnx.TensorProto) -> Tensor:
        array = self.file.content_of(proto)
        if not _DTYPES.fullmatch(array.dtype.name):
            raise Untranslated(f"The tensor `{proto.name}` of type {array.dtype.name}")
        return as_tensor(array)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            return self.read(value)
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value)
        if isinstance(value, float) and attribute.name != "value_float":
            return unrounded(value, torch.float32)
        if attribute.name == "activation_params":
            return [unrounded(number, torch.float32) for number in value]
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value

    def _place(self, node: NodeProto, number: int) -> SourcePlace:
        """Return the lines that the exporter recorded for a node, or else the node itself, at its number in the file.

        The files that the lines name are another machine's, so they are never opened.
        """
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        lines: list[tuple[Recorded, int]] = []
        calling_line = None
        for file, line, function, source in _FRAME.findall(metadata.get("pkg.torch.onnx.stack_trace", "")):
            if _PLUMBING.search(file):
                continue
            # Every class has a `forward`, and the line that calls it tells them apart.
            code = self._recorded_functions.setdefault((file, function, calling_line), Recorded(file, function))
            code.sources[int(line)] = source.strip()
            lines.append((code, int(line)))
            calling_line = int(line)
        if not lines:
            result = node.output[0] if node.output else "_"
            source = f"{result} = {node.op_type}({', '.join(node.input)})"
            lines.append((Recorded(str(self.file.path), f"node {node.name or number}", {number: source}), number))
        return SourcePlace(tuple(lines), _module_of(node, metadata))


def _module_of(node: NodeProto, metadata: Mapping[str, str]) -> str:
    """Return the path of the module that a node comes from, by the exporter's record or else by the node's name."""
    with suppress(ValueError, SyntaxError, TypeError, LookupError):  # from another exporter, or absent
        return str(ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])[-2])
    path: list[str] = []
    for scope in node.name.strip("/").split("/")[:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # a list is named twice, as in /blocks/blocks.0/attn/MatMul
            path.pop()
        path.append(scope)
    return ".".join(path)


def _value_of_constant(attributes: Mapping[str, Any]) -> Tensor | None:
    """Return the tensor of a Constant node, or None if it holds texts or a sparse tensor."""
    if "value" in attributes:
        return attributes["value"]
    for key, dtype in _PLAIN_CONSTANTS.items():
        if key in attributes:
            return as_tensor(np.array(attributes[key], dtype))
    return None


def _inputs(node: NodeProto) -> list[str]:
    """Return the names of a node's inputs, without the optional ones at the end that are left out."""
    names = list(node.input)
    while names and names[-1] == _LEFT_OUT:
        names.pop()
    return names


def _check_translated(node: OnnxNode) -> None:
    """Raise Untranslated unless there is a function that takes this node's inputs and attributes."""
    if node.operator == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"])
        if not _DTYPES.fullmatch(dtype.name):
            raise node.untranslated(f" to {dtype.name}")
    if node.operator in _OUTSIDE_THE_TABLES:
        return
    if node.operator not in _FUNCTIONS:
        raise node.untranslated()
    try:
        inspect.signature(_FUNCTIONS[node.operator]).bind(*_inputs(node.proto), **node.attributes)
    except TypeError as error:
        raise node.untranslated(f" in this form ({error})") from None


def _function_of(node: OnnxNode, wide: bool) -> Callable[..., Any]:
    """Return the function that computes a node from its inputs, and from any values that its subgraphs capture."""
    attributes = node.attributes
    if node.operator == "Cast":
        dtype = torch_dtype(onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
        if wide and dtype.is_floating_point:
            dtype = torch.float64
        return lambda x: x.to(dtype)
    if node.operator == "If":
        branches = {name: graph.program(wide) for name, graph in attributes.items() if isinstance(graph, OnnxGraph)}
        return partial(_run_branch, branches, values_captured(node.proto))
    if node.operator == "ConstantOfShape" and wide:
        attributes = {"value": widened_constant(attributes.get("value", torch.zeros(1)))}
    return partial(_FUNCTIONS[node.operator], **attributes)


def _run_branch(branches: Mapping[str, Program], names: Sequence[str], condition: Tensor, *captured: Any) -> list[Any]:
    branch = branches["then_branch" if condition else "else_branch"]
    return branch.run(dict(zip(names, captured, strict=True)))


def _run_node(node: OnnxNode, function: Callable[..., Any], needed: Collection[str], *operands: Any) -> list[Any]:
    """Call a node's function, and return the `needed` outputs. An error is made to name the node's operands."""
    try:
        results = function(*operands)
    except UnsupportedForm as form:
        raise node.untranslated(f" with {form}") from None
    except (RuntimeError, ValueError, IndexError) as error:
        shapes = []
        for name, operand in zip(_inputs(node.proto), operands, strict=False):
            if isinstance(operand, Tensor):
                shapes.append(f"`{name}` {list(operand.shape)}")
        error.args = (f"{node.proto.op_type} of {', '.join(shapes)}: {error}",)
        raise
    if isinstance(results, Tensor):
        results = [results]
    # A function may leave out optional outputs, such as a norm's statistics.
    computed = dict(zip(node.proto.output, results, strict=False))
    for name in needed:
        if computed.get(name) is None:
            raise node.untranslated(" with further outputs")
    return [computed[name] for name in needed]
