"""Pair the outputs of two models, so that a role or a stage means the same on both sides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from vitspec.porting.sides import Side
from vitspec.reference.parts import ActivationSpec, NormSpec, PoolSpec, Steps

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
    """Cut both sides down to the readouts that they share, or to their main ones if they share none."""
    ours, theirs = a.parts.readouts, b.parts.readouts
    partners: dict[int, int] = {}
    for fits in (_is_same, is_alike, _differs_in_tail):  # the closest likeness has the first choice
        for i, first in enumerate(ours):
            for j, second in enumerate(theirs):
                if i not in partners and j not in partners.values() and fits(first, second):
                    partners[i] = j
    pairs = sorted(partners.items()) or [(0, 0)]
    kept_a = _keeping(a, [i for i, _ in pairs], [tail(theirs[j], ours[i]) for i, j in pairs])
    kept_b = _keeping(b, [j for _, j in pairs], [tail(ours[i], theirs[j]) for i, j in pairs])
    return Pair(kept_a, kept_b, (*_unpaired(a, kept_a), *_unpaired(b, kept_b)))


def tail(longer: Steps, shorter: Steps) -> Steps:
    """Return the pooling or log-softmax that is all that `longer` adds. A caller of the other model can apply it."""
    rest = longer[len(shorter) :]
    is_weightless = all(isinstance(step, PoolSpec) or step == ActivationSpec("log_softmax") for step in rest)
    return rest if is_weightless and is_alike(longer[: len(shorter)], shorter) else ()


def is_alike(first: Steps, second: Steps) -> bool:
    """Tell whether two chains have the same kinds of steps, in the same order."""
    return list(map(type, first)) == list(map(type, second))


def _is_same(first: Steps, second: Steps) -> bool:
    """Tell whether two chains are equal but for their norms, whose eps must not decide which outputs are compared."""
    if not is_alike(first, second):
        return False
    return all(isinstance(ours, NormSpec) or ours == theirs for ours, theirs in zip(first, second, strict=True))


def _differs_in_tail(first: Steps, second: Steps) -> bool:
    return bool(tail(first, second) or tail(second, first))


def _keeping(side: Side, kept: Sequence[int], tails: Sequence[Steps]) -> Side:
    """Keep the readouts that have these numbers, and number them anew in that order."""
    outputs = {}
    for name, binding in side.outputs.items():
        if stage := _renumbered(binding.stage, kept):
            outputs[name] = replace(binding, stage=stage)
    return replace(
        side,
        parts=side.parts.with_readouts([side.parts.readouts[number] for number in kept]),
        roles=_rekeyed(side.roles, kept),
        sites=_rekeyed(side.sites, kept),
        outputs=outputs,
        tails={f"outputs.{number}": steps for number, steps in enumerate(tails) if steps},
    )


def _renumbered(name: str, kept: Sequence[int]) -> str | None:
    """Return the new name of a role or a stage, or None if it belongs to a readout that is not kept."""
    match = _NUMBERED.fullmatch(name)
    if match is None:
        return name
    start, number, rest = match.groups()
    return f"{start}.{kept.index(int(number))}{rest}" if int(number) in kept else None


def _rekeyed(table: Mapping[str, Entry], kept: Sequence[int]) -> dict[str, Entry]:
    rekeyed = {}
    for name, entry in table.items():
        if new_name := _renumbered(name, kept):
            rekeyed[new_name] = entry
    return rekeyed


def _unpaired(whole: Side, kept: Side) -> list[Unpaired]:
    shared = _tensors_under("", kept)
    found = []
    for output, binding in whole.outputs.items():
        if output not in kept.outputs:
            own = _tensors_under(binding.stage.replace("outputs", "readouts") + ".", whole)
            found.append(Unpaired(whole.label, output, tuple(sorted(own - shared))))
    return found


def _tensors_under(path: str, side: Side) -> set[str]:
    names: set[str] = set()
    for role, source in side.roles.items():
        if role.startswith(path):
            names |= source.names
    return names
