"""Choose among the readings of a constructor's arguments by building the model and watching it.

These are steps 4 to 7 of the search, whose whole order is in `vitspec.implementations.reaching.search`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.anchoring import try_reading, with_room_for_windows
from vitspec.implementations.arguments.experiments import Experiment
from vitspec.implementations.arguments.family import PLAIN, ModelFamily
from vitspec.implementations.arguments.family_readings import families, is_mask_ratio, last_resorts
from vitspec.implementations.arguments.held import FixedSizes
from vitspec.implementations.arguments.least_side import with_least_side
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.readings import readings, unguessable
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, STRUCTURE, WIDTHS, Role
from vitspec.implementations.arguments.signature import ConstructorSignature, Path, Values, dotted
from vitspec.implementations.arguments.trials import Builder, NeverRan, Trial
from vitspec.implementations.arguments.vocabulary import is_list, is_number, settled
from vitspec.implementations.layouts import InputLayout, layouts_of
from vitspec.implementations.running.construction import LARGE_MODEL, ConstructorRefusal, parameter_count
from vitspec.implementations.running.inputs import OneBatchOnly
from vitspec.implementations.running.observation import reader

_GEOMETRY = IMAGE | PATCH | GRID | {Role.PIXELS}
_ALL_WIDTHS = WIDTHS | {Role.HIDDEN}
# What to leave at its default, in turn, when a constructor refuses every size.
_RETREATS: tuple[set[Role], ...] = (
    set(),
    {Role.DROPOUT},
    PATCH,
    IMAGE,
    _GEOMETRY,
    _ALL_WIDTHS,
    {Role.DEPTH},
    set(Role),
)
# A family gets only this many of each, if the model can also be read as a plain ViT. That is the better retreat.
_FAMILY_RETREATS = 3
_FAMILY_READINGS = 4


@dataclass(frozen=True)
class Calibration:
    """The reading that was chosen, with the build that bore it out."""

    trial: Trial
    trusted: frozenset[Path]  # the arguments whose meaning is settled
    notes: tuple[str, ...]

    @property
    def settings(self) -> Settings:
        """With any input shape as vitspec has it, channels first."""
        return self.trial.settings


def calibrate(signature: ConstructorSignature, given: Values, builder: Builder) -> Calibration:
    """Find the best reading for one way of calling a model, and then test by experiment what its names promise.

    Raises ConstructorRefusal if no reading builds, and NeverRan if the model takes no input that could be thought of.
    """
    trial = _ReadingSearch(signature, given, builder).best_trial()
    members = dict(signature.walk())
    notes = []
    for path in given:
        if path not in members:
            notes.append(f"{dotted(path)} is not a named argument, so it was passed unchecked.")

    swallowed = _swallowed(trial)
    if swallowed:
        notes.append(f"Guessed through **kwargs to no effect, so dropped: {_listed(swallowed)}.")
        signature = trial.plan.signature
        for path in swallowed:
            signature = signature.having(path, None)
        trial = _ReadingSearch(signature, given, builder).best_trial()

    if not trial.runs and trial.plan.obscure():
        other = _nearer_defaults(trial)
        if other:
            kept = sorted(other.plan.kept - trial.plan.kept)
            notes.append(f"{_listed(kept)} kept the default, which {_listed(trial.plan.obscure())} may depend on.")
            trial = other

    trial = with_least_side(trial)
    if trial.plan.least_side:
        side = trial.plan.least_side
        notes.append(f"No grid below {side} x {side} was drawn, since those crash or leave a selection idle.")

    trial = with_room_for_windows(trial)
    shape_is_known = trial.plan.knows_image or trial.settings.input_shape or isinstance(trial.outcome, OneBatchOnly)
    if not trial.runs and not shape_is_known:
        raise NeverRan(trial)
    return _confirmed(trial, notes)


def _listed(paths: Iterable[Path]) -> str:
    return ", ".join(map(dotted, paths))


class _ReadingSearch:
    """Tries the families of one constructor in order, and within each its retreats and its readings."""

    def __init__(self, signature: ConstructorSignature, given: Values, builder: Builder) -> None:
        self.signature, self.given, self.builder = signature, given, builder
        self.shape = builder.settings.input_shape
        is_image = not self.shape or layouts_of(self.shape) == [InputLayout.IMAGE]
        self.may_be_plain = is_image and not unguessable(signature, given)
        self.failures: list[Trial | ConstructorRefusal | OverLimit] = []  # the most telling first

    def best_trial(self) -> Trial:
        """Return the first trial that runs, or else the most telling one that was built. Raises Refusal.

        A family that the names point to counts only if the model runs as one of it, and its arguments matter.
        """
        as_family = self._first_running(families(self.signature, self.given, self.shape))
        if as_family and (not self.may_be_plain or _family_matters(as_family)):
            return as_family
        if self.may_be_plain:
            trial = self._first_running([PLAIN]) or as_family
            if trial:
                return trial

        likelier_failures = list(self.failures)
        trial = self._first_running(last_resorts(self.signature, self.given, self.shape))
        if trial:
            return trial
        errors = []
        for failure in likelier_failures or self.failures:
            if isinstance(failure, Trial):
                return failure
            errors.append(failure)
        raise errors[0]

    def _first_running(self, candidates: Iterable[ModelFamily]) -> Trial | None:
        access = self.signature.access
        for family in candidates:
            if family.layout is not InputLayout.IMAGE and (access.cell or access.harness):
                continue  # such a call is given images
            try:
                trial = self._best_reading(family)
            except (ConstructorRefusal, OverLimit) as error:
                if family == PLAIN and isinstance(error, OverLimit):
                    raise
                self._note_failure(family, error)
                continue
            # Without patches, a model that takes a sequence may as well be one of text.
            has_patches = trial.plan.has(PATCH) or reader(trial.made.model) is not None or self.shape
            if trial.runs and (family.layout is not InputLayout.SIGNAL or has_patches):
                return trial
            if not (trial.runs and self.may_be_plain):
                self._note_failure(family, trial)
        return None

    def _note_failure(self, family: ModelFamily, failure: Trial | ConstructorRefusal | OverLimit) -> None:
        if family == PLAIN:
            self.failures.insert(0, failure)
        else:
            self.failures.append(failure)

    def _best_reading(self, family: ModelFamily) -> Trial:
        """Return the first reading that runs and leaves no doubt, or else the best of the first round that builds.

        Only refusals lead to the next round. A crash at a size that the constructor accepted is the model's fault,
        and retreating to the defaults would hide it.
        """
        refusals = []
        for plans in self._rounds(family):
            best: Trial | None = None
            for plan in plans:
                try:
                    trial = try_reading(plan, self.builder)
                except ConstructorRefusal as refusal:
                    refusals.append(refusal)
                    continue
                except OverLimit:
                    if best is None:
                        raise
                    continue  # a likelier reading gave a small model, so this one is wrong
                if trial.runs and not trial.doubts:
                    return trial
                if best is None or _is_better(trial, best):
                    best = trial
            if best:
                return best
        raise refusals[0]

    def _rounds(self, family: ModelFamily) -> Iterator[Iterator[ArgumentPlan]]:
        """Yield, for each retreat in turn, the readings that it changes."""
        retreats, most_readings = _RETREATS, None
        if self.may_be_plain and family != PLAIN:
            retreats, most_readings = _RETREATS[:_FAMILY_RETREATS], _FAMILY_READINGS
        for retreat in retreats:
            yield _retreating(islice(readings(self.signature, self.given, family), most_readings), retreat)


def _retreating(plans: Iterable[ArgumentPlan], retreat: set[Role]) -> Iterator[ArgumentPlan]:
    for plan in plans:
        retreated = plan.keeping(retreat)
        if not retreat or retreated != plan:
            yield retreated


def _is_better(trial: Trial, best: Trial) -> bool:
    return trial.runs and (not best.runs or len(trial.doubts) < len(best.doubts))


def _nearer_defaults(trial: Trial) -> Trial | None:
    """Find a trial that runs with more sizes at their defaults.

    A crash is not the model's fault if a drawn size contradicts a default that was not understood.
    """
    for retreat in (_GEOMETRY, _ALL_WIDTHS, {Role.DEPTH}):
        plan = replace(trial.plan.keeping(retreat), observed=FixedSizes())
        if plan.kept == trial.plan.kept:
            continue
        try:
            other = try_reading(plan, trial.builder)
        except (ConstructorRefusal, OverLimit):
            continue
        if other.runs:
            return other
    return None


def _confirmed(trial: Trial, notes: list[str]) -> Calibration:
    """Test whether the channels and the classes act, and whether pairs and a free width are taken."""
    plan, trusted, notes = trial.plan, set(_trusted(trial)), list(notes)
    if parameter_count(trial.made.model) > LARGE_MODEL:
        plan = _with_channels_held(trial)  # so few cases will be built that more experiments would not pay
    elif plan.varies(STRUCTURE):
        channels, classes = plan.varied_as(Role.CHANNELS), plan.varied_as(Role.CLASSES)
        if channels and _channels_are_idle(trial):
            notes.append(f"{_listed(channels)} does not change the input's size.")
            plan = _with_channels_held(trial)
        if classes and _classes_are_idle(trial):
            notes.append(f"{_listed(classes)} does not change the output's size.")
            plan = plan.keeping({Role.CLASSES})
        elif trial.runs:
            slots = plan.signature.slots()
            trusted |= {path for path in classes if settled(path) and not slots[path].means}
        plan = replace(plan, oblong=_takes_pairs(trial), free_width=_width_is_free(trial))
    return Calibration(replace(trial, plan=plan), frozenset(trusted), tuple(notes))


def _with_channels_held(trial: Trial) -> ArgumentPlan:
    return trial.plan.observing(channels=trial.plan.channels(trial.size)).keeping({Role.CHANNELS})


def _trusted(trial: Trial) -> Iterator[Path]:
    """Yield the arguments whose names leave no doubt, or that the model bears out."""
    plan, slots, values = trial.plan, trial.plan.signature.slots(), trial.values
    # A learned role is no promise, and the argument that has it may share its job with a named one.
    learned = {role for path, role in plan.roles.items() if slots[path].means}
    for path, role in plan.roles.items():
        if values.get(path) is None or role in learned:
            continue
        by_name = settled(path) and role is not Role.CLASSES and (slots[path].named or path not in plan.given)
        if by_name or trial.shows(role):
            yield path


def _doubled(value: Any) -> Any:
    if is_list(value):
        return type(value)(map(_doubled, value))
    if is_number(value):
        return 2 * value
    return value


def _family_matters(trial: Trial) -> bool:
    """Tell whether changing the family's arguments changes the model.

    A config that several models share may hold a window or a decoder's sizes that this one never reads.
    """
    family = trial.plan.family
    if family.stages > 1 or family.layout is not InputLayout.IMAGE:
        return True
    experiment = Experiment.on(trial)
    halved = {}
    for path, slot in trial.plan.signature.slots().items():
        value = experiment.values.get(path, slot.default)
        if is_mask_ratio(path, value):
            halved[path] = value / 2
    if family.mask_ratio and not halved:  # it is an argument of the forward pass
        return True
    doubled = {path: _doubled(experiment.values[path]) for path in family.roles if path in experiment.values}
    base, changed = experiment.base, experiment.build(doubled | halved)
    return changed is None or changed.parameter_shapes != base.parameter_shapes or changed.steps != base.steps


def _swallowed(trial: Trial) -> list[Path]:
    """List the sizes that were guessed through **kwargs and have no effect on the model."""
    plan, slots, values = trial.plan, trial.plan.signature.slots(), trial.values
    hoped_for = [path for path, role in plan.varied.items() if not slots[path].named and role is not Role.DROPOUT]
    if not hoped_for:
        return []
    fresh = trial.builder.build(plan.signature, values)  # a forward pass may have changed the trial's own
    experiment = Experiment(plan.signature, values, fresh, None, trial.builder)

    def have_effect(paths: list[Path]) -> bool:
        base, changed = experiment.base, experiment.build({path: _doubled(values[path]) for path in paths})
        if changed is None:
            return True  # the constructor has looked at them
        return changed.parameter_shapes != base.parameter_shapes or changed.numbers != base.numbers

    # All at once first, since a model that swallows everything is built at its full size each time.
    if not have_effect(hoped_for):
        return hoped_for
    return [path for path in hoped_for if not have_effect([path])]


def _channels_are_idle(trial: Trial) -> bool:
    """Tell whether the model stays as it is when it is built for one channel, and then refuses such images."""
    plan = trial.plan
    if plan.held.channels:
        return not trial.settings.input_shape and not plan.has({Role.CHW, Role.HWC})
    size = replace(trial.size, channels=1)
    experiment = Experiment.on(trial)
    changed = experiment.build(plan.values(size), plan.input_shape(size))
    return changed is not None and changed.parameter_shapes == experiment.base.parameter_shapes and not changed.runs


def _classes_are_idle(trial: Trial) -> bool:
    """Tell whether the outputs keep their shapes with more classes.

    An output of another size that still follows the argument is the model's mistake, not a wrong guess.
    """
    if not trial.runs or trial.shows(Role.CLASSES):
        return False
    size = replace(trial.size, classes=trial.size.classes + 2)
    changed = Experiment.on(trial).build(trial.plan.values(size))
    return changed is None or changed.outcome == trial.outcome


def _takes_pairs(trial: Trial) -> bool:
    """Tell whether the model can be asked for oblong images."""
    plan = trial.plan
    if plan.family.layout is InputLayout.SIGNAL or (plan.family.free_image and not plan.held.image):
        return True
    # One number for the patches along a side means a square grid, whatever the image argument could say.
    if plan.held.image or plan.has({Role.GRID}) or not plan.varies(IMAGE):
        return False
    if not plan.has(PATCH) and plan.has(GRID):
        return False
    if not plan.varies({Role.IMAGE}):
        return plan.has({Role.IMAGE_HEIGHT}) == plan.has({Role.IMAGE_WIDTH})

    pairs = {path: Role.IMAGE_PAIR for path, role in plan.roles.items() if role is Role.IMAGE}
    experiment = Experiment.on(trial)
    changed = experiment.build(replace(plan, roles={**plan.roles, **pairs}).values(trial.size))
    return changed is not None and changed.runs and changed.parameter_shapes == experiment.base.parameter_shapes


def _width_is_free(trial: Trial) -> bool:
    """Tell whether the width, the heads and their size are three arguments, and the model runs with them so."""
    plan = trial.plan
    if not all(plan.varies({role}) for role in (Role.WIDTH, Role.HEADS, Role.HEAD_SIZE)):
        return False
    changed = Experiment.on(trial).build(replace(plan, free_width=True).values(trial.size))
    return changed is not None and changed.runs
