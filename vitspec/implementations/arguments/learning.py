"""Learn what whole-number arguments do by changing them, where their names say nothing or mislead."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Path, Values, dotted
from vitspec.implementations.arguments.experiments import Experiment
from vitspec.implementations.arguments.options import options_of
from vitspec.implementations.arguments.plan import DROPOUT_RATE, Plan
from vitspec.implementations.arguments.readings import readings
from vitspec.implementations.arguments.roles import PATCH, Role
from vitspec.implementations.arguments.trials import PROBE, Trial
from vitspec.implementations.arguments.vocabulary import is_whole, meanings
from vitspec.implementations.running.construction import LARGE_MODEL, Refusal, construct, parameter_count
from vitspec.implementations.sizes import ladder

# Given to all the unknown arguments at once, so that each divides the others. 4 divides the probe's sizes too.
_FIRST_VALUES = (4, 8, 2, 16, 32, 64)
_SIZES_TRIED = 4
_MOST_UNKNOWN = 16
_SMALL, _LARGE, _SIDE = 500_000, 256, 24  # parameters; a number that is worth shrinking, and what it is tried at
# The roles whose arguments a model is held to, each with what else may look the same from outside.
_PROMISES = {
    Role.PATCH: {Role.PATCH},
    Role.WIDTH: {Role.WIDTH},
    Role.DEPTH: {Role.DEPTH},
    Role.HEADS: {Role.HEADS, Role.HEAD_SIZE},
}
_OF_A_PRESET = {*_PROMISES, Role.HEAD_SIZE, Role.HIDDEN, Role.RATIO}


@dataclass(frozen=True)
class Lesson:
    blueprint: Blueprint
    notes: tuple[str, ...]


def with_unknown_learned(
    blueprint: Blueprint, given: Values, unknown: Collection[Path], settings: Settings
) -> Blueprint | None:
    """From the shapes of the tensors alone, since nothing runs yet. None if no whole numbers build it."""
    slots = blueprint.slots()
    if len(unknown) > _MOST_UNKNOWN or any(slots[path].annotation not in (None, int, Any) for path in unknown):
        return None
    for path in unknown:
        blueprint = blueprint.having(path, replace(slots[path], means=()))
    plan = next(readings(blueprint, given))
    for size, value in product(list(ladder(PROBE))[::3][:_SIZES_TRIED], _FIRST_VALUES):
        values = plan.values(size) | dict.fromkeys(unknown, value)
        with suppress(Refusal, OverLimit):
            made = construct(blueprint, values, settings.seed, settings, quick=True)
            experiment = Experiment(blueprint, values, made, None, settings)
            if not experiment.base.has_empty_layer:
                for path in unknown:
                    blueprint = _meaning(blueprint, path, experiment.roles(path) or (), value)
                return blueprint
    return None


def with_defaults_learned(trial: Trial, settings: Settings) -> Blueprint | None:
    """For a model that takes no image that was tried: an argument that was not understood may set its size."""
    plan, blueprint = trial.plan, trial.plan.blueprint
    experiment = Experiment(blueprint, plan.values(trial.size), trial.made, None, settings)
    unknown = [path for path in plan.obscure() if path not in plan.roles and is_whole(experiment.value(path))]
    found = {path: experiment.roles(path) for path in unknown[:_MOST_UNKNOWN]}
    for path, roles in found.items():
        blueprint = _meaning(blueprint, path, roles, REQUIRED) if roles else blueprint
    if (Role.OTHER,) in found.values():  # a stride, which was chosen for the patch that the model has by default
        for path in (path for path, role in plan.roles.items() if role in PATCH and path not in plan.given):
            blueprint = _meaning(blueprint, path, (), REQUIRED)
    return blueprint if any(found.values()) else None


def corrected(trial: Trial, settings: Settings) -> Lesson | None:
    """With each argument that the model shows to be something else than was thought. None if there is none."""
    plan, blueprint = trial.plan, trial.plan.blueprint
    is_part = blueprint.access.is_of_a_part or blueprint.access.harness is not None
    if trial.made.borrowed or (parameter_count(trial.made.whole) > LARGE_MODEL and not is_part):
        return None
    shape = plan.input_shape(trial.size) if trial.runs else None
    experiment = Experiment(blueprint, plan.values(trial.size), trial.made, shape, settings)
    foreign = _foreign(plan, experiment) if is_part else set()
    learned: dict[Path, tuple[Role, ...]] = dict.fromkeys(foreign, ())
    notes, idle = [], []
    for path in (path for path in _in_doubt(trial) if path not in foreign and is_whole(experiment.value(path))):
        roles, role = experiment.roles(path), plan.roles.get(path)
        if roles is None:
            idle += [path] * (role is not None)
        elif roles if role is None else _contradicts(roles, role, experiment, path):
            learned[path] = roles
    if idle and (switch := _overriding(plan, experiment, idle)):
        sizes = (path for path in blueprint.slots() if path not in plan.given and _OF_A_PRESET & {*meanings(path)})
        overridden = [path for path in sizes if _is_idle(experiment, path)]
        if len(overridden) > 1:  # one that is lost alone is a slip
            learned |= dict.fromkeys(overridden, ())
            notes.append(f"{dotted(switch)} overrides {', '.join(map(dotted, overridden))}, so these were not drawn.")
    for path, roles in learned.items():
        keeps_default = path not in foreign and blueprint.slots()[path].default is not REQUIRED
        value = REQUIRED if keeps_default or path not in plan.roles else experiment.values.get(path, REQUIRED)
        blueprint = _meaning(blueprint, path, roles, 0.0 if plan.roles.get(path) is Role.DROPOUT else value)
    smaller = _with_small_sides(blueprint, plan, experiment) if is_part and trial.runs else blueprint
    return Lesson(smaller, tuple(notes)) if smaller is not plan.blueprint else None


def without_effect(trial: Trial, unknown: Collection[Path], settings: Settings) -> list[Path]:
    """Those that show no sign of being a size, so that a number in their place is a guess with no support."""
    plan = trial.plan
    experiment = Experiment(plan.blueprint, plan.values(trial.size), trial.made, None, settings)

    def shows(path: Path) -> bool:
        look = next((look for _, look in experiment.around(path)), experiment.base)
        is_foreign = plan.blueprint.access.is_of_a_part and look.own == experiment.base.own
        return is_foreign or look.own.tensors != experiment.base.own.tensors

    return [path for path in unknown if path not in plan.roles and not shows(path)]


def _meaning(blueprint: Blueprint, path: Path, roles: tuple[Role, ...], value: Any) -> Blueprint:
    slot, roles = blueprint.slots()[path], tuple(role for role in roles if role is not Role.OTHER)
    stand_in = REQUIRED if roles else slot.stand_in if value is REQUIRED else value
    return blueprint.having(path, replace(slot, means=roles, stand_in=stand_in))


def _in_doubt(trial: Trial) -> Iterator[Path]:
    """The arguments that the model would be held to, and those of which its tensors alone told nothing."""
    plan, slots = trial.plan, trial.plan.blueprint.slots()
    values = plan.values(trial.size)
    for path, role in plan.roles.items() if plan.family.stages == 1 else ():
        if role in _PROMISES and path in values and not slots[path].means:
            is_doubled = list(plan.roles.values()).count(role) > 1
            if not trial.shows(role) or (role is Role.WIDTH and is_doubled):
                yield path
    if trial.runs:
        yield from (path for path, slot in slots.items() if slot.means == () and slot.default is REQUIRED)


def _contradicts(seen: tuple[Role, ...], role: Role, experiment: Experiment, path: Path) -> bool:
    """An argument that does its job badly, or not at all, is the model's fault. One that does another job is not."""
    if not _PROMISES[role].isdisjoint(seen):
        return False
    base, (_, look) = experiment.base, next(experiment.around(path))
    if role is Role.PATCH:
        return seen == (Role.GRID,)
    if base.own.tensors == look.own.tensors or (role is Role.WIDTH and base.width != look.width):
        return False
    if role is Role.HEADS:
        return bool(base.attention) and base.attention == look.attention
    return (role is Role.DEPTH and seen != (Role.HEADS,)) or seen in ((Role.CLASSES,), (Role.HIDDEN,), ())


def _foreign(plan: Plan, experiment: Experiment) -> set[Path]:
    """The arguments that change the rest of the model, and not its ViT. One such settles it for its config."""
    options = {option.path: option for option in options_of(plan, experiment.values)}
    foreign, own = set(), set()
    for path in dict.fromkeys([*plan.roles, *options]):
        if plan.roles.get(path) is Role.DROPOUT:
            look = experiment.look({path: 2 * DROPOUT_RATE})
        elif path in options and options[path].others:
            look = experiment.look({path: options[path].others[0]})
        elif is_whole(experiment.value(path)):
            look = next((look for _, look in experiment.around(path)), None)
        else:
            continue
        if look and not look.is_like(experiment.base):
            own.add(path)
        elif look and (look.rest != experiment.base.rest or (plan.blueprint.access.harness and len(path) > 1)):
            foreign.add(path)  # a layer's config is that of a whole model
    groups = {path[:-1] for path in foreign} - {path[:length] for path in own for length in range(len(path))}
    slots = plan.blueprint.slots()
    return foreign | {path for path in slots if path[:-1] in groups - {()} and slots[path].means is None}


def _is_idle(experiment: Experiment, path: Path) -> bool:
    value = experiment.value(path)
    look = experiment.look({path: 2 * value}) if isinstance(value, int | float) else None
    return look is not None and look.is_like(experiment.base)


def _with_small_sides(blueprint: Blueprint, plan: Plan, experiment: Experiment) -> Blueprint:
    """A vocabulary, or the width of a projector into a language model, would make every build a large one."""
    base = experiment.base
    for path, slot in plan.blueprint.slots().items() if parameter_count(experiment.made.whole) > _SMALL else ():
        is_free = path not in plan.roles and path not in experiment.values and slot.named
        look = experiment.look({path: _SIDE}) if is_free and is_whole(slot.default) and slot.default > _LARGE else None
        if look and look.steps and look.attention == base.attention:
            changed = {name for name, shape in base.own.tensors.items() if look.own.tensors.get(name) != shape}
            if changed & base.layers:
                blueprint = _meaning(blueprint, path, (Role.SIDE_WIDTH,), REQUIRED)
                # If it is this one that sizes the blocks' MLPs, another that is named so has another job.
                for other in (one for one, role in plan.varied.items() if role is Role.HIDDEN):
                    if experiment.roles(other) not in (None, (Role.HIDDEN,)) and experiment.roles(path) == (
                        Role.HIDDEN,
                    ):
                        blueprint = _meaning(blueprint, other, (Role.SIDE_WIDTH,), REQUIRED)
            elif not changed and look.rest.tensors != base.rest.tensors:
                blueprint = _meaning(blueprint, path, (), _SIDE)
    return blueprint


def _overriding(plan: Plan, experiment: Experiment, idle: Collection[Path]) -> Path | None:
    """An argument, such as the name of a preset, without which one of the idle ones does take effect."""
    for path, slot in plan.blueprint.slots().items():
        is_switch = path not in plan.roles and slot.default is not REQUIRED
        if is_switch and (path in plan.given or isinstance(slot.default, str)):
            off = {path: slot.default if plan.given.get(path, slot.default) != slot.default else None}
            plain = experiment.look(off)
            for other in idle if plain else ():
                changed = experiment.look(off | {other: 2 * experiment.value(other)})
                if plain and changed and not changed.is_like(plain):
                    return path
    return None
