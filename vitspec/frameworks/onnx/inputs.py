"""A graph's inputs: which one takes the images, in what shape, and the values for the others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ValueInfoProto
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.calling import has_channels_last
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.results import size_in_words


@dataclass(frozen=True)
class Inputs:
    name: str
    dtype: np.dtype
    batch: int | None  # None wherever an axis may have any length
    sample: tuple[int | None, ...]  # with the channels first
    channels_last: bool
    others: Mapping[str, np.ndarray]

    @property
    def fixed_sample(self) -> tuple[int, ...] | None:
        return tuple(filter(None, self.sample)) if all(self.sample) else None

    def arranged(self, images: Tensor) -> Tensor:
        """The images with their axes in the graph's order. Raises ValueError if it does not take their shape."""
        shape = tuple(images.shape[1:])
        sides = zip(shape, self.sample, strict=False)
        if len(shape) != len(self.sample) or any(wanted not in (None, side) for side, wanted in sides):
            wanted = "x".join(str(side or "any") for side in self.sample)
            raise ValueError(f"The input `{self.name}` takes samples of {wanted}, not {size_in_words(shape)}")
        return images.movedim(1, -1) if self.channels_last else images


def whole_batches(images: Tensor, size: int) -> Iterator[tuple[Tensor, int]]:
    """Batches of exactly this size, the last filled up with copies, each with how many of its images count."""
    for part in images.split(size):
        yield part if len(part) == size else part[torch.arange(size) % len(part)], len(part)


def inputs_of(file: OnnxFile, given: Mapping[str, Any]) -> Inputs:
    graph = file.proto.graph
    stored = {one.name for one in graph.initializer}
    declared = {one.name: one for one in graph.input if one.name not in stored}
    spelled = ", ".join(f"`{name}` {[side or 'any' for side in _sides(one)]}" for name, one in declared.items())
    if unknown := [name for name in given if name not in declared]:
        raise VitspecError(f"{file.path} has no input {unknown[0]!r}. Its inputs are {spelled}.")
    free = sorted((one for name, one in declared.items() if name not in given), key=lambda one: -len(_sides(one)))
    if not free or len(_sides(free[0])) < 3:
        raise VitspecError(f"{file.path} takes no batch of images. Its inputs are {spelled or 'none'}.")
    if len(free) > 1:
        options = " ".join(f"--vit-call-arg {one.name}=VALUE" for one in free[1:])
        raise VitspecError(f"{file.path} has the inputs {spelled}. Add {options}, or export the vision model alone.")
    try:
        others = {name: np.asarray(value, _dtype(declared[name])) for name, value in given.items()}
    except (TypeError, ValueError) as error:
        raise VitspecError(f"An input of {file.path} takes numbers alone ({one_line(error)}).") from None
    batch, *sample = _sides(free[0])
    is_last = has_channels_last(sample)
    ordered = (sample[-1], *sample[:-1]) if is_last else tuple(sample)
    return Inputs(free[0].name, _dtype(free[0]), batch, ordered, is_last, others)


def _sides(value: ValueInfoProto) -> list[int | None]:
    return [side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim]


def _dtype(value: ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
