"""Run a file in onnxruntime, as it is or with other weights."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import NodeProto
from torch import Tensor, nn

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.arrays import as_array, as_tensor
from vitspec.frameworks.onnx.reading import OnnxFile, inputs_of, whole_batches
from vitspec.frameworks.translation import fixed_shape
from vitspec.naming import dtype_name

_FATAL = 4  # the level of its log. It raises what it would otherwise log too
_LARGEST_INITIALISER = 64  # elements. Larger tensors are fed as inputs, since a graph may hold only 2 GB


class OnnxRuntime:
    def __init__(self, file: OnnxFile) -> None:
        self.file = file

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._open(str(self.file.path))

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[Tensor]:
        """Run the file as it is."""
        return [as_tensor(output) for output in self._session.run(None, dict(inputs))]

    def run_with(
        self, inputs: Mapping[str, np.ndarray], nodes: Sequence[NodeProto], stored: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """Run a graph with these nodes and stored tensors in place of the file's."""
        fed = {}
        initialisers = []
        for name, tensor in stored.items():
            array = as_array(tensor, np.dtype(dtype_name(tensor.dtype)))
            if array.size > _LARGEST_INITIALISER:
                fed[name] = array
            elif name not in inputs:
                initialisers.append(onnx.numpy_helper.from_array(array, name))
        fed.update(inputs)
        declared = [_declaration(name, array) for name, array in fed.items()]
        proto = self.file.proto
        graph = onnx.helper.make_graph(nodes, "redrawn", declared, proto.graph.output, initialisers)
        model = onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=max(proto.ir_version, 4))
        session = self._open(model.SerializeToString())
        return [as_tensor(output) for output in session.run(None, fed)]

    def _open(self, model: str | bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its kinds of error share no base
            raise VitspecError(
                f"onnxruntime {onnxruntime.__version__} cannot load {self.file.path}, so vitspec's reading of it "
                f"cannot be proved: {one_line(error)}"
            ) from None


def _declaration(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class NativeModel(nn.Module):
    """An ONNX file that has no translation, such as a quantised one, as a module that only gives its outputs."""

    def __init__(self, file: OnnxFile, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.inputs = inputs_of(file, arguments)
        self.runtime = OnnxRuntime(file)
        self.names = [value.name for value in file.proto.graph.output]
        self.like = nn.Parameter(torch.zeros(1))  # a module without parameters is refused as no model

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        return fixed_shape(self.inputs.sample)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if images.dtype is torch.float64:
            raise TypeError("onnxruntime runs it in the file's own precision")
        size = self.inputs.batch or len(images)
        parts: list[list[Tensor]] = [[] for _ in self.names]
        for batch, count in whole_batches(self.inputs.arranged(images), size):
            outputs = self.runtime.run({**self.inputs.others, self.inputs.name: as_array(batch, self.inputs.dtype)})
            for parts_of_output, output in zip(parts, outputs, strict=True):
                if output.shape[:1] == (size,):
                    output = output[:count]
                parts_of_output.append(torch.atleast_1d(output))
        return dict(zip(self.names, map(torch.cat, parts), strict=True))
