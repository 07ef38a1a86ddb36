"""Take the rounding out of the tables of rotary positions in a file that was converted to half precision.

Rounded to float16, a cosine and a sine are no longer a rotation, and their angles no longer grow evenly. That is the
precision of the file, and no fault of the model. So, as with a single constant, a table is read as the evenly growing
one that rounds to it. A table that is further from any such one is left as it is, to be judged.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations, product

import torch
from torch import Tensor

from vitspec.frameworks.onnx.graph import Graph

_ROUNDINGS = 2  # steps of the dtype by which an entry may move: its own rounding, and that of the fit


def unrounded_tables(tables: Mapping[str, Tensor], graph: Graph) -> dict[str, Tensor]:
    """In float32, those of the fixed `tables` that hold rounded angles, or rounded cosines and sines."""
    restored, factors = {}, {}
    for name, table in tables.items():
        if table.dtype not in (torch.float16, torch.bfloat16):
            continue
        users = {graph.nodes[number].op_type for use in graph.uses[name] for number, _ in graph.ends(use)}
        if users <= {"Mul", "RotaryEmbedding"}:
            factors[name] = table
        elif users <= {"Sin", "Cos"} and (angles := _even_angles(table)) is not None:
            restored[name] = angles
    for name, table in factors.items():
        if table.shape[-1] % 2 == 0 and (halves := _even_pair(*table.chunk(2, -1))):
            restored[name] = torch.cat(halves, -1)
    for first, second in combinations(factors, 2):
        if factors[first].shape == factors[second].shape and (pair := _even_pair(factors[first], factors[second])):
            restored[first], restored[second] = pair
    return restored


def _even_angles(table: Tensor) -> Tensor | None:
    """For angles or coordinates. They are shrunk to at most one radian, so that none wraps around."""
    angles = table.double().squeeze()
    rows = angles.reshape(-1, angles.shape[-1] if angles.ndim > 1 else 1)
    largest = rows.abs().amax(0).clamp(min=torch.finfo(table.dtype).tiny)
    even = _evenly_turning(torch.exp(1j * rows / largest), _ROUNDINGS * torch.finfo(table.dtype).eps)
    return None if even is None else (even.angle() * largest).reshape(table.shape).float()


def _even_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """For cosines and sines, in either order."""
    tolerance = _ROUNDINGS * torch.finfo(first.dtype).eps
    phases = torch.complex(first.double(), second.double()).reshape(-1, first.shape[-1])
    if len(phases) < 2 or not (phases.abs() - 1).abs().max() <= tolerance:
        return None
    even = _evenly_turning(phases, tolerance)
    even = phases / phases.abs() if even is None else even  # still rotations, whose angles are then judged
    return even.real.reshape(first.shape).float(), even.imag.reshape(first.shape).float()


def _evenly_turning(phases: Tensor, tolerance: float) -> Tensor | None:
    """The phases [tokens, pairs] within `tolerance` of these, that turn by equal steps along each axis of some grid.

    Any rows at the start that equal the first may be those of prefix tokens, which lie outside the grid.
    """
    alike = int((phases == phases[0]).all(1).cumprod(0).sum())
    for prefix in range(min(alike + 1, len(phases))):
        for grid in _grids(len(phases) - prefix):
            given = phases[prefix:].unflatten(0, grid)
            ramp = torch.ones_like(given)
            for axis, length in enumerate(grid):
                lines = given.movedim(axis, -2)
                step = (lines[..., 1:, :] * lines[..., :-1, :].conj()).sum((0, 1, 2)).angle()
                ramp = (ramp.movedim(axis, -2) * torch.exp(1j * step * torch.arange(length)[:, None])).movedim(-2, axis)
            even = ramp * torch.exp(1j * (given * ramp.conj()).sum((0, 1, 2)).angle())
            if (even - given).abs().max() <= tolerance:
                return torch.cat([phases[:prefix], even.flatten(0, 2)])
    return None


def _grids(count: int) -> Iterator[tuple[int, int, int]]:
    """Each way to lay out so many patches in frames, rows and columns."""
    divisors = [number for number in range(1, count + 1) if count % number == 0]
    for frames, rows in product(divisors, repeat=2):
        if count % (frames * rows) == 0:
            yield frames, rows, count // (frames * rows)
