"""Trace the elements of a value back to the model's own tensors."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vitspec.recovery.sources import ABSENT, Piece, Source, tidy
from vitspec.torch_private import storage_id
from vitspec.tracing.graph import Kind, Node, Value, widest
from vitspec.tracing.numbering import numbered, serial
from vitspec.tracing.replay import carries_numbers, move


def element_numbers(value: Value) -> Tensor:
    """Return an index tensor that is shaped like the value, and counts its elements from 0."""
    return serial(value.shape)


def expand(value: Value, index: Tensor, stop: Collection[Value] = ()) -> Source:
    """Return the source of the elements of `value` at `index`, traced back through moves, sums and plain factors.

    For `1 + 2 * g.flip(0)` at the index [0, 1, 2], that is the piece of `g` at [2, 1, 0] with the factor 2, and the
    fixed part [1, 1, 1]. The search ends at a named tensor, at a value in `stop`, and at any other operator, whose
    result is then the origin of a piece. A negative entry of `index` asks for nothing.
    """
    pieces: list[Piece] = []
    fixed: Tensor | None = None

    def add_fixed(addend: Tensor) -> None:
        nonlocal fixed
        fixed = addend if fixed is None else fixed + addend

    pending = [(value, index, 1.0)]  # each is `factor` times the elements of `value` at `at`
    while pending:
        value, at, factor = pending.pop()
        node = value.node
        if not at.numel() or at.max() < 0:
            continue
        if value.name or value in stop:
            pieces.append(Piece(value.name or value, (at,), factor))
        elif node is None or not (value.stored or value.varying):
            add_fixed(_take(widest(value.tensor), at, 0).double() * factor)
        elif node.kind is Kind.MOVE and any(map(carries_numbers, node.inputs)):
            origins, filled = _moved_from(node, value, at)
            pending += [(origin, places, factor) for origin, places in origins]
            if filled is not None:
                add_fixed(_take(widest(value.tensor), filled, 0).double() * factor)
        elif terms := linear_terms(node):
            for term, weight in terms:
                if isinstance(term, Value):
                    places = _take(element_numbers(term).expand(value.shape), at, ABSENT)
                    pending.append((term, places, factor * weight))
                else:
                    add_fixed((at >= 0).double() * (term * weight * factor))
        else:
            pieces.append(Piece(value, (at,), factor))
    return tidy(tuple(index.shape), pieces, fixed)


def expand_matrix(value: Value, entries: Tensor, columns: Tensor) -> Source:
    """Return the source of the elements of `value` at `entries[:, columns]`.

    Most weights are a view of a named tensor, such as its transpose. Their index is read off the strides, as a column
    and a row, at no cost for the size of the matrix.
    """
    root = value
    while root.node and root.node.kind is Kind.MOVE and len(root.node.inputs) == 1:
        root = root.node.inputs[0]
    view, whole = value.tensor, root.tensor
    if not (root.name and whole.is_contiguous() and storage_id(view) == storage_id(whole)):
        return expand(value, entries[:, columns])

    def offsets(numbers: Tensor) -> Tensor:
        """Return the place in `whole` of the elements of `view` that have these numbers."""
        offset = torch.full_like(numbers, view.storage_offset() - whole.storage_offset())
        for length, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
            offset = offset + numbers % length * stride
            numbers = numbers // length
        return offset

    first_column, first_row = offsets(entries[:, columns[:1]]), offsets(entries[:1, columns])
    piece = Piece(root.name, (first_column, first_row - first_row[0, 0]))
    return Source((len(entries), len(columns)), (piece,))


def scalar(item: object) -> float | None:
    """Return the number that an operand holds throughout, if no training or image can change it."""
    if isinstance(item, int | float):
        return float(item)
    if not isinstance(item, Value) or item.varying or item.learned or item.is_complex():
        return None
    if item.stored and item.numel() > 1:  # a stored vector that happens to be uniform is still a gain or a table
        return None
    tensor = item.tensor
    if not tensor.numel() or tensor.min() != tensor.max():
        return None
    return float(tensor.reshape(-1)[0])


def linear_terms(node: Node) -> list[tuple[Value | int | float, float]]:
    """List the terms of a sum, or of a product with a plain number, with their weights. Any other node has none.

    `a - b` gives [(a, 1), (b, -1)], and `a / 4` gives [(a, 0.25)].
    """
    args = node.args
    if node.name in ("add", "sub", "rsub"):
        alpha = float(args[2] if len(args) > 2 else node.kwargs.get("alpha", 1))
        weights = {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}[node.name]
        return list(zip(args[:2], weights, strict=True))
    if node.name == "neg":
        return [(args[0], -1.0)]
    if node.name == "mul":
        for term, other in (args, args[::-1]):
            factor = scalar(other) if isinstance(term, Value) else None
            if factor is not None:
                return [(term, factor)]
    if node.name == "div" and not node.kwargs.get("rounding_mode"):
        divisor = scalar(args[1])
        if divisor:
            return [(args[0], 1 / divisor)]
    return []


def has_table(nodes: Sequence[Node]) -> bool:
    """Tell whether any node but a product uses a constant with two long axes, which could differ between tokens."""
    for node in nodes:
        if node.kind is Kind.PRODUCT:
            continue
        for value in node.inputs:
            if not value.varying and sum(side > 1 for side in value.shape) > 1:
                return True
    return False


def is_additive(node: Node) -> bool:
    """Tell whether a node is a move, a sum or a product with a plain number, which `expand` sees through."""
    return node.kind is Kind.MOVE or bool(linear_terms(node))


def _moved_from(node: Node, value: Value, at: Tensor) -> tuple[list[tuple[Value, Tensor]], Tensor | None]:
    """Find where a move took the elements of its output `value` at `at` from.

    Returns each input with the index into it, and then the entries of `at` that come from no input, as padding does.
    The inputs are labelled with consecutive ranges of numbers, so a label that arrives names both input and element.
    """
    labels, ranges, start = {}, [], 1
    for operand in dict.fromkeys(node.inputs):
        if carries_numbers(operand):
            labels[operand] = numbered(operand.shape, start)
            ranges.append((operand, start, start + operand.numel()))
            start += operand.numel()
    arrived = _take(move(node, labels)[node.outputs.index(value)], at, -1).long()
    if len(ranges) == 1 and arrived.min() > 0:
        return [(ranges[0][0], arrived.sub_(1))], None
    origins = []
    for operand, start, end in ranges:
        origins.append((operand, torch.where((arrived >= start) & (arrived < end), arrived - start, ABSENT)))
    return origins, torch.where(arrived == 0, at, ABSENT)


def _take(tensor: Tensor, index: Tensor, missing: int | float) -> Tensor:
    """Take elements as `Tensor.take` does, with `missing` wherever the index is negative."""
    if index.min() >= 0:
        return tensor.take(index)
    return torch.where(index >= 0, tensor.take(index.clamp(min=0)), missing)
