"""Work out a config argument that has neither a default nor a useful annotation."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

from vitspec.settings import Settings
from vitspec.subjects.blueprint import REQUIRED, Blueprint, Path, Slot, Values, dotted
from vitspec.subjects.construction import Refusal
from vitspec.subjects.given import is_config, read_config
from vitspec.subjects.readings import readings, unguessable
from vitspec.subjects.signatures import entries, namespace_of, of_config, of_config_class, sizes_in
from vitspec.subjects.trials import climb
from vitspec.subjects.vocabulary import evident, meanings

_CONFIG_NAME = re.compile(r"(.*_)?(config|configs|configuration|cfg|conf|args|opts?|options|h?params|hps?|settings)")
_MISSING_ARGUMENTS = re.compile(r"missing \d+ required .*arguments?: (.*)")
_FEWEST_SIZES = 2  # with fewer, the argument is more likely a part of the model than its config
_MOST_KEYS = 80


class _Missing(KeyError, AttributeError):
    """Both kinds, so that `getattr(config, key, default)` and `except KeyError` work as they would."""


class Recorder(dict[str, Any]):
    """A config that answers to attributes and to keys, and notes those that it lacks."""

    def __init__(self, path: Path, asked: dict[Path, Any], /, **values: Any) -> None:
        super().__init__(values)
        vars(self).update(_path=path, _asked=asked)

    def __missing__(self, key: str) -> Any:
        self._asked.setdefault((*self._path, key), None)
        raise _Missing(*self._path, key)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self._asked[(*self._path, key)] = default
        return super().get(key, default)


def completions(blueprint: Blueprint, settings: Settings) -> Iterator[Blueprint]:
    """The blueprint with its opaque config argument described in each way that may work; last, as it stands."""
    name = _opaque_argument(blueprint, settings.arguments)
    if name and name in settings.arguments:
        yield blueprint.having((name,), _from_entries((name,), read_config(settings.arguments[name])))
        return
    if name:
        for config in _configs_nearby(blueprint):
            yield blueprint.having((name,), config)
        if discovered := _discover(blueprint, name, settings):
            yield discovered
    yield blueprint


def _opaque_argument(blueprint: Blueprint, arguments: Mapping[str, Any]) -> str | None:
    lacking = unguessable(blueprint, {})
    for name, slot in blueprint.members.items():
        if not isinstance(slot, Slot) or slot.annotation in (str, int, float, bool) or re.search("path|file", name):
            continue
        if name in arguments and not is_config(arguments[name]):
            continue
        if (name,) in lacking or (slot.default is None and _CONFIG_NAME.fullmatch(name) and not sizes_in(blueprint)):
            return name
    return None


def _configs_nearby(blueprint: Blueprint) -> list[Blueprint]:
    """Configs that the model's module defines or imports. They know the values of the keys that are not sizes."""
    found = []
    for name, value in list(namespace_of(blueprint.make).items()):
        if name.startswith("__"):
            continue
        if isinstance(value, type) and (is_dataclass(value) or _CONFIG_NAME.search(name.lower())):
            if not hasattr(value, "forward") and (is_dataclass(value) or entries(value) or "__init__" in vars(value)):
                found.append(of_config_class(value))
        elif not isinstance(value, type) and entries(value):
            found.append(of_config(value, name))
    return sorted((config for config in found if sizes_in(config) >= _FEWEST_SIZES), key=sizes_in, reverse=True)[:3]


def _from_entries(path: Path, values: Mapping[str, Any]) -> Blueprint:
    members = {
        key: _from_entries((*path, key), value) if isinstance(value, Mapping) else Slot(value)
        for key, value in values.items()
    }
    return Blueprint("dict(", partial(Recorder, path, {}), members, open=True)


def _discover(blueprint: Blueprint, name: str, settings: Settings) -> Blueprint | None:
    """Build again and again, each time adding the key that the model asked for."""
    asked: dict[Path, Any] = {}

    def group(path: Path) -> Blueprint:
        return Blueprint("dict(", partial(Recorder, path, asked), {}, open=True)

    def fixed(path: Path) -> list[Any]:
        return [value for key, value in settings.arguments.items() if f".{dotted(path)}".endswith(f".{key}")]

    blueprint = blueprint.having((name,), group((name,)))
    for _ in range(_MOST_KEYS):
        given = {path: value for path in blueprint.slots() for value in fixed(path)}
        known = dict(blueprint.walk())
        needed = [path for path in _lacking(blueprint, given, name, settings) if path not in known]
        optional = [path for path in asked if path not in known and (meanings(path) or fixed(path))]
        if not needed and not optional:
            break
        for path in optional:
            blueprint = blueprint.having(path, Slot(asked[path]))
        for path in needed:
            plain = meanings(path) or fixed(path) or evident(path, Slot()) is not REQUIRED
            blueprint = blueprint.having(path, Slot() if plain else group(path))
    # A key of which nothing further was asked is not a nested config, but a value that cannot be guessed.
    empty = [path for path, member in blueprint.walk() if isinstance(member, Blueprint) and not member.members]
    for path in empty:
        blueprint = blueprint.having(path, Slot())
    config = blueprint.members[name]
    return blueprint if isinstance(config, Blueprint) and (sizes_in(config) >= _FEWEST_SIZES or empty) else None


def _lacking(blueprint: Blueprint, given: Values, name: str, settings: Settings) -> list[Path]:
    try:
        error = climb(next(readings(blueprint, given)), replace(settings, input_shape=None)).outcome
    except Refusal as refusal:
        error = refusal.error
    if isinstance(error, _Missing):
        return [error.args]
    unpacked = _MISSING_ARGUMENTS.search(str(error)) if isinstance(error, TypeError) else None  # Model(**config)
    return [(name, key) for key in re.findall(r"'(\w+)'", unpacked[1])] if unpacked else []
