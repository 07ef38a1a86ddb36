"""Find the operator at which two runs of a model part ways."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from vitspec.results import Location
from vitspec.tracing.graph import Node, Trace, Value, ancestors

AGREEMENT = 1e-10  # between float64 moments of the same numbers, summed in another order


def _moments(tensor: Tensor) -> Tensor:
    """The same for any layout of the same numbers, and for any count of copies of them."""
    finite = tensor.double().nan_to_num(0, 0, 0)
    return torch.stack([finite.abs().mean(), finite.square().mean().sqrt(), finite.clamp(min=0).mean()])


def occurs(tensor: Tensor, among: Iterable[Tensor]) -> bool:
    """Whether one of `among` holds the same numbers, in any order."""
    moments = _moments(tensor)
    alike = (one for one in among if one.is_floating_point() and one.numel() == tensor.numel())
    return any((_moments(one) - moments).abs().max() <= AGREEMENT * moments.max() for one in alike)


def _is_activation(value: Value) -> bool:
    return value.varying and value.is_floating_point() and value.numel() > 0


def path_departs_at(trace: Trace, baseline: Trace) -> Location | None:
    """The first line that gives other numbers than `baseline` has.

    Numbers that are only moved show nothing. So if `baseline` runs that line too, this gives the last line before it
    that `baseline` does not run.
    """
    parted = departures(trace.outputs.values(), baseline)
    if not parted:
        return None
    usual = {(node.stack, node.name) for node in baseline.nodes}
    earlier = [node for node in ancestors([parted[0].output]) if node.output.varying]
    own = [
        node
        for node in earlier
        if (node.stack, node.name) not in usual and node.output.level >= parted[0].output.level - 2
    ]
    return (own[-1] if own else parted[0]).location


def departures(
    outputs: Iterable[Value], baseline: Trace, tensor_of: Callable[[Value], Tensor] = lambda value: value.tensor
) -> list[Node]:
    """The nodes, in order, from which only tensors that `baseline` never had lead to `outputs`."""
    activations = [
        baseline.image,
        *(value for node in baseline.nodes for value in node.outputs if _is_activation(value)),
    ]
    known = torch.stack([_moments(value.tensor) for value in activations])
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.node is None or value.node in found or not _is_activation(value):
            continue
        moments = _moments(tensor_of(value))
        if not ((known - moments).abs().amax(dim=1) <= AGREEMENT * moments.max()).any():
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.order)
