"""List a model's route under each condition, and find the first that does not do what was proved.

The route of float64, eval mode and gradients is the one that is compared with the reference. A condition whose route is
that one, or any other that was proved, inherits the proof. Any other is traced in its own dtypes, computed again in
float64, and held against the first.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from vitspec.compat import MIXED_DTYPES
from vitspec.measuring.builds import Builds, TooLarge
from vitspec.measuring.case import ModelCase, per_image_outputs, trace_one_image
from vitspec.measuring.conditions import TRAIN, Condition, Gradients, every_condition, usual_conditions
from vitspec.measuring.listings import Listings, Unproved, listings
from vitspec.measuring.long_sequence import long_model
from vitspec.measuring.parameters import first_uses
from vitspec.measuring.proofs import Proof, limits_of
from vitspec.measuring.resolution import other_image_size
from vitspec.measuring.train_mode import training
from vitspec.outcome import Crash, NotApplicable, Unsupported, Unverified
from vitspec.results import Location, size_in_words
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.differences import line_only_there
from vitspec.tracing.graph import MEAN_DROPOUT

Drops = Mapping[float, int]  # how many numbers the masks of a route draw, at each rate

_COPIES_OF_WEIGHTS = 16  # as masks and means, in the trace and in its replay, with as much again to spare
_SAME_RATE = torch.finfo(torch.bfloat16).eps  # a rate may have been held in a tensor


@dataclass(frozen=True)
class Departure:
    """A condition under which the model does not do what was proved. The fields after `location` say how."""

    condition: Condition
    location: Location | None
    error: float = 0.0
    mask_mean: float = 1.0  # if a mask explains the error
    crash: Crash | None = None
    drops: tuple[Drops, Drops] | None = None  # here, and in float64
    cut_off: str | None = None  # a tensor that gets a gradient in float64, and none here
    overwritten: str | None = None  # a trainable tensor that only this call changes in place
    has_limit: bool | None = None  # a clamp that drawn numbers never reach is only here, or only elsewhere


@dataclass(frozen=True)
class Routes:
    """What came of listing some conditions, up to the first departure."""

    model: ModelCase
    conditions: int = 0  # whose routes are proved
    replayed: int = 0  # routes other than the first, that were proved
    departure: Departure | None = None
    unproved: tuple[Unproved, ...] = ()
    mixed_dtypes: tuple[Crash, ...] = ()  # in 16 bits, where two dtypes meet
    absent: tuple[str, ...] = ()  # why some conditions have no route: torch or the model refuses them
    size: str = ""  # of the images, if it is not the model's own


def usual_routes(model: ModelCase) -> Routes:
    """Prove the routes of the few conditions that most models meet."""
    return _survey(model.study(listings), usual_conditions(model.settings.device))


def every_route(model: ModelCase) -> Routes:
    """Prove the routes of all conditions."""
    return _survey(model.study(listings), every_condition(model.settings.device))


def routes_in_eval_mode(model: ModelCase) -> Routes:
    """Prove the routes of all conditions on the CPU in which a model is served."""
    return _survey(model.study(listings), [condition for condition in every_condition("cpu") if not condition.train])


def routes_at_other_sizes(builds: Builds) -> list[Routes]:
    """Prove the usual routes on another image size than the model's own, and on a long sequence, if it takes them."""
    model, others = builds.model, []
    shape = None if model.draws else other_image_size(model)
    if shape:
        others.append(builds.case_of(replace(model.built, input_shape=shape)))
    with suppress(Crash, NotApplicable, TooLarge):  # other rules tell of these
        others.append(builds.study(long_model))
    found = []
    for other in others:
        if other is not model:
            if model.draws:
                other.study(trace_one_image)  # which fixes the patches that all its runs keep
            size, conditions = size_in_words(other.built.input_shape[1:]), list(usual_conditions(model.settings.device))
            absent: tuple[str, ...] = ()
            if model.study(training).masks and not _has_room_for_masks(other, model):
                conditions = [condition for condition in conditions if not condition.train]
                absent = (f"Train mode on {size} images would not keep to the memory limit.",)
            routes = _survey(Listings(other, model), conditions)
            found.append(replace(routes, size=size, absent=(*absent, *routes.absent)))
            if routes.departure:
                break
    return found


def _has_room_for_masks(other: ModelCase, model: ModelCase) -> bool:
    """Estimate from the attention weights of `model` whether a trace of train mode fits at the size of `other`."""
    growth = math.prod(other.built.input_shape) / math.prod(model.built.input_shape)
    weights = sum(node.output.nbytes for node in model.trace.nodes if "softmax" in node.name)
    return weights * growth**2 * other.batch * _COPIES_OF_WEIGHTS <= model.settings.memory_limit * 1e9


def _survey(listed: Listings, conditions: Iterable[Condition]) -> Routes:
    found = Routes(listed.model)
    for condition in dict.fromkeys(_possible(condition, listed.like) for condition in conditions):
        try:
            departure = _departure(listed, condition)
        except (Crash, Unsupported) as stop:
            if isinstance(stop, Crash) and not stop.is_refusal and _is_of_a_cast(condition, stop):
                found = replace(found, mixed_dtypes=(*found.mixed_dtypes, stop))
            else:
                found = replace(found, absent=(*found.absent, str(stop)))
            continue
        if departure:
            return replace(found, departure=_simplest(listed, departure))
        if not listed.is_unproved(condition):
            found = replace(found, conditions=found.conditions + 1)
    unproved = tuple(proof for proof in listed.proofs.values() if isinstance(proof, Unproved))
    return replace(found, replayed=len(listed.proofs) - len(unproved), unproved=unproved)


def _possible(condition: Condition, model: ModelCase) -> Condition:
    """Leave out what the model cannot be given: one image, or in another framework torch's dtypes and modes."""
    if model.crash_alone or model.fixed_batch > 1:
        condition = replace(condition, is_single=False)
    return condition.in_float64 if model.built.traits else condition


def _departure(listed: Listings, condition: Condition) -> Departure | None:
    """Tell how a condition departs from what was proved. Raise Crash or Unsupported if it has no route."""
    if condition == TRAIN and listed.model is listed.like:  # it has been traced for its masks
        return _by_its_result(listed, condition, listed.model.study(training).proof)
    listed.route(Condition(is_single=condition.is_single))  # a crash here is not this condition's
    try:
        is_proved = listed.is_proved(condition)
    except Crash as crash:
        if crash.is_refusal or _is_of_a_cast(condition, crash):
            raise
        if not listed.crashes_unwatched(condition):
            raise Unverified(f"Its route {condition} could not be listed: {crash.error}", crash.location) from None
        return Departure(condition, crash.location, crash=crash)
    departure = _by_a_write(listed, condition) or _by_a_lost_gradient(listed, condition)
    has_masks = condition.train and listed.like.study(training).masks > 0
    if departure or (is_proved and not has_masks):
        return departure
    proof = listed.proof(condition)
    if isinstance(proof, Unproved):
        return None
    return _by_its_result(listed, condition, proof) or _by_its_masks(listed, condition, proof)


def _by_a_write(listed: Listings, condition: Condition) -> Departure | None:
    for name, location in listed.route(condition).written.items():
        if name in listed.model.contents.trainable and name not in listed.route(condition.in_float64).written:
            return Departure(condition, location, overwritten=name)
    return None


def _by_a_lost_gradient(listed: Listings, condition: Condition) -> Departure | None:
    connected = listed.route(condition).connected
    if condition.gradients is not Gradients.ON or connected is None:
        return None
    lost = (listed.route(Condition(is_single=condition.is_single)).connected or connected) - connected
    if lost:  # what train mode loses in float64 too is for the rule on a training step
        lost &= listed.route(condition.in_float64).connected or frozenset()
    for name, use in first_uses(listed.like.scope.nodes if lost else []).items():
        if name in lost:
            usual = {node.stack for node in listed.trace(condition.in_float64).nodes if node.detached}
            cuts = [node for node in listed.trace(condition).nodes if node.detached and node.stack not in usual]
            return Departure(condition, (cuts[0] if cuts else use).location, cut_off=name)
    return None


def _by_its_result(listed: Listings, condition: Condition, proof: Proof) -> Departure | None:
    """Judge a route by its error, and then by the clamps that only larger numbers would bring out."""
    if proof.error > TOLERANCE:
        return Departure(condition, proof.departs_at, proof.error, proof.mask_mean)
    if not proof.compared:  # it is the proved route
        return None
    usual = listed.like.study(_limits)
    for bound, location in proof.limits.items():
        if bound not in usual:
            return Departure(condition, location, has_limit=True)
    for bound, location in usual.items():
        if bound not in proof.limits and not proof.has_other_outputs:
            return Departure(condition, _line_only_under(listed, condition, Condition()) or location, has_limit=False)
    return None


def _limits(model: ModelCase) -> Mapping[int, Location | None]:
    return limits_of(model.scope.nodes)


def _by_its_masks(listed: Listings, condition: Condition, proof: Proof) -> Departure | None:
    """Compare what a route drops with what float64 does in the same mode."""
    usual = listed.proof(condition.in_float64)
    if not isinstance(usual, Proof) or _are_alike(proof.drops, usual.drops):
        return None
    if any(node.name == MEAN_DROPOUT for node in listed.like.trace.nodes):  # eval mode drops already
        return None
    further = [location for location in proof.drawn_at if location not in usual.drawn_at]
    location = further[0] if further else _line_only_under(listed, condition, condition.in_float64)
    return Departure(condition, location, drops=(proof.drops, usual.drops))


def _are_alike(ours: Drops, theirs: Drops) -> bool:
    if len(ours) != len(theirs):
        return False
    for rate, other_rate in zip(sorted(ours), sorted(theirs), strict=True):
        if ours[rate] != theirs[other_rate] or abs(rate - other_rate) > _SAME_RATE:
            return False
    return True


def _line_only_under(listed: Listings, condition: Condition, other: Condition) -> Location | None:
    output = next(iter(per_image_outputs(listed.trace(condition)).values()))
    return line_only_there(output, listed.trace(other), levels=None)


def _simplest(listed: Listings, departure: Departure) -> Departure:
    """Drop each trait of the condition without which the model departs all the same."""
    for simpler in departure.condition.simpler():
        with suppress(Crash, Unsupported):
            other = _departure(listed, simpler)
            if other:
                return _simplest(listed, other)
    return departure


def _is_of_a_cast(condition: Condition, crash: Crash) -> bool:
    """Tell whether two dtypes meet after a cast to 16 bits. Under bfloat16 autocast every model has to run."""
    if condition.dtype.itemsize > 2 or (condition.autocast and condition.dtype is torch.bfloat16):
        return False
    return bool(MIXED_DTYPES.search(crash.error))
