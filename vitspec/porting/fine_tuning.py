"""Make A what B is to start from: with B's head, or with its positions resampled to B's grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vitspec.naming import folded
from vitspec.port_results import Refusal
from vitspec.porting.host import Host
from vitspec.porting.pairing import is_alike, tail
from vitspec.porting.role_kinds import is_rotary, is_sized_by_grid
from vitspec.porting.sides import POSITIONS, Side
from vitspec.recovery.sources import Source
from vitspec.reference import parts as specs
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import Steps, Stream
from vitspec.reference.resampling import resampled
from vitspec.results import size_in_words
from vitspec.tracing.drawn_weights import Weights


@dataclass(frozen=True)
class FineTuning:
    """What a conversion for fine-tuning may change on purpose: `--new-head` and `--resample-positions`."""

    new_head: bool = False
    resample_positions: bool = False


@dataclass(frozen=True, eq=False)
class StartingPoint:
    """A after the changes for fine-tuning. B is to be an exact copy of it."""

    side: Side  # only its reference can be run
    trial_head: Weights  # drawn values for B's new head, which may start at zero and would then verify nothing
    notes: tuple[str, ...] = ()
    accounted_for: frozenset[str] = frozenset()  # A's tensors that have no role any more, and that the notes tell of


@dataclass(frozen=True)
class _JoinedReadout:
    """A readout that begins with A's steps and ends with B's head."""

    steps: Steps
    kept: tuple[str, ...]  # how the roles of A's steps begin, within the readout: ("0.", "1.") for the first two


def adapted(a: Side, b: Side, changes: FineTuning) -> StartingPoint:
    """Give A the head or the grid of B, as far as `changes` asks for that. With no changes, the side is `a` itself."""
    start = _with_new_head(a, b) if changes.new_head else StartingPoint(a, {})
    side, notes = start.side, start.notes
    if changes.resample_positions:
        side, grid_notes = _on_new_grid(side, b)
        notes = (*notes, *grid_notes)
    replaced: set[str] = set()
    for role, source in a.roles.items():
        if side.roles.get(role) is not source:
            replaced |= source.names
    return StartingPoint(side, start.trial_head, notes, frozenset(replaced))


def _with_new_head(a: Side, b: Side) -> StartingPoint:
    """Put each of B's heads, with drawn weights, on the readout of A that is most like B's."""
    drawn = b.worker.call(Host.draw, b.request.settings.seed)
    readouts = list(a.parts.readouts)
    roles = dict(a.roles)
    unused = dict(enumerate(readouts))
    old: list[str] = []
    new: list[str] = []
    for number_in_b, theirs in enumerate(b.parts.readouts):
        match = _best_join(unused, theirs)
        if match is None:
            continue
        number_in_a, joined = match
        readouts[number_in_a] = joined.steps
        del unused[number_in_a]
        path_in_a, path_in_b = f"readouts.{number_in_a}.", f"readouts.{number_in_b}."
        for role in _head_roles(a, path_in_a, joined.kept):
            old += a.names(role)
            del roles[role]
        for role in _head_roles(b, path_in_b, joined.kept):
            new += b.names(role)
            roles[role.replace(path_in_b, path_in_a, 1)] = Source.constant(b.read(role, drawn))

    notes = []
    if new:
        notes.append(f"B has a new head, as its constructor made it: {folded(new)}.")
    if old:
        notes.append(f"A's head is left behind: {folded(old)}.")
    if not notes:
        notes.append("Neither model has a head to replace.")
    side = replace(a, parts=a.parts.with_readouts(readouts), roles=roles)
    return StartingPoint(side, {name: drawn[name] for name in new}, tuple(notes))


def _best_join(readouts: dict[int, Steps], theirs: Steps) -> tuple[int, _JoinedReadout] | None:
    """Of A's readouts that can take B's head, join the one that has the most steps in common with B's.

    Return its number too.
    """
    ranked = sorted(readouts, key=lambda number: _steps_in_common(readouts[number], theirs), reverse=True)
    for number in ranked:
        joined = _join(readouts[number], theirs)
        if joined is not None:
            return number, joined
    return None


def _steps_in_common(ours: Steps, theirs: Steps) -> int:
    return sum(type(first) is type(second) for first, second in zip(ours, theirs, strict=False))


def _join(ours: Steps, theirs: Steps) -> _JoinedReadout | None:
    """Put B's head on A's steps. Return None if the two part before any head.

    B's last layer is always new. So are those before it, from the first one that A does not have alike:

        A        norm, pool, linear to 768, tanh, linear to 1000
        B        norm, pool, linear to 768, tanh, linear to 10
        joined   A's first four steps, and B's last
    """
    if ours and is_alike(ours, theirs):
        front, our_last, their_last = ours[:-1], ours[-1], theirs[-1]
        if isinstance(our_last, specs.AverageSpec) and isinstance(their_last, specs.AverageSpec):
            return _join_averages(front, our_last, their_last)
        if isinstance(our_last, specs.GraphSpec) and isinstance(their_last, specs.GraphSpec):
            return _join_graphs(front, our_last, their_last)

    our_trunk, their_trunk = _before_first_layer(ours), _before_first_layer(theirs)
    if not (is_alike(our_trunk, their_trunk) or tail(their_trunk, our_trunk)):
        return None
    kept = len(our_trunk)
    most = min(len(ours), _place_of_last_layer(theirs))
    while kept < most and _fits(ours[kept], theirs[kept]):
        kept += 1
    return _JoinedReadout((*ours[:kept], *theirs[kept:]), _step_paths(kept))


def _join_averages(front: Steps, ours: specs.AverageSpec, theirs: specs.AverageSpec) -> _JoinedReadout | None:
    """Join two readouts that end by averaging several heads, as a distilled model's does, head by head."""
    if len(theirs.heads) < len(ours.heads):
        return None
    heads = []
    kept = list(_step_paths(len(front)))
    for number, our_head in enumerate(ours.heads):
        joined = _join(our_head, theirs.heads[number])
        if joined is None:
            return None
        heads.append(joined.steps)
        kept += [f"{len(front)}.heads.{number}.{path}" for path in joined.kept]
    return _JoinedReadout((*front, replace(ours, heads=tuple(heads))), tuple(kept))


def _join_graphs(front: Steps, ours: specs.GraphSpec, theirs: specs.GraphSpec) -> _JoinedReadout | None:
    """Join two readouts that end in a graph of steps. The new head begins at the graph's last layer."""
    if not is_alike(ours.steps, theirs.steps):
        return None
    last = _place_of_last_layer(theirs.steps)
    graph = replace(ours, steps=(*ours.steps[:last], *theirs.steps[last:]))
    kept_inside = [f"{len(front)}.steps.{path}" for path in _step_paths(last)]
    return _JoinedReadout((*front, graph), (*_step_paths(len(front)), *kept_inside))


def _fits(ours: specs.PartSpec, theirs: specs.PartSpec) -> bool:
    """Tell whether a hidden step of A's head has the kind and the size of B's. What else differs is reported later."""
    return type(ours) is type(theirs) and getattr(ours, "outputs", None) == getattr(theirs, "outputs", None)


def _places_of_layers(steps: Steps) -> list[int]:
    return [place for place, step in enumerate(steps) if isinstance(step, specs.DenseSpec | specs.ConvSpec)]


def _before_first_layer(steps: Steps) -> Steps:
    return steps[: min(_places_of_layers(steps), default=len(steps))]


def _place_of_last_layer(steps: Steps) -> int:
    """Return the place of the last linear layer or convolution, or the end of the steps if they have none."""
    return max(_places_of_layers(steps), default=len(steps))


def _step_paths(count: int) -> tuple[str, ...]:
    return tuple(f"{number}." for number in range(count))


def _head_roles(side: Side, readout: str, kept: tuple[str, ...]) -> list[str]:
    """List the roles under a readout's path that belong to none of the `kept` steps."""
    inside = [role for role in side.roles if role.startswith(readout)]
    return [role for role in inside if not role.removeprefix(readout).startswith(kept)]


def _on_new_grid(a: Side, b: Side) -> tuple[Side, list[str]]:
    """Give A the image size of B, and return it with the notes on that.

    Position tables are resampled. Where a model computes its positions for each grid, B's own are taken.
    """
    size = b.parts.image.grid
    if a.parts.image.grid == size:
        return a, ["The two models take images of the same size, so no positions were resampled."]
    if len(a.parts.image.grid) != len(size):
        return a, []

    resized = a.parts.with_image_size(size)
    streams_after = dict(_position_tables(resized, a.prefix_tokens))
    is_learned = "learned" in (a.parts.token_embed.positions, b.parts.token_embed.positions)
    roles = dict(a.roles)
    notes = []
    computed = []
    for role, before in _position_tables(a.parts, a.prefix_tokens):
        after = streams_after[role]
        if role == POSITIONS and not is_learned:
            computed.append(role)
        elif before.grid[:-2] == after.grid[:-2] and role in b.roles:  # frames are not resampled
            roles[role] = Source.constant(resampled(a.read(role), before.prefix, before.grid, after.grid))
            notes.append(_resampling_note(a, role, before, after))

    in_attention = _attention_roles_for_old_grid(a, b)
    _refuse_learned(a, in_attention)
    computed += in_attention
    for role in computed:
        if role in b.roles:
            roles[role] = Source.constant(b.read(role))
    if any(a.read(role).any() for role in computed):
        notes.append("B keeps the fixed positions that it computes for its own grid. They were not compared with A's.")
    if not notes:
        notes.append("No table of positions depends on the image size.")
    return replace(a, parts=resized, roles=roles), notes


def _resampling_note(a: Side, role: str, before: Stream, after: Stream) -> str:
    table = folded(a.names(role)) or "The position table"
    note = (
        f"{table} is resampled from {size_in_words(before.grid)} to {size_in_words(after.grid)} patches, "
        "bicubically with antialiasing."
    )
    if before.prefix and a.roles[role][:1].pieces:
        note += " The rows of the prefix tokens are copied."
    return note


def _attention_roles_for_old_grid(a: Side, b: Side) -> list[str]:
    """List the rotary angles, and the relative positions that have another shape on B's grid."""
    found = []
    for role, source in a.roles.items():
        if role in b.roles and is_sized_by_grid(role) and (is_rotary(role) or source.shape != b.roles[role].shape):
            found.append(role)
    return found


def _refuse_learned(a: Side, roles: Sequence[str]) -> None:
    """Raise Refusal if A has trained any of these roles, since B's own values would lose that."""
    learned = []
    for role in roles:
        learned += [name for name in a.names(role) if name in a.trainable]
    if learned:
        why = "Relative positions and learned angles are not resampled, and these are made for A's grid"
        raise Refusal([], [f"{why}: {folded(learned)}."])


def _position_tables(parts: PartList, prefix_tokens: int) -> Iterator[tuple[str, Stream]]:
    """Yield the role of each table that has a row for every token, and the stream that it is added to."""
    yield POSITIONS, replace(parts.patches, prefix=prefix_tokens)
    for number, (block, stream) in enumerate(parts.blocks_with_inputs()):
        if not isinstance(block, specs.BlockSpec):
            continue
        for place, step in enumerate(block.before):
            path = f"blocks.{number}.before.{place}"
            if isinstance(step, specs.TableSpec):
                yield f"{path}.positions", stream
            elif isinstance(step, specs.GraphSpec):
                for inner_place, (inner_step, entering) in enumerate(step.with_inputs(stream)):
                    if isinstance(inner_step, specs.TableSpec):
                        yield f"{path}.steps.{inner_place}.positions", entering
            stream = step.output(stream)
