"""Build a model again with one argument changed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.arguments.blueprint import Blueprint, Path, Values
from vitspec.implementations.arguments.effects import Look, look_at, roles_seen
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import Made, Refusal, construct
from vitspec.implementations.running.observation import Takings, run
from vitspec.implementations.running.stages import steps_of

_FACTORS = (2, 3, 1 / 2, 1 / 4)


class Experiment:
    """`shape` is that of an input which the model is known to take, if one is."""

    def __init__(
        self, blueprint: Blueprint, values: Values, made: Made, shape: InputShape | None, settings: Settings
    ) -> None:
        self.blueprint, self.values, self.made, self.shape, self.settings = blueprint, values, made, shape, settings

    @cached_property
    def base(self) -> Look:
        return self._look(self.made)

    def value(self, path: Path) -> Any:
        return self.values.get(path, self.blueprint.slots()[path].default)

    def look(self, changes: Values) -> Look | None:
        """None if the constructor refuses."""
        with suppress(Refusal, OverLimit):
            values, seed = {**self.values, **changes}, self.settings.seed
            return self._look(construct(self.blueprint, values, seed, self.settings, quick=True))
        return None

    def around(self, path: Path) -> Iterator[tuple[int, Look]]:
        """At the other values of a whole number that the constructor accepts."""
        value = self.value(path)
        for other in dict.fromkeys([*(value * factor for factor in _FACTORS), value + 1]):
            look = self.look({path: int(other)}) if other >= 1 and other % 1 == 0 else None
            if look and not look.has_empty_layer:
                yield int(other), look

    def roles(self, path: Path) -> tuple[Role, ...] | None:
        """Empty if it is no size that vitspec draws, and None if it leaves the ViT as it is."""
        others = self.around(path)
        after = list(islice(others, 1))
        if not after or self.base.has_empty_layer or self.base.is_like(after[0][1]):
            return None
        found = roles_seen(self.base, self.value(path), after)
        is_table = found[:1] in ((Role.IMAGE,), (Role.GRID,))  # whose growth two builds do not show
        return roles_seen(self.base, self.value(path), [*after, *islice(others, 1)]) if is_table else found

    def _look(self, made: Made) -> Look:
        steps = steps_of(made, self.shape, self.settings) if self.shape else None
        return look_at(made.whole, self.blueprint.access.find(made.whole)[0], self._outside, steps)

    @cached_property
    def _outside(self) -> list[str]:
        """A method or a function may leave much of the model alone."""
        access = self.blueprint.access
        part, method = access.find(self.made.whole)
        if not (self.shape and (method or access.function)):
            return []
        called: set[int] = set()
        takings = Takings()

        def watched(model: nn.Module, images: Tensor) -> Any:
            with register_module_forward_pre_hook(lambda module, _: called.add(id(module))), takings:
                return self.made.forward(model, images)

        run(replace(self.made, forward=watched), self.shape, self.settings)
        reached = called | takings.taken
        idle = [
            path
            for path, module in part.named_modules()
            if path and reached.isdisjoint(map(id, (*module.modules(), *module.parameters())))
        ]
        return idle + [name for name, one in part.named_parameters(recurse=False) if id(one) not in reached]
