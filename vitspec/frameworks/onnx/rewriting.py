"""Graph rewriting that undoes what exporters and onnxruntime's optimiser have done to a model.

Each rewrite leaves the numbers as they are, and brings the graph back to the form that its source had.
"""

import torch

from vitspec.frameworks.arrays import is_uniform
from vitspec.frameworks.onnx.dataflow import PRODUCTS, SKIP_NORMS, Dataflow
from vitspec.frameworks.onnx.graph import OnnxGraph

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Exp", "Tanh", "Erf", "Sigmoid", "Relu", "Clip", "Cast"}


def rewrite(graph: OnnxGraph, image: str) -> None:
    """Change the graph in place. `image` is the name of the input that takes the images."""
    _put_fused_terms_back(graph, Dataflow(graph.protos, image))
    _store_identities(graph)
    _merge_equal_projections(graph, Dataflow(graph.protos, image))


def _put_fused_terms_back(graph: OnnxGraph, flow: Dataflow) -> None:
    """Put the terms that the optimiser has moved into a fused node back where the model had them.

    A bias on the skip, or an activation's factor on a whole branch, would be read as another model.
    """
    for node in graph.nodes:
        operator, inputs = node.proto.op_type, node.proto.input
        # The node has taken over a linear layer's bias, which the translation adds to its first input.
        if operator in SKIP_NORMS and _is_product(inputs[1], flow) and not _is_product(inputs[0], flow):
            inputs[0], inputs[1] = inputs[1], inputs[0]
        # The last factor of an activation such as x * (1 + tanh(...)) * 0.5 has become the next layer's alpha.
        if operator == "FusedMatMul" and _is_activation(inputs[0], flow) and inputs[1] not in flow.varying:
            node.attributes["scales_left"] = True


def _is_product(name: str, flow: Dataflow) -> bool:
    maker = flow.makers.get(flow.original_of(name))
    return maker is not None and maker.op_type in PRODUCTS


def _is_activation(name: str, flow: Dataflow) -> bool:
    """Return whether a value is the product of two functions of one value. A gate has two values."""
    maker = flow.makers.get(flow.original_of(name))
    if maker is None or maker.op_type != "Mul" or not flow.varying.issuperset(maker.input):
        return False
    return len(_elementwise_arguments(maker.output[0], flow)) == 1


def _elementwise_arguments(result: str, flow: Dataflow) -> set[str]:
    """Return the values that depend on the image, and from which `result` is computed element by element."""
    arguments = set()
    seen = {result}
    pending = [result]
    while pending:
        name = pending.pop()
        maker = flow.makers.get(name)
        if maker is None or maker.op_type not in _ELEMENTWISE:
            arguments.add(name)
        else:
            earlier = flow.varying.intersection(maker.input) - seen
            seen |= earlier
            pending += earlier
    return arguments


def _store_identities(graph: OnnxGraph) -> None:
    """Turn each Identity of a stored tensor into a stored tensor.

    That is how one exporter keeps the name of a tensor that it has merged with an equal one.
    """
    kept = []
    for node in graph.nodes:
        if node.proto.op_type == "Identity" and node.proto.input[0] in graph.stored:
            graph.stored[node.proto.output[0]] = graph.stored[node.proto.input[0]]
        else:
            kept.append(node)
    graph.nodes[:] = kept


def _merge_equal_projections(graph: OnnxGraph, flow: Dataflow) -> None:
    """Make the nodes that multiply one value by equal weights read one tensor, as queries and keys then are one."""
    weights_applied_to: dict[str, list[str]] = {}
    for node in graph.protos:
        if node.op_type not in PRODUCTS or len(node.input) < 2 or node.input[1] not in graph.stored:
            continue
        weight = graph.stored[node.input[1]]
        earlier = weights_applied_to.setdefault(flow.original_of(node.input[0]), [])
        for name in earlier:
            other = graph.stored[name]
            if other.dtype == weight.dtype and torch.equal(other, weight) and not is_uniform(weight):
                node.input[1] = name
                break
        else:
            earlier.append(node.input[1])
