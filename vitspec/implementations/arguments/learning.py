"""Learn what whole-number arguments do by changing them, where their names say nothing or mislead."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from vitspec.errors import OverLimit
from vitspec.implementations.arguments.effects import roles_shown
from vitspec.implementations.arguments.experiments import Experiment, Observation
from vitspec.implementations.arguments.options import Option, options_of
from vitspec.implementations.arguments.plan import DROPOUT_RATE, ArgumentPlan
from vitspec.implementations.arguments.readings import readings
from vitspec.implementations.arguments.roles import PATCH, Role
from vitspec.implementations.arguments.signature import REQUIRED, ConstructorSignature, Path, Values, dotted
from vitspec.implementations.arguments.trials import PROBE, Builder, Trial
from vitspec.implementations.arguments.vocabulary import is_whole, meanings
from vitspec.implementations.running.construction import LARGE_MODEL, ConstructorRefusal, parameter_count
from vitspec.implementations.sizes import ladder

# Given to all the unknown arguments at once, so that each divides the others. 4 divides the probe's sizes too.
_FIRST_VALUES = (4, 8, 2, 16, 32, 64)
_SIZES_TRIED = 4
_MOST_UNKNOWN = 16
_SMALL_MODEL = 500_000  # parameters, below which nothing is worth shrinking
_LARGE_SIZE = 256  # an argument above this is worth shrinking
_SHRUNK_SIZE = 24
# The roles whose arguments a model is held to, each with what else may look the same from outside.
_PROMISES = {
    Role.PATCH: {Role.PATCH},
    Role.WIDTH: {Role.WIDTH},
    Role.DEPTH: {Role.DEPTH},
    Role.HEADS: {Role.HEADS, Role.HEAD_SIZE},
}
_OF_A_PRESET = {*_PROMISES, Role.HEAD_SIZE, Role.HIDDEN, Role.RATIO}


@dataclass(frozen=True)
class CorrectedArguments:
    """A constructor's arguments, with the meanings that experiments have shown in place of those of their names."""

    signature: ConstructorSignature
    notes: tuple[str, ...]


def with_unknown_learned(
    signature: ConstructorSignature, given: Values, unknown: Collection[Path], builder: Builder
) -> ConstructorSignature | None:
    """Learn required arguments from the shapes of the tensors alone, since nothing runs yet.

    Return None if no whole numbers in their place build the model.
    """
    slots = signature.slots()
    if len(unknown) > _MOST_UNKNOWN or any(slots[path].annotation not in (None, int, Any) for path in unknown):
        return None
    for path in unknown:
        signature = signature.having(path, replace(slots[path], means=()))
    plan = next(readings(signature, given))
    sizes = list(ladder(PROBE))[::3][:_SIZES_TRIED]
    for size, value in product(sizes, _FIRST_VALUES):
        values = plan.values(size) | dict.fromkeys(unknown, value)
        try:
            made = builder.build(signature, values, quick=True)
        except (ConstructorRefusal, OverLimit):
            continue
        experiment = Experiment(signature, values, made, None, builder)
        if not experiment.base.has_empty_layer:
            for path in unknown:
                signature = _with_meaning(signature, path, roles_shown(experiment, path) or (), stand_in=value)
            return signature
    return None


def with_defaults_learned(trial: Trial) -> ConstructorSignature | None:
    """Learn the arguments that were not understood, since one may set the image of a model that took none.

    Return None if none of them is a size.
    """
    plan, signature = trial.plan, trial.plan.signature
    experiment = Experiment.on(trial, with_input=False)
    unknown = [path for path in plan.obscure() if path not in plan.roles and is_whole(experiment.value(path))]
    found = {path: roles_shown(experiment, path) for path in unknown[:_MOST_UNKNOWN]}
    if not any(found.values()):
        return None
    for path, roles in found.items():
        if roles:
            signature = _with_meaning(signature, path, roles)
    if (Role.OTHER,) in found.values():  # a stride, which was chosen for the patch that the model has by default
        for path, role in plan.roles.items():
            if role in PATCH and path not in plan.given:
                signature = _with_meaning(signature, path, ())
    return signature


def without_effect(trial: Trial, unknown: Collection[Path]) -> list[Path]:
    """List the arguments that show no sign of being a size, so that a number in their place has no support."""
    experiment = Experiment.on(trial, with_input=False)
    base = experiment.base
    unsupported = []
    for path in unknown:
        if path in trial.plan.roles:
            continue
        changed = experiment.nearest(path) or base
        is_foreign = trial.plan.signature.access.is_of_a_part and changed.own == base.own
        if not is_foreign and changed.own.tensors == base.own.tensors:
            unsupported.append(path)
    return unsupported


def corrected(trial: Trial) -> CorrectedArguments | None:
    """Correct each argument that the model shows to be something else than was thought. Return None if there is none.

    An argument may belong to another part of the model, do another job than its name says, or be overridden by a
    preset. In a model of several parts, the large sizes of the other parts are made small as well.
    """
    plan, signature = trial.plan, trial.plan.signature
    is_part = signature.access.is_of_a_part or signature.access.harness is not None
    if trial.made.borrowed or (parameter_count(trial.made.whole) > LARGE_MODEL and not is_part):
        return None
    experiment = Experiment.on(trial, with_input=trial.runs)

    foreign = _foreign(plan, experiment) if is_part else set()
    learned: dict[Path, tuple[Role, ...]] = dict.fromkeys(foreign, ())
    idle = []
    for path in _in_doubt(trial):
        if path in foreign or not is_whole(experiment.value(path)):
            continue
        shown, named = roles_shown(experiment, path), plan.roles.get(path)
        if named is None:
            if shown:
                learned[path] = shown
        elif shown is None:
            idle.append(path)
        elif _contradicts(shown, named, experiment, path):
            learned[path] = shown

    notes = []
    preset = _overriding(plan, experiment, idle) if idle else None
    if preset:
        overridden = _overridden(plan, experiment)
        if len(overridden) > 1:  # one that is lost alone is a slip
            learned |= dict.fromkeys(overridden, ())
            notes.append(f"{dotted(preset)} overrides {', '.join(map(dotted, overridden))}, so these were not drawn.")

    for path, roles in learned.items():
        signature = _with_meaning(signature, path, roles, _stand_in(plan, experiment, path, path in foreign))
    if is_part and trial.runs:
        signature = _with_small_sides(signature, plan, experiment)
    if signature is plan.signature:
        return None
    return CorrectedArguments(signature, tuple(notes))


def _with_meaning(
    signature: ConstructorSignature, path: Path, roles: tuple[Role, ...], stand_in: Any = REQUIRED
) -> ConstructorSignature:
    """Record what an argument was seen to be. If that is no size of the ViT, `stand_in` is passed for it."""
    slot = signature.slots()[path]
    roles = tuple(role for role in roles if role is not Role.OTHER)
    if roles:
        stand_in = REQUIRED
    elif stand_in is REQUIRED:
        stand_in = slot.stand_in
    return signature.having(path, replace(slot, means=roles, stand_in=stand_in))


def _stand_in(plan: ArgumentPlan, experiment: Experiment, path: Path, is_foreign: bool) -> Any:
    """Choose the value to pass for an argument that is drawn no more. REQUIRED leaves it as it is."""
    role = plan.roles.get(path)
    if role is Role.DROPOUT:
        return 0.0
    keeps_default = not is_foreign and plan.signature.slots()[path].default is not REQUIRED
    if role is None or keeps_default:
        return REQUIRED
    return experiment.values.get(path, REQUIRED)


def _in_doubt(trial: Trial) -> Iterator[Path]:
    """Yield the arguments that the model would be held to, and those of which its tensors alone told nothing."""
    plan, slots, values = trial.plan, trial.plan.signature.slots(), trial.values
    if plan.family.stages == 1:
        has_two_widths = list(plan.roles.values()).count(Role.WIDTH) > 1
        for path, role in plan.roles.items():
            is_promise = role in _PROMISES and path in values and not slots[path].means
            if is_promise and (not trial.shows(role) or (role is Role.WIDTH and has_two_widths)):
                yield path
    if trial.runs:
        for path, slot in slots.items():
            if slot.means == () and slot.default is REQUIRED:
                yield path


def _contradicts(shown: tuple[Role, ...], named: Role, experiment: Experiment, path: Path) -> bool:
    """Tell whether an argument does another job than its name says.

    One that does its own job badly, or not at all, is the model's fault, so its role stands.
    """
    if not _PROMISES[named].isdisjoint(shown):
        return False
    if named is Role.PATCH:
        return shown == (Role.GRID,)
    base, changed = experiment.base, experiment.nearest(path)
    if changed is None or base.own.tensors == changed.own.tensors:
        return False
    if named is Role.WIDTH and base.width != changed.width:
        return False
    if named is Role.HEADS:
        return bool(base.attention) and base.attention == changed.attention
    if named is Role.DEPTH:
        return shown != (Role.HEADS,)
    return shown in ((Role.CLASSES,), (Role.HIDDEN,), ())


def _foreign(plan: ArgumentPlan, experiment: Experiment) -> set[Path]:
    """Find the arguments that change the rest of the model and not its ViT, such as those of a text tower.

    If a config has such an argument and none that changes the ViT, all its other arguments are foreign too.
    """
    base = experiment.base
    options = {option.path: option for option in options_of(plan, experiment.values)}
    foreign: set[Path] = set()
    holding_own: set[Path] = {()}  # the constructor, and the configs that have an argument of the ViT
    for path in dict.fromkeys([*plan.roles, *options]):
        changed = _with_another_value(experiment, path, plan.roles.get(path), options.get(path))
        if changed is None:
            continue
        is_in_a_layers_config = plan.signature.access.harness and len(path) > 1  # which is that of a whole model
        if not changed.is_like(base):
            holding_own.update(path[:length] for length in range(len(path)))
        elif changed.rest != base.rest or is_in_a_layers_config:
            foreign.add(path)

    foreign_configs = {path[:-1] for path in foreign} - holding_own
    for path, slot in plan.signature.slots().items():
        if path[:-1] in foreign_configs and slot.means is None:
            foreign.add(path)
    return foreign


def _with_another_value(
    experiment: Experiment, path: Path, role: Role | None, option: Option | None
) -> Observation | None:
    if role is Role.DROPOUT:
        return experiment.look({path: 2 * DROPOUT_RATE})
    if option and option.others:
        return experiment.look({path: option.others[0]})
    if is_whole(experiment.value(path)):
        return experiment.nearest(path)
    return None


def _overriding(plan: ArgumentPlan, experiment: Experiment, idle: Collection[Path]) -> Path | None:
    """Find an argument, such as the name of a preset, without which one of the idle ones does take effect."""
    for path, slot in plan.signature.slots().items():
        if path in plan.roles or slot.default is REQUIRED:
            continue
        if path not in plan.given and not isinstance(slot.default, str):
            continue
        is_changed_by_user = plan.given.get(path, slot.default) != slot.default
        switched_off = {path: slot.default if is_changed_by_user else None}
        plain = experiment.look(switched_off)
        if plain is None:
            continue
        for other in idle:
            changed = experiment.look(switched_off | {other: 2 * experiment.value(other)})
            if changed and not changed.is_like(plain):
                return path
    return None


def _overridden(plan: ArgumentPlan, experiment: Experiment) -> list[Path]:
    """List the sizes that a preset would set, and that leave the ViT as it is when they are doubled."""
    overridden = []
    for path in plan.signature.slots():
        if path in plan.given or _OF_A_PRESET.isdisjoint(meanings(path)):
            continue
        value = experiment.value(path)
        if isinstance(value, int | float):
            changed = experiment.look({path: 2 * value})
            if changed and changed.is_like(experiment.base):
                overridden.append(path)
    return overridden


def _with_small_sides(
    signature: ConstructorSignature, plan: ArgumentPlan, experiment: Experiment
) -> ConstructorSignature:
    """Shrink a vocabulary, or the width of a projector into a language model, which would make every build large."""
    base = experiment.base
    base.finish()
    if parameter_count(experiment.made.whole) <= _SMALL_MODEL:
        return signature
    for path, slot in plan.signature.slots().items():
        is_free = slot.named and path not in plan.roles and path not in experiment.values
        if not (is_free and is_whole(slot.default) and slot.default > _LARGE_SIZE):
            continue
        shrunk = experiment.look({path: _SHRUNK_SIZE})
        if not (shrunk and shrunk.steps and shrunk.attention == base.attention):
            continue
        changed = {name for name, shape in base.own.tensors.items() if shrunk.own.tensors.get(name) != shape}
        if changed & base.layers:
            for side in (path, *_misnamed_mlp_widths(plan, experiment, path)):
                signature = _with_meaning(signature, side, (Role.SIDE_WIDTH,))
        elif not changed and shrunk.rest.tensors != base.rest.tensors:
            signature = _with_meaning(signature, path, (), stand_in=_SHRUNK_SIZE)
    return signature


def _misnamed_mlp_widths(plan: ArgumentPlan, experiment: Experiment, path: Path) -> Iterator[Path]:
    """Yield the arguments that are named as the MLP's width and have another job, if it is `path` that sets that."""
    for other, role in plan.varied.items():
        has_another_job = role is Role.HIDDEN and roles_shown(experiment, other) not in (None, (Role.HIDDEN,))
        if has_another_job and roles_shown(experiment, path) == (Role.HIDDEN,):
            yield other
