"""The measurements that need several parts: what follows each attention, the positions, and the last step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.windows import check_stream
from vitspec.recovery.measurements import Block, Mlp, Order, Pooled, Positions, Readout, Rotations
from vitspec.recovery.part import ATTENTION, MLP, NECK, READOUT, TOKENS, Part
from vitspec.recovery.provenance import has_table
from vitspec.recovery.views import NEARLY, UNMOVED, Segment, TensorView, largest, noise, same
from vitspec.reference.parts import AttentionSpec, ConvSpec, TableSpec, walk
from vitspec.tracing.graph import Kind, Scope, computing
from vitspec.tracing.replay import replay


def measure_across(parts: list[Part]) -> list[Part]:
    with_layers = [part for part in parts if part.kind == READOUT or any(n.kind is Kind.PRODUCT for n in part.nodes)]
    lacked_mlp = False
    for part, following in zip(with_layers, with_layers[1:], strict=False):
        if part.kind != ATTENTION or part.start is None or part.has_mlp or _divides_the_work(part, following):
            lacked_mlp = False
        elif following.kind != MLP and (following.start is None or following.rest):
            holder = next(one for one in parts[parts.index(following) :] if one.start is None)
            holder.reading.unread |= dict.fromkeys((Block, Mlp), holder.reading.problems[0])
        elif following.kind == MLP or not lacked_mlp:  # attention called in place of the MLP is one slip, not two
            steps = computing(following.nodes) if following.kind == ATTENTION else []
            part.reading.measure(Block(steps[0].location if steps else part.location, following.kind))
            lacked_mlp = following.kind != MLP
    _check_maps_between(parts)
    _measure_positions(parts)
    _measure_last_softmax(parts)
    readouts = (part for part in parts if part.kind == READOUT and part.start and not part.start.has_prefix)
    if any(not part.reading.has(Pooled) for part in readouts):
        for part in (part for part in parts if part.start is None):  # one of them put the tokens where they are
            part.reading.unread[Pooled] = part.reading.problems[0]
    return parts


def _divides_the_work(part: Part, following: Part) -> bool:
    """Whether two attentions in a row keep to different windows, as over time and over space."""
    found = [[getattr(branch.body, "windows", None) for _, branch in one.branches] for one in (part, following)]
    return all(len(some) == 1 and some[0] for some in found) and found[0] != found[1]


def _check_maps_between(parts: Sequence[Part]) -> None:
    """A block may cut up the stream itself, and so add its skip inside the windows. It must put them back after."""
    for part, following in zip(parts, parts[2:], strict=False):
        windows = next((getattr(branch.body, "windows", None) for _, branch in part.branches), None)
        if windows and part.start and part.end and following.start and following.nodes:
            ends = (part.end.view.values[0].order, following.start.view.values[0].order)
            cuts = [cut for cut in part.reading.spine.cuts if ends[0] <= cut.order <= ends[1]]
            with part.reading.attempt():
                check_stream(part.end.view, part.end.stream.grid, windows, cuts)


def _measure_positions(parts: Sequence[Part]) -> None:
    """Patches that look alike are no finding while an unread part may tell them apart."""
    tokens = next((part for part in parts if part.kind == TOKENS and part.spec), None)
    earlier = parts[: parts.index(tokens)] if tokens else parts
    unread = [
        part
        for part in parts
        if part.reading.problems and (part in earlier or part.start or Order in part.reading.unread)
    ]
    doubts = [part for part in unread if tokens is None or part.unknown or has_table(part.nodes)]
    rotations = [one for part in parts for one in part.reading.measurements if isinstance(one, Rotations)]
    positions = _positions(tokens, rotations, any(map(_has_own_positions, parts)))
    is_in_doubt = positions is None or (len(positions.twins) > 0 and bool(doubts))
    if tokens and positions and is_in_doubt and not any(part in earlier for part in doubts):
        is_in_doubt = _tells_apart(tokens, positions.twins)
    if tokens and positions and not is_in_doubt:
        tokens.reading.measure(positions)
    else:
        for part in doubts:
            part.reading.unread[Positions] = part.unknown or part.reading.problems[0]
    if unread and any(one.grid is None for one in rotations):
        unread[0].reading.unread[Rotations] = unread[0].reading.problems[0]


def _has_own_positions(part: Part) -> bool:
    """Whether a block, or what lies between two, tells patches apart: by a relative bias, a table or a convolution."""
    inside = walk(part.spec) if part.kind in (ATTENTION, MLP, NECK) else ()
    windows = (spec.windows and spec.rotary for spec in walk(part.spec) if isinstance(spec, AttentionSpec))
    return (
        "relative_bias" in part.reading.sites
        or any(isinstance(one, ConvSpec | TableSpec) for one in inside)
        or any(windows)
    )


def _tells_apart(tokens: Part, twins: Tensor) -> bool:
    """Whether the main output changes when the first twin and all that look like it change places."""
    assert tokens.start is not None
    patches, main = tokens.start.view, tokens.reading.spine.main
    alike, x = twins[twins[:, 0] == twins[0, 0]].unique(), patches.read()
    return not same(replay([main], patches.fill(x.index_copy(0, alike, x[alike.roll(1)])))[0], main.tensor, UNMOVED)


def _measure_last_softmax(parts: Sequence[Part]) -> None:
    """Whatever an unread head does before, its last step shows if it turns [B, K] into probabilities."""
    main = parts[0].reading.spine.main
    head = next((part for part in parts if part.start is None and main.node in part.nodes), None)
    if head is None or main.ndim != 2 or main.shape[1] < 2 or head.reading.faults:
        return
    for cut in reversed(list(Scope([main]).cuts([head.reading.trace.image], lambda _: True))):
        if cut.level == main.level and cut.shape == main.shape and cut.is_floating_point():
            step = Segment(TensorView.whole(cut), TensorView.whole(main))
            if softmax := fit_activation(step, step.start.shape, ["softmax"]):
                head.reading.measure(Readout(step.location, (softmax,), (step.location,), may_be_features=False))
                return


def _positions(tokens: Part | None, rotations: Sequence[Rotations], has_bias: bool) -> Positions | None:
    if tokens is None or tokens.start is None or tokens.end is None:
        return None
    source, stream = (
        tokens.reading.sources["token_embed.positions"],
        replace(tokens.start.stream, prefix=tokens.end.stream.prefix),
    )
    turns = [torch.view_as_real(one.query).flatten(1) for one in rotations[:2] if len(one.query) == stream.tokens]
    signature = torch.cat([source.read(tokens.reading.weights), *turns], dim=1)[stream.prefix :]
    # A relative bias tells patches apart by their neighbours, which only a swap can show.
    twins = equal_rows(signature[:0] if has_bias else signature)
    location = rotations[0].location if turns else tokens.reading.sites.get("positions")
    table: Literal["absent", "zeros", "filled"] = (
        "filled" if signature.any() else "zeros" if source.pieces else "absent"
    )
    return Positions(location, stream.grid, twins, table)


def equal_rows(rows: Tensor) -> Tensor:
    """[pairs, 2]: the rows that are the same. Mostly their order along one direction shows that there are none."""
    near, direction = NEARLY * largest(rows), noise(rows.shape[1:])
    along, order = (rows @ (direction / direction.norm())).sort()
    is_close = along.diff() <= near
    suspects = torch.cat([order[:-1][is_close], order[1:][is_close]]).unique()
    distances = torch.cdist(rows[suspects], rows[suspects], compute_mode="donot_use_mm_for_euclid_dist")
    return suspects[(distances <= near).triu(1).nonzero()]
