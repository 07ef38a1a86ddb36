"""Make A what B is to start from: with B's head, or with its positions resampled to B's grid."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vitspec.naming import folded
from vitspec.port_results import Refusal
from vitspec.porting.host import Host
from vitspec.porting.pairing import is_alike, tail
from vitspec.porting.sides import POSITIONS, Side
from vitspec.recovery.sources import Source
from vitspec.reference import parts as specs
from vitspec.reference.parts import Steps, Stream
from vitspec.reference.resampling import resampled
from vitspec.results import size_in_words
from vitspec.tracing.drawn_weights import Weights

_BY_PLACE = re.compile(r"\.(rotary\.|logit_bias|offset_)")  # the roles of an attention that are as large as its grid


@dataclass(frozen=True)
class Changes:
    new_head: bool = False
    resample_positions: bool = False


@dataclass(frozen=True, eq=False)
class Adapted:
    side: Side  # only its reference can be run
    trial_head: Weights  # drawn values for B's new head, which may start at zero and would then verify nothing
    notes: tuple[str, ...] = ()
    accounted_for: frozenset[str] = frozenset()  # A's tensors that have no role any more, and that the notes tell of


def adapted(a: Side, b: Side, changes: Changes) -> Adapted:
    headed = _with_head(a, b) if changes.new_head else Adapted(a, {})
    side, notes = _on_grid(headed.side, b) if changes.resample_positions else (headed.side, [])
    replaced = (name for role, source in a.roles.items() if side.roles.get(role) is not source for name in source.names)
    return Adapted(side, headed.trial_head, (*headed.notes, *notes), frozenset(replaced))


def _with_head(a: Side, b: Side) -> Adapted:
    readouts, roles = list(a.parts.readouts), dict(a.roles)
    drawn, free = b.worker.call(Host.draw, b.request.settings.seed), list(range(len(readouts)))
    old: list[str] = []
    new: list[str] = []
    for j, theirs in enumerate(b.parts.readouts):
        options = ((i, found) for i in free if (found := _joined(readouts[i], theirs)))
        if (match := max(options, key=lambda option: _merit(readouts[option[0]], theirs), default=None)) is None:
            continue
        i, (steps, kept) = match
        readouts[i] = steps
        free.remove(i)
        for role in _under(a, f"readouts.{i}.", kept):
            old += a.names(role)
            del roles[role]
        for role in _under(b, f"readouts.{j}.", kept):
            new += b.names(role)
            roles[role.replace(f"readouts.{j}.", f"readouts.{i}.", 1)] = Source.constant(b.read(role, drawn))
    new, old = list(dict.fromkeys(new)), list(dict.fromkeys(old))
    notes = [f"B has a new head, as its constructor made it: {folded(new)}."] * bool(new)
    notes += [f"A's head is left behind: {folded(old)}."] * bool(old)
    side = replace(a, parts=a.parts.with_readouts(readouts), roles=roles)
    return Adapted(side, {name: drawn[name] for name in new}, tuple(notes or ["Neither model has a head to replace."]))


def _joined(ours: Steps, theirs: Steps) -> tuple[Steps, tuple[str, ...]] | None:
    """A's steps with B's head, and the paths of the steps that stay A's. None if they part before any head.

    B's last layer is always new. So are those before it, from the first one that A does not have alike.
    """
    match ours, theirs:
        case [(*front, specs.AverageSpec() as first), (*_, specs.AverageSpec() as second)] if is_alike(ours, theirs):
            heads = [one for pair in zip(first.heads, second.heads, strict=False) if (one := _joined(*pair))]
            inside = (f"{len(front)}.heads.{n}.{path}" for n, (_, kept) in enumerate(heads) for path in kept)
            average = replace(first, heads=tuple(steps for steps, _ in heads))
            return ((*front, average), (*_paths(len(front)), *inside)) if len(heads) == len(first.heads) else None
        case [(*front, specs.GraphSpec() as first), (*_, specs.GraphSpec() as second)] if is_alike(ours, theirs):
            if not is_alike(first.steps, second.steps):
                return None
            last = max(_layers(second.steps), default=len(second.steps))
            graph = replace(first, steps=(*first.steps[:last], *second.steps[last:]))
            return (*front, graph), (*_paths(len(front)), *(f"{len(front)}.steps.{path}" for path in _paths(last)))
    trunk, wanted = (steps[: min(_layers(steps), default=len(steps))] for steps in (ours, theirs))
    if not (is_alike(trunk, wanted) or tail(wanted, trunk)):
        return None
    kept, last = len(trunk), max(_layers(theirs), default=len(theirs))
    while kept < min(len(ours), last) and _is_the_same_step(ours[kept], theirs[kept]):
        kept += 1
    return (*ours[:kept], *theirs[kept:]), _paths(kept)


def _merit(ours: Steps, theirs: Steps) -> int:
    """Of A's outputs, the one that has the most steps in common with B's."""
    return sum(type(first) is type(second) for first, second in zip(ours, theirs, strict=False))


def _is_the_same_step(ours: specs.PartSpec, theirs: specs.PartSpec) -> bool:
    """A hidden layer of the head is kept if it fits. What else differs in it is for the usual rules."""
    return type(ours) is type(theirs) and getattr(ours, "outputs", None) == getattr(theirs, "outputs", None)


def _layers(steps: Steps) -> list[int]:
    return [number for number, step in enumerate(steps) if isinstance(step, specs.DenseSpec | specs.ConvSpec)]


def _paths(count: int) -> tuple[str, ...]:
    return tuple(f"{number}." for number in range(count))


def _under(side: Side, readout: str, kept: tuple[str, ...]) -> list[str]:
    """The roles of a readout that belong to its head."""
    return [role for role in side.roles if role.startswith(readout) and not role[len(readout) :].startswith(kept)]


def _on_grid(a: Side, b: Side) -> tuple[Side, list[str]]:
    ours, theirs = a.parts.image.grid, b.parts.image.grid
    if ours == theirs:
        return a, ["The two models take images of the same size, so no positions were resampled."]
    if len(ours) != len(theirs):
        return a, []
    resized = a.parts.with_image_size(theirs)
    roles, notes, computed = dict(a.roles), [], []
    for (role, before), (_, after) in zip(_tables(a), _tables(replace(a, parts=resized)), strict=True):
        if role == POSITIONS and "learned" not in (a.parts.token_embed.positions, b.parts.token_embed.positions):
            computed.append(role)
        elif before.grid[:-2] == after.grid[:-2] and role in b.roles:
            roles[role] = Source.constant(resampled(a.read(role), before.prefix, before.grid, after.grid))
            notes.append(
                f"{folded(a.names(role)) or 'The position table'} is resampled from {size_in_words(before.grid)} to "
                f"{size_in_words(after.grid)} patches, bicubically with antialiasing."
                + " The rows of the prefix tokens are copied."
                * bool(before.prefix and a.roles[role][:1].pieces)
            )
    by_place = [role for role in a.roles if role in b.roles and _BY_PLACE.search(role)]
    by_place = [role for role in by_place if ".rotary." in role or a.roles[role].shape != b.roles[role].shape]
    if learned := [name for role in by_place for name in a.names(role) if name in a.trainable]:
        why = "Relative positions and learned angles are not resampled, and these are made for A's grid"
        raise Refusal([], [f"{why}: {folded(learned)}."])
    computed += by_place
    roles |= {role: Source.constant(b.read(role)) for role in computed if role in b.roles}
    if any(a.read(role).any() for role in computed):
        notes.append("B keeps the fixed positions that it computes for its own grid. They were not compared with A's.")
    return replace(a, parts=resized, roles=roles), notes or ["No table of positions depends on the image size."]


def _tables(side: Side) -> Iterator[tuple[str, Stream]]:
    """The role of each table that has a row for every token, and the stream that it is added to."""
    yield POSITIONS, replace(side.parts.patches, prefix=side.prefix_tokens)
    for number, (block, stream) in enumerate(side.parts.blocks_with_inputs()):
        for place, step in enumerate(block.before if isinstance(block, specs.BlockSpec) else ()):
            path = f"blocks.{number}.before.{place}"
            inside = step.with_inputs(stream) if isinstance(step, specs.GraphSpec) else ()
            steps = [(path, step, stream), *((f"{path}.steps.{n}", *one) for n, one in enumerate(inside))]
            yield from ((f"{at}.positions", given) for at, one, given in steps if isinstance(one, specs.TableSpec))
            stream = step.output(stream)
