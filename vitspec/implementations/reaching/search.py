"""Calibrate a model under the first call that runs it. A call that vitspec guessed wrong is never the model's fault."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from vitspec.config.settings import Settings
from vitspec.errors import Misnamed, OverLimit
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Channels
from vitspec.implementations.arguments.blueprint import Blueprint, Values
from vitspec.implementations.arguments.calibration import Calibration, calibrate
from vitspec.implementations.arguments.learning import corrected, with_defaults_learned
from vitspec.implementations.arguments.least_depth import with_least_depth
from vitspec.implementations.arguments.roles import PATCH
from vitspec.implementations.arguments.trials import NeverRan, Trial
from vitspec.implementations.finding.processors import through_processor
from vitspec.implementations.reaching.advice import how_it_was_reached, never_ran
from vitspec.implementations.reaching.batches import keyed_call
from vitspec.implementations.reaching.layers import as_layer
from vitspec.implementations.reaching.probes import may_be_a_layer, runs_otherwise, turns_its_input
from vitspec.implementations.reaching.towers import has_no_forward, needs_more, towers
from vitspec.implementations.running.construction import Refusal
from vitspec.implementations.running.inputs import OneBatchOnly

_CORRECTIONS = 3
_MOST_CHANNELS = 4
_ARRANGEMENTS = (Channels.FIRST, Channels.LAST, Channels.ABSENT)


def reach(blueprint: Blueprint, given: Values, settings: Settings, impl: str) -> Calibration:
    """`impl` names what `blueprint` builds, for messages. Raises Refusal if no reading builds."""
    named = blueprint.access
    calibration = _first_running(blueprint, given, settings, impl)
    notes: list[str] = []
    for _ in range(_CORRECTIONS):
        lesson = corrected(calibration.trial, calibration.settings)
        if not (lesson and (better := _if_it_runs(lesson.blueprint, given, calibration.settings))):
            break
        calibration, notes = better, [*notes, *lesson.notes]
    told = (*how_it_was_reached(calibration.trial, named), *notes)
    return with_least_depth(replace(calibration, notes=(*told, *calibration.notes)))


def _first_running(blueprint: Blueprint, given: Values, settings: Settings, impl: str) -> Calibration:
    shape = settings.input_shape
    is_last = shape and shape[-1] <= _MOST_CHANNELS < shape[0]
    if is_last and (found := _under(blueprint, replace(blueprint.access, channels=Channels.LAST), given, settings)):
        return found
    try:
        calibration = calibrate(blueprint, given, settings)
    except NeverRan as failure:
        trial = failure.trial
    else:
        trial = calibration.trial
        if _sizes_follow_the_image(trial, settings):
            return _under(blueprint, replace(blueprint.access, cell=1), given, settings) or calibration
        layer = (not trial.runs or may_be_a_layer(trial)) and as_layer(trial, blueprint.access, settings)
        if layer and (found := _under(blueprint, layer, given, settings)):
            return found
        if trial.runs or (not layer and runs_otherwise(trial, settings)):
            return calibration
    for other, access in _other_ways(trial, blueprint, settings, impl):
        if found := _under(other, access, given, settings):
            is_turned = access.channels is Channels.ABSENT and turns_its_input(found.trial, settings)
            turned = is_turned and _under(other, replace(access, channels=Channels.ABSENT_AND_TURNED), given, settings)
            return turned or found

    def runs(access: Access) -> bool:
        layer = as_layer(trial, access, settings)
        return _under(blueprint, layer or access, given, settings) is not None

    raise never_ran(trial, impl, runs)


def _sizes_follow_the_image(trial: Trial, settings: Settings) -> bool:
    """Then any whole number of patches can be drawn, though no argument tells the image."""
    traits, plan = traits_of(trial.made.model), trial.plan
    is_open = not (plan.knows_image or settings.input_shape) and plan.has(PATCH)
    return bool(traits and traits.takes_any_image) and trial.runs and is_open


def _other_ways(
    trial: Trial, blueprint: Blueprint, settings: Settings, impl: str
) -> Iterator[tuple[Blueprint, Access]]:
    access = blueprint.access
    model, method = access.find(trial.made.whole)
    if traits_of(model):  # which has tried each layout by itself
        lesson = corrected(trial, settings)
        yield from (
            (one, access) for one in (lesson and lesson.blueprint, with_defaults_learned(trial, settings)) if one
        )
        return
    is_callable = not access.lacking(model, method) and bool(method or access.function or not has_no_forward(model))
    for other in (not method and through_processor(model, access), as_layer(trial, access, settings)):
        yield from [(blueprint, other)] if other else ()
    if needs_more(trial, settings):
        found = towers(trial, settings)
        if len(found) > 1:
            paths = [".".join(one.names[len(access.names) :]) for one in found]
            raise Misnamed(
                f"{impl} has several parts that take images: {', '.join(paths)}. Name one, as in {impl}.{paths[0]}."
            )
        for one in found:
            yield blueprint, one
            # An argument of another part may have been taken for the size of the image.
            inner = replace(trial.plan, blueprint=replace(trial.plan.blueprint, access=one))
            lesson = corrected(replace(trial, plan=inner), settings)
            yield from [(lesson.blueprint, one)] if lesson else ()
    if not is_callable:
        return
    if not access.function and (keyed := keyed_call(trial, settings)):
        access = replace(access, function=keyed)
        yield blueprint, access
    yield blueprint, replace(access, channels=Channels.LAST)
    lesson = corrected(trial, settings)
    for learned in (lesson and lesson.blueprint, with_defaults_learned(trial, settings)):
        yield from ((learned, replace(access, channels=channels)) for channels in _ARRANGEMENTS if learned)
    yield blueprint, replace(access, channels=Channels.ABSENT)


def _under(blueprint: Blueprint, access: Access, given: Values, settings: Settings) -> Calibration | None:
    if access.harness:
        settings = replace(settings, input_shape=None)
    elif settings.input_shape:
        settings = replace(settings, input_shape=access.channels.as_image(settings.input_shape))
    return _if_it_runs(replace(blueprint, access=access), given, settings)


def _if_it_runs(blueprint: Blueprint, given: Values, settings: Settings) -> Calibration | None:
    with suppress(Refusal, NeverRan, OverLimit):
        calibration = calibrate(blueprint, given, settings)
        if calibration.trial.runs or isinstance(calibration.trial.outcome, OneBatchOnly):
            return calibration
    return None
