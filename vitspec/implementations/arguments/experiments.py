"""Change some arguments, build the model again, and see what differs. Every guess that is tested is tested so.

experiment = Experiment.on(trial)
changed = experiment.look({("heads",): 4})
if changed and changed.attention != experiment.base.attention:
    ...
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit
from vitspec.implementations.access import Access
from vitspec.implementations.arguments.signature import ConstructorSignature, Path, Values
from vitspec.implementations.arguments.trials import Builder, Trial
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import BuiltModel, ConstructorRefusal
from vitspec.implementations.running.observation import (
    Outcome,
    Shape,
    UsedTensors,
    commonest_axis,
    parameter_shapes,
    run,
)
from vitspec.implementations.running.stages import Step, attention_steps, steps_of

_FACTORS = (2, 3, 1 / 2, 1 / 4)
_LAYERS = nn.Linear | nn.MultiheadAttention | nn.Conv1d | nn.Conv2d | nn.Conv3d
_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Inventory:
    """What some modules hold, by path."""

    tensors: dict[str, Shape]
    settings: dict[str, Any]  # each module's class, and its numbers, texts and functions


class Observation:
    """What one build of a model shows. Each thing is measured when it is first asked for.

    The model is run on inputs of `shape`, if there is one. `unreached` gives the paths of the modules and tensors in
    the ViT that its call never reaches.
    """

    def __init__(
        self,
        made: BuiltModel,
        access: Access,
        shape: InputShape | None,
        settings: Settings,
        unreached: Callable[[], Collection[str]],
    ) -> None:
        self.made = made
        self._access, self._shape, self._settings, self._unreached = access, shape, settings, unreached

    @cached_property
    def parameter_shapes(self) -> list[Shape]:
        return parameter_shapes(self.made.model)

    @cached_property
    def numbers(self) -> list[int | float]:
        """The numbers that its modules keep as attributes."""
        numbers = []
        for module in self.made.model.modules():
            numbers += [value for value in vars(module).values() if isinstance(value, int | float)]
        return numbers

    @cached_property
    def outcome(self) -> Outcome:
        """The shapes of its outputs, or its crash."""
        assert self._shape is not None
        return run(self.made, self._shape, self._settings, self._settings.seed)

    @property
    def runs(self) -> bool:
        return not isinstance(self.outcome, Exception)

    @cached_property
    def steps(self) -> list[Step] | None:
        """The torch functions of a forward pass. None if it crashes, or if no input is known."""
        if not self._shape:
            return None
        return steps_of(self.made, self._shape, self._settings)

    @property
    def attention(self) -> list[Step]:
        return attention_steps(self.steps or [])

    @property
    def own(self) -> Inventory:
        """What the ViT holds."""
        return self._inventories[0]

    @property
    def rest(self) -> Inventory:
        """What else the constructor builds."""
        return self._inventories[1]

    @property
    def layers(self) -> frozenset[str]:
        """The paths of the matrices of linear layers and convolutions, as opposed to tables."""
        return self._inventories[2]

    @cached_property
    def width(self) -> int:
        self.finish()
        return commonest_axis(self._access.find(self.made.whole)[0])

    @property
    def has_empty_layer(self) -> bool:
        """Whether a layer has no weights, as when a size has been divided by a larger one."""
        return any(0 in self.own.tensors.get(name, ()) for name in self.layers)

    def is_like(self, other: "Observation") -> bool:
        """Tell whether the ViT holds and does the same in both builds."""
        return self.own == other.own and self.steps == other.steps

    def finish(self) -> None:
        """Run the model once, if an input is known, so that its lazy layers have their shapes."""
        _ = self.steps

    @cached_property
    def _inventories(self) -> tuple[Inventory, Inventory, frozenset[str]]:
        self.finish()
        part, _ = self._access.find(self.made.whole)
        unreached = self._unreached()
        inside = {id(module) for path, module in part.named_modules() if not _lies_in(path, unreached)}
        own, rest, layers = Inventory({}, {}), Inventory({}, {}), set()
        for path, module in self.made.whole.named_modules():
            for name, value in _attributes(module):
                is_own = id(module) in inside
                # A number that the whole model keeps may belong to any of its parts.
                if module is part and unreached and (name in unreached or not isinstance(value, Tensor)):
                    is_own = False
                inventory, key = own if is_own else rest, f"{path}.{name}"
                if not isinstance(value, Tensor):
                    inventory.settings[key] = value
                    continue
                inventory.tensors[key] = () if is_lazy(value) else tuple(value.shape)
                if isinstance(module, _LAYERS) and len(inventory.tensors[key]) > 1:
                    layers.add(key)
        return own, rest, frozenset(layers)


class Experiment:
    """A model that was built with `values`, to be compared with builds in which some of them are changed.

    `base` is that model. `shape` is that of an input which it is known to take, if one is.
    """

    def __init__(
        self,
        signature: ConstructorSignature,
        values: Values,
        made: BuiltModel,
        shape: InputShape | None,
        builder: Builder,
    ) -> None:
        self.signature, self.values, self.made, self.shape, self.builder = signature, values, made, shape, builder
        self._unreached = cache(partial(_unreached_paths, made, signature.access, shape, builder.settings))
        self.base = Observation(made, signature.access, shape, builder.settings, self._unreached)

    @classmethod
    def on(cls, trial: Trial, with_input: bool = True) -> "Experiment":
        """Start from a trial. Without its input, only what the models hold is compared."""
        shape = trial.input_shape if with_input else None
        return cls(trial.plan.signature, trial.values, trial.made, shape, trial.builder)

    def value(self, path: Path) -> Any:
        """Return the value that an argument has in the base model, whether it was passed or not."""
        return self.values.get(path, self.signature.slots()[path].default)

    def build(self, changes: Values, shape: InputShape | None = None, quick: bool = False) -> Observation | None:
        """Build with some arguments changed. Return None if the constructor refuses or the model is over a limit.

        `shape` is that of its input, if the changes call for another. With `quick`, large matrices are stand-ins.
        """
        try:
            made = self.builder.build(self.signature, {**self.values, **changes}, quick)
        except (ConstructorRefusal, OverLimit):
            return None
        return Observation(made, self.signature.access, shape or self.shape, self.builder.settings, self._unreached)

    def look(self, changes: Values) -> Observation | None:
        """Build quickly with some arguments changed, and run. Return None if that is refused or over a limit."""
        changed = self.build(changes, quick=True)
        if changed is None:
            return None
        try:
            changed.finish()
        except OverLimit:
            return None
        return changed

    def around(self, path: Path) -> Iterator[tuple[int, Observation]]:
        """Yield other values of a whole number that the constructor accepts, each with the model that it gives."""
        value = self.value(path)
        multiples = [value * factor for factor in _FACTORS]
        for other in dict.fromkeys([*multiples, value + 1]):
            if other < 1 or other % 1:
                continue
            changed = self.look({path: int(other)})
            if changed and not changed.has_empty_layer:
                yield int(other), changed

    def nearest(self, path: Path) -> Observation | None:
        """Return the model at the first other value of a whole number that the constructor accepts."""
        for _, changed in self.around(path):
            return changed
        return None


def _unreached_paths(made: BuiltModel, access: Access, shape: InputShape | None, settings: Settings) -> list[str]:
    """List the modules and tensors of the ViT that a method, or a function which makes the call, leaves alone."""
    part, method = access.find(made.whole)
    if not shape or not (method or access.function):
        return []
    reached: set[int] = set()
    used = UsedTensors()
    with register_module_forward_pre_hook(lambda module, _: reached.add(id(module))):
        run(made, shape, settings, watcher=used)
    reached |= used.taken

    paths = []
    for path, module in part.named_modules():
        if path and reached.isdisjoint(map(id, (*module.modules(), *module.parameters()))):
            paths.append(path)
    return paths + [name for name, parameter in part.named_parameters(recurse=False) if id(parameter) not in reached]


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield a module's class, its own tensors, and the numbers, texts and functions that it keeps."""
    yield "class", type(module).__name__
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING and isinstance(value, Tensor | int | float | str):
            yield name, value
        elif callable(value) and hasattr(value, "__name__"):
            yield name, value.__name__


def _lies_in(path: str, others: Collection[str]) -> bool:
    return any(path == other or path.startswith(f"{other}.") for other in others)
