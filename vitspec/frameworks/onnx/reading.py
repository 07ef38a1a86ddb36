"""Read an ONNX file, and its external data from its own folder alone."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from graphlib import CycleError
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import uses_external_data

from vitspec.errors import VitspecError, cannot_read, one_line
from vitspec.frameworks.onnx.ordering import needed_nodes, values_from_outside
from vitspec.lfs import refuse_lfs_pointer

_LARGEST_FILE = 2**31  # protobuf's limit. Larger models keep their weights as external data


@dataclass(eq=False)
class OnnxFile:
    path: Path
    proto: ModelProto  # without its external data, so that the model's size is known before that is read
    cache: dict[Any, Any] = field(default_factory=dict)

    def content_of(self, tensor: TensorProto) -> Any:
        if uses_external_data(tensor):
            name = _location(tensor)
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
    if unknown := values_from_outside(proto.graph):
        raise _damaged(path, f"nothing in it gives the value `{unknown[0]}`")
    try:
        needed_nodes(proto.graph)
    except CycleError:
        raise _damaged(path, "its nodes read each other's results in a circle") from None
    for name in {_location(tensor) for tensor in _tensors(proto) if uses_external_data(tensor)}:
        _check_data_file(path, name)
    return OnnxFile(path, onnx.inliner.inline_local_functions(proto) if proto.functions else proto)


def _location(tensor: TensorProto) -> str:
    locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
    return locations[-1] if locations else ""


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


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: in initialisers, attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for described, value in message.ListFields():
        if described.message_type is not None:
            for one in [value] if isinstance(value, Message) else value:
                yield from _tensors(one)


def _damaged(path: Path, why: str) -> VitspecError:
    return VitspecError(
        f"{path} is truncated, damaged or not an ONNX model: {why}. It has {path.stat().st_size:,} bytes. Export or "
        "download it again."
    )
