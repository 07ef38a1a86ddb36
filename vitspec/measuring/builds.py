"""Further builds of one model: with other arguments, at other sizes, from another seed, and at its own defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vitspec.errors import OverLimit
from vitspec.implementations.arguments.options import Option, options_of
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signature import Path
from vitspec.implementations.arguments.switches import Switch, switches_of
from vitspec.implementations.arguments.vocabulary import settled, spellings
from vitspec.implementations.implementation import BuiltCase, Implementation, SizeCase
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.measuring.case import ModelCase, Pixels, Studies, Study
from vitspec.outcome import Crash, Unverified
from vitspec.tracing.lines import KindsOfRun

Changes = Mapping[Path, Any]


class TooLarge(Unverified):
    """A further build or run would not keep to the limits."""


@dataclass(frozen=True, eq=False)
class Builds:
    """This is the `builds` that a rule is given. `model` is the one at the smallest drawn size."""

    implementation: Implementation
    draw: SizeCase
    model: ModelCase
    _draws: dict[str, SizeCase] = field(
        default_factory=dict, repr=False
    )  # by the constructor call, which a finding names
    _made: dict[SizeCase, ModelCase | Crash] = field(default_factory=dict, init=False, repr=False)
    _studies: Studies = field(default_factory=Studies, init=False, repr=False)

    def draw_of(self, call: str | None) -> SizeCase | None:
        """Return the draw from which this constructor call was made, if it is that of a further build."""
        return self._draws.get(call or "")

    def studied(self, function: Callable[["Builds"], Study]) -> Study | None:
        """Return the result of a study, if it has been made."""
        return self._studies.made(function)

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """The arguments that have a plain meaning, such as a dropout rate or the MLP's ratio."""
        if self.model.built.borrowed:
            return ()
        plan = self.implementation.plan
        return tuple(options_of(plan, plan.values(self.draw.size)))

    @cached_property
    def switches(self) -> tuple[Switch, ...]:
        """The other values that the constructor's flags and choices can take, each with its argument's path."""
        plan = self.implementation.plan
        return tuple(switches_of(plan, plan.values(self.draw.size), self.model.built.home))

    @property
    def class_counts(self) -> dict[Path, int]:
        """The constructor's own parameters that can only mean the number of classes, with their values."""
        plan = self.implementation.plan
        slots, values = plan.signature.slots(), plan.values(self.draw.size)
        counts: dict[Path, int] = {}
        for path, role in plan.roles.items():
            if role is Role.CLASSES and settled(path) and len(path) == 1 and slots[path].named:
                counts[path] = values.get(path, slots[path].default)
        return counts

    @property
    def takes_its_mlp(self) -> bool:
        """Whether an argument gives the MLP or the block as a class, which then decides what it makes of the others."""
        slots = self.implementation.plan.signature.slots()
        return any(re.fullmatch("(mlp|ffn?|block)(layer|fn|cls|class|type)", spellings(path)[-1]) for path in slots)

    def study(self, function: Callable[["Builds"], Study]) -> Study:
        """Return `function(self)`, which is computed once."""
        return self._studies.of(function, self)

    def changed(self, changes: Changes | None = None, seed: int | None = None, **sizes: Any) -> ModelCase:
        """Build the model with other arguments, or other fields of its `Size`. Raise Crash if that raises."""
        draw = replace(self.draw, size=replace(self.draw.size, **sizes), changes=tuple((changes or {}).items()))
        if seed is not None:
            draw = replace(draw, seed=seed)
        if self._is_own(draw):
            return self.model
        found = self._made.get(draw) or self._build(draw)
        if isinstance(found, Crash):
            raise found
        return found

    def resized(self, **sizes: Any) -> "Builds":
        """Return the builds around the model with other fields of its `Size`. Raise Crash if that does not run."""
        model = self.changed(**sizes)
        model.as_built(model.batch)
        draw = replace(self.draw, size=replace(self.draw.size, **sizes))
        return Builds(self.implementation, draw, model, self._draws)

    def case_of(self, built: BuiltCase, seed: int | None = None) -> ModelCase:
        """Make a case of another build, which takes over what is known of the pixels, the draws and the epsilons."""
        model = self.model
        return replace(
            model,
            built=built,
            seed=model.seed if seed is None else seed,
            known_pixels=Pixels(model.pixels.convert),
            known_draws=model.draws,
            known_epsilons=model.epsilons,
            followed=KindsOfRun(),
        )

    def _is_own(self, draw: SizeCase) -> bool:
        """Tell whether `draw` asks for the model that is there already, as any size does if it takes none."""
        if draw.changes or draw.seed != self.draw.seed:
            return False
        return self.implementation.identity(draw.size) == self.implementation.identity(self.draw.size)

    def _build(self, draw: SizeCase) -> ModelCase | Crash:
        try:
            case = self.case_of(self.implementation.attempt(draw), draw.seed)
        except ConstructorRefusal as refusal:
            self._made[draw] = crash = Crash(refusal.error, "in its constructor", refusal.call)
            return crash
        except OverLimit as error:
            raise TooLarge(str(error)) from None
        self._draws[case.built.call] = draw
        if case.is_small:  # a large one must not outlast its use
            self._made[draw] = case
        return case
