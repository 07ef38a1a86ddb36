"""One implementation, ready to be built at any size that it allows."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from types import ModuleType
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line
from vitspec.frameworks.translation import Traits, traits_of
from vitspec.implementations.access import Access, Call, plain_call
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, STRUCTURE, Role
from vitspec.implementations.arguments.signature import REQUIRED, Path, Values, dotted
from vitspec.implementations.family_sizes import CANONICAL_DEAL, case_count, must_run, simpler_for, suited
from vitspec.implementations.finding.repositories import Repository
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.reaching.advice import no_input
from vitspec.implementations.running.construction import (
    LARGE_MODEL,
    BuiltModel,
    ConstructorRefusal,
    construct,
    parameter_count,
)
from vitspec.implementations.running.inputs import OneBatchOnly, first_running, likely_channels, likely_shapes
from vitspec.implementations.running.observation import Outcome, run
from vitspec.implementations.running.unset import Unset
from vitspec.implementations.sizes import Size, stream
from vitspec.locations import where
from vitspec.results import Location, size_in_words
from vitspec.tracing.weights import is_unfinished

_OFF = ("", "none")
_FEWEST_CASES = 3
_DRAWS_PER_CASE = 4
_BATCHES = (2, 3, 6)  # of a model of one size
_MOST_PATCHES = 600  # of an enlarged case
_USUAL_IMAGE = (224, 224)  # of a model that takes any
_COARSE_PATCH = 14  # with a finer one, that image has too many tokens
_MOST_PARAMETERS = 24_000_000  # over all cases
_CANONICAL = Size((3, 3), patch=4, channels=3, heads=3, head_size=8, depth=3, hidden=52, classes=7, batch=2)
# It shares no size with the first, so that a hard-coded number is wrong at one of the two.
_SECOND = Size((4, 5), patch=2, channels=2, heads=4, head_size=12, depth=2, hidden=68, classes=11, batch=2)
_LONG_GRID = (14, 15)  # for the second, since a radius or a count in the code may be idle on a small one
_DECLARABLE = {
    "patch": PATCH,
    "width": {Role.WIDTH},
    "depth": {Role.DEPTH},
    "heads": {Role.HEADS},
    "head_size": {Role.HEAD_SIZE},
    "classes": {Role.CLASSES},
}


@dataclass(frozen=True)
class SizeCase:
    """One case at which a model is built and examined."""

    seed: int
    batch: int
    size: Size  # as drawn; the model follows it only in the sizes that its arguments reach
    changes: tuple[tuple[Path, Any], ...] = ()  # arguments that are set on top of those


@dataclass(frozen=True)
class Declared:
    """A size that an argument has promised."""

    argument: str
    value: Any


@dataclass(frozen=True)
class LeftOutSize:
    """A size that the constructor accepted and the model crashed at, which may have broken a rule of its family."""

    call: str
    shape: InputShape
    crash: str

    @property
    def note(self) -> str:
        example = f"{self.call} on {size_in_words(self.shape)}"
        return f"Sizes that it accepts but cannot run were left out, such as {example}: {self.crash}"


@dataclass(frozen=True)
class BuiltCase:
    """A model that was built for one case, with its input and what its arguments have promised."""

    model: nn.Module
    input_shape: InputShape
    call: str
    declared: dict[str, Declared] = field(default_factory=dict)
    borrowed: bool = False  # the user's own instance, which must be left as it is
    whole: nn.Module | None = None  # as the constructor returned it, if `model` may be a part of that
    forward: Call = plain_call
    access: Access = field(default_factory=Access)
    unset: tuple[Unset, ...] = ()
    least_depth: int = 0  # of the plan that it was built by
    least_side: int = 0
    turned_off: tuple[Path, ...] = ()  # the arguments that are "" or "none", as one is to ask for no pooling

    @property
    def traits(self) -> Traits | None:
        """The traits of a model from another framework."""
        return traits_of(self.model)

    @property
    def home(self) -> ModuleType | None:
        """The module that defines the user's class."""
        own = self.model.layer if self.access.harness else self.model
        return inspect.getmodule(type(own))


class Implementation:
    """A constructor whose arguments are understood. It draws the cases, and builds the model for each."""

    def __init__(
        self,
        impl: str,
        calibration: Calibration,
        location: Location | None,
        repository: Repository | None = None,  # where its published weights are
        caveats: Sequence[str] = (),  # how it differs from what was named, which every command has to say
        is_file: bool = False,  # a file that holds the model with its weights
    ) -> None:
        trial = calibration.trial
        self.impl, self.location = impl, location
        self._notes = [*caveats, *calibration.notes]
        self._left_out: LeftOutSize | None = None  # the first
        self.repository, self.caveats, self.is_file = repository, tuple(caveats), is_file
        self.resizable = trial.plan.varies(STRUCTURE)
        self.enough = True  # False once refusals have left too few cases
        self.plan, self._probe, self._trusted = trial.plan, trial.size, calibration.trusted
        self.settings, self._lazy = calibration.settings, trial.lazy
        self._cases: list[SizeCase] | None = None
        self._ready: dict[SizeCase, BuiltModel] = {}  # built to see that it could be, and not yet handed out
        self._probe_parameters = parameter_count(trial.made.whole)
        self._large = self._probe_parameters > LARGE_MODEL
        is_told = self.plan.has(IMAGE | GRID) or self.settings.input_shape
        traits = traits_of(trial.made.model)
        self.takes_any_image = bool(traits and traits.takes_any_image and not is_told)
        self._probe_case = SizeCase(self.settings.seed, 2, trial.size)
        if self._large or not self.resizable:
            self._ready[self._probe_case] = trial.made

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the model was read, and of the sizes that were drawn so far."""
        if self._left_out:
            return [*self._notes, self._left_out.note]
        return list(self._notes)

    def cases(self) -> list[SizeCase]:
        """List distinct sizes that the constructor accepts, smallest first."""
        if self._cases is None:
            if self.resizable:
                self._cases = sorted(self._draw(), key=lambda case: case.size.cost)
            else:
                self._cases = self._reseeded()
        return list(self._cases)

    def build(self, case: SizeCase) -> BuiltCase:
        """Build the model for a case. Raises VitspecError if the constructor raises."""
        with _refusal_explained():
            return self.attempt(case)

    def attempt(self, case: SizeCase) -> BuiltCase:
        """Build the model for a case. Raises ConstructorRefusal if the constructor raises."""
        values = self.plan.values(case.size) | dict(case.changes)
        shape = self.plan.input_shape(case.size)
        made = self._ready.pop(case, None) or construct(self.plan.signature, values, case.seed, self.settings)
        if self._lazy or is_unfinished(made.model):
            run(made, shape, self.settings, case.seed)  # a crash will recur under the clause that reports it
        return self._built(self.plan, case.size, values, made, shape)

    def smaller(self, case: SizeCase) -> Iterator[SizeCase]:
        """Yield accepted cases that are one step simpler."""
        if not self.resizable:
            return
        seen = {self.identity(case.size)}
        for size in simpler_for(self.plan, case.size):
            identity = self.identity(size)
            if identity in seen:
                continue
            seen.add(identity)
            other = SizeCase(case.seed, size.batch, size)
            if self._accepts(other):
                try:
                    yield other
                finally:
                    self._ready.pop(other, None)

    def enlarged(self, case: SizeCase, factor: int) -> SizeCase | None:
        """Make each side of a case's grid so many times as long, if that can be asked for and is not too large."""
        rows, columns = case.size.grid[0] * factor, case.size.grid[1] * factor
        other = replace(case, size=replace(case.size, grid=(rows, columns)))
        is_larger = self.plan.input_shape(other.size) != self.plan.input_shape(case.size)
        if is_larger and rows * columns <= _MOST_PATCHES and self._accepts(other):
            return other
        return None

    def canonical(self) -> SizeCase:
        """Return a case that depends on no seed and no draw, which is the one that locks record."""
        return self._fixed_case(_CANONICAL) or SizeCase(0, 2, replace(self._probe, seed=0))

    def second_canonical(self) -> SizeCase | None:
        """Return another such case, if the constructor takes one. It has about 200 patches, where that is cheap."""
        if not (self._large or self.plan.family.layout.has_time or self.plan.stride > 1):
            long = self._fixed_case(replace(_SECOND, grid=_LONG_GRID))
            if long and not isinstance(self._run(long, self._ready[long]), Exception):
                return long
        return self._fixed_case(_SECOND)

    def _fixed_case(self, wanted: Size) -> SizeCase | None:
        if not self.resizable:
            return None
        for size in suited(self.plan, wanted, CANONICAL_DEAL, self._probe):
            case = SizeCase(0, size.batch, size)
            if self._accepts(case):
                return case
        return None

    def with_plan(self, plan: ArgumentPlan) -> "Implementation":
        """Return a copy that builds by another plan, and has no notes or cases yet."""
        other = copy(self)
        other.plan, other.resizable = plan, plan.varies(STRUCTURE)
        other._notes, other._left_out, other._cases, other._ready = [], None, None, {}
        return other

    def with_given(self, values: Values) -> "Implementation":
        """Return a copy that has these flags set, and draws a single case."""
        other = self.with_plan(replace(self.plan, given={**self.plan.given, **values}))
        other.settings = replace(self.settings, examples=1)
        return other

    def defaults(self) -> dict[str, int | float | str | bool]:
        """Return the defaults of the arguments that are overridden by drawn sizes."""
        slots = self.plan.signature.slots()
        defaults = {}
        for path in self.plan.varied:
            default = slots[path].default
            if slots[path].named and default is not REQUIRED and default is not None:
                defaults[dotted(path)] = default if isinstance(default, int | float) else size_in_words(default)
        return defaults

    def arguments(self) -> dict[str, Any]:
        """Return the default of every constructor or config argument."""
        return {dotted(path): slot.default for path, slot in self.plan.signature.slots().items()}

    @property
    def own_plan(self) -> ArgumentPlan:
        """The plan of the model at its default sizes."""
        return self.plan.at_defaults()

    @property
    def own_grid(self) -> tuple[int, int] | None:
        """The grid of patches at the default sizes, if the arguments tell."""
        held = self.own_plan.held
        patch = held.patch or self.plan.held.patch
        if not (held.image and patch):
            return held.grid
        return max(held.image[0] // patch[0], 1), held.image[1] // patch[1]

    def at_defaults(self, settings: Settings, quick: bool, hollow: bool = False) -> BuiltCase:
        """Build the model at its default sizes, for one run within `settings`, or raise ConstructorRefusal."""
        plan, settings = self.own_plan, replace(settings, offline=self.settings.offline)
        values = plan.values(replace(self._probe, dropout=False))
        made = construct(plan.signature, values, settings.seed, settings, quick, hollow=hollow)
        call = plan.signature.spell(values)
        if self.plan.has(IMAGE | GRID) or self.plan.varies(PATCH) or self.plan.family.free_image:
            shape = self._own_input(plan, made, call)
        else:  # no argument has to do with the image, so the one that a small model takes must do
            channels = plan.held.channels or self.plan.channels(self._probe)
            shape = self._shape(plan, channels, self.plan.geometry(self._probe).image)
        return self._built(plan, self._probe, values, made, shape)

    def own(self, like: InputShape | None = None, limits: Settings | None = None) -> BuiltCase:
        """Build the model with no argument but the user's. If it takes any image, its input is `like`."""
        plan = self.own_plan
        lacking = [path for path, role in plan.varied.items() if role is not Role.DROPOUT]
        if lacking:
            options = " ".join(f"--vit-arg {path[-1]}=N" for path in lacking)
            raise VitspecError(f"{self.impl} has no size of its own, because some sizes lack defaults. Add {options}.")
        values = plan.values(replace(self._probe, dropout=False))
        for path, slot in plan.signature.slots().items():
            is_shrunk = slot.stand_in is not REQUIRED and slot.default is not REQUIRED
            if is_shrunk and path not in plan.given:
                del values[path]
        limits = replace(limits or self.settings, offline=self.settings.offline)
        with _refusal_explained():
            made = construct(plan.signature, values, self.settings.seed, limits, exact=True)
        if like and self.takes_any_image and not isinstance(run(made, like, self.settings), Exception):
            shape = like
        else:
            shape = self._own_input(plan, made, plan.signature.spell(values))
        return self._built(plan, self._probe, values, made, shape)

    def _built(self, plan: ArgumentPlan, size: Size, values: Values, made: BuiltModel, shape: InputShape) -> BuiltCase:
        call, declared = plan.signature.spell(values), self._declared(plan, size, values)
        arguments = {path: slot.default for path, slot in plan.signature.slots().items()} | dict(values)
        return BuiltCase(
            made.model,
            shape,
            call,
            declared,
            borrowed=made.borrowed,
            whole=made.whole,
            forward=made.forward,
            access=plan.signature.access,
            unset=made.unset,
            least_depth=plan.least_depth,
            least_side=plan.least_side,
            turned_off=tuple(path for path, value in arguments.items() if isinstance(value, str) and value in _OFF),
        )

    def _own_input(self, plan: ArgumentPlan, made: BuiltModel, call: str) -> InputShape:
        """Find the input of a model at its default sizes. It is run only where the arguments leave a choice."""
        if plan.signature.access.harness:
            image = None if plan.has(IMAGE | GRID) else self.plan.held.image
            return plan.observing(patch=(1, 1), image=image).input_shape(self._probe)
        shapes = self._likely_own_inputs(plan, made.model)
        if len(shapes) == 1 and not (self._lazy or is_unfinished(made.model)):
            return shapes[0]
        shape, outcome = first_running(made, shapes, self.settings)
        if isinstance(outcome, Exception) and not (plan.held.image or isinstance(outcome, OneBatchOnly)):
            raise no_input(call, shape, outcome)
        return shape

    def _likely_own_inputs(self, plan: ArgumentPlan, model: nn.Module) -> list[InputShape]:
        if self.settings.input_shape:
            return [self.settings.input_shape]
        held, cell = plan.held, plan.signature.access.cell
        channels = [held.channels] if held.channels else likely_channels(model)
        if self.takes_any_image and held.patch:
            shapes = list(likely_shapes(model, held.patch))
            suits_usual_image = min(held.patch) >= _COARSE_PATCH
        elif held.image or (held.patch and (held.grid or cell)):
            image = replace(plan, stride=cell or 1).geometry(self._probe).image
            return [self._shape(plan, count, image) for count in channels]
        else:
            shapes = list(likely_shapes(model))
            suits_usual_image = plan.family.free_image
        if suits_usual_image:
            shapes.insert(0, self._shape(plan, channels[0], _USUAL_IMAGE))
        return shapes

    def _shape(self, plan: ArgumentPlan, channels: int, image: tuple[int, int]) -> InputShape:
        """Shape a sample with the frames that `plan` holds, or else with those that are known to run."""
        if plan.family.cubic_image:
            frames = image[0]
        else:
            frames = plan.held.frames or self.plan.held.frames or plan.timing(self._probe)[0]
        return plan.family.layout.shape(channels, frames, image)

    def _reseeded(self) -> list[SizeCase]:
        """List the cases of a model of one size, which differ in seed and batch."""
        count = 1 if self._large else self.settings.examples
        return [
            SizeCase(self.settings.seed + place, batch, self._probe) for place, batch in enumerate(_BATCHES[:count])
        ]

    def _draw(self) -> list[SizeCase]:
        """Draw sizes until there are enough cases, or another would be too many parameters.

        Each drawn size gives at most one case: the first of its ever more modest forms that the model accepts.
        """
        wanted = case_count(self.plan, self.settings.examples)
        # A large model gets few cases, so the one that is already built and known to run is among them.
        cases = [self._probe_case] if self._large else []
        is_accepted = {self.identity(case.size): True for case in cases}
        parameters = self._probe_parameters * len(cases)
        for place, drawn in enumerate(islice(stream(self.settings.seed), _DRAWS_PER_CASE * wanted)):
            if len(cases) >= wanted or (cases and parameters + parameters // len(cases) > _MOST_PARAMETERS):
                return cases
            for size in suited(self.plan, drawn, place, self._probe):
                identity, case = self.identity(size), SizeCase(size.seed, size.batch, size)
                if identity not in is_accepted:
                    is_accepted[identity] = self._accepts(case)
                    if is_accepted[identity]:
                        cases.append(case)
                        parameters += parameter_count(self._ready[case].whole)
                if is_accepted[identity]:
                    break
        self.enough = len(cases) >= min(_FEWEST_CASES, wanted) or all(is_accepted.values())
        return cases or [self._probe_case]

    def identity(self, size: Size) -> tuple[str, InputShape]:
        """Return the constructor call and the input at a drawn size."""
        return self.plan.identity(size)

    def _accepts(self, case: SizeCase) -> bool:
        """Tell whether a case builds, and runs too where a crash could follow from a guess. Keep the model."""
        try:
            made = construct(self.plan.signature, self.plan.values(case.size), case.seed, self.settings)
        except ConstructorRefusal:
            return False
        if not must_run(self.plan, case.size, self._probe):
            outcome = self._run(case, made)
            if isinstance(outcome, Exception):
                if self._left_out is None:
                    self._left_out = LeftOutSize(*self.identity(case.size), one_line(outcome))
                return False
        self._ready[case] = made
        return True

    def _run(self, case: SizeCase, made: BuiltModel) -> Outcome:
        return run(made, self.plan.input_shape(case.size), self.settings, case.seed)

    def _declared(self, plan: ArgumentPlan, size: Size, values: Values) -> dict[str, Declared]:
        """Collect the sizes that the model is held to: of each kind, the first trusted argument that was passed."""
        declarable = dict(_DECLARABLE)
        if plan.has(IMAGE) and not plan.has(PATCH):  # then the number of patches promises the patch
            declarable["patch"] = GRID
        promising = [path for path in plan.roles if path in values and path in self._trusted]
        declared = {}
        for key, roles in declarable.items():
            for path in promising:
                if plan.roles[path] in roles and path not in plan.family.staged:
                    declared[key] = Declared(path[-1], plan.patch(size) if key == "patch" else values[path])
                    break
        return declared


@contextmanager
def _refusal_explained() -> Iterator[None]:
    try:
        yield
    except ConstructorRefusal as refusal:
        raise VitspecError(
            f"{refusal.call} raised {one_line(refusal.error)}{where(refusal.error)}. Set the arguments that it "
            "needs with --vit-arg KEY=VALUE."
        ) from None
