"""Place the user's fixed arguments, and the entries of config files, in a blueprint."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

from vitspec.compat import tomllib
from vitspec.errors import VitspecError, one_line, suggestion
from vitspec.implementations.arguments.blueprint import Blueprint, Path, Slot, dotted

_READERS = {".json": json.loads, ".toml": tomllib.loads}


def place(blueprint: Blueprint, arguments: Mapping[str, Any]) -> dict[Path, Any]:
    members = dict(blueprint.walk())
    given: dict[Path, Any] = {}
    # Whole configs first, so that single keys override them.
    for key, value in sorted(arguments.items(), key=lambda pair: not is_config(pair[1])):
        for path in _paths(blueprint, key):
            member = members.get(path)
            if isinstance(member, Blueprint) and is_config(value):
                given |= _spread(member, path, read_config(value))
            else:
                given[path] = value
    return given


def is_config(value: Any) -> bool:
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


def unknown(key: str, blueprint: Blueprint) -> VitspecError:
    names = list(dict.fromkeys(path[-1] for path, _ in blueprint.walk()))
    advice = suggestion(key, names) or (f" It takes {', '.join(names)}." if names else " Drop the --vit-arg.")
    return VitspecError(f"--vit-arg {key}: {blueprint.spell({}).partition('(')[0]} has no such argument.{advice}")


def _paths(blueprint: Blueprint, key: str) -> list[Path]:
    ending = tuple(key.split("."))
    members = dict(blueprint.walk())
    if ending in members:
        return [ending]
    if found := [path for path in members if path[-len(ending) :] == ending]:
        return found
    configs = {path: each for path, each in members.items() if isinstance(each, Blueprint)}
    for path, config in (*configs.items(), ((), blueprint)):
        # A config class may take more than its signature shows, as those of transformers do.
        hidden = bool(path) and any(hasattr(config.make, prefix + ending[-1]) for prefix in ("", "_"))
        if (config.open or hidden) and ending[:-1] in ((), path):
            return [(*path, ending[-1])]
    raise unknown(dotted(ending), blueprint)


def _spread(config: Blueprint, path: Path, entries: Mapping[str, Any]) -> dict[Path, Any]:
    given: dict[Path, Any] = {}
    for key, value in entries.items():
        member = config.members.get(key)
        if isinstance(member, Blueprint) and isinstance(value, Mapping):
            given |= _spread(member, (*path, key), value)
        elif isinstance(member, Slot) or config.open:  # a file may also hold settings for training
            given[(*path, key)] = value
    return given
