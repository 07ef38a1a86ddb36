"""Choose among the readings of a constructor's arguments by building the model and watching it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.anchoring import try_reading
from vitspec.implementations.arguments.blueprint import Blueprint, Path, Values, dotted
from vitspec.implementations.arguments.family import Family
from vitspec.implementations.arguments.family_calibration import (
    best_family,
    doubled,
    with_room_for_windows,
)
from vitspec.implementations.arguments.held import Held
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.readings import readings
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, STRUCTURE, WIDTHS, Role
from vitspec.implementations.arguments.trials import NeverRan, Trial, attempt
from vitspec.implementations.arguments.vocabulary import settled
from vitspec.implementations.layouts import Layout
from vitspec.implementations.running.construction import LARGE_MODEL, Refusal, construct, parameter_count
from vitspec.implementations.running.inputs import OneBatchOnly
from vitspec.implementations.running.observation import fingerprint, run, shapes

_GEOMETRY = IMAGE | PATCH | GRID | {Role.PIXELS}
# What to leave at its default, in turn, when a constructor refuses every size.
_RETREATS: tuple[set[Role], ...] = (
    set(),
    {Role.DROPOUT},
    PATCH,
    IMAGE,
    _GEOMETRY,
    WIDTHS | {Role.HIDDEN},
    {Role.DEPTH},
    set(Role),
)
_FAMILY_RETREATS = 3  # after those, the reading as a plain ViT is the better retreat
_FAMILY_READINGS = 4


@dataclass(frozen=True)
class Calibration:
    trial: Trial
    trusted: frozenset[Path]  # the arguments whose meaning is settled
    notes: tuple[str, ...]
    settings: Settings  # with any input shape as vitspec has it, channels first


def calibrate(blueprint: Blueprint, given: Values, settings: Settings) -> Calibration:
    """Raises Refusal if no reading builds, and NeverRan if the model takes no input that could be thought of."""
    trial = _best_family(blueprint, given, settings)
    members = dict(blueprint.walk())
    notes = [
        f"{dotted(path)} is not a named argument, so it was passed unchecked." for path in given if path not in members
    ]
    if swallowed := _swallowed(trial, settings):
        notes.append(f"Guessed through **kwargs to no effect, so dropped: {', '.join(map(dotted, swallowed))}.")
        blueprint = trial.plan.blueprint
        for path in swallowed:
            blueprint = blueprint.having(path, None)
        trial = _best_family(blueprint, given, settings)
    if not trial.runs and (obscure := trial.plan.obscure()) and (other := _nearer_defaults(trial, settings)):
        kept = ", ".join(map(dotted, sorted(other.plan.kept - trial.plan.kept)))
        notes.append(f"{kept} kept the default, which {', '.join(map(dotted, obscure))} may depend on.")
        trial = other
    trial = with_room_for_windows(trial, settings)
    plan = trial.plan
    shape_is_known = plan.knows_image or settings.input_shape or isinstance(trial.outcome, OneBatchOnly)
    if isinstance(trial.outcome, Exception) and not shape_is_known:
        raise NeverRan(trial)
    trusted = set(_trusted(trial))
    if parameter_count(trial.made.model) > LARGE_MODEL:
        plan = _set_aside(plan, Role.CHANNELS, trial)  # so few cases will be built that more probes would not pay
    elif plan.varies(STRUCTURE):
        for role, idle in ((Role.CHANNELS, _channels_idle), (Role.CLASSES, _classes_idle)):
            if plan.varies({role}) and idle(trial, settings):
                names = ", ".join(dotted(path) for path, each in plan.varied.items() if each is role)
                notes.append(f"{names} does not change the {'input' if role is Role.CHANNELS else 'output'}'s size.")
                plan = _set_aside(plan, role, trial)
            elif role is Role.CLASSES and trial.runs:
                trusted |= {path for path, each in plan.varied.items() if each is role and _is_named_so(plan, path)}
        plan = replace(plan, oblong=_takes_pairs(trial, settings), free_width=_width_is_free(trial, settings))
    return Calibration(replace(trial, plan=plan), frozenset(trusted), tuple(notes), settings)


def _best_family(blueprint: Blueprint, given: Values, settings: Settings) -> Trial:
    return best_family(blueprint, given, settings, partial(_best_reading, blueprint, given, settings))


def _best_reading(blueprint: Blueprint, given: Values, settings: Settings, family: Family, is_hasty: bool) -> Trial:
    # Only refusals lead to a retreat. A crash at a size that the constructor accepted is the model's fault, and
    # retreating to the defaults would hide it.
    refusals = []
    for retreat in _RETREATS[: _FAMILY_RETREATS if is_hasty else None]:
        best: Trial | None = None
        for reading in islice(readings(blueprint, given, family), _FAMILY_READINGS if is_hasty else None):
            if retreat and reading.keeping(retreat) == reading:
                continue
            try:
                trial = try_reading(reading.keeping(retreat), settings)
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            except OverLimit:
                if best is None:
                    raise
                continue  # a likelier reading gave a small model, so this one is wrong
            if trial.runs and not trial.doubts:
                return trial
            if best is None or _merit(trial) > _merit(best):
                best = trial
        if best:
            return best
    raise refusals[0]


def _nearer_defaults(trial: Trial, settings: Settings) -> Trial | None:
    """A crash is not the model's fault if a drawn size contradicts a default that was not understood."""
    for retreat in (_GEOMETRY, WIDTHS | {Role.HIDDEN}, {Role.DEPTH}):
        if (plan := replace(trial.plan.keeping(retreat), observed=Held())).kept != trial.plan.kept:
            with suppress(Refusal, OverLimit):
                if (other := try_reading(plan, settings)).runs:
                    return other
    return None


def _merit(trial: Trial) -> tuple[bool, int]:
    return trial.runs, -len(trial.doubts) if trial.runs else 0


def _swallowed(trial: Trial, settings: Settings) -> list[Path]:
    plan, slots = trial.plan, trial.plan.blueprint.slots()
    values = plan.values(trial.size)
    hoped = [path for path, role in plan.varied.items() if not slots[path].named and role is not Role.DROPOUT]
    if not hoped:
        return []
    before = fingerprint(construct(plan.blueprint, values, settings.seed, settings).model)

    def matter(paths: list[Path]) -> bool:
        twice = {path: doubled(values[path]) for path in paths}
        try:
            return fingerprint(construct(plan.blueprint, values | twice, settings.seed, settings).model) != before
        except Refusal:
            return True  # it was looked at

    # All at once first, since a model that swallows everything is built at its full size each time.
    return [path for path in hoped if not matter([path])] if matter(hoped) else hoped


def _channels_idle(trial: Trial, settings: Settings) -> bool:
    if trial.plan.held.channels:
        return not settings.input_shape and not trial.plan.has({Role.CHW, Role.HWC})
    size = replace(trial.size, channels=1)
    try:
        made = construct(trial.plan.blueprint, trial.plan.values(size), settings.seed, settings)
    except Refusal:
        return False
    same = shapes(made.model) == shapes(trial.made.model)
    return same and isinstance(run(made, trial.plan.input_shape(size), settings), Exception)


def _classes_idle(trial: Trial, settings: Settings) -> bool:
    if not trial.runs or trial.shows(Role.CLASSES):
        return False
    # An output of another size that still follows the argument is the model's mistake, not a wrong guess.
    with suppress(Refusal):
        return (
            attempt(trial.plan, replace(trial.size, classes=trial.size.classes + 2), settings).outcome == trial.outcome
        )
    return True


def _set_aside(plan: Plan, role: Role, trial: Trial) -> Plan:
    if role is Role.CHANNELS:
        plan = plan.observing(channels=plan.channels(trial.size))
    return plan.keeping({role})


def _takes_pairs(trial: Trial, settings: Settings) -> bool:
    plan = trial.plan
    if plan.family.layout is Layout.SIGNAL or (plan.family.free_image and not plan.held.image):
        return True
    # One number for the patches along a side means a square grid, whatever the image argument could say.
    if plan.held.image or plan.has({Role.GRID}) or not plan.varies(IMAGE):
        return False
    if not plan.has(PATCH) and plan.has(GRID):
        return False
    if not plan.varies({Role.IMAGE}):
        return plan.has({Role.IMAGE_HEIGHT}) == plan.has({Role.IMAGE_WIDTH})
    roles = {path: Role.IMAGE_PAIR if role is Role.IMAGE else role for path, role in plan.roles.items()}
    with suppress(Refusal):
        paired = attempt(replace(plan, roles=roles), trial.size, settings)
        return paired.runs and shapes(paired.made.model) == shapes(trial.made.model)
    return False


def _width_is_free(trial: Trial, settings: Settings) -> bool:
    plan = trial.plan
    if not all(plan.varies({role}) for role in (Role.WIDTH, Role.HEADS, Role.HEAD_SIZE)):
        return False
    with suppress(Refusal):
        return attempt(replace(plan, free_width=True), trial.size, settings).runs
    return False


def _is_named_so(plan: Plan, path: Path) -> bool:
    return settled(path) and not plan.blueprint.slots()[path].means


def _trusted(trial: Trial) -> Iterator[Path]:
    plan, slots = trial.plan, trial.plan.blueprint.slots()
    values = plan.values(trial.size)
    learned = {role for path, role in plan.roles.items() if slots[path].means}
    for path, role in plan.roles.items():
        if values.get(path) is None or role in learned:  # which is no promise, and may share its job with this one
            continue
        by_name = settled(path) and role is not Role.CLASSES and (slots[path].named or path not in plan.given)
        if by_name or trial.shows(role):
            yield path
