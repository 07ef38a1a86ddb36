"""Tell which framework a class, a model or a file belongs to, without importing any."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.compat import check_jax
from vitspec.errors import VitspecError, suggestion
from vitspec.frameworks.keras.backend import keras_on_torch
from vitspec.frameworks.translation import BuildOrder, translation_of

# The extra that brings each package. A framework's folder has the name of its extra.
EXTRAS = {"onnx": "onnx", "onnxruntime": "onnx", "keras": "keras", "jax": "jax", "flax": "jax", "equinox": "jax"}
# The framework of each base class of models, by the module and the name of that class.
_BASES = {
    ("flax.linen", "Module"): "jax",
    ("flax.nnx", "Module"): "jax",
    ("equinox", "Module"): "jax",
    ("keras", "Layer"): "keras",
    ("vitspec.frameworks.onnx.reading", "OnnxFile"): "onnx",
}
# By a file's suffix: its framework, and the module of that framework's folder whose `read` opens it.
_FILES = {".onnx": ("onnx", "reading"), ".keras": ("keras", "model")}
# The names under which JAX's libraries take a random key.
KEYS = ("key", "rng", "rngs", "prng", "prng_key", "rng_key", "random_key")


@dataclass(frozen=True)
class Given:
    """Stands for the constructor of a model that is built already."""

    model: Any

    def __call__(self) -> Any:
        return self.model


def framework_of(kind: Any) -> str | None:
    """Return the framework of a foreign model's class, or None for anything else."""
    if not inspect.isclass(kind):
        return None
    for (module, name), framework in _BASES.items():
        base = getattr(sys.modules.get(module), name, None)
        if base and issubclass(kind, base):
            return framework
    return None


def is_model_kind(kind: Any) -> bool:
    """Return whether this is a class of models in any framework, torch included."""
    return inspect.isclass(kind) and (issubclass(kind, nn.Module) or framework_of(kind) is not None)


def is_model(model: Any) -> bool:
    return is_model_kind(kind_of(model))


def is_foreign(model: Any) -> bool:
    return framework_of(kind_of(model)) is not None


def kind_of(model: Any) -> type:
    """Return a model's class. A linen module may come in a pair with its variables."""
    if isinstance(model, tuple) and len(model) == 2:
        module, variables = model
        if isinstance(variables, Mapping) and hasattr(module, "apply") and framework_of(type(module)):
            return type(module)
    return type(model)


def name_of(target: object) -> str:
    """Return the name of a model, whether it was named in a string or handed over as an object."""
    if isinstance(target, str):
        return target
    return getattr(target, "__name__", kind_of(target).__name__)


def is_a_frameworks_own(kind: Any) -> bool:
    """Return whether a class or function comes from Flax, Keras or the like, and not from the user."""
    return _top_package(kind.__module__) in EXTRAS


def install_command(package: str) -> str | None:
    """Return the command that installs a package, if one of vitspec's extras brings it."""
    extra = EXTRAS.get(_top_package(package))
    if extra is None:
        return None
    return f"pip install 'vitspec[{extra}]'"


def is_model_file(name: str) -> bool:
    """Return whether a name is that of a saved model. A dotted module name, such as torch.onnx, may end like one."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _FILES:
        return False
    return path.is_file() or not _is_package(_top_package(name))


def open_file(name: str) -> Any:
    """Read a saved model with its framework."""
    path = Path(name).expanduser()
    if not path.is_file():
        neighbours = [neighbour.name for neighbour in path.parent.glob(f"*{path.suffix}")]
        hint = suggestion(path.name, neighbours) or f" Paths start from {Path.cwd()}."
        raise VitspecError(f"There is no file {name}.{hint}")
    framework, reader = _FILES[path.suffix.lower()]
    for package, extra in EXTRAS.items():
        if extra == framework and not find_spec(package):
            raise VitspecError(f"{name} needs {package}, which is not installed. Run: {install_command(package)}")
    return import_module(f"vitspec.frameworks.{framework}.{reader}").read(path)


def untranslated_model(name: str, arguments: Mapping[str, Any]) -> Any:
    """Return a module that gives the outputs of an ONNX file by its own runtime, or None for any other name."""
    if not is_model_file(name) or Path(name).suffix.lower() != ".onnx":
        return None
    file = open_file(name)
    return import_module("vitspec.frameworks.onnx.runtime").NativeModel(file, arguments)


def key_arguments(make: Any) -> list[str]:
    """Return the arguments of a JAX constructor or factory that take a random key, which vitspec supplies."""
    target = make.func if isinstance(make, partial) else make
    if not _is_written_in_jax(target):
        return []
    if inspect.isclass(target):
        target = target.__init__
    bound = getattr(make, "keywords", ())
    return [name for name in inspect.signature(target).parameters if name in KEYS and name not in bound]


def build(make: Any, assemble: Callable[..., Any], order: BuildOrder) -> Any:
    """Build a model, and return it as a torch module. What is no foreign model is returned as it is.

    `assemble` calls `make` with its arguments, and with any random keys that it is given by name.
    """
    keys = key_arguments(make)
    if keys:
        return _model_module("jax").with_keys(assemble, keys, order)
    with keras_on_torch():
        model = assemble()
    framework = framework_of(kind_of(model))
    if framework is None:
        return model
    order = replace(order, is_given=isinstance(make, Given))
    return translation_of(_model_module(framework).source_of(model, order))


def _model_module(framework: str) -> Any:
    """Import the model.py of a framework's folder, and with it the framework."""
    if framework == "jax":
        check_jax()
    return import_module(f"vitspec.frameworks.{framework}.model")


def _is_written_in_jax(target: Any) -> bool:
    """Return whether this is a JAX model's class, or a function whose module uses JAX."""
    if not inspect.isfunction(target):
        return framework_of(target) == "jax"
    return any(map(_comes_from_jax, list(target.__globals__.values())))


def _comes_from_jax(value: Any) -> bool:
    if isinstance(value, ModuleType):
        module = vars(value).get("__name__", "")
    elif framework_of(value) == "jax":
        return True
    elif inspect.isclass(value) or inspect.isfunction(value):
        module = value.__module__ or ""
    else:
        return False
    return EXTRAS.get(_top_package(module)) == "jax"


def _top_package(module: str) -> str:
    return module.partition(".")[0]


def _is_package(name: str) -> bool:
    if not name.isidentifier():
        return False
    if name in sys.modules:
        return True
    spec = find_spec(name)
    if spec and spec.submodule_search_locations:
        return True
    return Path(name).is_dir() or Path("src", name).is_dir()
