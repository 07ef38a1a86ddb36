"""Put the terms that onnxruntime's optimiser has moved into a fused node back where the model had them.

Either place gives the same numbers. But a bias on the skip, or an activation's factor on a whole branch, would be read
as another model.
"""

from vitspec.frameworks.onnx.graph import PRODUCTS, SKIP_NORMS, Graph
from vitspec.frameworks.onnx.program import Program

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Exp", "Tanh", "Erf", "Sigmoid", "Relu", "Clip", "Cast"}


def put_terms_back(program: Program, graph: Graph) -> None:
    """Change the program's fused steps in place."""

    def is_product(name: str) -> bool:
        maker = graph.makers.get(graph.before_moves(name))
        return maker is not None and maker.op_type in PRODUCTS

    def is_activated(name: str) -> bool:
        """Whether it is a product of two functions of one value. A gate has two values."""
        maker = graph.makers.get(graph.before_moves(name))
        if maker is None or maker.op_type != "Mul" or not graph.varying.issuperset(maker.input):
            return False
        return len(_arguments(maker.output[0], graph)) == 1

    for step in program.steps:
        node = step.node
        # The node has taken over a linear layer's bias, which the translation adds to its first input.
        if node.op_type in SKIP_NORMS and is_product(node.input[1]) and not is_product(node.input[0]):
            node.input[0], node.input[1] = node.input[1], node.input[0]
        # The last factor of an activation such as x * (1 + tanh(...)) * 0.5 has become the next layer's alpha.
        if node.op_type == "FusedMatMul" and is_activated(node.input[0]) and node.input[1] not in graph.varying:
            step.attributes["scales_left"] = True


def _arguments(name: str, graph: Graph) -> set[str]:
    """The values that depend on the image, from which this one is computed element by element."""
    arguments, seen, pending = set(), {name}, [name]
    while pending:
        maker = graph.makers.get(name := pending.pop())
        if maker is None or maker.op_type not in _ELEMENTWISE:
            arguments.add(name)
        else:
            earlier = graph.varying.intersection(maker.input) - seen
            seen |= earlier
            pending += earlier
    return arguments
