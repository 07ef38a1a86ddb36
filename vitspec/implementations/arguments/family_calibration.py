"""Confirm a model's family by building it, and measure what its arguments do not tell."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.blueprint import Blueprint, Values
from vitspec.implementations.arguments.family import PLAIN, Family
from vitspec.implementations.arguments.family_names import is_mask_ratio
from vitspec.implementations.arguments.family_readings import families, last_resorts
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.readings import unguessable
from vitspec.implementations.arguments.roles import GRID, PATCH, Role
from vitspec.implementations.arguments.trials import Trial, climb
from vitspec.implementations.layouts import Layout, layouts_of
from vitspec.implementations.running.clips import reader
from vitspec.implementations.running.construction import Refusal, construct
from vitspec.implementations.running.inputs import tells_its_image
from vitspec.implementations.running.observation import shapes
from vitspec.implementations.running.stages import first_stride, own_window, steps_of, windowed_image

_NEAR = 1.5  # a measured stride is rounded to a power of two, so a patch within this factor of it is believed


def best_family(
    blueprint: Blueprint, given: Values, settings: Settings, read: Callable[[Family, bool], Trial]
) -> Trial:
    """A family counts only if the model runs as one of it, and its arguments make a difference. Raises Refusal.

    `read` gives the best trial for a family; it is told whether there is a plain reading to fall back on.
    """
    is_image = not settings.input_shape or layouts_of(settings.input_shape) == [Layout.IMAGE]
    may_be_plain = is_image and not unguessable(blueprint, given)
    takes_images = blueprint.access.cell or blueprint.access.harness
    failures: list[Trial | Refusal | OverLimit] = []

    def first_running(options: Iterable[Family]) -> Trial | None:
        for family in (one for one in options if one.layout is Layout.IMAGE or not takes_images):
            try:
                trial = read(family, may_be_plain and family != PLAIN)
            except (Refusal, OverLimit) as error:
                if family == PLAIN and isinstance(error, OverLimit):
                    raise
                failures.insert(0 if family == PLAIN else len(failures), error)
                continue
            # Without patches, a model that takes a sequence may as well be one of text.
            has_patches = trial.plan.has(PATCH) or reader(trial.made.model) is not None or settings.input_shape
            if trial.runs and (family.layout is not Layout.SIGNAL or has_patches):
                return trial
            if not (trial.runs and may_be_plain):
                failures.insert(0 if family == PLAIN else len(failures), trial)
        return None

    trial = first_running(families(blueprint, given, settings.input_shape))
    if trial and (not may_be_plain or _family_matters(trial, settings)):
        return trial
    if trial := first_running([PLAIN] * may_be_plain) or trial:
        return trial
    likelier = list(failures)
    if trial := first_running(last_resorts(blueprint, given, settings.input_shape)):
        return trial
    failures = likelier or failures
    first = next((one for one in failures if isinstance(one, Trial)), failures[0])
    if isinstance(first, Exception):
        raise first
    return first


def doubled(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(doubled, value))
    return 2 * value if isinstance(value, int | float) and not isinstance(value, bool) else value


def with_own_stride(trial: Trial, settings: Settings) -> Trial:
    """Windows and mergers count tokens, so where no drawn patch sets their distance in pixels, measure it."""
    plan = trial.plan
    if not trial.runs or plan.varies(PATCH) or plan.has(GRID) or plan.held.image or plan.family.layout.has_time:
        return trial
    patch = plan.geometry(trial.size)[1][0]
    stride = first_stride(trial.made, plan.input_shape(trial.size), settings)
    is_passed = any(role in PATCH and path in plan.given for path, role in plan.roles.items())
    if stride and not is_passed and not patch / _NEAR < stride < patch * _NEAR:
        return _if_it_runs(plan.observing(patch=(stride, stride)), settings) or trial
    return trial


def with_own_tubelet(trial: Trial, settings: Settings) -> Trial:
    """A convolution drops the frames or samples that fill no patch, so where no argument sets its stride, read it."""
    plan, first = trial.plan, reader(trial.made.model)
    if plan.family.layout is Layout.SIGNAL and isinstance(first, nn.Conv1d) and not plan.has(PATCH):
        return _if_it_runs(plan.observing(patch=(1, first.stride[0])), settings) or trial
    if not plan.family.layout.has_time or not isinstance(first, nn.Conv3d) or plan.has({Role.TUBELET, Role.TUBE}):
        return trial
    image, patch, _ = plan.geometry(trial.size)
    fitted = plan.observing(tubelet=first.stride[0])
    if plan.varies(PATCH) and first.stride[0] == patch[0] and _tubelet_follows_patch(trial, settings):
        fitted = replace(plan, family=replace(plan.family, cubic_patch=True))
    if plan.observed.frames == image[0] and not plan.held.image:
        fitted = replace(fitted, family=replace(fitted.family, cubic_image=True)).observing(frames=None)
    elif fitted.family.cubic_patch and plan.held.frames:
        fitted = fitted.observing(patch=patch)
    return _if_it_runs(fitted, settings) or trial


def with_room_for_windows(trial: Trial, settings: Settings) -> Trial:
    """The first image that runs may lie within one window of a model that no argument sizes."""
    plan, model = trial.plan, trial.made.model
    if not trial.runs or plan.knows_image or settings.input_shape or plan.family.layout is not Layout.IMAGE:
        return trial
    if not (window := own_window(model)) or plan.has(GRID) or tells_its_image(model):
        return trial
    if (shape := windowed_image(trial.made, plan.input_shape(trial.size), window, settings)) is None:
        return trial
    return replace(trial, plan=replace(plan, family=replace(plan.family, free_image=True)).taking(shape))


def _family_matters(trial: Trial, settings: Settings) -> bool:
    """A config that several models share may hold a window or a decoder's sizes that this one never reads."""
    plan, family = trial.plan, trial.plan.family
    if family.stages > 1 or family.layout is not Layout.IMAGE:
        return True
    values, slots = plan.values(trial.size), plan.blueprint.slots()
    changes = {path: doubled(values[path]) for path in family.roles if path in values}
    ratios = {path: values.get(path, slot.default) for path, slot in slots.items()}
    halved = {path: value / 2 for path, value in ratios.items() if is_mask_ratio(path, value)}
    if family.mask_ratio and not halved:  # it is an argument of the forward pass
        return True
    try:
        other = construct(plan.blueprint, values | changes | halved, settings.seed, settings)
    except (Refusal, OverLimit):
        return True
    shape = plan.input_shape(trial.size)
    if shapes(other.model) != shapes(trial.made.model):
        return True
    return steps_of(other, shape, settings) != steps_of(trial.made, shape, settings)


def _tubelet_follows_patch(trial: Trial, settings: Settings) -> bool:
    plan, size = trial.plan, replace(trial.size, patch=trial.size.patch // 2)
    with suppress(Refusal):
        first = reader(construct(plan.blueprint, plan.values(size), settings.seed, settings).model)
        return first is not None and first.stride[0] == plan.geometry(size)[1][0]
    return False


def _if_it_runs(plan: Plan, settings: Settings) -> Trial | None:
    with suppress(Refusal):
        if (trial := climb(plan, settings)).runs:
            return trial
    return None
