"""What a lock holds of a model, and how the model differs from it.

A lock has the model's facts, which say in words what has changed, and its signatures, which see any change at all.
"""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace

from vitspec.config.lock import BEHAVIOUR, LIMITS, SECOND_SIZE
from vitspec.measuring import resolution
from vitspec.measuring.case import ModelCase
from vitspec.measuring.fingerprint import FactChange, change_in_words, differing, fingerprint
from vitspec.measuring.signatures import IMAGE, MAIN, OUTPUT, PART, ROUTE, Signature, signatures
from vitspec.outcome import Unverified
from vitspec.recovery.facts import default_facts
from vitspec.recovery.part import Part
from vitspec.reference.parts.core import UNKNOWN_CORE
from vitspec.results import Facts, Location
from vitspec.tracing.limits import idle_limits

Change = tuple[str, Location | None]  # in words, with its line


@dataclass(frozen=True)
class Changes:
    found: tuple[Change, ...]
    has_other_names: bool = False  # than the lock's, so that no checkpoint of that time loads


def locked_facts(model: ModelCase, second: ModelCase | None) -> Facts:
    """Return all that a lock holds. `second` is the model at another size, if it takes one."""
    facts = {**fingerprint(model), **_signed(model, BEHAVIOUR)}
    if second:
        with suppress(Unverified):  # it does not run at that size, as shape.output tells
            facts.update(_signed(second, SECOND_SIZE))
    return facts


def at_second_size(locked: Facts) -> Facts:
    """Return what a lock holds of the model at its second size, as a lock of its own that has no facts."""
    return {
        BEHAVIOUR + key.removeprefix(SECOND_SIZE): text for key, text in locked.items() if key.startswith(SECOND_SIZE)
    }


def changes(model: ModelCase, locked: Facts) -> Changes:
    """List how a model differs from its lock."""
    facts = {key: fact for key, fact in locked.items() if not key.startswith((BEHAVIOUR, SECOND_SIZE))}
    before = {
        key.removeprefix(BEHAVIOUR): Signature.parse(text) for key, text in locked.items() if key.startswith(BEHAVIOUR)
    }
    if not before:
        return Changes(tuple(_since_a_release(model, facts)))
    if facts:
        model.recovery.require_read()
    now = signatures(model)
    comparable = {key for key in before.keys() & now.keys() if before[key].tensors == now[key].tensors}
    moved = [key for key in now if key in comparable and now[key].differs_from(before[key])]
    of_facts = _of_facts(model, facts, comparable, bool(moved)) if facts else []
    if of_facts:  # which say more than a signature does
        told = [*(change_in_words(model, change) for change in of_facts), *_of_parts(model, moved, cores_only=True)]
    else:
        told = list(_of_behaviour(model, before, now, comparable, moved))
    return Changes(tuple(dict.fromkeys(told)), MAIN in before and MAIN not in comparable)


def _signed(model: ModelCase, prefix: str) -> dict[str, str]:
    signed = signatures(model, is_long=prefix == SECOND_SIZE)
    return {f"{prefix}{key}": str(signature) for key, signature in signed.items()}


def _since_a_release(model: ModelCase, locked: Facts) -> list[Change]:
    """Compare a lock that has no signatures, on the reading of the model that its release would have made."""
    model = replace(model, reads_as_released=True)
    if any(key.startswith("accepted.") for key in locked):  # an entry of `accept` may have gone, as no longer needed
        model = replace(model, settings=replace(model.settings, accept={"*": "locked"}))
    if LIMITS not in locked and (model.epsilons or any(idle_limits(model.scope.nodes))):
        with suppress(Unverified):
            if not _of_facts(replace(model, known_epsilons={}, drops_idle_limits=True), locked):
                return []
    return [change_in_words(model, change) for change in _of_facts(model, locked)]


def _of_facts(
    model: ModelCase, locked: Facts, comparable: Set[str] = frozenset(), has_moved: bool = True
) -> list[FactChange]:
    """List the facts that differ, but for those on which a signature by name decides.

    It does so for what an accepted part computes, for a branch that has only become known or unknown, and for the
    roles of the tensors, which only explain a signature that `has_moved`.
    """
    now = dict(fingerprint(model))
    if LIMITS not in locked:
        del now[LIMITS]
    left_out = ["accepted."] if MAIN in comparable else []
    roles = ["layout.", "computed."] if MAIN in comparable else []
    if not has_moved:
        left_out += roles
    for name in (key.removeprefix(PART) for key in comparable if key.startswith(PART)):
        left_out.append(f"accepted.{name}")
        if (locked.get(name) == UNKNOWN_CORE) != (now.get(name) == UNKNOWN_CORE):
            left_out += [name, *roles]
    if (UNKNOWN_CORE in locked.values()) != (UNKNOWN_CORE in now.values()):  # only a whole model has some facts
        left_out += [key for key in locked.keys() ^ now.keys() if "." not in key]
    locked, now = (
        {key: fact for key, fact in facts.items() if not key.startswith(tuple(left_out))} for facts in (locked, now)
    )
    return differing(locked, now, default_facts(model.recovery.listed))


def _of_behaviour(
    model: ModelCase,
    before: Mapping[str, Signature],
    now: Mapping[str, Signature],
    comparable: set[str],
    moved: list[str],
) -> Iterator[Change]:
    """Tell of the signatures that have moved, at the first place that shows it."""
    outputs = [key for key in moved if key == MAIN or key.startswith(OUTPUT)]
    # Where the outputs stand, a known part may differ only in where it ends. A core is signed on more than they are.
    of_parts = list(_of_parts(model, moved, cores_only=MAIN in comparable and not outputs))
    yield from of_parts
    if of_parts:
        return
    for key in outputs[:1]:
        name = model.main if key == MAIN else key.removeprefix(OUTPUT)
        yield "On the same weights, the model returns something else than before.", model.trace.outputs[name].location
    if outputs or MAIN not in comparable:
        return
    for key in [key for key in moved if key.startswith(IMAGE)][:1]:
        size = key.removeprefix(IMAGE)
        yield f"On a {size} image the model computes something else than before.", _resampling_line(model, size)
    for key in sorted(before.keys() | now.keys()):
        if key.startswith(ROUTE) and (key in moved or key not in comparable):
            yield f"The model computes something else than before {key.removeprefix(ROUTE)}.", None
            return


def _of_parts(model: ModelCase, moved: list[str], cores_only: bool) -> Iterator[Change]:
    by_line: dict[tuple[str, str], list[Part]] = {}
    for part in model.recovery.parts:
        if f"{PART}{part.name}" in moved and (part.core or not cores_only):
            by_line.setdefault((part.kind, str(part.location)), []).append(part)
    for first, *others in by_line.values():
        what = "The accepted part" if first in model.recovery.accepted else "On the same weights,"
        too = f" So do {len(others)} more that run this line." if others else ""
        yield f"{what} `{first.label}` computes something else than before.{too}", first.location


def _resampling_line(model: ModelCase, size: str) -> Location | None:
    height, width = map(int, size.split("x"))
    other = resolution.read_at(model, (height, width))
    return resolution.resampled_at(other) if other and resolution.TABLE in other.weights else None
