"""Try one reading of the arguments, with the sizes that it cannot set held at the model's own."""

from contextlib import suppress
from dataclasses import replace

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.family_calibration import (
    with_own_stride,
    with_own_tubelet,
)
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import GRID, IMAGE, INDICES, PATCH, STRUCTURE, Role
from vitspec.implementations.arguments.trials import Trial, attempt, climb
from vitspec.implementations.layouts import Layout
from vitspec.implementations.running.construction import Refusal
from vitspec.implementations.running.observation import commonest_axis, has_stem, tilings

_STAGE_PATCH = (4, 4)  # supposed of a model with windows or stages, until its own is seen
_STEM_STRIDES = (2, 4, 16, 32)
_USUAL_PATCH = (16, 16)
_WIDEST_PATCH = (32, 32)  # supposed until the model's own is seen


def try_reading(plan: Plan, settings: Settings) -> Trial:
    plan = _anchored(plan, settings)
    trial = _first_build(plan, settings)
    if trial.plan.roles != plan.roles:  # some guesses were rejected, which may leave others without support
        return try_reading(replace(trial.plan, observed=replace(plan.observed, patch=None)), settings)
    if plan.blueprint.access.harness:
        return _with_own_width(trial, settings)
    trial = with_own_tubelet(trial, settings)
    if trial.plan.has_windows_or_stages:
        return with_own_stride(_with_own_width(trial, settings), settings)
    return _with_stem(_with_own_width(_with_own_patch(trial, settings), settings), settings)


def _first_build(plan: Plan, settings: Settings) -> Trial:
    if plan.observed.patch is None or plan.has_windows_or_stages:
        return climb(plan, settings)
    with suppress(Refusal):
        return climb(plan, settings)
    # The supposed patch may be all that was refused, so look at the model at its own image size.
    trial = climb(plan.keeping(IMAGE) if plan.has(IMAGE) else plan.observing(patch=(4, 4)), settings)
    if plan.varies(IMAGE) and (tiles := tilings(trial.made.model)):
        with suppress(Refusal):
            return climb(plan.observing(patch=tiles[0][1:]), settings)
    return replace(trial, plan=trial.plan.observing(patch=None)) if plan.has(IMAGE) else trial


def _anchored(plan: Plan, settings: Settings) -> Plan:
    """Hold the sizes that cannot be varied safely, because one that they must agree with is out of reach."""
    access = plan.blueprint.access
    if access.harness:
        plan = plan.observing(patch=(1, 1), channels=3)
        if access.harness.grid and not plan.has(IMAGE | GRID):
            plan = plan.keeping({Role.WINDOW}).observing(image=access.harness.grid)
    elif access.channels.is_absent:
        plan = plan.observing(channels=1)
    if access.cell and not settings.input_shape:
        plan = replace(plan, family=replace(plan.family, free_image=True), stride=access.cell)
    if settings.input_shape:
        plan = plan.taking(settings.input_shape)
    if not plan.has({Role.HEADS, Role.HEAD_SIZE}):
        plan = plan.keeping({Role.WIDTH, Role.INNER})
    if plan.family.stages > 1 and not plan.has({Role.WIDTH, Role.HEAD_SIZE}):
        plan = plan.keeping({Role.HEADS})
    if not plan.has({Role.DEPTH}) and plan.family.stages == 1:
        plan = plan.keeping(INDICES)
    if access.harness or access.cell:
        return plan
    if plan.has_windows_or_stages and plan.knows_image:
        if not plan.has(PATCH | GRID) and not plan.held.image:
            plan = plan.observing(patch=_STAGE_PATCH)
    elif not plan.has(IMAGE | GRID):
        plan = plan.keeping(PATCH)
        if plan.varies(PATCH) and not plan.held.image:
            plan = plan.observing(patch=_USUAL_PATCH)
    elif plan.has(IMAGE) and not plan.has(PATCH | GRID) and not plan.held.image:
        plan = plan.observing(patch=_WIDEST_PATCH)
    return plan if plan.varies(STRUCTURE) else plan.keeping(set(Role))


def _with_own_patch(trial: Trial, settings: Settings) -> Trial:
    """Where no argument sets the patch, size the images by the one that the model has."""
    plan = trial.plan
    if plan.has(PATCH | GRID) or not plan.varies(IMAGE) or plan.held.image or plan.family.layout is Layout.SIGNAL:
        return trial
    for _, *patch in tilings(trial.made.model)[:2]:
        if tuple(patch) == plan.held.patch and trial.runs:
            break
        with suppress(Refusal):
            if (other := climb(plan.observing(patch=tuple(patch)), settings)).runs:
                return other
    return trial


def _with_own_width(trial: Trial, settings: Settings) -> Trial:
    """Where no argument sets the width, draw only head counts that divide the model's own."""
    plan = trial.plan
    if not plan.varies({Role.HEADS}) or plan.has({Role.WIDTH, Role.HEAD_SIZE}):
        return trial
    return climb(plan.observing(width=commonest_axis(trial.made.model)), settings)


def _with_stem(trial: Trial, settings: Settings) -> Trial:
    """A convolutional stem may leave nothing of a small image."""
    if trial.runs or trial.plan.held.image or not trial.plan.varies(IMAGE) or not has_stem(trial.made.model):
        return trial
    for stride in _STEM_STRIDES:
        with suppress(Refusal):
            if (other := attempt(replace(trial.plan, stride=stride), trial.size, settings)).runs:
                return other
    return trial
