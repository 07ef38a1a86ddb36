"""Build a model by a plan at a size whose numbers are easy to tell apart, and see what happens."""

import re
from dataclasses import dataclass, replace

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.blueprint import Path
from vitspec.implementations.arguments.family import PLAIN
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import GRID, PATCH, Role
from vitspec.implementations.arguments.vocabulary import settled
from vitspec.implementations.family_sizes import is_guesswork, suited
from vitspec.implementations.layouts import Layout, layouts_of
from vitspec.implementations.running.construction import Made, Refusal, construct, parameter_count
from vitspec.implementations.running.inputs import (
    first_running,
    likely_channels,
    likely_shapes,
    likely_shapes_around,
)
from vitspec.implementations.running.observation import Outcome, axis_counts, has_stem, projects
from vitspec.implementations.sizes import Size

# No number here is a small multiple of another, so each can be recognised in the shapes of the parameters.
PROBE = Size((3, 3), patch=4, channels=3, heads=2, head_size=20, depth=2, hidden=56, classes=7, batch=3, dropout=True)

_MOST_CRASHES = 4
_REJECTED_KEYWORD = re.compile(r"(?:unexpected|multiple values for) (?:keyword )?argument[s():]* \[?'(\w+)'")


@dataclass(frozen=True)
class Trial:
    plan: Plan  # with what the trial found out
    size: Size
    made: Made
    outcome: Outcome
    lazy: bool  # whether the forward pass made parameters

    @property
    def runs(self) -> bool:
        return not isinstance(self.outcome, Exception)

    def shows(self, role: Role) -> bool:
        """Whether the model bears out that an argument has this role."""
        model, sizes = self.made.model, self.plan.sizes(self.size)
        if role in PATCH or role in GRID or role is Role.PIXELS:
            return projects(model, sizes[Role.PIXELS]) and not has_stem(model)
        if role is Role.WIDTH:
            counts = axis_counts(model)
            return counts[sizes[Role.WIDTH]] > max(counts[sizes[Role.HIDDEN]], 2 * self.size.depth)
        if role is Role.CLASSES:
            return isinstance(self.outcome, list) and any(self.value_of(role) in shape[1:] for shape in self.outcome)
        return role not in (Role.DEPTH, Role.HEADS, Role.HEAD_SIZE)

    def value_of(self, role: Role) -> int:
        values = self.plan.values(self.size)
        return next(values[path] for path, each in self.plan.roles.items() if each is role and path in values)

    @property
    def doubts(self) -> list[Path]:
        """The ambiguous arguments whose reading the model does not bear out."""
        checkable = {*PATCH, *GRID, Role.PIXELS, Role.WIDTH}
        ambiguous = {path: role for path, role in self.plan.roles.items() if role in checkable and not settled(path)}
        return [path for path, role in ambiguous.items() if path not in self.plan.family.roles and not self.shows(role)]


class NeverRan(Exception):
    """The constructor built a model, but vitspec's call of it gave no result at any size."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def rejected_keyword(refusal: Refusal) -> str | None:
    found = _REJECTED_KEYWORD.search(str(refusal.error)) if isinstance(refusal.error, TypeError) else None
    return found[1] if found else None


def _shedding_guesses(plan: Plan, size: Size, settings: Settings) -> tuple[Plan, Made]:
    """Build, dropping each guessed keyword that Python rejects."""
    while True:
        try:
            return plan, construct(plan.blueprint, plan.values(size), settings.seed, settings)
        except Refusal as refusal:
            name = rejected_keyword(refusal)
            guess = next((path for path in plan.values(size) if path[-1] == name and path not in plan.given), None)
            if guess is None:
                raise
            plan = plan.without(guess)


def attempt(plan: Plan, size: Size, settings: Settings) -> Trial:
    """Build at exactly this size and run. Raises Refusal, and NeverRan if the call lacks an input."""
    plan, made = _shedding_guesses(plan, size, settings)
    access = plan.blueprint.access
    if lacking := access.lacking(*access.find(made.whole)):
        raise NeverRan(Trial(plan, size, made, TypeError(f"missing {', '.join(lacking)}"), False))
    layout, expected = plan.family.layout, plan.input_shape(size)
    channels, frames, image = layout.split(expected)
    if settings.input_shape:
        shapes = [settings.input_shape]
    elif access.harness:
        shapes = [expected]
    elif plan.knows_image:
        told = [channels] if plan.has({Role.CHANNELS, Role.CHW, Role.HWC}) else []
        shapes = [layout.shape(count, frames or 1, image) for count in (*told, *likely_channels(made.model))]
        if layout is Layout.IMAGE and not plan.has({Role.CHW, Role.HWC}):
            shapes += likely_shapes_around(made.model, shapes[0][0], image)
    else:
        patch = plan.geometry(size)[1] if plan.has(PATCH) else None
        shapes = [*([expected] if plan.has(GRID) else []), *likely_shapes(made.model, patch)]
        if layout.has_time:  # the arguments tell the frames, and only the image is open
            shapes = [layout.shape(layouts_of(one)[0].split(one)[0], frames or 1, (one[-2], one[-1])) for one in shapes]
    before = parameter_count(made.model)
    shape, outcome = first_running(made, shapes, settings)
    if isinstance(outcome, Exception) and plan.blueprint.towers() and not access.is_of_a_part:
        raise NeverRan(Trial(plan, size, made, outcome, False))  # no other size will make up for a text
    if len(shape) != len(expected):
        layout = layouts_of(shape)[0]
        plan = replace(plan, family=replace(plan.family, layout=layout)).observing(frames=layout.split(shape)[1])
    taken_channels, _, taken_image = layout.split(shape)
    if taken_channels != channels:
        plan = plan.observing(channels=taken_channels)
    if not (plan.knows_image or access.harness) and (
        taken_image != image or not plan.has(GRID) or len(shape) != len(expected)
    ):
        plan = plan.observing(image=taken_image)
    return Trial(plan, size, made, outcome, parameter_count(made.model) != before)


def climb(plan: Plan, settings: Settings) -> Trial:
    """Try the probe size, then others until the constructor accepts one. Raises the first Refusal.

    Where a crash may follow from a guess about the model's family, go on until it runs, too.
    """
    crashes: dict[str, Trial] = {}
    refusals: dict[str, Refusal] = {}
    for size in suited(plan, replace(PROBE, seed=settings.seed)):
        call = plan.blueprint.spell(plan.values(size))
        key = f"{call} on {plan.input_shape(size)}"
        if call not in refusals and key not in crashes and len(crashes) < _MOST_CRASHES:
            try:
                trial = attempt(plan, size, settings)
            except Refusal as refusal:
                refusals[call] = refusal
                continue
            if trial.runs or plan.family == PLAIN or not is_guesswork(plan):
                return trial
            crashes[key] = trial
    if crashes:
        return next(iter(crashes.values()))
    raise next(iter(refusals.values()))
