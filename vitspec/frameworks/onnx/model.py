"""An ONNX file as a torch module."""

import math
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks import proof
from vitspec.frameworks.arrays import as_array, as_tensor, torch_dtype
from vitspec.frameworks.onnx.inputs import inputs_of
from vitspec.frameworks.onnx.places import Places
from vitspec.frameworks.onnx.program import Program
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.frameworks.onnx.runtime import Runtime
from vitspec.frameworks.onnx.weights import Graph
from vitspec.frameworks.translation import Order, Traits, Translation
from vitspec.locations import where

_NOT_TRAINED = "An ONNX file holds the forward pass in eval mode, and nothing of training."
_ONE_IMAGE = "The file's batch is fixed at 1. Export it with a dynamic batch to check that images do not mix."
_LEFT_OUT = {
    **dict.fromkeys((one for one in CLAUSES if one.startswith("training.")), _NOT_TRAINED),
    "equivalence.gradients": _NOT_TRAINED,
    "equivalence.paths": "An ONNX file has one path. Which kernels run it is the runtime's choice.",
    "equivalence.precision": "An ONNX file's rounding is that of the runtime's kernels.",
}


def source_of(file: OnnxFile, order: Order) -> "OnnxModel":
    if order.names or order.function:
        raise VitspecError(f"{file.path} is one graph, so neither a part of it nor --vit-call can be given.")
    if "model" not in file.cache:
        order.check_size(sum(math.prod(one.dims) for one in file.proto.graph.initializer))
        file.cache["model"] = proof.unwatched(lambda: OnnxModel(file, order.arguments))
    return file.cache["model"]


class OnnxModel:
    def __init__(self, file: OnnxFile, arguments: Mapping[str, Any]) -> None:
        self.kind = OnnxFile
        self.inputs, self.runtime = inputs_of(file, arguments), Runtime(file)
        self.program = Program(file, file.proto.graph, Places(str(file.path)))
        self.full_shapes: dict[str, torch.Size] = {}  # of the parameters that the file repeats for each image
        self.tensors = dict(self._take_tensors())
        self.own = {name: one.detach() for name, one in self.tensors.items()}  # the others are lent other values
        self.program.widen(list(self.program.stored))
        self.proven: set[object] = set()
        batch, sample = self.inputs.batch, self.inputs.sample
        self.traits = Traits(
            "ONNX",
            _LEFT_OUT | ({"permutation.batch": _ONE_IMAGE} if batch == 1 else {}),
            fixed_batch=batch,
            sample_shape=tuple(filter(None, sample)) if all(sample) else None,
            borrowed=True,
            notes=(f"The clauses on training do not apply. {_NOT_TRAINED}", *[_ONE_IMAGE] * (batch == 1)),
        )

    def attach(self, root: Translation) -> None:
        for name, tensor in self.tensors.items():
            root.hold(name, tensor)

    def read_weights(self, path: Path) -> None:
        raise VitspecError(f"{self.runtime.file.path} holds its own weights, so {path} cannot be loaded into it.")

    def run(self, root: Translation, images: Tensor) -> Any:
        self.inputs.check(tuple(images.shape[1:]))
        given = images.movedim(1, -1) if self.inputs.channels_last else images
        fixed = self.inputs.batch or len(given)
        if (key := (given.shape[1:], fixed == 1)) not in self.proven:
            proof.unwatched(lambda: self._prove((self.inputs.batch or min(fixed, 2), *given.shape[1:])))
            self.proven.add(key)
        if fixed == len(given):
            outputs = self._once(given, self.tensors)
        else:
            parts = [self._filled_up(part, fixed) for part in given.split(fixed)]
            outputs = [_joined(ones, fixed) for ones in zip(*parts, strict=True)]
        return outputs[0] if len(outputs) == 1 else dict(zip(self.program.outputs, outputs, strict=True))

    def _once(self, given: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        wide = given.dtype is torch.float64
        others = {name: as_tensor(one) for name, one in self.inputs.others.items()}
        values = {
            **others,
            **self._repeated(tensors),
            self.inputs.name: given if wide else given.to(torch_dtype(self.inputs.dtype)),
        }
        if wide:
            values = {name: one.double() if one.is_floating_point() else one for name, one in values.items()}
        return self.program.run(values, wide)

    def _repeated(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**tensors, **{name: tensors[name].expand(shape) for name, shape in self.full_shapes.items()}}

    def _filled_up(self, part: Tensor, fixed: int) -> list[tuple[Tensor, int]]:
        """The outputs for a batch that copies make up to the fixed one, and how many of its images count."""
        whole = part if len(part) == fixed else part[torch.arange(fixed) % len(part)]
        return [(output, len(part)) for output in self._once(whole, self.tensors)]

    def _take_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Out of the program's constants: a parameter for each use of a learned tensor, and a buffer for a table."""
        stored, steps = self.program.stored, self.program.steps
        # One exporter keeps the name of a tensor that it has merged with another, on an Identity.
        for step in [step for step in steps if step.node.op_type == "Identity" and step.node.input[0] in stored]:
            stored[step.node.output[0]] = stored[step.node.input[0]]
            steps.remove(step)
        graph = Graph([step.node for step in steps], self.inputs.name)
        for name, tensor in list(stored.items()):
            if not tensor.is_floating_point() or tensor.numel() < 2:
                continue
            groups = graph.separate_uses(name)
            single = _without_batch(tensor, self.inputs.batch)
            learned = [uses for uses in groups if all(graph.is_learned(single, use) for use in uses)]
            is_only_learned = bool(learned) and len(learned) == len(groups)
            names = (name if number == 1 else f"{name}#{number}" for number in count(1 if is_only_learned else 2))
            for uses, own in zip(learned, names, strict=False):
                for number, place in uses:
                    steps[number].node.input[place] = own
                self.full_shapes |= {own: tensor.shape} if single is not tensor else {}
                yield own, nn.Parameter(single.clone())
            if not is_only_learned and groups:
                yield name, tensor.clone()
            if groups:
                del stored[name]

    def _prove(self, shape: tuple[int, ...]) -> None:
        """On the file as it is, and the first time on drawn weights too. A crash that both have is the model's."""
        is_float = np.issubdtype(self.inputs.dtype, np.floating)
        pixels = proof.noise(shape, 0) if is_float else (255 * proof.noise(shape, 0).sigmoid()).floor()
        fed = {**self.inputs.others, self.inputs.name: as_array(pixels, self.inputs.dtype)}
        given = as_tensor(fed[self.inputs.name]).float()
        self._compare(given, self.own, lambda: self.runtime.run(fed))
        if not self.proven:
            own = self.own
            drawn = {
                name: proof.drawn_like(own[name], seed) if isinstance(one, nn.Parameter) else own[name]
                for seed, (name, one) in enumerate(self.tensors.items(), 1)
            }
            whole = self.program.stored | self._repeated(drawn)
            nodes = [step.node for step in self.program.steps]
            self._compare(given, drawn, lambda: self.runtime.run_with(fed, nodes, whole))

    @torch.no_grad()
    def _compare(self, given: Tensor, tensors: Mapping[str, Tensor], native: Any) -> None:
        def named(outputs: list[Tensor]) -> dict[str, Tensor]:
            return {f"the output `{name}`": one for name, one in zip(self.program.outputs, outputs, strict=True)}

        try:
            ours = named(self._once(given.double(), tensors))
        except VitspecError:
            raise
        except Exception as crash:
            if _fails(native):
                raise
            raise proof.mistranslated("onnxruntime", f"only it raises {one_line(crash)}{where(crash)}") from None
        try:
            theirs = named(native())
        except VitspecError:
            raise
        except Exception as error:
            raise proof.mistranslated("onnxruntime", f"only onnxruntime raises {one_line(error)}") from None
        proof.require_agreement(ours, theirs, lambda: named(self._once(given, tensors)), "onnxruntime")


def _fails(native: Any) -> bool:
    try:
        native()
    except Exception:  # at loading or at running, in kinds of error that share no base
        return True
    return False


def _without_batch(tensor: Tensor, batch: int | None) -> Tensor:
    """At a fixed batch, an exporter stores a class token once for each image."""
    is_repeated = tensor.ndim > 2 and 1 < len(tensor) == batch and bool((tensor == tensor[:1]).all())
    return tensor[:1] if is_repeated else tensor


def _joined(parts: tuple[tuple[Tensor, int], ...], fixed: int) -> Tensor:
    shape = parts[0][0].shape
    folded = 0 if len(shape) > 1 and shape[0] % fixed == 0 else None  # as with windows
    axis = next((axis for axis, side in enumerate(shape) if side == fixed), folded)
    if axis is None:
        return torch.stack([output for output, _ in parts])
    return torch.cat([output.narrow(axis, 0, kept * shape[axis] // fixed) for output, kept in parts], axis)
