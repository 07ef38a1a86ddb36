"""Build a model by a plan at a size whose numbers are easy to tell apart, and see what happens."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.arguments.family import PLAIN
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import GRID, PATCH, Role
from vitspec.implementations.arguments.signature import ConstructorSignature, Path, Values
from vitspec.implementations.arguments.vocabulary import settled
from vitspec.implementations.family_sizes import is_guesswork, suited
from vitspec.implementations.layouts import InputLayout, InputShape, layouts_of
from vitspec.implementations.running.construction import BuiltModel, ConstructorRefusal, construct, parameter_count
from vitspec.implementations.running.inputs import first_running, likely_channels, likely_shapes, likely_shapes_around
from vitspec.implementations.running.observation import Outcome, axis_counts, has_stem, projects
from vitspec.implementations.sizes import Size

# No number here is a small multiple of another, so each can be recognised in the shapes of the parameters.
PROBE = Size((3, 3), patch=4, channels=3, heads=2, head_size=20, depth=2, hidden=56, classes=7, batch=3, dropout=True)
# For the whole search of one constructor. It is a count, since seconds would make a verdict depend on the machine.
MOST_BUILDS = 10_000

_MOST_CRASHES = 4
REJECTED_KEYWORD = re.compile(r"(?:unexpected|multiple values for) (?:keyword )?argument[s():]* \[?'(\w+)'")
_SHOWN_BY_PATCHES = {*PATCH, *GRID, Role.PIXELS}


class OutOfBuilds(VitspecError):
    """The search has spent its budget. This ends it, and does not lead to another guess."""


@dataclass
class BuildCount:
    """The builds that one search has made, under whichever settings."""

    spent: int = 0


@dataclass(frozen=True)
class Builder:
    """Makes every build of one search, within `MOST_BUILDS` and each within the memory limit."""

    settings: Settings
    builds: BuildCount = field(default_factory=BuildCount)

    def build(self, signature: ConstructorSignature, values: Values, quick: bool = False) -> BuiltModel:
        """Call the constructor. Raises ConstructorRefusal if it raises, and OverLimit if a limit is met."""
        if self.builds.spent >= MOST_BUILDS:
            raise OutOfBuilds(
                f"{signature.name} was built {MOST_BUILDS:,} times, and its arguments are still not understood. Set "
                "them with --vit-arg KEY=VALUE, or name a factory that builds the model."
            )
        self.builds.spent += 1
        return construct(signature, values, self.settings.seed, self.settings, quick)

    def with_settings(self, **changes: Any) -> "Builder":
        """Return a builder with other settings, which draws on the same budget."""
        return replace(self, settings=replace(self.settings, **changes))


@dataclass(frozen=True)
class Trial:
    """A model that was built by a plan, and what came of calling it."""

    plan: ArgumentPlan  # with what the trial found out
    size: Size
    made: BuiltModel
    outcome: Outcome
    builder: Builder
    lazy: bool = False  # whether the forward pass made parameters

    @property
    def runs(self) -> bool:
        return not isinstance(self.outcome, Exception)

    @property
    def settings(self) -> Settings:
        return self.builder.settings

    @property
    def values(self) -> dict[Path, Any]:
        """The arguments that the model was built with."""
        return self.plan.values(self.size)

    @property
    def input_shape(self) -> InputShape:
        return self.plan.input_shape(self.size)

    def shows(self, role: Role) -> bool:
        """Tell whether the model bears out that an argument has this role."""
        model, sizes = self.made.model, self.plan.sizes(self.size)
        if role in _SHOWN_BY_PATCHES:
            return projects(model, sizes[Role.PIXELS]) and not has_stem(model)
        if role is Role.WIDTH:
            counts = axis_counts(model)
            return counts[sizes[Role.WIDTH]] > max(counts[sizes[Role.HIDDEN]], 2 * self.size.depth)
        if role is Role.CLASSES:
            return self._outputs_its_classes()
        return role not in (Role.DEPTH, Role.HEADS, Role.HEAD_SIZE)

    def _outputs_its_classes(self) -> bool:
        if isinstance(self.outcome, Exception):
            return False
        values = self.values
        for path, role in self.plan.roles.items():
            if role is Role.CLASSES and path in values:
                return any(values[path] in shape[1:] for shape in self.outcome)
        return False

    @property
    def doubts(self) -> list[Path]:
        """The ambiguous arguments whose reading the model does not bear out."""
        doubts = []
        for path, role in self.plan.roles.items():
            is_checkable = role in _SHOWN_BY_PATCHES or role is Role.WIDTH
            is_ambiguous = not settled(path) and path not in self.plan.family.roles
            if is_checkable and is_ambiguous and not self.shows(role):
                doubts.append(path)
        return doubts


class NeverRan(Exception):
    """The constructor built a model, but vitspec's call of it gave no result at any size."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def first_buildable_size(plan: ArgumentPlan, builder: Builder) -> Trial:
    """Try the probe size, then others until the constructor accepts one. Raises the first Refusal.

    Where a crash may follow from a guess about the model's family, go on until it runs, too.
    """
    crashes: dict[tuple[str, InputShape], Trial] = {}
    refusals: dict[str, ConstructorRefusal] = {}
    for size in suited(plan, replace(PROBE, seed=builder.settings.seed)):
        call, shape = plan.identity(size)
        if call in refusals or (call, shape) in crashes:
            continue
        try:
            trial = attempt(plan, size, builder)
        except ConstructorRefusal as refusal:
            refusals[call] = refusal
            continue
        if trial.runs or plan.family == PLAIN or not is_guesswork(plan):
            return trial
        crashes[call, shape] = trial
        if len(crashes) == _MOST_CRASHES:
            break
    if crashes:
        return next(iter(crashes.values()))
    raise next(iter(refusals.values()))


def attempt(plan: ArgumentPlan, size: Size, builder: Builder) -> Trial:
    """Build at exactly this size and run. Raises Refusal, and NeverRan if the call lacks an input."""
    plan, made = _drop_rejected_kwargs(plan, size, builder)
    access = plan.signature.access
    lacking = access.lacking(*access.find(made.whole))
    if lacking:
        raise NeverRan(Trial(plan, size, made, TypeError(f"missing {', '.join(lacking)}"), builder))

    shapes = _inputs_to_try(plan, size, made.model, builder.settings)
    parameters = parameter_count(made.model)
    shape, outcome = first_running(made, shapes, builder.settings)
    if isinstance(outcome, Exception) and plan.signature.towers() and not access.is_of_a_part:
        raise NeverRan(Trial(plan, size, made, outcome, builder))  # no other size will make up for a text
    is_lazy = parameter_count(made.model) != parameters
    return Trial(_with_input(plan, size, shape), size, made, outcome, builder, is_lazy)


def rejected_keyword(refusal: ConstructorRefusal) -> str | None:
    """Return the keyword that Python says the constructor does not take, if that is why it raised."""
    if not isinstance(refusal.error, TypeError):
        return None
    found = REJECTED_KEYWORD.search(str(refusal.error))
    return found[1] if found else None


def _drop_rejected_kwargs(plan: ArgumentPlan, size: Size, builder: Builder) -> tuple[ArgumentPlan, BuiltModel]:
    """Build the model, and drop from the plan each guessed keyword that Python rejects."""
    while True:
        values = plan.values(size)
        try:
            return plan, builder.build(plan.signature, values)
        except ConstructorRefusal as refusal:
            keyword = rejected_keyword(refusal)
            guessed = [path for path in values if path[-1] == keyword and path not in plan.given]
            if not guessed:
                raise
            plan = plan.without(guessed[0])


def _inputs_to_try(plan: ArgumentPlan, size: Size, model: nn.Module, settings: Settings) -> list[InputShape]:
    """List shapes for one sample: from the arguments as far as they tell, and else from the built model."""
    layout, expected = plan.family.layout, plan.input_shape(size)
    if settings.input_shape:
        return [settings.input_shape]
    if plan.signature.access.harness:
        return [expected]
    channels, frames, image = layout.split(expected)

    if plan.knows_image:
        counts = likely_channels(model)
        if plan.has({Role.CHANNELS, Role.CHW, Role.HWC}):
            counts.insert(0, channels)
        shapes = [layout.shape(count, frames or 1, image) for count in counts]
        if layout is InputLayout.IMAGE and not plan.has({Role.CHW, Role.HWC}):
            shapes += likely_shapes_around(model, counts[0], image)
        return shapes

    patch = plan.geometry(size)[1] if plan.has(PATCH) else None
    shapes = list(likely_shapes(model, patch))
    if plan.has(GRID):
        shapes.insert(0, expected)
    if not layout.has_time:
        return shapes
    clips = []
    for shape in shapes:  # the arguments tell the frames, and only the image is open
        count, _, _ = layouts_of(shape)[0].split(shape)
        clips.append(layout.shape(count, frames or 1, (shape[-2], shape[-1])))
    return clips


def _with_input(plan: ArgumentPlan, size: Size, shape: InputShape) -> ArgumentPlan:
    """Hold in the plan whatever the input that was found has, and the arguments do not set."""
    layout, expected = plan.family.layout, plan.input_shape(size)
    expected_channels, _, expected_image = layout.split(expected)
    has_other_axes = len(shape) != len(expected)
    if has_other_axes:
        layout = layouts_of(shape)[0]
    channels, frames, image = layout.split(shape)
    if has_other_axes:
        plan = plan.in_family(layout=layout).observing(frames=frames)
    if channels != expected_channels:
        plan = plan.observing(channels=channels)
    is_image_open = not plan.knows_image and not plan.signature.access.harness
    follows_the_grid = plan.has(GRID) and image == expected_image and not has_other_axes
    if is_image_open and not follows_the_grid:
        plan = plan.observing(image=image)
    return plan
