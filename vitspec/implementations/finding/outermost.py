"""Find the model among the classes of a module, by how they use each other and what they do."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import Misnamed, VitspecError
from vitspec.frameworks.registry import is_a_frameworks_own, is_foreign, is_model
from vitspec.frameworks.translation import Untranslated
from vitspec.guarding.watch import Stopped
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.introspection import names_in
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.finding.mentions import is_model_class, mentions, parts, signs
from vitspec.implementations.finding.signs import is_factory_name
from vitspec.implementations.running.stages import attention_steps, steps_of

Calibrate = Callable[[Any, str], Calibration]  # is given a member of the module, and its name
Members = dict[str, Any]  # classes, factories or built models, by their names in the module


def outermost(module: ModuleType, impl: str, calibrate: Calibrate, settings: Settings) -> tuple[Any, Calibration]:
    """Return the member of a module that is its ViT, and what was learned by building it.

    That is a class if one can be built, and otherwise the module's one factory.
    """
    chooser = _Chooser(impl, calibrate, settings)
    # A functional model has no class of its own, so the classes beside it are only its layers.
    found = chooser.only_transformer(_functional_models(module))
    if found is not None:
        return found
    try:
        return chooser.outermost_class(_classes_of(module, impl))
    except (Misnamed, Untranslated):
        raise
    except VitspecError:
        found = chooser.only_transformer(_factories(module))
        if found is not None:
            return found
        functional = _functional_models(module)
        if not functional:
            raise
        name, last = functional.popitem()
        return last, calibrate(last, name)


@dataclass(frozen=True)
class _Chooser:
    """Chooses among the members of a module by building them."""

    impl: str
    calibrate: Calibrate
    settings: Settings

    def only_transformer(self, candidates: Members) -> tuple[Any, Calibration] | None:
        """Build every candidate, and return the one that is a transformer. Raise if several are."""
        built = {}
        stops = []
        for name, candidate in candidates.items():
            try:
                built[name] = self.calibrate(candidate, name)
            except Stopped as stop:
                stops.append(stop)
            except VitspecError:
                continue
        transformers = self._transformers_among(built)
        if transformers:
            name = self._only(transformers)
            return candidates[name], built[name]
        if stops:
            raise stops[0]
        return None

    def outermost_class(self, candidates: Members) -> tuple[Any, Calibration]:
        """Build the classes that no other one uses, the likeliest first, and return the one that is the model.

        The search ends with the first tier that holds a transformer, or in which something that looks like a ViT could
        not be built. In that case its error is raised, lest a baseline beside it be judged in its place.
        """
        tiers = _tiers(candidates)
        is_alone = sum(map(len, tiers)) == 1
        built: dict[str, Calibration] = {}
        errors: dict[str, VitspecError] = {}
        for tier in tiers:
            for name in tier:
                try:
                    built[name] = self.calibrate(candidates[name], name)
                except VitspecError as error:
                    errors[name] = error
            found = self._without_those_that_connect(candidates, errors)
            if found is not None:
                return found
            built = _without_inner_classes(built, candidates)
            fitting = list(built) if is_alone else self._transformers_among(built)
            if fitting or any(_looks_like_a_vit(candidates[name]) for name in errors):
                break

        if not fitting and errors:
            # The class with the most parts, or else the last, is the one whose trouble the user needs to hear of.
            largest = max(reversed(errors), key=lambda name: len(parts(candidates[name])))
            raise errors[largest]
        if not fitting:
            fitting = [name for name in tiers[0] if name in built] or list(built)
        chosen = self._only(fitting)
        for name, failure in errors.items():
            if isinstance(failure, Stopped) and not failure.connects and _looks_like_a_vit(candidates[name]):
                raise failure
        notes = [f"{name} could not be built, so {chosen} was chosen." for name in errors]
        return candidates[chosen], _with_notes(built[chosen], notes)

    def _without_those_that_connect(
        self, candidates: Members, errors: dict[str, VitspecError]
    ) -> tuple[Any, Calibration] | None:
        """If a class was stopped from connecting, and another looks like a ViT, choose again among the others.

        A class that wraps the ViT or inherits from it, and fetches a teacher or a text model, must not hide the ViT.
        """
        stops = {name: error for name, error in errors.items() if isinstance(error, Stopped)}
        if not any(stop.connects for stop in stops.values()):
            return None
        others = {name: candidate for name, candidate in candidates.items() if name not in stops}
        if not any(map(_looks_like_a_vit, others.values())):
            return None
        found, calibration = self.outermost_class(others)
        notes = [f"{name} {stop.deed}, so it was not built. Name it to check it." for name, stop in stops.items()]
        return found, _with_notes(calibration, notes)

    def _transformers_among(self, built: dict[str, Calibration]) -> list[str]:
        return [name for name, calibration in built.items() if _is_transformer(calibration.trial, self.settings)]

    def _only(self, names: Sequence[str]) -> str:
        if len(names) > 1:
            raise Misnamed(
                f"{self.impl} has several models: {', '.join(names)}. Name one, as in --impl {self.impl}:{names[0]}."
            )
        return names[0]


def _with_notes(calibration: Calibration, notes: Sequence[str]) -> Calibration:
    return replace(calibration, notes=(*calibration.notes, *notes))


def _is_transformer(trial: Trial, settings: Settings) -> bool:
    """Tell a whole model from a spare layer or a baseline that also happens to take images."""
    if not trial.runs:
        return trial.plan.has({Role.DEPTH})
    shape = trial.plan.input_shape(trial.size)
    if trial.plan.signature.access.harness:
        return False
    returns_images = isinstance(trial.outcome, list) and trial.outcome[:1] == [(2, *shape)]
    if returns_images:
        return False
    steps = steps_of(trial.made, shape, settings) or []
    return bool(attention_steps(steps))


def _looks_like_a_vit(candidate: Any) -> bool:
    return inspect.isclass(candidate) and signs(candidate).is_a_vit


def _without_inner_classes(built: dict[str, Calibration], candidates: Members) -> dict[str, Calibration]:
    """Drop each class that has turned up inside a built model, unless that would leave none."""
    inner_classes = set()
    for calibration in built.values():
        for submodule in list(calibration.trial.made.whole.modules())[1:]:
            inner_classes.add(id(type(submodule)))
    outer = {name: calibration for name, calibration in built.items() if id(candidates[name]) not in inner_classes}
    return outer or built


def _tiers(candidates: Members) -> list[list[str]]:
    """Group the classes to build: those that look like a ViT, those that only attend, and the rest."""
    roots = _roots(candidates)
    if any(map(is_model, candidates.values())):  # they are built already
        return [roots]
    vits = []
    attending = []
    others = []
    for name in roots:
        seen = signs(candidates[name])
        if seen.is_a_vit:
            vits.append(name)
        elif seen.attends:
            attending.append(name)
        else:
            others.append(name)
    return [tier for tier in (vits, attending, others) if tier]


def _roots(candidates: Members) -> list[str]:
    """Return the names of the candidates that are no part of another, or all names if each is."""
    used: set[int] = set()
    for candidate in candidates.values():
        used.update(map(id, parts(candidate)))
    roots = [name for name, candidate in candidates.items() if id(candidate) not in used]
    return roots or list(candidates)


def _functional_models(module: ModuleType) -> Members:
    """Return the outermost factories that wire a model from an `Input`, as in Keras, or else the last such model."""
    factories = _where(_factories(module), lambda factory: "Input" in names_in(factory.__code__))
    if factories:
        classes = _where(vars(module), is_model_class)
        called: set[Any] = set()
        for caller in (*factories.values(), *classes.values()):
            called.update(mentions(caller))
        uncalled = _where(factories, lambda factory: factory not in called)
        if uncalled:
            return uncalled
    built = _where(vars(module), lambda model: is_foreign(model) and getattr(model, "inputs", None))
    return dict(list(built.items())[-1:])


def _factories(module: ModuleType) -> Members:
    """Return the functions that mention a model class and are named like a factory. Others may train for hours."""
    factories = {}
    for name, member in vars(module).items():
        is_own_function = inspect.isfunction(member) and _is_defined_in(member, module)
        if is_own_function and any(map(is_model_class, mentions(member))) and is_factory_name(name):
            factories[name] = member
    return factories


def _classes_of(module: ModuleType, impl: str) -> Members:
    """Return the members of a module that may be its model, each under its first name. Raise if there is none."""
    candidates = _model_members(module)
    if not candidates:
        defined = _where(vars(module), lambda member: _is_defined_in(member, module))
        public = [name for name in defined if not name.startswith("_")]
        example = public[0] if public else "NAME"
        raise VitspecError(
            f"{impl} defines no torch.nn.Module class, and none of Flax, Equinox or Keras. Name the module that does, "
            f"or a factory or a built model, as in {impl}:{example}."
        )
    candidates = _where(candidates, _has_a_forward) or candidates
    candidates = {name: member for name, member in candidates.items() if not name.startswith("_")} or candidates
    first_names: dict[int, str] = {}
    for name, member in candidates.items():
        first_names.setdefault(id(member), name)
    return {name: candidates[name] for name in first_names.values()}


def _model_members(module: ModuleType) -> Members:
    """Return the model classes that a module defines; failing those its built models, or else exported classes."""
    members = dict(vars(module))
    classes = _where(members, lambda member: is_model_class(member) and not is_a_frameworks_own(member))
    defined = _where(classes, lambda member: _is_defined_in(member, module))
    found = defined or _where(members, is_model) or classes
    if found:
        return found
    # A lazy package imports its classes only when they are asked for.
    exported = {name: getattr(module, name, None) for name in members.get("__all__", ()) if name[0].isupper()}
    return _where(exported, is_model_class)


def _has_a_forward(candidate: Any) -> bool:
    return getattr(candidate, "forward", None) is not nn.Module.forward


def _is_defined_in(member: Any, module: ModuleType) -> bool:
    return (inspect.isclass(member) or inspect.isfunction(member)) and member.__module__ == module.__name__


def _where(members: Members, holds: Callable[[Any], object]) -> Members:
    return {name: member for name, member in members.items() if holds(member)}
