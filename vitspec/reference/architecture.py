"""A whole ViT as plain values: all that it computes, but for its weights and how it stores them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from vitspec.reference.parts import (
    BlockSpec,
    ChainSpec,
    ClassBlocksSpec,
    NormSpec,
    PartSpec,
    PatchEmbedSpec,
    PatchSpec,
    StemSpec,
    Steps,
    Stream,
    TokenSpec,
)


@dataclass(frozen=True)
class Architecture(PartSpec):
    """Tokens are always ordered prefix first, then patches row by row, whatever the model's own order."""

    image_size: tuple[int, ...]
    patch_size: tuple[int, ...]  # behind a stem, how far apart the tokens lie
    channels: int
    width: int  # where the first block begins, as are the prefix and the positions
    patch_embed: PatchSpec | StemSpec
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]
    input_norm: NormSpec | None
    blocks: tuple[BlockSpec, ...]
    readouts: tuple[Steps, ...]  # a chain of steps for each output, the main one first
    kept_patches: int | None = None
    class_blocks: ClassBlocksSpec | None = None
    channel_axis: int = 0  # in one sample: 1 for a clip [T, C, H, W]

    @property
    def image(self) -> Stream:
        return Stream(0, self.image_size, self.channels)

    @property
    def embedding(self) -> PatchEmbedSpec | StemSpec:
        own = self.patch_embed
        return own if isinstance(own, StemSpec) else PatchEmbedSpec(self.patch_size, self.width, own)

    @property
    def token_embed(self) -> TokenSpec:
        return TokenSpec(self.prefix_tokens, self.positions, self.kept_patches)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.embedding.output(self.image).grid

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def tokens(self) -> int:
        return self.stream.tokens

    @property
    def stream(self) -> Stream:
        """The stream that enters the first block."""
        return self.token_embed.output(self.embedding.output(self.image))

    @property
    def last_stream(self) -> Stream:
        """The stream that the readouts take."""
        *_, (last, before) = self.with_inputs()
        return last.output(before)

    def with_inputs(self) -> Iterator[tuple[BlockSpec | ClassBlocksSpec, Stream]]:
        """Yield each block, and last any class blocks, with the stream that it takes."""
        stream = self.stream
        for block in self.blocks:
            yield block, stream
            stream = block.output(stream)
        if self.class_blocks:
            yield self.class_blocks, stream

    def in_usual_order(self) -> tuple["Architecture", list[int]]:
        """Put the main readout's steps in their usual order. Also returns the place that each had before."""
        main, *others = self.readouts
        order = ChainSpec(main).usual_order()
        return replace(self, readouts=(tuple(main[place] for place in order), *others)), order

    def _corrected(self, clauses: Collection[str]) -> "Architecture":
        if "structure.readout" not in clauses:
            return self
        main = ChainSpec(self.readouts[0]).giving_logits(self.last_stream.prefix).steps
        return replace(self, readouts=(main, *self.readouts[1:]))
