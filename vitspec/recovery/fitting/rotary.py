"""Recognise rotary positions: neighbouring features of q and k turned as pairs, by an angle for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.fitting.heads import Side
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.views import Segment, TensorView, noise, places, same
from vitspec.results import Location

ANGLE = 1e-4  # tables are made in float32, from angles of up to a few hundred radians
CLAUSE = "permutation.invariant"
RELATIVE = "Only then does q·k depend on the offset between two patches, and not on where they lie."


@dataclass(frozen=True, eq=False)
class Rotation:
    phase: Tensor  # complex [tokens, pairs]
    factor: float
    location: Location | None


def is_rotated(side: Side) -> bool:
    return not torch.equal(side.low, side.high)


def pair_up(query: Side, key: Side, location: Location | None) -> tuple[Tensor, Tensor, Tensor]:
    """An order of the places in a head that puts pairs side by side, and the columns of q and of k in that order."""
    lead = query if is_rotated(query) else key
    # Places that are not turned go last, and pair up with each other at an angle of zero.
    still = lead.low == lead.high
    order = (lead.low + still * (lead.high.max() + 1)).argsort(dim=1, stable=True)
    columns = []
    for side in (query, key):
        low, high = (part.gather(1, order).unflatten(1, (-1, 2)) for part in (side.low, side.high))
        turned = low != high
        if (turned & ((low[..., :1] != low[..., 1:]) | (high[..., :1] != high[..., 1:]))).any():
            seen = "Queries and keys are rotated with different pairings of their features."
            raise Violation(CLAUSE, seen, f"Use one pairing, interleaved or halves, for both. {RELATIVE}", location)
        columns.append(torch.stack([low[..., 0], high[..., 1]], dim=-1).flatten(1))
    return order, columns[0], columns[1]


def measure_rotation(segment: Segment) -> Rotation:
    """`segment` goes from [tokens, pairs * 2] to the same, rotated."""
    x = noise(segment.start.shape)
    phase = _complex(segment(torch.tensor([1.0, 0.0], dtype=torch.float64).repeat(x.shape[0], x.shape[1] // 2)))
    factor = float(phase.abs().median())
    location = segment.location
    if not same(segment(x), _real(_complex(x) * phase)) or (phase.abs() / factor - 1).abs().max() > ANGLE:
        seen = "Pairs of q or k features are mixed by something that is not a rotation."
        hint = (
            "A pair (a, b) becomes (a cos - b sin, a sin + b cos). Check the signs, and that the table's layout fits."
        )
        raise Violation(CLAUSE, seen, hint, location)
    return Rotation(phase / factor, factor, location)


def undo(reading: Reading, operand: TensorView, rotation: Rotation) -> None:
    """Leave edits with which a replay has no rotation."""
    index = operand.index.unflatten(1, (-1, 2))
    for value, numbers in places(operand.values).items():
        start = int(numbers.reshape(-1)[0])
        inside = (index[..., 0] >= start) & (index[..., 0] < start + numbers.numel())
        if not torch.equal(inside, (index[..., 1] >= start) & (index[..., 1] < start + numbers.numel())):
            raise Unrecognised("a rotated pair of features that is split between two products", operand.location)
        reading.remove_positions[value] = _unturn(index[inside] - start, rotation.phase[inside])


def _unturn(pairs: Tensor, phase: Tensor) -> Callable[[Tensor], Tensor]:
    def edit(tensor: Tensor) -> Tensor:
        restored = torch.view_as_real(torch.view_as_complex(tensor.take(pairs)) / phase)
        return tensor.contiguous().put(pairs, restored)

    return edit


def turning_axes(plane: Tensor) -> str:
    """The axes that turn the pairs, in the order of their first use."""
    down, across = ((plane.diff(dim=axis).abs().flatten(0, 1) > 1e-9).any(0) for axis in (0, 1))
    names = {(True, False): "rows", (False, True): "columns", (True, True): "both axes", (False, False): "none"}
    used = dict.fromkeys(names[pair] for pair in zip(down.tolist(), across.tolist(), strict=True))
    return " then ".join(name for name in used if name != "none") or "none"


def _complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(1, (-1, 2)).contiguous())


def _real(z: Tensor) -> Tensor:
    return torch.view_as_real(z).flatten(1)
