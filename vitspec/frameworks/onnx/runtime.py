"""Run a file in onnxruntime, as it is or with other weights."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.arrays import as_array, as_tensor
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.naming import dtype_name

_FATAL = 4  # it raises what it would otherwise log too


class Runtime:
    def __init__(self, file: OnnxFile) -> None:
        self.file = file

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._opened(str(self.file.path))

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[Tensor]:
        return [as_tensor(one) for one in self._session.run(None, dict(inputs))]

    def run_with(
        self, inputs: Mapping[str, np.ndarray], nodes: Sequence[NodeProto], stored: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """`nodes` in place of the file's. Large tensors are fed as inputs, since a graph may hold only 2 GB."""
        arrays = {name: as_array(one, _numpy_type(one)) for name, one in stored.items()}
        fed = {name: one for name, one in arrays.items() if one.size > 64} | dict(inputs)
        graph = onnx.helper.make_graph(
            nodes,
            "redrawn",
            [_described(name, one) for name, one in fed.items()],
            self.file.proto.graph.output,
            [onnx.numpy_helper.from_array(one, name) for name, one in arrays.items() if name not in fed],
        )
        proto = self.file.proto
        model = onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=max(proto.ir_version, 4))
        return [as_tensor(one) for one in self._opened(model.SerializeToString()).run(None, fed)]

    def _opened(self, model: str | bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = _FATAL, 1, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its kinds of error share no base
            raise VitspecError(
                f"onnxruntime {onnxruntime.__version__} cannot load {self.file.path}, so vitspec's reading of it "
                f"cannot be proved: {one_line(error)}"
            ) from None


def _numpy_type(tensor: Tensor) -> np.dtype:
    return np.dtype(dtype_name(tensor.dtype))


def _described(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
