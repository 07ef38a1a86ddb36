"""Make the trace of one image out of the trace of a batch, for a model that crashes on a single image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitspec.tolerances import TOLERANCE, UNMOVED
from vitspec.tracing.graph import Node, Trace, Value, substitute
from vitspec.tracing.replay import replay


@dataclass(frozen=True)
class _BatchAxis:
    """The axis that a batch is folded into: as its outer factor in [B * N, D], or as its inner one in [N * B, D]."""

    axis: int
    count: int  # of images
    is_outer: bool

    @property
    def unfolded(self) -> int:
        """Return the place of the batch's own axis, once the two factors are apart."""
        return self.axis if self.is_outer else self.axis + 1

    def narrow(self, tensor: Tensor) -> Tensor:
        """Take the first image's share out of a tensor of the whole batch."""
        factors = (self.count, -1) if self.is_outer else (-1, self.count)
        return tensor.unflatten(self.axis, factors).select(self.unfolded, 0)

    def widen(self, tensor: Tensor) -> Tensor:
        """Make a tensor of the whole batch out of copies of one image's share."""
        return torch.stack([tensor] * self.count, self.unfolded).flatten(self.axis, self.axis + 1)


def first_image(trace: Trace, others: Tensor) -> Trace | None:
    """Cut the trace of a batch down to its first image. Return None if some value has no share of that image alone.

    The trace is replayed with `others` in place of all the images but the first. What stays the same in each value
    is the first image's share.
    """
    varying = [trace.image]
    for node in trace.nodes:
        varying += [value for value in node.outputs if value.varying]
    replayed = replay(varying, {trace.image: torch.cat([trace.image.tensor[:1], others])})
    axes: dict[Value, _BatchAxis] = {}
    twins: dict[Value, Value] = {}
    for value, tensor in zip(varying, replayed, strict=True):
        recorded = value.tensor
        changed = ~torch.isclose(tensor, recorded, rtol=TOLERANCE, atol=UNMOVED, equal_nan=True)
        if changed.any():
            axis = _find_batch_axis(changed, len(others) + 1)
            if axis is None:
                return None
            axes[value] = axis
            recorded = axis.narrow(recorded)
        twins[value] = replace(value, held=recorded)

    nodes = {}
    for node in trace.nodes:
        nodes[node] = _narrowed(node, twins, axes) if node.output.varying else node
    return replace(
        trace,
        image=twins[trace.image],
        nodes=list(nodes.values()),
        outputs={name: twins.get(value, value) for name, value in trace.outputs.items()},
        unregistered=[nodes[node] for node in trace.unregistered],
    )


def _find_batch_axis(changed: Tensor, count: int) -> _BatchAxis | None:
    """Find an axis along which the first of `count` images has a share in which nothing has `changed`."""
    for axis, length in enumerate(changed.shape):
        if length % count:
            continue
        for is_outer in (True, False):
            candidate = _BatchAxis(axis, count, is_outer)
            if not candidate.narrow(changed).any():
                return candidate
    return None


def _narrowed(node: Node, twins: dict[Value, Value], axes: dict[Value, _BatchAxis]) -> Node:
    """Return a node for one image, which runs the recorded operator on a whole batch of copies of it."""

    def each(step: Callable[[_BatchAxis, Tensor], Tensor], recorded: Any, given: Any) -> Any:
        if isinstance(recorded, Value):
            return step(axes[recorded], given) if recorded in axes else given
        if isinstance(recorded, list | tuple):
            return [each(step, *pair) for pair in zip(recorded, given, strict=False)]
        return given

    def op(*args: Any, **kwargs: Any) -> Any:
        wide_args = each(_BatchAxis.widen, node.args, args)
        wide_kwargs = {key: each(_BatchAxis.widen, node.kwargs[key], item) for key, item in kwargs.items()}
        result = node.op(*wide_args, **wide_kwargs)
        return each(_BatchAxis.narrow, node.output if isinstance(result, Tensor) else node.outputs, result)

    def renamed(item: Any) -> Any:
        return substitute(item, lambda value: twins.get(value, value))

    kwargs = {key: renamed(item) for key, item in node.kwargs.items()}
    twin = replace(
        node, op=op, args=renamed(node.args), kwargs=kwargs, inputs=renamed(node.inputs), outputs=renamed(node.outputs)
    )
    for value in twin.outputs:
        value.node = twin
    return twin
