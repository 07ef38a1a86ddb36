"""Constructor arguments that are layers, written as text: `nn.ReLU`, `partial(nn.LayerNorm, eps=1e-12)`.

Many constructors offer no other way to set an eps or an activation.
"""

import ast
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from vitspec.errors import VitspecError, suggestion

_LAYER = re.compile(r"(?:torch\.)?nn\.(\w+)")
_PARTIAL = re.compile(r"(?:functools\.)?partial\(.*", re.DOTALL)


def with_layers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _value(key, value.strip()) if _is_layer(value) else value for key, value in arguments.items()}


def _is_layer(value: Any) -> bool:
    return isinstance(value, str) and bool(_LAYER.fullmatch(value.strip()) or _PARTIAL.fullmatch(value.strip()))


def _value(key: str, text: str) -> Any:
    if named := _LAYER.fullmatch(text):
        layer = getattr(nn, named[1], None)
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            raise VitspecError(f"{key}: torch.nn has no layer {named[1]}.{suggestion(named[1], dir(nn))}")
        return layer
    try:
        call = ast.parse(text, mode="eval").body
        if isinstance(call, ast.Call) and len(call.args) == 1 and _LAYER.fullmatch(ast.unparse(call.args[0])):
            options = {str(one.arg): ast.literal_eval(one.value) for one in call.keywords}
            return partial(_value(key, ast.unparse(call.args[0])), **options)
        raise ValueError(text)
    except (SyntaxError, ValueError, TypeError):
        raise VitspecError(
            f"{key}: cannot read {text!r}. Write one layer of torch.nn and plain values, as in "
            "partial(nn.LayerNorm, eps=1e-12). For anything else, name a factory that builds the model."
        ) from None
