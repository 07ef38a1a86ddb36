"""What the walk through a trace has learnt so far, and the ways in which it can stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.sources import Source
from vitspec.recovery.views import TensorView
from vitspec.results import Finding, Location
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value
from vitspec.tracing.replay import widest


class Unrecognised(Exception):
    """This stage is not recognised. Findings made elsewhere stand."""

    def __init__(self, reason: str, location: Location | None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location


class Outside(Unrecognised):
    """The model follows a design that the specification does not describe, so no finding about it is safe."""


class Violation(Unrecognised):
    """A counterexample that the reference cannot express."""

    def __init__(self, clause: str, seen: str, expected: str, location: Location | None) -> None:
        super().__init__(seen, location)
        self.clause, self.expected = clause, expected


@dataclass(frozen=True)
class Gap:
    """Where the thread was lost."""

    reason: str
    location: Location | None
    clause: str | None = None  # the clause whose finding explains it
    outside: bool = False


class Reading:
    def __init__(self, trace: Trace, main: Value) -> None:
        self.trace = trace
        self.weights = {name: widest(value.tensor) for name, value in trace.named.items()}
        self.scope = Scope([main])
        self.levels: dict[int, list[Node]] = {}
        for node in self.scope.nodes:
            if node.kind is Kind.PRODUCT and node.output.varying:
                self.levels.setdefault(node.output.level, []).append(node)
        self.stage = 0.0
        self.findings: list[Finding] = []
        self.gaps: list[Gap] = []
        self.sources: dict[str, Source] = {}
        self.sites: dict[str, Location] = {}
        self.stages: dict[str, TensorView] = {}
        self.softmaxes: dict[str, tuple[TensorView, TensorView, float]] = {}  # scores, weights and the factor between
        self.remove_positions: dict[
            Value, Callable[[Tensor], Tensor]
        ] = {}  # edits that take positions out of attention
        self._indices: list[Tensor] = []

    def find(self, clause: str, seen: str, expected: str, location: Location | None) -> None:
        self.findings.append(Finding(clause, seen, expected, location, self.stage))

    def assign(self, part: str, location: Location | None, **sources: Source | None) -> None:
        """Record the line of one part of the reference, and the sources of its tensors."""
        if location:
            self.sites[part] = location
        self.sources |= {f"{part}.{name}": source.compressed() for name, source in sources.items() if source}

    def interned(self, view: TensorView) -> TensorView:
        """Blocks lay out their attention alike, and with many tokens each such index takes as much as the maps."""
        index = next((other for other in self._indices if torch.equal(other, view.index)), None)
        if index is None:
            self._indices.append(index := view.index)
        return TensorView(view.values, index)

    def is_learned(self, source: Source) -> bool:
        return any(self.trace.named[name].learned for name in source.names)

    def is_nothing(self, source: Source) -> bool:
        """Zeros that stand in for an absent bias or table."""
        return not self.is_learned(source) and not source.read(self.weights).any()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Note a stage that cannot be read, and go on to the next."""
        try:
            yield
        except Outside:
            raise
        except Unrecognised as lost:
            if isinstance(lost, Violation):
                self.find(lost.clause, lost.reason, lost.expected, lost.location)
            self.gaps.append(Gap(lost.reason, lost.location, lost.clause if isinstance(lost, Violation) else None))
