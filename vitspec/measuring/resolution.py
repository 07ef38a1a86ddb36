"""What becomes of the positions when a model is given an image of another size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash
from vitspec.recovery.parts.patches import Resampled
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.walk import recover
from vitspec.results import Location
from vitspec.tracing.graph import Value

TABLE = "token_embed.positions"
FAR_OFF = -100.0  # what the prefix rows of a ramp hold


def read_at(model: ModelCase, size: tuple[int, int]) -> Recovery | None:
    """None if the model refuses that size. The blocks are read only if they hold positions."""
    try:
        trace = model.record(model.images(1, size=size), "at another size", split=True)
    except Crash:
        return None
    return recover(trace, embedding_only=not any(one.rotary or one.relative_bias for one in model.recovery.attentions))


def is_resized(other: Recovery) -> bool:
    return isinstance(other.parts[0].unknown, Resampled)


def table(model: ModelCase, recovery: Recovery) -> Tensor:
    return recovery.weights[TABLE].read(model.weights)


def prefix_tokens(model: ModelCase, recovery: Recovery) -> Tensor:
    """With their positions: a row that is split off the table looks like a part of the token."""
    tokens = recovery.weights["token_embed.prefix"].read(model.weights)
    return tokens + table(model, recovery)[: len(tokens)]


def ramps(model: ModelCase, other: Recovery, grid: tuple[int, int]) -> Iterator[Tensor]:
    """What the model makes of a table that holds each patch's row, and then of one that holds its column.

    Each is [that axis, the other axis, width]. There are none if the table is computed anew for each grid.
    """
    whole, own, resized = model.architecture, model.recovery.weights[TABLE], other.weights[TABLE]
    if len(own.pieces) != 1 or not own.is_plain or resized.names != own.names:
        return
    (name,), prefix = own.names, whole.prefix_tokens
    rows, columns = torch.meshgrid(*(torch.arange(side, dtype=torch.float64) for side in whole.grid), indexing="ij")
    for axis, ramp in enumerate((rows, columns)):
        probe = torch.full_like(model.weights[name], FAR_OFF)
        probe.put_(own.pieces[0].index[prefix:], ramp.reshape(-1, 1).expand(-1, whole.width).contiguous())
        yield resized.read(model.weights | {name: probe})[prefix:].unflatten(0, grid).movedim(axis, 0)


def resampled_at(other: Recovery) -> Location | None:
    computed = (piece.origin.location for piece in other.weights[TABLE].pieces if isinstance(piece.origin, Value))
    return next(computed, None) or other.sites.get("positions")
