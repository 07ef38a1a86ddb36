"""The arguments that are no sizes, and whose names say plainly what they do. Each is then held to its word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from vitspec.implementations.arguments.blueprint import Path, Values, is_inside
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import is_whole, settled, spellings


class Sets(Enum):
    """What an option sets, in the words of a finding."""

    HIDDEN = "MLP width"
    RATIO = "MLP ratio"
    QKV_BIAS = "bias on queries and values"
    QUERY_BIAS = "bias on queries"
    VALUE_BIAS = "bias on values"
    PROJECTION_BIAS = "bias on the attention output"
    MLP_BIAS = "bias in the MLP"
    ANY_BIAS = "bias"
    QK_NORM = "norm on queries and keys"
    HAS_LAYER_SCALE = "LayerScale"
    LAYER_SCALE = "start of LayerScale"
    EPS = "eps"
    ACTIVATION = "activation"
    NORM = "kind of norm"
    DROPOUT = "dropout"
    DROP_PATH = "stochastic depth"
    PATCH_DROPOUT = "patch dropout"


RATES = {Sets.DROPOUT, Sets.DROP_PATH, Sets.PATCH_DROPOUT}
WIDTHS = {Sets.HIDDEN, Sets.RATIO}
ODD_EPS, ODD_START = 3e-4, 0.375  # no model has these of itself

_USE = "(use|with|has|add)?"
_FLAGS = {
    f"{_USE}(qkv|qv|inproj)bias": Sets.QKV_BIAS,
    f"{_USE}(q|query)bias": Sets.QUERY_BIAS,
    f"{_USE}(v|value)bias": Sets.VALUE_BIAS,
    f"{_USE}(attn|attention)?(out|o|output)?proj(ection)?bias|{_USE}(attn|attention)?outbias": Sets.PROJECTION_BIAS,
    f"{_USE}(mlp|ffn?|feedforward)bias": Sets.MLP_BIAS,
    f"{_USE}(attn|attention|linear)?bias": Sets.ANY_BIAS,
    f"{_USE}qk(layer|rms)?norm": Sets.QK_NORM,
    f"{_USE}layerscale": Sets.HAS_LAYER_SCALE,
}
_NUMBERS = {
    "((layer|rms)?norm|ln)?eps(ilon)?": Sets.EPS,
    "initvalues|(init)?(layerscale|ls)(init)?(values?)?": Sets.LAYER_SCALE,
    "(patch|token)drop(out)?(rate|prob|probability|ratio|p)?": Sets.PATCH_DROPOUT,
}
_LAYERS = {
    "(hidden|mlp|ffn?)?(act|activation|nonlinearity)(layer|fn|func|function|class|cls|type|name)?": Sets.ACTIVATION,
    "norm(layer|fn|class|cls)?": Sets.NORM,
}
_DROP_PATH = re.compile("droppath|pathdrop|stochasticdepth|dpr")
# Any other name may as well mean the head, the stem or the optimiser. LayerScale's start may go into a norm's gain.
_ONLY_BLOCKS = re.compile(".*(qkv|qk|ff|feedforward|intermediate|hidden(act|ratio)|mlp(ratio|act|bias)|norm|ln).*")
_OF_TRAINING = re.compile("lr|learningrate|betas?|weightdecay|labelsmoothing")
_ACTIVATIONS: dict[str, tuple[type, Any, str]] = {
    "relu": (nn.ReLU, F.relu, "ReLU"),
    "silu": (nn.SiLU, F.silu, "SiLU"),
    "gelu": (nn.GELU, F.gelu, "GELU"),
}


@dataclass(frozen=True, eq=False)
class Option:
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
        """Of a rate: whether its name puts it on the attention weights. The next two are likewise."""
        return bool(re.search("att(n|ention|_)", self.name.lower())) and not self.is_beside_attention

    @property
    def is_beside_attention(self) -> bool:
        return bool(
            re.search("proj|(?<!drop)out|mlp|ff|hidden|resid|emb|pos", self.name.lower().replace("drop_out", ""))
        )

    @property
    def is_of_head(self) -> bool:
        return bool(re.search("head|classifier|fc|(?<!drop)out", self.name.lower().replace("drop_out", "")))

    def asks_for(self, value: Any) -> Any:
        """`value` as recovery would measure it. None if it leaves the choice to the model."""
        layer = value.func if isinstance(value, partial) else type(value) if isinstance(value, nn.Module) else value
        if self.sets is Sets.ACTIVATION:
            text = layer.lower() if isinstance(layer, str) else layer
            return next((name for name, forms in _ACTIVATIONS.items() if text in (name, *forms)), None)
        if self.sets is Sets.NORM:
            return "layer" if layer is nn.LayerNorm else "rms" if layer is nn.RMSNorm else None
        return value if isinstance(value, bool) or value else None


def options_of(plan: Plan, values: Values) -> Iterator[Option]:
    """`values` are the arguments that are passed now. One that only **kwargs may take has promised nothing."""
    slots = plan.blueprint.slots()
    trains = any(_OF_TRAINING.fullmatch(spellings(path)[-1]) for path in slots)
    for path, slot in slots.items():
        value, name = values.get(path, slot.default), spellings(path)[-1]
        is_inside_given = is_inside(path, plan.given)
        if slot.named and not slot.is_aside and not is_inside_given and (sets := _sets(plan, path, value)):
            is_sure = bool(_ONLY_BLOCKS.fullmatch(name)) or name == "actlayer"
            is_vague = name == "p" or (name in ("eps", "epsilon") and (trains or len(path) > 1))
            is_vague |= sets is Sets.HIDDEN and not settled(path) and len(path) > 1
            others = _others(sets, name, value, slot.annotation)
            yield Option(path, sets, value, others, path in plan.given, is_sure, is_vague)


def _sets(plan: Plan, path: Path, value: Any) -> Sets | None:
    role, name = plan.roles.get(path), spellings(path)[-1]
    if role is Role.DROPOUT:
        # A default this high is the chance to keep.
        return None if value >= 0.5 and _DROP_PATH.search(name) else _rate_of(name)
    if role is not None:
        return {Role.HIDDEN: Sets.HIDDEN, Role.RATIO: Sets.RATIO}.get(role)
    if isinstance(value, bool):
        table = _FLAGS
    elif isinstance(value, int | float):
        table = _NUMBERS
    else:
        table = _NUMBERS | _LAYERS if value is None else _LAYERS if callable(value) or isinstance(value, str) else {}
    return next((sets for pattern, sets in table.items() if re.fullmatch(pattern, name)), None)


def _rate_of(name: str) -> Sets:
    return Sets.DROP_PATH if _DROP_PATH.search(name) else Sets.DROPOUT


def _others(sets: Sets, name: str, value: Any, annotation: Any) -> tuple[Any, ...]:
    match sets:
        case Sets.HIDDEN:
            return ((value or 0) + 16,)
        case Sets.RATIO:
            return (3 + (value == 3),) if is_whole(value) and annotation is not float else (2.5 + (value == 2.5),)
        case Sets.EPS:
            return (ODD_EPS * (1 + (value == ODD_EPS)),)
        case Sets.LAYER_SCALE:
            return (ODD_START * (1 + (value == ODD_START)),)
        case Sets.ACTIVATION:
            return _activations(name, value)
        case Sets.NORM:
            layer = value.func if isinstance(value, partial) else value
            return (nn.LayerNorm if layer is nn.RMSNorm else nn.RMSNorm,) if _is_class(name, layer) else ()
    return () if sets in RATES else (not value,)


def _is_class(name: str, value: Any) -> bool:
    return isinstance(value, type) or (value is None and name.endswith(("layer", "class", "cls")))


def _activations(name: str, value: Any) -> tuple[Any, ...]:
    """Other activations, in the form that the present one has: a class, a module, a function or a name."""
    layer = value.func if isinstance(value, partial) else value
    forms: list[Any] = []
    for text, (kind, function, title) in _ACTIVATIONS.items():
        if layer in (kind, function) or isinstance(layer, kind) or (isinstance(layer, str) and layer.lower() == text):
            continue
        if isinstance(layer, str):
            forms.append(text if layer.islower() else title)
        elif _is_class(name, layer):
            forms.append(kind)
        elif isinstance(layer, nn.Module):
            forms.append(kind())
        elif layer is not None:
            forms.append(function)
    return tuple(forms)
