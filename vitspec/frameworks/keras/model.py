"""A Keras model as vitspec wants a torch module: with the channels first, torch's modes, and stable names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.calling import Convention, has_channels_last, part_of, under_its_convention
from vitspec.frameworks.keras.backend import WIRED_AT
from vitspec.frameworks.keras.naming import layers_of, variables_of
from vitspec.frameworks.translation import Order, Traits, Translation
from vitspec.locations import Place, run_at


def source_of(model: Any, order: Order) -> "KerasModel":
    if (backend := keras.backend.backend()) != "torch":
        raise VitspecError(
            f"Keras runs on {backend} in this process, and vitspec needs its torch backend. Set KERAS_BACKEND=torch, "
            "or name the model by its file, so that it gets a process of its own."
        )
    return KerasModel(model, order)


class KerasModel:
    def __init__(self, model: Any, order: Order) -> None:
        self.model, self.order, self.kind = model, order, type(model)
        self.conventions = [Convention(True), Convention(False)]
        self.paths: dict[int, str] = {}
        self.variables: dict[str, Any] = {}
        self.traits = Traits("Keras", takes_any_image=not model.built, borrowed=order.is_given and model.built)
        declared = getattr(part_of(model, order.names), "inputs", None) or []
        if len(declared) == 1 and len(declared[0].shape) > 2 and not order.function:
            sample = declared[0].shape[1:]
            self.conventions = [Convention(has_channels_last(sample))]
            ordered = (sample[-1], *sample[:-1]) if has_channels_last(sample) else sample
            self.traits = replace(self.traits, sample_shape=ordered if all(ordered) else None)
        elif keras.config.image_data_format() == "channels_first":
            self.conventions.reverse()

    def attach(self, root: Translation) -> None:
        layers = layers_of(self.model)
        self.paths = {id(layer): path for path, layer in layers.items()}
        self.variables = variables_of(layers)
        self.order.check_size(sum(one.value.numel() for one in self.variables.values()))
        for path, layer in layers.items():
            root.mirror(path, vars(layer))
        for name, variable in self.variables.items():
            root.hold(name, variable.value)

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        if path.suffix not in (".h5", ".keras"):
            return None
        before = [one.value.detach().clone() for one in self.variables.values()]
        try:
            self.model.load_weights(path)
            return {name: one.value.detach().clone() for name, one in self.variables.items()}
        except Exception as error:  # zip, HDF5 and Keras each raise their own kinds
            raise VitspecError(f"Keras cannot load {path} into {self.kind.__name__}: {one_line(error)}") from None
        finally:
            for variable, value in zip(self.variables.values(), before, strict=True):
                variable.assign(value)

    def run(self, root: Translation, images: Tensor) -> Any:
        def attempt(convention: Convention) -> Any:
            target, arguments = part_of(self.model, self.order.names), self.order.arguments
            given = images.movedim(1, -1) if convention.channels_last else images
            if self.order.function:
                return self.order.function(target, given, **arguments)
            mode = {"training": root.training} if isinstance(target, keras.Layer) else {}
            return target(given, **mode | dict(arguments))

        with keras.device("cpu"), self._placed(root):
            output = under_its_convention(self.order, self.kind, self.conventions, attempt)
        if root.is_unfinished:
            self.attach(root)
            if not self.variables:
                raise VitspecError(f"{self.kind.__name__} has no weights, so it is not a ViT. Name the model itself.")
        return output

    @contextmanager
    def _placed(self, root: Translation) -> Iterator[None]:
        """Let each operation run at its path and at the line that wired it, and a layer in the mode of its holder."""
        call, paths = keras.Operation.__call__, [""]
        in_eval = [f"{path}." for path, module in root.named_modules() if root.training and not module.training]

        def placed(operation: Any, *args: Any, **kwargs: Any) -> Any:
            paths.append(path := self.paths.get(id(operation), paths[-1]))
            if "training" in kwargs and f"{path}.".startswith(tuple(in_eval)):
                kwargs["training"] = False
            try:
                return run_at(Place(vars(operation).get(WIRED_AT, ()), path), call, operation, *args, **kwargs)
            finally:
                paths.pop()

        keras.Operation.__call__ = placed
        try:
            yield
        finally:
            keras.Operation.__call__ = call
