"""The measurements that need several parts: what follows each attention, the positions, and the last step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from vitspec.numerics import largest, noise, same
from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.windows import check_stream
from vitspec.recovery.limits import measure_limits
from vitspec.recovery.measurements import MeasuredBlock, MeasuredMlp, Order, Pooled, Positions, Readout, Rotations
from vitspec.recovery.part import ATTENTION, MLP, NECK, READOUT, TOKENS, Part
from vitspec.recovery.provenance import has_table
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import AttentionSpec, ConvSpec, TableSpec, walk
from vitspec.reference.windows import Windows
from vitspec.tolerances import NEARLY, UNMOVED
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, computing
from vitspec.tracing.replay import replay


def measure_across(parts: list[Part]) -> list[Part]:
    """Add to the parts' readings what shows only in several parts together, and return the parts."""
    _measure_blocks(parts)
    _check_maps_between(parts)
    _measure_positions(parts)
    _measure_last_softmax(parts)
    _doubt_pooling(parts)
    measure_limits(parts)
    return parts


def _measure_blocks(parts: Sequence[Part]) -> None:
    """Measure what follows each attention. If that was not read, it may hold the MLP."""
    with_layers = [part for part in parts if part.kind == READOUT or part.core or _has_layers(part)]
    lacked_mlp = False
    for part, following in pairwise(with_layers):
        if part.kind != ATTENTION or part.start is None or part.has_mlp or _divides_the_work(part, following):
            lacked_mlp = False
        elif following.kind != MLP and (part.core or following.core):  # which may do the work of an MLP too
            holder = part if part.core else following
            holder.reading.unread[MeasuredBlock] = holder.reading.problems[0]
        elif following.kind != MLP and (following.start is None or following.rest):
            holder = next(later for later in parts[parts.index(following) :] if later.start is None)
            holder.reading.unread |= dict.fromkeys((MeasuredBlock, MeasuredMlp), holder.reading.problems[0])
        elif following.kind == MLP or not lacked_mlp:  # attention called in place of the MLP is one slip, not two
            steps = computing(following.nodes) if following.kind == ATTENTION else []
            location = steps[0].location if steps else part.location
            part.reading.measure(MeasuredBlock(location, following.kind))
            lacked_mlp = following.kind != MLP


def _has_layers(part: Part) -> bool:
    return any(node.kind is Kind.PRODUCT for node in part.nodes)


def _doubt_pooling(parts: Sequence[Part]) -> None:
    """If a readout cannot tell the prefix from the patches, leave its pooling to the parts that were not read."""
    readouts = [part for part in parts if part.kind == READOUT and part.start and not part.start.has_prefix]
    if all(readout.reading.has(Pooled) for readout in readouts):
        return
    for part in parts:
        if part.start is None:  # one of these has put the tokens where they are
            part.reading.unread[Pooled] = part.reading.problems[0]


def _windows_by_branch(part: Part) -> list[Windows | None]:
    """List the windows of each of a part's branches, with None for a branch that has none."""
    return [branch.body.windows if isinstance(branch.body, AttentionSpec) else None for _, branch in part.branches]


def _divides_the_work(part: Part, following: Part) -> bool:
    """Tell whether two attentions in a row keep to different windows, as over time and over space."""
    first, second = _windows_by_branch(part), _windows_by_branch(following)
    if len(first) != 1 or len(second) != 1 or first[0] is None or second[0] is None:
        return False
    return first != second


def _check_maps_between(parts: Sequence[Part]) -> None:
    """Check that a block which cuts up the stream itself, and adds its skip inside the windows, puts them back."""
    for part, following in zip(parts, parts[2:], strict=False):
        windows = _windows_by_branch(part)[0] if part.branches else None
        keeps_its_grid = part.start and part.end and part.start.stream == part.end.stream
        if windows and keeps_its_grid and part.end and following.start and following.nodes:
            ends = (part.end.view.values[0].order, following.start.view.values[0].order)
            cuts = [cut for cut in part.reading.spine.cuts if ends[0] <= cut.order <= ends[1]]
            with part.reading.attempt():
                check_stream(part.end.view, part.end.stream.grid, windows, cuts)


def _measure_positions(parts: Sequence[Part]) -> None:
    """Measure which patches get the same position. Such twins are left in doubt while an unread part may part them."""
    tokens = next((part for part in parts if part.kind == TOKENS and part.spec), None)
    earlier = parts[: parts.index(tokens)] if tokens else parts
    unread, rotations = [], []
    for part in parts:
        if part.reading.problems and (
            part in earlier or (part.start and not part.core) or Order in part.reading.unread
        ):
            unread.append(part)
        rotations += part.reading.measured(Rotations)
    doubts = [part for part in unread if tokens is None or part.unknown or has_table(part.nodes)]
    positions = _positions(tokens, rotations, any(map(_has_own_positions, parts)))
    is_in_doubt = positions is None or (len(positions.twins) > 0 and bool(doubts))
    if tokens and positions and is_in_doubt and not any(part in earlier for part in doubts):
        is_in_doubt = _tells_apart(tokens, positions.twins)
    if tokens and positions and not is_in_doubt:
        tokens.reading.measure(positions)
    else:
        for part in doubts:
            part.reading.unread[Positions] = part.unknown or part.reading.problems[0]
    if unread and any(rotation.grid is None for rotation in rotations):
        unread[0].reading.unread[Rotations] = unread[0].reading.problems[0]


def _has_own_positions(part: Part) -> bool:
    """Tell whether a block or a neck tells patches apart: by a relative bias, a table, a convolution or rotations."""
    if "relative_bias" in part.reading.sites:
        return True
    if part.core and any(map(_reads_neighbours, part.nodes)):  # which on a small grid may be all the patches
        return True
    for spec in walk(part.spec):
        if part.kind in (ATTENTION, MLP, NECK) and isinstance(spec, ConvSpec | TableSpec):
            return True
        if isinstance(spec, AttentionSpec) and spec.windows and spec.rotary:
            return True
    return False


def _reads_neighbours(node: Node) -> bool:
    return products.is_spatial(node) or ("_pool" in node.name and node.output.shape[2:].numel() > 1)


def _tells_apart(tokens: Part, twins: Tensor) -> bool:
    """Tell whether the main output changes when the first twin and all that look like it change places."""
    assert tokens.start is not None
    patches, main = tokens.start.view, tokens.reading.spine.main
    alike, x = twins[twins[:, 0] == twins[0, 0]].unique(), patches.read()
    rotated = x.index_copy(0, alike, x[alike.roll(1)])
    (output,) = replay([main], patches.fill(rotated))
    return not same(output, main.tensor, UNMOVED)


def _measure_last_softmax(parts: Sequence[Part]) -> None:
    """Measure the last step of a head that was not read, if that step turns [B, K] into probabilities."""
    main = parts[0].reading.spine.main
    head = next((part for part in parts if part.start is None and main.node in part.nodes), None)
    if head is None or main.ndim != 2 or main.shape[1] < 2 or head.reading.faults:
        return
    for cut in reversed(list(Scope([main]).cuts([head.reading.trace.image], lambda _: True))):
        if cut.level == main.level and cut.shape == main.shape and cut.is_floating_point():
            step = Segment(TensorView.whole(cut), TensorView.whole(main))
            softmax = fit_activation(step, step.start.shape, ["softmax"])
            if softmax:
                head.reading.measure(Readout(step.location, (softmax,), (step.location,), may_be_features=False))
                return


def _positions(tokens: Part | None, rotations: Sequence[Rotations], has_bias: bool) -> Positions | None:
    if tokens is None or tokens.start is None or tokens.end is None:
        return None
    source = tokens.reading.sources["token_embed.positions"]
    stream = replace(tokens.start.stream, prefix=tokens.end.stream.prefix)
    turns = []
    for rotation in rotations[:2]:
        if len(rotation.query) == stream.tokens:
            turns.append(torch.view_as_real(rotation.query).flatten(1))
    signature = torch.cat([source.read(tokens.reading.weights), *turns], dim=1)[stream.prefix :]
    # A relative bias tells patches apart by their neighbours, which only a swap can show.
    twins = equal_rows(signature[:0] if has_bias else signature)
    location = rotations[0].location if turns else tokens.reading.sites.get("positions")
    table: Literal["absent", "zeros", "filled"] = "absent"
    if signature.any():
        table = "filled"
    elif source.pieces:
        table = "zeros"
    return Positions(location, stream.grid, twins, table)


def equal_rows(rows: Tensor) -> Tensor:
    """Return the pairs of rows that are the same, as [pairs, 2].

    Only rows that lie close along one random direction are compared in full, and mostly there are none.
    """
    near, direction = NEARLY * largest(rows), noise(rows.shape[1:])
    along, order = (rows @ (direction / direction.norm())).sort()
    is_close = along.diff() <= near
    suspects = torch.cat([order[:-1][is_close], order[1:][is_close]]).unique()
    distances = torch.cdist(rows[suspects], rows[suspects], compute_mode="donot_use_mm_for_euclid_dist")
    return suspects[(distances <= near).triu(1).nonzero()]
