"""Sort torch's operators into kinds, and give each a form that can be run again on any memory layout."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vitspec.torch_private import INNER_CONVOLUTION, Operator, aten, base_name, writes_first_argument
from vitspec.tracing.graph import Kind

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride, offset

PRODUCTS = {"mm", "bmm", "mv", "convolution", "addmm", "baddbmm", "addmv"}
RESHAPES = {"view", "unsafe_view", "reshape_alias"}
# Views are found by their schema; these are the operators that copy.
COPIES = RESHAPES | {
    *("cat", "stack", "clone", "to_copy", "copy", "repeat", "flip", "roll", "index", "index_select", "gather"),
    *("embedding", "take", "im2col", "pixel_unshuffle", "pixel_shuffle", "unsafe_split", "unsafe_split_with_sizes"),
    *("constant_pad_nd", "reflection_pad2d", "replication_pad2d", "slice_scatter", "select_scatter", "index_copy"),
    *("index_put", "scatter", "lift_fresh_copy"),
}
UNTAGGED = {"gelu", "where", "masked_fill", "complex", "polar"}  # pointwise all the same
# These look only at their argument's shape.
FILLERS = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"}
FILLERS |= {"new_empty_strided", "rand_like", "randn_like", "randint_like", "zero", "uniform", "normal"}


@cache
def kind_of(op: Operator) -> Kind:
    name = base_name(op)
    if name in PRODUCTS:
        return Kind.PRODUCT
    if name in ("view_as_complex", "view_as_real"):
        return Kind.OTHER
    if name in COPIES or op.is_view or torch.Tag.inplace_view in op.tags:
        return Kind.MOVE
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
        return Kind.RANDOM
    # Not every in-place or activation operator carries the tag.
    packet = getattr(aten, name, op.overloadpacket)
    tagged = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())
    pointwise = torch.Tag.pointwise in op.tags or (tagged and name not in ("max", "min")) or name in UNTAGGED
    return Kind.POINTWISE if pointwise else Kind.OTHER


def geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def repeatable(op: Operator, first: Any, result: Any) -> Callable[..., Any]:
    """`op` as a function that writes to nothing, and does not depend on the strides of its first argument."""
    name = base_name(op)
    if name in RESHAPES:
        shape = result.shape
        return lambda tensor, *_: tensor.reshape(shape)
    if name in ("as_strided", "squeeze", "unsqueeze", "t", "transpose") and (name == "as_strided" or not op.is_view):
        layouts = [geometry(first)], geometry(result)
        return lambda tensor, *_, **__: overlay([tensor], *layouts)
    if name == "view_as_complex":
        return lambda tensor: torch.complex(*tensor.unbind(-1))
    if name == "to_copy" and first.is_floating_point() and result.is_floating_point():
        return lambda tensor, **_: tensor
    if writes_first_argument(op):
        return lambda tensor, *args, **kwargs: op(tensor.clone(), *args, **kwargs)
    return op


def overlay(tensors: list[Tensor], written: list[Geometry], read: Geometry) -> Tensor:
    """Lay `tensors` into one storage, later over earlier, and read a view of it."""
    end = max(
        offset + 1 + sum((n - 1) * step for n, step in zip(*rest, strict=True)) for *rest, offset in [*written, read]
    )
    places = torch.arange(end)
    storage = tensors[0].new_zeros(end)
    for tensor, layout in zip(tensors, written, strict=True):
        storage = storage.index_put((places.as_strided(*layout),), tensor)
    return storage[places.as_strided(*read)]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left @ right if alpha == 1 else (left @ right) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    if bias is None:
        return None
    return aten.convolution(images, weight, None, *options) + bias.reshape(-1, *[1] * (weight.ndim - 2))


def _layer_norm(x: Tensor, shape: list[int], gain: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if gain is None and bias is None:
        return None
    x, *statistics = aten.native_layer_norm(x, shape, None, None, eps)
    x = x if gain is None else x * gain
    return (x if bias is None else x + bias), *statistics


def _group_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    if gain is None and bias is None:
        return None
    x, *statistics = aten.native_group_norm(x, None, None, *options)
    by_channel = (-1, *[1] * (x.ndim - 2))
    x = x if gain is None else x * gain.reshape(by_channel)
    return (x if bias is None else x + bias.reshape(by_channel)), *statistics


def contracted(left: Tensor, right: Tensor, axes: list[int] | None, keepdim: bool = False) -> Tensor | None:
    """`(left * right).sum(axes)` as a matrix product, if it is one: each side has an axis that the other lacks."""
    rank = max(left.ndim, right.ndim)
    left, right = (one.reshape([1] * (rank - one.ndim) + list(one.shape)) for one in (left, right))
    sides, summed = list(zip(left.shape, right.shape, strict=True)), [axis % rank for axis in axes or ()]
    outer = any(ours > 1 == theirs for ours, theirs in sides) and any(theirs > 1 == ours for ours, theirs in sides)
    if not (outer and summed and all(sides[axis][0] == sides[axis][1] for axis in summed)):
        return None
    every = list(range(rank))
    product = torch.einsum(left, every, right, every, [axis for axis in every if axis not in summed])
    return product.reshape([1 if axis in summed else max(sides[axis]) for axis in every]) if keepdim else product


# Operators that hide a weight, written out so that recovery meets one spelling. None leaves the call as it is.
SPLITS: dict[Operator, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten.addmv.default: _addmm,
    aten.convolution.default: _convolution,
    # A traced module calls this one, with cuDNN's flags at the end.
    INNER_CONVOLUTION: lambda *arguments: _convolution(*arguments[:9]),
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
    aten.addcmul.default: lambda x, a, b, *, value=1: x + (a * b if value == 1 else a * b * value),
}
