"""Find the constructor argument that removes a shift: guess it from its name, then confirm it on a small model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from vitspec.clauses.outcome import Unseen
from vitspec.clauses.specimen import Specimen
from vitspec.errors import VitspecError
from vitspec.porting.differences import GELUS, Difference, part_at
from vitspec.porting.sides import Side
from vitspec.recovery.facts import walk
from vitspec.reference.architecture import ActivationSpec, NormSpec
from vitspec.subjects.layers import with_layers
from vitspec.subjects.loading import load

_MOST_TRIALS = 4  # each builds and recovers a model
_SPELLINGS = {
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_tanh", "gelu_pytorch_tanh"),
    "quick_gelu": ("quick_gelu",),
}
_LAYERS = {"gelu": "nn.GELU", "gelu_tanh": "partial(nn.GELU, approximate='tanh')"}


def argument_for(difference: Difference, side: Side) -> str | None:
    """The KEY=VALUE with which `side` would have the other side's value."""
    if side.specimen.built.borrowed:
        return None
    guesses = islice(_guesses(difference, side), _MOST_TRIALS)
    return next((f"{key}={value}" for key, value in guesses if _works(difference, side, key, value)), None)


def _guesses(difference: Difference, side: Side) -> Iterator[tuple[str, Any]]:
    wanted, path = difference.wanted, difference.paths[0]
    names = {key.removeprefix("config."): default for key, default in side.defaults.items()}
    if path.endswith(".eps"):
        layer = (
            "nn.LayerNorm" if part_at(side.architecture, path.removesuffix(".eps")).kind == "layer" else "nn.RMSNorm"
        )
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


def _works(difference: Difference, side: Side, key: str, value: Any) -> bool:
    settings = side.specimen.settings
    settings = replace(settings, arguments={**settings.arguments, **with_layers({key: value})})
    try:
        subject = load(side.request.target, settings)
        specimen = Specimen(subject.build(subject.canonical()), settings)
        with specimen.threads():
            parts = list(walk(specimen.architecture))
    except (VitspecError, Unseen):
        return False  # the model does not take this guess
    before = part_at(side.architecture, difference.paths[0])
    if isinstance(before, ActivationSpec):
        flavours = {part.name for part in parts if isinstance(part, ActivationSpec) and part.name in GELUS}
        return difference.wanted.name in flavours and before.name not in flavours
    values = {part.eps for part in parts if isinstance(part, NormSpec)}
    return difference.wanted in values and before not in values
