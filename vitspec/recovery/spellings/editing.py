"""Make nodes, and put them into a trace."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Trace, Value, widest
from vitspec.tracing.replay import carries_numbers


@dataclass(frozen=True, eq=False)
class Gather:
    """Takes elements of some tensors, which are laid end to end."""

    index: Tensor

    def __call__(self, *tensors: Tensor) -> Tensor:
        return torch.cat([one.reshape(-1) for one in tensors]).take(self.index)


def recorded(value: Value) -> Tensor:
    return widest(value.tensor)


def varying_inputs(node: Node) -> list[Value]:
    return [value for value in dict.fromkeys(node.inputs) if value.varying]


def is_fixed_move(node: Node) -> bool:
    """Whether it moves numbers, to places that do not depend on the image."""
    return node.kind is Kind.MOVE and all(map(carries_numbers, (*varying_inputs(node), *node.outputs)))


def make_node(like: Node, op: Callable[..., Any], name: str, kind: Kind, *args: Any, **kwargs: Any) -> Node:
    """A node at the line of `like`. It is run, but is no part of the trace before `settle`."""
    items = (one for arg in (*args, *kwargs.values()) for one in (arg if isinstance(arg, list | tuple) else [arg]))
    inputs = [item for item in items if isinstance(item, Value)]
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
    for node in nodes:
        for value, tensor in zip(node.outputs, node.run(recorded), strict=True):
            value.held = tensor


def _inherit(node: Node) -> None:
    inputs = node.inputs
    varying = any(one.varying for one in inputs)
    stored, learned = any(one.stored for one in inputs), any(one.learned for one in inputs)
    is_random = node.kind is Kind.RANDOM or any(one.random for one in inputs)
    level = max((one.level for one in inputs), default=0) + (varying and node.kind is Kind.PRODUCT)
    for value in node.outputs:
        value.varying, value.stored, value.learned = varying, stored, learned
        value.random, value.level = is_random, level
