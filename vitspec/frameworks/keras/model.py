"""A Keras model as vitspec wants a torch module: with the channels first, torch's modes, and stable names."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.keras.backend import WIRED_AT
from vitspec.frameworks.translation import (
    BuildOrder,
    Convention,
    Traits,
    Translation,
    fixed_shape,
    has_channels_last,
    part_of,
    under_its_convention,
    with_channels_first,
)
from vitspec.locations import SourcePlace, run_at


def read(path: Path) -> Any:
    """Read a whole model that Keras has saved."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # zip, JSON, HDF5 and Keras each raise their own kinds
        raise VitspecError(
            f"Keras cannot load {path} ({one_line(error)}). If it is whole and has layers of your own, name a factory "
            "that imports them and calls keras.saving.load_model."
        ) from None


class KerasModel:
    """The ForeignModel of Keras. On its torch backend a model runs torch operators, so nothing is interpreted."""

    def __init__(self, model: Any, order: BuildOrder) -> None:
        self.model = model
        self.order = order
        self.kind = type(model)
        self.paths: dict[int, str] = {}  # by the id of a layer
        self.variables: dict[str, Any] = {}
        self.traits = Traits("Keras", takes_any_image=not model.built, borrowed=order.is_given and model.built)
        self.conventions = [Convention(channels_last=True), Convention(channels_last=False)]
        declared = getattr(part_of(model, order.names), "inputs", None) or []
        if len(declared) == 1 and len(declared[0].shape) > 2 and not order.function:
            sample = declared[0].shape[1:]
            self.conventions = [Convention(has_channels_last(sample))]
            self.traits = replace(self.traits, sample_shape=fixed_shape(with_channels_first(sample)))
        elif keras.config.image_data_format() == "channels_first":
            self.conventions.reverse()

    def attach(self, root: Translation) -> None:
        layers = _layers_by_path(self.model)
        self.paths = {id(layer): path for path, layer in layers.items()}
        self.variables = _variables_by_path(layers)
        self.order.check_size(sum(variable.value.numel() for variable in self.variables.values()))
        for path, layer in layers.items():
            root.mirror(path, vars(layer))
        for name, variable in self.variables.items():
            root.hold(name, variable.value)

    def read_weights(self, path: Path) -> dict[str, Tensor] | None:
        """Let Keras load the file into the model, copy the weights, and put back those that the model had."""
        if path.suffix not in (".h5", ".keras"):
            return None
        before = self._copied_weights()
        try:
            self.model.load_weights(path)
            return self._copied_weights()
        except Exception as error:  # zip, HDF5 and Keras each raise their own kinds
            raise VitspecError(f"Keras cannot load {path} into {self.kind.__name__}: {one_line(error)}") from None
        finally:
            for name, variable in self.variables.items():
                variable.assign(before[name])

    def _copied_weights(self) -> dict[str, Tensor]:
        return {name: variable.value.detach().clone() for name, variable in self.variables.items()}

    def run(self, root: Translation, images: Tensor) -> Any:
        def attempt(convention: Convention) -> Any:
            target = part_of(self.model, self.order.names)
            given = images.movedim(1, -1) if convention.channels_last else images
            arguments = dict(self.order.arguments)
            if self.order.function:
                return self.order.function(target, given, **arguments)
            if isinstance(target, keras.Layer):
                arguments.setdefault("training", root.training)
            return target(given, **arguments)

        with keras.device("cpu"), self._operations_placed(root):
            output = under_its_convention(self.order, self.kind, self.conventions, attempt)
        if root.is_unfinished:  # a model that was not built has made its variables now
            self.attach(root)
            if not self.variables:
                raise VitspecError(f"{self.kind.__name__} has no weights, so it is not a ViT. Name the model itself.")
        return output

    @contextmanager
    def _operations_placed(self, root: Translation) -> Iterator[None]:
        """Let each operation run at its path and at the line that wired it, and a layer in the mode of its holder."""
        own_call = keras.Operation.__call__
        running_paths = [""]
        kept_in_eval = []
        if root.training:
            kept_in_eval = [f"{path}." for path, module in root.named_modules() if not module.training]

        def placed_call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            path = self.paths.get(id(operation), running_paths[-1])
            if "training" in kwargs and f"{path}.".startswith(tuple(kept_in_eval)):
                kwargs["training"] = False
            running_paths.append(path)
            try:
                return run_at(
                    SourcePlace(vars(operation).get(WIRED_AT, ()), path), own_call, operation, *args, **kwargs
                )
            finally:
                running_paths.pop()

        keras.Operation.__call__ = placed_call
        try:
            yield
        finally:
            keras.Operation.__call__ = own_call


def source_of(model: Any, order: BuildOrder) -> KerasModel:
    backend = keras.backend.backend()
    if backend != "torch":
        raise VitspecError(
            f"Keras runs on {backend} in this process, and vitspec needs its torch backend. Set KERAS_BACKEND=torch, "
            "or name the model by its file, so that it gets a process of its own."
        )
    return KerasModel(model, order)


# Names for layers and variables that are the same in every build. Keras's own names count on, as dense_17 does.


def _layers_by_path(model: Any) -> dict[str, Any]:
    """Return the model and all its layers. A layer that is shared gets the shortest of its paths."""
    layers = {"": model}
    seen = {id(model)}
    pending = deque([""])
    while pending:
        path = pending.popleft()
        children = layers[path]._flatten_layers(include_self=False, recursive=False)
        for name, child in _named(layers[path], children):
            if id(child) not in seen:
                seen.add(id(child))
                child_path = f"{path}.{name}".lstrip(".")
                layers[child_path] = child
                pending.append(child_path)
    return layers


def _variables_by_path(layers: dict[str, Any]) -> dict[str, Any]:
    """Return each variable once, under the first layer that has it as its own."""
    variables = {}
    seen = set()
    for path, layer in layers.items():
        for name, variable in _named(layer, [*layer._trainable_variables, *layer._non_trainable_variables]):
            if id(variable) not in seen:
                seen.add(id(variable))
                variables[f"{path}.{name}".lstrip(".")] = variable
    return variables


def _named(owner: Any, members: list[Any]) -> Iterator[tuple[str, Any]]:
    """Name each member by the attribute that holds it, or else by the name that it was given, or else by its kind."""
    attribute_names: dict[int, str] = {}
    for name, value in _attributes(owner):
        attribute_names.setdefault(id(value), name)
    counts: Counter[str] = Counter()
    for member in members:
        name = attribute_names.get(id(member), _given_name_or_kind(member))
        if counts[name]:
            yield f"{name}_{counts[name]}", member
        else:
            yield name, member
        counts[name] += 1


def _given_name_or_kind(member: Any) -> str:
    kind = "variable" if isinstance(member, keras.Variable) else to_snake_case(type(member).__name__)
    if re.fullmatch(rf"{kind}(_\d+)?", member.name):  # Keras made the name up
        return kind
    return member.name.replace(".", "_")


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    """Return the names and values of a layer's attributes, with each item of a public container on its own."""
    attributes = []
    for name, value in (*owner._modules.items(), *vars(owner).items()):
        if isinstance(value, list | tuple | dict) and not name.startswith("_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items:
                attributes.append((f"{name}.{key}", item))
        else:
            attributes.append((name.lstrip("_"), value))
    return attributes
