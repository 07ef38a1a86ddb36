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
from vitspec.frameworks.arrays import has_equal_rows
from vitspec.frameworks.onnx.dataflow import ATTENTIONS, CONVOLUTIONS, PRODUCTS, SKIP_NORMS, Dataflow
from vitspec.frameworks.program import Edits
from vitspec.tolerances import TOLERANCE

_SUMS = {"Add", "Sub", "Sum"}
_SWAPS = 4  # of one patch with those that look like it. In windows, only some of them are its neighbours
_ROUNDING = 1e-12  # of the largest output, in float64. A patch among thousands moves it by far more


def faulty_as_held(
    learned: Mapping[str, Tensor], flow: Dataflow, run: Callable[[list[str], Edits], list[Tensor]], batch: int
) -> list[str]:
    """Return the names of the `learned` tensors that hide the image, or the places of its patches.

    `run` gives the graph's outputs in float64, on weights that are drawn but for those whose names it is given.
    """
    embedding = _embedding_nodes(flow)
    hiding = []
    tables = []
    for name, tensor in learned.items():
        if not tensor.any() and _multiplies(name, embedding, flow):
            hiding.append(name)
        if _may_give_positions(name, tensor, flow) and _repeats_itself(tensor):
            tables.append(name)
    projections = [node for node in embedding if node.op_type in PRODUCTS]
    if tables and projections and _confuses_patches(projections[-1], partial(run, tables), batch):
        return hiding + tables
    return hiding


def _embedding_nodes(flow: Dataflow) -> list[NodeProto]:
    """Return the nodes before the first attention through which all that is known of the image must pass."""
    nodes = []
    last_reader = _last_reader(flow.image, flow)  # of any value so far that depends on the image
    for number, node in enumerate(flow.nodes):
        if node.output[0] not in flow.varying:
            continue
        varying_operands = [name for name in node.input[:2] if name in flow.varying]
        multiplies_two_values = node.op_type in PRODUCTS and len(varying_operands) == 2
        if node.op_type in ATTENTIONS or node.op_type == "Softmax" or multiplies_two_values:
            break
        if last_reader <= number:  # nothing goes around this node
            nodes.append(node)
        for name in filter(None, node.output):
            last_reader = max(last_reader, _last_reader(name, flow))
    return nodes


def _last_reader(name: str, flow: Dataflow) -> int:
    return max((use.number for use in flow.uses[name]), default=0)


def _multiplies(name: str, nodes: list[NodeProto], flow: Dataflow) -> bool:
    """Return whether a tensor is the kernel or the gain of one of these nodes."""
    for node, position in flow.destinations(flow.uses[name]):
        if node.op_type in PRODUCTS or node.op_type == "Mul":
            is_factor = position < 2
        elif node.op_type in SKIP_NORMS:
            is_factor = position == 2
        else:
            is_factor = node.op_type.endswith("Normalization") and position == 1
        if is_factor and node in nodes:
            return True
    return False


def _may_give_positions(name: str, tensor: Tensor, flow: Dataflow) -> bool:
    """Return whether a tensor is a table that is looked up, or added to the tokens or the logits, or a gate on one."""
    has_rows = tensor.numel() > tensor.shape[-1]
    for use in flow.uses[name]:
        user = flow.nodes[use.number]
        is_looked_up = user.op_type == "Gather"
        is_gate = user.op_type == "Mul" and user.output[0] not in flow.varying
        for node, position in flow.destinations([use]):
            if is_looked_up or (_is_added(node, position) and (is_gate or has_rows)):
                return True
    return False


def _is_added(node: NodeProto, position: int) -> bool:
    if node.op_type in SKIP_NORMS:
        return position < 2
    if node.op_type in ATTENTIONS:
        return position > 2
    return node.op_type in _SUMS


def _repeats_itself(table: Tensor) -> bool:
    """Return whether two rows are as good as equal, with the features first or last. Else it is as good as drawn."""
    numbers = (table.double().squeeze() / TOLERANCE).round()
    if_features_first = numbers.reshape(len(numbers), -1).T
    if_features_last = numbers.reshape(-1, numbers.shape[-1])
    return has_equal_rows(if_features_first) or has_equal_rows(if_features_last)


def _confuses_patches(projection: NodeProto, run: Callable[[Edits], list[Tensor]], batch: int) -> bool:
    """Return whether two of the tokens that `projection` gives can change places, and only reorder the outputs.

    If all tokens are made equal, two such places get the same gradient. That finds them in one backward pass, and a
    swap on a real image then confirms it.
    """
    feature_axis = 1 if projection.op_type in CONVOLUTIONS else -1

    def outputs_with(change: Callable[[Tensor], Tensor]) -> Tensor:
        """Return all the outputs' numbers in ascending order, when the tokens [count, features] are changed so."""

        def edit(tokens: Tensor) -> Tensor:
            features_last = tokens.movedim(feature_axis, -1)
            changed = change(features_last.reshape(-1, features_last.shape[-1]))
            return changed.reshape(features_last.shape).movedim(-1, feature_axis)

        outputs = run({projection.output[0]: edit})
        return torch.cat([output.double().flatten() for output in outputs]).sort().values

    equal_tokens: list[Tensor] = []

    def made_equal(tokens: Tensor) -> Tensor:
        token = proof.noise(tokens.shape[1:], 0).double()
        equal_tokens.append(token.repeat(len(tokens), 1).requires_grad_())
        return equal_tokens[0]

    total = outputs_with(made_equal).sin().sum()
    if not total.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(total, equal_tokens, materialize_grads=True)
    gradient = gradient[: len(gradient) // batch]  # of the first image
    marks = gradient @ proof.noise(gradient.shape[1:], 1).double()  # one number for each token's gradient
    is_alike = (marks[:, None] - marks).abs() <= _ROUNDING * marks.abs().max()
    twins = is_alike.triu(1).nonzero()
    if not len(twins):
        return False
    with torch.no_grad():
        plain = outputs_with(lambda tokens: tokens)
        for pair in twins[:_SWAPS]:
            swapped = outputs_with(partial(_swapped, pair))
            if (swapped - plain).abs().max() <= _ROUNDING * plain.abs().max():
                return True
    return False


def _swapped(pair: Tensor, tokens: Tensor) -> Tensor:
    return tokens.index_copy(0, pair, tokens[pair.flip(0)])
