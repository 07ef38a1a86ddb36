"""Steps that pick whole tokens: the prefix, a crop, a stride, copies, or the kept patches put back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.maps.cells import cell_numbers
from vitspec.recovery.maps.held import HeldMap, moved_at
from vitspec.recovery.maps.ledger import NONE, Ledger
from vitspec.recovery.provenance import expand
from vitspec.recovery.reading import Faulty, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import TensorView
from vitspec.reference import parts as specs
from vitspec.results import Location
from vitspec.tracing.graph import Kind


def chosen_tokens(
    ledger: Ledger, view: TensorView, number: int, token: Tensor, grid: Sequence[int]
) -> tuple[int, Tensor]:
    """Read rows that each hold one token of a map. Return the map that they make, and the row of each token in it."""
    stream, location = ledger[number], moved_at(view)
    tokens, rows = token.sort(stable=True)
    if tokens[0] == tokens[-1]:
        tokens, rows = tokens[:1], rows[:1]
    if torch.equal(tokens, torch.arange(stream.tokens)):
        return number, rows
    if tokens[-1] < stream.prefix and tokens.diff().all():
        return ledger.add(specs.TakeSpec(tuple(tokens.tolist())), number, location=location), rows
    if tokens[0] < stream.prefix:
        if len(tokens) != stream.patches:
            raise Unrecognised("tokens that are picked out, or copied", location)
        lost = stream.patches - int((tokens >= stream.prefix).sum())
        raise Faulty(faults.Misplaced(location, faults.Move.PREFIX_ON_GRID, count=lost))
    number = ledger.patches_of(number, location)
    tokens = tokens - stream.prefix
    if torch.equal(tokens, torch.arange(stream.patches)):
        return number, rows
    if not ledger.start.has_grid:
        raise Unrecognised("tokens that are picked out, or copied", location)
    repeated = _repeated(ledger, number, token - stream.prefix, grid, location)
    if repeated:
        return repeated
    return _box(ledger, number, tokens, location), rows


def restored_tokens(ledger: Ledger, view: TensorView, number: int, token: Tensor, channel: Tensor) -> HeldMap:
    """Read the kept patches back in their places, among copies of a mask token."""
    kept, stream, location = ledger.start.kept, ledger[number], moved_at(view)
    assert kept is not None
    rows, is_blank = token[:, 0], token[:, 0] == NONE
    is_prefix = ~is_blank & (rows < stream.prefix)
    filler = expand(view.values[0], view.index[is_blank])
    is_whole = (token == token[:, :1]).all() and (channel[~is_blank] == torch.arange(stream.width)).all()
    is_one_token = all((piece.index == piece.index[:1]).all() for piece in filler.pieces) and filler.fixed is None
    if not (is_whole and is_one_token and int((~is_prefix).sum()) == kept.numel() and len(view.values) == 1):
        raise Unrecognised("tokens that are joined by others", location)
    expected = torch.where(kept.flatten(), kept.flatten().cumsum(0) - 1 + stream.prefix, NONE)
    if not torch.equal(rows[~is_prefix], expected):
        wrong = int((rows[~is_prefix] != expected).sum())
        raise Faulty(faults.WrongRestore(_drawn_at(view), wrong, kept.numel()))
    if int(is_prefix.sum()) != stream.prefix:
        number = ledger.patches_of(number, location)
    sources = {"token": filler.map(lambda index: index[0]), "kept": Source.constant(kept.flatten().double())}
    restored = ledger.add(specs.RestoreSpec(tuple(kept.shape)), number, location=location, **sources)
    order = torch.cat([is_prefix.nonzero().flatten()[rows[is_prefix].argsort()], (~is_prefix).nonzero().flatten()])
    return HeldMap(restored, view[order])


def _repeated(
    ledger: Ledger, number: int, token: Tensor, grid: Sequence[int], location: Location | None
) -> tuple[int, Tensor] | None:
    """Read upsampling by copies, row by row. Return None if the tokens are no such copies."""
    stream = ledger[number]
    factor = round((len(token) / stream.patches) ** (1 / len(stream.grid)))
    fine = tuple(side * factor for side in stream.grid)
    if factor < 2 or len(token) != math.prod(fine):
        return None
    if not torch.equal(token, cell_numbers(fine, (factor,) * len(fine))):
        if tuple(grid) != fine:
            return None
        raise Faulty(faults.Misplaced(location, faults.Move.ENLARGED, stream.grid))
    return ledger.add(specs.ResampleSpec("nearest", fine), number, location=location), torch.arange(len(token))


def _box(ledger: Ledger, number: int, tokens: Tensor, location: Location | None) -> int:
    """Read the picked tokens as a crop, or as every n-th row and column."""
    grid = ledger[number].grid
    lines = [place.unique() for place in torch.unravel_index(tokens, grid)]
    steps = [line.diff().unique().tolist() or [1] for line in lines]
    if math.prod(map(len, lines)) != len(tokens) or not tokens.diff().all() or max(map(len, steps)) > 1:
        raise Unrecognised("tokens that are picked out, or copied", location)
    before = tuple(-int(line[0]) for line in lines)
    after = tuple(int(line[-1]) + 1 - side for line, side in zip(lines, grid, strict=True))
    if any(before + after):
        number = ledger.add(specs.PadSpec(before, after), number, location=location)
    stride, ones = tuple(step[0] for step in steps), (1,) * len(grid)
    if stride == ones:
        return number
    spec = specs.MapPoolSpec("avg", tuple(map(len, lines)), ones, stride, (0,) * len(grid))
    return ledger.add(spec, number, location=location)


def _drawn_at(view: TensorView) -> Location | None:
    """Find the line that moves the tokens by a random index."""
    pending = list(view.values)
    while pending:
        node = pending.pop().node
        if node and node.kind is Kind.MOVE:
            if any(value.random and not value.varying for value in node.inputs):
                return node.location
            pending += [value for value in node.inputs if value.varying]
    return view.location
