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
from vitspec.implementations.arguments.blueprint import REQUIRED, Path, Values, dotted
from vitspec.implementations.arguments.calibration import Calibration
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, STRUCTURE, Role
from vitspec.implementations.family_sizes import CANONICAL_DEAL, case_count, must_run, simpler_for, suited
from vitspec.implementations.finding.repositories import Repository
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.reaching.advice import no_input
from vitspec.implementations.running.construction import LARGE_MODEL, Made, Refusal, construct, parameter_count
from vitspec.implementations.running.inputs import OneBatchOnly, first_running, likely_channels, likely_shapes
from vitspec.implementations.running.observation import run
from vitspec.implementations.running.unset import Unset
from vitspec.implementations.sizes import Size, stream
from vitspec.locations import where
from vitspec.results import Location, size_in_words
from vitspec.tracing.weights import is_unfinished

_FEWEST_CASES = 3
_DRAWS_PER_CASE = 4
_BATCHES = (2, 3, 6)  # of a model of one size
_MOST_PATCHES = 600  # of an enlarged case
_USUAL_IMAGE = (224, 224)  # of a model that takes any
_COARSE_PATCH = 14  # with a finer one, that image has too many tokens
_LEFT_OUT = "Sizes that it accepts but cannot run were left out"
_BUDGET = 24_000_000  # parameters over all cases
_CANONICAL = Size((3, 3), patch=4, channels=3, heads=3, head_size=8, depth=3, hidden=52, classes=7, batch=2)
_DECLARABLE = {
    "patch": PATCH,
    "width": {Role.WIDTH},
    "depth": {Role.DEPTH},
    "heads": {Role.HEADS},
    "head_size": {Role.HEAD_SIZE},
    "classes": {Role.CLASSES},
}


@dataclass(frozen=True)
class Draw:
    seed: int
    batch: int
    size: Size  # as drawn; the model follows it only in the sizes that its arguments reach
    changes: tuple[tuple[Path, Any], ...] = ()  # arguments that are set on top of those


@dataclass(frozen=True)
class Declared:
    argument: str
    value: Any


@dataclass(frozen=True)
class Built:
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

    @property
    def traits(self) -> Traits | None:
        """Of a model from another framework."""
        return traits_of(self.model)

    @property
    def home(self) -> ModuleType | None:
        return inspect.getmodule(type(self.model.layer if self.access.harness else self.model))


class Implementation:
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
        self.impl, self.location, self.notes = impl, location, [*caveats, *calibration.notes]
        self.repository, self.caveats, self.is_file = repository, tuple(caveats), is_file
        self.resizable = trial.plan.varies(STRUCTURE)
        self.enough = True  # False once refusals have left too few cases
        self.plan, self._probe, self._trusted = trial.plan, trial.size, calibration.trusted
        self._settings, self._lazy = calibration.settings, trial.lazy
        self._cases: list[Draw] | None = None
        self._ready: dict[Draw, Made] = {}  # built to see that it could be, and not yet handed out
        self._probe_parameters = parameter_count(trial.made.whole)
        self._large = self._probe_parameters > LARGE_MODEL
        is_told = self.plan.has(IMAGE | GRID) or self._settings.input_shape
        self.takes_any_image = bool((traits := traits_of(trial.made.model)) and traits.takes_any_image and not is_told)
        self._probe_case = Draw(self._settings.seed, 2, trial.size)
        if self._large or not self.resizable:
            self._ready[self._probe_case] = trial.made

    def cases(self) -> list[Draw]:
        """Distinct sizes that the constructor accepts, smallest first."""
        if self._cases is None:
            self._cases = sorted(self._draw(), key=lambda case: case.size.cost) if self.resizable else self._reseeded()
        return list(self._cases)

    def build(self, case: Draw) -> Built:
        with _refusal_explained():
            return self.attempt(case)

    def attempt(self, case: Draw) -> Built:
        """Raises Refusal if the constructor raises."""
        values, shape = self.plan.values(case.size) | dict(case.changes), self.plan.input_shape(case.size)
        made = self._ready.pop(case, None) or construct(self.plan.blueprint, values, case.seed, self._settings)
        if self._lazy or is_unfinished(made.model):
            run(made, shape, self._settings, case.seed)  # a crash will recur under the clause that reports it
        return self._built(self.plan, case.size, values, made, shape)

    def smaller(self, case: Draw) -> Iterator[Draw]:
        """Accepted cases that are one step simpler."""
        seen = {self.identity(case.size)}
        for size in simpler_for(self.plan, case.size) if self.resizable else ():
            if (identity := self.identity(size)) not in seen:
                seen.add(identity)
                if self._accepts(other := Draw(case.seed, size.batch, size)):
                    try:
                        yield other
                    finally:
                        self._ready.pop(other, None)

    def enlarged(self, case: Draw, factor: int) -> Draw | None:
        """The case with each side of its grid so many times as long, if that can be asked for and is not too large."""
        size = replace(case.size, grid=(case.size.grid[0] * factor, case.size.grid[1] * factor))
        is_larger = self.plan.input_shape(size) != self.plan.input_shape(case.size)
        fits = is_larger and size.grid[0] * size.grid[1] <= _MOST_PATCHES
        return other if fits and self._accepts(other := replace(case, size=size)) else None

    def canonical(self) -> Draw:
        """A case that depends on no seed."""
        sizes = suited(self.plan, _CANONICAL, CANONICAL_DEAL, self._probe) if self.resizable else ()
        options = (Draw(0, size.batch, size) for size in sizes)
        return next(filter(self._accepts, options), Draw(0, 2, replace(self._probe, seed=0)))

    def with_plan(self, plan: Plan) -> "Implementation":
        other = copy(self)
        other.plan, other.notes, other._cases, other._ready = plan, [], None, {}
        other.resizable = plan.varies(STRUCTURE)
        return other

    def defaults(self) -> dict[str, int | float | str | bool]:
        """The defaults of the arguments that are overridden by drawn sizes."""
        slots = self.plan.blueprint.slots()
        values = {dotted(path): slots[path].default for path in self.plan.varied if slots[path].named}
        return {
            name: value if isinstance(value, int | float) else size_in_words(value)
            for name, value in values.items()
            if value is not REQUIRED and value is not None
        }

    def arguments(self) -> dict[str, Any]:
        """The default of every constructor or config argument."""
        return {dotted(path): slot.default for path, slot in self.plan.blueprint.slots().items()}

    @property
    def own_plan(self) -> Plan:
        return self.plan.at_defaults()

    @property
    def own_grid(self) -> tuple[int, int] | None:
        """Of the patches at the default sizes, if the arguments tell."""
        held = self.own_plan.held
        patch = held.patch or self.plan.held.patch
        if not (held.image and patch):
            return held.grid
        return max(held.image[0] // patch[0], 1), held.image[1] // patch[1]

    def at_defaults(self, settings: Settings, quick: bool, hollow: bool = False) -> Built:
        """Like `own`, for one run within `settings`. Raises Refusal if the constructor raises."""
        plan, settings = self.own_plan, replace(settings, offline=self._settings.offline)
        values = plan.values(replace(self._probe, dropout=False))
        made = construct(plan.blueprint, values, settings.seed, settings, quick, hollow=hollow)
        call = plan.blueprint.spell(values)
        if self.plan.has(IMAGE | GRID) or self.plan.varies(PATCH) or self.plan.family.free_image:
            shape = self._own_input(plan, made, call)
        else:  # no argument has to do with the image, so the one that a small model takes must do
            channels = plan.held.channels or self.plan.channels(self._probe)
            shape = self._shape(plan, channels, self.plan.geometry(self._probe)[0])
        return self._built(plan, self._probe, values, made, shape)

    def own(self, like: InputShape | None = None, limits: Settings | None = None) -> Built:
        """The model at its own size, with no argument but the user's. If it takes any image, it is built for `like`."""
        plan = self.own_plan
        if lacking := [path for path, role in plan.varied.items() if role is not Role.DROPOUT]:
            options = " ".join(f"--vit-arg {path[-1]}=N" for path in lacking)
            raise VitspecError(f"{self.impl} has no size of its own, because some sizes lack defaults. Add {options}.")
        slots, values = plan.blueprint.slots(), plan.values(replace(self._probe, dropout=False))
        small = {path for path, slot in slots.items() if REQUIRED not in (slot.stand_in, slot.default)}
        values = {path: value for path, value in values.items() if path not in small or path in plan.given}
        limits = replace(limits or self._settings, offline=self._settings.offline)
        with _refusal_explained():
            made = construct(plan.blueprint, values, self._settings.seed, limits, exact=True)
        call = plan.blueprint.spell(values)
        suits = like and self.takes_any_image and not isinstance(run(made, like, self._settings), Exception)
        shape = like if like and suits else self._own_input(plan, made, call)
        return self._built(plan, self._probe, values, made, shape)

    def _built(self, plan: Plan, size: Size, values: Values, made: Made, shape: InputShape) -> Built:
        call, declared = plan.blueprint.spell(values), self._declared(plan, size, values)
        return Built(
            made.model,
            shape,
            call,
            declared,
            borrowed=made.borrowed,
            whole=made.whole,
            forward=made.forward,
            access=plan.blueprint.access,
            unset=made.unset,
            least_depth=plan.least_depth,
        )

    def _own_input(self, plan: Plan, made: Made, call: str) -> InputShape:
        held, model, access = plan.held, made.model, plan.blueprint.access
        if access.harness:
            plan = plan.observing(patch=(1, 1), image=None if plan.has(IMAGE | GRID) else self.plan.held.image)
            return plan.input_shape(self._probe)
        channels = [held.channels] if held.channels else likely_channels(model)
        if self._settings.input_shape:
            shapes = [self._settings.input_shape]
        elif self.takes_any_image and held.patch:
            shapes = [self._shape(plan, channels[0], _USUAL_IMAGE)] * (min(held.patch) >= _COARSE_PATCH)
            shapes += likely_shapes(model, held.patch)
        elif held.image or (held.grid and held.patch) or (access.cell and held.patch):
            image = replace(plan, stride=access.cell or 1).geometry(self._probe)[0]
            shapes = [self._shape(plan, count, image) for count in channels]
        else:
            usual = [self._shape(plan, channels[0], _USUAL_IMAGE)] if plan.family.free_image else []
            shapes = [*usual, *likely_shapes(model)]
        if len(shapes) == 1 and not (self._lazy or is_unfinished(model)):
            return shapes[0]
        shape, outcome = first_running(made, shapes, self._settings)
        if isinstance(outcome, Exception) and not (held.image or isinstance(outcome, OneBatchOnly)):
            raise no_input(call, shape, outcome)
        return shape

    def _shape(self, plan: Plan, channels: int, image: tuple[int, int]) -> InputShape:
        """With the frames of `plan`, where it holds any, and else with those that are known to run."""
        frames = image[0] if plan.family.cubic_image else plan.held.frames or self.plan.held.frames
        return plan.family.layout.shape(channels, frames or plan.timing(self._probe)[0], image)

    def _reseeded(self) -> list[Draw]:
        batches = _BATCHES[: 1 if self._large else self._settings.examples]
        return [Draw(self._settings.seed + place, batch, self._probe) for place, batch in enumerate(batches)]

    def _draw(self) -> list[Draw]:
        wanted = case_count(self.plan, self._settings.examples)
        # A large model gets few cases, so the one that is already built and known to run is among them.
        cases = [self._probe_case] if self._large else []
        verdicts = {self.identity(case.size): True for case in cases}
        spent = self._probe_parameters * len(cases)
        for place, drawn in enumerate(islice(stream(self._settings.seed), _DRAWS_PER_CASE * wanted)):
            if len(cases) >= wanted or (cases and spent + spent // len(cases) > _BUDGET):
                return cases
            for size in suited(self.plan, drawn, place, self._probe):
                identity = self.identity(size)
                if identity not in verdicts:
                    verdicts[identity] = self._accepts(case := Draw(size.seed, size.batch, size))
                    if verdicts[identity]:
                        cases.append(case)
                        spent += parameter_count(self._ready[case].whole)
                if verdicts[identity]:
                    break
        self.enough = len(cases) >= min(_FEWEST_CASES, wanted) or all(verdicts.values())
        return cases or [self._probe_case]

    def identity(self, size: Size) -> tuple[str, InputShape]:
        """The constructor call and the input at a drawn size. Sizes that no argument reaches leave both as they are."""
        return self.plan.blueprint.spell(self.plan.values(size)), self.plan.input_shape(size)

    def _accepts(self, case: Draw) -> bool:
        try:
            made = construct(self.plan.blueprint, self.plan.values(case.size), case.seed, self._settings)
        except Refusal:
            return False
        if not must_run(self.plan, case.size, self._probe):
            outcome = run(made, self.plan.input_shape(case.size), self._settings, case.seed)
            if isinstance(outcome, Exception):
                self._note_crash(case, outcome)
                return False
        self._ready[case] = made
        return True

    def _note_crash(self, case: Draw, crash: Exception) -> None:
        if not any(note.startswith(_LEFT_OUT) for note in self.notes):
            call, shape = self.identity(case.size)
            self.notes.append(f"{_LEFT_OUT}, such as {call} on {size_in_words(shape)}: {one_line(crash)}")

    def _declared(self, plan: Plan, size: Size, values: Values) -> dict[str, Declared]:
        passed = {path: role for path, role in plan.roles.items() if path in values and path in self._trusted}
        passed = {path: role for path, role in passed.items() if path not in plan.family.staged}
        counts_patches = plan.has(IMAGE) and not plan.has(PATCH)
        declared = {}
        for key, roles in (_DECLARABLE | ({"patch": GRID} if counts_patches else {})).items():
            for path in [path for path, role in passed.items() if role in roles][:1]:
                declared[key] = Declared(path[-1], plan.patch(size) if key == "patch" else values[path])
        return declared


@contextmanager
def _refusal_explained() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise VitspecError(
            f"{refusal.call} raised {one_line(refusal.error)}{where(refusal.error)}. Set the arguments that it "
            "needs with --vit-arg KEY=VALUE."
        ) from None
