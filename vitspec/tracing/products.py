"""Every matrix product and convolution, seen as left [G, M, K] times right [G, K, N]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value


def operands(node: Node) -> tuple[Value, Value]:
    """Return the two factors of a product, without any bias."""
    first = 1 if node.name in ("addmm", "baddbmm", "addmv") else 0
    return node.args[first], node.args[first + 1]


def is_linear(node: Node) -> bool:
    """Tell whether a product has one constant side, as a linear layer does. Attention has none."""
    return sum(value.varying for value in operands(node)) == 1


def activation(node: Node) -> Value:
    """Return the side of a linear layer that depends on the image."""
    return next(value for value in operands(node) if value.varying)


def is_plain(node: Node) -> bool:
    """Tell whether a product is anything but a grouped, dilated or transposed convolution."""
    if node.name != "convolution":
        return True
    dilation, transposed, _, groups = node.args[5:9]
    return groups == 1 and not transposed and set(dilation) == {1}


def is_spatial(node: Node) -> bool:
    """Tell whether a product is a convolution that reads several places at once."""
    return node.name == "convolution" and node.args[1].shape[2:].numel() > 1


def rows(node: Node, side: int, tensor: Tensor) -> Tensor:
    """Lay out a tensor that is shaped like operand `side` (0 or 1) as [G, rows, K], with the summed axis last."""
    if node.name == "convolution":
        return tensor.flatten(1)[None] if side else _windows(node, tensor)
    if side:
        tensor = tensor[None] if tensor.ndim == 1 else tensor.mT
    return tensor if tensor.ndim == 3 else tensor[None]


def row_width(node: Node) -> int:
    """Count the numbers that a linear layer reads for each result."""
    side = operands(node).index(activation(node))
    return rows_shape(node, 1 - side)[-1]


def rows_shape(node: Node, side: int) -> torch.Size:
    """Return the shape that `rows` gives for operand `side`, without reading that operand's numbers."""
    return rows(node, side, torch.zeros((), dtype=torch.bool).expand(operands(node)[side].shape)).shape


def results(node: Node, side: int, tensor: Tensor) -> Tensor:
    """Lay out a tensor that is shaped like the output as [G, rows of operand `side`, rows of the other]."""
    if node.name == "convolution":
        tensor = tensor.movedim(1, -1).flatten(0, -2)
    if tensor.ndim == 1:
        tensor = tensor[:, None]
    if tensor.ndim != 3:
        tensor = tensor[None]
    return tensor.mT if side else tensor


def flops(node: Node) -> int:
    """Count the multiplications and additions of a product. Any other node counts as 0."""
    if node.kind is not Kind.PRODUCT:
        return 0
    left, right = (value.shape for value in operands(node))
    if node.name != "convolution":
        return 2 * node.output.numel() * left[-1]
    is_transposed = node.args[6]
    return 2 * (left.numel() if is_transposed else node.output.numel()) * math.prod(right[1:])


def _windows(node: Node, images: Tensor) -> Tensor:
    """Cut out the window that a convolution reads at each place, as [1, places, channels * kernel]."""
    kernel = node.args[1].shape[2:]
    rank = len(kernel)
    # A single number stands for all the axes.
    strides, padding = (list(option) * (rank // len(option)) for option in node.args[3:5])
    both_ends = []
    for amount in reversed(padding):
        both_ends += [amount, amount]
    images = F.pad(images, both_ends)
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=True)):
        images = images.unfold(2 + axis, size, stride)
    return images.movedim(1, 1 + rank).flatten(1 + rank).flatten(0, -2)[None]
