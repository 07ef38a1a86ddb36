"""The weights of a core as *units*, which are what a matching pairs.

Both cores read the same features of the stream, and write the same. So a row of weights along those features stays
together, and is one unit: a layer from 768 features to 2304 has 2304 units, and not two million. Any other weight is a
unit by itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from vitspec.numerics import largest, noise, same
from vitspec.recovery.program import Program
from vitspec.tolerances import EXACT, UNMOVED
from vitspec.tracing.graph import computing

_VECTOR = 0.5  # the usual size of a drawn gain or bias
_CALM_DRAWS, _MOST_DRAWS = 3, 16  # a unit is idle once so many draws in a row have woken no other
_NUDGE = 1e-13  # breaks a tie, and moves nothing else
_TIE = 1e-11  # numbers this near, in proportion, differ only by rounding or by a nudge
_MOST_WAYPOINTS = 48  # each takes a backward pass


@dataclass(frozen=True, eq=False)
class Units:
    """The rows of all tensors come first, and then the single weights. Those that no result depends on are left out."""

    program: Program
    fixed: Mapping[int, Tensor]  # the tensors that are no weights, by their number
    axes: Mapping[int, int] = field(default_factory=dict)  # for each tensor of rows, the axis of the stream's features
    is_live: Tensor | None = None  # for each unit, before the idle ones were left out
    draws: int = 1  # that it took to wake all the others

    @cached_property
    def _free(self) -> list[int]:
        """The numbers of the tensors of weights, in the order of their units."""
        free = [number for number in range(len(self.program.tensors)) if number not in self.fixed]
        return sorted(free, key=lambda number: number not in self.axes)

    @cached_property
    def _counts(self) -> list[int]:
        shapes = {number: self.program.tensors[number].shape for number in self._free}
        return [shape.numel() // (self.width if number in self.axes else 1) for number, shape in shapes.items()]

    @property
    def width(self) -> int:
        return self.program.reads.shape[1]

    def _live(self, per_unit: Tensor) -> Tensor:
        return per_unit if self.is_live is None else per_unit[self.is_live]

    def _by_tensor(self, per_tensor: Sequence[float], dtype: torch.dtype) -> Tensor:
        counts = torch.tensor(self._counts, dtype=torch.long)
        return self._live(torch.tensor(per_tensor, dtype=dtype).repeat_interleave(counts))

    @cached_property
    def is_row(self) -> Tensor:
        return self._by_tensor([number in self.axes for number in self._free], torch.bool)

    @cached_property
    def tensor_numbers(self) -> Tensor:
        return self._by_tensor(range(len(self._free)), torch.long)

    @cached_property
    def is_positive(self) -> Tensor:
        """Whether a unit is of a vector, which may be a variance or go into a logarithm."""
        return self._by_tensor([_is_vector(self.program.tensors[number].shape) for number in self._free], torch.bool)

    @cached_property
    def magnitudes(self) -> Tensor:
        return self._by_tensor([_magnitude(self.program.tensors[number].shape) for number in self._free], torch.float64)

    @property
    def counts(self) -> tuple[int, int]:
        """How many rows it has, and how many single weights."""
        return int(self.is_row.sum()), int((~self.is_row).sum())

    def tensors(self, rows: Tensor, singles: Tensor, idle: float = _VECTOR) -> list[Tensor]:
        """Lay out the values of the units as the program's tensors. The idle units get `idle`."""
        if self.is_live is not None:
            row_count = sum(
                count for number, count in zip(self._free, self._counts, strict=True) if number in self.axes
            )
            rows = _spread(rows, self.is_live[:row_count], idle)
            singles = _spread(singles, self.is_live[row_count:], idle)
        tensors, start = dict(self.fixed), 0
        for number, count in zip(self._free, self._counts, strict=True):
            shape = list(self.program.tensors[number].shape)
            if number in self.axes:
                del shape[self.axes[number]]
                tensors[number] = rows[start : start + count].view(*shape, -1).movedim(-1, self.axes[number])
            else:
                tensors[number] = singles[start - len(rows) : start - len(rows) + count].view(shape)
            start += count
        return [tensors[number] for number in range(len(tensors))]

    def units_of(self, tensors: Mapping[int, Tensor] | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Undo `tensors`: return the rows [units, width] and the single weights."""
        like = tensors[self._free[0]] if self._free else torch.zeros(0, dtype=torch.float64)
        rows, singles = [like.new_zeros(0, self.width)], [like.new_zeros(0)]
        for number in self._free:
            if number in self.axes:
                rows.append(tensors[number].movedim(self.axes[number], -1).reshape(-1, self.width))
            else:
                singles.append(tensors[number].flatten())
        all_rows, all_singles = torch.cat(rows), torch.cat(singles)
        if self.is_live is None:
            return all_rows, all_singles
        return all_rows[self.is_live[: len(all_rows)]], all_singles[self.is_live[len(all_rows) :]]

    def drawn(self, seed: int) -> list[Tensor]:
        """Draw a value of its own for each weight."""
        tensors = []
        for number, value in enumerate(self.program.tensors):
            if number in self.fixed:
                tensors.append(self.fixed[number])
            else:
                drawn = noise(value.shape, 1000 * seed + number)
                tensors.append(_magnitude(value.shape) * (0.5 + drawn.sigmoid() if _is_vector(value.shape) else drawn))
        return tensors

    def nudged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Move each weight by a few roundings."""
        moved = list(tensors)
        for number in self._free:
            moved[number] = tensors[number] * (1 + _NUDGE * noise(tensors[number].shape, number))
        return moved

    def run(self, x: Tensor, tensors: Sequence[Tensor], seed: int) -> tuple[Tensor, Tensor]:
        """Return the result, and a number for each unit: its gradient for a direction that the seed decides."""
        with torch.enable_grad():
            leaves = self._as_leaves(tensors)
            result = self._sharing_ties(x, leaves)
            gradients = self._gradients(result, leaves, noise(result.shape, seed + 3))
        return result.detach(), self._marks(gradients, seed)

    @cached_property
    def _sharing_ties(self) -> Program:
        """The program, with the gradient of each maximum shared among the elements that reach it but for rounding."""
        nodes = []
        for node in self.program.nodes:
            is_extreme = node.name in ("amax", "amin", "max", "min") and len(node.inputs) == 1
            if is_extreme and node.output.is_floating_point():
                node = replace(
                    node, op=partial(_shared_extreme, node.op, torch.amax if "max" in node.name else torch.amin)
                )
            nodes.append(node)
        return replace(self.program, nodes=tuple(nodes))

    def _marks(self, gradients: Mapping[int, Tensor], seed: int) -> Tensor:
        """Make one number of each unit's gradient."""
        direction, marks = noise((self.width,), seed + 4), [torch.zeros(0, dtype=torch.float64)]
        for number in self._free:
            gradient = gradients[number]
            marks.append(
                (gradient.movedim(self.axes[number], -1) @ direction if number in self.axes else gradient).flatten()
            )
        return self._live(torch.cat(marks))

    def _as_leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().requires_grad_(number not in self.fixed) for number, tensor in enumerate(tensors)]

    def _gradients(self, result: Tensor, leaves: Sequence[Tensor], direction: Tensor) -> dict[int, Tensor]:
        free = [leaves[number] for number in self._free]
        if not (free and result.requires_grad):
            return {number: torch.zeros_like(leaves[number]) for number in self._free}
        found = torch.autograd.grad(result, free, direction, retain_graph=True, materialize_grads=True)
        return dict(zip(self._free, found, strict=True))

    @cached_property
    def groups(self) -> Tensor:
        """Number the units so that two have one number only if the same operators take them, in the same places."""
        operands = {value: None for node in computing(self.program.nodes) for value in node.inputs if value.stored}
        waypoints = [value for value in operands if value.is_floating_point()]
        waypoints = waypoints[:: math.ceil(len(waypoints) / _MOST_WAYPOINTS) or 1]
        groups = self.tensor_numbers
        with torch.enable_grad():
            leaves = self._as_leaves(self.drawn(seed=1))
            for result in self.program.values(waypoints, noise(self.program.reads.shape), leaves):
                marks = self._marks(self._gradients(result, leaves, noise(result.shape)), seed=1)
                groups = (2 * groups + (marks.abs() > UNMOVED * largest(marks))).unique(return_inverse=True)[1]
        return groups

    def with_rows(self) -> "Units":
        """Find the axes that run along the stream's features.

        Take some features out of the input, or out of the direction of the gradient. A weight that serves one of those
        alone then has a gradient of exactly zero. It may take several draws until each expert has been chosen.
        """
        is_kept = noise((self.width,)) > 0
        is_kept[0], is_kept[-1] = True, False
        axes: dict[int, int] = {}
        silent = set(product(self._free, (0, 1)))  # each tensor, in each of the two trials
        for draw in range(1, _MOST_DRAWS + 1):
            x, direction = noise(self.program.reads.shape, draw - 1), noise(self.program.gives.shape, draw)
            for trial, (given, towards) in enumerate([(x * is_kept, direction), (x, direction * is_kept)]):
                with torch.enable_grad():
                    leaves = self._as_leaves(self.drawn(draw))
                    gradients = self._gradients(self.program(given, leaves), leaves, towards)
                for number, gradient in gradients.items():
                    if (number, trial) in silent and gradient.any():
                        silent.remove((number, trial))
                        for axis in _axes_marked_by(gradient, is_kept):
                            axes.setdefault(number, axis)
            if not silent:
                break
        return replace(self, axes=axes)

    def without_idle(self) -> "Units":
        """Leave out the units that change no result, such as a bias on the keys that a softmax cancels."""
        is_live, draws, calm = torch.zeros(sum(self._counts), dtype=torch.bool), 0, 0
        while not is_live.all() and calm < _CALM_DRAWS and draws < _MOST_DRAWS:
            draws += 1
            x, tensors = noise(self.program.reads.shape, draws), self.drawn(draws)
            result, marks = self.run(x, tensors, draws)
            is_woken = (marks.abs() > UNMOVED * largest(marks)) & ~is_live
            is_live, calm = is_live | is_woken, 0 if is_woken.any() else calm + 1
        if is_live.all():
            return replace(self, draws=max(draws, 1))
        live = replace(self, is_live=is_live, draws=draws - calm)
        # A weight that only steers a choice has no gradient either.
        is_idle = same(self.program(x, live.tensors(*live.units_of(tensors))), result, EXACT)
        return live if is_idle else replace(self, draws=draws)


def _axes_marked_by(gradient: Tensor, is_kept: Tensor) -> Iterator[int]:
    for axis, length in enumerate(gradient.shape):
        if length == len(is_kept) and torch.equal(gradient.movedim(axis, 0).reshape(length, -1).any(1), is_kept):
            yield axis


def _shared_extreme(op: Callable[..., Any], extreme: Callable[..., Tensor], x: Tensor, *options: Any) -> Any:
    """Run `op`, with the gradient that `extreme` has once all that is nearly the extreme equals it."""
    gap = (extreme(x, options[0] if options else (), keepdim=True) - x).detach()
    is_tied = gap.abs() <= _TIE * x.detach().nan_to_num(0, 0, 0).abs().max()
    result, values = op(x, *options), extreme(x + torch.where(is_tied, gap, 0), *options)
    return values if isinstance(result, Tensor) else (values, *result[1:])


def _is_vector(shape: Sequence[int]) -> bool:
    return sum(side > 1 for side in shape) < 2


def _magnitude(shape: Sequence[int]) -> float:
    """Return a size for a tensor's elements that keeps results near 1, whichever of its axes is summed over."""
    return _VECTOR if _is_vector(shape) else _VECTOR / math.sqrt(max(shape))


def _spread(values: Tensor, is_live: Tensor, idle: float) -> Tensor:
    if is_live.all():
        return values
    return values.new_full((len(is_live), *values.shape[1:]), idle).index_put_((is_live,), values)
