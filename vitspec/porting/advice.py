"""Find the constructor argument that removes a shift: guess it from its name, then confirm it on a small model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from vitspec.errors import VitspecError
from vitspec.implementations.arguments.given import with_layers
from vitspec.implementations.loading import load
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Unverified
from vitspec.port_results import Difference
from vitspec.porting.differences import is_gelu, value_at
from vitspec.porting.host import Host
from vitspec.porting.messages import Request
from vitspec.porting.sides import Side
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import ActivationSpec, NormSpec, walk

Guess = tuple[str, Any]  # an argument's name, and its value as a user would give it

_MOST_TRIALS = 4  # each builds and recovers a model
_SPELLINGS = {
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_tanh", "gelu_pytorch_tanh"),
    "quick_gelu": ("quick_gelu",),
}
_LAYERS = {"gelu": "nn.GELU", "gelu_tanh": "partial(nn.GELU, approximate='tanh')"}


def argument_for(difference: Difference, side: Side) -> str | None:
    """Return the KEY=VALUE with which `side` would have the other side's eps or GELU, or None if no guess works."""
    if side.borrowed:
        return None
    try:
        return side.worker.call(_search, difference, side.parts)
    except VitspecError:  # a guess ended the model's process, which takes nothing from what was verified before
        return None


def _search(host: Host, difference: Difference, parts: PartList) -> str | None:
    """Try the likeliest guesses in the model's own process, and return the first that works."""
    current = value_at(parts, difference.paths[0])
    for key, value in islice(_guesses(difference, parts, host.defaults), _MOST_TRIALS):
        if _works(host.request, {key: value}, current, difference.wanted):
            return f"{key}={value}"
    return None


def _guesses(difference: Difference, parts: PartList, defaults: Mapping[str, Any]) -> Iterator[Guess]:
    arguments = {key.removeprefix("config."): default for key, default in defaults.items()}
    owner, _, field = difference.paths[0].rpartition(".")
    if field == "eps":
        yield from _eps_guesses(difference.wanted, value_at(parts, owner), arguments)
    elif isinstance(difference.wanted, ActivationSpec):
        yield from _activation_guesses(difference.wanted, arguments)


def _eps_guesses(eps: float, norm: NormSpec, defaults: Mapping[str, Any]) -> Iterator[Guess]:
    """Guess first at arguments that take the number, as `layer_norm_eps` does, and then at those that take a layer."""
    for key in defaults:
        if "eps" in key.lower():
            yield key, eps
    layer = "nn.LayerNorm" if norm.kind == "layer" else "nn.RMSNorm"
    keys = [key for key, default in defaults.items() if "norm" in key.lower() and _may_take_a_layer(default)]
    keys.sort(key=lambda key: not key.startswith("norm"))  # `norm_layer` is likelier than `embed_norm_layer`
    for key in keys:
        yield key, f"partial({layer}, eps={eps})"


def _activation_guesses(activation: ActivationSpec, defaults: Mapping[str, Any]) -> Iterator[Guess]:
    """Guess at arguments that take an activation as a layer or by its name."""
    for key, default in defaults.items():
        if "act" not in key.lower():
            continue
        if _may_take_a_layer(default) and activation.name in _LAYERS:
            yield key, _LAYERS[activation.name]
        if default is None or isinstance(default, str):
            for spelling in _SPELLINGS[activation.name]:
                yield key, spelling


def _may_take_a_layer(default: Any) -> bool:
    return default is None or callable(default)


def _works(request: Request, guess: Mapping[str, Any], current: Any, wanted: Any) -> bool:
    """Build a small model with the guessed argument. Tell whether it has the `wanted` value, and `current` nowhere."""
    settings = replace(request.settings, arguments={**request.settings.arguments, **with_layers(guess)})
    try:
        implementation = load(request.target, settings)
        model = ModelCase(implementation.build(implementation.canonical()), settings)
        with model.threads():
            parts = list(walk(tuple(part.spec for part in model.whole)))
    except (VitspecError, Unverified):
        return False  # the model does not take this guess
    if isinstance(current, ActivationSpec):
        flavours = {part.name for part in parts if is_gelu(part)}
        return wanted.name in flavours and current.name not in flavours
    values = {part.eps for part in parts if isinstance(part, NormSpec)}
    return wanted in values and current not in values
