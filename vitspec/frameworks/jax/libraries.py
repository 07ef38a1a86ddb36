"""Flax linen, Flax nnx and Equinox, each as a table of arrays and a pure function of them."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vitspec.frameworks.jax.equations import is_key_dtype, module_scope, scoped_calls
from vitspec.frameworks.registry import KEYS
from vitspec.frameworks.translation import BuildOrder, part_of

Arrays = dict[str, Any]  # by dotted path

PARAMS = "params"  # linen's collection of the variables that train
_ON_IN_TRAINING = ("train", "training", "is_training", "is_train", "enable_dropout", "train_mode")
_OFF_IN_TRAINING = ("deterministic", "inference", "is_deterministic", "is_eval", "eval_mode")


@dataclass(frozen=True)
class ModelCall:
    """Calls a model as the order says, and passes the mode and a key to whichever of its arguments take them."""

    order: BuildOrder
    training: bool

    def __call__(self, model: Any, images: Any, key: Any) -> Any:
        target = part_of(model, self.order.names)
        if self.order.function:
            return self.order.function(target, images, **self.order.arguments)
        function = target if inspect.isroutine(target) else target.__call__
        arguments = {}
        for name in inspect.signature(function).parameters:
            if name in _ON_IN_TRAINING:
                arguments[name] = self.training
            elif name in _OFF_IN_TRAINING:
                arguments[name] = not self.training
            elif name in KEYS:
                arguments[name] = _key_for(name, key)
        arguments.update(self.order.arguments)
        return target(images, **arguments)


def keys_for(arguments: list[str], key: Any) -> dict[str, Any]:
    """Derive from `key` another one for each of a constructor's arguments."""
    return {name: _key_for(name, jax.random.fold_in(key, number)) for number, name in enumerate(arguments)}


def _key_for(argument: str, key: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    if argument == "rngs" and nnx:
        return nnx.Rngs(key)
    return key


class Library:
    """One model in the terms of its library, taken apart into its arrays and the rest."""

    takes_one_image = False  # by the library's custom, and not a batch

    def __init__(self, model: Any) -> None:
        self.kind = type(model)
        self.arrays: Arrays = {}
        self.trainable: frozenset[str] = frozenset()
        self.attributes: dict[str, Mapping[str, Any]] = {}  # of each module, by its path

    def apply(self, arrays: Arrays, call: ModelCall, images: Any, key: Any) -> Any:
        """Call the model with these arrays in place of its own. Batch norms keep to their running statistics."""
        raise NotImplementedError


class Linen(Library):
    def __init__(self, model: Any) -> None:
        """`model` is a module, a bound module, or a pair of a module and its variables."""
        if isinstance(model, tuple):
            module, variables = model
        elif model.scope:
            module, variables = model.unbind()
        else:
            module, variables = model, {}
        if variables and PARAMS not in variables:
            variables = {PARAMS: variables}
        super().__init__(module)
        self.module = module
        self.attributes = {"": vars(module)}
        self._take_variables(variables)

    def _take_variables(self, variables: Mapping[str, Any]) -> None:
        """Name each array by its path, which starts with its collection unless that is `params`."""
        from flax import linen, traverse_util

        self.paths: dict[str, tuple[str, ...]] = {}
        self.arrays = {}
        for path, array in traverse_util.flatten_dict(linen.meta.unbox(dict(variables))).items():
            if hasattr(array, "dtype"):
                name = ".".join(path[1:] if path[0] == PARAMS else path)
                self.paths[name] = path
                self.arrays[name] = array
        self.trainable = frozenset(name for name, path in self.paths.items() if path[0] == PARAMS)

    def init(self, call: ModelCall, images: Any, key: Any) -> Arrays:
        """Let the module make its variables for these images, and keep them."""
        from flax import linen

        initialise = linen.init(lambda bound: call(bound, images, key), self.module)
        self._take_variables(initialise(self._streams(key)))
        return self.arrays

    def apply(self, arrays: Arrays, call: ModelCall, images: Any, key: Any) -> Any:
        from flax import linen, traverse_util

        def intercepted(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
                object.__setattr__(context.module, "use_running_average", True)
                args = args[:1]
                kwargs = dict(kwargs)
                kwargs.pop("use_running_average", None)
            with module_scope(".".join(context.module.path)):
                return method(*args, **kwargs)

        variables = traverse_util.unflatten_dict({self.paths[name]: array for name, array in arrays.items()})
        with linen.intercept_methods(intercepted):
            applied = linen.apply(lambda bound: call(bound, images, key), self.module)
            return applied(variables, rngs=self._streams(key))

    def _streams(self, key: Any) -> dict[str, Any]:
        """Return the keys of two streams. linen falls back on `params` for a stream of any other name."""
        return dict(zip((PARAMS, "dropout"), jax.random.split(key), strict=True))


class Nnx(Library):
    def __init__(self, model: Any) -> None:
        from flax import nnx

        super().__init__(model)
        self.graph, state = nnx.split(model)
        leaves, self.tree = jax.tree_util.tree_flatten_with_path(state)
        kinds = {_joined(path): type(variable) for path, variable in nnx.to_flat_state(state)}
        self.names: list[str] = []  # of the tree's leaves
        self.streams: dict[str, Any] = {}  # the type of each random stream's key and count
        for path, leaf in leaves:
            name = dotted(path)
            if name not in kinds:  # the path goes on into the variable, to its value
                name = name.rpartition(".")[0]
            self.names.append(name)
            if issubclass(kinds[name], nnx.RngState):
                self.streams[name] = jax.typeof(leaf)
            else:
                self.arrays[name] = leaf
        self.trainable = frozenset(name for name in self.arrays if issubclass(kinds[name], nnx.Param))
        self.attributes = _numbers_of(self._modules(model))

    def apply(self, arrays: Arrays, call: ModelCall, images: Any, key: Any) -> Any:
        from flax import nnx

        leaves = dict(arrays)
        for number, (name, like) in enumerate(self.streams.items()):
            leaves[name] = _stream_state(like, jax.random.fold_in(key, number))
        model = nnx.merge(self.graph, self.tree.unflatten([leaves[name] for name in self.names]))
        if call.training:
            model.train()
        else:
            model.eval()
        modules = self._modules(model)
        for module in modules.values():
            if isinstance(module, nnx.BatchNorm):
                module.use_running_average = True
        with scoped_calls(modules):
            return call(model, images, key)

    def _modules(self, model: Any) -> dict[str, Any]:
        from flax import nnx

        return {_joined(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}


class Equinox(Library):
    takes_one_image = True

    def __init__(self, model: Any) -> None:
        import equinox

        super().__init__(model)
        arrays, self.static = equinox.partition(model, equinox.is_array)
        leaves, self.tree = jax.tree_util.tree_flatten_with_path(arrays)
        self.arrays = {dotted(path): array for path, array in leaves}
        self.trainable = frozenset(name for name, array in self.arrays.items() if equinox.is_inexact_array(array))
        self.attributes = _numbers_of(self._modules(model))

    def rebuilt(self, arrays: Arrays) -> Any:
        """Return the model with these arrays in place of its own."""
        import equinox

        return equinox.combine(self.tree.unflatten([arrays[name] for name in self.arrays]), self.static)

    def apply(self, arrays: Arrays, call: ModelCall, images: Any, key: Any) -> Any:
        import equinox

        model = equinox.nn.inference_mode(self.rebuilt(arrays), not call.training)
        with scoped_calls(self._modules(model)):
            return call(model, images, key)

    def _modules(self, module: Any, path: str = "") -> dict[str, Any]:
        """Return a module and all those inside it, by their paths."""
        import equinox

        def is_submodule(node: Any) -> bool:
            return isinstance(node, equinox.Module) and node is not module

        modules = {path: module}
        children, _ = jax.tree_util.tree_flatten_with_path(module, is_submodule)
        for keys, child in children:
            if is_submodule(child):
                modules |= self._modules(child, f"{path}.{dotted(keys)}".lstrip("."))
        return modules


def library_of(model: Any) -> Library:
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(model, nnx.Module):
        return Nnx(model)
    equinox = sys.modules.get("equinox")
    if equinox and isinstance(model, equinox.Module):
        return Equinox(model)
    return Linen(model)


def dotted(path: Any) -> str:
    """Spell the path to a leaf of one of JAX's trees as torch would, such as `layers.0.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _joined(path: Any) -> str:
    """Spell one of nnx's paths, which are tuples of names and numbers, as torch would."""
    return ".".join(map(str, path))


def _numbers_of(modules: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the attributes of each module that may be sizes."""
    numbers: dict[str, Mapping[str, Any]] = {}
    for path, module in modules.items():
        numbers[path] = {name: value for name, value in vars(module).items() if isinstance(value, int | float | tuple)}
    return numbers


def _stream_state(like: Any, key: Any) -> Any:
    """Return a new key, or a count of zero, for one of nnx's random streams."""
    if not is_key_dtype(like.dtype):
        return np.zeros(like.shape, like.dtype)
    if like.shape:
        return jax.random.split(key, like.shape)
    return key
