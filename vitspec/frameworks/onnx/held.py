"""Find the tensors that look learned, and whose values in the file break a clause that drawn ones would keep.

A file is not trained further, so a position table of zeros gives it no positions. Such a tensor keeps its values while
the others are drawn, and the clauses then find the fault as they would in a frozen table.

Zeros alone do not tell. A fresh model has them in its biases, its class token and its head, and may have them in one
kind of positions while another kind tells its patches apart. So the graph is asked what it can see with them.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from onnx import NodeProto
from torch import Tensor

from vitspec.frameworks import proof
from vitspec.frameworks.onnx.graph import ATTENTIONS, CONVOLUTIONS, PRODUCTS, SKIP_NORMS, Graph
from vitspec.frameworks.onnx.program import Edits
from vitspec.results import TOLERANCE

_SUMS = {"Add", "Sub", "Sum"}
_SWAPS = 4  # of one patch with those that look like it. In windows, only some of them are its neighbours
_ROUNDING = 1e-12  # of the largest output, in float64. A patch among thousands moves it by far more


Run = Callable[[list[str], Edits], list[Tensor]]  # the outputs in float64, on drawn weights but for those named


def faulty_as_held(learned: Mapping[str, Tensor], graph: Graph, run: Run, batch: int) -> list[str]:
    """The names of the `learned` tensors that hide the image, or the places of its patches."""
    embedding = _embedding(graph)
    hiding = [name for name, tensor in learned.items() if not tensor.any() and _multiplies(name, embedding, graph)]
    projections = [node for node in embedding if node.op_type in PRODUCTS]
    tables = [name for name in learned if _may_give_positions(name, learned[name], graph)]
    tables = [name for name in tables if _repeats_itself(learned[name])]
    if tables and projections and _confuses_patches(projections[-1], partial(run, tables), batch):
        return hiding + tables
    return hiding


def _embedding(graph: Graph) -> list[NodeProto]:
    """The nodes before the first attention through which all that is known of the image must pass."""
    nodes, last_read = [], max((number for number, _ in graph.uses[graph.image]), default=0)
    for number, node in enumerate(graph.nodes):
        if node.output[0] not in graph.varying:
            continue
        operands = [name for name in node.input[:2] if name in graph.varying]
        if node.op_type in (*ATTENTIONS, "Softmax") or (node.op_type in PRODUCTS and len(operands) == 2):
            break
        if last_read <= number:
            nodes.append(node)
        for name in filter(None, node.output):
            last_read = max([last_read, *(reader for reader, _ in graph.uses[name])])
    return nodes


def _multiplies(name: str, nodes: list[NodeProto], graph: Graph) -> bool:
    """Whether the tensor is the kernel or the gain of one of these nodes."""
    for use in graph.uses[name]:
        for number, place in graph.ends(use):
            node = graph.nodes[number]
            if node.op_type in PRODUCTS or node.op_type == "Mul":
                is_factor = place < 2
            else:
                is_factor = node.op_type.endswith("Normalization") and place == (2 if node.op_type in SKIP_NORMS else 1)
            if is_factor and node in nodes:
                return True
    return False


def _may_give_positions(name: str, tensor: Tensor, graph: Graph) -> bool:
    """Whether it is a table that is looked up, or added to the tokens or the logits, or a gate on such a table."""
    for use in graph.uses[name]:
        user = graph.nodes[use[0]]
        is_looked_up = user.op_type == "Gather"
        is_gate = user.op_type == "Mul" and user.output[0] not in graph.varying
        for number, place in graph.ends(use):
            kind = graph.nodes[number].op_type
            is_added = kind in _SUMS or (kind in SKIP_NORMS and place < 2) or (kind in ATTENTIONS and place > 2)
            if is_looked_up or (is_added and (is_gate or tensor.numel() > tensor.shape[-1])):
                return True
    return False


def _repeats_itself(table: Tensor) -> bool:
    """Whether two of its rows are as good as equal, with the features first or last. Else it is as good as drawn."""
    numbers = (table.double().squeeze() / TOLERANCE).round()
    layouts = [numbers.reshape(len(numbers), -1).T, numbers.reshape(-1, numbers.shape[-1])]
    return any(len(rows.unique(dim=0)) < len(rows) for rows in layouts)


def _confuses_patches(projection: NodeProto, run: Callable[[Edits], list[Tensor]], batch: int) -> bool:
    """Whether two of the tokens that `projection` gives can change places, and only reorder the outputs.

    If all tokens are made equal, two such places get the same gradient. That finds them in one backward pass, and a
    swap on a real image then confirms it.
    """
    axis = 1 if projection.op_type in CONVOLUTIONS else -1

    def outputs_with(change: Callable[[Tensor], Tensor]) -> Tensor:
        """All the outputs' numbers in ascending order, when the tokens [count, features] are changed so."""

        def edit(tokens: Tensor) -> Tensor:
            rows = tokens.movedim(axis, -1)
            return change(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape).movedim(-1, axis)

        return torch.cat([output.double().flatten() for output in run({projection.output[0]: edit})]).sort().values

    equal_tokens: list[Tensor] = []

    def made_equal(rows: Tensor) -> Tensor:
        equal_tokens.append(proof.noise(rows.shape[1:], 0).double().repeat(len(rows), 1).requires_grad_())
        return equal_tokens[0]

    total = outputs_with(made_equal).sin().sum()
    if not total.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(total, equal_tokens, materialize_grads=True)
    gradient = gradient[: len(gradient) // batch]
    marks = gradient @ proof.noise(gradient.shape[1:], 1).double()
    twins = ((marks[:, None] - marks).abs() <= _ROUNDING * marks.abs().max()).triu(1).nonzero()
    if not len(twins):
        return False
    with torch.no_grad():
        plain = outputs_with(lambda rows: rows)
        for pair in twins[:_SWAPS]:
            swapped = outputs_with(partial(_swapped, pair))
            if (swapped - plain).abs().max() <= _ROUNDING * plain.abs().max():
                return True
    return False


def _swapped(pair: Tensor, rows: Tensor) -> Tensor:
    return rows.index_copy(0, pair, rows[pair.flip(0)])
