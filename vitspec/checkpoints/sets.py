"""Find a model's weights among all else that a checkpoint holds, and choose where there are several sets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

from torch import Tensor

from vitspec.checkpoints.pickles import Unread, pickled_code
from vitspec.errors import VitspecError
from vitspec.naming import some

State = dict[str, Tensor]  # by the keys of a state_dict

_USUAL = ("state_dict", "model", "model_state_dict")  # in the order in which they are preferred
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher|momentum|shadow)(?![a-z])", re.IGNORECASE)
_COMPILED = "_orig_mod."  # torch.compile puts it wherever a compiled module sits
_DEEPEST, _MOST_ENTRIES = 8, 200_000  # a pickled table can hold itself


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str | None = None  # which of several sets of weights to take
    may_lack_key: bool = False  # the key was given for two files, and may be meant for the other
    is_published: bool = False  # it was found in a repository, and not named by the user


@dataclass(frozen=True, eq=False)
class Chosen:
    state: State  # under the model's own keys
    notes: tuple[str, ...] = ()  # what else the file holds
    is_by_key: bool = False
    beside: tuple[str, ...] = ()  # the file's keys that are in no set of weights


def choose(content: Any, expected: Mapping[str, Any], checkpoint: Checkpoint) -> Chosen:
    """A set of weights is a prefix, of nested keys or within them, below which lie the keys in `expected`."""
    path, entries = checkpoint.path, dict(islice(_entries(content), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise VitspecError(f"{path} holds more than {_MOST_ENTRIES:,} entries. Save the model's state_dict() alone.")
    if not any(isinstance(entry, Tensor) for entry in entries.values()):
        objects = [repr(entry) for entry in (content, *entries.values()) if isinstance(entry, Unread)]
        if objects:  # such as a whole model
            raise pickled_code(path, some(dict.fromkeys(objects)))
        raise VitspecError(f"{path} holds no table of named tensors. Save the model's state_dict().")
    ours = {_bare(key): key for key in expected}
    sets = _sets(entries, ours)

    def state_under(prefix: str) -> State:
        inner = tuple(other for other in sets if other != prefix and other.startswith(prefix))
        inside = {key[len(prefix) :]: one for key, one in entries.items() if key.startswith(prefix)}
        return {
            ours.get(_bare(key), key): entry
            for key, entry in inside.items()
            if (_bare(key) in ours or isinstance(entry, Tensor)) and not (prefix + key).startswith(inner)
        }

    def preference(prefix: str) -> tuple[bool, bool, int, bool]:
        state, names = state_under(prefix), prefix.split(".")[:-1]
        fits = all(key in state and _shape(state[key]) == _shape(entry) for key, entry in expected.items())
        usual = _USUAL.index(names[0]) if names and names[0] in _USUAL else len(_USUAL) * bool(names)
        return not fits, bool(_AVERAGED.search(prefix)), usual, not set(names) <= {*_USUAL, "module"}

    asked = _asked_for(checkpoint, sets)
    taken = asked if asked is not None else min(sets, key=preference)
    in_sets = {prefix + key for prefix in sets for key in (*ours, *(f"module.{key}" for key in ours))}
    beside = tuple(key for key, entry in entries.items() if key not in in_sets and not isinstance(entry, Mapping))
    return Chosen(state_under(taken), tuple(_notes(path, entries, sets, taken)), asked is not None, beside)


def _entries(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, entry in content.items() if isinstance(content, Mapping) and depth < _DEEPEST else ():
        if isinstance(key, str):  # an optimiser numbers its tensors
            yield (name := prefix + key.replace(_COMPILED, "")), entry
            yield from _entries(entry, f"{name}.", depth + 1)


def _sets(entries: Mapping[str, Any], ours: Mapping[str, str]) -> list[str]:
    """In the order of the file. If no key is the model's, its own loading may still know them."""
    known: dict[str, set[str]] = {}
    for key in entries:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if _bare(key[start:]) in ours:
                known.setdefault(key[:start], set()).add(key)
    if not known:
        return [next((f"{name}." for name in _USUAL if name in entries), "")]
    most, taken, sets = max(map(len, known.values())), set[str](), set()
    for prefix in sorted(known, key=lambda prefix: (-len(known[prefix]), -len(prefix))):
        if 2 * len(known[prefix]) > most and taken.isdisjoint(known[prefix]):
            sets.add(prefix)
            taken |= known[prefix]
    return [prefix for prefix in known if prefix in sets]


def _asked_for(checkpoint: Checkpoint, sets: list[str]) -> str | None:
    """A key is a set's whole name, or any run of its parts."""
    if checkpoint.key is None:
        return None
    key = checkpoint.key.strip(".")
    named = [prefix for prefix in sets if (f".{key}." in f".{prefix}" if key else not prefix)]
    if named or (checkpoint.may_lack_key and len(sets) == 1):
        return min(named, key=len, default=None)
    raise VitspecError(
        f"{checkpoint.path} has no weights for this model under --weights-key {checkpoint.key}. "
        f"It has them {' and '.join(map(_place, sets))}."
    )


def _notes(path: Path, entries: Mapping[str, Any], sets: list[str], taken: str) -> Iterator[str]:
    if left := [prefix for prefix in sets if prefix != taken]:
        yield (
            f"{path} holds {len(sets)} sets of weights. The one {_place(taken)} was taken, and the "
            f"{'ones' if len(left) > 1 else 'one'} {' and '.join(map(_place, left))} left. --weights-key chooses."
        )
    beside = (key for key, entry in entries.items() if isinstance(entry, Tensor) and not key.startswith(tuple(sets)))
    if names := dict.fromkeys(_branch(key, taken) for key in beside):
        yield f"{path} holds the model {_place(taken)}. The tensors beside it were left: {some(names)}."


def _branch(key: str, prefix: str) -> str:
    """The key as far as its first part that is not the prefix's."""
    parts = key.split(".")
    return ".".join(parts[: len(commonprefix([parts, prefix.split(".")])) + 1])


def _place(prefix: str) -> str:
    return f"under `{prefix[:-1]}`" if prefix else "at the top level"


def _shape(entry: Any) -> tuple[int, ...] | None:
    return tuple(entry.shape) if isinstance(entry, Tensor) else None


def _bare(key: str) -> str:
    return re.sub(r"^(module\.)+", "", key.replace(_COMPILED, ""))
