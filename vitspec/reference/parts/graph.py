"""A stem, neck, merger or dense head: known steps, each of which reads the results of earlier ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.base import IMAGES, Earlier, PartSpec, ReadsEarlier, Stream
from vitspec.reference.parts.steps import AnyTokens


@dataclass(frozen=True)
class Tap:
    """An earlier stage of the model, as a long skip reads it."""

    stage: str
    stream: Stream


@dataclass(frozen=True)
class JoinSpec(PartSpec):
    """The one step that reads several results. One of a single token, or of a single channel, goes to all."""

    how: Literal["sum", "product", "channels", "tokens"]

    step = "join"

    def joined(self, streams: list[Stream]) -> Stream:
        largest = max(streams, key=lambda stream: stream.tokens)
        if self.how == "tokens":
            return replace(streams[-1], prefix=sum(stream.prefix for stream in streams))
        widths = [stream.width for stream in streams]
        return replace(largest, width=sum(widths) if self.how == "channels" else max(widths))

    def build(self, stream: Stream) -> nn.Module:
        return Join(self.how)


@dataclass(frozen=True)
class GraphSpec(PartSpec):
    """Steps that read each other's results, of which the last is given.

    Results are numbered: the stream is 0, the taps follow, and then the steps.
    """

    steps: tuple[PartSpec, ...]
    reads: tuple[tuple[int, ...], ...]  # for each step
    taps: tuple[Tap, ...] = ()

    step = "steps on maps"

    def build(self, stream: Stream) -> "Graph":
        return Graph(self, stream)

    def output(self, stream: Stream) -> Stream:
        return self._streams(stream)[-1]

    def flops(self, stream: Stream) -> int:
        return sum(step.flops(before) for step, before in self.with_inputs(stream))

    def words(self) -> str:
        kinds = [step.step for step in self.steps if not isinstance(step, JoinSpec)]
        words = f"{len(self.steps)} steps ({', '.join(dict.fromkeys(kinds))})"
        if self.taps:
            words += f" that also read {' and '.join(tap.stage for tap in self.taps)}"
        return words

    def with_inputs(self, stream: Stream) -> Iterator[tuple[PartSpec, Stream]]:
        """Yield each step with the first of the streams that it reads."""
        streams = self._streams(stream)
        for step, reads in zip(self.steps, self.reads, strict=True):
            yield step, streams[reads[0]]

    def _streams(self, stream: Stream) -> list[Stream]:
        streams = [stream, *(tap.stream for tap in self.taps)]
        for step, reads in zip(self.steps, self.reads, strict=True):
            streams.append(result_of(step, [streams[number] for number in reads]))
        return streams


def result_of(step: PartSpec, streams: list[Stream]) -> Stream:
    return step.joined(streams) if isinstance(step, JoinSpec) else step.output(streams[0])


class Join(nn.Module):
    def __init__(self, how: str) -> None:
        super().__init__()
        self.how = how

    def forward(self, *parts: Tensor) -> Tensor:
        if self.how == "sum":
            return sum(parts[1:], parts[0])
        if self.how == "product":
            return math.prod(parts[1:], start=parts[0])
        if self.how == "tokens":
            return torch.cat(parts, dim=1)
        tokens = max(part.shape[1] for part in parts)
        return torch.cat([part.expand(-1, tokens, -1) for part in parts], dim=2)


class Graph(ReadsEarlier):
    def __init__(self, spec: GraphSpec, stream: Stream) -> None:
        super().__init__()
        self.spec, self.gives = spec, spec.output(stream)
        self.steps = nn.ModuleList(step.build(before) for step, before in spec.with_inputs(stream))

    @shape_checked
    def forward(
        self, x: AnyTokens, earlier: Earlier = None
    ) -> Float[Tensor, "batch tokens={self.gives.tokens} width={self.gives.width}"]:
        return self.results(x, earlier)[-1]

    def results(self, x: Tensor, earlier: Earlier = None) -> list[Tensor]:
        """List the stream, the taps and the result of each step."""
        results = [x]
        for tap in self.spec.taps:
            results.append(_as_tokens(earlier or {}, tap.stage))
        for step, reads in zip(self.steps, self.spec.reads, strict=True):
            inputs = [results[number] for number in reads]
            results.append(step(*inputs))
        return results


def _as_tokens(earlier: Mapping[str, Tensor], stage: str) -> Tensor:
    return earlier[stage].flatten(2).mT if stage == IMAGES else earlier[stage]
