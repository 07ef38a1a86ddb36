"""An ONNX file as a torch module."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks import proof
from vitspec.frameworks.arrays import as_array, as_tensor, torch_dtype
from vitspec.frameworks.onnx.graph import Graph
from vitspec.frameworks.onnx.held import faulty_as_held
from vitspec.frameworks.onnx.inputs import inputs_of, whole_batches
from vitspec.frameworks.onnx.places import Places
from vitspec.frameworks.onnx.program import Edits, Program
from vitspec.frameworks.onnx.reading import OnnxFile
from vitspec.frameworks.onnx.rotary_tables import unrounded_tables
from vitspec.frameworks.onnx.runtime import Runtime
from vitspec.frameworks.onnx.unfusing import put_terms_back
from vitspec.frameworks.onnx.weights import Weight, take_weights, with_equal_values
from vitspec.frameworks.translation import Order, Traits, Translation
from vitspec.locations import where
from vitspec.naming import some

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
        put_terms_back(self.program, self._graph())
        self.weights: dict[str, Weight] = {}
        self.tensors: dict[str, Tensor] = {}  # which are lent other values
        self.own: dict[str, Tensor] = {}
        for name, weight in take_weights(self.program, self.inputs.name, self.inputs.batch):
            self._take(name, weight)
        fixed = {name: tensor for name, tensor in self.own.items() if name not in self._learned()}
        for name, table in unrounded_tables(fixed, self._graph()).items():
            self._take(name, Weight(table, partial(_unless_wide, fixed[name].dtype)))
        self.program.widen(list(self.program.stored))
        self.proven: set[object] = set()
        batch = self.inputs.batch
        self.traits = Traits(
            "ONNX",
            _LEFT_OUT | ({"permutation.batch": _ONE_IMAGE} if batch == 1 else {}),
            fixed_batch=batch,
            sample_shape=self.inputs.fixed_sample,
            borrowed=True,
            notes=(f"The clauses on training do not apply. {_NOT_TRAINED}", *[_ONE_IMAGE] * (batch == 1)),
        )
        shared = with_equal_values(self._learned())
        self._note(shared, "These tensors equal earlier ones, and whether the model shares them was not checked")
        queries = [name for name, weight in self.weights.items() if weight.has_folded_scale]
        self._note(queries, "The exporter has folded the attention's scale into a query, so it was not checked")

    def _note(self, names: list[str], text: str) -> None:
        """Add a note to the report about these tensors, if there are any."""
        if names:
            listed = some([f"`{name}`" for name in names])
            self.traits = replace(self.traits, notes=(*self.traits.notes, f"{text}: {listed}."))

    def _graph(self) -> Graph:
        return Graph([step.node for step in self.program.steps], self.inputs.name)

    def _take(self, name: str, weight: Weight) -> None:
        self.weights[name], self.tensors[name], self.own[name] = weight, weight.tensor, weight.tensor.detach()

    def _learned(self) -> dict[str, Tensor]:
        """The values that the file holds for the tensors that are drawn anew."""
        return {name: self.own[name] for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)}

    def attach(self, root: Translation) -> None:
        for name, tensor in self.tensors.items():
            root.hold(name, tensor)

    def read_weights(self, path: Path) -> None:
        raise VitspecError(f"{self.runtime.file.path} holds its own weights, so {path} cannot be loaded into it.")

    def run(self, root: Translation, images: Tensor) -> Any:
        given = self.inputs.arranged(images)
        fixed = self.inputs.batch or len(given)
        if (key := (given.shape[1:], fixed == 1)) not in self.proven:
            proof.unwatched(lambda: self._prove((self.inputs.batch or min(fixed, 2), *given.shape[1:])))
            self.proven.add(key)
        if root.is_unfinished:  # the first proof may have found that a parameter must keep its values
            self.attach(root)
        if fixed == len(given):
            outputs = self._once(given, self.tensors)
        else:
            parts = [
                [(output, kept) for output in self._once(batch, self.tensors)]
                for batch, kept in whole_batches(given, fixed)
            ]
            outputs = [_joined(ones, fixed) for ones in zip(*parts, strict=True)]
        return outputs[0] if len(outputs) == 1 else dict(zip(self.program.outputs, outputs, strict=True))

    def _once(self, given: Tensor, tensors: Mapping[str, Tensor], edits: Edits | None = None) -> list[Tensor]:
        wide = given.dtype is torch.float64
        others = {name: as_tensor(one) for name, one in self.inputs.others.items()}
        values = {
            **others,
            **tensors,
            self.inputs.name: given if wide else given.to(torch_dtype(self.inputs.dtype)),
        }
        if wide:
            values = {name: one.double() if one.is_floating_point() else one for name, one in values.items()}
        return self.program.run(values | self._as_stored({name: values[name] for name in tensors}), wide, edits)

    def _as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.weights[name].as_stored(tensor) for name, tensor in tensors.items()}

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
            whole = self.program.stored | self._as_stored(drawn)
            nodes = [step.node for step in self.program.steps]
            self._compare(given, drawn, lambda: self.runtime.run_with(fed, nodes, whole))
            self._keep_faulty_tensors(given.double(), drawn)

    def _keep_faulty_tensors(self, images: Tensor, drawn: Mapping[str, Tensor]) -> None:
        """Make buffers of the parameters whose fault a draw would hide. That takes images of a size that runs."""

        def run(kept: list[str], edits: Edits) -> list[Tensor]:
            return self._once(images, {**drawn, **{name: self.own[name] for name in kept}}, edits)

        batch = self.inputs.batch or 1
        images = images[:batch]
        faulty = faulty_as_held(self._learned(), self._graph(), run, batch)
        self._note(faulty, "Judged on the zeros or repeated rows that the file holds, as it may before training")
        for name in faulty:
            self._take(name, replace(self.weights[name], tensor=self.own[name].clone()))

    @torch.no_grad()
    def _compare(self, given: Tensor, tensors: Mapping[str, Tensor], native: Callable[[], list[Tensor]]) -> None:
        def named(outputs: list[Tensor]) -> dict[str, Tensor]:
            return {f"the output `{name}`": one for name, one in zip(self.program.outputs, outputs, strict=True)}

        try:
            ours = named(self._once(given.double(), tensors))
        except VitspecError:
            raise
        except Exception as crash:
            if _fails(native, crash):
                raise
            raise proof.mistranslated("onnxruntime", f"only it raises {one_line(crash)}{where(crash)}") from None
        try:
            theirs = named(native())
        except VitspecError:
            raise
        except Exception as error:
            raise proof.mistranslated("onnxruntime", f"only onnxruntime raises {one_line(error)}") from None
        proof.require_agreement(ours, theirs, lambda: named(self._once(given, tensors)), "onnxruntime")


def _unless_wide(dtype: torch.dtype, table: Tensor) -> Tensor:
    return table if table.dtype is torch.float64 else table.to(dtype)


def _fails(native: Callable[[], list[Tensor]], crash: Exception) -> bool:
    """At running. A file that does not even load is no model."""
    try:
        native()
    except VitspecError as refusal:
        raise VitspecError(f"{refusal} Running it raises {one_line(crash)}{where(crash)}.") from None
    except Exception:  # its kinds of error share no base
        return True
    return False


def _joined(parts: tuple[tuple[Tensor, int], ...], fixed: int) -> Tensor:
    shape = parts[0][0].shape
    folded = 0 if len(shape) > 1 and shape[0] % fixed == 0 else None  # as with windows
    axis = next((axis for axis, side in enumerate(shape) if side == fixed), folded)
    if axis is None:
        return torch.stack([output for output, _ in parts])
    return torch.cat([output.narrow(axis, 0, kept * shape[axis] // fixed) for output, kept in parts], axis)
