"""Find the model among the classes of a module, by how they use each other and what they do."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.signatures import names_in
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.arguments.vocabulary import Role
from vitspec.implementations.running.observation import run

_ATTENTION = {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "matmul", "bmm", "einsum"}
_FACTORY = re.compile("make|build|create|get|vit|deit|model|net|transformer")
_SCRIPT = re.compile("^_|train|fit|test|eval|load|run|main|save|export|predict|infer|demo")

Calibrate = Callable[[Any], Calibration]


class _Ambiguous(VitspecError):
    """Several models fit."""


def outermost(module: ModuleType, impl: str, calibrate: Calibrate, settings: Settings) -> tuple[Any, Calibration]:
    """A class if one can be built; otherwise the module's one factory."""
    try:
        return _outermost_class(module, impl, calibrate, settings)
    except _Ambiguous:
        raise
    except VitspecError:
        built = {}
        for name, factory in _factories(module).items():
            with suppress(VitspecError):
                built[name] = calibrate(factory)
        fitting = [name for name, each in built.items() if _is_transformer(each.trial, settings)]
        if not fitting:
            raise
    if len(fitting) > 1:
        raise _several(impl, fitting)
    return vars(module)[fitting[0]], built[fitting[0]]


def _several(impl: str, names: list[str]) -> VitspecError:
    return _Ambiguous(f"{impl} has several models: {', '.join(names)}. Name one, as in --impl {impl}:{names[0]}.")


def _factories(module: ModuleType) -> dict[str, Any]:
    """Only functions that are named like one are called, since others may train or download."""
    return {
        name: each
        for name, each in vars(module).items()
        if inspect.isfunction(each) and _defined_in(each, module) and any(map(_is_model_class, _mentions(each)))
        if _FACTORY.search(name.lower()) and not _SCRIPT.search(name.lower())
    }


def _outermost_class(
    module: ModuleType, impl: str, calibrate: Calibrate, settings: Settings
) -> tuple[Any, Calibration]:
    candidates = _candidates(module)
    if not candidates:
        functions = [name for name, each in vars(module).items() if _defined_in(each, module) and name[0] != "_"]
        example = functions[0] if functions else "NAME"
        raise VitspecError(
            f"{impl} defines no torch.nn.Module class. Name the module that does, or a factory or a built model, as "
            f"in {impl}:{example}."
        )
    parts = {name: set(_parts(each)) for name, each in candidates.items()}
    roots = [name for name, each in candidates.items() if not any(each in parts[other] for other in parts)]
    roots = roots or list(candidates)
    if len(roots) == 1:
        return candidates[roots[0]], calibrate(candidates[roots[0]])

    built, errors = {}, {}
    for name in roots:
        try:
            built[name] = calibrate(candidates[name])
        except VitspecError as error:
            errors[name] = error
    inner = {type(part) for each in built.values() for part in list(each.trial.made.model.modules())[1:]}
    built = {name: each for name, each in built.items() if candidates[name] not in inner}
    fitting = [name for name, each in built.items() if _is_transformer(each.trial, settings)]
    if not fitting:
        # The class with the most parts is the one whose trouble the user needs to hear of.
        largest = max(roots, key=lambda name: len(parts[name]))
        if largest in errors and parts[largest]:
            raise errors[largest]
        fitting = list(built)
    if len(fitting) == 1:
        chosen = built[fitting[0]]
        notes = [f"{name} could not be built, so {fitting[0]} was chosen." for name in errors if parts[name]]
        return candidates[fitting[0]], replace(chosen, notes=(*chosen.notes, *notes))
    if fitting:
        raise _several(impl, fitting)
    names = ", ".join(roots)
    raise VitspecError(f"{impl} has no class that takes images ({names}). Name one, as in --impl {impl}:{roots[0]}.")


def _defined_in(value: Any, module: ModuleType) -> bool:
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__


def _is_model_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module) and not value.__module__.startswith("torch.")


def _candidates(module: ModuleType) -> dict[str, Any]:
    """The classes that a module defines; failing those its built models, or else the classes that it exports."""
    members = dict(vars(module))
    classes = {name: each for name, each in members.items() if _is_model_class(each)}
    found: dict[str, Any] = {name: each for name, each in classes.items() if _defined_in(each, module)}
    found = found or {name: each for name, each in members.items() if isinstance(each, nn.Module)} or classes
    if not found:  # a lazy package
        exported = {name: getattr(module, name, None) for name in members.get("__all__", ()) if name[0].isupper()}
        found = {name: each for name, each in exported.items() if _is_model_class(each)}
    found = {name: each for name, each in found.items() if each.forward is not nn.Module.forward}
    found = {name: each for name, each in found.items() if not name.startswith("_")} or found
    first_names = {each: name for name, each in reversed(found.items())}
    return {name: each for name, each in found.items() if first_names[each] == name}


def _parts(model: Any) -> Iterator[Any]:
    """The classes that a class's code mentions, directly or through other classes and functions."""
    if isinstance(model, nn.Module):
        yield from list(model.modules())[1:]
        return
    seen, waiting = set(model.__mro__), list(model.__mro__)
    while waiting:
        for mentioned in _mentions(waiting.pop()):
            if mentioned not in seen:
                seen.add(mentioned)
                waiting.append(mentioned)
                if inspect.isclass(mentioned):
                    yield mentioned


def _mentions(owner: Any) -> Iterator[Any]:
    if inspect.isclass(owner) and not _is_model_class(owner):
        return
    members = vars(owner).values() if inspect.isclass(owner) else [owner]
    for function in (inspect.unwrap(each) for each in members if inspect.isfunction(each)):
        if inspect.isfunction(function):
            named = [function.__globals__.get(name) for name in names_in(function.__code__)]
            for each in (*named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
                if _is_model_class(each) or (inspect.isfunction(each) and each.__module__ == owner.__module__):
                    yield each


class _Watcher(TorchFunctionMode):
    attends = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.attends |= getattr(func, "__name__", "").strip("_") in _ATTENTION
        return func(*args, **(kwargs or {}))


def _is_transformer(trial: Trial, settings: Settings) -> bool:
    """Tells a whole model from a spare layer or a baseline that also happens to take images."""
    if not trial.runs:
        return trial.plan.has({Role.DEPTH})
    shape = trial.plan.input_shape(trial.size)
    if isinstance(trial.outcome, list) and trial.outcome[:1] == [(2, *shape)]:
        return False
    with _Watcher() as watcher:
        run(trial.made.model, shape, settings)
    return watcher.attends
