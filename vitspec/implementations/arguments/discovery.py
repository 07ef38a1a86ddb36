"""Work out a config argument that has neither a default nor a useful annotation."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any

from vitspec.errors import VitspecError
from vitspec.implementations.arguments.given import is_config, read_config
from vitspec.implementations.arguments.introspection import entries, namespace_of, of_config, of_config_class, sizes_in
from vitspec.implementations.arguments.readings import readings, unguessable
from vitspec.implementations.arguments.signature import (
    REQUIRED,
    ArgumentSlot,
    ConstructorSignature,
    Path,
    Values,
    dotted,
)
from vitspec.implementations.arguments.trials import Builder, NeverRan, first_buildable_size
from vitspec.implementations.arguments.vocabulary import CONFIG, evident, meanings
from vitspec.implementations.running.construction import ConstructorRefusal
from vitspec.running.guard import guarded

_MISSING_ARGUMENTS = re.compile(r"missing \d+ required .*arguments?: (.*)")
_LOOKED_INTO = re.compile("'int' object (is not subscriptable|has no attribute)")
_FEWEST_SIZES = 2  # with fewer, the argument is more likely a part of the model than its config
_MOST_KEYS = 80
_MOST_NEARBY = 3


class _Missing(KeyError, AttributeError):
    """A key that a config lacks. It is of both kinds, so that `getattr` with a default and `except KeyError` work."""


@dataclass(frozen=True)
class _Log:
    """What a model has asked of its config."""

    asked: dict[Path, Any] = field(default_factory=dict)  # each key that was lacking, with the default offered for it
    by_attribute: set[Path] = field(default_factory=set)  # the configs that were read as namespaces


class RecordingConfig(dict[str, Any]):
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


def completions(signature: ConstructorSignature, builder: Builder) -> Iterator[ConstructorSignature]:
    """Yield the constructor with its opaque config argument described in each way that may work, and last as it is."""
    settings = builder.settings
    name = _opaque_argument(signature, settings.arguments)
    if name and name in settings.arguments:
        yield signature.having((name,), _from_entries((name,), read_config(settings.arguments[name])))
        return
    if name:
        with guarded(settings, "reading the module's configs"):
            nearby = _configs_nearby(signature)
        for config in nearby:
            yield signature.having((name,), config)
        discovered = _discover(signature, name, builder)
        if discovered:
            yield discovered
    yield signature


def _opaque_argument(signature: ConstructorSignature, arguments: Mapping[str, Any]) -> str | None:
    """Find an argument that seems to be a config, though nothing tells what it holds."""
    lacking = unguessable(signature, {})
    sizeless = sizes_in(signature) < _FEWEST_SIZES
    for name, slot in signature.members.items():
        if (
            not isinstance(slot, ArgumentSlot)
            or slot.annotation in (str, int, float, bool)
            or re.search("path|file", name)
        ):
            continue
        if name in arguments and not is_config(arguments[name]):
            continue
        called_config = CONFIG.fullmatch(name.lower())
        if (name,) in lacking and (called_config or (sizeless and len(lacking) == 1)):
            return name
        if slot.default is None and called_config and sizeless:
            return name
    return None


def _configs_nearby(signature: ConstructorSignature) -> list[ConstructorSignature]:
    """List the configs that the model's module defines or imports. They know the values of keys that are no sizes."""
    found = []
    for name, value in list(namespace_of(signature.make).items()):
        if name.startswith("__"):
            continue
        if isinstance(value, type):
            if _is_config_class(name, value):
                found.append(of_config_class(value))
        elif entries(value):
            found.append(of_config(value, name))
    credible = [config for config in found if sizes_in(config) >= _FEWEST_SIZES]
    return sorted(credible, key=sizes_in, reverse=True)[:_MOST_NEARBY]


def _is_config_class(name: str, kind: type) -> bool:
    is_named_so = re.search("config|cfg|args|params|settings", name.lower())
    if not (is_dataclass(kind) or is_named_so) or hasattr(kind, "forward"):
        return False
    return is_dataclass(kind) or bool(entries(kind)) or "__init__" in vars(kind)


def _from_entries(path: Path, values: Mapping[str, Any]) -> ConstructorSignature:
    members: dict[str, ArgumentSlot | ConstructorSignature] = {}
    for key, value in values.items():
        members[key] = _from_entries((*path, key), value) if isinstance(value, Mapping) else ArgumentSlot(value)
    return ConstructorSignature("dict(", partial(RecordingConfig, path, _Log()), members, open=True)


def _discover(signature: ConstructorSignature, name: str, builder: Builder) -> ConstructorSignature | None:
    """Build again and again, each time adding the key that the model asked for.

    The config starts empty. If `config.hidden_size` then raises, that key becomes an argument, whose name gives it a
    value in the next build. A key whose name says nothing becomes a nested config, which is filled in the same way.
    Return None if the argument turns out to be no config.
    """
    log, arguments = _Log(), builder.settings.arguments

    def empty_config(path: Path) -> ConstructorSignature:
        return ConstructorSignature("dict(", partial(RecordingConfig, path, log), {}, open=True)

    def is_understood(path: Path) -> bool:
        return bool(meanings(path) or _fixed([path], arguments))

    signature = signature.having((name,), empty_config((name,)))
    newest: list[Path] = []
    for _ in range(_MOST_KEYS):
        try:
            error = _first_error(signature, _fixed(signature.slots(), arguments), builder)
        except VitspecError:
            if log.asked:
                raise
            return None  # nothing was read from it
        if newest and _LOOKED_INTO.search(str(error)):  # `patches` sounded like a number, but holds further keys
            signature, newest = signature.having(newest[0], empty_config(newest[0])), []
            continue
        known = dict(signature.walk())
        newest = [path for path in _lacking(error, signature, name) if path not in known]
        optional = [path for path in log.asked if path not in known and is_understood(path)]
        if not newest and not optional:
            break
        for path in optional:
            signature = signature.having(path, ArgumentSlot(log.asked[path]))
        for path in newest:
            is_value = is_understood(path) or evident(path, ArgumentSlot()) is not REQUIRED
            signature = signature.having(path, ArgumentSlot() if is_value else empty_config(path))

    signature = _finished(signature, log)
    config = signature.members[name]
    if isinstance(config, ConstructorSignature) and (sizes_in(config) >= _FEWEST_SIZES or CONFIG.fullmatch(name)):
        return signature
    return None


def _fixed(paths: Iterable[Path], arguments: Mapping[str, Any]) -> dict[Path, Any]:
    """Return the user's value for each of these paths that ends in the key of one."""
    fixed = {}
    for path in paths:
        for key, value in arguments.items():
            if f".{dotted(path)}".endswith(f".{key}"):
                fixed[path] = value
    return fixed


def _finished(signature: ConstructorSignature, log: _Log) -> ConstructorSignature:
    """Drop the nested configs that stayed empty, and spell those as namespaces that were read so."""
    for path, member in reversed(list(signature.walk())):
        if isinstance(member, ConstructorSignature) and not member.members:
            # Nothing was asked of it, so it is no nested config but a value that cannot be guessed.
            signature = signature.having(path, ArgumentSlot())
    for path in log.by_attribute:
        config = dict(signature.walk()).get(path)
        if isinstance(config, ConstructorSignature):
            signature = signature.having(path, replace(config, opening="Namespace("))
    return signature


def _first_error(signature: ConstructorSignature, given: Values, builder: Builder) -> Exception | None:
    """Return what the constructor or the forward pass raises under the likeliest reading."""
    try:
        outcome = first_buildable_size(next(readings(signature, given)), builder).outcome
    except ConstructorRefusal as refusal:
        return refusal.error
    except NeverRan:  # the constructor has all that it needs
        return None
    return outcome if isinstance(outcome, Exception) else None


def _lacking(error: Exception | None, signature: ConstructorSignature, name: str) -> list[Path]:
    """List the keys that an error says the config lacks, whether they were looked up or unpacked into a call."""
    if isinstance(error, _Missing):
        return [error.args]
    unpacked = _MISSING_ARGUMENTS.search(str(error))  # Model(**config)
    if not isinstance(error, TypeError) or not unpacked:
        return []
    return [(name, key) for key in re.findall(r"'(\w+)'", unpacked[1]) if key not in signature.members]
