"""What a recogniser is given: a place on the spine, and the parts before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from vitspec.recovery.part import ATTENTION, PATCHES, TOKENS, Part, StreamView
from vitspec.recovery.reading import Reading
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import TensorView, labels_of
from vitspec.reference.parts import PartSpec, Stream
from vitspec.reference.parts.base import IMAGES
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between


@dataclass(frozen=True, eq=False)
class Region:
    """The rest of a trace from `start` on, with all that is known of what lies before it."""

    spine: Spine
    start: Value
    last_known: StreamView  # where the last part that was read ends
    parts: tuple[Part, ...] = ()

    @property
    def follows_part(self) -> bool:
        """Tell whether the region begins right after a part, and not after a stretch that was not read."""
        return self.start in self.last_known.view.values

    @property
    def fork(self) -> Value | None:
        """Return the value at which the next branch leaves the stream, if it has a skip connection."""
        return self.spine.forks.get(self.start.level)

    @property
    def next_fork(self) -> Value | None:
        """Return the value at which the next attention leaves the stream."""
        return self.spine.fork_after(self.start.level)

    @property
    def blocks_before(self) -> int:
        """Count the attentions before the region. A core counts as one if it has that place, whatever its products."""
        cores = [part for part in self.parts if part.core]
        inside = {node.output.level for part in cores for node in part.nodes if node.kind is Kind.PRODUCT}
        outside = [level for level in self.spine.attentions if level <= self.start.level and level not in inside]
        return len(outside) + sum(part.kind == ATTENTION for part in cores)

    @property
    def taps(self) -> dict[str, StreamView]:
        """Return the earlier stages that a long skip may read, by name, from blocks' outputs back to the image."""
        stages = {}
        for part in self.parts:
            if part.ends_block and part.end and part.role.startswith("blocks."):
                stages[f"{part.role}.output"] = part.end
        for part in self.parts:
            if part.kind == TOKENS and part.end:
                stages[TOKENS] = part.end
        if self.parts and self.parts[0].kind == PATCHES and self.parts[0].start:
            stages[IMAGES] = pixels_as_tokens(self.parts[0].start)
            if self.parts[0].end and not self.spine.as_released:
                stages |= {PATCHES: self.parts[0].end, **self.parts[0].maps}
        return {name: stage for name, stage in stages.items() if stage.view.shape[0] == stage.stream.tokens}

    @property
    def ends_attention(self) -> bool:
        """Tell whether an attention lies behind, with no product since but its projection."""
        if self.parts and self.parts[-1].core and self.start.level == self.last_known.view.values[0].level:
            return self.parts[-1].kind == ATTENTION
        return any(0 <= self.start.level - level <= 1 for level in self.spine.attentions)

    @property
    def blocks_may_begin(self) -> bool:
        """Tell whether the stem lies behind: the tokens have been read, or the first block's fork is reached."""
        first = self.spine.fork_after(0)
        return any(part.kind == TOKENS for part in self.parts) or (
            first is not None and self.start.order >= first.order
        )

    @property
    def is_due_an_mlp(self) -> bool:
        """Tell whether an attention lies just behind, and its MLP does not."""
        has_ended = self.follows_part and bool(self.parts) and self.parts[-1].ends_block
        return self.ends_attention and not has_ended

    def products(self, ahead: int) -> list[Node]:
        """List the products that lie so many levels ahead."""
        return self.spine.products(self.start.level + ahead)

    def is_linear(self, *pattern: bool) -> bool:
        """Tell whether the next levels hold linear layers alone where `pattern` is true, and other products elsewhere.

        An attention begins with `is_linear(True, False, False)`: the qkv layer, the scores, and the weighted values.
        """
        for level, linear in enumerate(pattern, self.start.level + 1):
            if level not in self.spine.levels or self.spine.is_linear(level) != linear:
                return False
        return True

    @cached_property
    def carried(self) -> StreamView | None:
        """Return the last known stream as it lies at `start`, if the labels bring each of its elements here."""
        known = self.last_known
        if self.follows_part:
            return known
        if not self.parts or self.start.numel() != known.view.index.numel():
            return None
        view = known.view.at(self.start)
        if not view.is_complete:
            return None
        return replace(known, view=view, is_first_grid=False)

    @cached_property
    def stream(self) -> StreamView | None:
        """Return the tokens at `start`: those that were carried here, or else the rows that the next layer reads."""
        return self.carried or self._as_next_read()

    def part(
        self, reading: Reading, name: str, kind: str, spec: PartSpec | None, end: TensorView, location: Location | None
    ) -> Part:
        """Make the part that runs from here to `end`. It keeps its spec only if the reading met no problem."""
        start = self.stream
        assert start is not None
        after = replace(start, view=end, stream=spec.output(start.stream) if spec else start.stream)
        nodes = reading.nodes_between(start.view, end)
        return Part(name, kind, nodes, reading, location, None if reading.problems else spec, name, start, after)

    def _as_next_read(self) -> StreamView | None:
        """Take the rows that the next linear layers read to be the tokens, if they hold each element just once.

        It is then not known which token is the class token, or where a patch lies.
        """
        readers = [node for node in self.products(1) if products.is_linear(node) and products.is_plain(node)]
        operands = [products.activation(node) for node in readers]
        labels = TensorView.whole(self.start).labels(between([self.start], operands))
        read = []
        for node, operand in zip(readers, operands, strict=True):
            side = products.operands(node).index(operand)
            read.append(products.rows(node, side, labels_of(operand, labels)).flatten(0, 1) - 1)
        if len({rows.shape[1] for rows in read}) != 1:
            return None
        rows = torch.cat(read)
        index = rows[rows.amin(1) >= 0].unique(dim=0)
        if not len(index) or not index.numel() == len(index.unique()) == self.start.numel():
            return None
        view, stream = TensorView((self.start,), index), Stream(0, (1, len(index)), index.shape[1])
        return StreamView(view, stream, has_prefix=False, has_grid=False, is_first_grid=False)


def pixels_as_tokens(image: StreamView) -> StreamView:
    """Turn the view of an image as [channels, *sides] into one of [pixels, channels], like any other map's."""
    return image.at(TensorView(image.view.values, image.view.index.flatten(1).T))


def latest(values: Sequence[Value]) -> Value:
    """Return the value that is computed last."""
    return max(values, key=lambda value: value.order)
