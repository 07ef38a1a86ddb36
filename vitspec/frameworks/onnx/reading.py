"""Read an ONNX file: its external data from its own folder alone, an order for its nodes, and its inputs."""

import heapq
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import uses_external_data
from torch import Tensor

from vitspec.errors import VitspecError, cannot_read, one_line
from vitspec.frameworks.translation import has_channels_last, with_channels_first
from vitspec.lfs import refuse_lfs_pointer
from vitspec.results import size_in_words

_LARGEST_FILE = 2**31  # protobuf's limit. Larger models keep their weights as external data


@dataclass(eq=False)
class OnnxFile:
    path: Path
    proto: ModelProto  # without its external data, so that the model's size is known before that is read
    model: Any = None  # its OnnxModel, which is made once for all builds

    def content_of(self, tensor: TensorProto) -> Any:
        """Return a tensor's values as an array, from the file or from its external data."""
        if uses_external_data(tensor):
            name = _data_file_of(tensor)
            try:
                return onnx.numpy_helper.to_array(copy(tensor), str(self.path.parent))  # which fills what it is given
            except (OSError, ValueError, onnx.checker.ValidationError) as error:
                raise VitspecError(
                    f"{name}, the external data of {self.path}, is truncated or belongs to another model "
                    f"({one_line(error)}). Copy or export both files again."
                ) from None
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise _damaged(self.path, f"the tensor `{tensor.name}` cannot be read: {one_line(error)}") from None


def read(path: Path) -> OnnxFile:
    """Parse a file. Raises VitspecError unless it holds a whole graph, whose external data lies beside it."""
    refuse_lfs_pointer(path)
    if path.stat().st_size >= _LARGEST_FILE:
        raise _damaged(path, "no ONNX file has 2 GB or more")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise cannot_read(path, error) from None
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        raise _damaged(path, "it does not parse") from None
    if not (proto.graph.node and proto.graph.output and proto.opset_import):
        raise _damaged(path, "it holds no whole graph")
    unknown = _values_from_outside(proto.graph)
    if unknown:
        raise _damaged(path, f"nothing in it gives the value `{unknown[0]}`")
    try:
        needed_nodes(proto.graph)
    except CycleError:
        raise _damaged(path, "its nodes read each other's results in a circle") from None
    data_files = {_data_file_of(tensor) for tensor in _tensors_in(proto) if uses_external_data(tensor)}
    for name in data_files:
        _check_data_file(path, name)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    return OnnxFile(path, proto)


def _data_file_of(tensor: TensorProto) -> str:
    """Return the name of a tensor's external file. Of several, the last counts, as it does for onnx."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", "")


def _check_data_file(path: Path, name: str) -> None:
    folder = path.parent.resolve()
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder) or Path(name).is_absolute():
        raise VitspecError(
            f"{path} keeps its weights in {name!r}, which leads out of its own folder, so it was not read. Put the "
            "model and a real copy of its data in one folder."
        )
    if not (folder / name).is_file():
        raise VitspecError(f"{path} keeps its weights in {name!r}, which is missing. Put that file beside it.")
    refuse_lfs_pointer(folder / name)


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    """Yield the tensors of a model, wherever they are: in initialisers, attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _tensors_in(value)
        elif field.message_type is not None:  # a list of messages
            for item in value:
                yield from _tensors_in(item)


def _damaged(path: Path, why: str) -> VitspecError:
    return VitspecError(
        f"{path} is truncated, damaged or not an ONNX model: {why}. It has {path.stat().st_size:,} bytes. Export or "
        "download it again."
    )


# The order of the nodes.


def needed_nodes(graph: GraphProto) -> list[tuple[int, NodeProto]]:
    """Return the nodes that the outputs need, each after those whose results it reads, with its number in the file.

    Numbers count from 1. The standard asks for sorted nodes, but onnxruntime does not, and its own tools write unsorted
    ones. A file that is sorted keeps its order. Raises graphlib.CycleError if there is no such order.
    """
    nodes = dict(enumerate(graph.node, 1))
    makers = {}
    for number, node in nodes.items():
        for name in filter(None, node.output):
            makers[name] = number

    earlier: dict[int, list[int]] = {}
    pending = [makers[value.name] for value in graph.output if value.name in makers]
    while pending:
        number = pending.pop()
        if number not in earlier:
            earlier[number] = [makers[name] for name in values_read(nodes[number]) if name in makers]
            pending += earlier[number]

    sorter = TopologicalSorter(earlier)
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        ordered.append((number, nodes[number]))
        sorter.done(number)
    return ordered


def values_read(node: NodeProto) -> list[str]:
    """Return the names of a node's inputs, and of the values that its subgraphs capture."""
    return [*filter(None, node.input), *values_captured(node)]


def values_captured(node: NodeProto) -> list[str]:
    """Return the names of the values around a node that its subgraphs read."""
    names = []
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            names += _values_from_outside(attribute.g)
    return names


def _values_from_outside(graph: GraphProto) -> list[str]:
    """Return the names that a graph reads, and that none of its inputs, initialisers or nodes gives."""
    own = {value.name for value in (*graph.input, *graph.initializer)}
    for sparse in graph.sparse_initializer:
        own.add(sparse.values.name)
    read = [value.name for value in graph.output]
    for node in graph.node:
        own.update(node.output)
        read += values_read(node)
    return [name for name in read if name not in own]


# The inputs.


@dataclass(frozen=True)
class GraphInputs:
    """Which input of a graph takes the images and in what shape, and the values for its other inputs."""

    name: str
    dtype: np.dtype
    batch: int | None  # None wherever an axis may have any length
    sample: tuple[int | None, ...]  # with the channels first
    channels_last: bool
    others: Mapping[str, np.ndarray]

    def arranged(self, images: Tensor) -> Tensor:
        """Put the images' axes in the graph's order. Raises ValueError if it does not take their shape."""
        shape = tuple(images.shape[1:])
        if not self._takes(shape):
            wanted = "x".join(str(side or "any") for side in self.sample)
            raise ValueError(f"The input `{self.name}` takes samples of {wanted}, not {size_in_words(shape)}")
        if self.channels_last:
            return images.movedim(1, -1)
        return images

    def _takes(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.sample):
            return False
        return all(wanted in (None, side) for side, wanted in zip(shape, self.sample, strict=True))


def whole_batches(images: Tensor, size: int) -> Iterator[tuple[Tensor, int]]:
    """Yield batches of exactly this size, the last filled up with copies, each with how many of its images count."""
    for part in images.split(size):
        if len(part) == size:
            yield part, size
        else:
            yield part[torch.arange(size) % len(part)], len(part)


def inputs_of(file: OnnxFile, given: Mapping[str, Any]) -> GraphInputs:
    """Find the input that takes the images. Raises VitspecError unless all the others are `given` a value."""
    graph = file.proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    declared = {value.name: value for value in graph.input if value.name not in stored}
    listing = ", ".join(map(_input_in_words, declared.values()))
    for name in given:
        if name not in declared:
            raise VitspecError(f"{file.path} has no input {name!r}. Its inputs are {listing}.")

    free = [value for name, value in declared.items() if name not in given]
    free.sort(key=lambda value: -len(_sides(value)))  # the images have the most axes
    if not free or len(_sides(free[0])) < 3:
        raise VitspecError(f"{file.path} takes no batch of images. Its inputs are {listing or 'none'}.")
    images, *unfilled = free
    if unfilled:
        options = " ".join(f"--vit-call-arg {value.name}=VALUE" for value in unfilled)
        raise VitspecError(f"{file.path} has the inputs {listing}. Add {options}, or export the vision model alone.")
    try:
        others = {name: np.asarray(value, _dtype(declared[name])) for name, value in given.items()}
    except (TypeError, ValueError) as error:
        raise VitspecError(f"An input of {file.path} takes numbers alone ({one_line(error)}).") from None
    batch, *sample = _sides(images)
    return GraphInputs(
        images.name, _dtype(images), batch, with_channels_first(sample), has_channels_last(sample), others
    )


def _input_in_words(value: ValueInfoProto) -> str:
    sides = [side or "any" for side in _sides(value)]
    return f"`{value.name}` {sides}"


def _sides(value: ValueInfoProto) -> list[int | None]:
    """Return an input's declared shape, with None for an axis of any length."""
    sides: list[int | None] = []
    for side in value.type.tensor_type.shape.dim:
        sides.append(side.dim_value if side.dim_value > 0 else None)
    return sides


def _dtype(value: ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
