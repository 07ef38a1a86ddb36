"""Find the model among the classes of a module, by how they use each other and what they do."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import Misnamed, VitspecError
from vitspec.frameworks.registry import is_a_frameworks_own, is_foreign, is_model
from vitspec.frameworks.translation import Untranslated
from vitspec.guarding.watch import Stopped
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signatures import names_in
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.finding.mentions import is_model_class, mentions, parts, signs
from vitspec.implementations.finding.signs import is_factory_name
from vitspec.implementations.running.stages import attention_steps, steps_of

Calibrate = Callable[[Any, str], Calibration]  # of a member of the module, and its name


def outermost(module: ModuleType, impl: str, calibrate: Calibrate, settings: Settings) -> tuple[Any, Calibration]:
    """A class if one can be built; otherwise the module's one factory."""
    # A functional model has no class of its own, so the classes beside it are only its layers.
    if wired := _the_one(_wired(module), impl, calibrate, settings):
        return wired
    try:
        return _outermost_class(_classes_of(module, impl), impl, calibrate, settings)
    except (Misnamed, Untranslated):
        raise
    except VitspecError:
        if found := _the_one(_factories(module), impl, calibrate, settings):
            return found
        for name, factory in list(_wired(module).items())[-1:]:
            return factory, calibrate(factory, name)
        raise


def _the_one(
    candidates: dict[str, Any], impl: str, calibrate: Calibrate, settings: Settings
) -> tuple[Any, Calibration] | None:
    built, stops = {}, []
    for name, candidate in candidates.items():
        try:
            built[name] = calibrate(candidate, name)
        except Stopped as stop:
            stops.append(stop)
        except VitspecError:
            continue
    fitting = [name for name, each in built.items() if _is_transformer(each.trial, settings)]
    if len(fitting) > 1:
        raise _several(impl, fitting)
    if stops and not fitting:
        raise stops[0]
    return (candidates[fitting[0]], built[fitting[0]]) if fitting else None


def _wired(module: ModuleType) -> dict[str, Any]:
    """The factories that wire a model from an input; failing those, such models."""
    factories = {name: each for name, each in _factories(module).items() if "Input" in names_in(each.__code__)}
    classes = [each for each in vars(module).values() if is_model_class(each)] if factories else []
    called = {one for each in (*factories.values(), *classes) for one in mentions(each)}
    built = {name: each for name, each in vars(module).items() if is_foreign(each) and getattr(each, "inputs", None)}
    return {name: each for name, each in factories.items() if each not in called} or dict(list(built.items())[-1:])


def _several(impl: str, names: list[str]) -> VitspecError:
    return Misnamed(f"{impl} has several models: {', '.join(names)}. Name one, as in --impl {impl}:{names[0]}.")


def _factories(module: ModuleType) -> dict[str, Any]:
    """Only functions that are named like one are called, since others may train for hours."""
    return {
        name: each
        for name, each in vars(module).items()
        if inspect.isfunction(each) and _defined_in(each, module) and any(map(is_model_class, mentions(each)))
        if is_factory_name(name)
    }


def _classes_of(module: ModuleType, impl: str) -> dict[str, Any]:
    candidates = _candidates(module)
    if not candidates:
        functions = [name for name, each in vars(module).items() if _defined_in(each, module) and name[0] != "_"]
        example = functions[0] if functions else "NAME"
        raise VitspecError(
            f"{impl} defines no torch.nn.Module class, and none of Flax, Equinox or Keras. Name the module that does, "
            f"or a factory or a built model, as in {impl}:{example}."
        )
    return candidates


def _looks_like_a_vit(candidate: Any) -> bool:
    return inspect.isclass(candidate) and signs(candidate).is_a_vit


def _outermost_class(
    candidates: dict[str, Any], impl: str, calibrate: Calibrate, settings: Settings
) -> tuple[Any, Calibration]:
    tiers = _tiers(candidates)
    built: dict[str, Calibration] = {}
    errors: dict[str, VitspecError] = {}
    for tier in tiers:
        for name in tier:
            try:
                built[name] = calibrate(candidates[name], name)
            except VitspecError as error:
                errors[name] = error
        stopped = {name: error for name, error in errors.items() if isinstance(error, Stopped)}
        # A class that wraps the ViT or inherits from it, and fetches a teacher or a text model, must not hide the ViT.
        others = {name: each for name, each in candidates.items() if name not in stopped}
        if any(stop.connects for stop in stopped.values()) and any(map(_looks_like_a_vit, others.values())):
            found, calibration = _outermost_class(others, impl, calibrate, settings)
            notes = [f"{name} {stop.deed}, so it was not built. Name it to check it." for name, stop in stopped.items()]
            return found, replace(calibration, notes=(*calibration.notes, *notes))
        inner = {type(part) for each in built.values() for part in list(each.trial.made.whole.modules())[1:]}
        built = {
            name: each for name, each in built.items() if not any(candidates[name] is one for one in inner)
        } or built
        is_alone = sum(map(len, tiers)) == 1
        fitting = [name for name, each in built.items() if is_alone or _is_transformer(each.trial, settings)]
        if fitting or any(_looks_like_a_vit(candidates[name]) for name in errors):
            break
    if not fitting and errors:
        # The class with the most parts, or else the last, is the one whose trouble the user needs to hear of.
        raise errors[max(reversed(errors), key=lambda name: len(list(parts(candidates[name]))))]
    fitting = fitting or [name for name in tiers[0] if name in built] or list(built)
    if len(fitting) > 1:
        raise _several(impl, fitting)
    for name, failure in errors.items():
        if isinstance(failure, Stopped) and not failure.connects and _looks_like_a_vit(candidates[name]):
            raise failure
    notes = [f"{name} could not be built, so {fitting[0]} was chosen." for name in errors]
    chosen = built[fitting[0]]
    return candidates[fitting[0]], replace(chosen, notes=(*chosen.notes, *notes))


def _tiers(candidates: dict[str, Any]) -> list[list[str]]:
    """The classes to build: the likeliest first, and the others only if need be."""
    roots = _roots(candidates)
    if any(map(is_model, candidates.values())):
        return [roots]
    seen = {name: signs(candidates[name]) for name in roots}
    vits = [name for name in roots if seen[name].is_a_vit]
    attending = [name for name in roots if seen[name].attends and name not in vits]
    others = [name for name in roots if not seen[name].attends]
    return [tier for tier in (vits, attending, others) if tier]


def _roots(candidates: dict[str, Any]) -> list[str]:
    used = {id(part) for each in candidates.values() for part in parts(each)}
    return [name for name, each in candidates.items() if id(each) not in used] or list(candidates)


def _defined_in(value: Any, module: ModuleType) -> bool:
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__


def _candidates(module: ModuleType) -> dict[str, Any]:
    """The classes that a module defines; failing those its built models, or else the classes that it exports."""
    members = dict(vars(module))
    classes = {name: each for name, each in members.items() if is_model_class(each) and not is_a_frameworks_own(each)}
    found: dict[str, Any] = {name: each for name, each in classes.items() if _defined_in(each, module)}
    found = found or {name: each for name, each in members.items() if is_model(each)} or classes
    if not found:  # a lazy package
        exported = {name: getattr(module, name, None) for name in members.get("__all__", ()) if name[0].isupper()}
        found = {name: each for name, each in exported.items() if is_model_class(each)}
    found = {
        name: each for name, each in found.items() if getattr(each, "forward", None) is not nn.Module.forward
    } or found
    found = {name: each for name, each in found.items() if not name.startswith("_")} or found
    first_names = {id(each): name for name, each in reversed(found.items())}
    return {name: each for name, each in found.items() if first_names[id(each)] == name}


def _is_transformer(trial: Trial, settings: Settings) -> bool:
    """Tells a whole model from a spare layer or a baseline that also happens to take images."""
    if not trial.runs:
        return trial.plan.has({Role.DEPTH})
    shape = trial.plan.input_shape(trial.size)
    if trial.plan.blueprint.access.harness or (isinstance(trial.outcome, list) and trial.outcome[:1] == [(2, *shape)]):
        return False
    return bool(attention_steps(steps_of(trial.made, shape, settings) or []))
