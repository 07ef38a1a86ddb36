"""Whether a core of any design treats its tokens alike and, if it does not, what tells them apart.

A core that has no table and no spatial step cannot know where a token lies. So shuffling the patches before it must
only shuffle its result. If it does more, the operator at which the two runs first part shows why.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from vitspec.numerics import largest, noise, relative_error, same
from vitspec.recovery import faults
from vitspec.recovery.measurements import Scan, TokensAlike
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading
from vitspec.recovery.views import Segment
from vitspec.reference.parts import Stream
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE, UNMOVED
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, between, widest
from vitspec.tracing.operators import RESHAPES
from vitspec.tracing.replay import carries_numbers, replay

# Operators that look at a place's neighbours, or at all that come before it. Their names hold one of these.
_SPATIAL = ("pool", "fft", "cum", "sample", "im2col", "col2im")
# Moves that shift tokens against each other, or pick them by a pattern.
_SHIFTING = (
    "roll",
    "flip",
    "pad",
    "unfold",
    "im2col",
    "as_strided",
    "index",
    "gather",
    "scatter",
    "shuffle",
    "overlay",
)
_MOST_TABLES = 8  # that are taken out of play, one after the other


def mixes_tokens(branch: Segment) -> bool:
    """Tell whether what a branch gives for some token depends on another."""
    x, other = noise(branch.start.shape), noise(branch.start.shape, seed=1)
    places, result = torch.arange(len(x)), branch(x)
    for is_kept in (places % 2 == 0, places >= len(x) // 2):
        if not same(branch(torch.where(is_kept[:, None], x, other))[is_kept], result[is_kept], TOLERANCE):
            return True
    return False


def shuffles(stream: Stream) -> list[Tensor]:
    """Return a cycle of all the patches and a swap of two, of which any shuffle is made. The prefix stays."""
    cycle = stream.prefix + torch.randperm(stream.patches, generator=torch.Generator().manual_seed(0))
    return [torch.arange(stream.tokens).index_put((moved,), moved.roll(1)) for moved in (cycle, cycle[:2])]


def measure_token_order(reading: Reading, branch: Segment, start: StreamView, location: Location | None) -> bool:
    """Measure a branch under a shuffle of its patches. Return whether it treats them alike, or fails to by a fault."""
    x = noise(branch.start.shape)
    if start.stream.tokens != len(x) or start.stream.patches < 2:
        return False
    orders, has_table = shuffles(start.stream), False
    for _ in range(_MOST_TABLES):
        result = branch(x)
        error = max(relative_error(branch(x[order]), result[order]) for order in orders)
        if error <= TOLERANCE:
            reading.measure(TokensAlike(location))
            return not has_table
        parting = min((_first_to_part(branch, x, order) for order in orders), key=lambda node: node.order)
        tables = [value for value in parting.inputs if not value.varying and carries_numbers(value)]
        is_masked = any(not value.varying and value.dtype is torch.bool for value in parting.inputs)
        scrambling = _scrambling(branch, parting, start.stream)
        if scrambling:
            reading.measure(faults.TokensApart(scrambling.location, faults.Apart.SCRAMBLED, error))
            return True
        if parting.kind is Kind.POINTWISE and tables and not _is_one_way(branch, x, start.stream):
            flat = {table: torch.full_like(widest(table.tensor), 0.5) for table in tables}
            branch, has_table = Segment(branch.start, branch.end, {**branch.held, **flat}), True
            continue
        if not start.has_prefix:  # a class token that is treated apart would look like a fault
            return False
        is_by_design = bool(tables) or is_masked or _is_spatial(branch, parting, start.stream)
        return _measure_reach(reading, branch, x, start.stream, parting, error, is_by_design)
    return False


def _first_to_part(branch: Segment, x: Tensor, order: Tensor) -> Node:
    """Find the first operator that computes other numbers after the shuffle, and not just the same in another order."""
    nodes = [node for node in branch.arithmetic if node.output.varying and carries_numbers(node.output)]
    values = [node.output for node in nodes]
    before, after = (
        replay(values, {**branch.held, **branch.start.fill(tokens)}, path=branch.path) for tokens in (x, x[order])
    )
    for node, ours, theirs in zip(nodes, before, after, strict=True):
        if not same(_sorted(theirs), _sorted(ours), TOLERANCE):
            return node
    return nodes[-1]


def _sorted(tensor: Tensor) -> Tensor:
    return (tensor.real + tensor.imag if tensor.is_complex() else tensor).nan_to_num(0, 0, 0).flatten().sort().values


def _steps_into(branch: Segment, node: Node) -> list[Node]:
    """List the moves and element-wise steps that lead to an operator, back to the last ones that combine elements."""
    inside, found = set(branch.path), set()
    pending = list(node.inputs)
    while pending:
        step = pending.pop().node
        if step is not None and step in inside and step not in found and step.kind in (Kind.MOVE, Kind.POINTWISE):
            found.add(step)
            pending += step.inputs
    return sorted((step for step in found if step.output.varying), key=lambda step: step.order)


def _scrambling(branch: Segment, parting: Node, stream: Stream) -> Node | None:
    """Find a reshape that cuts through the axis of the tokens, and makes another of that length.

    So does [heads, T, d] -> [T, heads * d]. A grid or a window cuts the axis too, but claims no new one. A reshape that
    cuts a token in two, as [10, D] -> [4, 2.5 D] does, is no such design either.
    """
    for step in _steps_into(branch, parting):
        if step.name not in RESHAPES:
            continue
        run = [step]
        while run[0].inputs[0].node and run[0].inputs[0].node.name in (*RESHAPES, "clone"):
            run.insert(0, run[0].inputs[0].node)
        for length in range(len(run) - 1, -1, -1):
            before, after = run[length].inputs[0].shape, step.output.shape
            for count in {stream.tokens, stream.patches}:
                claims_tokens = _is_cut_through(after, before, count)
                if _is_cut_through(before, after, count) and (claims_tokens or _splits_a_token(before, after, count)):
                    return [node for node in run[length:] if node.name in RESHAPES][0]
    return None


def _spans(shape: Sequence[int], length: int) -> Iterator[tuple[int, int]]:
    """Yield how many elements lie outside each axis of this length, without that axis and with it."""
    for axis, side in enumerate(shape):
        if side == length:
            yield math.prod(shape[:axis]), math.prod(shape[: axis + 1])


def _edges(shape: Sequence[int]) -> set[int]:
    return set(accumulate(shape, mul, initial=1))


def _is_cut_through(before: Sequence[int], after: Sequence[int], length: int) -> bool:
    """Tell whether a shape has axes of this length, and another shape of the same memory keeps none of them."""
    spans = list(_spans(before, length))
    return bool(spans) and not any(set(span) <= _edges(after) for span in spans)


def _splits_a_token(before: Sequence[int], after: Sequence[int], length: int) -> bool:
    spans = _spans(before, length)
    return all(any(first < edge and edge % last and last % edge for edge in _edges(after)) for first, last in spans)


def _is_spatial(branch: Segment, parting: Node, stream: Stream) -> bool:
    """Tell whether an operator takes the tokens by their places: on a grid, in windows, shifted or in a scan."""
    counts = {stream.tokens, stream.patches}
    if products.is_spatial(parting) or any(word in parting.name for word in _SPATIAL):
        return True
    if not any(counts & set(value.shape) for value in parting.inputs if value.varying):
        return True
    for step in between(branch.start.values, parting.outputs):
        if step.kind is not Kind.MOVE:
            continue
        before, after = step.inputs[0].shape, step.output.shape
        is_strided = step.name == "slice" and len(step.args) > 4 and step.args[4] > 1
        if is_strided or any(word in step.name for word in _SHIFTING) or _joins_shifted(step, counts):
            return True
        for count in counts if step.name in RESHAPES else ():
            if any(
                first < edge < last and last in _edges(after)
                for first, last in _spans(before, count)
                for edge in _edges(after)
            ):
                return True
    return False


def _joins_shifted(step: Node, counts: set[int]) -> bool:
    """Tell whether a move joins pieces along the axis of the tokens, as a shift by hand does."""
    if step.name != "cat":
        return False
    axis = step.args[1] if len(step.args) > 1 else 0
    return step.output.shape[axis] in counts


def _measure_reach(
    reading: Reading, branch: Segment, x: Tensor, stream: Stream, parting: Node, error: float, is_by_design: bool
) -> bool:
    """Measure whom the tokens hear, in a core that tells them apart. Return whether that shows a fault."""
    if _is_one_way(branch, x, stream):
        reading.measure(Scan(parting.location, _direction(_heard(branch, x, stream))))
        return False
    if is_by_design:
        return False
    heard = _heard(branch, x, stream)
    unheard = [
        patch for patch in range(stream.patches) if not any(row[patch] for own, row in heard.items() if own != patch)
    ]
    others = [patch for patch in range(stream.patches) if patch not in unheard]
    if not others or not all(row[others].all() for own, row in heard.items() if own in others):
        return False  # each keeps to its neighbours, which is a spatial step however it is written
    if unheard:
        cutting = [step for step in _steps_into(branch, parting) if _drops_tokens(step, stream)]
        reading.measure(faults.UnheardPatches((cutting or [parting])[0].location, len(unheard), stream.patches))
    else:
        reading.measure(faults.TokensApart(parting.location, faults.Apart.UNEXPLAINED, error))
    return True


def _drops_tokens(step: Node, stream: Stream) -> bool:
    return step.kind is Kind.MOVE and stream.tokens in step.inputs[0].shape and stream.tokens not in step.output.shape


def _heard(branch: Segment, x: Tensor, stream: Stream) -> Mapping[int, Tensor]:
    """For the first, the middle and the last patch, mark the patches on which its result depends."""
    rows = {}
    with torch.enable_grad():
        given = x.clone().requires_grad_()
        result = branch(given)
        for patch in dict.fromkeys((0, stream.patches // 2, stream.patches - 1)):
            total = result[stream.prefix + patch] @ noise(x.shape[1:], seed=2)
            (gradient,) = torch.autograd.grad(total, given, retain_graph=True)
            rows[patch] = gradient[stream.prefix :].abs().amax(1) > UNMOVED * largest(gradient)
    return rows


def _direction(heard: Mapping[int, Tensor]) -> int:
    """Return 1 if each patch hears just those before it, -1 if just those after it, and otherwise 0."""
    for sign in (1, -1):
        if all(row.equal(sign * torch.arange(len(row)) <= sign * patch) for patch, row in heard.items()):
            return sign
    return 0


def _is_one_way(branch: Segment, x: Tensor, stream: Stream) -> bool:
    return _direction(_heard(branch, x, stream)) != 0
