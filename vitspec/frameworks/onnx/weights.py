"""Tell a graph's learned tensors from its computed ones, and undo what an exporter has merged or folded in them.

A file does not say which is which. A learned tensor is drawn anew for the checks. A mask, a table of sines or a pixel
mean must keep its values, since those are what is to be judged.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

import torch
from onnx import NodeProto
from onnx.helper import get_attribute_value
from torch import Tensor, nn

from vitspec.frameworks.constants import is_computed, is_whole_numbers, unrounded
from vitspec.frameworks.onnx.graph import ATTENTIONS, MOVES, PRODUCTS, Graph, Use
from vitspec.frameworks.onnx.program import Program

_PICKS = {"Slice", "Gather", "Split", "SplitToSequence", "GatherND"}
_SUMS = {"Add", "Sub", "Sum", "Concat", "Where", "ScatterND", "BiasGelu", "FastGelu"}
_HUGE = 1e4  # no trained weight is
_MASKED = -50  # below any learned bias on a logit, and above the -100 of shifted windows


@dataclass(frozen=True)
class Weight:
    tensor: Tensor  # a parameter, if it is learned
    as_stored: Callable[[Tensor], Tensor] = lambda tensor: tensor  # what the graph's node takes
    has_folded_scale: bool = False  # it is a query, and the factor that the graph does not show is taken to be in it


def take_weights(program: Program, image: str, batch: int | None) -> Iterator[tuple[str, Weight]]:
    """Out of the program's constants: a parameter for each use of a learned tensor, and a buffer for a table."""
    stored, steps = program.stored, program.steps
    # One exporter keeps the name of a tensor that it has merged with another, on an Identity.
    for step in list(steps):
        if step.node.op_type == "Identity" and step.node.input[0] in stored:
            stored[step.node.output[0]] = stored[step.node.input[0]]
            steps.remove(step)
    _merge_equal_projections(stored, Graph([step.node for step in steps], image))
    graph, constants = Graph([step.node for step in steps], image), dict(stored)
    for name, tensor in constants.items():
        if not (tensor.is_floating_point() and tensor.numel() > 1 and graph.uses[name]):
            continue
        found = [(uses, _learned(tensor, uses, graph, constants, batch)) for uses in _separate(name, tensor, graph)]
        learned = [(uses, weight) for uses, weight in found if weight]
        names = (name if number == 1 else f"{name}#{number}" for number in count(1 + (len(learned) < len(found))))
        for (uses, weight), own in zip(learned, names, strict=False):
            for number, place in uses:
                steps[number].node.input[place] = own
            yield own, weight
        if len(learned) < len(found):
            yield name, Weight(tensor.clone())
        del stored[name]


def with_equal_values(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that equal an earlier one, and are not just one number throughout."""
    names, earlier = [], dict[tuple[torch.Size, float], Tensor]()
    for name, tensor in tensors.items():
        first = earlier.setdefault((tensor.shape, float(tensor.sum(dtype=torch.float64))), tensor)
        if first is not tensor and torch.equal(first, tensor) and tensor.min() != tensor.max():
            names.append(name)
    return names


def _merge_equal_projections(stored: Mapping[str, Tensor], graph: Graph) -> None:
    """Make the nodes that multiply one value by equal weights read one tensor, as queries and keys then are one."""
    earlier: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.op_type not in PRODUCTS or len(node.input) < 2 or node.input[1] not in stored:
            continue
        names = earlier.setdefault(graph.before_moves(node.input[0]), [])
        weight = stored[node.input[1]]
        equal = [name for name in names if stored[name].dtype == weight.dtype and torch.equal(stored[name], weight)]
        if equal and weight.min() != weight.max():
            node.input[1] = equal[0]
        else:
            names.append(node.input[1])


def _separate(name: str, tensor: Tensor, graph: Graph) -> list[list[Use]]:
    """The uses of a tensor, in groups that each get a tensor of their own.

    Exporters merge equal tensors, such as all biases that are zero. Nodes that pick from one tensor do share it, and so
    do products that apply it to the same value, unless it is one number throughout.
    """
    picks: list[Use] = []
    groups: dict[Use | str, list[Use]] = {}
    for use in graph.uses[name]:
        ends = [(graph.nodes[number], place) for number, place in graph.ends(use)]
        is_projection = len(ends) == 1 and ends[0][0].op_type in PRODUCTS and ends[0][1] == 1
        if graph.nodes[use[0]].op_type in _PICKS:
            picks.append(use)
        elif is_projection and tensor.min() != tensor.max():
            groups.setdefault(graph.before_moves(ends[0][0].input[0]), []).append(use)
        else:
            groups[use] = [use]
    return [picks, *groups.values()] if picks else list(groups.values())


def _learned(
    tensor: Tensor, uses: list[Use], graph: Graph, constants: Mapping[str, Tensor], batch: int | None
) -> Weight | None:
    ends = [(graph.nodes[number], place) for use in uses for number, place in graph.ends(use)]
    if not ends or is_whole_numbers(tensor):
        return None
    if all(_adds_to_logits(node, place, graph) for node, place in ends):
        return _relative_bias(tensor)
    # At a fixed batch, a class token is stored once for each image.
    is_repeated = tensor.ndim > 2 and 1 < len(tensor) == batch and bool((tensor == tensor[:1]).all())
    single = tensor[:1] if is_repeated else tensor
    if not single.abs().max() < _HUGE or not all(_takes_a_weight(*end, single, graph) for end in ends):
        return None
    factor = _folded_scale(single, *uses[0], graph, constants)
    if factor != 1:
        unscaled = nn.Parameter(single / factor)
        return Weight(unscaled, lambda query: (query * factor).expand(tensor.shape), has_folded_scale=True)
    weight = nn.Parameter(single.clone())
    return Weight(weight, lambda one: one.expand(tensor.shape)) if is_repeated else Weight(weight)


def _adds_to_logits(node: NodeProto, place: int, graph: Graph) -> bool:
    if node.op_type in ATTENTIONS:
        return place == (5 if node.domain == "com.microsoft" else 3)
    # A softmax over classes, which follows a linear layer's bias, goes on to no product.
    return node.op_type == "Add" and graph.way_to_softmax(node) is not None and not _follows_a_layer(node, graph)


def _follows_a_layer(node: NodeProto, graph: Graph) -> bool:
    makers = (graph.makers[name] for name in node.input if name in graph.makers)
    return any(one.op_type in PRODUCTS and one.input[1] not in graph.varying for one in makers)


def _takes_a_weight(node: NodeProto, place: int, tensor: Tensor, graph: Graph) -> bool:
    kind, is_table = node.op_type, sum(side > 1 for side in tensor.shape) > 1
    if kind in PRODUCTS or kind in ATTENTIONS:
        return True
    if kind.endswith("Normalization"):
        return place < 3 or kind != "BatchNormalization"
    if node.output[0] not in graph.projected:
        return False  # the pixels' mean and deviation, or angles
    if kind == "Mul":
        return not is_table  # which is one of rotary angles
    return kind in _SUMS and not (is_table and is_computed(tensor))


def _relative_bias(tensor: Tensor) -> Weight | None:
    """A bias that was looked up for each pair of tokens, as a table again. Equal entries show its index."""
    seen = tensor > _MASKED
    if tensor.ndim > 2 and tensor.shape[-3] > 1 and not tensor.any():  # as constructed, which hides the index
        return Weight(nn.Parameter(tensor.clone()))
    if not seen.any() or tensor[seen].min() == tensor[seen].max():
        return None  # a mask alone
    if seen.all() and tensor.max() == 0 and len(tensor.unique()) == 2:
        return None  # a mask too, though a weak one
    if tensor.ndim < 3 or tensor.shape[-1] != tensor.shape[-2]:  # it is yet to be looked up
        return Weight(nn.Parameter(tensor.clone())) if seen.all() else None
    by_head = tensor.movedim(-3, -1)
    is_seen = seen.movedim(-3, -1).all(-1)
    table, inverse = by_head[is_seen].unique(dim=0, return_inverse=True)
    index = torch.zeros(is_seen.shape, dtype=torch.int64).masked_scatter(is_seen, inverse)
    mask = tensor - table[index].movedim(-1, -3)

    def looked_up(values: Tensor) -> Tensor:
        bias = values[index].movedim(-1, -3)
        return bias if seen.all() else bias + mask.to(values.dtype)

    return Weight(nn.Parameter(table), looked_up)


def _folded_scale(query: Tensor, number: int, place: int, graph: Graph, constants: Mapping[str, Tensor]) -> float:
    """The part of d**-0.5 that the graph does not show around a stored query. Any factor can be folded into one."""
    node = graph.nodes[number]
    after = graph.way_to_softmax(node)
    if node.op_type not in ("MatMul", "FusedMatMul") or place != 0 or after is None:
        return 1
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    head_size = query.shape[-1]
    if attributes.get("transA"):
        head_size = query.shape[0 if attributes.get("transBatchA") else -2]
    before, keys = [], graph.makers.get(node.input[1])
    while keys and (keys.op_type in MOVES or keys.op_type in ("Mul", "Div")):
        before.append(keys)
        keys = next((graph.makers.get(name) for name in keys.input if name in graph.varying), None)
    shown = unrounded(attributes.get("alpha", 1.0), torch.float32)
    for scaling in (one for one in (*before, *after) if one.op_type in ("Mul", "Div")):
        for other in (name for name in scaling.input if name not in graph.varying):
            if other not in constants:
                return 1  # it is computed in the graph, so nothing was folded
            if constants[other].numel() == 1:
                value = unrounded(constants[other].item(), constants[other].dtype)
                shown *= value if scaling.op_type == "Mul" else 1 / value
    return head_size**-0.5 / shown if shown else 1
