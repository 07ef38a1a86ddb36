"""Tell a graph's learned tensors from its computed ones, and undo what an exporter has merged or folded in them.

A file does not say which is which. A learned tensor is drawn anew for the checks. A mask, a table of sines or a pixel
mean must keep its values, since those are what is to be judged.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from onnx import NodeProto
from onnx.helper import get_attribute_value
from torch import Tensor, nn

from vitspec.frameworks.arrays import is_computed, is_uniform, is_whole_numbers, unrounded
from vitspec.frameworks.onnx.dataflow import ATTENTIONS, MOVES, PRODUCTS, Dataflow, Use
from vitspec.frameworks.onnx.graph import OnnxGraph

_PICKS = {"Slice", "Gather", "Split", "SplitToSequence", "GatherND"}
_SUMS = {"Add", "Sub", "Sum", "Concat", "Where", "ScatterND", "BiasGelu", "FastGelu"}
_SCALINGS = {"Mul", "Div"}
_HUGE = 1e4  # no trained weight is this large
_MASKED = -50  # below any learned bias on a logit, and above the -100 of shifted windows


@dataclass(frozen=True)
class StoredWeight:
    """A tensor as the model had it, and the way back to the form in which the file stores it."""

    tensor: Tensor  # a parameter, if it is learned
    as_stored: Callable[[Tensor], Tensor] = lambda tensor: tensor  # gives what the graph's node takes
    has_folded_scale: bool = False  # it is a query, and the factor that the graph does not show is taken to be in it


def take_weights(graph: OnnxGraph, image: str, batch: int | None) -> dict[str, StoredWeight]:
    """Take the float tensors out of `graph.stored`, so that they become inputs of the graph, and return them.

    A learned tensor gives a parameter for each of its uses, named `bias`, `bias#2` and so on, and the nodes are made to
    read those. The uses that are not learned share one buffer, which keeps the tensor's own name.
    """
    flow = Dataflow(graph.protos, image)
    constants = dict(graph.stored)
    weights = {}
    for name, tensor in constants.items():
        if not (tensor.is_floating_point() and tensor.numel() > 1 and flow.uses[name]):
            continue
        learned = []
        needs_buffer = False
        for uses in _groups_of_uses(name, tensor, flow):
            weight = _as_learned(tensor, uses, flow, constants, batch)
            if weight is None:
                needs_buffer = True
            else:
                learned.append((uses, weight))
        first_number = 2 if needs_buffer else 1
        for number, (uses, weight) in enumerate(learned, first_number):
            new_name = name if number == 1 else f"{name}#{number}"
            for use in uses:
                flow.nodes[use.number].input[use.position] = new_name
            weights[new_name] = weight
        if needs_buffer:
            weights[name] = StoredWeight(tensor.clone())
        del graph.stored[name]
    return weights


def with_equal_values(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that equal an earlier one, and are not just one number throughout."""
    names = []
    by_shape_and_sum: dict[tuple[torch.Size, float], Tensor] = {}
    for name, tensor in tensors.items():
        first = by_shape_and_sum.setdefault((tensor.shape, float(tensor.sum(dtype=torch.float64))), tensor)
        if first is not tensor and torch.equal(first, tensor) and not is_uniform(tensor):
            names.append(name)
    return names


def _groups_of_uses(name: str, tensor: Tensor, flow: Dataflow) -> list[list[Use]]:
    """Sort the uses of a tensor into groups that each get a tensor of their own.

    Exporters merge equal tensors, such as all biases that are zero. Nodes that pick from one tensor do share it, and so
    do products that apply it to the same value, unless it is one number throughout.
    """
    picks: list[Use] = []
    groups: dict[Use | str, list[Use]] = {}
    for use in flow.uses[name]:
        if flow.nodes[use.number].op_type in _PICKS:
            picks.append(use)
            continue
        projected = _value_projected_at(use, flow)
        if projected is not None and not is_uniform(tensor):
            groups.setdefault(projected, []).append(use)
        else:
            groups[use] = [use]
    if picks:
        return [picks, *groups.values()]
    return list(groups.values())


def _value_projected_at(use: Use, flow: Dataflow) -> str | None:
    """Return the value that a tensor multiplies, if this use makes it the weight of one product and nothing else."""
    destinations = flow.destinations([use])
    if len(destinations) != 1:
        return None
    node, position = destinations[0]
    if node.op_type in PRODUCTS and position == 1:
        return flow.original_of(node.input[0])
    return None


def _as_learned(
    tensor: Tensor, uses: list[Use], flow: Dataflow, constants: Mapping[str, Tensor], batch: int | None
) -> StoredWeight | None:
    """Return the parameter that a tensor stands for in these uses, or None if it does not look learned."""
    destinations = flow.destinations(uses)
    if not destinations or is_whole_numbers(tensor):
        return None
    if all(_adds_to_logits(node, position, flow) for node, position in destinations):
        return _relative_bias(tensor)

    # At a fixed batch, a class token is stored once for each image.
    is_repeated = tensor.ndim > 2 and 1 < len(tensor) == batch and bool((tensor == tensor[:1]).all())
    single = tensor[:1] if is_repeated else tensor
    if not single.abs().max() < _HUGE:
        return None
    for node, position in destinations:
        if not _takes_a_weight(node, position, single, flow):
            return None

    factor = _folded_scale(single, uses[0], flow, constants)
    if factor != 1:
        unscaled = nn.Parameter(single / factor)
        return StoredWeight(unscaled, lambda query: (query * factor).expand(tensor.shape), has_folded_scale=True)
    if is_repeated:
        return StoredWeight(nn.Parameter(single.clone()), lambda token: token.expand(tensor.shape))
    return StoredWeight(nn.Parameter(single.clone()))


def _adds_to_logits(node: NodeProto, position: int, flow: Dataflow) -> bool:
    """Return whether this input of a node is a bias or a mask on an attention's logits."""
    if node.op_type in ATTENTIONS:
        position_of_bias = 5 if node.domain == "com.microsoft" else 3
        return position == position_of_bias
    if node.op_type != "Add" or flow.way_to_softmax(node) is None:
        return False
    # What follows a linear layer is that layer's bias, as before a softmax over classes.
    for name in node.input:
        maker = flow.makers.get(name)
        if maker is not None and maker.op_type in PRODUCTS and maker.input[1] not in flow.varying:
            return False
    return True


def _takes_a_weight(node: NodeProto, position: int, tensor: Tensor, flow: Dataflow) -> bool:
    """Return whether a tensor like this is learned, when it is this input of a node."""
    operator = node.op_type
    if operator in PRODUCTS or operator in ATTENTIONS:
        return True
    if operator == "BatchNormalization":
        return position < 3  # its running statistics follow
    if operator.endswith("Normalization"):
        return True
    if node.output[0] not in flow.projected:
        return False  # the pixels' mean and deviation, or angles
    is_table = len([side for side in tensor.shape if side > 1]) > 1
    if operator == "Mul":
        return not is_table  # which is one of rotary angles
    return operator in _SUMS and not (is_table and is_computed(tensor))


def _relative_bias(tensor: Tensor) -> StoredWeight | None:
    """Turn a bias on the logits into the table that it was looked up from. Return None for a mask.

    An exporter expands `table[index]` to [..., heads, tokens, tokens], and may add a mask. Pairs of tokens with equal
    entries in every head shared a row of the table, which shows the index. For one head,

        [[a, b],    gives the table [a, b, c] and the index [[0, 1],
         [c, a]]                                             [2, 0]]

    So a table that is drawn anew still gives equal biases to equal offsets.
    """
    unmasked = tensor > _MASKED
    if tensor.ndim > 2 and tensor.shape[-3] > 1 and not tensor.any():  # as constructed, which hides the index
        return StoredWeight(nn.Parameter(tensor.clone()))
    if not unmasked.any() or is_uniform(tensor[unmasked]):
        return None  # a mask alone
    if unmasked.all() and tensor.max() == 0 and len(tensor.unique()) == 2:
        return None  # a mask too, though a weak one
    if tensor.ndim < 3 or tensor.shape[-1] != tensor.shape[-2]:  # it is yet to be looked up
        if unmasked.all():
            return StoredWeight(nn.Parameter(tensor.clone()))
        return None

    by_pair = tensor.movedim(-3, -1)
    is_unmasked_pair = unmasked.movedim(-3, -1).all(-1)
    table, rows = by_pair[is_unmasked_pair].unique(dim=0, return_inverse=True)
    index = torch.zeros(is_unmasked_pair.shape, dtype=torch.int64).masked_scatter(is_unmasked_pair, rows)
    mask = tensor - table[index].movedim(-1, -3)

    def looked_up(values: Tensor) -> Tensor:
        bias = values[index].movedim(-1, -3)
        if unmasked.all():
            return bias
        return bias + mask.to(values.dtype)

    return StoredWeight(nn.Parameter(table), looked_up)


def _folded_scale(query: Tensor, use: Use, flow: Dataflow, constants: Mapping[str, Tensor]) -> float:
    """Return the part of d**-0.5 that the graph does not show around a stored query, or 1 for any other tensor.

    The query of an attention pool does not depend on the image, so an exporter projects and scales it beforehand. If
    d is 16 and the graph shows a factor of 0.5 on the keys, the other 0.5 is taken to be in the query. That is only an
    assumption, since any factor can be folded into one.
    """
    node = flow.nodes[use.number]
    after = flow.way_to_softmax(node)
    if node.op_type not in ("MatMul", "FusedMatMul") or use.position != 0 or after is None:
        return 1.0
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    if not attributes.get("transA"):
        head_size = query.shape[-1]
    elif attributes.get("transBatchA"):
        head_size = query.shape[0]
    else:
        head_size = query.shape[-2]

    shown = unrounded(attributes.get("alpha", 1.0), torch.float32)
    for scaling in (*_moves_and_scalings_before(node.input[1], flow), *after):
        if scaling.op_type not in _SCALINGS:
            continue
        for name in scaling.input:
            if name in flow.varying:
                continue
            if name not in constants:
                return 1.0  # it is computed in the graph, so nothing was folded
            if constants[name].numel() == 1:
                value = unrounded(float(constants[name].item()), constants[name].dtype)
                shown *= value if scaling.op_type == "Mul" else 1 / value
    if not shown:
        return 1.0
    return head_size**-0.5 / shown


def _moves_and_scalings_before(name: str, flow: Dataflow) -> list[NodeProto]:
    """Return the unbroken chain of such nodes that leads to a value, from the last to the first."""
    chain = []
    node = flow.makers.get(name)
    while node is not None and (node.op_type in MOVES or node.op_type in _SCALINGS):
        chain.append(node)
        varying = [operand for operand in node.input if operand in flow.varying]
        if not varying:
            break
        node = flow.makers.get(varying[0])
    return chain
