"""Find the operator at which two runs of a model part ways."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from vitspec.numerics import same
from vitspec.results import Location
from vitspec.tracing.graph import Node, Stack, Trace, Value, ancestors


def _moments(tensor: Tensor) -> Tensor:
    """Sum a tensor up in three numbers, which are the same for any layout of it and for any count of copies."""
    finite = tensor.double().nan_to_num(0, 0, 0)
    return torch.stack([finite.abs().mean(), finite.square().mean().sqrt(), finite.clamp(min=0).mean()])


def occurs(tensor: Tensor, among: Iterable[Tensor]) -> bool:
    """Tell whether one of `among` holds the same numbers as `tensor`, in any order."""
    moments = _moments(tensor)
    for other in among:
        if other.is_floating_point() and other.numel() == tensor.numel() and same(_moments(other), moments):
            return True
    return False


def _is_activation(value: Value) -> bool:
    return value.varying and value.is_floating_point() and value.numel() > 0


def write_only_there(node: Node, baseline: Trace) -> Location | None:
    """Return the line that has overwritten an operand of `node`, unless its result gets there in `baseline` too."""
    feeds: set[tuple[Stack, Stack, str]] = set()
    for known in baseline.nodes:
        feeds.update((earlier.stack, known.stack, known.name) for earlier in _writers(known))
    for earlier in _writers(node):
        if earlier.is_in_place and earlier.stack != node.stack and (earlier.stack, node.stack, node.name) not in feeds:
            return earlier.location
    return None


def _writers(node: Node) -> Iterator[Node]:
    """Yield the operators whose results a node takes, directly or through another view of their memory."""
    for value in node.inputs:
        if value.node and value.node.name == "overlay":
            yield from _writers(value.node)
        elif value.node:
            yield value.node


def line_only_there(value: Value, baseline: Trace, levels: int | None = 2) -> Location | None:
    """Return the last line on the way to `value` that `baseline` does not run, at most so many products before it.

    Numbers that are only moved show nothing, so two runs may part ways some lines before their numbers differ.
    """
    lines = {node.stack for node in baseline.nodes}
    steps = {(node.stack, node.name) for node in baseline.nodes}
    near = []
    for node in reversed(ancestors([value])):
        is_near = levels is None or node.output.level >= value.level - levels
        if node.output.varying and is_near and node.name not in ("to_copy", "clone"):
            near.append(node)
    unusual = [node for node in near if node.stack not in lines]
    unusual = unusual or [node for node in near if (node.stack, node.name) not in steps]
    if not unusual:
        return None
    return unusual[0].location


def departures(
    outputs: Iterable[Value], baseline: Trace, tensor_of: Callable[[Value], Tensor] = lambda value: value.tensor
) -> list[Node]:
    """List the nodes, in order, from which only tensors that `baseline` never had lead to `outputs`."""
    activations = [baseline.image]
    for node in baseline.nodes:
        activations += filter(_is_activation, node.outputs)
    known = torch.stack([_moments(value.tensor) for value in activations])
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.node is None or value.node in found or not _is_activation(value):
            continue
        moments = _moments(tensor_of(value))
        nearest = known[(known - moments).abs().amax(dim=1).argmin()]
        if not same(nearest, moments):
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.order)
