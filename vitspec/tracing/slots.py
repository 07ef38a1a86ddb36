"""Prove from its operators alone that a trace keeps the images of a batch apart.

Each element is marked with the slot of the image that it comes from, or 0. The marks go through the trace as bytes, and
no product is computed. The proof fails where two slots meet, and at any operator whose reach is not known here.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Trace, Value, between, last_uses
from vitspec.tracing.replay import carries_numbers, move

_MARK = torch.uint8
_MAY_ADD_UP = ("index_put", "scatter")
_KEEPING_THE_SHAPE = ("softmax", "safe_softmax", "log_softmax")
_REDUCING = ("mean", "sum", "amax", "amin", "var", "std")
_BY_MAP = ("convolution", "avg_pool2d", "adaptive_avg_pool2d", "max_pool2d_with_indices", "native_group_norm")


class _NoProof(Exception):
    """Two slots meet, or an operator's reach is not known."""


def keeps_images_apart(trace: Trace, targets: Iterable[Value]) -> bool:
    """Return True if no element on the way to `targets` can hold something of two images. False says nothing."""
    image, path = trace.image, between([trace.image], targets)
    if image.shape[0] > torch.iinfo(_MARK).max:
        return False
    slots = torch.arange(1, image.shape[0] + 1, dtype=_MARK)
    marks = {image: slots.view(-1, *[1] * (image.ndim - 1)).expand(image.shape)}
    last_use = last_uses(path)
    try:
        for node in path:
            marks.update(zip(node.outputs, _carried(node, marks), strict=False))
            for value in node.inputs:
                if last_use[value] is node:
                    marks.pop(value, None)
    except (_NoProof, RuntimeError):  # not every operator that moves elements takes bytes
        return False
    return True


def _carried(node: Node, marks: Mapping[Value, Tensor]) -> list[Tensor]:
    """Return the marks of a node's outputs, or of the first alone."""
    varying, shape = [value for value in node.inputs if value.varying], node.output.shape
    if not all(value in marks for value in varying):
        raise _NoProof
    if node.kind is Kind.POINTWISE:
        return [reduce(_joined, (marks[value] for value in varying)).expand(shape)]
    if node.kind is Kind.MOVE and node.name not in _MAY_ADD_UP and all(map(carries_numbers, varying)):
        return move(node, marks, _MARK)
    if node.kind is Kind.PRODUCT and node.name != "convolution" and set(varying) <= set(products.operands(node)):
        return [_of_product(node, marks)]
    if varying != [node.args[0]]:
        raise _NoProof
    reached = _over(marks[varying[0]], _axes(node))
    return [reached.reshape(shape) if node.name in _REDUCING else reached.expand(shape)]


def _of_product(node: Node, marks: Mapping[Value, Tensor]) -> Tensor:
    """Return the marks of a matrix product, each element of which reads one row on the left and one column."""
    left, right = products.operands(node)
    sides = []
    if left.varying:
        sides.append(_over(products.rows(node, 0, marks[left]), [-1]))
    if right.varying:
        sides.append(_over(products.rows(node, 1, marks[right]), [-1]).mT)
    shape = node.output.shape
    as_matrices = products.results(node, 0, torch.zeros((), dtype=_MARK).expand(shape)).shape
    return reduce(_joined, sides).expand(as_matrices).reshape(shape)


def _axes(node: Node) -> Sequence[int]:
    """Return the axes of a node's first argument along which each result may read."""
    rank = node.args[0].ndim
    if node.name == "native_layer_norm":
        return range(rank - len(node.args[1]), rank)
    if node.name in _KEEPING_THE_SHAPE:
        return [node.args[1]]
    if node.name in _REDUCING and len(node.args) > 1 and isinstance(node.args[1], list) and node.args[1]:
        return node.args[1]
    if (node.name in _BY_MAP or node.name.startswith("upsample_")) and rank > 3:
        return range(1, rank)
    raise _NoProof


def _over(marks: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduce marks along some axes to the one slot that is present there, or 0. Two slots end the proof."""
    highest = marks.amax(list(axes), keepdim=True)
    # Taking 1 off wraps 0 round, so this is the lowest slot that is present.
    if not torch.equal((marks - 1).amin(list(axes), keepdim=True) + 1, highest):
        raise _NoProof
    return highest


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """Return the marks of elements that each read one element of `first` and one of `second`."""
    return _over(torch.stack(torch.broadcast_tensors(first, second)), [0])[0]
