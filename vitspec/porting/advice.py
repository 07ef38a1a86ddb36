"""Find the constructor argument that removes a shift: guess it from its name, then confirm it on a small model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from vitspec.errors import VitspecError
from vitspec.implementations.arguments.layers import with_layers
from vitspec.implementations.loading import load
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Unverified
from vitspec.port_results import Difference
from vitspec.porting.differences import GELUS, value_at
from vitspec.porting.host import Host
from vitspec.porting.messages import Request
from vitspec.porting.sides import Side
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import ActivationSpec, NormSpec, walk

_MOST_TRIALS = 4  # each builds and recovers a model
_SPELLINGS = {
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_tanh", "gelu_pytorch_tanh"),
    "quick_gelu": ("quick_gelu",),
}
_LAYERS = {"gelu": "nn.GELU", "gelu_tanh": "partial(nn.GELU, approximate='tanh')"}


def argument_for(difference: Difference, side: Side) -> str | None:
    """The KEY=VALUE with which `side` would have the other side's value."""
    if side.borrowed:
        return None
    try:
        return side.worker.call(_search, difference, side.parts)
    except VitspecError:  # a guess ended the model's process, which takes nothing from what was verified before
        return None


def _search(host: Host, difference: Difference, parts: PartList) -> str | None:
    guesses = islice(_guesses(difference, parts, host.defaults), _MOST_TRIALS)
    before = value_at(parts, difference.paths[0])
    working = (f"{key}={value}" for key, value in guesses if _works(difference, before, host.request, {key: value}))
    return next(working, None)


def _guesses(difference: Difference, parts: PartList, defaults: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    wanted, path = difference.wanted, difference.paths[0]
    names = {key.removeprefix("config."): default for key, default in defaults.items()}
    if path.endswith(".eps"):
        layer = "nn.LayerNorm" if value_at(parts, path.removesuffix(".eps")).kind == "layer" else "nn.RMSNorm"
        yield from ((key, wanted) for key in names if "eps" in key.lower())
        layers = [key for key, default in names.items() if "norm" in key.lower() and _may_be_layer(default)]
        yield from (
            (key, f"partial({layer}, eps={wanted})") for key in sorted(layers, key=lambda k: not k.startswith("norm"))
        )
    elif isinstance(wanted, ActivationSpec):
        for key, default in ((key, default) for key, default in names.items() if "act" in key.lower()):
            if _may_be_layer(default) and wanted.name in _LAYERS:
                yield key, _LAYERS[wanted.name]
            if default is None or isinstance(default, str):
                yield from ((key, spelling) for spelling in _SPELLINGS[wanted.name])


def _may_be_layer(default: Any) -> bool:
    return default is None or callable(default)


def _works(difference: Difference, before: Any, request: Request, guess: Mapping[str, Any]) -> bool:
    settings = replace(request.settings, arguments={**request.settings.arguments, **with_layers(guess)})
    try:
        implementation = load(request.target, settings)
        model = ModelCase(implementation.build(implementation.canonical()), settings)
        with model.threads():
            parts = list(walk(tuple(part.spec for part in model.whole)))
    except (VitspecError, Unverified):
        return False  # the model does not take this guess
    if isinstance(before, ActivationSpec):
        flavours = {part.name for part in parts if isinstance(part, ActivationSpec) and part.name in GELUS}
        return difference.wanted.name in flavours and before.name not in flavours
    values = {part.eps for part in parts if isinstance(part, NormSpec)}
    return difference.wanted in values and before not in values
