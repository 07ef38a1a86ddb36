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
        """Make windows of neighbouring tokens, with no padding in front."""
        return cls(size, shift or (0,) * len(size), (0,) * len(size), (False,) * len(size))

    def slots(self, grid: tuple[int, ...]) -> Int[Tensor, "windows slots"]:
        """Return the token in each slot of each window, both row by row."""
        tokens = torch.arange(math.prod(grid)).view(grid)
        amounts: list[int] = []
        for before, after in zip(self.before, self._after(grid), strict=True):
            amounts = [before, after, *amounts]  # F.pad begins with the last axis
        return self._cut(F.pad(tokens, amounts, value=PADDING))

    def allowed(self, grid: tuple[int, ...]) -> Bool[Tensor, "windows queries keys"]:
        """Tell which slots may see which. Tokens that the shift has brought round an edge see only each other."""
        came_round = []
        for before, side, after, shift in zip(self.before, grid, self._after(grid), self.shift, strict=True):
            came_round.append(torch.arange(before + side + after) < shift)
        bits = [along * 2**axis for axis, along in enumerate(torch.meshgrid(*came_round, indexing="ij"))]
        region = self._cut(torch.stack(bits).sum(0))
        allowed = region[:, :, None] == region[:, None, :]
        if self.sees_padding:
            return allowed
        is_token = self.slots(grid) != PADDING
        return allowed & (is_token[:, :, None] == is_token[:, None, :])  # so that no row of padding is left empty

    def offsets(self, axes: tuple[int, ...] | None = None, keys: tuple[int, ...] = ()) -> Int[Tensor, "queries keys"]:
        """Number each pair of slots by its offset along `axes`, or along all, from 0 to `offset_count`.

        The keys may cover the window with another grid, `keys`. An offset then counts cells of the finer one.
        """
        keys = keys or self.size
        of_queries, of_keys = (torch.unravel_index(torch.arange(math.prod(grid)), grid) for grid in (self.size, keys))
        number = torch.zeros(math.prod(self.size), math.prod(keys), dtype=torch.long)
        for axis in self._chosen(axes):
            own, other = self.size[axis], keys[axis]
            offset = (of_queries[axis][:, None] * other + (other - 1 - of_keys[axis]) * own) // min(own, other)
            number = number * (2 * max(own, other) - 1) + offset
        return number

    def offset_count(self, axes: tuple[int, ...] | None = None, keys: tuple[int, ...] = ()) -> int:
        return math.prod(2 * max(self.size[axis], (keys or self.size)[axis]) - 1 for axis in self._chosen(axes))

    def split(self, x: Float[Tensor, "batch tokens width"], grid: tuple[int, ...]) -> Float[Tensor, "all slots width"]:
        """Make each window an item of the batch, with zeros for its padding."""
        with_zeros = F.pad(x, (0, 0, 0, 1))  # as its last token, which PADDING picks
        return rearrange(with_zeros[:, self.slots(grid)], "b windows slots d -> (b windows) slots d")

    def merge(self, x: Float[Tensor, "all slots width"], grid: tuple[int, ...]) -> Float[Tensor, "batch tokens width"]:
        """Put the tokens of `split` back in their places, without the padding."""
        slots = self.slots(grid)
        x = rearrange(x, "(b windows) slots d -> b (windows slots) d", windows=len(slots))
        return x[:, slots.flatten().argsort()[-math.prod(grid) :]]

    def words(self) -> str:
        words = f"windows of {'x'.join(map(str, self.size))}"
        if any(self.shift + self.before):
            words = f"shifted {words}"
        if any(self.strided):
            words = f"strided {words}"
        return words

    def _after(self, grid: tuple[int, ...]) -> list[int]:
        """Return the padding behind the grid, along each axis."""
        return [-(before + side) % size for before, side, size in zip(self.before, grid, self.size, strict=True)]

    def _chosen(self, axes: tuple[int, ...] | None) -> tuple[int, ...]:
        return tuple(range(len(self.size))) if axes is None else axes

    def _cut(self, padded: Tensor) -> Tensor:
        """Roll a padded grid and cut it into [windows, slots]."""
        sides, windows, slots = [], [], []
        for axis, is_strided in enumerate(self.strided):
            window, slot = f"window{axis}", f"slot{axis}"
            sides.append(f"({slot} {window})" if is_strided else f"({window} {slot})")
            windows.append(window)
            slots.append(slot)
        rolled = padded.roll([-shift for shift in self.shift], list(range(padded.ndim)))
        pattern = f"{' '.join(sides)} -> ({' '.join(windows)}) ({' '.join(slots)})"
        return rearrange(rolled, pattern, **dict(zip(slots, self.size, strict=True)))
