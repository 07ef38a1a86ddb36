"""Work out a config argument that has neither a default nor a useful annotation."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Path, Slot, Values, dotted
from vitspec.implementations.arguments.given import is_config, read_config
from vitspec.implementations.arguments.readings import readings, unguessable
from vitspec.implementations.arguments.signatures import entries, namespace_of, of_config, of_config_class, sizes_in
from vitspec.implementations.arguments.trials import NeverRan, climb
from vitspec.implementations.arguments.vocabulary import evident, meanings
from vitspec.implementations.running.construction import Refusal
from vitspec.running.guard import guarded

_CONFIG_NAME = re.compile(
    r"(.*_)?(config|configs|configuration|cfg|conf|args|opts?|options|h?params|hps?|settings|kwargs)"
)
_MISSING_ARGUMENTS = re.compile(r"missing \d+ required .*arguments?: (.*)")
_LOOKED_INTO = re.compile("'int' object (is not subscriptable|has no attribute)")
_FEWEST_SIZES = 2  # with fewer, the argument is more likely a part of the model than its config
_MOST_KEYS = 80


class _Missing(KeyError, AttributeError):
    """Both kinds, so that `getattr(config, key, default)` and `except KeyError` work as they would."""


@dataclass(frozen=True)
class _Log:
    asked: dict[Path, Any] = field(default_factory=dict)  # each key that was lacking, with the default offered for it
    by_attribute: set[Path] = field(default_factory=set)  # the configs that were read as namespaces


class Recorder(dict[str, Any]):
    """A config that answers to attributes and to keys, and notes those that it lacks."""

    def __init__(self, path: Path, log: _Log, /, **values: Any) -> None:
        super().__init__(values)
        vars(self).update(_path=path, _log=log)

    def __missing__(self, key: str) -> Any:
        if not isinstance(key, str):
            raise TypeError("a config has no numbered entries")
        self._log.asked.setdefault((*self._path, key), None)
        raise _Missing(*self._path, key)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        self._log.by_attribute.add(self._path)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self._log.asked[(*self._path, key)] = default
        return super().get(key, default)


def completions(blueprint: Blueprint, settings: Settings) -> Iterator[Blueprint]:
    """The blueprint with its opaque config argument described in each way that may work; last, as it stands."""
    name = _opaque_argument(blueprint, settings.arguments)
    if name and name in settings.arguments:
        yield blueprint.having((name,), _from_entries((name,), read_config(settings.arguments[name])))
        return
    if name:
        with guarded(settings, "reading the module's configs"):
            nearby = _configs_nearby(blueprint)
        for config in nearby:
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
        called_config, sizeless = _CONFIG_NAME.fullmatch(name.lower()), sizes_in(blueprint) < _FEWEST_SIZES
        if (name,) in lacking and (called_config or (sizeless and len(lacking) == 1)):
            return name
        if slot.default is None and called_config and sizeless:
            return name
    return None


def _configs_nearby(blueprint: Blueprint) -> list[Blueprint]:
    """Configs that the model's module defines or imports. They know the values of the keys that are not sizes."""
    found = []
    for name, value in list(namespace_of(blueprint.make).items()):
        if name.startswith("__"):
            continue
        if isinstance(value, type) and (
            is_dataclass(value) or re.search("config|cfg|args|params|settings", name.lower())
        ):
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
    return Blueprint("dict(", partial(Recorder, path, _Log()), members, open=True)


def _discover(blueprint: Blueprint, name: str, settings: Settings) -> Blueprint | None:
    """Build again and again, each time adding the key that the model asked for."""
    log = _Log()

    def group(path: Path) -> Blueprint:
        return Blueprint("dict(", partial(Recorder, path, log), {}, open=True)

    def fixed(path: Path) -> list[Any]:
        return [value for key, value in settings.arguments.items() if f".{dotted(path)}".endswith(f".{key}")]

    blueprint = blueprint.having((name,), group((name,)))
    newest: list[Path] = []
    for _ in range(_MOST_KEYS):
        try:
            error = _trouble(blueprint, {path: value for path in blueprint.slots() for value in fixed(path)}, settings)
        except VitspecError:
            if log.asked:
                raise
            return None  # nothing was read from it, so it is no config
        if newest and _LOOKED_INTO.search(str(error)):  # `patches` sounded like a number, but holds further keys
            blueprint, newest = blueprint.having(newest[0], group(newest[0])), []
            continue
        known = dict(blueprint.walk())
        newest = [path for path in _lacking(error, blueprint, name) if path not in known]
        optional = [path for path in log.asked if path not in known and (meanings(path) or fixed(path))]
        if not newest and not optional:
            break
        for path in optional:
            blueprint = blueprint.having(path, Slot(log.asked[path]))
        for path in newest:
            plain = meanings(path) or fixed(path) or evident(path, Slot()) is not REQUIRED
            blueprint = blueprint.having(path, Slot() if plain else group(path))
    blueprint = _finished(blueprint, log)
    config = blueprint.members[name]
    credible = isinstance(config, Blueprint) and (sizes_in(config) >= _FEWEST_SIZES or _CONFIG_NAME.fullmatch(name))
    return blueprint if credible else None


def _finished(blueprint: Blueprint, log: _Log) -> Blueprint:
    for path, member in reversed(list(blueprint.walk())):
        if isinstance(member, Blueprint) and not member.members:
            # Nothing was asked of it, so it is no nested config but a value that cannot be guessed.
            blueprint = blueprint.having(path, Slot())
    for path in log.by_attribute:
        if isinstance(config := dict(blueprint.walk()).get(path), Blueprint):
            blueprint = blueprint.having(path, replace(config, opening="Namespace("))
    return blueprint


def _trouble(blueprint: Blueprint, given: Values, settings: Settings) -> Exception | None:
    try:
        outcome = climb(next(readings(blueprint, given)), settings).outcome
    except Refusal as refusal:
        return refusal.error
    except NeverRan:  # the constructor has all that it needs
        return None
    return outcome if isinstance(outcome, Exception) else None


def _lacking(error: Exception | None, blueprint: Blueprint, name: str) -> list[Path]:
    if isinstance(error, _Missing):
        return [error.args]
    unpacked = _MISSING_ARGUMENTS.search(str(error)) if isinstance(error, TypeError) else None  # Model(**config)
    keys = re.findall(r"'(\w+)'", unpacked[1]) if unpacked else []
    return [(name, key) for key in keys if key not in blueprint.members]
