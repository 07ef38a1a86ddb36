"""Make parts of the stretches that no recogniser took, and work out what each of them may hold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch

from vitspec.naming import enclosing
from vitspec.recovery import measurements as measured
from vitspec.recovery.measurements import Measurement
from vitspec.recovery.part import ATTENTION, MLP, READOUT, TOKENS, Part
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.recovery.views import Segment, noise, same
from vitspec.tracing.graph import Kind, Node, computing

OF_ATTENTION = (
    measured.Projections,
    measured.Logits,
    measured.Softmax,
    measured.Reach,
    measured.Rotations,
    measured.Windowed,
)
OF_BRANCH = (measured.BranchNorm, measured.BranchSum, measured.Norm)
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
    """All the parts, in order. An unread one is named by its module, unless parts that were read lie in that too."""
    attending = {path for node in spine.scope.nodes if is_bilinear(node) for path in enclosing(node.module)}
    taken = {"", *(path for part in read for node in part.nodes for path in (*enclosing(node.module), part.name))}
    groups = _grouped(skips, attending) if read or spine.bilinear else list(skips)
    last_branch = max((n for n, part in enumerate(read) if part.kind in (ATTENTION, MLP)), default=-1)
    parts: list[Part] = []
    for number in range(len(read) + 1):
        for group in (group for group in groups if group.after == number):
            part = _as_part(group)
            place = _place(spine, group, is_late=number > last_branch)
            options = (f"{place}.{n}" if n or place == "between" else place for n in count())
            name = part.module if part.module not in taken else next(one for one in options if one not in taken)
            taken.add(name)
            neighbours = read[number - 1] if number else None, read[number] if number < len(read) else None
            kinds = _may_hold(spine, group, place, *neighbours) if spine.bilinear else Measurement.__subclasses__()
            part.reading.give_up(group.problem or _described(part), *kinds)
            parts.append(replace(part, name=name))
        parts += read[number : number + 1]
    return parts


def _grouped(skips: Sequence[Skip], attending: Collection[str]) -> list[Skip]:
    """An attention stands alone. Other stretches join up while their layers are in one module beside the blocks."""

    def owner(nodes: Sequence[Node]) -> str | None:
        layers = [node for node in nodes if node.kind is Kind.PRODUCT]
        return next((path for path in enclosing(layers[0].module) if path not in attending), "") if layers else None

    def runs(skip: Skip) -> Iterator[Skip]:
        start = 0
        is_head = skip.reading.spine.main.node in skip.nodes[-1:]  # which may have no cut between its modules
        for end, node in enumerate(skip.nodes if is_head and not (skip.attends or skip.is_faulty) else ()):
            if len({owner(skip.nodes[start:end]), owner([node])} - {None}) > 1:
                yield replace(skip, nodes=skip.nodes[start:end])
                skip, start = replace(skip, problem=None, reading=Reading(skip.reading.spine, skip.reading.stage)), end
        yield replace(skip, nodes=skip.nodes[start:])

    def belong_together(first: Skip, second: Skip) -> bool:
        if first.after != second.after or second.is_faulty:
            return False
        if not computing(second.nodes) or not (computing(first.nodes) or first.is_faulty):
            return True
        is_one = first.is_faulty or len({owner(first.nodes), owner(second.nodes)} - {None}) < 2
        return is_one and not (first.attends or second.attends)

    groups: list[Skip] = []
    for run in (run for skip in skips if skip.nodes or skip.is_faulty for run in runs(skip)):
        if groups and belong_together(groups[-1], run):
            first = groups.pop()
            run = replace(first, nodes=[*first.nodes, *run.nodes], problem=first.problem or run.problem)
        groups.append(run)
    return groups


def _as_part(group: Skip) -> Part:
    telling = [node for node in group.nodes if node.kind is Kind.PRODUCT] or computing(group.nodes) or group.nodes
    location = (group.problem.location if group.problem else None) or (telling[0].location if telling else None)
    return Part("", ATTENTION if group.attends else group.kind, group.nodes, group.reading, location)


def _described(part: Part) -> Unrecognised:
    layers = sum(node.kind is Kind.PRODUCT for node in part.nodes)
    if part.kind == ATTENTION:
        return Unrecognised("attention that is not made of three projections and two products", part.location)
    steps = ", ".join(f"`{name}`" for name in list(dict.fromkeys(node.name for node in computing(part.nodes)))[:3])
    what = f"{layers} linear or convolutional layer{'s' * (layers > 1)}" if layers else steps or "a rearrangement"
    return Unrecognised(f"a step that is no known part ({what})", part.location)


def _place(spine: Spine, group: Skip, is_late: bool) -> str:
    if not spine.bilinear:
        return "model"
    levels = [node.output.level for node in group.nodes] or [0]
    if max(levels) < spine.bilinear[0]:
        return "stem"
    is_behind = max(levels) >= (spine.attentions or spine.bilinear)[-1] and not group.attends
    return "tail" if is_late and is_behind else "between"


def _may_hold(
    spine: Spine, group: Skip, place: str, before: Part | None, after: Part | None
) -> Iterator[type[Measurement]]:
    """The clauses on these subjects cannot pass. `Positions` and `Block` need all the parts, and come later."""
    # One that is written without a matrix product, or as one kernel, still shows in its operators.
    if group.attends or any("softmax" in node.name or "attention" in node.name for node in group.nodes):
        yield from (kind for kind in OF_ATTENTION if not group.reading.has(kind))
        yield from (*OF_BRANCH, measured.Block)
    layers = [node.output.level for node in group.nodes if node.kind is Kind.PRODUCT]
    if any(0 < level - mixed <= 3 for level in layers for mixed in spine.attentions) and len(set(layers)) > 1:
        is_mlp = not (before and before.kind in (MLP, READOUT) and before.end and _ends_at(before, min(layers) - 1))
        yield from (*OF_BRANCH, measured.Mlp) if is_mlp else ()
    if not group.attends or before is None or after is None:
        yield measured.Placed
    if place == "stem":
        yield from () if before else (measured.Tiles,)
    if place == "between":
        yield measured.BranchSum  # the stream goes through it
    if place == "tail" or after is None:
        yield from OF_READOUT
        if not any(one and one.reading.has(measured.FinalNorm) for one in (before, after)):
            yield measured.FinalNorm
    if after and after.kind in (ATTENTION, MLP):
        yield from (kind for kind in (measured.BranchNorm, measured.BranchSum) if not after.reading.has(kind))
    is_before_positions = after and after.kind == TOKENS and after.end and after.end.has_prefix
    if not is_before_positions and not _is_blind_to_order(group.nodes, before, after):
        yield measured.Order


def _ends_at(part: Part, level: int) -> bool:
    return part.end is not None and part.end.view.values[0].level == level


def _is_blind_to_order(nodes: Sequence[Node], before: Part | None, after: Part | None) -> bool:
    """Whether shuffling the patches before the stretch between two parts only shuffles them after it."""
    if before is None or before.end is None:
        return False
    stream, known = before.end.stream, {*before.end.view.values, *(one for node in nodes for one in node.outputs)}
    if any(value.varying and value not in known for node in nodes for value in node.inputs):
        return False
    if stream.tokens == 1:
        return True
    if after is None or after.start is None or not after.start.has_prefix or after.start.stream != stream:
        return False
    step, x = Segment(before.end.view, after.start.view), noise(before.end.view.shape)
    shuffled = torch.randperm(stream.patches, generator=torch.Generator().manual_seed(0))
    orders = (torch.cat([torch.arange(stream.prefix), stream.prefix + one]) for one in (shuffled, shuffled.roll(1)))
    return all(same(step(x[order]), step(x)[order]) for order in orders)
