"""From `--impl`, or a Python object, to an implementation that can be built."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.implementations.arguments.blueprint import Blueprint, Path, dotted
from vitspec.implementations.arguments.calibration import Calibration, calibrate
from vitspec.implementations.arguments.discovery import completions
from vitspec.implementations.arguments.examples import with_examples
from vitspec.implementations.arguments.family_names import named_family, signal
from vitspec.implementations.arguments.given import place, unknown
from vitspec.implementations.arguments.layers import with_layers
from vitspec.implementations.arguments.readings import unguessable
from vitspec.implementations.arguments.signatures import of_callable
from vitspec.implementations.arguments.trials import rejected_keyword
from vitspec.implementations.finding.importing import import_failure, resolve
from vitspec.implementations.finding.outermost import outermost
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.running.construction import Refusal
from vitspec.implementations.running.guard import guarded
from vitspec.locations import defined_at, where


def load(
    target: str | nn.Module | Callable[..., Any], settings: Settings, whole: Collection[str] = ()
) -> Implementation:
    """Raises VitspecError, with the cause and the next step, if no model can be built.

    The configs that are named in `whole` keep their defaults.
    """
    settings = replace(settings, arguments=with_layers(settings.arguments))
    if isinstance(target, str) and (entry := look_up(target, settings)):
        return Implementation(
            target, _calibrated(entry.blueprint, settings), settings, defined_at(entry.kind), entry.fetch
        )
    found = resolve(target, settings) if isinstance(target, str) else target
    impl = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)

    def examine(candidate: Any) -> Calibration:
        blueprint = _blueprint(candidate, impl, settings)
        for name in whole:
            blueprint = blueprint.having((name,), None)
        return _calibrated(blueprint, settings)

    if isinstance(found, ModuleType):
        found, calibration = outermost(found, impl, examine, settings)
    else:
        calibration = examine(found)
    while isinstance(found, partial):
        found = found.func
    return Implementation(
        impl, calibration, settings, defined_at(type(found) if isinstance(found, nn.Module) else found)
    )


def _blueprint(found: Any, impl: str, settings: Settings) -> Blueprint:
    if isinstance(found, nn.Module):
        if settings.arguments:
            raise VitspecError(f"{impl} is already built, so --vit-arg cannot change it. Name its class instead.")
        return Blueprint(f"{type(found).__name__}(...", lambda: found, {})
    if not callable(found) or (isinstance(found, type) and not issubclass(found, nn.Module)):
        what = "a class that is not a torch.nn.Module" if isinstance(found, type) else f"a {type(found).__name__}"
        raise VitspecError(f"{impl} is {what}. Name a model class, a factory function or a built model.")
    try:
        with guarded(settings, f"reading the arguments of {impl}"):
            return of_callable(found)
    except VitspecError:
        raise
    except Exception as error:  # making a default config runs the user's code
        raise VitspecError(
            f"Reading the arguments of {impl} raised {one_line(error)}{where(error)}. Name a factory that builds it."
        ) from None


def _calibrated(blueprint: Blueprint, settings: Settings) -> Calibration:
    errors = []
    for completed in completions(blueprint, settings):
        try:
            given = place(completed, settings.arguments)
        except VitspecError as error:
            errors.append(error)
            continue
        if unguessable(completed, given):
            completed = with_examples(completed)
        lacking = unguessable(completed, given, named_family(completed, given))
        if lacking and unguessable(completed, given, signal(completed, given)):
            errors.append(_cannot_guess(completed, lacking))
            continue
        try:
            return calibrate(completed, given, settings)
        except Refusal as refusal:
            errors.append(_cannot_build(completed, refusal, settings))
    raise errors[0]


def _cannot_guess(blueprint: Blueprint, lacking: list[Path]) -> VitspecError:
    name = blueprint.opening.partition("(")[0]
    options = " ".join(f"--vit-arg {dotted(path)}=VALUE" for path in lacking)
    arguments = ", ".join(dict.fromkeys(f"{path[0]}=..." for path in lacking))
    return VitspecError(
        f"{name} requires {', '.join(map(dotted, lacking))}, which cannot be guessed. Add {options}, or write a "
        f"factory and name it as --impl FILE.py:build:\n"
        f"    def build(**sizes):\n"
        f"        model = {name}({arguments}, **sizes)\n"
        f"        return model"
    )


def _cannot_build(blueprint: Blueprint, refusal: Refusal, settings: Settings) -> VitspecError:
    if (keyword := rejected_keyword(refusal) or "") in settings.arguments and "unexpected" in str(refusal.error):
        return unknown(keyword, blueprint)
    if isinstance(refusal.error, ModuleNotFoundError):
        return import_failure(refusal.call, refusal.error)
    return VitspecError(
        f"The constructor accepted no size. {refusal.call} raised {one_line(refusal.error)}{where(refusal.error)}. "
        "Correct that, set the arguments it needs with --vit-arg KEY=VALUE, or name a factory that builds the model."
    )
