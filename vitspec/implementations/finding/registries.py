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
from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Slot
from vitspec.implementations.finding.repositories import Repository, in_folder, in_folder_or_on_hub, on_hub
from vitspec.implementations.running.remote_code import remote_code_refused, without_code
from vitspec.naming import some
from vitspec.workers.preloading import shelving

if TYPE_CHECKING:
    from torch import nn

_DEPTH_ENTRIES = ("out_features", "out_indices", "stage_names")  # of a hub's config; they name the last block
_WIDTHS = ("embed_dim", "num_heads")
_TIMM_SOURCES = {"hf-hub": on_hub, "hf_hub": on_hub, "local-dir": in_folder}  # as timm.create_model spells them


@dataclass(frozen=True)
class Entry:
    blueprint: Blueprint
    kind: type  # the model's class
    repository: Repository | None = None  # if it has published weights
    caveats: tuple[str, ...] = ()  # how the model differs from what its repository describes


def expand(impl: str) -> list[str]:
    """The names that a wildcard matches, among timm's models or among files; anything else as it is."""
    registry, colon, pattern = impl.partition(":")
    if "*" in registry and not os.path.exists(registry):  # as pyproject.toml has it, where no shell expands it
        if not (files := sorted(filter(os.path.isfile, glob(registry, recursive=True)))):
            raise VitspecError(f"No file matches {registry}. Paths start from {os.getcwd()}.")
        return [f"{Path(file).as_posix()}{colon}{pattern}" for file in files]
    if registry != "timm" or not _is_timm_pattern(pattern):
        return [impl]
    with shelving():
        return [f"timm:{name}" for name in _timm_matches(pattern)]


def repository_of(impl: str) -> Repository | None:
    """The folder or the Hub's repository that an implementation's name points to, if any. Nothing is fetched."""
    registry, _, name = impl.partition(":")
    source, _, place = name.partition(":")
    if registry == "timm" and source in _TIMM_SOURCES:
        return _TIMM_SOURCES[source](impl, place)
    return in_folder_or_on_hub(impl, name) if impl.startswith("hf:") else None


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


def _is_timm_pattern(name: str) -> bool:
    """After a source, as in `local-dir:runs/[old]`, those characters are part of a path."""
    return ":" not in name and not set("*?[").isdisjoint(name)


def _timm_matches(pattern: str) -> list[str]:
    """Architectures or, if the pattern has a dot, architectures with the tags of their weights."""
    has_tag = "." in pattern
    names: list[str] = _library("timm").list_models(pattern, include_tags=has_tag)
    if not names:
        call = "timm.list_models(include_tags=True)" if has_tag else "timm.list_models()"
        raise VitspecError(f"No timm model matches {pattern!r}. `{call}` gives the names.")
    return names


def _registered_in_timm(name: str) -> str:
    """The one architecture, with or without a tag, that a name or a pattern stands for."""
    timm = _library("timm")
    if _is_timm_pattern(name):
        matches = _timm_matches(name)
        if len(matches) > 1:
            raise VitspecError(
                f"timm:{name} matches {len(matches)} models, and one is needed here: {some(matches)}. Name one of them."
            )
        return matches[0]
    architecture, _, tag = name.partition(".")
    if "/" in name:
        raise VitspecError(
            f"timm has no model named {name!r}. Write timm:hf-hub:OWNER/MODEL for the Hub, or timm:local-dir:FOLDER."
        )
    if not timm.is_model(name):
        advice = suggestion(architecture, timm.list_models()) or " `timm.list_models()` gives the names."
        raise VitspecError(f"timm has no model named {name!r}.{advice}")
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if tag and tagged and name not in tagged:
        raise VitspecError(f"timm has no tag {tag!r} for {architecture}. It has {some(tagged, most=8)}.")
    return name


def _timm(name: str, settings: Settings) -> Entry:
    from vitspec.implementations.arguments.signatures import of_callable

    timm, repository = _library("timm"), repository_of(f"timm:{name}")
    if repository is None:
        name = created = _registered_in_timm(name)
    else:
        architecture = repository.config().get("architecture")
        if not isinstance(architecture, str):
            raise VitspecError(
                f"The config of timm:{name} has no `architecture`, so timm did not save it. For a model of "
                f"transformers, write hf:{name.partition(':')[2]}."
            )
        if not timm.is_model(architecture):
            raise VitspecError(f"timm:{name} is a {architecture}, which timm {timm.__version__} lacks. Upgrade timm.")
        # The model is built many times, and timm would ask the Hub for its config each time.
        created = f"local-dir:{repository.config_path().parent.absolute()}"
    create: Callable[..., Any] = partial(timm.create_model, created)
    model, arguments = _sketch(create, f"timm:{name}", settings)
    held = _held_by_stem(getattr(model, "patch_embed", None))
    if isinstance(arguments.get("embed_dim"), list) and isinstance(getattr(model, "embed_dim", None), int):
        arguments["embed_dim"] = model.embed_dim  # the constructor had already made a list of it, one for each stage
    slots = {key: slot for key, slot in of_callable(type(model)).members.items() if isinstance(slot, Slot)}
    # The model was built without an argument that the supposed taker of its **kwargs needs, so they do not go there.
    if any(slot.default is REQUIRED and not slot.named and key not in arguments for key, slot in slots.items()):
        slots = {key: slot for key, slot in slots.items() if slot.named}
    members = {
        key: Slot(arguments.get(key, slot.default), slot.annotation) for key, slot in slots.items() if key not in held
    }
    return Entry(Blueprint(f"timm.create_model({name!r}, ", create, members, open=True), type(model), repository)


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
    except (RuntimeError, AssertionError, TypeError, ValueError, KeyError) as error:  # a saved config may hold anything
        raise VitspecError(f"{impl} could not be inspected: {one_line(error)}. Name its class or a factory.") from None
    return model, received.get(id(model), {})


def _hub(name: str, settings: Settings) -> Entry:
    from vitspec.implementations.arguments.signatures import of_callable, towers_of

    transformers, repository = _library("transformers"), in_folder_or_on_hub(f"hf:{name}", name)
    if "architecture" in (entries := repository.config()) and "architectures" not in entries:
        source = "local-dir" if isinstance(repository.place, Path) else "hf-hub"
        raise VitspecError(f"hf:{name} was saved by timm. Write timm:{source}:{name}.")
    at_revision = {"revision": repository.revision} if repository.revision else {}
    try:
        saved, _ = config_base(transformers).get_config_dict(str(repository.place), **at_revision)
    except (OSError, ValueError) as error:
        raise VitspecError(f"Cannot read the config of hf:{name}: {one_line(error)}") from None
    saved, removed = without_code(saved)
    saved, quantisation = _without_quantisation(saved)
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
    try:
        with remote_code_refused():
            own = kind.config_class(**saved)
    except Exception as error:  # each config class checks its entries in its own way
        raise VitspecError(f"{kind.config_class.__name__} refuses the config of hf:{name}: {one_line(error)}") from None

    def configure(**changes: Any) -> Any:
        stale = [*(_DEPTH_ENTRIES if "num_hidden_layers" in changes else ())]
        stale += ["id2label", "label2id"] if "num_labels" in changes else []
        return kind.config_class(**{key: value for key, value in saved.items() if key not in stale} | changes)

    keys = (*config.members, *saved, "attn_implementation")
    members = {key: Slot(getattr(own, key, None), stray=key not in config.members) for key in keys}
    source = name if isinstance(repository.place, Path) else repository.place
    revision = f"revision={repository.revision!r}, " if repository.revision else ""
    opening = f"AutoConfig.from_pretrained({source!r}, {revision}"
    config = replace(config, opening=opening, make=configure, members={**members, **towers_of(own)})
    caveats = _caveats(repository.impl, kind, removed)
    repository = replace(repository, weights_file=saved.get("transformers_weights"))
    if quantisation:
        caveats.append(f"hf:{name} has a `quantization_config`. What was judged is the model before it is quantised.")
        why = f"they are quantised ({quantisation}), and vitspec reads no such scheme. Save them dequantised."
        repository = replace(repository, why_no_weights=why)
    return Entry(blueprint.having(("config",), config), kind, repository, tuple(caveats))


def _without_quantisation(saved: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """A config without its quantiser, which may fetch kernels, and the name of that quantiser."""
    kept, method = {}, None
    for key, value in saved.items():
        if key == "quantization_config" and value:
            method = str(value.get("quant_method", key) if isinstance(value, Mapping) else value)
        elif isinstance(value, Mapping):
            kept[key], inner = _without_quantisation(value)
            method = method or inner
        else:
            kept[key] = value
    return kept, method


def _caveats(impl: str, kind: type, removed: Mapping[str, Any]) -> list[str]:
    """What to say of the entries of a config that name code, none of which was run."""
    caveats = []
    for path, value in removed.items():
        if not value:
            continue
        if "implementation" in path.rpartition(".")[2]:
            caveats.append(
                f"{impl} sets `{path}` to {value!r}, which may be a kernel from the Hub. It was neither fetched nor "
                "run: what was judged is transformers' default implementation."
            )
        else:
            named = ", ".join(map(str, value.values())) if isinstance(value, Mapping) else value
            caveats.append(
                f"{impl} names code of its own in `{path}` ({named}). That code was not run, and is not what was "
                f"judged: this is transformers' own {kind.__name__}, which may compute something else. To judge the "
                "repository's code, read it, and then name its file."
            )
    return caveats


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
            with remote_code_refused():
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
