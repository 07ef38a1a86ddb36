"""From `--impl`, or a Python object, to an implementation that can be built."""

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks import registry
from vitspec.frameworks.translation import Translation
from vitspec.guarding.hooks import watched
from vitspec.guarding.watch import Stopped
from vitspec.implementations.access import Access, Call
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.given import with_layers
from vitspec.implementations.arguments.introspection import of_callable
from vitspec.implementations.arguments.signature import ConstructorSignature, Values, dotted
from vitspec.implementations.finding.importing import Resolved, resolve
from vitspec.implementations.finding.outermost import outermost
from vitspec.implementations.finding.registries import look_up
from vitspec.implementations.finding.repositories import Repository
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.reaching.advice import OBJECT
from vitspec.implementations.reaching.search import calibrated
from vitspec.lfs import refuse_lfs_pointer
from vitspec.locations import defined_at, where
from vitspec.running.guard import guarded


def load(
    target: str | nn.Module | Callable[..., Any], settings: Settings, whole: Collection[str] = ()
) -> Implementation:
    """Find the model that `target` names, and work out its arguments and its call.

    Raises VitspecError, with the cause and the next step, if no model can be built. The configs that are named in
    `whole` keep their defaults.
    """
    settings = replace(settings, arguments=with_layers(settings.arguments))
    if isinstance(target, str):
        entry = look_up(target, settings)
        if entry:
            signature = replace(entry.signature, access=_access((), settings))
            calibration = calibrated(signature, settings, target)
            return Implementation(target, calibration, defined_at(entry.kind), entry.repository, entry.caveats)
        for file in (target, target.rpartition(":")[0]):  # a name within the file may follow
            refuse_lfs_pointer(Path(os.path.expanduser(file)))
        resolved, impl, in_messages = resolve(target, settings), target, target
    else:
        resolved, in_messages = Resolved(target, (), ()), OBJECT
        impl = getattr(target, "__name__", registry.kind_of(target).__name__)

    found, names, taken, untrained = resolved
    owner = owner_of(found)
    if owner is not None:
        names, found = (str(found.__name__),), owner
    remaining = {key: value for key, value in settings.arguments.items() if key not in taken}
    settings = replace(settings, arguments=remaining)
    access = _access(names, settings)

    def examine(candidate: Any, settings: Settings, name: str) -> Calibration:
        signature = replace(_signature(candidate, impl, settings), access=access)
        for config in whole:
            signature = signature.having((config,), None)
        return calibrated(signature, settings, name)

    offline = replace(settings, offline=True)

    def examine_unnamed(candidate: Any, name: str) -> Calibration:
        """Examine a class or a function that the user did not name, and that therefore opens no connection."""
        try:
            with watched(f"examining {name}", offline=True, contained=True):
                return examine(candidate, offline, f"{impl}:{name}")
        except Stopped as stop:
            if stop.connects:
                stop.args = (f"{stop} To let it, name it: {impl}:{name}",)
            raise

    if isinstance(found, ModuleType):
        found, calibration = outermost(found, impl, examine_unnamed, offline)
    else:
        calibration = examine(found, settings, in_messages)
    while isinstance(found, partial):
        found = found.func

    built = calibration.trial.made.whole
    if isinstance(built, Translation):
        calibration = replace(calibration, notes=(*calibration.notes, *built.source.traits.notes))
        location = defined_at(found if inspect.isfunction(found) else built.source.kind)
        is_file = isinstance(target, str) and registry.is_model_file(target)  # which has weights, as a hub's model has
        return Implementation(impl, calibration, location, is_file=is_file)
    repository = None
    if untrained and isinstance(found, nn.Module):  # so that no command takes the weights that it was built with
        repository = Repository(impl, Path.cwd(), why_no_weights=untrained)
    reached = calibration.trial.plan.signature.access
    if reached.names or isinstance(found, nn.Module):
        found = type(reached.find(built)[0])
    return Implementation(impl, calibration, defined_at(found), repository)


def with_defaults(implementation: Implementation, defaults: Values, fixed: Values, examples: int) -> Implementation:
    """Work out a model's arguments anew, as if its constructor had these defaults and the user had `fixed` those."""
    signature, settings = implementation.plan.signature, implementation.settings
    for path, value in defaults.items():
        signature = signature.with_default(path, value)
    arguments = {**settings.arguments, **{dotted(path): value for path, value in fixed.items()}}
    calibration = calibrated(signature, replace(settings, arguments=arguments, examples=examples), implementation.impl)
    return Implementation(implementation.impl, calibration, implementation.location)


def owner_of(target: Any) -> Any:
    """Return the built model if `target` is one of its methods, and else None."""
    if inspect.ismethod(target) and registry.is_model(target.__self__):
        return target.__self__
    return None


def _access(names: tuple[str, ...], settings: Settings) -> Access:
    function = settings.call
    if isinstance(function, str):
        function = _function(function, settings)
    return Access(names, settings.call_arguments, function)


def _function(name: str, settings: Settings) -> Call:
    """Import the function that `--vit-call` names."""
    found, names, *_ = resolve(name, replace(settings, arguments={}))
    if names or isinstance(found, type) or not callable(found):
        raise VitspecError(
            f"--vit-call {name} names no function. Write it as call.py:call, for `def call(model, images):` in call.py."
        )
    return found


def _signature(found: Any, impl: str, settings: Settings) -> ConstructorSignature:
    """Read the arguments of a class or a factory. A built model counts as a factory that takes none."""
    if registry.is_model(found):
        if settings.arguments:
            raise VitspecError(f"{impl} is already built, so --vit-arg cannot change it. Name its class instead.")
        if registry.is_foreign(found):
            return ConstructorSignature(f"{registry.kind_of(found).__name__}(...", registry.Given(found), {})
        return ConstructorSignature(f"{type(found).__name__}(...", lambda: found, {})
    if not callable(found) or (isinstance(found, type) and not registry.is_model_kind(found)):
        what = "a class that is not a torch.nn.Module" if isinstance(found, type) else f"a {type(found).__name__}"
        subject = "What was given" if impl == type(found).__name__ else impl
        raise VitspecError(f"{subject} is {what}. Name a model class, a factory function or a built model.")
    try:
        with guarded(settings, f"reading the arguments of {impl}"):
            return of_callable(found)
    except VitspecError:
        raise
    except Exception as error:  # making a default config runs the user's code
        raise VitspecError(
            f"Reading the arguments of {impl} raised {one_line(error)}{where(error)}. Name a factory that builds it."
        ) from None
