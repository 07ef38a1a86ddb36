"""The maps that have been met so far, the step that made each, and where their elements lie in the trace."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vitspec.recovery.measurements import Norm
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
    stream: Stream
    first_label: int
    step: PartSpec | None = None  # None for an input
    reads: tuple[int, ...] = ()
    location: Location | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)


class Ledger:
    """Every element of every map has a label of its own. Maps are known by their numbers, and the stream's is 0."""

    def __init__(self, reading: Reading, start: StreamView, taps: Mapping[str, StreamView]) -> None:
        self.reading, self.start, self.stages = reading, start, list(taps)
        self.maps: list[Map] = []
        self.labels: dict[Value, Tensor] = {}
        self.homes: dict[int, TensorView] = {}  # where a map was computed
        for one in (start, *taps.values()):
            self.maps.append(Map(one.stream, self._next_label))
        for number, one in reversed(list(enumerate((start, *taps.values())))):  # the stream wins where it is a tap too
            self.lies_at(number, one.view)

    def __getitem__(self, number: int) -> Stream:
        return self.maps[number].stream

    def add(self, step: PartSpec, *reads: int, location: Location | None = None, **sources: Source | None) -> int:
        given = {name: source for name, source in sources.items() if source}
        for number, known in enumerate(self.maps):
            if (known.step, known.reads) == (step, reads) and not (given or known.sources):
                return number
        stream = result_of(step, [self[number] for number in reads])
        self.maps.append(Map(stream, self._next_label, step, reads, location, given))
        return len(self.maps) - 1

    def patches_of(self, number: int, location: Location | None) -> int:
        """A map without its prefix tokens."""
        return self.add(TakeSpec(), number, location=location) if self[number].prefix else number

    def amended(self, number: int, field_name: str, **sources: Source) -> int:
        """The step that made a map, with a gain or a bias that followed it."""
        known = self.maps[number]
        assert known.step is not None
        step = replace(known.step, **{field_name: True})
        return self.add(step, *known.reads, location=known.location, **{**known.sources, **sources})

    def lies_at(self, number: int, view: TensorView) -> None:
        self.homes[number] = view
        self.labels |= view.fill(numbered(view.shape, self.maps[number].first_label), blank=True)

    def decode(self, view: TensorView) -> tuple[Tensor, Tensor, Tensor]:
        """The map, the token and the channel of each element."""
        known = [self.labels[one] if one in self.labels else torch.zeros(one.shape) for one in view.values]
        label = view.read(known).long().contiguous()  # or bucketize warns, among the user's own warnings
        firsts, widths = torch.tensor([(one.first_label, one.stream.width) for one in self.maps]).T.contiguous()
        number = torch.bucketize(label, firsts, right=True) - 1
        place, width = label - firsts[number], widths[number]
        token = place // width
        return number, token.masked_fill(label == 0, NONE), (place - token * width).masked_fill(label == 0, NONE)

    def graph(self, role: str, last: int) -> GraphSpec:
        """The steps that lead to the map `last`, with their tensors given to the module at `role`."""
        needed = {0, last}
        for number in range(last, 0, -1):
            needed.update(self.maps[number].reads if number in needed else ())
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        taps = tuple(Tap(self.stages[old - 1], self[old]) for old in numbers if old and not self.maps[old].step)
        made = [(one.step, one) for old in numbers if (one := self.maps[old]).step]
        for place, (step, one) in enumerate(made):
            self.reading.assign(f"{role}.steps.{place}", one.location, **one.sources)
            if isinstance(step, NormSpec):
                self.reading.measure(Norm(one.location, step))
        reads = tuple(tuple(numbers[old] for old in one.reads) for _, one in made)
        return GraphSpec(tuple(step for step, _ in made if step), reads, taps)

    @property
    def is_between_blocks(self) -> bool:
        level, attentions = self.start.view.values[0].level, self.reading.spine.attentions
        return bool(attentions) and attentions[0] <= level < attentions[-1]

    @property
    def _next_label(self) -> int:
        return self.maps[-1].first_label + self[-1].tokens * self[-1].width if self.maps else 1
