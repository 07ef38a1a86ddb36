"""What a recogniser is given: a place on the spine, and the parts before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from vitspec.recovery.part import PATCHES, TOKENS, Part, StreamView
from vitspec.recovery.reading import Reading
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import TensorView, labels_of
from vitspec.reference.parts import PartSpec, Stream
from vitspec.reference.parts.base import IMAGES
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Node, Value, between


@dataclass(frozen=True, eq=False)
class Region:
    spine: Spine
    start: Value
    last_known: StreamView  # where the last part that was read ends
    parts: tuple[Part, ...] = ()

    @property
    def follows_part(self) -> bool:
        """As opposed to a stretch that was not read."""
        return self.start in self.last_known.view.values

    @property
    def fork(self) -> Value | None:
        """Where the next branch leaves the stream, if it has a skip connection."""
        return self.spine.forks.get(self.start.level)

    @property
    def next_fork(self) -> Value | None:
        """Where the next attention leaves the stream."""
        return self.spine.fork_after(self.start.level)

    @property
    def blocks_before(self) -> int:
        return sum(level <= self.start.level for level in self.spine.attentions)

    @property
    def taps(self) -> dict[str, StreamView]:
        """The stages before this place that a long skip may read."""
        found = {
            f"{part.role}.output": part.end
            for part in self.parts
            if part.ends_block and part.end and part.role.startswith("blocks.")
        }
        found |= {part.kind: part.end for part in self.parts if part.kind == TOKENS and part.end}
        if self.parts and self.parts[0].kind == PATCHES and (image := self.parts[0].start):
            found[IMAGES] = image.at(TensorView(image.view.values, image.view.index.flatten(1).T))
        return {name: one for name, one in found.items() if one.view.shape[0] == one.stream.tokens}

    @property
    def ends_attention(self) -> bool:
        """Whether an attention lies behind, with no product since but its projection."""
        return any(0 <= self.start.level - level <= 1 for level in self.spine.attentions)

    def products(self, ahead: int) -> list[Node]:
        """The products that lie so many levels ahead."""
        return self.spine.products(self.start.level + ahead)

    def is_linear(self, *pattern: bool) -> bool:
        """Whether the next levels hold linear layers alone where `pattern` is true, and other products elsewhere."""
        levels = enumerate(pattern, self.start.level + 1)
        return all(level in self.spine.levels and self.spine.is_linear(level) == linear for level, linear in levels)

    @cached_property
    def carried(self) -> StreamView | None:
        """The last known stream, if each of its elements has a place of its own here."""
        known = self.last_known
        if self.follows_part:
            return known
        if not self.parts or self.start.numel() != known.view.index.numel():
            return None
        view = known.view.at(self.start)
        return replace(known, view=view, is_first_grid=False) if view.is_complete else None

    @cached_property
    def stream(self) -> StreamView | None:
        return self.carried or self._as_next_read()

    def part(
        self, reading: Reading, name: str, kind: str, spec: PartSpec | None, end: TensorView, location: Location | None
    ) -> Part:
        """The part from here to `end`."""
        start = self.stream
        assert start is not None
        after = replace(start, view=end, stream=spec.output(start.stream) if spec else start.stream)
        nodes = reading.nodes_between(start.view, end)
        return Part(name, kind, nodes, reading, location, None if reading.problems else spec, name, start, after)

    def _as_next_read(self) -> StreamView | None:
        """The rows that the next linear layer reads are taken to be the tokens."""
        readers = [node for node in self.products(1) if products.is_linear(node) and products.is_plain(node)]
        operands = [products.activation(node) for node in readers]
        labels = TensorView.whole(self.start).labels(between([self.start], operands))
        read = [
            products.rows(node, products.operands(node).index(operand), labels_of(operand, labels)).flatten(0, 1) - 1
            for node, operand in zip(readers, operands, strict=True)
        ]
        if len({one.shape[1] for one in read}) != 1:
            return None
        rows = torch.cat(read)
        index = rows[rows.amin(1) >= 0].unique(dim=0)
        if not len(index) or not index.numel() == len(index.unique()) == self.start.numel():
            return None
        return StreamView(
            TensorView((self.start,), index), Stream(0, (1, len(index)), index.shape[1]), False, False, None, False
        )


def latest(values: Sequence[Value]) -> Value:
    return max(values, key=lambda value: value.order)
