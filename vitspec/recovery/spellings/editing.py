"""Make nodes, and put them into a trace.

A rewrite has three steps. `make_node` builds and runs the new nodes beside the trace, where they can be compared with
the old ones and dropped. `take_over` lets one of them compute a value of the trace, and `settle` puts them in order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Trace, Value, widest
from vitspec.tracing.replay import carries_numbers


@dataclass(frozen=True, eq=False)
class Gather:
    """An operator that takes the elements at `index` from some tensors, which are laid end to end."""

    index: Tensor

    def __call__(self, *tensors: Tensor) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors]).take(self.index)


def recorded(value: Value) -> Tensor:
    """Return the numbers that a value has in the trace, in float64."""
    return widest(value.tensor)


def varying_inputs(node: Node) -> list[Value]:
    """List the distinct inputs of a node that depend on the image."""
    return [value for value in dict.fromkeys(node.inputs) if value.varying]


def is_fixed_move(node: Node) -> bool:
    """Tell whether a node moves numbers, to places that do not depend on the image."""
    return node.kind is Kind.MOVE and all(map(carries_numbers, (*varying_inputs(node), *node.outputs)))


def make_node(like: Node, op: Callable[..., Any], name: str, kind: Kind, *args: Any, **kwargs: Any) -> Node:
    """Make a node at the line of `like`, and run it. It is no part of the trace before `settle`."""
    inputs = []
    for arg in (*args, *kwargs.values()):
        items = arg if isinstance(arg, list | tuple) else [arg]
        inputs += [item for item in items if isinstance(item, Value)]
    node = Node(like.order, op, name, kind, args, kwargs, inputs, like.stack, like.module, has_graph=like.has_graph)
    node.outputs = [Value(tensor, node) for tensor in node.run(recorded)]
    _inherit(node)
    return node


def take_over(value: Value, successor: Value) -> None:
    """Let the node of `successor` compute `value`. The node that did so stays in the trace, and leads nowhere."""
    old, new = value.node, successor.node
    assert old and new
    old.outputs[old.outputs.index(value)] = replace(value)
    new.outputs[new.outputs.index(successor)] = value
    value.node = new


def settle(trace: Trace, made: Iterable[Node]) -> None:
    """Put each new node where the one that it is like stands, behind all its inputs, and number all nodes again."""
    placed: dict[Node, None] = {}
    for node in sorted([*made, *trace.nodes], key=lambda node: node.order):
        pending = [node]
        while pending:
            missing = [value.node for value in pending[-1].inputs if value.node and value.node not in placed]
            if missing:
                pending += reversed(missing)
            else:
                placed[pending.pop()] = None
    trace.nodes[:] = placed
    for order, node in enumerate(trace.nodes):
        node.order = order
        _inherit(node)


def refresh(nodes: Sequence[Node]) -> None:
    """Run these nodes again in order, and record their new results."""
    for node in nodes:
        for value, tensor in zip(node.outputs, node.run(recorded), strict=True):
            value.held = tensor


def _inherit(node: Node) -> None:
    """Work out from a node's inputs what its outputs depend on, and their level."""
    inputs = node.inputs
    varying = any(value.varying for value in inputs)
    stored = any(value.stored for value in inputs)
    learned = any(value.learned for value in inputs)
    is_random = node.kind is Kind.RANDOM or any(value.random for value in inputs)
    level = max((value.level for value in inputs), default=0)
    if varying and node.kind is Kind.PRODUCT:
        level += 1
    for output in node.outputs:
        output.varying, output.stored, output.learned = varying, stored, learned
        output.random, output.level = is_random, level
