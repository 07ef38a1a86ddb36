"""The arguments that the user fixes: read layers and config files from their text, and find where each belongs."""

import ast
import json
import pathlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from vitspec.compat import tomllib
from vitspec.errors import VitspecError, one_line, suggestion
from vitspec.implementations.arguments.signature import ArgumentSlot, ConstructorSignature, Path

_LAYER = re.compile(r"(?:torch\.)?nn\.(\w+)")
_PARTIAL = re.compile(r"(?:functools\.)?partial\(.*", re.DOTALL)
_READERS = {".json": json.loads, ".toml": tomllib.loads}


def with_layers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turn texts such as `nn.ReLU` and `partial(nn.LayerNorm, eps=1e-12)` into what they name.

    Many constructors offer no other way to set an eps or an activation.
    """
    converted = dict(arguments)
    for key, value in arguments.items():
        if not isinstance(value, str):
            continue
        text = value.strip()
        if _LAYER.fullmatch(text):
            converted[key] = _layer(key, text)
        elif _PARTIAL.fullmatch(text):
            converted[key] = _partial_layer(key, text)
    return converted


def _layer(key: str, text: str) -> type:
    name = text.rpartition(".")[2]
    layer = getattr(nn, name, None)
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise VitspecError(f"{key}: torch.nn has no layer {name}.{suggestion(name, dir(nn))}")
    return layer


def _partial_layer(key: str, text: str) -> Any:
    unreadable = VitspecError(
        f"{key}: cannot read {text!r}. Write one layer of torch.nn and plain values, as in "
        "partial(nn.LayerNorm, eps=1e-12). For anything else, name a factory that builds the model."
    )
    try:
        call = ast.parse(text, mode="eval").body
        if not (isinstance(call, ast.Call) and len(call.args) == 1 and _LAYER.fullmatch(ast.unparse(call.args[0]))):
            raise unreadable
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        raise unreadable from None
    return partial(_layer(key, ast.unparse(call.args[0])), **options)


def place(signature: ConstructorSignature, arguments: Mapping[str, Any]) -> dict[Path, Any]:
    """Give each of the user's arguments its path. A config, or a file of one, is spread over its members."""
    members = dict(signature.walk())
    given: dict[Path, Any] = {}
    # Whole configs first, so that single keys override them.
    for key, value in sorted(arguments.items(), key=lambda pair: not is_config(pair[1])):
        for path in _paths(signature, key):
            member = members.get(path)
            if isinstance(member, ConstructorSignature) and is_config(value):
                given |= _spread(member, path, read_config(value))
            else:
                given[path] = value
    return given


def is_config(value: Any) -> bool:
    """Tell whether a value is a table, or names a file that holds one."""
    return isinstance(value, Mapping) or (isinstance(value, str) and pathlib.Path(value).suffix in _READERS)


def read_config(value: str | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    file = pathlib.Path(value)
    try:
        entries = _READERS[file.suffix](file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise VitspecError(f"Cannot read the config file {value}: {one_line(error)}. Check --vit-arg.") from None
    if not isinstance(entries, dict):
        raise VitspecError(f"The config file {value} must hold a table of names and values.")
    return entries


def unknown_argument(key: str, signature: ConstructorSignature) -> VitspecError:
    """Make the error for a `--vit-arg` that the constructor does not take."""
    names = list(dict.fromkeys(path[-1] for path, _ in signature.walk()))
    advice = " Drop the --vit-arg."
    if names:
        advice = suggestion(key, names) or f" It takes {', '.join(names)}."
    return VitspecError(f"--vit-arg {key}: {signature.name} has no such argument.{advice}")


def _paths(signature: ConstructorSignature, key: str) -> list[Path]:
    """List what a key names: the argument at that very path, all whose paths end so, or a new one for **kwargs."""
    ending = tuple(key.split("."))
    members = dict(signature.walk())
    if ending in members:
        return [ending]
    found = [path for path in members if path[-len(ending) :] == ending]
    if found:
        return found

    name = ending[-1]
    configs = {path: member for path, member in members.items() if isinstance(member, ConstructorSignature)}
    for path, config in (*configs.items(), ((), signature)):
        # A config class may take more than its signature shows, as those of transformers do.
        is_hidden = bool(path) and (hasattr(config.make, name) or hasattr(config.make, f"_{name}"))
        if (config.open or is_hidden) and ending[:-1] in ((), path):
            return [(*path, name)]
    raise unknown_argument(key, signature)


def _spread(config: ConstructorSignature, path: Path, entries: Mapping[str, Any]) -> dict[Path, Any]:
    given: dict[Path, Any] = {}
    for key, value in entries.items():
        member = config.members.get(key)
        if isinstance(member, ConstructorSignature) and isinstance(value, Mapping):
            given |= _spread(member, (*path, key), value)
        elif isinstance(member, ArgumentSlot) or config.open:  # a file may also hold settings for training
            given[(*path, key)] = value
    return given
