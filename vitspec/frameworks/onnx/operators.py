"""ONNX's general operators in torch. Each takes a node's inputs in order, and its attributes by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.program import divide, top_k

Axes = Tensor | Sequence[int] | None  # an attribute in older opsets, and an input in later ones


class UnsupportedForm(Exception):
    """The operator is translated, but not with these attributes."""


def listed(values: Any) -> list[Any]:
    """Return an input or an attribute as a list of numbers, which is empty if the node leaves it out."""
    if values is None:
        return []
    if isinstance(values, Tensor):
        return values.reshape(-1).tolist()
    return list(values)


def torchs_padding(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Put the amounts by which the last axes are padded into the order of `F.pad`, which starts at the last."""
    amounts: list[int] = []
    for pair in zip(reversed(before), reversed(after), strict=True):
        amounts += pair
    return amounts


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.numel() == 1 and exponent.ndim <= base.ndim:  # a plain number, as a torch model would have it
        return (base ** exponent.item()).to(base.dtype)
    return (base**exponent).to(base.dtype)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Axes = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not listed(axes) and noop_with_empty_axes:
            return x
        return function(x, listed(axes) or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return reduced


def _largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keep)
    lowest, _ = _bounds(x.dtype)  # the maximum of nothing
    return x.new_full(x.sum(axes, keep).shape, lowest)


def _smallest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.numel():
        return x.amin(axes, keep)
    _, highest = _bounds(x.dtype)  # the minimum of nothing
    return x.new_full(x.sum(axes, keep).shape, highest)


def _bounds(dtype: torch.dtype) -> tuple[int | float, int | float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype is torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """Reduce in float32 or wider, since in float16 the sum overflows long before its logarithm."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(axes, keep)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    counted_from_first = [axis % x.ndim for axis in axes]
    for axis in sorted(counted_from_first, reverse=True):
        x = x.prod(axis, keep)
    return x


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sides = listed(shape)
    for axis, side in enumerate(sides):
        if side == 0 and not allowzero:  # which means "as it is"
            sides[axis] = x.shape[axis]
    return x.reshape(sides)


def _unsqueeze(x: Tensor, axes: Axes) -> Tensor:
    rank = x.ndim + len(listed(axes))
    for axis in sorted(axis % rank for axis in listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _squeeze(x: Tensor, axes: Axes = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in listed(axes)):
        raise ValueError(f"Cannot squeeze the axes {listed(axes)} of {list(x.shape)}")
    if axes is None:
        return x.squeeze()
    return x.squeeze(listed(axes))


def _slice(x: Tensor, starts: Axes, ends: Axes, axes: Axes = None, steps: Axes = None) -> Tensor:
    count = len(listed(starts))
    spans = zip(listed(starts), listed(ends), listed(steps) or [1] * count, strict=True)
    for axis, span in zip(listed(axes) or range(count), spans, strict=True):
        taken = range(*slice(*span).indices(x.shape[axis]))
        if taken.step > 0:
            x = x.movedim(axis, 0)[taken.start : taken.stop : taken.step].movedim(0, axis)
        else:  # torch's slices cannot run backwards
            x = x.index_select(axis, torch.tensor(list(taken), dtype=torch.int64))
    return x


def _split(x: Tensor, split: Axes = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    return x.split(listed(split) or math.ceil(x.shape[axis] / num_outputs), axis)


def _split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    """Return a list of one output, which is the sequence."""
    if split is not None:
        return [x.split(split.tolist(), axis)]
    if keepdims:
        return [x.split(1, axis)]
    return [x.unbind(axis)]


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim == 0:
        return x.select(axis, int(indices))
    whole_axes: list[Any] = [slice(None)] * (axis % x.ndim)
    return x[(*whole_axes, indices.long())]


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch_indices = []
    for axis in range(batch_dims):
        later_axes = [1] * (indices.ndim - 2 - axis)
        batch_indices.append(torch.arange(x.shape[axis]).reshape(-1, *later_axes))
    return x[(*batch_indices, *indices.unbind(-1))]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise UnsupportedForm(f"reduction={reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise UnsupportedForm(f"reduction={reduction}")
    scatter = x.scatter if reduction == "none" else x.scatter_add
    return scatter(axis, indices.long() % x.shape[axis], updates)


def _pad(
    x: Tensor, pads: Tensor, constant_value: Tensor | None = None, axes: Axes = None, *, mode: str = "constant"
) -> Tensor:
    amounts = listed(pads)  # all those before an axis, and then all those after
    padded_axes = listed(axes) or range(x.ndim)
    before, after = [0] * x.ndim, [0] * x.ndim
    for number, axis in enumerate(padded_axes):
        before[axis] = amounts[number]
        after[axis] = amounts[number + len(padded_axes)]
    changed_axes = [axis for axis in range(x.ndim) if before[axis] or after[axis]]
    if not changed_axes:
        return x
    first = changed_axes[0]
    padding = torchs_padding(before[first:], after[first:])

    # A negative amount crops. A constant is padded before that, since more may be cropped than the axis has.
    added = [max(amount, 0) for amount in padding]
    cropped = [min(amount, 0) for amount in padding]
    if mode == "constant":
        fill = listed(constant_value) or [0]
        x = F.pad(x, added, value=fill[0])
        if any(cropped):
            x = F.pad(x, cropped)
        return x
    if x.ndim - first > 3:
        raise UnsupportedForm(f"mode={mode} on more than three axes")
    if any(cropped):
        x = F.pad(x, cropped)
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    if first in (1, 2):  # torch wants one or two axes before the padded ones
        return F.pad(x, added, mode)
    result = F.pad(x.reshape(-1, *x.shape[first:]), added, mode)
    return result.reshape(*x.shape[:first], *result.shape[1:])


def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if value is None:
        return torch.zeros(listed(shape))
    return torch.full(listed(shape), value.item(), dtype=value.dtype)


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = {}
    if low is not None:
        bounds["min"] = low.item()
    if high is not None:
        bounds["max"] = high.item()
    if not bounds:
        return x
    return x.clamp(bounds.get("min"), bounds.get("max"))


def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    if upper:
        return x.triu(diagonal)
    return x.tril(diagonal)


def _cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    sums = x.flip(along).cumsum(along).flip(along) if reverse else x.cumsum(along)
    if exclusive:
        sums = sums - x
    return sums.to(x.dtype)


def _top(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Tensor]:
    return top_k(x, int(k), axis, bool(largest))


def _arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


def _space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    tiles = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return tiles.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode != "CRD":  # torch has the channel first, and then the row and the column within a block
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)  # torch's own functions show no signature


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, operands)


_UNARY = "Abs Neg Sqrt Reciprocal Exp Log Sin Cos Tan Atan Erf Floor Ceil Round Sign Tanh Sigmoid Relu IsNaN"
_BINARY: dict[str, Any] = {
    "Add": torch.add,
    "Sum": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Equal": torch.eq,
    "Less": torch.lt,
    "Greater": torch.gt,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _UNARY.split()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "Identity": lambda x: [x],  # one output, even if it is a sequence
    "CastLike": lambda x, like, **_: x.to(like.dtype),  # its attributes bear only on float8
    "Not": _unary(torch.logical_not),
    "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
        (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))
    ),
    "Div": divide,
    "Pow": _power,
    "Mod": lambda left, right, *, fmod=0: left.fmod(right) if fmod else left % right,
    "Mean": lambda *operands: reduce(torch.add, operands) / len(operands),
    "Where": lambda condition, left, right: torch.where(condition, left, right),
    "Clip": _clip,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(_largest),
    "ReduceMin": _reduction(_smallest),
    "ReduceProd": _reduction(_product),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceSumSquare": _reduction(lambda x, *over: x.square().sum(*over)),
    "ReduceL1": _reduction(lambda x, *over: torch.linalg.vector_norm(x, 1, *over)),
    "ReduceL2": _reduction(lambda x, *over: torch.linalg.vector_norm(x, 2, *over)),
    "CumSum": _cumulative_sum,
    "TopK": _top,
    "ArgMax": _arg_max,
    "ArgMin": lambda x, **attributes: _arg_max(-x, **attributes),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Trilu": _trilu,
    "NonZero": lambda x: x.nonzero().T,
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(listed(shape)))),
    "Tile": lambda x, repeats: x.repeat(listed(repeats)),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda sequence, position: sequence[int(position)],
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Pad": _pad,
    "SpaceToDepth": _space_to_depth,
    "DepthToSpace": _depth_to_space,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Swish": lambda x, *, alpha=1.0: x * (alpha * x).sigmoid(),
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _unary(F.hardswish),
    "Softplus": _unary(partial(F.softplus, threshold=40)),
    "Mish": _unary(F.mish),
}
