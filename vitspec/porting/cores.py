"""Match the cores of two sides by numbers, so that all else in a port can treat them as parts that it knows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vitspec.measuring.core_matching import HeldCore, Match, Matcher
from vitspec.measuring.threads import suitable_threads
from vitspec.porting.host import Host
from vitspec.porting.sides import Progress, Side, recovered
from vitspec.recovery.sources import ABSENT, Piece, Source, tidy
from vitspec.reference.parts.core import tensor_role


def with_cores_matched(a: Side, b: Side, progress: Progress) -> tuple[Side, Side]:
    """Give B the core of A wherever the two are one function, with B's own weights in its roles.

    A known branch that stands against a core is read again as one. Each side is told of the pairs that do not match.
    """
    paths = [path for path in a.parts.branches if path in b.parts.branches]
    paths = [path for path in paths if path in a.parts.cores or path in b.parts.cores]
    if not paths:
        return a, b
    a, b = (_with_cores_at(side, frozenset(paths), progress) for side in (a, b))
    matcher, unmatched = Matcher(), {}
    for path in paths:
        progress(f"Matching the cores of {path} by their numbers")
        with suitable_threads(a.is_small):
            found = matcher.match(_held(a, path), _held(b, path))
        if isinstance(found, Match):
            a, b = _as_one(a, b, path, found)
        else:
            unmatched[path] = found
    return replace(a, unmatched_cores=unmatched), replace(b, unmatched_cores=unmatched)


def unproved_cores(a: Side, b: Side) -> list[str]:
    """Say which cores may differ though they agree on their own weights: no input shows the eps of an inner norm."""
    paths = []
    for path in a.unmatched_cores:
        programs = [HeldCore(side.parts.cores[path]).program for side in (a, b) if path in side.parts.cores]
        if any("norm" in node.name or "sqrt" in node.name for program in programs for node in program.nodes):
            paths.append(path)
    return [f"The core of `{path}` was not matched, and another eps could hide in it." for path in paths]


def _with_cores_at(side: Side, paths: frozenset[str], progress: Progress) -> Side:
    return side if paths <= side.parts.cores.keys() else recovered(side, progress, as_cores=paths)


def _held(side: Side, path: str) -> HeldCore | None:
    """Sort a core's tensors. A saved buffer is a weight unless the constructor computes it, as it may a decay mask."""
    spec = side.parts.cores.get(path)
    if spec is None:
        return None
    names = HeldCore(spec).program.names
    untrained = {number: side.weights[name] for number, name in enumerate(names) if name not in side.trainable}
    saved = [number for number in untrained if names[number] in side.saved]
    if saved:
        computed = side.worker.call(Host.computed_buffers)
        saved = [number for number in saved if names[number] not in computed]
    return HeldCore(spec, untrained, frozenset(saved))


def _as_one(a: Side, b: Side, path: str, match: Match) -> tuple[Side, Side]:
    core, theirs = a.parts.cores[path], HeldCore(b.parts.cores[path]).program
    sizes = {name: value.numel() for name, value in zip(theirs.names, theirs.tensors, strict=True)}
    ours = dict(a.roles)
    others = {role: source for role, source in b.roles.items() if not role.startswith(f"{path}.")}
    for number in range(len(core.shapes)):
        role = tensor_role(path, number)
        if number not in match.places:
            others[role] = Source.constant(a.read(role))
            continue
        places = match.places[number]
        others[role] = _source(places, sizes)
        if places.numel() and places.min() < 0:  # it changes nothing, and B has no place for it
            ours[role] = ours[role].map(partial(Tensor.masked_fill, mask=places < 0, value=ABSENT))
    is_rounded = a.has_rounded_cores or not match.is_exact
    a = replace(a, roles=ours, has_rounded_cores=is_rounded)
    return a, replace(b, parts=b.parts.with_core(path, core), roles=others, has_rounded_cores=is_rounded)


def _source(places: Tensor, sizes: Mapping[str, int]) -> Source:
    """Make the source of the elements at these places, among tensors of these sizes that are laid end to end."""
    pieces, start = [], 0
    for name, size in sizes.items():
        pieces.append(Piece(name, (torch.where((places >= start) & (places < start + size), places - start, ABSENT),)))
        start += size
    return tidy(tuple(places.shape), pieces, None).compressed()
