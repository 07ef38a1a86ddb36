"""Which nodes of a graph use each value, and which values depend on the image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import NodeProto

CONVOLUTIONS = {"Conv", "FusedConv", "ConvTranspose"}
PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", *CONVOLUTIONS}
ATTENTIONS = {"Attention", "MultiHeadAttention"}
SKIP_NORMS = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}  # each adds its first two inputs
_COPIES = {"Identity", "Transpose", "Reshape", "Flatten", "Cast", "Expand", "Unsqueeze", "Squeeze"}  # of one input
MOVES = {*_COPIES, "Concat", "Where"}
_SHAPE_ONLY = {"Shape", "Size"}
_STEPS_TO_SOFTMAX = 6  # a scale, a bias, a mask, and the reshapes around them


class Use(NamedTuple):
    """A place where a node reads a value."""

    number: int  # of the node, in Dataflow.nodes
    position: int  # among the node's inputs


class Dataflow:
    """An index of a graph's nodes as they were when it was made. Reading only a value's shape or dtype is no use."""

    def __init__(self, nodes: Sequence[NodeProto], image: str) -> None:
        self.nodes = nodes
        self.image = image
        self.makers: dict[str, NodeProto] = {}
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self.varying = {image}  # the values that depend on the image
        self.projected: set[str] = set()  # those of them that come after a product, and so are no longer pixels
        for number, node in enumerate(nodes):
            for name in node.output:
                self.makers[name] = node
            if node.op_type in _SHAPE_ONLY:
                continue
            read = node.input[:1] if node.op_type == "CastLike" else node.input
            for position, name in enumerate(read):
                self.uses[name].append(Use(number, position))
            if node.op_type == "If" or not self.varying.isdisjoint(read):
                self.varying.update(node.output)
                if node.op_type in PRODUCTS or not self.projected.isdisjoint(node.input):
                    self.projected.update(node.output)

    def destinations(self, uses: Iterable[Use]) -> list[tuple[NodeProto, int]]:
        """Follow a stored tensor from these uses to where it meets the image, or becomes an angle.

        Each destination is a node and a position among its inputs. For a kernel that is transposed and then multiplies
        the tokens, it is the MatMul at position 1.
        """
        destinations = []
        pending = list(uses)
        seen = set(pending)
        while pending:
            use = pending.pop()
            node = self.nodes[use.number]
            if node.output[0] in self.varying or node.op_type in ("Sin", "Cos"):
                destinations.append((node, use.position))
                continue
            for output in node.output:
                later = set(self.uses[output]) - seen
                seen |= later
                pending += later
        return destinations

    def original_of(self, name: str) -> str:
        """Return the value of which this one is a reshaped, transposed or cast copy, or else this one."""
        while name in self.makers and self.makers[name].op_type in _COPIES:
            name = self.makers[name].input[0]
        return name

    def way_to_softmax(self, node: NodeProto, steps: int = _STEPS_TO_SOFTMAX) -> list[NodeProto] | None:
        """Return the nodes between this one and a softmax, if only moves, sums and factors lie there."""
        if steps == 0:
            return None
        for use in self.uses[node.output[0]]:
            user = self.nodes[use.number]
            if user.op_type == "Softmax":
                return []
            if user.op_type in MOVES or user.op_type in ("Add", "Mul", "Div"):
                rest = self.way_to_softmax(user, steps - 1)
                if rest is not None:
                    return [user, *rest]
        return None
