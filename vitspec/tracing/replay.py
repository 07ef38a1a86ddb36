"""Run part of a recorded graph again: on other numbers, or on labels that show where each element goes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value, between, run_path

Edits = Mapping[Value, Callable[[Tensor], Tensor]]


def replay(
    targets: Sequence[Value], given: Mapping[Value, Tensor], edits: Edits | None = None, path: list[Node] | None = None
) -> list[Tensor]:
    """`targets`, had the `given` values been otherwise. Each of `edits` is applied to its value once computed."""
    return run_path(between(given, targets) if path is None else path, given, targets, edits)


def first_overflow(path: list[Node], given: Mapping[Value, Tensor]) -> Node:
    """The first node that gives NaN or +inf, or else the last. A mask may give -inf."""
    results = zip(path, replay([node.output for node in path], given, path=path), strict=True)
    return next((node for node, result in results if (result.isnan() | result.isposinf()).any()), path[-1])


def follow(seeds: Mapping[Value, Tensor], path: Sequence[Node]) -> dict[Value, Tensor]:
    """Carry labels along `path`. Where elements meet, the larger label wins; products and reductions end them."""
    labels = dict(seeds)
    for node in path:
        if any(value in labels for value in node.inputs):
            for value, result in zip(node.outputs, _carry(node, labels), strict=False):
                labels.setdefault(value, result)
    return labels


def move(node: Node, labels: Mapping[Value, Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
    """What a node that only moves elements does to their labels."""

    def lookup(value: Value) -> Tensor:
        if value in labels:
            return labels[value]
        return torch.zeros(value.shape, dtype=dtype) if carries_numbers(value) else value.tensor

    if node.name == "constant_pad_nd":
        return [node.op(lookup(node.args[0]), node.args[1], 0.0)]  # what is filled in has no label
    if node.name == "to_copy":
        return [lookup(node.args[0])]
    return node.run(lookup)


def carries_numbers(value: Value) -> bool:
    """As opposed to indices and conditions."""
    return value.is_floating_point() or value.is_complex()


def _carry(node: Node, labels: Mapping[Value, Tensor]) -> list[Tensor]:
    shape = node.output.shape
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
