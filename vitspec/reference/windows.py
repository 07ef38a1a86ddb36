"""Windows on a grid of any number of axes: who lies in which, who may see whom, and at what offset."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

PADDING = -1  # in place of a token's number


@dataclass(frozen=True)
class Windows:
    """The grid is padded to a whole number of windows, rolled back by `shift`, and cut. Each tuple is by axis."""

    size: tuple[int, ...]
    shift: tuple[int, ...]
    before: tuple[int, ...]  # the padding in front of the grid; that behind it is whatever is still missing
    strided: tuple[bool, ...]  # a window takes every n-th token along that axis, where n is the number of windows
    sees_padding: bool = False

    @classmethod
    def plain(cls, size: tuple[int, ...], shift: tuple[int, ...] | None = None) -> "Windows":
        return cls(size, shift or (0,) * len(size), (0,) * len(size), (False,) * len(size))

    def slots(self, grid: tuple[int, ...]) -> Int[Tensor, "windows slots"]:
        """The token in each slot of each window, both row by row."""
        tokens = torch.arange(math.prod(grid)).view(grid)
        ends = [(first, -(first + side) % size) for first, side, size in zip(self.before, grid, self.size, strict=True)]
        return self._cut(F.pad(tokens, [amount for pair in reversed(ends) for amount in pair], value=PADDING))

    def allowed(self, grid: tuple[int, ...]) -> Bool[Tensor, "windows queries keys"]:
        """Tokens that the shift has brought round an edge see only each other."""
        sides = [
            first + side + -(first + side) % n for first, side, n in zip(self.before, grid, self.size, strict=True)
        ]
        came_round = torch.meshgrid(
            *(torch.arange(side) < shift for side, shift in zip(sides, self.shift, strict=True)), indexing="ij"
        )
        region = self._cut(torch.stack([one * 2**axis for axis, one in enumerate(came_round)]).sum(0))
        allowed = region[:, :, None] == region[:, None, :]
        if self.sees_padding:
            return allowed
        is_token = self.slots(grid) != PADDING
        return allowed & (is_token[:, :, None] == is_token[:, None, :])  # so that no row of padding is left empty

    def offsets(self, axes: tuple[int, ...] | None = None) -> Int[Tensor, "queries keys"]:
        """For each pair of slots, a number for its offset along `axes`, from 0 to `offset_count`."""
        places = torch.unravel_index(torch.arange(math.prod(self.size)), self.size)
        number = torch.zeros(len(places[0]), len(places[0]), dtype=torch.long)
        for axis in range(len(self.size)) if axes is None else axes:
            number = number * (2 * self.size[axis] - 1) + places[axis][:, None] - places[axis] + self.size[axis] - 1
        return number

    def offset_count(self, axes: tuple[int, ...] | None = None) -> int:
        return math.prod(2 * size - 1 for axis, size in enumerate(self.size) if axes is None or axis in axes)

    def split(self, x: Float[Tensor, "batch tokens width"], grid: tuple[int, ...]) -> Float[Tensor, "all slots width"]:
        with_zeros = F.pad(x, (0, 0, 0, 1))  # as its last token, which PADDING picks
        return rearrange(with_zeros[:, self.slots(grid)], "b windows slots d -> (b windows) slots d")

    def merge(self, x: Float[Tensor, "all slots width"], grid: tuple[int, ...]) -> Float[Tensor, "batch tokens width"]:
        slots = self.slots(grid)
        x = rearrange(x, "(b windows) slots d -> b (windows slots) d", windows=len(slots))
        return x[:, slots.flatten().argsort()[-math.prod(grid) :]]

    def words(self) -> str:
        kind = "strided " * any(self.strided) + "shifted " * any(self.shift + self.before)
        return f"{kind}windows of {'x'.join(map(str, self.size))}"

    def _cut(self, padded: Tensor) -> Tensor:
        axes = range(padded.ndim)
        split = " ".join(f"(slot{n} window{n})" if self.strided[n] else f"(window{n} slot{n})" for n in axes)
        windows, slots = (" ".join(f"{name}{n}" for n in axes) for name in ("window", "slot"))
        rolled = padded.roll([-shift for shift in self.shift], list(axes))
        return rearrange(rolled, f"{split} -> ({windows}) ({slots})", **{f"slot{n}": self.size[n] for n in axes})
