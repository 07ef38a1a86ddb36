"""From `--impl`, or a Python object, to an implementation that can be built."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.implementations.access import Access, Call
from vitspec.implementations.arguments.blueprint import Blueprint, Path, Values, dotted
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.discovery import completions
from vitspec.implementations.arguments.examples import with_examples
from vitspec.implementations.arguments.family_names import named_family, signal
from vitspec.implementations.arguments.given import place, unknown
from vitspec.implementations.arguments.layers import with_layers
from vitspec.implementations.arguments.learning import with_unknown_learned, without_effect
from vitspec.implementations.arguments.readings import required_numbers, unguessable
from vitspec.implementations.arguments.signatures import of_callable
from vitspec.implementations.arguments.trials import rejected_keyword
from vitspec.implementations.finding.importing import import_failure, resolve
from vitspec.implementations.finding.outermost import outermost
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.reaching.advice import NoCall
from vitspec.implementations.reaching.search import reach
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
        blueprint = replace(entry.blueprint, access=_access((), settings))
        return Implementation(target, _calibrated(blueprint, settings, target), defined_at(entry.kind), entry.fetch)
    found, names, taken = resolve(target, settings) if isinstance(target, str) else (target, (), ())
    settings = replace(settings, arguments={key: one for key, one in settings.arguments.items() if key not in taken})
    impl = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    access = _access(names, settings)

    def examine(candidate: Any, name: str = "") -> Calibration:
        blueprint = replace(_blueprint(candidate, impl, settings), access=access)
        for config in whole:
            blueprint = blueprint.having((config,), None)
        return _calibrated(blueprint, settings, f"{impl}:{name}" if name else impl)

    if isinstance(found, ModuleType):
        found, calibration = outermost(found, impl, examine, settings)
    else:
        calibration = examine(found)
    while isinstance(found, partial):
        found = found.func
    reached = calibration.trial.plan.blueprint.access
    if reached.names or isinstance(found, nn.Module):
        found = type(reached.find(calibration.trial.made.whole)[0])
    return Implementation(impl, calibration, defined_at(found))


def _access(names: tuple[str, ...], settings: Settings) -> Access:
    function = _function(settings.call, settings) if isinstance(settings.call, str) else settings.call
    return Access(names, settings.call_arguments, function)


def _function(name: str, settings: Settings) -> Call:
    found, names, _ = resolve(name, replace(settings, arguments={}))
    if names or isinstance(found, type) or not callable(found):
        raise VitspecError(
            f"--vit-call {name} names no function. Write it as call.py:call, for `def call(model, images):` in call.py."
        )
    return found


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


def _calibrated(blueprint: Blueprint, settings: Settings, impl: str) -> Calibration:
    errors = []
    for completed in completions(blueprint, settings):
        try:
            return _of_one_completion(completed, settings, impl)
        except _Unbuilt as error:
            errors.append(error)
    raise VitspecError(str(errors[0]))


class _Unbuilt(VitspecError):
    """Another description of the constructor's config may still work."""


def _of_one_completion(blueprint: Blueprint, settings: Settings, impl: str) -> Calibration:
    try:
        given = place(blueprint, settings.arguments)
    except VitspecError as error:
        raise _Unbuilt(str(error)) from None
    if unguessable(blueprint, given):
        blueprint = with_examples(blueprint)
    lacking = unguessable(blueprint, given, named_family(blueprint, given))
    try:
        if lacking and unguessable(blueprint, given, signal(blueprint, given)):
            return _by_learning(blueprint, given, lacking, settings, impl)
        try:
            return reach(blueprint, given, settings, impl)
        except Refusal as refusal:
            raise _Unbuilt(str(_cannot_build(blueprint, refusal, settings))) from None
    except (_Unbuilt, NoCall):
        # A name may have misled, so go by none.
        if (required := required_numbers(blueprint, given)) and required != lacking:
            with suppress(_Unbuilt, NoCall):
                return _by_learning(blueprint, given, required, settings, impl)
        raise


def _by_learning(
    blueprint: Blueprint, given: Values, lacking: list[Path], settings: Settings, impl: str
) -> Calibration:
    if learned := with_unknown_learned(blueprint, given, lacking, settings):
        with suppress(Refusal):
            calibration = reach(learned, given, settings, impl)
            if not (lacking := without_effect(calibration.trial, lacking, settings)):
                return calibration
    raise _cannot_guess(blueprint, lacking)


def _cannot_guess(blueprint: Blueprint, lacking: list[Path]) -> VitspecError:
    name = blueprint.opening.partition("(")[0]
    options = " ".join(f"--vit-arg {dotted(path)}=VALUE" for path in lacking)
    arguments = ", ".join(dict.fromkeys(f"{path[0]}=..." for path in lacking))
    return _Unbuilt(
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
