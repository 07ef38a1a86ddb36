"""The measurements that need several parts: what follows each attention, and what tells the patches apart."""

from collections.abc import Sequence
from typing import Literal

import torch

from vitspec.recovery.measurements import Block, Mlp, Order, Pooled, Positions, Rotations
from vitspec.recovery.part import ATTENTION, MLP, READOUT, TOKENS, Part
from vitspec.recovery.provenance import has_table
from vitspec.recovery.views import NEARLY
from vitspec.tracing.graph import Kind, computing


def measure_across(parts: list[Part]) -> list[Part]:
    with_layers = [part for part in parts if part.kind == READOUT or any(n.kind is Kind.PRODUCT for n in part.nodes)]
    lacked_mlp = False
    for part, following in zip(with_layers, with_layers[1:], strict=False):
        if part.kind != ATTENTION or part.start is None:
            lacked_mlp = False
        elif following.kind != MLP and following.start is None:
            following.reading.unread |= dict.fromkeys((Block, Mlp), following.reading.problems[0])
        elif following.kind == MLP or not lacked_mlp:  # attention called in place of the MLP is one slip, not two
            steps = computing(following.nodes) if following.kind == ATTENTION else []
            part.reading.measure(Block(steps[0].location if steps else part.location, following.kind))
            lacked_mlp = following.kind != MLP
    _measure_positions(parts)
    readouts = (part for part in parts if part.kind == READOUT and part.start and not part.start.has_prefix)
    if any(not part.reading.has(Pooled) for part in readouts):
        for part in (part for part in parts if part.start is None):  # one of them put the tokens where they are
            part.reading.unread[Pooled] = part.reading.problems[0]
    return parts


def _measure_positions(parts: Sequence[Part]) -> None:
    """Patches that look alike are no finding while an unread part may tell them apart."""
    tokens = next((part for part in parts if part.kind == TOKENS and part.spec), None)
    earlier = parts[: parts.index(tokens)] if tokens else parts
    unread = [part for part in parts if part.reading.problems and (part in earlier or Order in part.reading.unread)]
    doubts = [part for part in unread if tokens is None or part.unknown or has_table(part.nodes)]
    rotations = [one for part in parts for one in part.reading.measurements if isinstance(one, Rotations)]
    positions = _positions(tokens, rotations, any("relative_bias" in part.reading.sites for part in parts))
    if tokens and positions and not (len(positions.twins) and doubts):
        tokens.reading.measure(positions)
    else:
        for part in doubts:
            part.reading.unread[Positions] = part.unknown or part.reading.problems[0]
    if unread and any(one.grid is None for one in rotations):
        unread[0].reading.unread[Rotations] = unread[0].reading.problems[0]


def _positions(tokens: Part | None, rotations: Sequence[Rotations], has_bias: bool) -> Positions | None:
    if tokens is None or tokens.start is None or tokens.end is None:
        return None
    source, stream = tokens.reading.sources["token_embed.positions"], tokens.end.stream
    turns = [torch.view_as_real(one.query).flatten(1) for one in rotations[:2] if len(one.query) == stream.tokens]
    signature = torch.cat([source.read(tokens.reading.weights), *turns], dim=1)[stream.prefix :]
    distances = torch.cdist(signature, signature, compute_mode="donot_use_mm_for_euclid_dist")
    # A relative bias tells patches apart by their neighbours, which only a swap can show.
    twins = ((distances <= NEARLY * signature.abs().max()) & (not has_bias)).triu(1).nonzero()
    location = rotations[0].location if turns else tokens.reading.sites.get("positions")
    table: Literal["absent", "zeros", "filled"] = (
        "filled" if signature.any() else "zeros" if source.pieces else "absent"
    )
    return Positions(location, stream.grid, twins, table)
