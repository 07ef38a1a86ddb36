"""The search for arguments and a call under which a model runs. A wrong guess of vitspec's is never the model's fault.

A guess is one choice at each step below. Guesses are tried in this order, as words are in a dictionary: all choices of
a later step before the next choice of an earlier one. The first under which the model runs wins. Locks record the
call that results, so the order must not change.

1. The config, if an argument is one and nothing tells what it holds (`completions`): the user's file, or else the
   configs of the model's module, then the keys that the model asks for, then none.
2. The required arguments (`_by_names_or_learning`): by their names, then by experiment.
3. The call (`_first_running`, `_other_ways`): images, a processor's patches, tokens for a layer, the one part that
   takes images, a dict, channels last, arguments that are learned anew, and no channels.
4. The family (`arguments.family_readings`): what the names point to, then a plain ViT, then a signal, or lists in the
   place of required numbers.
5. The sizes that keep their defaults (`calibration._RETREATS`): none, the rates, the patch, the image, both, the
   widths, the depth, and all. Only a constructor that refuses leads on to the next.
6. The roles of ambiguous names (`arguments.readings`), cheapest first.
7. The size (`first_buildable_size`): the probe, and then others that constructors commonly ask for.

The list is not written out beforehand, since each step reads why the last guess failed: the key that was missing, or
the parts of the model that was built. The winner is then corrected by experiment, and given its least depth.

One `Builder` makes all the builds. It stops the search after `MOST_BUILDS`, and each build at the memory limit.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from vitspec.config.settings import Settings
from vitspec.errors import Misnamed, OverLimit, VitspecError
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Channels
from vitspec.implementations.arguments.calibration import Calibration, calibrate
from vitspec.implementations.arguments.discovery import completions
from vitspec.implementations.arguments.family_readings import named_family, signal
from vitspec.implementations.arguments.given import place
from vitspec.implementations.arguments.introspection import with_examples
from vitspec.implementations.arguments.learning import (
    corrected,
    with_defaults_learned,
    with_unknown_learned,
    without_effect,
)
from vitspec.implementations.arguments.least_depth import with_least_depth
from vitspec.implementations.arguments.readings import required_numbers, unguessable
from vitspec.implementations.arguments.roles import PATCH
from vitspec.implementations.arguments.signature import ConstructorSignature, Path, Values
from vitspec.implementations.arguments.trials import Builder, NeverRan, OutOfBuilds, Trial
from vitspec.implementations.finding.processors import through_processor
from vitspec.implementations.reaching import advice, probes
from vitspec.implementations.reaching.advice import LacksInput, NoCall
from vitspec.implementations.reaching.layers import as_layer
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.implementations.running.inputs import OneBatchOnly

_CORRECTIONS = 3
_MOST_CHANNELS = 4


class _Unbuilt(VitspecError):
    """The model could not be built, but another description of its config may still work."""


@dataclass(frozen=True)
class _Search:
    """What stays the same from step 2 on."""

    impl: str  # names the model in messages
    given: Values
    builder: Builder


def calibrated(signature: ConstructorSignature, settings: Settings, impl: str) -> Calibration:
    """Run the whole search. Raises VitspecError, with the cause and the next step, if no guess builds and runs."""
    builder = Builder(settings)
    messages = []
    for completed in completions(signature, builder):
        try:
            given = place(completed, settings.arguments)
        except VitspecError as error:
            messages.append(str(error))
            continue
        try:
            return _by_names_or_learning(completed, _Search(impl, given, builder))
        except _Unbuilt as error:
            messages.append(str(error))
    raise VitspecError(messages[0])


def _by_names_or_learning(signature: ConstructorSignature, search: _Search) -> Calibration:
    """Go by the names, and learn the required arguments that have none. If that fails, learn all required ones."""
    given = search.given
    if unguessable(signature, given):
        signature = with_examples(signature)
    lacking = unguessable(signature, given, named_family(signature, given))
    try:
        if lacking and unguessable(signature, given, signal(signature, given)):
            return _by_learning(signature, lacking, search)
        return _by_names(signature, search)
    except (_Unbuilt, NoCall):
        required = required_numbers(signature, given)
        if required and required != lacking:  # a name may have misled, so go by none
            with suppress(_Unbuilt, NoCall):
                return _by_learning(signature, required, search)
        raise


def _by_names(signature: ConstructorSignature, search: _Search) -> Calibration:
    try:
        return _reach(signature, search)
    except ConstructorRefusal as refusal:
        raise _Unbuilt(advice.cannot_build(signature, search.given, refusal, search.builder.settings)) from None


def _by_learning(signature: ConstructorSignature, unknown: list[Path], search: _Search) -> Calibration:
    try:
        learned = with_unknown_learned(signature, search.given, unknown, search.builder)
        if learned:
            calibration = _reach(learned, search)
            unknown = without_effect(calibration.trial, unknown)
            if not unknown:
                return calibration
    except (LacksInput, Misnamed, OutOfBuilds):
        raise
    except NoCall as error:
        raise _Unbuilt(f"{advice.cannot_guess(signature, unknown)}\nNumbers were tried there. {error}") from None
    except (ConstructorRefusal, VitspecError):
        pass  # it comes of the numbers that were made up
    raise _Unbuilt(advice.cannot_guess(signature, unknown))


def _reach(signature: ConstructorSignature, search: _Search) -> Calibration:
    """Find the first call that runs, and correct its arguments. Raises ConstructorRefusal if no reading builds."""
    calibration = _first_running(signature, search)
    corrections: list[str] = []
    for _ in range(_CORRECTIONS):
        correction = corrected(calibration.trial)
        if correction is None:
            break
        better = _if_it_runs(correction.signature, search.given, calibration.trial.builder)
        if better is None:
            break
        calibration = better
        corrections += correction.notes
    notes = (*advice.how_it_was_reached(calibration.trial, signature.access), *corrections, *calibration.notes)
    return with_least_depth(replace(calibration, notes=notes))


def _first_running(signature: ConstructorSignature, search: _Search) -> Calibration:
    """Try the call that the user named, and then the others. Raises NoCall if none runs."""
    shape = search.builder.settings.input_shape
    if shape and shape[-1] <= _MOST_CHANNELS < shape[0]:
        found = _under(signature.through(channels=Channels.LAST), search)
        if found:
            return found

    try:
        calibration = calibrate(signature, search.given, search.builder)
    except NeverRan as failure:
        trial = failure.trial
    else:
        trial = calibration.trial
        found = _if_the_call_is_right(calibration, signature, search)
        if found:
            return found

    for guess in _other_ways(trial, signature, search.impl):
        found = _under(guess, search)
        if found is None or (guess.access.channels is Channels.LAST and probes.takes_a_side_for_channels(found.trial)):
            continue
        if guess.access.channels is Channels.ABSENT and probes.turns_its_input(found.trial):
            return _under(guess.through(channels=Channels.ABSENT_AND_TURNED), search) or found
        return found

    def runs(access: Access) -> bool:
        guess = replace(signature, access=as_layer(trial, access) or access)
        return _under(guess, search) is not None

    raise advice.never_ran(trial, search.impl, runs)


def _if_the_call_is_right(
    calibration: Calibration, signature: ConstructorSignature, search: _Search
) -> Calibration | None:
    """Settle on the plain call, or on a closer reading of it. Return None if a crash may be the fault of the call."""
    trial = calibration.trial
    if _sizes_follow_the_image(trial):
        return _under(signature.through(cell=1), search) or calibration
    layer = None
    if not trial.runs or probes.may_be_a_layer(trial):
        layer = as_layer(trial, signature.access)
    if layer:
        found = _under(replace(signature, access=layer), search)
        if found:
            return found
    if trial.runs or (not layer and probes.runs_otherwise(trial)):
        return calibration
    return None


def _sizes_follow_the_image(trial: Trial) -> bool:
    """Tell whether any whole number of patches can be drawn, though no argument tells the image."""
    traits, plan = traits_of(trial.made.model), trial.plan
    is_open = not (plan.knows_image or trial.settings.input_shape) and plan.has(PATCH)
    return bool(traits and traits.takes_any_image) and trial.runs and is_open


def _other_ways(trial: Trial, signature: ConstructorSignature, impl: str) -> Iterator[ConstructorSignature]:
    """Yield the constructor with each other call that may run it, given a trial in which the plain one did not."""
    access = signature.access
    model, method = access.find(trial.made.whole)
    if traits_of(model):  # which has tried each layout by itself
        for learned in _relearned(trial):
            yield replace(learned, access=access)
        return

    processed = None if method else through_processor(model, access)
    if processed:
        yield replace(signature, access=processed)
    layer = as_layer(trial, access)
    if layer:
        yield replace(signature, access=layer)
    if probes.needs_more(trial):
        yield from _through_its_tower(trial, signature, impl)

    has_a_call = method or access.function or not probes.has_no_forward(model)
    if access.lacking(model, method) or not has_a_call:
        return
    keyed = None if access.function else probes.keyed_call(trial)
    if keyed:
        signature = signature.through(function=keyed)
        yield signature
    yield signature.through(channels=Channels.LAST)
    for learned in _relearned(trial):
        for channels in (Channels.FIRST, Channels.LAST, Channels.ABSENT):
            yield replace(learned, access=replace(signature.access, channels=channels))
    yield signature.through(channels=Channels.ABSENT)


def _relearned(trial: Trial) -> Iterator[ConstructorSignature]:
    """Yield the constructor with its misleading names corrected, and then with its unknown arguments learned."""
    correction = corrected(trial)
    if correction:
        yield correction.signature
    learned = with_defaults_learned(trial)
    if learned:
        yield learned


def _through_its_tower(trial: Trial, signature: ConstructorSignature, impl: str) -> Iterator[ConstructorSignature]:
    """Yield the calls of the one part that takes images. Raises Misnamed if there are several."""
    towers = probes.towers(trial)
    if len(towers) > 1:
        paths = [".".join(tower.names[len(signature.access.names) :]) for tower in towers]
        raise Misnamed(
            f"{impl} has several parts that take images: {', '.join(paths)}. Name one, as in {impl}.{paths[0]}."
        )
    for tower in towers:
        yield replace(signature, access=tower)
        # An argument of another part may have been taken for the size of the image.
        plan = replace(trial.plan, signature=replace(trial.plan.signature, access=tower))
        correction = corrected(replace(trial, plan=plan))
        if correction:
            yield replace(correction.signature, access=tower)


def _under(guess: ConstructorSignature, search: _Search) -> Calibration | None:
    """Calibrate under another call than the user's, with any input shape of theirs put channels first."""
    builder, shape = search.builder, search.builder.settings.input_shape
    if guess.access.harness:
        builder = builder.with_settings(input_shape=None)
    elif shape:
        builder = builder.with_settings(input_shape=guess.access.channels.as_image(shape))
    return _if_it_runs(guess, search.given, builder)


def _if_it_runs(signature: ConstructorSignature, given: Values, builder: Builder) -> Calibration | None:
    try:
        calibration = calibrate(signature, given, builder)
    except (ConstructorRefusal, NeverRan, OverLimit):
        return None
    if calibration.trial.runs or isinstance(calibration.trial.outcome, OneBatchOnly):
        return calibration
    return None
