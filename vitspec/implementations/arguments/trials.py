"""Build a model by a plan at a size whose numbers are easy to tell apart, and see what happens."""

import re
from dataclasses import dataclass, replace

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.blueprint import Path
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.vocabulary import GRID, PATCH, Role, settled
from vitspec.implementations.running.construction import Made, Refusal, construct, parameter_count
from vitspec.implementations.running.inputs import (
    check_takes_images_alone,
    first_running,
    likely_channels,
    likely_shapes,
)
from vitspec.implementations.running.observation import Outcome, axis_counts, has_stem, projects
from vitspec.implementations.sizes import Size, ladder

# No number here is a small multiple of another, so each can be recognised in the shapes of the parameters.
PROBE = Size((3, 3), patch=4, channels=3, heads=2, head_size=20, depth=2, hidden=56, classes=7, batch=3, dropout=True)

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
        return [path for path, role in ambiguous.items() if not self.shows(role)]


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
    """Build at exactly this size and run. Raises Refusal."""
    plan, made = _shedding_guesses(plan, size, settings)
    check_takes_images_alone(made.model)
    channels, height, width = expected = plan.input_shape(size)
    if settings.input_shape:
        shapes = [settings.input_shape]
    elif plan.knows_image:
        told = [channels] if plan.has({Role.CHANNELS, Role.CHW, Role.HWC}) else []
        shapes = [(count, height, width) for count in (*told, *likely_channels(made.model))]
    else:
        patch = plan.geometry(size)[1] if plan.has(PATCH) else None
        shapes = [*([expected] if plan.has(GRID) else []), *likely_shapes(made.model, patch)]
    before = parameter_count(made.model)
    shape, outcome = first_running(made.model, shapes, settings)
    if shape[0] != channels:
        plan = plan.observing(channels=shape[0])
    if not plan.knows_image and (shape[1:] != expected[1:] or not plan.has(GRID)):
        plan = plan.observing(image=shape[1:])
    return Trial(plan, size, made, outcome, parameter_count(made.model) != before)


def climb(plan: Plan, settings: Settings) -> Trial:
    """Try the probe size, then others until the constructor accepts one. Raises the first Refusal."""
    refusals: dict[str, Refusal] = {}
    for size in ladder(replace(PROBE, seed=settings.seed)):
        if (call := plan.blueprint.spell(plan.values(size))) not in refusals:
            try:
                return attempt(plan, size, settings)
            except Refusal as refusal:
                refusals[call] = refusal
    raise next(iter(refusals.values()))
