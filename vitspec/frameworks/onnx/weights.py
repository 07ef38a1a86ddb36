"""Tell a graph's learned tensors from its computed ones, and give each use of a learned one a tensor of its own.

A file does not say which is which. A learned tensor is drawn anew for the checks. A mask, a table of sines or a pixel
mean must keep its values, since those are what is to be judged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnx import NodeProto
from torch import Tensor

from vitspec.frameworks.constants import is_computed, is_whole_numbers

Use = tuple[int, int]  # a node, and the place among its inputs

_SHAPE_ONLY = {"Shape", "Size"}
_PICKS = {"Slice", "Gather", "Split", "SplitToSequence", "GatherND"}
_MOVES = {"Identity", "Transpose", "Reshape", "Flatten", "Cast", "Expand", "Unsqueeze", "Squeeze", "Concat", "Where"}
_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_SUMS = {"Add", "Sub", "Sum", "Concat", "Where", "ScatterND", "BiasGelu", "FastGelu"}
_STEPS_TO_SOFTMAX = 6  # a bias, a mask, and the reshapes around them
_HUGE = 1e4  # no trained weight is


class Graph:
    """Who uses each value, and which values depend on the image."""

    def __init__(self, nodes: Sequence[NodeProto], image: str) -> None:
        self.nodes, self.varying, self.projected = nodes, {image}, set[str]()
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for number, node in enumerate(nodes):
            if node.op_type in _SHAPE_ONLY:
                continue
            read = node.input[:1] if node.op_type == "CastLike" else node.input
            for place, name in enumerate(read):
                self.uses[name].append((number, place))
            if node.op_type == "If" or not self.varying.isdisjoint(read):
                self.varying.update(node.output)
                if node.op_type in _PRODUCTS or not self.projected.isdisjoint(node.input):
                    self.projected.update(node.output)

    def is_learned(self, tensor: Tensor, use: Use) -> bool:
        if not tensor.is_floating_point() or tensor.numel() < 2 or not tensor.abs().max() < _HUGE:
            return False
        is_table = sum(side > 1 for side in tensor.shape) > 1
        if is_whole_numbers(tensor):
            return False
        ends = list(self._ends(use))
        return bool(ends) and all(self._takes_a_weight(*end, tensor, is_table) for end in ends)

    def separate_uses(self, name: str) -> list[list[Use]]:
        """Exporters merge equal tensors, such as all biases that are zero. Those that pick from one share it."""
        picks = [use for use in self.uses[name] if self.nodes[use[0]].op_type in _PICKS]
        return [*([picks] if picks else []), *([use] for use in self.uses[name] if use not in picks)]

    def _ends(self, use: Use) -> Iterator[Use]:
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

    def _takes_a_weight(self, number: int, place: int, tensor: Tensor, is_table: bool) -> bool:
        node = self.nodes[number]
        kind = node.op_type
        if kind in _PRODUCTS or (kind == "Attention" and node.domain):
            return True
        if kind.endswith("Normalization"):
            return place < 3 or kind != "BatchNormalization"
        if node.output[0] not in self.projected or (kind == "Add" and self._feeds_a_softmax(node)):
            return False  # the pixels' mean and deviation; a mask, or a bias that may have one folded in
        if kind == "Mul":
            return not is_table  # which is one of rotary angles
        return kind in _SUMS and not (is_table and is_computed(tensor))

    def _feeds_a_softmax(self, node: NodeProto, steps: int = _STEPS_TO_SOFTMAX) -> bool:
        users = [self.nodes[number] for number, _ in self.uses[node.output[0]]] if steps else []
        passing = (one for one in users if one.op_type in _MOVES or one.op_type == "Add")
        return any(one.op_type == "Softmax" for one in users) or any(
            self._feeds_a_softmax(one, steps - 1) for one in passing
        )
