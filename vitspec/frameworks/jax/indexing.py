"""JAX's primitives that read or write at indices, in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class OutOfRange(IndexError):
    """The model's own slip, which torch would have raised too."""


def _slice(
    x: Tensor, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None, **_: Any
) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _box(x: Tensor, starts: Sequence[Tensor], sides: Sequence[int]) -> tuple[slice, ...]:
    """JAX moves a slice that would stick out."""
    firsts = (min(max(int(start), 0), n - side) for start, n, side in zip(starts, x.shape, sides, strict=True))
    return tuple(slice(first, first + side) for first, side in zip(firsts, sides, strict=True))


def _update(x: Tensor, update: Tensor, *starts: Tensor, **_: Any) -> Tensor:
    updated = x.clone()
    updated[_box(x, starts, update.shape)] = update
    return updated


def _places(
    x: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batched: Sequence[int],
    batched_in_indices: Sequence[int],
) -> tuple[tuple[Tensor, ...], Tensor]:
    """For each element of a result of `shape`, its place along each axis of `x`, and whether its window lies inside."""

    def along(axis: int) -> Tensor:
        return torch.arange(shape[axis]).reshape([-1 if one == axis else 1 for one in range(len(shape))])

    outer = [axis for axis in range(len(shape)) if axis not in window_axes]
    spread = [1 if axis in window_axes else side for axis, side in enumerate(shape)]
    windows = dict(zip((axis for axis in range(x.ndim) if axis not in (*dropped, *batched)), window_axes, strict=True))
    places, inside = [], torch.ones(spread, dtype=torch.bool)
    for axis, length in enumerate(x.shape):
        place = along(windows[axis]) if axis in windows else torch.zeros(spread, dtype=torch.int64)
        if axis in batched:
            place = along(outer[batched_in_indices[batched.index(axis)]])
        if axis in indexed:
            start = indices[..., indexed.index(axis)].long().reshape(spread)
            moved = start.clamp(0, length - (shape[windows[axis]] if axis in windows else 1))
            place, inside = place + moved, inside & (moved == start)
        places.append(place.expand(tuple(shape)))
    return tuple(places), inside


def _gather(
    x: Tensor, indices: Tensor, *, dimension_numbers: Any, mode: Any, fill_value: Any, shape: Sequence[int], **_: Any
) -> Tensor:
    places, inside = _places(x, indices, shape, *dimension_numbers)
    if mode.name != "FILL_OR_DROP" or inside.all():
        return x[places]
    if math.isnan(fill_value):
        raise OutOfRange(f"An index is out of range for an array of shape {list(x.shape)}, so JAX gives NaN")
    return torch.where(inside, x[places], fill_value)


def _scatter(accumulate: bool) -> Callable[..., Tensor]:
    def scattered(
        x: Tensor, indices: Tensor, updates: Tensor, *, dimension_numbers: Any, mode: Any, **_: Any
    ) -> Tensor:
        places, inside = _places(x, indices, updates.shape, *dimension_numbers)
        if mode.name != "CLIP" and not inside.all():
            kept = inside.expand(updates.shape)
            places, updates = tuple(place[kept] for place in places), updates[kept]
        return x.index_put(places, updates, accumulate)

    return scattered


INDEXING: dict[str, Callable[..., Tensor]] = {
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, shape, **_: x[_box(x, starts, shape)],
    "dynamic_update_slice": _update,
    "gather": _gather,
    "scatter": _scatter(accumulate=False),
    "scatter-add": _scatter(accumulate=True),
}
