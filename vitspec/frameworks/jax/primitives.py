"""JAX's primitives in torch. Each takes the operands, the equation's parameters, and its result's shape and dtype."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.program import divide, top_k

Ints = Sequence[Any]  # JAX keeps Python's integers or NumPy's, as it was given them


class OutOfRange(IndexError):
    """An index lies outside its array. It is the model's own slip, which torch would have raised too."""


def _convert(x: Tensor, *, dtype: torch.dtype, **_: Any) -> Tensor:
    return x.to(dtype)


def _broadcast(x: Tensor, *, broadcast_dimensions: Ints, shape: Ints, **_: Any) -> Tensor:
    sides = [1] * len(shape)
    for axis, side in zip(broadcast_dimensions, x.shape, strict=True):
        sides[axis] = side
    return x.reshape(sides).expand(shape)


def _reshape(x: Tensor, *, dimensions: Ints | None = None, shape: Ints, **_: Any) -> Tensor:
    if dimensions is not None:
        x = x.permute(tuple(dimensions))
    return x.reshape(shape)


def _select(which: Tensor, *cases: Tensor, **_: Any) -> Tensor:
    if which.is_floating_point():  # a random mask, kept as numbers so that its mean can stand in for it
        dropped, kept = cases
        mask = which.to(kept.dtype)
        if not (dropped.requires_grad or dropped.any()):
            return kept * mask
        return torch.where(which != 0, kept, dropped)
    if which.dtype is torch.bool:
        return torch.where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = torch.where(which == number, case, chosen)
    return chosen


def _dot(left: Tensor, right: Tensor, *, dimension_numbers: Any, shape: Ints, dtype: torch.dtype, **_: Any) -> Tensor:
    """Compute `dot_general` as one product of stacks of matrices."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left_free = _other_axes(left.ndim, [*left_batch, *left_summed])
    right_free = _other_axes(right.ndim, [*right_batch, *right_summed])
    first = _as_matrices(left.to(dtype), left_batch, rows=left_free, columns=left_summed)
    second = _as_matrices(right.to(dtype), right_batch, rows=right_summed, columns=right_free)
    if not left_batch:
        first = first[None]  # so that a product over tokens looks the same as torch's own
    return torch.matmul(first, second).reshape(shape)


def _other_axes(rank: int, taken: Ints) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _as_matrices(x: Tensor, batch: Ints, rows: Ints, columns: Ints) -> Tensor:
    """Keep the axes in `batch`, and merge those in `rows` and in `columns` into one each."""
    batch_sides = [x.shape[axis] for axis in batch]
    height = math.prod([x.shape[axis] for axis in rows])
    width = math.prod([x.shape[axis] for axis in columns])
    return x.permute([*batch, *rows, *columns]).reshape([*batch_sides, height, width])


def _spread(x: Tensor, gaps: Ints, fill: Tensor | float = 0.0) -> Tensor:
    """Put `gaps[axis]` elements of `fill` between the neighbours along each axis."""
    if not any(gaps):
        return x
    sides = []
    kept = []
    for side, gap in zip(x.shape, gaps, strict=True):
        sides.append(side + max(side - 1, 0) * gap)
        kept.append(slice(None, None, gap + 1))
    spread = x.new_full(sides, float(fill))
    spread[tuple(kept)] = x
    return spread


def _padded(x: Tensor, pairs: Sequence[Ints], fill: Tensor | float = 0.0) -> Tensor:
    """Pad the last axes, each by its pair of amounts before and after. A negative amount crops."""
    amounts = []
    for before, after in reversed(pairs):
        amounts += [int(before), int(after)]
    if not any(amounts):
        return x
    return F.pad(x, amounts, value=float(fill))


def _pad(x: Tensor, fill: Tensor, *, padding_config: Sequence[Ints], **_: Any) -> Tensor:
    gaps = [gap for _, _, gap in padding_config]
    edges = [(before, after) for before, after, _ in padding_config]
    return _padded(_spread(x, gaps, fill), edges, fill)


def _convolution(
    x: Tensor,
    kernel: Tensor,
    *,
    window_strides: Ints,
    padding: Sequence[Ints],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: Any,
    feature_group_count: int,
    dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    input_axes, kernel_axes, output_axes = dimension_numbers  # each in the order of torch's layout
    x = x.permute(input_axes).to(dtype)
    kernel = kernel.permute(kernel_axes).to(dtype)
    rank = len(window_strides)
    if set(lhs_dilation) != {1} and set(window_strides) == {1} and feature_group_count == 1:
        # JAX spells a transposed convolution as a plain one on a dilated input.
        flipped = kernel.transpose(0, 1).flip(list(range(2, 2 + rank)))
        full = getattr(F, f"conv_transpose{rank}d")(x, flipped, None, lhs_dilation, dilation=rhs_dilation)
        edges = []
        for (before, after), side, dilation in zip(padding, kernel.shape[2:], rhs_dilation, strict=True):
            reach = (side - 1) * dilation
            edges.append((before - reach, after - reach))
        result = _padded(full, edges)
    else:
        gaps = [dilation - 1 for dilation in lhs_dilation]
        x = _spread(x, [0, 0, *gaps])
        own_padding: list[int] | int = 0  # torch's convolution can only pad both sides alike
        if all(before == after >= 0 for before, after in padding):
            own_padding = [int(before) for before, _ in padding]
        else:
            x = _padded(x, padding)
        convolve = getattr(F, f"conv{rank}d")
        result = convolve(x, kernel, None, window_strides, own_padding, rhs_dilation, feature_group_count)
    return result.permute([list(output_axes).index(axis) for axis in range(result.ndim)])


def _windows(reduce: Callable[..., Tensor], fill: float) -> Callable[..., Tensor]:
    """Return a `reduce_window` primitive, which pads with a `fill` that the reduction ignores."""

    def reduced(
        x: Tensor,
        *,
        window_dimensions: Ints,
        window_strides: Ints,
        padding: Sequence[Ints],
        base_dilation: Ints,
        window_dilation: Ints,
        **_: Any,
    ) -> Tensor:
        rank = x.ndim
        x = _spread(x, [dilation - 1 for dilation in base_dilation], fill)
        x = _padded(x, padding, fill)
        for axis, (side, step, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
            x = x.unfold(axis, (side - 1) * gap + 1, step)[..., ::gap]
        return reduce(x, list(range(rank, 2 * rank)))

    return reduced


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, *, axes: Any, dtype: torch.dtype, **_: Any) -> Tensor:
        if not len(axes):  # torch would reduce all of them
            return x
        return function(x, [int(axis) for axis in axes]).to(dtype)

    return reduced


def _index_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def index(x: Tensor, axes: list[int]) -> Tensor:
        if x.dtype is torch.bool:  # which torch's argmax refuses
            x = x.byte()
        return extreme(x, axes[0])

    return _reduction(index)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)


def _cumulative(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def accumulated(x: Tensor, *, axis: int, reverse: bool, dtype: torch.dtype, **_: Any) -> Tensor:
        if reverse:
            return function(x.flip(axis), axis).flip(axis).to(dtype)
        return function(x, axis).to(dtype)

    return accumulated


def _iota(*, dimension: int, shape: Ints, dtype: torch.dtype, **_: Any) -> Tensor:
    return _broadcast(torch.arange(shape[dimension]).to(dtype), broadcast_dimensions=[dimension], shape=shape)


def _sort(*operands: Tensor, dimension: int, num_keys: int, **_: Any) -> Sequence[Tensor]:
    for key in reversed(range(num_keys)):
        order = operands[key].argsort(dim=dimension, stable=True)
        operands = tuple(operand.gather(dimension, order) for operand in operands)
    return operands


def _round(x: Tensor, *, rounding_method: Any, **_: Any) -> Tensor:
    if int(rounding_method):  # halves go to the even number, as in torch, and not away from zero
        return x.round()
    return x.sign() * (x.abs() + 0.5).floor()


def _logical(name: str) -> Callable[..., Tensor]:
    """Return a primitive such as `and`, which is logical on booleans and bitwise on integers."""

    def applied(*operands: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
        kind = "logical" if dtype is torch.bool else "bitwise"
        return getattr(torch, f"{kind}_{name}")(*operands)

    return applied


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a primitive that needs none of the equation's parameters."""
    return lambda *operands, **_: function(*operands)


def _slice(x: Tensor, *, start_indices: Ints, limit_indices: Ints, strides: Ints | None, **_: Any) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _box(x: Tensor, starts: Sequence[Tensor], sides: Ints) -> tuple[slice, ...]:
    """Return the slices of a box with these sides. JAX moves a box that would stick out of `x`."""
    slices = []
    for start, length, side in zip(starts, x.shape, sides, strict=True):
        first = min(max(int(start), 0), length - side)
        slices.append(slice(first, first + side))
    return tuple(slices)


def _update_slice(x: Tensor, update: Tensor, *starts: Tensor, **_: Any) -> Tensor:
    updated = x.clone()
    updated[_box(x, starts, update.shape)] = update
    return updated


def _index_tensors(
    x: Tensor, indices: Tensor, shape: Ints, dimension_numbers: Any
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Turn the operands of a gather or scatter into one index tensor of `shape` for each axis of `x`.

    `shape` is that of a gather's result or a scatter's updates. Some of its axes run over the rows of `indices`, each
    of which says where a window starts in `x`. The others, `window_axes`, run within that window. So an element's
    index along an axis of `x` is the start of its window plus its offset in it.

    For `x[:, [3, 0]]` on an `x` of [2, 4], `shape` is [2, 2] and the window is a column. The index tensors are
    [[0, 0], [1, 1]], which are offsets, and [[3, 0], [3, 0]], which are starts.

    A window that sticks out of `x` is moved inside. The mask that is returned too is False for its elements.
    """
    window_axes, dropped, indexed, batched, batched_in_indices = dimension_numbers

    def counting_along(axis: SupportsIndex) -> Tensor:
        sides = [1] * len(shape)
        sides[axis] = -1
        return torch.arange(shape[int(axis)]).reshape(sides)

    row_axes = _other_axes(len(shape), window_axes)
    shape_of_starts = list(shape)
    for axis in window_axes:
        shape_of_starts[axis] = 1
    # By an axis of `x`: the axis of `shape` that runs along it within a window.
    window_axis_of = dict(zip(_other_axes(x.ndim, [*dropped, *batched]), window_axes, strict=True))

    index_tensors = []
    inside = torch.ones(shape_of_starts, dtype=torch.bool)
    for axis, length in enumerate(x.shape):
        if axis in window_axis_of:
            index = counting_along(window_axis_of[axis])
            window_side = shape[window_axis_of[axis]]
        else:
            index = torch.zeros(shape_of_starts, dtype=torch.int64)
            window_side = 1
        if axis in batched:
            index = counting_along(row_axes[batched_in_indices[batched.index(axis)]])
        if axis in indexed:
            start = indices[..., indexed.index(axis)].long().reshape(shape_of_starts)
            moved = start.clamp(0, length - window_side)
            index = index + moved
            inside = inside & (moved == start)
        index_tensors.append(index.expand(tuple(shape)))
    return tuple(index_tensors), inside


def _gather(
    x: Tensor, indices: Tensor, *, dimension_numbers: Any, mode: Any, fill_value: Any, shape: Ints, **_: Any
) -> Tensor:
    index_tensors, inside = _index_tensors(x, indices, shape, dimension_numbers)
    if mode.name != "FILL_OR_DROP" or inside.all():
        return x[index_tensors]
    if math.isnan(fill_value):
        raise OutOfRange(f"An index is out of range for an array of shape {list(x.shape)}, so JAX gives NaN")
    return torch.where(inside, x[index_tensors], fill_value)


def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, accumulate: bool, dimension_numbers: Any, mode: Any, **_: Any
) -> Tensor:
    index_tensors, inside = _index_tensors(x, indices, updates.shape, dimension_numbers)
    if mode.name != "CLIP" and not inside.all():
        kept = inside.expand(updates.shape)
        index_tensors = tuple(index[kept] for index in index_tensors)
        updates = updates[kept]
    return x.index_put(index_tensors, updates, accumulate)


_SAME_NAME = """
    add sub mul neg abs sign floor ceil exp exp2 expm1 log log1p sqrt rsqrt square pow sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc eq ne lt le gt ge nextafter complex real imag
"""
_RENAMED: dict[str, Callable[..., Any]] = {
    "add_any": torch.add,
    "div": divide,
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
    "logistic": torch.sigmoid,
    "erf_inv": torch.erfinv,
    "is_finite": torch.isfinite,
    "conj": torch.conj_physical,
    "lt_to": torch.lt,
    "le_to": torch.le,
    "eq_to": torch.eq,
    "one_minus_square": lambda x: 1 - x.square(),
    "clamp": lambda low, x, high: x.clamp(low, high),
    "stop_gradient": lambda x: x.detach().clone(),  # the copy gives the cut a line of its own in the trace
}
_UNCHANGING = ("copy", "copy_p", "name", "device_put", "optimization_barrier", "sharding_constraint", "reshard")
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name)) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **dict.fromkeys(_UNCHANGING, _plain(lambda *operands: operands)),
    **{name: _logical(name) for name in ("and", "or", "xor", "not")},
    "integer_pow": lambda x, *, y, **_: x**y,
    "round": _round,
    "convert_element_type": _convert,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, *, shape, **_: x.reshape(shape),
    "transpose": lambda x, *, permutation, **_: x.permute(permutation),
    "rev": lambda x, *, dimensions, **_: x.flip(dimensions),
    "tile": lambda x, *, reps, **_: x.repeat(reps),
    "concatenate": lambda *parts, dimension, **_: torch.cat(parts, dimension),
    "stack": lambda *parts, axis, **_: torch.stack(parts, axis),
    "unstack": lambda x, *, axis, **_: x.unbind(axis),
    "split": lambda x, *, sizes, axis, **_: x.split([int(size) for size in sizes], axis),
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, shape, **_: x[_box(x, starts, shape)],
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "scatter": partial(_scatter, accumulate=False),
    "scatter-add": partial(_scatter, accumulate=True),
    "pad": _pad,
    "iota": _iota,
    "select_n": _select,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _windows(torch.sum, 0.0),
    "reduce_window_max": _windows(torch.amax, -math.inf),
    "reduce_window_min": _windows(torch.amin, math.inf),
    "reduce_sum": _reduction(torch.sum),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "reduce_prod": _reduction(_product),
    "reduce_and": _reduction(torch.all),
    "reduce_or": _reduction(torch.any),
    "argmax": _index_of(Tensor.argmax),
    "argmin": _index_of(Tensor.argmin),
    "cumsum": _cumulative(torch.cumsum),
    "cumprod": _cumulative(torch.cumprod),
    "sort": _sort,
    "top_k": lambda x, *, k, axis=-1, **_: top_k(x, k, axis),
}


def _uniform(low: Tensor, high: Tensor, *, shape: Ints, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.rand(shape, dtype=dtype) * (high - low) + low


def _bernoulli(chance: Tensor, *, shape: Ints, **_: Any) -> Tensor:
    if chance.ndim:
        return torch.empty(shape).bernoulli_(chance)
    return torch.empty(shape).bernoulli_(float(chance))


# These stand in for JAX's own samplers and for its source of bits, when the key is a fresh one. They take no key.
SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "_uniform": _uniform,
    "_bernoulli": _bernoulli,
    "_normal": lambda *, shape, dtype, **_: torch.randn(shape, dtype=dtype),
    "_randint": lambda low, high, *, shape, dtype, **_: (torch.rand(shape) * (high - low) + low).floor().to(dtype),
    "random_bits": lambda *, bit_width, shape, **_: torch.randint(2 ** min(bit_width, 62), shape),
}
