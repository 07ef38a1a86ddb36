"""Make the trace of one image out of the trace of a batch, for a model that crashes on a single image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.graph import Node, Trace, Value, substitute
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class _Slot:
    """The first image's share of an axis that the batch is folded into, as its outer or its inner factor."""

    axis: int
    count: int
    is_outer: bool

    def narrow(self, tensor: Tensor) -> Tensor:
        split = tensor.unflatten(self.axis, (self.count, -1) if self.is_outer else (-1, self.count))
        return split.select(self.axis + (not self.is_outer), 0)

    def widen(self, tensor: Tensor) -> Tensor:
        copies = [tensor] * self.count
        return torch.stack(copies, self.axis + (not self.is_outer)).flatten(self.axis, self.axis + 1)


def first_image(trace: Trace, others: Tensor) -> Trace | None:
    """`others` are new images for the other slots. None if some value has no share that is the first image's alone."""
    varying = [trace.image, *(value for node in trace.nodes for value in node.outputs if value.varying)]
    varied = replay(varying, {trace.image: torch.cat([trace.image.tensor[:1], others])})
    slots: dict[Value, _Slot] = {}
    for value, tensor in zip(varying, varied, strict=True):
        changed = ~torch.isclose(tensor, value.tensor, rtol=1e-9, atol=1e-12, equal_nan=True)
        if changed.any():
            if (slot := _slot_of(changed, len(others) + 1)) is None:
                return None
            slots[value] = slot
    twins = {
        value: replace(value, held=slots[value].narrow(value.tensor) if value in slots else value.tensor)
        for value in varying
    }
    nodes = {node: _narrowed(node, twins, slots) if node.output.varying else node for node in trace.nodes}
    outputs = {name: twins.get(value, value) for name, value in trace.outputs.items()}
    unregistered = [nodes[node] for node in trace.unregistered]
    return replace(
        trace, image=twins[trace.image], nodes=list(nodes.values()), outputs=outputs, unregistered=unregistered
    )


def _slot_of(changed: Tensor, count: int) -> _Slot | None:
    axes = (axis for axis, length in enumerate(changed.shape) if length % count == 0)
    slots = (_Slot(axis, count, is_outer) for axis in axes for is_outer in (True, False))
    return next((slot for slot in slots if not slot.narrow(changed).any()), None)


def _narrowed(node: Node, twins: dict[Value, Value], slots: dict[Value, _Slot]) -> Node:
    """The same operator, run on copies of its inputs for the whole batch."""

    def each(step: Callable[[_Slot, Tensor], Tensor], recorded: Any, given: Any) -> Any:
        if isinstance(recorded, Value):
            return step(slots[recorded], given) if recorded in slots else given
        return (
            [each(step, *pair) for pair in zip(recorded, given, strict=False)]
            if isinstance(recorded, list | tuple)
            else given
        )

    def op(*args: Any, **kwargs: Any) -> Any:
        result = node.op(
            *each(_Slot.widen, node.args, args),
            **{key: each(_Slot.widen, node.kwargs[key], item) for key, item in kwargs.items()},
        )
        return each(_Slot.narrow, node.output if isinstance(result, Tensor) else node.outputs, result)

    def renamed(item: Any) -> Any:
        return substitute(item, lambda value: twins.get(value, value))

    kwargs = {key: renamed(item) for key, item in node.kwargs.items()}
    twin = replace(
        node, op=op, args=renamed(node.args), kwargs=kwargs, inputs=renamed(node.inputs), outputs=renamed(node.outputs)
    )
    for value in twin.outputs:
        value.node = twin
    return twin
