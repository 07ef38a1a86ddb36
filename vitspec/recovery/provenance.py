"""Trace elements of a value back to the model's own tensors."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vitspec.recovery.sources import ABSENT, Piece, Source, tidy
from vitspec.torch_private import storage_id
from vitspec.tracing.graph import Kind, Node, Value, widest
from vitspec.tracing.numbering import numbered, serial
from vitspec.tracing.replay import carries_numbers, move


def element_numbers(value: Value) -> Tensor:
    return serial(value.shape)


def expand(value: Value, index: Tensor, stop: Collection[Value] = ()) -> Source:
    """The elements of `value` at `index`, traced back through copies, sums and plain factors."""
    pieces, fixed = [], None
    pending = [(value, index, 1.0)]
    while pending:
        value, at, factor = pending.pop()
        node, filled = value.node, None
        if not at.numel() or at.max() < 0:
            continue
        if value.name or value in stop:
            pieces.append(Piece(value.name or value, (at,), factor))
        elif node is None or not (value.stored or value.varying):
            filled = at
        elif node.kind is Kind.MOVE and any(map(carries_numbers, node.inputs)):
            origins, filled = _moved_from(node, value, at)
            pending += [(origin, places, factor) for origin, places in origins]
        elif terms := linear_terms(node):
            for term, weight in terms:
                if isinstance(term, Value):
                    places = _take(element_numbers(term).expand(value.shape), at, ABSENT)
                    pending.append((term, places, factor * weight))
                else:
                    addend = (at >= 0).double() * (term * weight * factor)
                    fixed = addend if fixed is None else fixed + addend
        else:
            pieces.append(Piece(value, (at,), factor))
        if filled is not None:
            addend = _take(widest(value.tensor), filled, 0).double() * factor
            fixed = addend if fixed is None else fixed + addend
    return tidy(tuple(index.shape), pieces, fixed)


def expand_matrix(value: Value, entries: Tensor, columns: Tensor) -> Source:
    """`expand` for `entries[:, columns]`. A view of a named tensor is read off its strides, at no cost for its size."""
    root = value
    while root.node and root.node.kind is Kind.MOVE and len(root.node.inputs) == 1:
        root = root.node.inputs[0]
    view, whole = value.tensor, root.tensor
    if not (root.name and whole.is_contiguous() and storage_id(view) == storage_id(whole)):
        return expand(value, entries[:, columns])

    def offsets(numbers: Tensor) -> Tensor:
        start = torch.full_like(numbers, view.storage_offset() - whole.storage_offset())
        for length, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
            start, numbers = start + numbers % length * stride, numbers // length
        return start

    first_row = offsets(entries[:1, columns])
    parts = offsets(entries[:, columns[:1]]), first_row - first_row[0, 0]
    return Source((len(entries), len(columns)), (Piece(root.name, parts),))


def scalar(item: object) -> float | None:
    """The number that an operand holds throughout, if no training or image can change it."""
    if isinstance(item, int | float):
        return float(item)
    if not isinstance(item, Value) or item.varying or item.learned or item.is_complex():
        return None
    tensor = item.tensor
    # A stored vector that happens to be uniform is still a gain or a table.
    if not tensor.numel() or (item.stored and tensor.numel() > 1) or tensor.min() != tensor.max():
        return None
    return float(tensor.reshape(-1)[0])


def linear_terms(node: Node) -> list[tuple[Value | float, float]]:
    """A sum, or a product with a plain number, as its terms and their weights. Empty for any other node."""
    args = node.args
    if node.name in ("add", "sub", "rsub"):
        alpha = args[2] if len(args) > 2 else node.kwargs.get("alpha", 1)
        weights = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[node.name]
        return list(zip(args[:2], weights, strict=True))
    if node.name == "neg":
        return [(args[0], -1.0)]
    if node.name == "mul":
        for term, other in (args, args[::-1]):
            if isinstance(term, Value) and (factor := scalar(other)) is not None:
                return [(term, factor)]
    if node.name == "div" and not node.kwargs.get("rounding_mode") and (divisor := scalar(args[1])):
        return [(args[0], 1 / divisor)]
    return []


def has_table(nodes: Sequence[Node]) -> bool:
    """Whether something other than a product uses a constant that could differ from token to token."""
    constants = (value for node in nodes if node.kind is not Kind.PRODUCT for value in node.inputs if not value.varying)
    return any(sum(side > 1 for side in value.shape) > 1 for value in constants)


def is_additive(node: Node) -> bool:
    return node.kind is Kind.MOVE or bool(linear_terms(node))


def _moved_from(node: Node, value: Value, at: Tensor) -> tuple[list[tuple[Value, Tensor]], Tensor | None]:
    """For each input, which of its elements arrive at `at`; and those of `at` that come from no input."""
    inputs = [one for one in dict.fromkeys(node.inputs) if carries_numbers(one)]
    starts = [1, *(1 + torch.tensor([one.numel() for one in inputs]).cumsum(0)).tolist()]
    labels = {one: numbered(one.shape, start) for one, start in zip(inputs, starts, strict=False)}
    arrived = _take(move(node, labels)[node.outputs.index(value)], at, -1).long()
    if len(inputs) == 1 and arrived.min() > 0:
        return [(inputs[0], arrived.sub_(1))], None
    origins = [
        (one, torch.where((arrived >= start) & (arrived < end), arrived - start, ABSENT))
        for one, start, end in zip(inputs, starts, starts[1:], strict=False)
    ]
    return origins, torch.where(arrived == 0, at, ABSENT)


def _take(tensor: Tensor, index: Tensor, missing: float) -> Tensor:
    if index.min() >= 0:
        return tensor.take(index)
    return torch.where(index >= 0, tensor.take(index.clamp(min=0)), missing)
