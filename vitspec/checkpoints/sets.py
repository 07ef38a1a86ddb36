"""Find a model's weights among all else that a checkpoint holds, and choose where there are several sets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

from torch import Tensor

from vitspec.checkpoints.pickles import UnreadObject, pickled_code
from vitspec.errors import VitspecError
from vitspec.naming import some

State = dict[str, Any]  # a state_dict. Its entries are tensors, but for extra state and a quantised layer's

_USUAL = ("state_dict", "model", "model_state_dict")  # in the order in which they are preferred
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher|momentum|shadow)(?![a-z])", re.IGNORECASE)
_COMPILED = "_orig_mod."  # torch.compile puts it wherever a compiled module sits
# A pickled table can hold itself, so the search through one is bounded.
_DEEPEST = 8
_MOST_ENTRIES = 200_000


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str | None = None  # which of several sets of weights to take
    may_lack_key: bool = False  # the key was given for two files, and may be meant for the other
    is_published: bool = False  # it was found in a repository, and not named by the user


@dataclass(frozen=True, eq=False)
class Chosen:
    """The set of weights that was taken from a checkpoint."""

    state: State  # under the model's own keys
    notes: tuple[str, ...] = ()  # what else the file holds
    is_by_key: bool = False
    beside: tuple[str, ...] = ()  # the file's keys that are in no set of weights


def choose(content: Any, expected: Mapping[str, Any], checkpoint: Checkpoint) -> Chosen:
    """Take from a checkpoint's content the set of weights for a model whose state_dict is `expected`.

    Nested tables are flattened to dotted keys. A set of weights is then a prefix below which lie the model's keys. For
    a model with `head.weight`, the content

        {"model": {"module.head.weight": ...}, "model_ema": {"head.weight": ...}, "epoch": 3}

    has the sets `model.module.` and `model_ema.`. The first is taken, unless the checkpoint's key names the second.
    """
    entries = _flattened(content, checkpoint.path)
    own_keys = {_unwrapped(key): key for key in expected}
    sets = _sets(entries, own_keys)
    states = {prefix: _state_under(prefix, entries, sets, own_keys) for prefix in sets}
    asked = _asked_for(checkpoint, sets)
    taken = asked
    if taken is None:
        taken = min(sets, key=lambda prefix: _rank(prefix, states[prefix], expected))
    notes = _notes(checkpoint.path, entries, sets, taken)
    return Chosen(states[taken], tuple(notes), is_by_key=asked is not None, beside=_beside(entries, sets, own_keys))


def _flattened(content: Any, path: Path) -> dict[str, Any]:
    """Return the content's entries by their dotted keys. Raises VitspecError if there are too many, or no tensors."""
    entries = dict(islice(_entries(content), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise VitspecError(f"{path} holds more than {_MOST_ENTRIES:,} entries. Save the model's state_dict() alone.")
    if any(isinstance(entry, Tensor) for entry in entries.values()):
        return entries
    objects = [repr(entry) for entry in (content, *entries.values()) if isinstance(entry, UnreadObject)]
    if objects:  # such as a whole model
        raise pickled_code(path, some(dict.fromkeys(objects)))
    raise VitspecError(f"{path} holds no table of named tensors. Save the model's state_dict().")


def _entries(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(content, Mapping) or depth >= _DEEPEST:
        return
    for key, entry in content.items():
        if isinstance(key, str):  # an optimiser numbers its tensors
            name = prefix + key.replace(_COMPILED, "")
            yield name, entry
            yield from _entries(entry, f"{name}.", depth + 1)


def _sets(entries: Mapping[str, Any], own_keys: Mapping[str, str]) -> list[str]:
    """Return the prefixes of the sets of weights, in the order of the file.

    A prefix counts if it has more than half as many of the model's keys as the best one, and no better prefix has
    taken any of its entries.
    """
    matches: dict[str, set[str]] = {}  # by a prefix: the file's keys that are the model's without it
    for key in entries:
        after_dots = [dot.end() for dot in re.finditer(r"\.", key)]
        for start in (0, *after_dots):
            if _unwrapped(key[start:]) in own_keys:
                matches.setdefault(key[:start], set()).add(key)
    if not matches:  # the model's own loading may still know the keys
        for name in _USUAL:
            if name in entries:
                return [f"{name}."]
        return [""]

    most = max(map(len, matches.values()))
    sets = set()
    taken: set[str] = set()
    for prefix in sorted(matches, key=lambda prefix: (-len(matches[prefix]), -len(prefix))):
        if 2 * len(matches[prefix]) > most and taken.isdisjoint(matches[prefix]):
            sets.add(prefix)
            taken |= matches[prefix]
    return [prefix for prefix in matches if prefix in sets]


def _state_under(prefix: str, entries: Mapping[str, Any], sets: list[str], own_keys: Mapping[str, str]) -> State:
    """Return one set under the model's own keys, with any tensors that lie among them, but without sets inside it."""
    inner_sets = tuple(other for other in sets if other != prefix and other.startswith(prefix))
    state = {}
    for full_key, entry in entries.items():
        if not full_key.startswith(prefix) or full_key.startswith(inner_sets):
            continue
        key = full_key.removeprefix(prefix)
        if _unwrapped(key) in own_keys:
            state[own_keys[_unwrapped(key)]] = entry
        elif isinstance(entry, Tensor):
            state[key] = entry
    return state


def _rank(prefix: str, state: State, expected: Mapping[str, Any]) -> tuple[bool, bool, int, bool]:
    """Return a key that sorts the sets, the likeliest first: one that fits, is no average, and has a usual name."""
    fits = all(key in state and _shape(state[key]) == _shape(entry) for key, entry in expected.items())
    is_averaged = bool(_AVERAGED.search(prefix))
    names = prefix.split(".")[:-1]
    if not names:
        rank_of_name = 0
    elif names[0] in _USUAL:
        rank_of_name = _USUAL.index(names[0])
    else:
        rank_of_name = len(_USUAL)
    has_unusual_parts = not set(names) <= {*_USUAL, "module"}
    return not fits, is_averaged, rank_of_name, has_unusual_parts


def _asked_for(checkpoint: Checkpoint, sets: list[str]) -> str | None:
    """Return the set that the user's key names, if there is a key. It is a whole prefix, or any run of its parts."""
    if checkpoint.key is None:
        return None
    key = checkpoint.key.strip(".")
    named = [prefix for prefix in sets if _is_named(prefix, key)]
    if named:
        return min(named, key=len)
    if checkpoint.may_lack_key and len(sets) == 1:
        return None
    raise VitspecError(
        f"{checkpoint.path} has no weights for this model under --weights-key {checkpoint.key}. "
        f"It has them {' and '.join(map(_in_words, sets))}."
    )


def _is_named(prefix: str, key: str) -> bool:
    if not key:  # which names the top level
        return not prefix
    return f".{key}." in f".{prefix}"


def _beside(entries: Mapping[str, Any], sets: list[str], own_keys: Mapping[str, str]) -> tuple[str, ...]:
    """Return the file's keys that are no key of the model's in any set."""
    in_sets = set()
    for prefix in sets:
        for key in own_keys:
            in_sets.update([f"{prefix}{key}", f"{prefix}module.{key}"])
    return tuple(key for key, entry in entries.items() if key not in in_sets and not isinstance(entry, Mapping))


def _notes(path: Path, entries: Mapping[str, Any], sets: list[str], taken: str) -> list[str]:
    """Say which other sets, and which tensors outside all sets, were left."""
    notes = []
    left = [prefix for prefix in sets if prefix != taken]
    if left:
        pronoun = "ones" if len(left) > 1 else "one"
        notes.append(
            f"{path} holds {len(sets)} sets of weights. The one {_in_words(taken)} was taken, and the "
            f"{pronoun} {' and '.join(map(_in_words, left))} left. --weights-key chooses."
        )
    outside = []
    for key, entry in entries.items():
        if isinstance(entry, Tensor) and not key.startswith(tuple(sets)):
            outside.append(_branch(key, taken))
    if outside:
        names = some(dict.fromkeys(outside))
        notes.append(f"{path} holds the model {_in_words(taken)}. The tensors beside it were left: {names}.")
    return notes


def _branch(key: str, prefix: str) -> str:
    """Return a key as far as its first part that is not the prefix's."""
    parts = key.split(".")
    shared = commonprefix([parts, prefix.split(".")])
    return ".".join(parts[: len(shared) + 1])


def _in_words(prefix: str) -> str:
    if not prefix:
        return "at the top level"
    return f"under `{prefix[:-1]}`"


def _shape(entry: Any) -> tuple[int, ...] | None:
    if isinstance(entry, Tensor):
        return tuple(entry.shape)
    return None


def _unwrapped(key: str) -> str:
    """Return a key without what DataParallel and torch.compile add to it."""
    return re.sub(r"^(module\.)+", "", key.replace(_COMPILED, ""))
