"""JAX's primitives in torch. Each takes the operands, the equation's parameters, and its result's shape and dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.jax.indexing import INDEXING

Shape = tuple[int, ...]


def _convert(x: Tensor, *, dtype: torch.dtype, **_: Any) -> Tensor:
    return x.to(dtype)


def _broadcast(x: Tensor, *, broadcast_dimensions: Sequence[int], shape: Shape, **_: Any) -> Tensor:
    sides = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sides.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _reshape(x: Tensor, *, dimensions: Shape | None = None, shape: Shape, **_: Any) -> Tensor:
    return (x if dimensions is None else x.permute(dimensions)).reshape(shape)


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


def _dot(left: Tensor, right: Tensor, *, dimension_numbers: Any, shape: Shape, dtype: torch.dtype, **_: Any) -> Tensor:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def matrices(x: Tensor, batch: Sequence[int], summed: Sequence[int], summed_first: bool) -> Tensor:
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        rows, columns = (summed, free) if summed_first else (free, summed)
        sides = [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
        return x.to(dtype).permute([*batch, *rows, *columns]).reshape([*(x.shape[axis] for axis in batch), *sides])

    first, second = matrices(left, left_batch, left_summed, False), matrices(right, right_batch, right_summed, True)
    # With an axis in front, so that a product over tokens looks the same as torch's own.
    return torch.matmul(first if left_batch else first[None], second).reshape(shape)


def _spread(x: Tensor, gaps: Sequence[int], fill: Tensor | float = 0) -> Tensor:
    """With so many elements between neighbours along each axis."""
    if not any(gaps):
        return x
    wide = x.new_full([n + max(n - 1, 0) * gap for n, gap in zip(x.shape, gaps, strict=True)], float(fill))
    wide[tuple(slice(None, None, gap + 1) for gap in gaps)] = x
    return wide


def _edged(x: Tensor, pairs: Sequence[Sequence[int]], fill: Tensor | float = 0) -> Tensor:
    flat = [int(amount) for pair in reversed(pairs) for amount in pair[:2]]
    return F.pad(x, flat, value=float(fill)) if any(flat) else x


def _pad(x: Tensor, fill: Tensor, *, padding_config: Sequence[Sequence[int]], **_: Any) -> Tensor:
    return _edged(_spread(x, [one[2] for one in padding_config], fill), padding_config, fill)


def _convolution(
    x: Tensor,
    kernel: Tensor,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    of_input, of_kernel, of_output = dimension_numbers
    x, kernel, rank = x.permute(of_input).to(dtype), kernel.permute(of_kernel).to(dtype), len(window_strides)
    if set(lhs_dilation) != {1} and set(window_strides) == {1} and feature_group_count == 1:
        turned = kernel.transpose(0, 1).flip(list(range(2, 2 + rank)))
        full = getattr(F, f"conv_transpose{rank}d")(x, turned, None, lhs_dilation, dilation=rhs_dilation)
        reaches = [(side - 1) * gap for side, gap in zip(kernel.shape[2:], rhs_dilation, strict=True)]
        result = _edged(full, [(low - n, high - n) for (low, high), n in zip(padding, reaches, strict=True)])
    else:
        x = _spread(x, [0, 0, *(gap - 1 for gap in lhs_dilation)])
        is_even = all(low == high >= 0 for low, high in padding)
        x, even = (x, [int(low) for low, _ in padding]) if is_even else (_edged(x, padding), 0)
        result = getattr(F, f"conv{rank}d")(x, kernel, None, window_strides, even, rhs_dilation, feature_group_count)
    return result.permute([list(of_output).index(axis) for axis in range(result.ndim)])


def _windows(reduce: Callable[..., Tensor], fill: float) -> Callable[..., Tensor]:
    def reduced(
        x: Tensor,
        *,
        window_dimensions: Sequence[int],
        window_strides: Sequence[int],
        padding: Sequence[tuple[int, int]],
        base_dilation: Sequence[int],
        window_dilation: Sequence[int],
        **_: Any,
    ) -> Tensor:
        rank, x = x.ndim, _edged(_spread(x, [gap - 1 for gap in base_dilation], fill), padding, fill)
        for axis, (side, step, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
            x = x.unfold(axis, (side - 1) * gap + 1, step)[..., ::gap]
        return reduce(x, list(range(rank, 2 * rank)))

    return reduced


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes, dtype, **_: function(x, [int(axis) for axis in axes]).to(dtype) if len(axes) else x


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)


def _cumulative(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axis, reverse, dtype, **_: (
        function(x.flip(axis), axis).flip(axis) if reverse else function(x, axis)
    ).to(dtype)


def _iota(*, dimension: int, shape: Shape, dtype: torch.dtype, **_: Any) -> Tensor:
    return _broadcast(torch.arange(shape[dimension]).to(dtype), broadcast_dimensions=[dimension], shape=shape)


def _sort(*operands: Tensor, dimension: int, num_keys: int, **_: Any) -> Sequence[Tensor]:
    for key in reversed(range(num_keys)):
        order = operands[key].argsort(dim=dimension, stable=True)
        operands = tuple(one.gather(dimension, order) for one in operands)
    return operands


def _top(x: Tensor, *, k: int, axis: int = -1, **_: Any) -> Sequence[Tensor]:
    return [one.narrow(axis, 0, k) for one in x.sort(dim=axis, descending=True, stable=True)]


def _divide(left: Tensor, right: Tensor) -> Tensor:
    is_whole = not (left.is_floating_point() or left.is_complex())
    return torch.div(left, right, rounding_mode="trunc") if is_whole else left / right


def _round(x: Tensor, *, rounding_method: Any, **_: Any) -> Tensor:
    return x.round() if int(rounding_method) else x.sign() * (x.abs() + 0.5).floor()


def _logical(of_bits: Callable[..., Tensor], of_truths: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands, dtype, **_: (of_truths if dtype is torch.bool else of_bits)(*operands)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


_SAME_NAME = """
    add sub mul neg abs sign floor ceil exp exp2 expm1 log log1p sqrt rsqrt square pow sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc eq ne lt le gt ge nextafter complex real imag
"""
_RENAMED: dict[str, Callable[..., Any]] = {
    **{"add_any": torch.add, "div": _divide, "rem": torch.fmod, "max": torch.maximum, "min": torch.minimum},
    **{"logistic": torch.sigmoid, "erf_inv": torch.erfinv, "is_finite": torch.isfinite, "conj": torch.conj_physical},
    **{"lt_to": torch.lt, "le_to": torch.le, "eq_to": torch.eq},
    "one_minus_square": lambda x: 1 - x.square(),
    "clamp": lambda low, x, high: x.clamp(low, high),
    "stop_gradient": lambda x: x.detach().clone(),  # the copy gives the cut a line of its own in the trace
}
_UNCHANGING = ("copy", "copy_p", "name", "device_put", "optimization_barrier", "sharding_constraint", "reshard")
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name)) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **dict.fromkeys(_UNCHANGING, _plain(lambda *operands: operands)),
    **{
        name: _logical(getattr(torch, f"bitwise_{name}"), getattr(torch, f"logical_{name}"))
        for name in ("and", "or", "xor", "not")
    },
    **INDEXING,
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
    "pad": _pad,
    "iota": _iota,
    "select_n": _select,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _windows(torch.sum, 0),
    "reduce_window_max": _windows(torch.amax, -math.inf),
    "reduce_window_min": _windows(torch.amin, math.inf),
    "reduce_sum": _reduction(torch.sum),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "reduce_prod": _reduction(_product),
    "reduce_and": _reduction(torch.all),
    "reduce_or": _reduction(torch.any),
    "argmax": _reduction(lambda x, axes: (x.byte() if x.dtype is torch.bool else x).argmax(axes[0])),
    "argmin": _reduction(lambda x, axes: (x.byte() if x.dtype is torch.bool else x).argmin(axes[0])),
    "cumsum": _cumulative(torch.cumsum),
    "cumprod": _cumulative(torch.cumprod),
    "sort": _sort,
    "top_k": _top,
}


def _uniform(low: Tensor, high: Tensor, *, shape: Shape, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.rand(shape, dtype=dtype) * (high - low) + low


def _bernoulli(chance: Tensor, *, shape: Shape, **_: Any) -> Tensor:
    return torch.empty(shape).bernoulli_(chance if chance.ndim else float(chance))


# In place of JAX's own samplers and of its source of bits, when the key is vitspec's. They take no key.
SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "_uniform": _uniform,
    "_bernoulli": _bernoulli,
    "_normal": lambda *, shape, dtype, **_: torch.randn(shape, dtype=dtype),
    "_randint": lambda low, high, *, shape, dtype, **_: (torch.rand(shape) * (high - low) + low).floor().to(dtype),
    "random_bits": lambda *, bit_width, shape, **_: torch.randint(2 ** min(bit_width, 62), shape),
}
