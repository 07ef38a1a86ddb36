"""Take the rounding out of the tables of rotary positions in a file that was converted to half precision.

Rounded to float16, a cosine and a sine are no longer a rotation, and their angles no longer grow evenly. That is the
precision of the file, and no fault of the model. So, as with a single constant, a table is read as the evenly growing
one that rounds to it. A table that is further from any such one is left as it is, to be judged.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations, product

import torch
from torch import Tensor

from vitspec.frameworks.onnx.dataflow import Dataflow

_ROUNDINGS = 2  # steps of the dtype by which an entry may move: its own rounding, and that of the fit


def unrounded_tables(tables: Mapping[str, Tensor], flow: Dataflow) -> dict[str, Tensor]:
    """Return, in float32, those of the fixed `tables` that hold rounded angles, or rounded cosines and sines."""
    restored = {}
    factors = {}
    for name, table in tables.items():
        if table.dtype not in (torch.float16, torch.bfloat16):
            continue
        users = {node.op_type for node, _ in flow.destinations(flow.uses[name])}
        if users <= {"Mul", "RotaryEmbedding"}:
            factors[name] = table
        elif users <= {"Sin", "Cos"}:
            angles = _even_angles(table)
            if angles is not None:
                restored[name] = angles

    # Cosines and sines may be the two halves of one table, or two tables.
    for name, table in factors.items():
        if table.shape[-1] % 2 == 0:
            halves = _even_pair(*table.chunk(2, -1))
            if halves:
                restored[name] = torch.cat(halves, -1)
    for first, second in combinations(factors, 2):
        if factors[first].shape == factors[second].shape:
            pair = _even_pair(factors[first], factors[second])
            if pair:
                restored[first], restored[second] = pair
    return restored


def _even_angles(table: Tensor) -> Tensor | None:
    """Return the evenly growing angles or coordinates that round to this table, if there are any."""
    angles = table.double().squeeze()
    width = angles.shape[-1] if angles.ndim > 1 else 1
    rows = angles.reshape(-1, width)
    # They are shrunk to at most one radian, so that none wraps around.
    largest = rows.abs().amax(0).clamp(min=torch.finfo(table.dtype).tiny)
    even = _evenly_turning(torch.exp(1j * rows / largest), _ROUNDINGS * torch.finfo(table.dtype).eps)
    if even is None:
        return None
    return (even.angle() * largest).reshape(table.shape).float()


def _even_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the cosines and sines that round to these two tables, in either order, or None if they are no such."""
    tolerance = _ROUNDINGS * torch.finfo(first.dtype).eps
    phases = torch.complex(first.double(), second.double()).reshape(-1, first.shape[-1])
    if len(phases) < 2 or not (phases.abs() - 1).abs().max() <= tolerance:
        return None
    even = _evenly_turning(phases, tolerance)
    if even is None:
        even = phases / phases.abs()  # still rotations, whose angles are then judged
    return even.real.reshape(first.shape).float(), even.imag.reshape(first.shape).float()


def _evenly_turning(phases: Tensor, tolerance: float) -> Tensor | None:
    """Return phases [tokens, pairs] within `tolerance` of these, that turn by equal steps along each axis of a grid.

    The grid is not known, so each is tried. Any rows at the start that equal the first may be those of prefix tokens,
    which lie outside it.
    """
    num_alike = int((phases == phases[0]).all(1).cumprod(0).sum())
    for num_prefix in range(min(num_alike + 1, len(phases))):
        for grid in _grids(len(phases) - num_prefix):
            given = phases[num_prefix:].unflatten(0, grid)
            even = _fitted_ramp(given)
            if (even - given).abs().max() <= tolerance:
                return torch.cat([phases[:num_prefix], even.flatten(0, 2)])
    return None


def _fitted_ramp(phases: Tensor) -> Tensor:
    """Fit to phases [frames, rows, columns, pairs] those that turn by the mean step along each of the three axes."""
    ramp = torch.ones_like(phases)
    for axis, length in enumerate(phases.shape[:3]):
        lines = phases.movedim(axis, -2)
        step = (lines[..., 1:, :] * lines[..., :-1, :].conj()).sum((0, 1, 2)).angle()
        turns = torch.exp(1j * step * torch.arange(length)[:, None])
        ramp = (ramp.movedim(axis, -2) * turns).movedim(-2, axis)
    offset = (phases * ramp.conj()).sum((0, 1, 2)).angle()
    return ramp * torch.exp(1j * offset)


def _grids(count: int) -> Iterator[tuple[int, int, int]]:
    """Yield each way to lay out so many patches in frames, rows and columns."""
    divisors = [number for number in range(1, count + 1) if count % number == 0]
    for frames, rows in product(divisors, repeat=2):
        if count % (frames * rows) == 0:
            yield frames, rows, count // (frames * rows)
