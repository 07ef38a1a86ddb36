"""Try one reading of the arguments, with the sizes that it cannot set held at the model's own.

A size can only be drawn if all that must agree with it follow. Where no argument sets the patch, say, the images must
be multiples of the model's own, which is first supposed, then measured on a build, and then held in the plan.
"""

from dataclasses import replace

from torch import nn

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.experiments import Experiment
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import GRID, IMAGE, INDICES, PATCH, STRUCTURE, Role
from vitspec.implementations.arguments.trials import Builder, Trial, attempt, first_buildable_size
from vitspec.implementations.layouts import InputLayout
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.implementations.running.inputs import tells_its_image
from vitspec.implementations.running.observation import commonest_axis, has_stem, reader, tilings
from vitspec.implementations.running.stages import first_stride, own_window, windowed_image

_STAGE_PATCH = (4, 4)  # supposed of a model with windows or stages, until its own is seen
_STEM_STRIDES = (2, 4, 16, 32)
_USUAL_PATCH = (16, 16)
_WIDEST_PATCH = (32, 32)  # supposed until the model's own is seen
_NEAR = 1.5  # a measured stride is rounded to a power of two, so a patch within this factor of it is believed


def try_reading(plan: ArgumentPlan, builder: Builder) -> Trial:
    """Build a model by one reading, and fit the plan to what it shows. Raises ConstructorRefusal if no size builds."""
    plan = _anchored(plan, builder.settings)
    trial = _first_build(plan, builder)
    if trial.plan.roles != plan.roles:  # some guesses were rejected, which may leave others without support
        return try_reading(replace(trial.plan, observed=replace(plan.observed, patch=None)), builder)
    if plan.signature.access.harness:
        return _with_own_width(trial)

    trial = _with_own_tubelet(trial)
    if trial.plan.has_windows_or_stages:
        trial = _with_own_width(trial)
        return _with_own_stride(trial)
    trial = _with_own_patch(trial)
    trial = _with_own_width(trial)
    return _with_stem(trial)


def _anchored(plan: ArgumentPlan, settings: Settings) -> ArgumentPlan:
    """Hold the sizes that cannot be varied safely, because one that they must agree with is out of reach."""
    plan = _fitted_to_the_call(plan, settings)
    if not plan.has({Role.HEADS, Role.HEAD_SIZE}):
        plan = plan.keeping({Role.WIDTH, Role.INNER})
    if plan.family.stages > 1 and not plan.has({Role.WIDTH, Role.HEAD_SIZE}):
        plan = plan.keeping({Role.HEADS})
    if not plan.has({Role.DEPTH}) and plan.family.stages == 1:
        plan = plan.keeping(INDICES)
    if plan.signature.access.harness or plan.signature.access.cell:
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
    if not plan.varies(STRUCTURE):
        return plan.keeping(set(Role))
    return plan


def _fitted_to_the_call(plan: ArgumentPlan, settings: Settings) -> ArgumentPlan:
    """Hold the sizes that the way of calling the model, or the user's input shape, fixes."""
    access = plan.signature.access
    if access.harness:
        plan = plan.observing(patch=(1, 1), channels=3)
        if access.harness.grid and not plan.has(IMAGE | GRID):
            plan = plan.keeping({Role.WINDOW}).observing(image=access.harness.grid)
    elif access.channels.is_absent:
        plan = plan.observing(channels=1)
    if settings.input_shape:
        return plan.taking(settings.input_shape)
    if access.cell:
        return replace(plan.in_family(free_image=True), stride=access.cell)
    return plan


def _first_build(plan: ArgumentPlan, builder: Builder) -> Trial:
    if plan.observed.patch is None or plan.has_windows_or_stages:
        return first_buildable_size(plan, builder)
    trial = _if_it_builds(plan, builder)
    if trial:
        return trial

    # The supposed patch may be all that was refused, so look at the model at its own image size.
    if not plan.has(IMAGE):
        return first_buildable_size(plan.observing(patch=(4, 4)), builder)
    trial = first_buildable_size(plan.keeping(IMAGE), builder)
    tiles = tilings(trial.made.model)
    if plan.varies(IMAGE) and tiles:
        with_own_patch = _if_it_builds(plan.observing(patch=tiles[0][1:]), builder)
        if with_own_patch:
            return with_own_patch
    return replace(trial, plan=trial.plan.observing(patch=None))


def _if_it_builds(plan: ArgumentPlan, builder: Builder) -> Trial | None:
    try:
        return first_buildable_size(plan, builder)
    except ConstructorRefusal:
        return None


def _refitted(trial: Trial, plan: ArgumentPlan) -> Trial:
    """Return a trial of the new plan if the model runs under it, and else the old trial."""
    other = _if_it_builds(plan, trial.builder)
    if other and other.runs:
        return other
    return trial


def _with_own_patch(trial: Trial) -> Trial:
    """Where no argument sets the patch, size the images by the one that the model has."""
    plan = trial.plan
    if plan.has(PATCH | GRID) or not plan.varies(IMAGE) or plan.held.image or plan.family.layout is InputLayout.SIGNAL:
        return trial
    for _, height, width in tilings(trial.made.model)[:2]:
        if (height, width) == plan.held.patch and trial.runs:
            break
        other = _refitted(trial, plan.observing(patch=(height, width)))
        if other is not trial:
            return other
    return trial


def _with_own_width(trial: Trial) -> Trial:
    """Where no argument sets the width, draw only head counts that divide the model's own."""
    plan = trial.plan
    if not plan.varies({Role.HEADS}) or plan.has({Role.WIDTH, Role.HEAD_SIZE}):
        return trial
    return first_buildable_size(plan.observing(width=commonest_axis(trial.made.model)), trial.builder)


def _with_stem(trial: Trial) -> Trial:
    """Try larger images for a model that crashes, since a convolutional stem may leave nothing of a small one."""
    if trial.runs or trial.plan.held.image or not trial.plan.varies(IMAGE) or not has_stem(trial.made.model):
        return trial
    for stride in _STEM_STRIDES:
        try:
            other = attempt(replace(trial.plan, stride=stride), trial.size, trial.builder)
        except ConstructorRefusal:
            continue
        if other.runs:
            return other
    return trial


def _with_own_stride(trial: Trial) -> Trial:
    """Measure the pixels between tokens where no drawn patch sets them, since windows and mergers count tokens."""
    plan = trial.plan
    if not trial.runs or plan.varies(PATCH) or plan.has(GRID) or plan.held.image or plan.family.layout.has_time:
        return trial
    if any(role in PATCH and path in plan.given for path, role in plan.roles.items()):
        return trial
    patch = plan.geometry(trial.size).patch[0]
    stride = first_stride(trial.made, trial.input_shape, trial.settings)
    if not stride or patch / _NEAR < stride < patch * _NEAR:
        return trial
    return _refitted(trial, plan.observing(patch=(stride, stride)))


def _with_own_tubelet(trial: Trial) -> Trial:
    """Read the first convolution's stride in time where no argument sets it, since it drops what fills no patch."""
    plan, first = trial.plan, reader(trial.made.model)
    if plan.family.layout is InputLayout.SIGNAL and isinstance(first, nn.Conv1d) and not plan.has(PATCH):
        return _refitted(trial, plan.observing(patch=(1, first.stride[0])))
    if not plan.family.layout.has_time or not isinstance(first, nn.Conv3d) or plan.has({Role.TUBELET, Role.TUBE}):
        return trial

    image, patch, _ = plan.geometry(trial.size)
    if plan.varies(PATCH) and first.stride[0] == patch[0] and _tubelet_follows_patch(trial):
        fitted = plan.in_family(cubic_patch=True)
    else:
        fitted = plan.observing(tubelet=first.stride[0])
    if plan.observed.frames == image[0] and not plan.held.image:
        fitted = fitted.in_family(cubic_image=True).observing(frames=None)
    elif fitted.family.cubic_patch and plan.held.frames:
        fitted = fitted.observing(patch=patch)
    return _refitted(trial, fitted)


def _tubelet_follows_patch(trial: Trial) -> bool:
    """Halve the patch, and tell whether the stride in time is halved with it."""
    size = replace(trial.size, patch=trial.size.patch // 2)
    changed = Experiment.on(trial).build(trial.plan.values(size))
    if changed is None:
        return False
    first = reader(changed.made.model)
    return first is not None and first.stride[0] == trial.plan.geometry(size).patch[0]


def with_room_for_windows(trial: Trial) -> Trial:
    """Enlarge the image of a windowed model that no argument sizes, since the first that runs may be one window."""
    plan, model = trial.plan, trial.made.model
    if not trial.runs or plan.knows_image or trial.settings.input_shape or plan.family.layout is not InputLayout.IMAGE:
        return trial
    window = own_window(model)
    if not window or plan.has(GRID) or tells_its_image(model):
        return trial
    shape = windowed_image(trial.made, trial.input_shape, window, trial.settings)
    if shape is None:
        return trial
    return replace(trial, plan=plan.in_family(free_image=True).taking(shape))
