"""What one attempt at one part has learnt, and the two ways in which it can stop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from vitspec.recovery.measurements import BranchNorm, Fault, Measurement, Order
from vitspec.recovery.sources import Source
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import TensorView
from vitspec.results import Location
from vitspec.tracing.graph import Node, Value, ancestors, between

Measured = TypeVar("Measured", bound=Measurement)


class Unrecognised(Exception):
    """A stretch of the model is nothing that the specification knows. That is no fault."""

    def __init__(self, reason: str, location: Location | None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location


class SingleToken(Unrecognised):
    """An attention has one token to attend to, which shows nothing. A larger image may give it more."""


class UnknownCore(Unrecognised):
    """A branch was read from its norm to its sum, but for the design that stands between them."""


class Faulty(Unrecognised):
    """The reading of a part stops, since it has measured something that no spec can express."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(repr(fault), fault.location)
        self.fault = fault

    def as_unknown(self) -> Unrecognised:
        """Take the fault for a design, where it is not sure that the stretch was meant to be this part."""
        return OtherDesign(self.fault)


class OtherDesign(Unrecognised):
    """A stretch would have a fault if it were meant as a known part. It is opaque, and no rule holds it to that."""

    def __init__(self, fault: Fault) -> None:
        super().__init__("a design that is nearly a known part", fault.location)
        self.fault = fault

    def describe(self, seen: str) -> None:
        """Make the reason of the sentence in which a rule would have told of the fault."""
        self.reason = f"a design in which {seen[0].lower()}{seen[1:].rstrip('.')}"


@dataclass(frozen=True, eq=False)
class Binding:
    """One of the model's outputs, as elements of a stage of the reference."""

    stage: str
    index: Tensor  # shaped like the output for one image

    @property
    def is_readout(self) -> bool:
        return self.stage.startswith("outputs.")


class Reading:
    """What one attempt at one part has learnt. Each has its own, so an attempt that fails leaves nothing behind."""

    def __init__(self, spine: Spine, stage: float) -> None:
        self.spine, self.trace, self.weights, self.stage = spine, spine.trace, spine.weights, stage
        self.measurements: list[Measurement] = []
        self.problems: list[Unrecognised] = []
        self.unread: dict[type[Measurement], Unrecognised] = {}  # what the part may hold, and why it was not measured
        self.sources: dict[str, Source] = {}  # by the name of the reference's tensor
        self.sites: dict[str, Location] = {}  # by the name of the reference's module
        self.stages: dict[str, TensorView] = {}
        self.outputs: dict[str, Binding] = {}
        self.remove_positions: dict[Value, Callable[[Tensor], Tensor]] = {}  # edits that take them out of attention
        self.taps: dict[str, TensorView] = {}  # the earlier stages that the part reads, beside the stream
        self.formulas: set[Node] = set()  # the operators that were matched with an element-wise step, bounds and all
        self.further_flops = 0  # that the model's way of computing the part takes beyond the reference's

    @property
    def faults(self) -> list[Fault]:
        """Those that have stopped the reading, and those of a core, which is read to its end whatever it does."""
        stopping = [problem.fault for problem in self.problems if isinstance(problem, Faulty)]
        return [*(replace(fault, stage=self.stage) for fault in stopping), *self.measured(Fault)]

    def measure(self, measurement: Measurement) -> None:
        self.measurements.append(replace(measurement, stage=self.stage))

    def measured(self, kind: type[Measured]) -> list[Measured]:
        return [measurement for measurement in self.measurements if isinstance(measurement, kind)]

    def has(self, kind: type[Measurement]) -> bool:
        return bool(self.measured(kind))

    def give_up(self, problem: Unrecognised, *kinds: type[Measurement]) -> None:
        """Record a problem, and the kinds of measurement that it has kept from being taken."""
        self.problems.append(problem.with_traceback(None))
        self.unread |= {kind: problem for kind in kinds}

    @contextmanager
    def attempt(self, *kinds: type[Measurement]) -> Iterator[None]:
        """Go on after a step that cannot be read. It would have measured `kinds`."""
        before = len(self.measurements)
        try:
            yield
        except Unrecognised as problem:
            if not isinstance(problem, Faulty):
                del self.measurements[before:]
            self.give_up(problem, *kinds)

    def take_over(self, earlier: "Reading", waived: Sequence[Fault]) -> None:
        """Keep, in the reading of a core, what an attempt at a known part had measured before it stopped.

        That is the more exact. `waived` are the faults at which it stopped, and any that the core shows is theirs.
        """
        taken = [*earlier.measurements, *waived]
        if BranchNorm in self.unread:  # the core may hold the norm that the attempt has missed
            taken = [found for found in taken if not isinstance(found, BranchNorm)]
        kinds = {type(measurement) for measurement in taken}
        own = [found for found in self.measurements if type(found) not in kinds]
        self.measurements = [found for found in own if not (waived and isinstance(found, Fault))]
        for measurement in taken:
            self.measure(measurement)
        self.unread = {kind: problem for kind, problem in self.unread.items() if kind not in kinds}
        if waived:
            self.unread[Order] = self.problems[0]

    def assign(self, part: str, location: Location | None, **sources: Source | None) -> None:
        """Record the line of one part of the reference, and the sources of its tensors."""
        if location:
            self.sites[part] = location
        self.sources |= {f"{part}.{name}": source.compressed() for name, source in sources.items() if source}

    def interned(self, view: TensorView) -> TensorView:
        """Return the view with an equal index tensor that an earlier block has made, if there is one.

        Blocks lay out their attention alike, and with many tokens each such index takes as much as the maps.
        """
        for known in self.spine.indices:
            if torch.equal(known, view.index):
                return TensorView(view.values, known)
        self.spine.indices.append(view.index)
        return TensorView(view.values, view.index)

    def nodes_between(self, start: TensorView, end: TensorView) -> list[Node]:
        """List the operators that lead from the stream and the taps to `end`."""
        if not self.taps:
            return between(start.values, end.values)
        sources = {value for view in (start, *self.taps.values()) for value in view.values}
        return [node for node in ancestors(end.values, sources) if node.output.varying]

    def is_learned(self, source: Source) -> bool:
        return any(self.trace.named[name].learned for name in source.names)

    def is_nothing(self, source: Source) -> bool:
        """Tell whether a source is zeros that stand in for an absent bias or table."""
        return not self.is_learned(source) and not source.read(self.weights).any()
