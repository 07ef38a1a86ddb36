"""The lock file: the architecture of each implementation, as it was when its checkpoints were released."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from vitspec.config.kinds import is_table
from vitspec.config.project import dotted
from vitspec.errors import VitspecError
from vitspec.files import read_toml, write_whole
from vitspec.folding import fold_blocks, unfold_blocks
from vitspec.results import Facts

FORMAT = 1
# The keys of the depth and the grid at which a model was locked, if it needed more than others.
LEAST_DEPTH, LEAST_SIDE = "drawn.least_depth", "drawn.least_side"
LIMITS = "limits"  # an entry without this key knows of no idle clamp, and has the epsilons of float64
BEHAVIOUR, SECOND_SIZE = "behaviour.", "second_size."  # begin the keys of the signatures, at each of two sizes
_HEADER = (
    "# Written by `vitspec lock`. Commit it: the clause structure.locked compares each model with its entry.\n"
    "# A model that takes sizes is built at small, fixed ones; `defaults.*` are its constructor's own.\n"
)
_HINT = "Restore it from version control, or delete it and run `vitspec lock`."

Lock = Mapping[str, Facts]  # by the implementation's name


def read_lock(path: Path) -> Lock:
    """Read and check the entries of a lock file. There are none if the file does not exist."""
    if not path.exists():
        return {}
    try:
        content = read_toml(path)
    except VitspecError as error:
        raise VitspecError(f"{error} {_HINT}") from error

    version, entries = content.get("format"), content.get("architecture")
    if type(version) is int and version > FORMAT:
        raise VitspecError(f"{path} has format {version}, and this vitspec reads format {FORMAT}. Upgrade vitspec.")
    if version != FORMAT:
        raise VitspecError(f"{path} does not begin with the line `format = {FORMAT}`. {_HINT}")
    if not (isinstance(entries, dict) and entries):
        raise VitspecError(f'{path} has no [architecture."NAME"] table. {_HINT}')
    for name, facts in entries.items():
        _check_entry(path, name, facts)
    return {name: unfold_blocks(facts) for name, facts in entries.items()}


def _check_entry(path: Path, name: str, facts: Any) -> None:
    if not (is_table(facts) and facts):
        raise VitspecError(f"{path}: the entry for {name} holds no facts. {_HINT}")
    for key, value in facts.items():
        if not isinstance(value, str | int | float):
            raise VitspecError(f"{path}: {key} of {name} must be a text, a number, true or false. {_HINT}")
    for key in (LEAST_DEPTH, LEAST_SIDE):
        if type(facts.get(key, 0)) is not int:
            raise VitspecError(f"{path}: {key} of {name} must be a whole number. {_HINT}")


def update_lock(path: Path, fresh: Lock) -> None:
    """Write fresh entries in place of those for the same models under any spelling, and keep the others."""
    replaced = {dotted(name) for name in fresh}
    lock = {name: facts for name, facts in read_lock(path).items() if dotted(name) not in replaced}
    lock.update(fresh)
    entries = {}
    for name in sorted(lock):
        entries[name] = dict(sorted(fold_blocks(lock[name]).items()))
    write_whole(path, _HEADER + tomli_w.dumps({"format": FORMAT, "architecture": entries}))


def entry_for(name: str, lock: Lock) -> str | None:
    """Find the entry that governs a model: its own, or else the only one for its module or for a class in it."""
    wanted = dotted(name)
    related = []
    for entry in lock:
        spelling = dotted(entry)
        if spelling == wanted:
            return entry
        if _is_member(wanted, spelling) or _is_member(spelling, wanted):
            related.append(entry)
    return related[0] if len(related) == 1 else None


def changes(before: Facts, after: Facts) -> list[str]:
    """List the facts that differ, as in "norm_eps: 1e-06 -> 1e-05"."""
    moves = {}
    signed = 0
    for key in {**before, **after}:
        if before.get(key) == after.get(key):
            continue
        if key.startswith((BEHAVIOUR, SECOND_SIZE)):
            signed += 1
        else:
            moves[key] = f"{before.get(key, 'absent')} -> {after.get(key, 'absent')}"
    lines = [f"{key}: {move}" for key, move in fold_blocks(moves).items()]
    return [*lines, f"{signed} signatures of its behaviour"] if signed else lines


def _is_member(name: str, module: str) -> bool:
    return name.rpartition(".")[0] == module
