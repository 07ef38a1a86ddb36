"""The arguments that are no sizes, and whose names say plainly what they do. Each is then held to its word."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from vitspec.implementations.arguments import vocabulary
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import Role, Sets
from vitspec.implementations.arguments.signature import Path, Values, is_inside
from vitspec.implementations.arguments.vocabulary import bare_name, is_whole, row_of, settled

RATES = {Sets.DROPOUT, Sets.DROP_PATH, Sets.PATCH_DROPOUT}
WIDTHS = {Sets.HIDDEN, Sets.RATIO}
ODD_EPS, ODD_START = 3e-4, 0.375  # no model has these of itself

# The options that take numbers, and those that take layers. All others of the table of names are flags.
_NUMBERS = {Sets.EPS, Sets.LAYER_SCALE, Sets.PATCH_DROPOUT}
_LAYERS = {Sets.ACTIVATION, Sets.NORM}


@dataclass(frozen=True)
class _Activation:
    """The forms in which a constructor may take one activation."""

    name: str
    title: str
    layer: type[nn.Module]
    function: Callable[..., Any]


_ACTIVATIONS = (
    _Activation("relu", "ReLU", nn.ReLU, F.relu),
    _Activation("silu", "SiLU", nn.SiLU, F.silu),
    _Activation("gelu", "GELU", nn.GELU, F.gelu),
)


@dataclass(frozen=True, eq=False)
class Option:
    """An argument that promises to set something in the model."""

    path: Path
    sets: Sets
    value: Any  # as the model is built now
    others: tuple[Any, ...]  # values to change it to, the likeliest to be accepted first
    is_fixed: bool  # by the user
    is_sure: bool  # the name can only mean the blocks
    may_be_unused: bool = False  # the name may mean something outside the model

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def is_of_attention(self) -> bool:
        """Whether the name of a rate puts it on the attention weights."""
        return bool(vocabulary.ON_ATTENTION.search(self.name.lower())) and not self.is_beside_attention

    @property
    def is_beside_attention(self) -> bool:
        """Whether the name of a rate puts it on a projection, the MLP or the embeddings."""
        return bool(vocabulary.BESIDE_ATTENTION.search(self._site))

    @property
    def is_of_head(self) -> bool:
        """Whether the name of a rate may put it in the head."""
        return bool(vocabulary.IN_HEAD.search(self._site))

    @property
    def _site(self) -> str:
        return self.name.lower().replace("drop_out", "")  # whose "out" is no output

    def asks_for(self, value: Any) -> Any:
        """Return a value of this option as recovery would measure it, or None if it leaves the choice to the model."""
        layer = value
        if isinstance(value, partial):
            layer = value.func
        elif isinstance(value, nn.Module):
            layer = type(value)

        if self.sets is Sets.ACTIVATION:
            form = layer.lower() if isinstance(layer, str) else layer
            for activation in _ACTIVATIONS:
                if form in (activation.name, activation.layer, activation.function):
                    return activation.name
            return None
        if self.sets is Sets.NORM:
            if layer is nn.LayerNorm:
                return "layer"
            return "rms" if layer is nn.RMSNorm else None
        if isinstance(value, bool):
            return value
        return value or None


def options_of(plan: ArgumentPlan, values: Values) -> Iterator[Option]:
    """Yield the options among a constructor's arguments. `values` are those that are passed now."""
    slots = plan.signature.slots()
    trains = any(row_of(path).is_of_training for path in slots)
    for path, slot in slots.items():
        # An argument that only **kwargs may take has promised nothing.
        if not slot.named or slot.is_aside or is_inside(path, plan.given):
            continue
        value, name = values.get(path, slot.default), bare_name(path)
        sets = _what_it_sets(path, plan.roles.get(path), value)
        if sets is not None:
            yield Option(
                path,
                sets,
                value,
                others=_other_values(sets, name, value, slot.annotation),
                is_fixed=path in plan.given,
                is_sure=bool(vocabulary.ONLY_BLOCKS.fullmatch(name)),
                may_be_unused=_may_be_unused(path, sets, trains),
            )


def _may_be_unused(path: Path, sets: Sets, trains: bool) -> bool:
    """Tell whether a name is too vague to be sure of: an `eps` beside a learning rate may be the optimiser's."""
    name, is_in_config = bare_name(path), len(path) > 1
    if name in ("eps", "epsilon"):
        return trains or is_in_config
    return name == "p" or (sets is Sets.HIDDEN and is_in_config and not settled(path))


def _what_it_sets(path: Path, role: Role | None, value: Any) -> Sets | None:
    if role is Role.DROPOUT:
        is_drop_path = vocabulary.DROP_PATH.search(bare_name(path))
        if value >= 0.5 and is_drop_path:  # a default this high is the chance to keep
            return None
        return Sets.DROP_PATH if is_drop_path else Sets.DROPOUT
    if role is not None:
        return {Role.HIDDEN: Sets.HIDDEN, Role.RATIO: Sets.RATIO}.get(role)
    for sets in row_of(path).options:
        if _has_the_type_for(sets, value):
            return sets
    return None


def _has_the_type_for(sets: Sets, value: Any) -> bool:
    if sets in _NUMBERS:
        return value is None or vocabulary.is_number(value)
    if sets in _LAYERS:
        return value is None or callable(value) or isinstance(value, str)
    return isinstance(value, bool)


def _other_values(sets: Sets, name: str, value: Any, annotation: Any) -> tuple[Any, ...]:
    """Return values to change an option to. A rate gets none, since it is set with the drawn size."""
    match sets:
        case Sets.HIDDEN:
            return ((value or 0) + 16,)
        case Sets.RATIO if is_whole(value) and annotation is not float:
            return _unlike(value, 3, 4)
        case Sets.RATIO:
            return _unlike(value, 2.5, 3.5)
        case Sets.EPS:
            return _unlike(value, ODD_EPS, 2 * ODD_EPS)
        case Sets.LAYER_SCALE:
            return _unlike(value, ODD_START, 2 * ODD_START)
        case Sets.ACTIVATION:
            return _other_activations(name, _without_partial(value))
        case Sets.NORM:
            return _other_norms(name, _without_partial(value))
    if sets in RATES:
        return ()
    return (not value,)


def _unlike(value: Any, first: int | float, second: int | float) -> tuple[int | float]:
    return (second,) if value == first else (first,)


def _without_partial(value: Any) -> Any:
    return value.func if isinstance(value, partial) else value


def _takes_a_class(name: str, value: Any) -> bool:
    return isinstance(value, type) or (value is None and name.endswith(("layer", "class", "cls")))


def _other_norms(name: str, present: Any) -> tuple[Any, ...]:
    if not _takes_a_class(name, present):
        return ()
    if present is nn.RMSNorm:
        return (nn.LayerNorm,)
    return (nn.RMSNorm,)


def _other_activations(name: str, present: Any) -> tuple[Any, ...]:
    """Return other activations in the form that the present one has: a name, a class, a module or a function."""
    others: list[Any] = []
    for activation in _ACTIVATIONS:
        if present in (activation.layer, activation.function) or isinstance(present, activation.layer):
            continue
        if isinstance(present, str):
            if present.lower() != activation.name:
                others.append(activation.name if present.islower() else activation.title)
        elif _takes_a_class(name, present):
            others.append(activation.layer)
        elif isinstance(present, nn.Module):
            others.append(activation.layer())
        elif present is not None:
            others.append(activation.function)
    return tuple(others)
