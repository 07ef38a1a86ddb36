"""Sort torch's operators into kinds, and give each a form that can be run again on any memory layout."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vitspec.torch_private import INNER_CONVOLUTION, Operator, aten, base_name, writes_first_argument
from vitspec.tracing.graph import Kind

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride, offset
Number = int | float | complex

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
    """Sort an operator by how the elements of its result depend on those of its arguments."""
    name = base_name(op)
    if name in PRODUCTS:
        return Kind.PRODUCT
    if name in ("view_as_complex", "view_as_real"):
        return Kind.OTHER
    if name in COPIES or op.is_view or torch.Tag.inplace_view in op.tags:
        return Kind.MOVE
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
        return Kind.RANDOM
    if torch.Tag.pointwise in op.tags or name in UNTAGGED:
        return Kind.POINTWISE
    if name in ("max", "min"):  # of two tensors these are pointwise, and of one they reduce
        return Kind.OTHER
    # Not every in-place or activation operator carries the tag, so ask its other overloads.
    packet = getattr(aten, name, op.overloadpacket)
    for overload in packet.overloads():
        if torch.Tag.pointwise in getattr(packet, overload).tags:
            return Kind.POINTWISE
    return Kind.OTHER


def geometry(tensor: Tensor) -> Geometry:
    """Return where a tensor's elements lie in its storage."""
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def repeatable(op: Operator, first: Any, result: Any) -> Callable[..., Any]:
    """Return `op` as a function that writes to nothing, and does not depend on the strides of its first argument.

    `first` and `result` are that argument and the result of the recorded call. A `view` becomes a `reshape`, say,
    since a replay may hand it the same numbers in another layout.
    """
    name = base_name(op)
    if name in RESHAPES:
        return partial(_reshape, first.shape, result.shape)
    if name == "as_strided" or (name in ("squeeze", "unsqueeze", "t", "transpose") and not op.is_view):
        before, after = geometry(first), geometry(result)
        return lambda tensor, *_, **__: overlay([tensor], [before], after)
    if name == "native_batch_norm":
        return partial(_batch_norm, op)
    if name == "view_as_complex":
        return lambda tensor: torch.complex(*tensor.unbind(-1))
    if name == "to_copy" and first.is_floating_point() and result.is_floating_point():
        return lambda tensor, **_: tensor
    if writes_first_argument(op):
        return lambda tensor, *args, **kwargs: op(tensor.clone(), *args, **kwargs)
    return op


def _reshape(before: torch.Size, after: torch.Size, tensor: Tensor, *_: Any) -> Tensor:
    """Reshape as was recorded. An axis may have another length by now, if a mask on the numbers has chosen its rows."""
    changed = [axis for axis, (now, then) in enumerate(zip(tensor.shape, before, strict=False)) if now != then]
    if tensor.numel() == before.numel() or len(changed) != 1:
        return tensor.reshape(after)
    (axis,) = changed
    outer, inner = before[:axis].numel(), before[axis + 1 :].numel()
    for cut in range(len(after) + 1):
        for rest in (after[cut + 1 :], after[cut:]):  # an axis of length 1 may have been dropped
            if after[:cut].numel() == outer and rest.numel() == inner:
                return tensor.reshape(*after[:cut], tensor.shape[axis], *rest)
    merged = next((cut for cut in range(len(after)) if not 0 < after[: cut + 1].numel() <= outer), 0)
    return tensor.reshape(*after[:merged], -1, *after[merged + 1 :])


def _batch_norm(op: Operator, x: Tensor, *options: Any) -> Any:
    """Write out a batch norm in eval mode.

    torch's own has no gradient for the statistics, and a wrong one for a single image whose tokens are transposed next.
    """
    gain, bias, mean, variance, is_training, _, eps = options
    if is_training:
        return op(x, *options)
    normed = (x.movedim(1, -1) - mean) * (variance + eps).rsqrt()
    if gain is not None:
        normed = normed * gain
    if bias is not None:
        normed = normed + bias
    return normed.movedim(-1, 1), x.new_empty(0), x.new_empty(0)


def overlay(tensors: list[Tensor], written: list[Geometry], read: Geometry) -> Tensor:
    """Lay `tensors` into one storage, later over earlier, and read a view of it."""
    end = max(map(_end_of, [*written, read]))
    places = torch.arange(end)
    storage = tensors[0].new_zeros(end)
    for tensor, layout in zip(tensors, written, strict=True):
        storage = storage.index_put((places.as_strided(*layout),), tensor)
    return storage[places.as_strided(*read)]


def _end_of(layout: Geometry) -> int:
    """Return the length of the shortest storage that holds a view."""
    size, stride, last = layout
    for length, step in zip(size, stride, strict=True):
        last += (length - 1) * step
    return last + 1


def _scaled(tensor: Tensor, factor: Number) -> Tensor:
    """Multiply a tensor by a number, with no operator for a factor of 1."""
    return tensor if factor == 1 else tensor * factor


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    product = _scaled(left @ right, alpha)
    if beta == 0:
        return product
    return product + _scaled(bias, beta)


def _convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    if bias is None:
        return None
    return aten.convolution(images, weight, None, *options) + bias.reshape(-1, *[1] * (weight.ndim - 2))


def _layer_norm(x: Tensor, shape: list[int], gain: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if gain is None and bias is None:
        return None
    x, *statistics = aten.native_layer_norm(x, shape, None, None, eps)
    if gain is not None:
        x = x * gain
    if bias is not None:
        x = x + bias
    return x, *statistics


def _group_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    if gain is None and bias is None:
        return None
    x, *statistics = aten.native_group_norm(x, None, None, *options)
    by_channel = (-1, *[1] * (x.ndim - 2))
    if gain is not None:
        x = x * gain.reshape(by_channel)
    if bias is not None:
        x = x + bias.reshape(by_channel)
    return x, *statistics


def contracted(left: Tensor, right: Tensor, axes: list[int] | None, keepdim: bool = False) -> Tensor | None:
    """Compute `(left * right).sum(axes)` as a matrix product, or return None if it is none.

    It is one if each side has an axis that the other lacks, and both have the summed axes: [N, 1, D] and [1, M, D],
    summed over the last.
    """
    rank = max(left.ndim, right.ndim)
    left = left.reshape([1] * (rank - left.ndim) + list(left.shape))
    right = right.reshape([1] * (rank - right.ndim) + list(right.shape))
    summed = [axis % rank for axis in axes or ()]
    has_rows = has_columns = False
    shape_with_ones = []
    for axis, (left_length, right_length) in enumerate(zip(left.shape, right.shape, strict=True)):
        if axis in summed:
            if left_length != right_length:
                return None
            shape_with_ones.append(1)
        else:
            has_rows |= left_length > 1 and right_length == 1
            has_columns |= right_length > 1 and left_length == 1
            shape_with_ones.append(max(left_length, right_length))
    if not (summed and has_rows and has_columns):
        return None
    every = list(range(rank))
    product = torch.einsum(left, every, right, every, [axis for axis in every if axis not in summed])
    return product.reshape(shape_with_ones) if keepdim else product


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
    aten.addcmul.default: lambda x, a, b, *, value=1: x + _scaled(a * b, value),
}
