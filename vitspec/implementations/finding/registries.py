"""The `timm:`, `torchvision:` and `hf:` forms of `--impl`: the only code that knows a library by name.

Torch is imported late here, because the plugin expands wildcards before it knows that anything will run.
"""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import TYPE_CHECKING, Any

from vitspec.compat import config_base, dtype_keyword
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line, suggestion
from vitspec.implementations.arguments.blueprint import Blueprint, Slot
from vitspec.naming import some
from vitspec.workers.preloading import shelving

if TYPE_CHECKING:
    from torch import nn

_DEPTH_ENTRIES = ("out_features", "out_indices", "stage_names")  # of a hub's config; they name the last block
_WIDTHS = ("embed_dim", "num_heads")


@dataclass(frozen=True)
class Entry:
    blueprint: Blueprint
    kind: type  # the model's class
    fetch: "Callable[[nn.Module], nn.Module] | None" = None


def expand(impl: str) -> list[str]:
    """The names that a wildcard matches, among timm's models or among files; anything else as it is."""
    registry, colon, pattern = impl.partition(":")
    if "*" in registry and not os.path.exists(registry):  # as pyproject.toml has it, where no shell expands it
        if not (files := sorted(filter(os.path.isfile, glob(registry, recursive=True)))):
            raise VitspecError(f"No file matches {registry}. Paths start from {os.getcwd()}.")
        return [f"{Path(file).as_posix()}{colon}{pattern}" for file in files]
    if registry != "timm" or not set("*?[").intersection(pattern):
        return [impl]
    with shelving():
        names = _library("timm").list_models(pattern)
    if not names:
        raise VitspecError(f"No timm model matches {pattern!r}. `timm.list_models()` gives the names.")
    return [f"timm:{name}" for name in names]


def look_up(impl: str, settings: Settings) -> Entry | None:
    """None if `impl` names no registry."""
    registry, colon, name = impl.partition(":")
    loader = {"timm": _timm, "torchvision": _torchvision, "hf": _hub}.get(registry)
    if not (loader and colon):
        return None
    from vitspec.workers.child import unhurried

    with unhurried(f"looking up {impl}", importing=True):
        return loader(name, settings)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise VitspecError(
            f"{name} cannot be imported ({one_line(error)}). Run: pip install 'vitspec[{name}]'"
        ) from None


def _timm(name: str, settings: Settings) -> Entry:
    from vitspec.implementations.arguments.signatures import of_callable

    timm = _library("timm")
    if not timm.is_model(name):
        advice = suggestion(name, timm.list_models()) or " `timm.list_models()` gives the names."
        raise VitspecError(f"timm has no model named {name!r}.{advice}")
    create: Callable[..., Any] = partial(timm.create_model, name)
    model, arguments = _sketch(create, f"timm:{name}", settings)
    held = _held_by_stem(getattr(model, "patch_embed", None))
    if isinstance(arguments.get("embed_dim"), list) and isinstance(getattr(model, "embed_dim", None), int):
        arguments["embed_dim"] = model.embed_dim  # the constructor had already made a list of it, one for each stage
    members = {
        key: Slot(arguments.get(key, slot.default), slot.annotation)
        for key, slot in of_callable(type(model)).members.items()
        if isinstance(slot, Slot) and key not in held
    }
    return Entry(Blueprint(f"timm.create_model({name!r}, ", create, members, open=True), type(model))


def _held_by_stem(embedding: Any) -> tuple[str, ...]:
    """timm's convolutional stems are made for one patch and, unless a projection follows them, for one width."""
    if not hasattr(embedding, "backbone"):
        return ()
    return ("patch_size",) if hasattr(getattr(embedding, "proj", None), "weight") else ("patch_size", *_WIDTHS)


def _torchvision(name: str, settings: Settings) -> Entry:
    from vitspec.implementations.arguments.signatures import of_callable

    models = _library("torchvision").models
    if name.lower() not in models.list_models():
        advice = suggestion(name, models.list_models()) or " `torchvision.models.list_models()` gives the names."
        raise VitspecError(f"torchvision has no model named {name!r}.{advice}")
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        builder = partial(builder, weights_backbone=None)  # which would otherwise be downloaded
    model, arguments = _sketch(builder, f"torchvision:{name}", settings)
    if not isinstance(model, models.VisionTransformer):
        return Entry(Blueprint(f"{name}(", builder, {}, open=True), type(model))
    # Its builders fix the sizes, so the class is called with what they pass to it.
    own = {key: arguments[key] for key in of_callable(type(model)).members}
    return Entry(of_callable(partial(models.VisionTransformer, **own)), type(model))


def _sketch(create: Callable[[], "nn.Module"], impl: str, settings: Settings) -> tuple["nn.Module", dict[str, Any]]:
    """A model without storage, and the arguments that its constructor received."""
    import torch
    from torch.nn.modules.module import register_module_module_registration_hook

    from vitspec.implementations.running.guard import guarded

    received: dict[int, dict[str, Any]] = {}

    def note(module: "nn.Module", name: str, child: "nn.Module | None") -> None:
        if id(module) not in received:
            # These locals include `self`, which keeps the id from being reused.
            received[id(module)] = arguments = {"self": module}
            frame: FrameType | None = sys._getframe(1)
            while frame and not (len(arguments) > 1 and frame.f_code.co_name != "__init__"):
                if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
                    arguments.update({**frame.f_locals, **arguments})
                frame = frame.f_back

    try:
        with (
            guarded(settings, f"building {impl}"),
            register_module_module_registration_hook(note),
            torch.device("meta"),
        ):
            model = create()
    except (RuntimeError, NotImplementedError) as error:
        raise VitspecError(f"{impl} could not be inspected: {one_line(error)}. Name its class or a factory.") from None
    return model, received.get(id(model), {})


def _hub(name: str, settings: Settings) -> Entry:
    from vitspec.implementations.arguments.signatures import of_callable, towers_of

    transformers = _library("transformers")
    if name.startswith((".", "/", "~")) and not (Path(name).expanduser() / "config.json").is_file():
        raise VitspecError(f"The folder {name} has no config.json. Give the folder that save_pretrained wrote.")
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        saved, _ = config_base(transformers).get_config_dict(name)
    except (OSError, ValueError) as error:
        raise VitspecError(
            f"Cannot read the config of hf:{name}: {one_line(error)} "
            "Check the name and the connection, or give a folder."
        ) from None
    architectures = saved.get("architectures") or []
    kind = getattr(transformers, architectures[0], None) if architectures else None
    if kind is None:
        raise VitspecError(
            f"hf:{name} names no class of transformers in config.architectures ({architectures}), and a repository's "
            "own code is never run. Give the class itself as --impl, with --vit-arg config=config.json."
        )
    blueprint = of_callable(kind)
    config = blueprint.members["config"]
    assert isinstance(config, Blueprint)
    own = kind.config_class(**saved)

    def configure(**changes: Any) -> Any:
        stale = [*(_DEPTH_ENTRIES if "num_hidden_layers" in changes else ())]
        stale += ["id2label", "label2id"] if "num_labels" in changes else []
        return kind.config_class(**{key: value for key, value in saved.items() if key not in stale} | changes)

    keys = (*config.members, *saved, "attn_implementation")
    members = {key: Slot(getattr(own, key, None), stray=key not in config.members) for key in keys}
    opening = f"AutoConfig.from_pretrained({name!r}, "
    config = replace(config, opening=opening, make=configure, members={**members, **towers_of(own)})
    return Entry(blueprint.having(("config",), config), kind, partial(_pretrained, name))


def _pretrained(name: str, like: "nn.Module") -> "nn.Module":
    import torch

    kind: Any = type(like)
    precision = {dtype_keyword(_library("transformers")): torch.float32}
    try:
        model, report = kind.from_pretrained(
            name, config=like.config, weights_only=True, output_loading_info=True, **precision
        )
    except Exception as error:  # safetensors, pickle and the hub each raise their own kinds
        raise VitspecError(
            f"Cannot load the weights of hf:{name}: {one_line(error)}. "
            "Check the connection, and that the files are whole."
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise VitspecError(f"The weights of hf:{name} lack {', '.join(missing[:5])}. They may be for another class.")
    return model


def pretrained_files(model: Any, arguments: Mapping[str, Any]) -> dict[str, bytes]:
    """What `save_pretrained` writes, the config last, once `from_pretrained` has given the same tensors back."""
    import torch

    state, kind = model.state_dict(), type(model)
    own = {key: value for key, value in arguments.items() if key in {*inspect.signature(kind).parameters} - {"config"}}
    widest = torch.float64 if model.dtype is torch.float64 else torch.float32
    precision = {dtype_keyword(_library("transformers")): widest}
    with TemporaryDirectory(prefix="vitspec-") as folder:
        try:
            model.save_pretrained(folder, max_shard_size="1000GB")
            opened, report = kind.from_pretrained(folder, output_loading_info=True, **precision, **own)
        except Exception as error:  # safetensors, the disk and the config each raise their own kinds
            raise VitspecError(f"transformers cannot save {kind.__name__} and open it: {one_line(error)}") from None
        back = opened.state_dict()
        changed = (key for key in state if key not in back or not back[key].equal(state[key].to(back[key].dtype)))
        if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"], *changed}):
            raise VitspecError(
                f"from_pretrained does not give back what was saved of {kind.__name__}: {some(wrong)}. "
                "Nothing was written. Name a .safetensors file instead."
            )
        paths = sorted(Path(folder).iterdir(), key=lambda path: path.suffix == ".json")
        return {path.name: path.read_bytes() for path in paths if path.name != "generation_config.json"}
