"""An ONNX file as a torch module."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from vitspec.frameworks.arrays import as_array, as_tensor, in_float64, torch_dtype
from vitspec.frameworks.onnx.dataflow import Dataflow
from vitspec.frameworks.onnx.graph import graph_of
from vitspec.frameworks.onnx.held import faulty_as_held
from vitspec.frameworks.onnx.reading import GraphInputs, OnnxFile, inputs_of, whole_batches
from vitspec.frameworks.onnx.rewriting import rewrite
from vitspec.frameworks.onnx.rotary_tables import unrounded_tables
from vitspec.frameworks.onnx.runtime import OnnxRuntime
from vitspec.frameworks.onnx.weights import StoredWeight, take_weights, with_equal_values
from vitspec.frameworks.program import Edits
from vitspec.frameworks.translation import BuildOrder, Traits, Translation, fixed_shape
from vitspec.locations import where
from vitspec.naming import some

_NOT_TRAINED = "An ONNX file holds the forward pass in eval mode, and nothing of training."
_ONE_IMAGE = "The file's batch is fixed at 1. Export it with a dynamic batch to check that images do not mix."


class OnnxModel:
    """The ForeignModel of ONNX. It is proved against onnxruntime on its first call at each size."""

    def __init__(self, file: OnnxFile, arguments: Mapping[str, Any]) -> None:
        self.kind = OnnxFile
        self.inputs = inputs_of(file, arguments)
        self.runtime = OnnxRuntime(file)
        self.graph = graph_of(file)
        rewrite(self.graph, self.inputs.name)

        self.weights: dict[str, StoredWeight] = {}  # their tensors are the module's, which get other values swapped in
        self.in_file: dict[str, Tensor] = {}  # the values that those tensors have in the file
        for name, weight in take_weights(self.graph, self.inputs.name, self.inputs.batch).items():
            self._take(name, weight)
        learned = self._learned()
        fixed = {name: tensor for name, tensor in self.in_file.items() if name not in learned}
        for name, table in unrounded_tables(fixed, self._dataflow()).items():
            self._take(name, StoredWeight(table, partial(_rounded_unless_wide, fixed[name].dtype)))
        self.program = self.graph.program(wide=False)  # in the file's own dtypes
        self.wide_program = self.graph.program(wide=True)
        self.proven: set[object] = set()

        self.traits = _traits(self.inputs)
        shared = with_equal_values(learned)
        self._note(shared, "These tensors equal earlier ones, and whether the model shares them was not checked")
        queries = [name for name, weight in self.weights.items() if weight.has_folded_scale]
        self._note(queries, "The exporter has folded the attention's scale into a query, so it was not checked")

    def _note(self, names: list[str], text: str) -> None:
        """Add a note to the report about these tensors, if there are any."""
        if names:
            listed = some([f"`{name}`" for name in names])
            self.traits = replace(self.traits, notes=(*self.traits.notes, f"{text}: {listed}."))

    def _dataflow(self) -> Dataflow:
        return Dataflow(self.graph.protos, self.inputs.name)

    def _take(self, name: str, weight: StoredWeight) -> None:
        self.weights[name] = weight
        self.in_file[name] = weight.tensor.detach()

    def _learned(self) -> dict[str, Tensor]:
        """Return the values that the file holds for the tensors that are drawn anew."""
        learned = {}
        for name, weight in self.weights.items():
            if isinstance(weight.tensor, nn.Parameter):
                learned[name] = self.in_file[name]
        return learned

    def attach(self, root: Translation) -> None:
        for name, weight in self.weights.items():
            root.hold(name, weight.tensor)

    def read_weights(self, path: Path) -> None:
        raise VitspecError(f"{self.runtime.file.path} holds its own weights, so {path} cannot be loaded into it.")

    def run(self, root: Translation, images: Tensor) -> Any:
        images = self.inputs.arranged(images)
        size = self.inputs.batch or len(images)
        kind_of_input = (images.shape[1:], size == 1)
        if kind_of_input not in self.proven:
            proved_size = self.inputs.batch or min(size, 2)
            proof.unwatched(partial(self._prove, (proved_size, *images.shape[1:])))
            self.proven.add(kind_of_input)
        if root.is_unfinished:  # the first proof may have found that a parameter must keep its values
            self.attach(root)

        tensors = {name: weight.tensor for name, weight in self.weights.items()}
        if size == len(images):
            outputs = self._run_once(images, tensors)
        else:
            outputs = self._run_in_batches(images, tensors, size)
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self.graph.outputs, outputs, strict=True))

    def _run_in_batches(self, images: Tensor, tensors: Mapping[str, Tensor], size: int) -> list[Tensor]:
        """Run a graph whose batch is fixed at `size` on any number of images."""
        runs = []
        counts = []
        for batch, count in whole_batches(images, size):
            runs.append(self._run_once(batch, tensors))
            counts.append(count)
        return [_joined(parts, counts, size) for parts in zip(*runs, strict=True)]

    def _run_once(self, images: Tensor, tensors: Mapping[str, Tensor], edits: Edits | None = None) -> list[Tensor]:
        """Run the translation on these weights. It runs in float64 if the images are, and else in the file's dtypes."""
        values = {name: as_tensor(array) for name, array in self.inputs.others.items()}
        values.update(tensors)
        if images.dtype is torch.float64:
            program = self.wide_program
            values = {name: in_float64(tensor) for name, tensor in values.items()}
        else:
            program = self.program
            images = images.to(torch_dtype(self.inputs.dtype))
        values[self.inputs.name] = images
        for name in tensors:
            values[name] = self.weights[name].as_stored(values[name])
        return program.run(values, edits)

    def _prove(self, shape: tuple[int, ...]) -> None:
        """Hold the translation to onnxruntime on the file's own weights, and the first time on drawn weights too."""
        pixels = proof.noise(shape, 0)
        if not np.issubdtype(self.inputs.dtype, np.floating):
            pixels = (255 * pixels.sigmoid()).floor()
        fed = {**self.inputs.others, self.inputs.name: as_array(pixels, self.inputs.dtype)}
        images = as_tensor(fed[self.inputs.name]).float()
        self._compare(images, self.in_file, lambda: self.runtime.run(fed))
        if self.proven:
            return

        drawn = proof.redrawn(self.in_file, self._learned())
        stored = dict(self.graph.stored)
        for name, tensor in drawn.items():
            stored[name] = self.weights[name].as_stored(tensor)
        self._compare(images, drawn, lambda: self.runtime.run_with(fed, self.graph.protos, stored))
        self._keep_faulty_tensors(images.double(), drawn)

    def _keep_faulty_tensors(self, images: Tensor, drawn: Mapping[str, Tensor]) -> None:
        """Make buffers of the parameters whose fault a draw would hide. That takes images of a size that runs."""
        batch = self.inputs.batch or 1

        def run(kept: list[str], edits: Edits) -> list[Tensor]:
            tensors = dict(drawn)
            for name in kept:
                tensors[name] = self.in_file[name]
            return self._run_once(images[:batch], tensors, edits)

        faulty = faulty_as_held(self._learned(), self._dataflow(), run, batch)
        self._note(faulty, "Judged on the zeros or repeated rows that the file holds, as it may before training")
        for name in faulty:
            self._take(name, replace(self.weights[name], tensor=self.in_file[name].clone()))

    @torch.no_grad()
    def _compare(self, images: Tensor, tensors: Mapping[str, Tensor], native: Callable[[], list[Tensor]]) -> None:
        """Raise unless the translation on these weights agrees with `native`. A crash that both have is the model's."""

        def named(outputs: list[Tensor]) -> dict[str, Tensor]:
            return {f"the output `{name}`": output for name, output in zip(self.graph.outputs, outputs, strict=True)}

        try:
            ours = named(self._run_once(images.double(), tensors))
        except VitspecError:
            raise
        except Exception as crash:
            if _crashes_too(native, crash):
                raise
            raise proof.crashed_alone("onnxruntime", crash) from None
        try:
            theirs = named(native())
        except VitspecError:
            raise
        except Exception as error:
            raise proof.mistranslated("onnxruntime", f"only onnxruntime raises {one_line(error)}") from None
        proof.require_agreement(ours, theirs, lambda: named(self._run_once(images, tensors)), "onnxruntime")


def source_of(file: OnnxFile, order: BuildOrder) -> OnnxModel:
    if order.names or order.function:
        raise VitspecError(f"{file.path} is one graph, so neither a part of it nor --vit-call can be given.")
    if file.model is None:
        order.check_size(sum(math.prod(tensor.dims) for tensor in file.proto.graph.initializer))
        file.model = proof.unwatched(lambda: OnnxModel(file, order.arguments))
    return file.model


def _traits(inputs: GraphInputs) -> Traits:
    left_out = {clause: _NOT_TRAINED for clause in CLAUSES if clause.startswith("training.")}
    left_out["equivalence.gradients"] = _NOT_TRAINED
    left_out["equivalence.paths"] = "An ONNX file has one path. Which kernels run it is the runtime's choice."
    left_out["equivalence.precision"] = "An ONNX file's rounding is that of the runtime's kernels."
    notes = [f"The clauses on training do not apply. {_NOT_TRAINED}"]
    if inputs.batch == 1:
        left_out["permutation.batch"] = _ONE_IMAGE
        notes.append(_ONE_IMAGE)
    return Traits(
        "ONNX",
        left_out,
        fixed_batch=inputs.batch,
        sample_shape=fixed_shape(inputs.sample),
        borrowed=True,
        notes=tuple(notes),
    )


def _rounded_unless_wide(dtype: torch.dtype, table: Tensor) -> Tensor:
    """Round a table to the dtype that the file has for it, unless the run is in float64."""
    if table.dtype is torch.float64:
        return table
    return table.to(dtype)


def _crashes_too(native: Callable[[], list[Tensor]], crash: Exception) -> bool:
    """Return whether onnxruntime crashes at running. A file that it cannot even load is no model, and is refused."""
    try:
        native()
    except VitspecError as refusal:
        raise VitspecError(f"{refusal} Running it raises {one_line(crash)}{where(crash)}.") from None
    except Exception:  # its kinds of error share no base
        return True
    return False


def _joined(parts: Sequence[Tensor], counts: Sequence[int], size: int) -> Tensor:
    """Join what one output was for each batch of `size` images, of which only the first `counts` were real."""
    shape = parts[0].shape
    if size in shape:
        axis = shape.index(size)
    elif len(shape) > 1 and shape[0] % size == 0:  # the batch is folded with another axis, as with windows
        axis = 0
    else:
        return torch.stack(list(parts))
    rows_per_image = shape[axis] // size
    real = [part.narrow(axis, 0, count * rows_per_image) for part, count in zip(parts, counts, strict=True)]
    return torch.cat(real, axis)
