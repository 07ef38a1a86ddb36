"""Keep the maps that have been met so far, the step that made each, and where their elements lie in the trace."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vitspec.recovery.measurements import MeasuredNorm
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading
from vitspec.recovery.sources import Source
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import GraphSpec, NormSpec, PartSpec, Stream, TakeSpec, Tap
from vitspec.reference.parts.graph import result_of
from vitspec.results import Location
from vitspec.tracing.graph import Value
from vitspec.tracing.numbering import numbered

NONE = -1  # in place of a map, a token or a channel, for an element that comes from no map


@dataclass(frozen=True, eq=False)
class Map:
    """One feature map of [tokens, channels], whose elements are labelled row by row from `first_label` on."""

    stream: Stream
    first_label: int
    step: PartSpec | None = None  # None for an input
    reads: tuple[int, ...] = ()  # the numbers of the maps that the step takes
    location: Location | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)  # of the step's tensors, by their names in its module


class Ledger:
    """The feature maps of a stem, a neck or a dense head, numbered in the order in which they are met.

    Map 0 is the stream, and the `taps`, which are earlier stages that a long skip may read, come next. Every element of
    every map has a label of its own: if map 0 is [4, 3], it has 1 to 12, and map 1 begins at 13. The labels go through
    the operators that only move elements, so `decode` can say what any operand holds, in whatever layout.
    """

    def __init__(self, reading: Reading, start: StreamView, taps: Mapping[str, StreamView]) -> None:
        self.reading, self.start, self.stages = reading, start, list(taps)
        self.maps: list[Map] = []
        self.labels: dict[Value, Tensor] = {}
        self.homes: dict[int, TensorView] = {}  # where a map was computed
        inputs = [start, *taps.values()]
        for stage in inputs:
            self.maps.append(Map(stage.stream, self._next_label))
        for number in reversed(range(len(inputs))):  # the stream wins where it is a tap too
            self.lies_at(number, inputs[number].view)

    def __getitem__(self, number: int) -> Stream:
        return self.maps[number].stream

    def add(self, step: PartSpec, *reads: int, location: Location | None = None, **sources: Source | None) -> int:
        """Enter the map that `step` makes of the maps `reads`, and return its number.

        A step without weights that has been taken on the same maps before is not entered again.
        """
        given = {name: source for name, source in sources.items() if source}
        for number, known in enumerate(self.maps):
            if (known.step, known.reads) == (step, reads) and not (given or known.sources):
                return number
        stream = result_of(step, [self[number] for number in reads])
        self.maps.append(Map(stream, self._next_label, step, reads, location, given))
        return len(self.maps) - 1

    def patches_of(self, number: int, location: Location | None) -> int:
        """Return the number of a map without its prefix tokens."""
        if not self[number].prefix:
            return number
        return self.add(TakeSpec(), number, location=location)

    def amended(self, number: int, field_name: str, **sources: Source) -> int:
        """Enter the step that made a map again, with the gain or bias that followed it, and return the new number."""
        known = self.maps[number]
        assert known.step is not None
        step = replace(known.step, **{field_name: True})
        return self.add(step, *known.reads, location=known.location, **{**known.sources, **sources})

    def lies_at(self, number: int, view: TensorView) -> None:
        """Record where in the trace a map is computed, and put its labels there."""
        self.homes[number] = view
        self.labels |= view.fill(numbered(view.shape, self.maps[number].first_label), blank=True)

    def decode(self, view: TensorView) -> tuple[Tensor, Tensor, Tensor]:
        """Return the map, the token and the channel of each element of a view, with NONE for one from no map."""
        labels = [self.labels[value] if value in self.labels else torch.zeros(value.shape) for value in view.values]
        label = view.read(labels).long().contiguous()  # or bucketize warns, among the user's own warnings
        firsts = torch.tensor([known.first_label for known in self.maps])
        widths = torch.tensor([known.stream.width for known in self.maps])
        number = torch.bucketize(label, firsts, right=True) - 1
        place, width = label - firsts[number], widths[number]
        token = place // width
        channel = place - token * width
        is_blank = label == 0
        return number, token.masked_fill(is_blank, NONE), channel.masked_fill(is_blank, NONE)

    def leading_to(self, last: int) -> set[int]:
        """Return the numbers of the stream, of the map `last`, and of all that it is made from."""
        needed = {0, last}
        for number in range(last, 0, -1):
            if number in needed:
                needed.update(self.maps[number].reads)
        return needed

    def graph(self, role: str, last: int) -> GraphSpec:
        """Return the spec of the steps that lead to the map `last`, and give their tensors to the module at `role`."""
        needed = self.leading_to(last)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        steps: list[PartSpec] = []
        reads, taps = [], []
        for number in sorted(needed - {0}):
            known = self.maps[number]
            if known.step is None:
                taps.append(Tap(self.stages[number - 1], known.stream))
                continue
            self.reading.assign(f"{role}.steps.{len(steps)}", known.location, **known.sources)
            if isinstance(known.step, NormSpec):
                self.reading.measure(MeasuredNorm(known.location, known.step))
            steps.append(known.step)
            reads.append(tuple(renumbered[old] for old in known.reads))
        return GraphSpec(tuple(steps), tuple(reads), tuple(taps))

    @property
    def is_between_blocks(self) -> bool:
        """Tell whether the maps belong to a neck, with an attention before them and another after."""
        level, attentions = self.start.view.values[0].level, self.reading.spine.attentions
        return bool(attentions) and attentions[0] <= level < attentions[-1]

    @property
    def _next_label(self) -> int:
        if not self.maps:
            return 1
        last = self.maps[-1]
        return last.first_label + last.stream.tokens * last.stream.width
