"""A whole ViT as plain values: all that it computes, but for its weights and how it stores them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from vitspec.reference.parts import BlockSpec, ChainSpec, NormSpec, PartSpec, PatchSpec, Steps, Stream


@dataclass(frozen=True)
class Architecture(PartSpec):
    """Tokens are always ordered prefix first, then patches row by row, whatever the model's own order."""

    image_size: tuple[int, int]
    patch_size: tuple[int, int]
    channels: int
    width: int
    patch_embed: PatchSpec
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]
    input_norm: NormSpec | None
    blocks: tuple[BlockSpec, ...]
    readouts: tuple[Steps, ...]  # a chain of steps for each output, the main one first

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size[0], self.image_size[1] // self.patch_size[1]

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.patches

    @property
    def stream(self) -> Stream:
        return Stream(self.prefix_tokens, self.grid, self.width)

    def _corrected(self, clauses: Collection[str]) -> "Architecture":
        main = ChainSpec(self.readouts[0]).giving_logits(self.prefix_tokens).steps
        return replace(self, readouts=(main, *self.readouts[1:])) if "structure.readout" in clauses else self
