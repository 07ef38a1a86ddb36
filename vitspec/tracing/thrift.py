"""Decide which numbers a trace holds on to. The others are computed again if they are ever read.

Most of a trace's memory is in tensors that are large and cheap, such as attention weights and activations. What is
kept is about one result for each linear layer, from which any part can be run again by itself.
"""

import torch

from vitspec.tracing.graph import Kind, Node, Released, Value
from vitspec.tracing.products import flops
from vitspec.workers.memory import Tidy

LEAST_RELEASED = 2**15  # elements. Fewer are not worth computing again
_WORTH_KEEPING = 12  # elements that would be written again, for each of its own
_FLOPS_PER_ELEMENT = 32  # that a product does in the time that writing one element takes


class Thrift:
    def __init__(self) -> None:
        self._work: dict[Value, float] = {}  # to compute each released value again, in elements written
        self._tidy = Tidy()

    def releases(self, node: Node, is_view: bool) -> bool:
        """Let go of the node's results, unless they are dear. A view takes no memory, and goes with its base."""
        earlier, size = sum(self._work.get(value, 0) for value in node.inputs), node.output.numel()
        if is_view:
            work = earlier
        elif size < LEAST_RELEASED or not node.output.varying or node.kind is Kind.RANDOM:
            return False
        else:
            work = earlier + size + flops(node) / _FLOPS_PER_ELEMENT
        if not work or node.output.dtype is not torch.float64 or (work > _WORTH_KEEPING * size and not is_view):
            return False
        for value in node.outputs:
            value.held, self._work[value] = Released(value.shape, value.dtype), work
        self._tidy.freed(0 if is_view else node.output.nbytes)
        return True
