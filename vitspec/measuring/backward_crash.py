"""The line of the forward pass that makes a backward pass raise, whose own traceback shows none."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node as GraphNode
from torch.autograd.graph import saved_tensors_hooks

from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.torch_private import Operator, next_graph_number, number_in_graph, storage_id, written_by


def overwrites_at(model: ModelCase, dtype: torch.dtype, train: bool) -> Location | None:
    """The first line that writes to a tensor which autograd has kept for the backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[storage_id(tensor)] = tensor.detach()
        return kept[storage_id(tensor)]

    def notice(op: Operator, arguments: Any, _: Any) -> bool | None:
        return any(storage_id(tensor) in kept for tensor in written_by(op, arguments, {})) or None

    run = Run(model.images(model.batch).requires_grad_(), "on a batch", model.weights, dtype, train=train)
    with model.session(run) as session, saved_tensors_hooks(keep, lambda tensor: tensor):
        _, writes = session.watch(notice)
    return writes[0][1] if writes else None


def cannot_go_back_at(model: ModelCase, dtype: torch.dtype, train: bool) -> Location | None:
    """The line that has made the node of the autograd graph at which the backward pass stops."""
    started: list[int] = []
    numbers: list[tuple[int, Location | None]] = []
    run = Run(model.images(model.batch).requires_grad_(), "in the backward pass", model.weights, dtype, train=train)
    with suppress(Crash), model.session(run) as session:
        outputs, numbers = session.watch(lambda *_: next_graph_number())
        total = torch.stack([output.sum() for output in outputs.values() if output.requires_grad]).sum()
        for node in _graph(total):
            node.register_prehook(partial(lambda number, _: started.append(number), number_in_graph(node)))
        session.backward([total])
    return next((line for number, line in numbers if started and number > started[-1]), None)


def _graph(total: Tensor) -> set[GraphNode]:
    nodes, pending = set(), [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
