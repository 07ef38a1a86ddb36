"""Run part of a recorded graph again: on other numbers, or on labels that show where each element goes.

Labels are an index tensor in floats: a number for each element, with 0 for none. Sent through `x.flip(0)`, the labels
[1, 2, 3] come out as [3, 2, 1], whatever the model's spelling of that move.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value, between, run_path

Edits = Mapping[Value, Callable[[Tensor], Tensor]]


def replay(
    targets: Sequence[Value], given: Mapping[Value, Tensor], edits: Edits | None = None, path: list[Node] | None = None
) -> list[Tensor]:
    """Compute what `targets` would be, had the `given` values been otherwise.

    Each of `edits` is applied to its value once that is computed. `path` saves the search for the nodes between.
    """
    if path is None:
        path = between(given, targets)
    return run_path(path, given, targets, edits)


def first_overflow(path: list[Node], given: Mapping[Value, Tensor]) -> Node:
    """Return the first node of `path` that gives NaN or +inf, or else the last. A mask may give -inf."""
    results = replay([node.output for node in path], given, path=path)
    for node, result in zip(path, results, strict=True):
        if (result.isnan() | result.isposinf()).any():
            return node
    return path[-1]


def follow(seeds: Mapping[Value, Tensor], path: Sequence[Node]) -> dict[Value, Tensor]:
    """Carry labels along `path`. Where elements meet, the larger label wins; products and reductions end them."""
    labels = dict(seeds)
    for node in path:
        if any(value in labels for value in node.inputs):
            for value, result in zip(node.outputs, _carry(node, labels), strict=False):
                labels.setdefault(value, result)
    return labels


def move(node: Node, labels: Mapping[Value, Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
    """Run a node that only moves elements on their labels. An input that has none gets zeros of `dtype`."""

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
    """Tell whether a value holds real or complex numbers, as opposed to indices or conditions."""
    return value.is_floating_point() or value.is_complex()


def _carry(node: Node, labels: Mapping[Value, Tensor]) -> list[Tensor]:
    """Return the labels of a node's outputs, or none if its elements do not each come from one place."""
    shape = node.output.shape
    if not carries_numbers(node.output) or node.kind is Kind.PRODUCT or node.name in ("sort", "topk"):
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
    if first.numel() == shape.numel():  # a norm, a softmax, or a reduction of one element
        return [first.reshape(shape)]
    return []
