"""Who uses each value of a graph, and which values depend on the image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnx import NodeProto

Use = tuple[int, int]  # a node, and the place among its inputs

CONVOLUTIONS = {"Conv", "FusedConv", "ConvTranspose"}
PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", *CONVOLUTIONS}
ATTENTIONS = {"Attention", "MultiHeadAttention"}
SKIP_NORMS = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}  # each adds its first two inputs
MOVES = {"Identity", "Transpose", "Reshape", "Flatten", "Cast", "Expand", "Unsqueeze", "Squeeze", "Concat", "Where"}
_SHAPE_ONLY = {"Shape", "Size"}
_STEPS_TO_SOFTMAX = 6  # a scale, a bias, a mask, and the reshapes around them


class Graph:
    def __init__(self, nodes: Sequence[NodeProto], image: str) -> None:
        self.nodes, self.image = nodes, image
        self.varying, self.projected = {image}, set[str]()
        self.makers = {name: node for node in nodes for name in node.output}
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for number, node in enumerate(nodes):
            if node.op_type in _SHAPE_ONLY:
                continue
            read = node.input[:1] if node.op_type == "CastLike" else node.input
            for place, name in enumerate(read):
                self.uses[name].append((number, place))
            if node.op_type == "If" or not self.varying.isdisjoint(read):
                self.varying.update(node.output)
                if node.op_type in PRODUCTS or not self.projected.isdisjoint(node.input):
                    self.projected.update(node.output)

    def ends(self, use: Use) -> Iterator[Use]:
        """Where what is made of a stored tensor meets the image, or becomes an angle."""
        pending, seen = [use], {use}
        while pending:
            number, place = pending.pop()
            node = self.nodes[number]
            if node.output[0] in self.varying or node.op_type in ("Sin", "Cos"):
                yield number, place
            else:
                later = {one for output in node.output for one in self.uses[output]} - seen
                seen |= later
                pending += later

    def before_moves(self, name: str) -> str:
        """The value that this one is a reshaped, transposed or cast copy of."""
        while name in self.makers and self.makers[name].op_type in MOVES - {"Concat", "Where"}:
            name = self.makers[name].input[0]
        return name

    def way_to_softmax(self, node: NodeProto, steps: int = _STEPS_TO_SOFTMAX) -> list[NodeProto] | None:
        """The nodes between this one and a softmax, if only moves, sums and factors lie there."""
        for user in (self.nodes[number] for number, _ in self.uses[node.output[0]] if steps):
            if user.op_type == "Softmax":
                return []
            passes = user.op_type in MOVES or user.op_type in ("Add", "Mul", "Div")
            if passes and (rest := self.way_to_softmax(user, steps - 1)) is not None:
                return [user, *rest]
        return None
