"""Flax linen, Flax nnx and Equinox, each as a table of arrays and a pure function of them."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vitspec.frameworks.calling import part_of
from vitspec.frameworks.jax.places import scope, scoped_calls
from vitspec.frameworks.registry import KEYS
from vitspec.frameworks.translation import Order

Arrays = dict[str, Any]  # by dotted path

_ON_IN_TRAINING = ("train", "training", "is_training", "is_train", "enable_dropout", "train_mode")
_OFF_IN_TRAINING = ("deterministic", "inference", "is_deterministic", "is_eval", "eval_mode")
PARAMS = "params"


@dataclass(frozen=True)
class Call:
    order: Order
    training: bool

    def __call__(self, model: Any, images: Any, key: Any) -> Any:
        target, arguments = part_of(model, self.order.names), self.order.arguments
        if self.order.function:
            return self.order.function(target, images, **arguments)
        parameters = inspect.signature(target if inspect.isroutine(target) else target.__call__).parameters
        offered = dict.fromkeys(_ON_IN_TRAINING, self.training) | dict.fromkeys(_OFF_IN_TRAINING, not self.training)
        for name in (name for name in KEYS if name in parameters):
            offered[name] = _key_for(name, key)
        return target(images, **{name: one for name, one in offered.items() if name in parameters} | dict(arguments))


def _key_for(argument: str, key: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.Rngs(key) if argument == "rngs" and nnx else key


def keys_for(arguments: list[str], key: Any) -> dict[str, Any]:
    return {name: _key_for(name, jax.random.fold_in(key, number)) for number, name in enumerate(arguments)}


class Library:
    """One model, without its arrays."""

    takes_one_image = False
    trainable: frozenset[str] = frozenset()

    def __init__(self, model: Any) -> None:
        self.kind, self.arrays = type(model), Arrays()
        self.numbers: dict[str, Mapping[str, Any]] = {}  # the attributes of each module

    def apply(self, arrays: Arrays, call: Call, images: Any, key: Any) -> Any:
        raise NotImplementedError


class Linen(Library):
    def __init__(self, model: Any) -> None:
        module, variables = model if isinstance(model, tuple) else model.unbind() if model.scope else (model, {})
        super().__init__(module)
        self.module, self.paths = module, dict[str, tuple[str, ...]]()
        self.numbers = {"": vars(module)}
        self.take(variables if PARAMS in variables or not variables else {PARAMS: variables})

    def take(self, variables: Mapping[str, Any]) -> Arrays:
        from flax import linen, traverse_util

        flat = traverse_util.flatten_dict(linen.meta.unbox(dict(variables)))
        flat = {path: one for path, one in flat.items() if hasattr(one, "dtype")}
        self.paths = {".".join(path[path[0] == PARAMS :]): path for path in flat}
        self.trainable = frozenset(name for name, path in self.paths.items() if path[0] == PARAMS)
        self.arrays = dict(zip(self.paths, flat.values(), strict=True))
        return self.arrays

    def init(self, call: Call, images: Any, key: Any) -> Arrays:
        from flax import linen

        run = linen.init(lambda bound: call(bound, images, key), self.module)
        return self.take(run(self._streams(key)))

    def apply(self, arrays: Arrays, call: Call, images: Any, key: Any) -> Any:
        from flax import linen, traverse_util

        def intercepted(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
                object.__setattr__(context.module, "use_running_average", True)
                args, kwargs = args[:1], {key: one for key, one in kwargs.items() if key != "use_running_average"}
            with scope(".".join(context.module.path)):
                return method(*args, **kwargs)

        variables = traverse_util.unflatten_dict({self.paths[name]: one for name, one in arrays.items()})
        with linen.intercept_methods(intercepted):
            return linen.apply(lambda bound: call(bound, images, key), self.module)(variables, rngs=self._streams(key))

    def _streams(self, key: Any) -> dict[str, Any]:
        """linen falls back on `params` for a stream of any other name."""
        return dict(zip((PARAMS, "dropout"), jax.random.split(key), strict=True))


class Nnx(Library):
    def __init__(self, model: Any) -> None:
        from flax import nnx

        super().__init__(model)
        self.graph, state = nnx.split(model)
        leaves, self.tree = jax.tree_util.tree_flatten_with_path(state)
        kinds = {".".join(map(str, path)): type(one) for path, one in nnx.to_flat_state(state)}
        names = [_dotted(path) for path, _ in leaves]
        self.names = [name if name in kinds else name.rpartition(".")[0] for name in names]
        held = dict(zip(self.names, (leaf for _, leaf in leaves), strict=True))
        self.streams = {name: jax.typeof(one) for name, one in held.items() if issubclass(kinds[name], nnx.RngState)}
        self.arrays = {name: one for name, one in held.items() if name not in self.streams}
        self.trainable = frozenset(name for name in self.arrays if issubclass(kinds[name], nnx.Param))
        self.numbers = {path: _numbers(module) for path, module in self._modules(model).items()}

    def apply(self, arrays: Arrays, call: Call, images: Any, key: Any) -> Any:
        from flax import nnx

        streams = {
            name: _stream(like, jax.random.fold_in(key, n)) for n, (name, like) in enumerate(self.streams.items())
        }
        model = nnx.merge(self.graph, self.tree.unflatten([(arrays | streams)[name] for name in self.names]))
        model.train() if call.training else model.eval()
        for norm in (one for one in self._modules(model).values() if isinstance(one, nnx.BatchNorm)):
            norm.use_running_average = True
        with scoped_calls(self._modules(model)):
            return call(model, images, key)

    def _modules(self, model: Any) -> dict[str, Any]:
        from flax import nnx

        found = nnx.iter_graph(model)
        return {".".join(map(str, path)): one for path, one in found if isinstance(one, nnx.Module)}


class Equinox(Library):
    takes_one_image = True

    def __init__(self, model: Any) -> None:
        import equinox

        super().__init__(model)
        arrays, self.static = equinox.partition(model, equinox.is_array)
        leaves, self.tree = jax.tree_util.tree_flatten_with_path(arrays)
        self.arrays = {_dotted(path): one for path, one in leaves}
        self.names = list(self.arrays)
        self.trainable = frozenset(name for name, one in self.arrays.items() if equinox.is_inexact_array(one))
        self.numbers = {path: _numbers(module) for path, module in self._modules("", model)}

    def rebuilt(self, arrays: Arrays) -> Any:
        import equinox

        return equinox.combine(self.tree.unflatten([arrays[name] for name in self.names]), self.static)

    def apply(self, arrays: Arrays, call: Call, images: Any, key: Any) -> Any:
        import equinox

        model = equinox.nn.inference_mode(self.rebuilt(arrays), not call.training)
        with scoped_calls(dict(self._modules("", model))):
            return call(model, images, key)

    def _modules(self, path: str, module: Any) -> Iterator[tuple[str, Any]]:
        import equinox

        def is_inner(one: Any) -> bool:
            return isinstance(one, equinox.Module) and one is not module

        yield path, module
        for keys, one in jax.tree_util.tree_flatten_with_path(module, is_inner)[0]:
            yield from self._modules(f"{path}.{_dotted(keys)}".lstrip("."), one) if is_inner(one) else ()


def library_of(model: Any) -> Library:
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(model, nnx.Module):
        return Nnx(model)
    return Equinox(model) if equinox and isinstance(model, equinox.Module) else Linen(model)


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _numbers(module: Any) -> dict[str, Any]:
    return {name: one for name, one in vars(module).items() if isinstance(one, int | float | tuple)}


def _stream(like: Any, key: Any) -> Any:
    """The key or the count of one of nnx's streams."""
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(key, like.shape) if like.shape else key
    return np.zeros(like.shape, like.dtype)
