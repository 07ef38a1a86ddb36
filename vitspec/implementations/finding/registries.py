"""The `timm:`, `torchvision:` and `hf:` forms of `--impl`. Only this and names.py know a library by name."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from vitspec.compat import config_base, dtype_keyword
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line, suggestion
from vitspec.implementations.arguments.introspection import of_callable, towers_of
from vitspec.implementations.arguments.signature import REQUIRED, ArgumentSlot, ConstructorSignature
from vitspec.implementations.finding.names import is_timm_pattern, library, repository_of, timm_matches
from vitspec.implementations.finding.repositories import Repository, in_folder_or_on_hub
from vitspec.implementations.running.remote_code import remote_code_refused, without_code
from vitspec.naming import some
from vitspec.running.guard import guarded
from vitspec.workers.child import unhurried

_DEPTH_ENTRIES = ("out_features", "out_indices", "stage_names")  # of a hub's config; they name the last block
_LABEL_ENTRIES = ("id2label", "label2id")  # they name each class
_WIDTHS = ("embed_dim", "num_heads")


@dataclass(frozen=True)
class Entry:
    """A model that a library knows by name."""

    signature: ConstructorSignature
    kind: type  # the model's class
    repository: Repository | None = None  # if it has published weights
    caveats: tuple[str, ...] = ()  # how the model differs from what its repository describes


def look_up(impl: str, settings: Settings) -> Entry | None:
    """Find a model in the registry that `impl` begins with. Return None if it begins with none."""
    registry, colon, name = impl.partition(":")
    finders = {"timm": _timm_entry, "torchvision": _torchvision_entry, "hf": _transformers_entry}
    if not colon or registry not in finders:
        return None
    with unhurried(f"looking up {impl}", importing=True):
        return finders[registry](name, settings)


def _registered_in_timm(name: str) -> str:
    """Return the one architecture, with or without a tag, that a name or a pattern stands for."""
    timm = library("timm")
    if is_timm_pattern(name):
        matches = timm_matches(name)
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


def _timm_entry(name: str, settings: Settings) -> Entry:
    """Describe a call of `timm.create_model`, whose arguments default to what the named model is built with."""
    timm = library("timm")
    repository = repository_of(f"timm:{name}")
    if repository is None:
        name = _registered_in_timm(name)
        create = partial(timm.create_model, name)
    else:
        _check_saved_by_timm(name, repository)
        # The model is built many times, and timm would ask the Hub for its config each time.
        create = partial(timm.create_model, f"local-dir:{repository.config_path().parent.absolute()}")
    model, arguments = _sketch(create, f"timm:{name}", settings)
    members = _timm_arguments(model, arguments)
    return Entry(
        ConstructorSignature(f"timm.create_model({name!r}, ", create, members, open=True), type(model), repository
    )


def _check_saved_by_timm(name: str, repository: Repository) -> None:
    timm = library("timm")
    architecture = repository.config().get("architecture")
    if not isinstance(architecture, str):
        raise VitspecError(
            f"The config of timm:{name} has no `architecture`, so timm did not save it. For a model of "
            f"transformers, write hf:{name.partition(':')[2]}."
        )
    if not timm.is_model(architecture):
        raise VitspecError(f"timm:{name} is a {architecture}, which timm {timm.__version__} lacks. Upgrade timm.")


def _timm_arguments(model: Any, received: dict[str, Any]) -> dict[str, ArgumentSlot]:
    """Return the arguments of a timm model's class that may be changed, with the values it received as defaults."""
    if isinstance(received.get("embed_dim"), list) and isinstance(getattr(model, "embed_dim", None), int):
        # The constructor had already made a list of it, one for each stage.
        received = received | {"embed_dim": model.embed_dim}
    slots = {key: slot for key, slot in of_callable(type(model)).members.items() if isinstance(slot, ArgumentSlot)}
    # The model was built without an argument that the supposed taker of its **kwargs needs, so they do not go there.
    if any(slot.default is REQUIRED and not slot.named and key not in received for key, slot in slots.items()):
        slots = {key: slot for key, slot in slots.items() if slot.named}
    fixed = _fixed_by_stem(getattr(model, "patch_embed", None))
    arguments = {}
    for key, slot in slots.items():
        if key not in fixed:
            arguments[key] = ArgumentSlot(received.get(key, slot.default), slot.annotation)
    return arguments


def _fixed_by_stem(embedding: Any) -> tuple[str, ...]:
    """Return the arguments that a convolutional stem of timm's is made for, and that cannot be changed.

    Such a stem is made for one patch size and, unless a projection follows it, for one width.
    """
    if not hasattr(embedding, "backbone"):
        return ()
    if hasattr(getattr(embedding, "proj", None), "weight"):
        return ("patch_size",)
    return ("patch_size", *_WIDTHS)


def _torchvision_entry(name: str, settings: Settings) -> Entry:
    models = library("torchvision").models
    if name.lower() not in models.list_models():
        advice = suggestion(name, models.list_models()) or " `torchvision.models.list_models()` gives the names."
        raise VitspecError(f"torchvision has no model named {name!r}.{advice}")
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        builder = partial(builder, weights_backbone=None)  # which would otherwise be downloaded
    model, arguments = _sketch(builder, f"torchvision:{name}", settings)
    if not isinstance(model, models.VisionTransformer):
        return Entry(ConstructorSignature(f"{name}(", builder, {}, open=True), type(model))
    # Its builders fix the sizes, so the class is called with what they pass to it.
    own = {key: arguments[key] for key in of_callable(type(model)).members}
    return Entry(of_callable(partial(models.VisionTransformer, **own)), type(model))


def _sketch(create: Callable[[], Any], impl: str, settings: Settings) -> tuple[Any, dict[str, Any]]:
    """Build a model without storage, and return it with the arguments that its constructor received.

    A library's factory keeps those to itself. So they are read from the constructor's frame, at the moment when it sets
    its first submodule.
    """
    received: dict[int, dict[str, Any]] = {}

    def note(module: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if id(module) not in received:
            # These locals include `self`, which keeps the id from being reused.
            received[id(module)] = _constructors_locals(module, sys._getframe(1))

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


def _constructors_locals(module: object, frame: FrameType | None) -> dict[str, Any]:
    """Return the variables of the module's running constructors. A base class's come before those of a subclass."""
    variables = {"self": module}
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            if frame.f_locals.get("self") is module:
                for name, value in frame.f_locals.items():
                    variables.setdefault(name, value)
        elif len(variables) > 1:  # this is the constructors' caller
            break
        frame = frame.f_back
    return variables


def _transformers_entry(name: str, settings: Settings) -> Entry:
    """Describe the class of transformers that a repository's config names. The repository's own code is never run."""
    transformers = library("transformers")
    repository = in_folder_or_on_hub(f"hf:{name}", name)
    saved, removed = without_code(_saved_config(name, repository))
    saved, quantisation = _without_quantisation(saved)
    architectures = saved.get("architectures") or []
    kind = getattr(transformers, architectures[0], None) if architectures else None
    if kind is None:
        raise VitspecError(
            f"hf:{name} names no class of transformers in config.architectures ({architectures}), and a repository's "
            "own code is never run. Give the class itself as --impl, with --vit-arg config=config.json."
        )
    signature = of_callable(kind)
    config = signature.members["config"]
    assert isinstance(config, ConstructorSignature)
    config = _starting_from_saved(config, kind.config_class, saved, name, repository)

    caveats = _caveats(repository.impl, kind, removed)
    repository = replace(repository, weights_file=saved.get("transformers_weights"))
    if quantisation:
        caveats.append(f"hf:{name} has a `quantization_config`. What was judged is the model before it is quantised.")
        why = f"they are quantised ({quantisation}), and vitspec reads no such scheme. Save them dequantised."
        repository = replace(repository, why_no_weights=why)
    return Entry(signature.having(("config",), config), kind, repository, tuple(caveats))


def _saved_config(name: str, repository: Repository) -> dict[str, Any]:
    """Return the entries of a repository's config, as transformers reads them."""
    entries = repository.config()
    if "architecture" in entries and "architectures" not in entries:
        source = "local-dir" if isinstance(repository.place, Path) else "hf-hub"
        raise VitspecError(f"hf:{name} was saved by timm. Write timm:{source}:{name}.")
    at_revision = {"revision": repository.revision} if repository.revision else {}
    try:
        saved, _ = config_base(library("transformers")).get_config_dict(str(repository.place), **at_revision)
    except (OSError, ValueError) as error:
        raise VitspecError(f"Cannot read the config of hf:{name}: {one_line(error)}") from None
    return saved


def _starting_from_saved(
    config: ConstructorSignature, config_class: Any, saved: dict[str, Any], name: str, repository: Repository
) -> ConstructorSignature:
    """Make the signature of a config class start from the saved entries, in place of the class's defaults."""
    try:
        with remote_code_refused():
            saved_config = config_class(**saved)
    except Exception as error:  # each config class checks its entries in its own way
        raise VitspecError(f"{config_class.__name__} refuses the config of hf:{name}: {one_line(error)}") from None

    def configure(**changes: Any) -> Any:
        stale: list[str] = []
        if "num_hidden_layers" in changes:
            stale += _DEPTH_ENTRIES
        if "num_labels" in changes:
            stale += _LABEL_ENTRIES
        entries = {key: value for key, value in saved.items() if key not in stale}
        return config_class(**(entries | changes))

    members = {}
    for key in (*config.members, *saved, "attn_implementation"):
        members[key] = ArgumentSlot(getattr(saved_config, key, None), stray=key not in config.members)
    source = name if isinstance(repository.place, Path) else repository.place
    opening = f"AutoConfig.from_pretrained({source!r}, "
    if repository.revision:
        opening += f"revision={repository.revision!r}, "
    return replace(config, opening=opening, make=configure, members={**members, **towers_of(saved_config)})


def _without_quantisation(saved: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return a config without its quantiser, which may fetch kernels, and the name of that quantiser."""
    kept = {}
    method = None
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
    """Return what to say of the entries of a config that name code, none of which was run."""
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
    """Return the files that `save_pretrained` writes, the config last, once `from_pretrained` has read them back."""
    state = model.state_dict()
    kind = type(model)
    parameters = inspect.signature(kind).parameters
    own = {key: value for key, value in arguments.items() if key in parameters and key != "config"}
    widest = torch.float64 if model.dtype is torch.float64 else torch.float32
    precision = {dtype_keyword(library("transformers")): widest}
    with TemporaryDirectory(prefix="vitspec-") as folder:
        try:
            model.save_pretrained(folder, max_shard_size="1000GB")
            with remote_code_refused():
                opened, report = kind.from_pretrained(folder, output_loading_info=True, **precision, **own)
        except Exception as error:  # safetensors, the disk and the config each raise their own kinds
            raise VitspecError(f"transformers cannot save {kind.__name__} and open it: {one_line(error)}") from None
        read_back = opened.state_dict()
        wrong = {*report["missing_keys"], *report["unexpected_keys"]}
        for key, tensor in state.items():
            if key not in read_back or not read_back[key].equal(tensor.to(read_back[key].dtype)):
                wrong.add(key)
        if wrong:
            raise VitspecError(
                f"from_pretrained does not give back what was saved of {kind.__name__}: {some(sorted(wrong))}. "
                "Nothing was written. Name a .safetensors file instead."
            )
        paths = sorted(Path(folder).iterdir(), key=lambda path: path.suffix == ".json")
        return {path.name: path.read_bytes() for path in paths if path.name != "generation_config.json"}
