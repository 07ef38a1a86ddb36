"""Calibrate a model under the first call that runs it. A call that vitspec guessed wrong is never the model's fault."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit, Several
from vitspec.implementations.access import Access, Channels
from vitspec.implementations.arguments.blueprint import Blueprint, Values, dotted
from vitspec.implementations.arguments.calibration import Calibration, calibrate
from vitspec.implementations.arguments.learning import corrected, with_defaults_learned
from vitspec.implementations.arguments.plan import Held
from vitspec.implementations.arguments.trials import NeverRan, Trial
from vitspec.implementations.arguments.vocabulary import Role
from vitspec.implementations.finding.processors import Processed, through_processor
from vitspec.implementations.layouts import Layout
from vitspec.implementations.reaching.advice import never_ran
from vitspec.implementations.reaching.batches import Keyed, keyed_call
from vitspec.implementations.reaching.layers import as_layer
from vitspec.implementations.reaching.towers import has_no_forward, needs_more, towers
from vitspec.implementations.running.construction import Refusal, construct
from vitspec.implementations.running.inputs import OneBatchOnly, other_batches
from vitspec.implementations.running.observation import run
from vitspec.implementations.running.scaffold import Order
from vitspec.implementations.sizes import Size, ladder

# Code that has numbers written into it most often has those of ViT-B/16.
_BASE = Size((14, 14), patch=16, channels=3, heads=12, head_size=64, depth=1, hidden=3072, classes=1000, batch=2)
_CORRECTIONS = 3
_MOST_CHANNELS = 4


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
    told = (*_access_notes(calibration.trial, named), *_learned_notes(calibration.trial), *notes)
    return replace(calibration, notes=(*told, *calibration.notes))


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
        if trial.runs:
            layer = _may_be_a_layer(trial) and as_layer(trial.made.whole, blueprint.access, settings)
            return (layer and _under(blueprint, layer, given, settings)) or calibration
        if _runs_at_another_size(trial, settings):
            return calibration
    for other, access in _other_ways(trial, blueprint, settings, impl):
        if found := _under(other, access, given, settings):
            return found

    def runs(access: Access) -> bool:
        layer = as_layer(trial.made.whole, access, settings)
        return _under(blueprint, layer or access, given, settings) is not None

    raise never_ran(trial, impl, runs)


def _other_ways(
    trial: Trial, blueprint: Blueprint, settings: Settings, impl: str
) -> Iterator[tuple[Blueprint, Access]]:
    access = blueprint.access
    model, method = access.find(trial.made.whole)
    is_callable = not access.lacking(model, method) and bool(method or access.function or not has_no_forward(model))
    for found in (not method and through_processor(model, access), as_layer(trial.made.whole, access, settings)):
        yield from [(blueprint, found)] if found else ()
    if needs_more(trial, settings):
        found = towers(trial, settings)
        if len(found) > 1:
            paths = [".".join(one.names[len(access.names) :]) for one in found]
            raise Several(
                f"{impl} has several parts that take images: {', '.join(paths)}. Name one, as in "
                f"--impl {impl}.{paths[0]}."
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
        yield from ((learned, replace(access, channels=channels)) for channels in Channels if learned)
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


def _may_be_a_layer(trial: Trial) -> bool:
    """Tokens can pass for a signal, or for an image whose last side is their width."""
    shape = trial.plan.input_shape(trial.size)
    return isinstance(trial.outcome, list) and (
        trial.outcome[:1] == [(2, *shape)] or trial.plan.family.layout is Layout.SIGNAL
    )


def _runs_at_another_size(trial: Trial, settings: Settings) -> bool:
    """If it does, the call is right, and the crash is the model's own."""
    plan, shape = trial.plan, trial.plan.input_shape(trial.size)
    batches = dict.fromkeys([*other_batches(trial.made.model), trial.size.batch])
    if isinstance(trial.outcome, OneBatchOnly) or any(
        not isinstance(run(trial.made, shape, settings, batch=batch), Exception) for batch in batches
    ):
        return True
    own = replace(plan, observed=Held(), stride=1).keeping(set(Role))
    usual = [(plan, size) for size in (*islice(ladder(trial.size), 1, None), _BASE)]
    seen = {(plan.blueprint.spell(plan.values(trial.size)), shape)}
    for one, size in [(own, replace(trial.size, dropout=False)), *usual]:
        values, shape = one.values(size), one.input_shape(size)
        if (key := (one.blueprint.spell(values), shape)) not in seen:
            seen.add(key)
            with suppress(Refusal, OverLimit):
                made = construct(one.blueprint, values, settings.seed, settings, quick=True)
                if not isinstance(run(made, shape, settings, batch=1), Exception):
                    return True
    return False


def _access_notes(trial: Trial, named: Access) -> Iterator[str]:
    access, whole = trial.plan.blueprint.access, type(trial.made.whole).__name__
    if access.names != named.names:
        yield f"{whole} needs more than images, so its part {'.'.join(access.names)} was checked, and not the rest."
    if isinstance(access.function, Processed):
        yield f"The images were cut into patches by {access.function}, with no resizing or normalising."
    if isinstance(access.function, Keyed):
        yield f"It was called as model({access.function})."
    if access.channels is not Channels.FIRST:
        yield f"It was given {access.channels.value}. Shapes in this report have the channels first."
    if harness := access.harness:
        order = f"[{harness.order.value.replace(' ', ', ')}]"
        first = ", since it attends along its first axis" * (harness.order is Order.SEQUENCE)
        yield f"It was checked as one layer, on tokens {order}{first}, inside a small ViT of vitspec's own."


def _learned_notes(trial: Trial) -> Iterator[str]:
    slots = trial.plan.blueprint.slots()
    learned = [f"{dotted(path)} ({_in_words(role)})" for path, role in trial.plan.roles.items() if slots[path].means]
    if learned:
        yield f"Learned by changing them: {', '.join(learned)}."


def _in_words(role: Role) -> str:
    return {Role.HIDDEN: "MLP width", Role.CLASSES: "output size"}.get(role, role.name.lower().replace("_", " "))
