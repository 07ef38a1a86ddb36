"""An ONNX file that has no translation, such as a quantised one, as a module that only gives its outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.frameworks.arrays import as_array
from vitspec.frameworks.onnx.inputs import inputs_of, whole_batches
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.frameworks.onnx.runtime import Runtime


class NativeModel(nn.Module):
    def __init__(self, file: OnnxFile, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.inputs, self.runtime = inputs_of(file, arguments), Runtime(file)
        self.names = [one.name for one in file.proto.graph.output]
        self.like = nn.Parameter(torch.zeros(1))  # a module without parameters is refused as no model

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        return self.inputs.fixed_sample

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if images.dtype is torch.float64:
            raise TypeError("onnxruntime runs it in the file's own precision")
        fixed, runs = self.inputs.batch or len(images), []
        for batch, kept in whole_batches(self.inputs.arranged(images), fixed):
            outputs = self.runtime.run({**self.inputs.others, self.inputs.name: as_array(batch, self.inputs.dtype)})
            runs.append([one[:kept] if one.shape[:1] == (fixed,) else torch.atleast_1d(one) for one in outputs])
        return dict(zip(self.names, map(torch.cat, zip(*runs, strict=True)), strict=True))
