"""What becomes of the positions when a model is given an image of another size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash, Outcome, Unverified, absent, broken, held
from vitspec.recovery.sources import Source, WeightMap
from vitspec.recovery.views import same
from vitspec.recovery.walk import recover
from vitspec.reference.architecture import Architecture
from vitspec.results import Finding, Location
from vitspec.tracing.graph import Value

CLAUSE = "scaling.resolution"
HINT = "Split off the prefix rows, reshape the rest to the old (rows, columns), and interpolate to the new ones."
RIPPLE = 0.2  # of one step of the grid: bicubic interpolation overshoots a ramp by less
LEVEL = 1e-3  # likewise, how far a row of the ramp may be from level


def judge(model: ModelCase) -> Outcome:
    whole, accepted = model.architecture, []
    for grid in _other_grids(whole, model.is_small):
        size = grid[0] * whole.patch_size[0], grid[1] * whole.patch_size[1]
        image = model.images(1, size=size)
        try:
            trace = model.record(image, "at another size", split=True)
        except Crash:
            continue
        other = recover(trace, embedding_only=not _attends_by_position(whole))
        if other.is_outside and "resampled" in other.gaps[0].reason:
            return held(f"A {size[0]}x{size[1]} image is resized or padded to the model's own size.")
        known = {finding.clause for finding in model.recovery.findings}
        # Coarser or finer positions may repeat without being wrong, so they are left to the ramps below.
        if new := [finding for finding in other.findings if finding.clause not in {*known, "permutation.sensitive"}]:
            return broken(Finding(CLAUSE, f"At {size[0]}x{size[1]}: {new[0].seen}", new[0].expected, new[0].location))
        if other.gaps:
            raise Unverified(f"Not recognised at {size[0]}x{size[1]}: {other.gaps[0].reason}.", other.gaps[0].location)
        table = other.weights["token_embed.positions"]
        if table.shape[0] != whole.prefix_tokens + grid[0] * grid[1]:
            raise Unverified(
                f"At {size[0]}x{size[1]} the model has {table.shape[0]} tokens.", other.sites.get("positions")
            )
        if problem := _prefix_problem(model, other.weights) or _problem(model, table, grid):
            seen = f"Going from a {whole.grid[0]}x{whole.grid[1]} grid to {grid[0]}x{grid[1]}, {problem}."
            return broken(Finding(CLAUSE, seen, HINT, _resampled_at(table) or other.sites.get("positions")))
        accepted.append(f"{grid[0]}x{grid[1]}")
    return (
        held(f"Positions go rows to rows on grids of {', '.join(accepted)}.")
        if accepted
        else absent("It takes one image size.")
    )


def _other_grids(whole: Architecture, thorough: bool) -> Iterator[tuple[int, int]]:
    rows, columns = whole.grid
    smaller = max(rows - 2, 2), max(columns - 1, 2)
    grids = (
        [(rows + 1, columns + 3), smaller, (min(rows, columns) + 2,) * 2, (columns, rows)]
        if thorough
        else [smaller, (2, 2)]
    )
    return (grid for grid in dict.fromkeys(grids) if grid != whole.grid)


def _attends_by_position(whole: Architecture) -> bool:
    return any(block.attn.rotary or block.attn.relative_bias for block in whole.blocks)


def _prefix_problem(model: ModelCase, resized: WeightMap) -> str | None:
    def entering(roles: WeightMap) -> Tensor:
        """A row that is split off the table looks like a part of the token, so only their sum can be compared."""
        tokens = roles["token_embed.prefix"].read(model.weights)
        return tokens + roles["token_embed.positions"].read(model.weights)[: len(tokens)]

    unchanged = same(entering(resized), entering(model.recovery.weights))
    return None if unchanged else "the positions of the prefix tokens change"


def _problem(model: ModelCase, table: Source, grid: tuple[int, int]) -> str | None:
    whole, own = model.architecture, model.recovery.weights["token_embed.positions"]
    prefix, count = whole.prefix_tokens, min(whole.patches, grid[0] * grid[1])
    before, after = own.read(model.weights), table.read(model.weights)
    if whole.positions == "none":
        return None
    if (
        grid[1] != whole.grid[1]
        and count > min(grid[1], whole.grid[1])
        and same(after[prefix:][:count], before[prefix:][:count])
    ):
        return "the table is sliced as one long row, so patches get the positions of others"
    if len(own.pieces) != 1 or not own.is_plain or table.names != own.names:
        return None  # computed for each grid, and not by slicing
    piece = own.pieces[0]
    (name,) = piece.names
    rows, columns = torch.meshgrid(*(torch.arange(side, dtype=torch.float64) for side in whole.grid), indexing="ij")
    for axis, ramp in enumerate((rows, columns)):
        # A table that holds each patch's row must still do so once it is resampled. The prefix rows stand far off.
        probe = torch.full_like(model.weights[name], -100.0)
        probe.put_(piece.index[prefix:], ramp.reshape(-1, 1).expand(-1, whole.width).contiguous())
        plane = table.read(model.weights | {name: probe})[prefix:].unflatten(0, grid).movedim(axis, 0)
        if problem := _ramp_problem(plane, whole.grid[axis], ("rows", "columns")[axis]):
            return problem
    return None


def _ramp_problem(plane: Tensor, length: int, axis: str) -> str | None:
    if plane.min() < -1 - RIPPLE:
        return "prefix rows of the table leak into the patches' positions"
    if (plane - plane[:, :1, :1]).abs().max() > LEVEL:
        return f"the table's {axis} do not stay {axis}: it is resampled in 1-D, or with the two sides swapped"
    line = plane[:, 0, 0]
    if length > 1 and (line.diff().min() < -RIPPLE or line[-1] - line[0] < RIPPLE):
        return f"the table's {axis} lose their order"
    return None


def _resampled_at(table: Source) -> Location | None:
    return next((piece.origin.location for piece in table.pieces if isinstance(piece.origin, Value)), None)
