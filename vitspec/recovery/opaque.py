"""Make parts of the stretches that no recogniser took, and work out what each of them may hold."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from vitspec.naming import enclosing
from vitspec.numerics import noise, same
from vitspec.recovery import measurements as measured
from vitspec.recovery.measurements import Measurement
from vitspec.recovery.part import ATTENTION, MLP, READOUT, TOKENS, Part
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.recovery.views import Segment
from vitspec.tracing.graph import Kind, Node, Value, computing

OF_ATTENTION = (
    measured.Projections,
    measured.Logits,
    measured.Softmax,
    measured.Reach,
    measured.Rotations,
    measured.Windowed,
)
OF_BRANCH = (measured.BranchNorm, measured.BranchSum, measured.MeasuredNorm)
OF_READOUT = (measured.Pooled, measured.Readout)


@dataclass(frozen=True, eq=False)
class Skip:
    """A stretch that the walk stepped over."""

    nodes: Sequence[Node]
    after: int  # how many parts had been read
    reading: Reading
    kind: str
    problem: Unrecognised | None

    @property
    def attends(self) -> bool:
        return any(map(is_bilinear, self.nodes))

    @property
    def is_faulty(self) -> bool:
        return isinstance(self.problem, Faulty)


def with_unread_parts(spine: Spine, read: Sequence[Part], skips: Sequence[Skip]) -> list[Part]:
    """List all the parts in order: those that were read, and between them one for each group of skipped stretches.

    An unread part is named by its module, unless parts that were read lie in that too. It is then named by its place,
    as "stem", "between.0" or "tail".
    """
    attending: set[str] = set()
    for node in filter(is_bilinear, spine.scope.nodes):
        attending.update(enclosing(node.module))
    taken, last_branch = {""}, -1
    for number, part in enumerate(read):
        for node in part.nodes:
            taken.update(enclosing(node.module), [part.name])
        if part.kind in (ATTENTION, MLP):
            last_branch = number
    groups = _grouped(skips, attending)

    parts: list[Part] = []
    for number, (before, after) in enumerate(pairwise([None, *read, None])):
        for group in groups:
            if group.after != number:
                continue
            part = _as_part(group)
            place = _place(spine, group, is_late=number > last_branch)
            name = _free_name(place, taken) if part.module in taken else part.module
            taken.add(name)
            part.reading.give_up(group.problem or _described(part), *_may_hold(spine, group, place, before, after))
            parts.append(replace(part, name=name))
        if after and after.core and after.module in _of_others(read, after):
            after = replace(after, place=_free_name("between", taken))
            taken.add(after.place)
        if after:
            parts.append(after)
    return parts


def as_one_part(whole: Skip) -> Part:
    """Make the only part of a model in which nothing mixes tokens. It may hold anything."""
    part = _as_part(whole)
    part.reading.give_up(whole.problem or _described(part), *Measurement.__subclasses__())
    return replace(part, name=part.module or "model")


def _free_name(place: str, taken: Collection[str]) -> str:
    """Number a place until the name is new. Parts between blocks are always numbered, from 0."""
    number = 0
    name = f"{place}.0" if place == "between" else place
    while name in taken:
        number += 1
        name = f"{place}.{number}"
    return name


def _of_others(parts: Sequence[Part], own: Part) -> set[str]:
    """Return the modules in which a part other than `own` runs."""
    modules = {""}
    for part in parts:
        if part is not own:
            for path in {node.module for node in part.nodes}:
                modules.update(enclosing(path))
    return modules


def _grouped(skips: Sequence[Skip], attending: Collection[str]) -> list[Skip]:
    """Join skipped stretches into parts. `attending` has the modules that hold any attention.

    An attention stands alone. Other stretches join up while their layers are in one module beside the blocks.
    """
    groups: list[Skip] = []
    for skip in skips:
        if not (skip.nodes or skip.is_faulty):
            continue
        for run in _split_by_module(skip, attending):
            if groups and _belong_together(groups[-1], run, attending):
                first = groups.pop()
                run = replace(first, nodes=[*first.nodes, *run.nodes], problem=first.problem or run.problem)
            groups.append(run)
    return groups


def _split_by_module(skip: Skip, attending: Collection[str]) -> Iterator[Skip]:
    """Yield a head module by module, since it may have no cut between them. Any other stretch is yielded whole."""
    start = 0
    is_head = skip.reading.spine.main.node in skip.nodes[-1:]
    if is_head and not (skip.attends or skip.is_faulty):
        for end, node in enumerate(skip.nodes):
            if _have_two_owners(skip.nodes[start:end], [node], attending):
                yield replace(skip, nodes=skip.nodes[start:end])
                skip = replace(skip, problem=None, reading=Reading(skip.reading.spine, skip.reading.stage))
                start = end
    yield replace(skip, nodes=skip.nodes[start:])


def _belong_together(first: Skip, second: Skip, attending: Collection[str]) -> bool:
    if first.after != second.after or second.is_faulty:
        return False
    if not computing(second.nodes) or not (computing(first.nodes) or first.is_faulty):
        return True
    if first.attends or second.attends:
        return False
    return first.is_faulty or not _have_two_owners(first.nodes, second.nodes, attending)


def _have_two_owners(first: Sequence[Node], second: Sequence[Node], attending: Collection[str]) -> bool:
    """Tell whether two stretches both have layers, and those lie in different modules beside the blocks."""
    owners = {_owner(first, attending), _owner(second, attending)}
    return len(owners - {None}) > 1


def _owner(nodes: Sequence[Node], attending: Collection[str]) -> str | None:
    """Find the outermost module that holds the first layer and no attention. Return None if there is no layer."""
    layers = [node for node in nodes if node.kind is Kind.PRODUCT]
    if not layers:
        return None
    for path in enclosing(layers[0].module):
        if path not in attending:
            return path
    return ""


def _as_part(group: Skip) -> Part:
    location = group.problem.location if group.problem else None
    telling = [node for node in group.nodes if node.kind is Kind.PRODUCT] or computing(group.nodes) or group.nodes
    if telling and not location:
        location = telling[0].location
    kind = ATTENTION if group.attends else group.kind
    return Part("", kind, group.nodes, group.reading, location)


def _described(part: Part) -> Unrecognised:
    layers = sum(node.kind is Kind.PRODUCT for node in part.nodes)
    if part.kind == ATTENTION:
        return Unrecognised("attention that is not made of three projections and two products", part.location)
    if layers:
        what = f"{layers} linear or convolutional layer{'s' if layers > 1 else ''}"
    else:
        names = list(dict.fromkeys(node.name for node in computing(part.nodes)))
        what = ", ".join(f"`{name}`" for name in names[:3]) or "a rearrangement"
    return Unrecognised(f"a step that is no known part ({what})", part.location)


def _place(spine: Spine, group: Skip, is_late: bool) -> str:
    level = max((node.output.level for node in group.nodes), default=0)
    if spine.bilinear:
        is_before, is_behind = level < spine.bilinear[0], level >= (spine.attentions or spine.bilinear)[-1]
    else:
        order = max((node.order for node in group.nodes), default=0)
        is_before, is_behind = order <= spine.connections[0][0].order, order >= spine.connections[-1][1].order
    if is_before:
        return "stem"
    is_behind = is_behind and not group.attends
    return "tail" if is_late and is_behind else "between"


def _may_hold(
    spine: Spine, group: Skip, place: str, before: Part | None, after: Part | None
) -> Iterator[type[Measurement]]:
    """Yield each kind of measurement that an unread stretch may hold. No rule on such a kind can then hold.

    `before` and `after` are its neighbours that were read. `Positions` and `MeasuredBlock` need all the parts, and
    come later.
    """
    # One that is written without a matrix product, or as one kernel, still shows in its operators.
    if group.attends or any("softmax" in node.name or "attention" in node.name for node in group.nodes):
        yield from (kind for kind in OF_ATTENTION if not group.reading.has(kind))
        yield from (*OF_BRANCH, measured.MeasuredBlock)
    layers = [node.output.level for node in group.nodes if node.kind is Kind.PRODUCT]
    if any(0 < level - mixed <= 3 for level in layers for mixed in spine.attentions) and len(set(layers)) > 1:
        follows_an_end = before and before.kind in (MLP, READOUT) and _ends_at(before, min(layers) - 1)
        if not follows_an_end:  # two layers soon after an attention may be its MLP
            yield from (*OF_BRANCH, measured.MeasuredMlp)
    if not group.attends or before is None or after is None:
        yield measured.Placed
    if place == "stem" and before is None:
        yield measured.Tiles
    if place == "between":
        yield measured.BranchSum  # the stream goes through it
    if place == "tail" or after is None:
        yield from OF_READOUT
        if not any(part and part.reading.has(measured.FinalNorm) for part in (before, after)):
            yield measured.FinalNorm
    if after and after.kind in (ATTENTION, MLP):
        yield from (kind for kind in (measured.BranchNorm, measured.BranchSum) if not after.reading.has(kind))
    is_before_positions = after and after.kind == TOKENS and after.end and after.end.has_prefix
    if not is_before_positions and not _is_blind_to_order(group.nodes, before, after):
        yield measured.Order


def _ends_at(part: Part, level: int) -> bool:
    return part.end is not None and part.end.view.values[0].level == level


def _is_blind_to_order(nodes: Sequence[Node], before: Part | None, after: Part | None) -> bool:
    """Tell whether shuffling the patches before the stretch between two parts only shuffles them after it."""
    if before is None or before.end is None:
        return False
    stream = before.end.stream
    if first_outside_reader(nodes, before.end.view.values):
        return False
    if stream.tokens == 1:
        return True
    if after is None or after.start is None or not after.start.has_prefix or after.start.stream != stream:
        return False
    step, x = Segment(before.end.view, after.start.view), noise(before.end.view.shape)
    shuffled = torch.randperm(stream.patches, generator=torch.Generator().manual_seed(0))
    for patches in (shuffled, shuffled.roll(1)):
        order = torch.cat([torch.arange(stream.prefix), stream.prefix + patches])
        if not same(step(x[order]), step(x)[order]):
            return False
    return True


def first_outside_reader(nodes: Sequence[Node], given: Iterable[Value]) -> Node | None:
    """Find the first operator to read a tensor that depends on the image, and is neither given nor made by `nodes`."""
    known = set(given)
    for node in nodes:
        known.update(node.outputs)
    for node in nodes:
        if any(value.varying and value not in known for value in node.inputs):
            return node
    return None
