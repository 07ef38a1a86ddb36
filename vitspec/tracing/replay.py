"""Run part of a recorded graph again: on other numbers, or on labels that show where each element goes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value, between

Edits = Mapping[Value, Callable[[Tensor], Tensor]]


def widest(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def replay(
    targets: Sequence[Value], given: Mapping[Value, Tensor], edits: Edits | None = None, path: list[Node] | None = None
) -> list[Tensor]:
    """`targets`, had the `given` values been otherwise. Each of `edits` is applied to its value once computed."""
    path = between(given, targets) if path is None else path
    known, kept = dict(given), set(targets)
    last_use = {value: node for node in path for value in node.inputs}

    def lookup(value: Value) -> Tensor:
        return known[value] if value in known else widest(value.tensor)

    for node in path:
        for value, result in zip(node.outputs, node.run(lookup), strict=True):
            if value not in given:
                known[value] = edits[value](result) if edits and value in edits else result
        for value in node.inputs:
            if last_use[value] is node and value not in kept:
                known.pop(value, None)
    return [lookup(value) for value in targets]


def numbered(shape: Sequence[int], first: int = 1) -> Tensor:
    """Labels for each element. They are floats, which every operator takes; 0 means no label."""
    return torch.arange(first, first + torch.Size(shape).numel(), dtype=torch.float64).view(tuple(shape))


def follow(seeds: Mapping[Value, Tensor], path: Sequence[Node]) -> dict[Value, Tensor]:
    """Carry labels along `path`. Where elements meet, the larger label wins; products and reductions end them."""
    labels = dict(seeds)
    for node in path:
        if any(value in labels for value in node.inputs):
            for value, result in zip(node.outputs, _carry(node, labels), strict=False):
                labels.setdefault(value, result)
    return labels


def move(node: Node, labels: Mapping[Value, Tensor]) -> list[Tensor]:
    """What a node that only moves elements does to their labels."""

    def lookup(value: Value) -> Tensor:
        if value in labels:
            return labels[value]
        tensor = value.tensor
        return torch.zeros(tensor.shape, dtype=torch.float64) if carries_numbers(value) else tensor

    if node.name == "constant_pad_nd":
        return [node.op(lookup(node.args[0]), node.args[1], 0.0)]  # what is filled in has no label
    if node.name == "to_copy":
        return [lookup(node.args[0])]
    return node.run(lookup)


def carries_numbers(value: Value) -> bool:
    """As opposed to indices and conditions."""
    return value.tensor.is_floating_point() or value.tensor.is_complex()


def _carry(node: Node, labels: Mapping[Value, Tensor]) -> list[Tensor]:
    shape = node.output.tensor.shape
    if not carries_numbers(node.output) or node.kind is Kind.PRODUCT:
        return []
    if node.kind is Kind.MOVE:
        return move(node, labels)
    first, *others = (labels[value] for value in node.inputs if value in labels)
    if node.name == "view_as_complex":
        return [first.amax(-1)]
    if node.name == "view_as_real":
        return [first[..., None].expand(shape)]
    if node.kind is Kind.POINTWISE:
        for other in others:
            first = torch.maximum(first, other)
        return [first.expand(shape)]
    return [first.reshape(shape)] if first.numel() == shape.numel() else []  # or a reduction of one element
