"""Pair the outputs of two models, so that a role or a stage means the same on both sides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from vitspec.porting.sides import Side
from vitspec.reference.parts import ActivationSpec, PoolSpec, Steps

Entry = TypeVar("Entry")

_NUMBERED = re.compile(r"(readouts|outputs)\.(\d+)(.*)")


@dataclass(frozen=True)
class Unpaired:
    """An output that only one side has."""

    label: str  # of that side
    output: str
    tensors: tuple[str, ...]  # those that serve no other output


@dataclass(frozen=True, eq=False)
class Pair:
    a: Side
    b: Side
    unpaired: tuple[Unpaired, ...]


def paired(a: Side, b: Side) -> Pair:
    """Both sides with only the readouts that they share, or with their main ones if they share none."""
    ours, theirs = a.architecture.readouts, b.architecture.readouts
    pairs: dict[int, int] = {}
    for fits in (_is_same, is_alike, _differs_in_tail):
        for i, first in enumerate(ours):
            free = (j for j, second in enumerate(theirs) if j not in pairs.values() and fits(first, second))
            if i not in pairs and (j := next(free, None)) is not None:
                pairs[i] = j
    pairs = dict(sorted(pairs.items())) or {0: 0}
    first_side = _keeping(a, list(pairs), [tail(theirs[j], ours[i]) for i, j in pairs.items()])
    second_side = _keeping(b, list(pairs.values()), [tail(ours[i], theirs[j]) for i, j in pairs.items()])
    return Pair(first_side, second_side, (*_unpaired(a, first_side), *_unpaired(b, second_side)))


def tail(longer: Steps, shorter: Steps) -> Steps:
    """The pooling or log-softmax that is all that `longer` adds. A caller of the other model can apply it."""
    rest = longer[len(shorter) :]
    weightless = all(isinstance(step, PoolSpec) or step == ActivationSpec("log_softmax") for step in rest)
    return rest if weightless and is_alike(longer[: len(shorter)], shorter) else ()


def _is_same(first: Steps, second: Steps) -> bool:
    """But for its norms, whose eps must not decide which outputs are compared."""
    return is_alike(first, second) and all(a == b for a, b in zip(first, second, strict=True) if not hasattr(a, "eps"))


def is_alike(first: Steps, second: Steps) -> bool:
    return list(map(type, first)) == list(map(type, second))


def _differs_in_tail(first: Steps, second: Steps) -> bool:
    return bool(tail(first, second) or tail(second, first))


def _keeping(side: Side, kept: Sequence[int], tails: Sequence[Steps]) -> Side:
    def renumbered(name: str) -> str | None:
        if not (match := _NUMBERED.fullmatch(name)):
            return name
        return f"{match[1]}.{kept.index(int(match[2]))}{match[3]}" if int(match[2]) in kept else None

    def rekeyed(table: Mapping[str, Entry]) -> dict[str, Entry]:
        return {new: entry for name, entry in table.items() if (new := renumbered(name))}

    outputs = {name: replace(one, stage=new) for name, one in side.outputs.items() if (new := renumbered(one.stage))}
    return replace(
        side,
        architecture=replace(side.architecture, readouts=tuple(side.architecture.readouts[n] for n in kept)),
        roles=rekeyed(side.roles),
        sites=rekeyed(side.sites),
        outputs=outputs,
        tails={f"outputs.{number}": steps for number, steps in enumerate(tails) if steps},
    )


def _unpaired(whole: Side, kept: Side) -> list[Unpaired]:
    shared = {name for source in kept.roles.values() for name in source.names}
    found = []
    for output in (name for name in whole.outputs if name not in kept.outputs):
        part = whole.outputs[output].stage.replace("outputs", "readouts") + "."
        names = {name for role, source in whole.roles.items() if role.startswith(part) for name in source.names}
        found.append(Unpaired(whole.label, output, tuple(sorted(names - shared))))
    return found
