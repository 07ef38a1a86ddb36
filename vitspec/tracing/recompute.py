"""Decide which numbers a trace holds on to. The others are computed again if they are ever read.

Most of a trace's memory is in tensors that are large and cheap, such as attention weights and activations. What is
kept is about one result for each linear layer, from which any part can be run again by itself.
"""

from vitspec.tracing.graph import Kind, Node, Released, Value
from vitspec.tracing.products import flops
from vitspec.workers.memory import Tidy

LEAST_RELEASED = 2**15  # elements. Fewer are not worth computing again
_WORTH_KEEPING = 12  # a result is kept if computing it again would write this many times its own elements
_FLOPS_PER_ELEMENT = 32  # that a product does in the time that writing one element takes


class RecomputePolicy:
    """Releases the results that are cheap to compute again, and tracks what a chain of released ones would cost."""

    def __init__(self) -> None:
        self._work: dict[Value, float] = {}  # to compute each released value again, in elements written
        self._tidy = Tidy()

    def release_if_cheap(self, node: Node, is_view: bool) -> bool:
        """Release the numbers of a node's results unless they are worth keeping, and tell whether that was done.

        A view takes no memory of its own, so it is released exactly if its base was.
        """
        output = node.output
        if not output.is_floating_point():
            return False
        work = 0.0
        for value in node.inputs:
            work += self._work.get(value, 0.0)
        if not is_view:
            size = output.numel()
            if size < LEAST_RELEASED or not output.varying or node.kind is Kind.RANDOM:
                return False
            work = work + size + flops(node) / _FLOPS_PER_ELEMENT
            if work > _WORTH_KEEPING * size:
                return False
        if not work:
            return False
        for value in node.outputs:
            value.held = Released(value.shape, value.dtype)
            self._work[value] = work
        self._tidy.freed(0 if is_view else output.nbytes)
        return True
