"""Every matrix product and convolution, seen as left [G, M, K] times right [G, K, N]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value


def operands(node: Node) -> tuple[Value, Value]:
    first = 1 if node.name in ("addmm", "baddbmm", "addmv") else 0
    return node.args[first], node.args[first + 1]


def is_linear(node: Node) -> bool:
    """A linear layer has one constant side. Attention has none."""
    return sum(value.varying for value in operands(node)) == 1


def activation(node: Node) -> Value:
    return next(value for value in operands(node) if value.varying)


def is_plain(node: Node) -> bool:
    """False for a grouped, dilated or transposed convolution."""
    if node.name != "convolution":
        return True
    dilation, transposed, _, groups = node.args[5:9]
    return groups == 1 and not transposed and set(dilation) == {1}


def is_spatial(node: Node) -> bool:
    """Whether it is a convolution that reads several places at once."""
    return node.name == "convolution" and node.args[1].shape[2:].numel() > 1


def rows(node: Node, side: int, tensor: Tensor) -> Tensor:
    """A tensor shaped like operand `side`, as [G, rows, K] with the summed axis last."""
    if node.name == "convolution":
        return tensor.flatten(1)[None] if side else _windows(node, tensor)
    if side:
        tensor = tensor[None] if tensor.ndim == 1 else tensor.mT
    return tensor if tensor.ndim == 3 else tensor[None]


def row_width(node: Node) -> int:
    """How many numbers a linear layer reads for each result."""
    side = operands(node).index(activation(node))
    return rows_shape(node, 1 - side)[-1]


def rows_shape(node: Node, side: int) -> torch.Size:
    """That of `rows` for operand `side`, whose numbers are not needed for it."""
    return rows(node, side, torch.zeros((), dtype=torch.bool).expand(operands(node)[side].shape)).shape


def results(node: Node, side: int, tensor: Tensor) -> Tensor:
    """A tensor shaped like the output, as [G, rows of operand `side`, rows of the other]."""
    if node.name == "convolution":
        tensor = tensor.movedim(1, -1).flatten(0, -2)
    tensor = tensor[:, None] if tensor.ndim == 1 else tensor
    tensor = tensor if tensor.ndim == 3 else tensor[None]
    return tensor.mT if side else tensor


def flops(node: Node) -> int:
    if node.kind is not Kind.PRODUCT:
        return 0
    left, right = (value.shape for value in operands(node))
    if node.name != "convolution":
        return 2 * node.output.numel() * left[-1]
    is_transposed = node.args[6]
    return 2 * (left.numel() if is_transposed else node.output.numel()) * math.prod(right[1:])


def _windows(node: Node, images: Tensor) -> Tensor:
    kernel = node.args[1].shape[2:]
    strides, padding = (list(option) * (len(kernel) // len(option)) for option in node.args[3:5])
    images = F.pad(images, [amount for amount in reversed(padding) for _ in range(2)])
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=True)):
        images = images.unfold(2 + axis, size, stride)
    return images.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel)).flatten(0, -2)[None]
