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
from vitspec.frameworks.translation import Order, translation_of

# The extra that brings each package. A framework's folder has the name of its extra.
EXTRAS = {"onnx": "onnx", "onnxruntime": "onnx", "keras": "keras"} | dict.fromkeys(("jax", "flax", "equinox"), "jax")
_BASES = {
    ("flax.linen", "Module"): "jax",
    ("flax.nnx", "Module"): "jax",
    ("equinox", "Module"): "jax",
    ("keras", "Layer"): "keras",
    ("vitspec.frameworks.onnx.reading", "OnnxFile"): "onnx",
}
_FILES = {".onnx": "onnx", ".keras": "keras"}
KEYS = ("key", "rng", "rngs", "prng", "prng_key", "rng_key", "random_key")


@dataclass(frozen=True)
class Given:
    """Stands for the constructor of a model that is built already."""

    model: Any

    def __call__(self) -> Any:
        return self.model


def framework_of(kind: Any) -> str | None:
    """Of a model class."""
    for (module, name), framework in _BASES.items() if inspect.isclass(kind) else ():
        if (base := getattr(sys.modules.get(module), name, None)) and issubclass(kind, base):
            return framework
    return None


def is_model_kind(kind: Any) -> bool:
    """In any framework, torch included."""
    return inspect.isclass(kind) and (issubclass(kind, nn.Module) or framework_of(kind) is not None)


def is_model(model: Any) -> bool:
    return is_model_kind(kind_of(model))


def is_foreign(model: Any) -> bool:
    return framework_of(kind_of(model)) is not None


def kind_of(model: Any) -> type:
    """A linen module comes in a pair with its variables."""
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], Mapping)
    return type(model[0]) if is_pair and hasattr(model[0], "apply") and framework_of(type(model[0])) else type(model)


def name_of(target: object) -> str:
    """Of a model as it was named or handed over."""
    return target if isinstance(target, str) else getattr(target, "__name__", kind_of(target).__name__)


def is_a_frameworks_own(kind: Any) -> bool:
    return kind.__module__.partition(".")[0] in EXTRAS


def install_command(package: str) -> str | None:
    extra = EXTRAS.get(package.partition(".")[0])
    return extra and f"pip install 'vitspec[{extra}]'"


def is_model_file(name: str) -> bool:
    """A dotted module name may end like one."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _FILES:
        return False
    package = name.partition(".")[0]
    return path.is_file() or not (package.isidentifier() and _is_package(package))


def open_file(name: str) -> Any:
    path = Path(name).expanduser()
    if not path.is_file():
        near = suggestion(path.name, (each.name for each in path.parent.glob(f"*{path.suffix}")))
        raise VitspecError(f"There is no file {name}.{near or f' Paths start from {Path.cwd()}.'}")
    framework = _FILES[path.suffix.lower()]
    for package in (package for package, extra in EXTRAS.items() if extra == framework and not find_spec(package)):
        raise VitspecError(f"{name} needs {package}, which is not installed. Run: {install_command(package)}")
    return import_module(f"vitspec.frameworks.{framework}.reading").read(path)


def untranslated_model(name: str, arguments: Mapping[str, Any]) -> Any:
    """A module that gives the outputs of a file by its own runtime. None unless it is an ONNX file."""
    if not (is_model_file(name) and _FILES[Path(name).suffix.lower()] == "onnx"):
        return None
    return import_module("vitspec.frameworks.onnx.native").NativeModel(open_file(name), arguments)


def key_arguments(make: Any) -> list[str]:
    """Those of a JAX constructor or factory that take a random key, which vitspec supplies."""
    target = make.func if isinstance(make, partial) else make
    if inspect.isfunction(target):
        is_of_jax = any(EXTRAS.get(_package_of(one)) == "jax" for one in list(target.__globals__.values()))
    else:
        is_of_jax = framework_of(target) == "jax"
    if not is_of_jax:
        return []
    names = inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters
    return [name for name in names if name in KEYS and name not in getattr(make, "keywords", ())]


def build(make: Any, assemble: Callable[..., Any], order: Order) -> Any:
    """A torch module, if what `assemble` gives is a model at all. It takes any keys by name, and calls `make`."""
    if keys := key_arguments(make):
        return _folder("jax").with_keys(assemble, keys, order)
    with keras_on_torch():
        model = assemble()
    if framework := framework_of(kind_of(model)):
        return translation_of(_folder(framework).source_of(model, replace(order, is_given=isinstance(make, Given))))
    return model


def _folder(framework: str) -> Any:
    if framework == "jax":
        check_jax()
    return import_module(f"vitspec.frameworks.{framework}.model")


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return vars(value).get("__name__", "").partition(".")[0]
    if framework_of(value) == "jax":
        return "jax"
    return (value.__module__ or "").partition(".")[0] if inspect.isclass(value) or inspect.isfunction(value) else ""


def _is_package(name: str) -> bool:
    spec = None if name in sys.modules else find_spec(name)
    folders = (Path(name), Path("src", name))
    return name in sys.modules or bool(spec and spec.submodule_search_locations) or any(map(Path.is_dir, folders))
