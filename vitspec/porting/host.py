"""All of a port that needs the model itself. It lives in the model's process, and answers with plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.clauses.outcome import Crash, Unseen
from vitspec.clauses.specimen import Outputs, Specimen, first_trace
from vitspec.errors import VitspecError
from vitspec.porting import checkpoints
from vitspec.porting.checkpoints import State
from vitspec.recovery.outputs import Binding
from vitspec.recovery.sources import WeightMap
from vitspec.reference.architecture import Architecture
from vitspec.results import Finding, Location
from vitspec.settings import Settings
from vitspec.subjects.loading import load
from vitspec.subjects.observation import InputShape
from vitspec.tracing.borrowing import Weights, cast
from vitspec.tracing.promotion import Float64
from vitspec.tracing.trust import check_tracing
from vitspec.workers.child import unhurried
from vitspec.workers.memory import release_memory


class Unrecovered(VitspecError):
    """The model could be built, but its weights cannot be given roles."""


@dataclass(frozen=True)
class Request:
    """A model as the user names it."""

    target: str | nn.Module
    settings: Settings = field(default_factory=Settings)
    checkpoint: Path | None = None

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else type(self.target).__name__


@dataclass(frozen=True, eq=False)
class Contents:
    """A model at its own size."""

    weights: Weights  # each in the precision that it came in
    origin: str | None  # where the weights come from; None if they are as the constructor left them
    trainable: frozenset[str]
    saved: frozenset[str]  # the tensors that a checkpoint holds
    input_shape: InputShape
    device: str
    borrowed: bool  # it was built before vitspec came to it
    is_small: bool


@dataclass(frozen=True, eq=False)
class Recovered:
    architecture: Architecture  # as measured, deviations included
    roles: WeightMap
    sites: Mapping[str, Location]
    outputs: Mapping[str, Binding]
    findings: tuple[Finding, ...]


class Host:
    specimen: Specimen  # it is only ever run, so it keeps no trace
    defaults: Mapping[str, Any]  # of the constructor's arguments

    def __init__(self, request: Request, label: str) -> None:
        self.request, self.label = request, label

    def open(self, published: bool) -> Contents:
        """With `published`, a hub's weights are fetched, unless there is a checkpoint."""
        check_tracing()
        request = self.request
        with unhurried(f"reading {request.checkpoint}"):
            state = checkpoints.read_checkpoint(request.checkpoint) if request.checkpoint else None
        subject = load(request.target, request.settings)
        built = subject.own(pretrained=published and state is None)
        self.specimen, self.defaults = Specimen(built, request.settings, request.settings.seed), subject.arguments()
        if state is None:
            weights, origin = self.constructed(), request.name if built.pretrained else None
        else:
            weights = self.loaded(state, f"Cannot load {request.checkpoint} into {request.name}")
            origin = str(request.checkpoint)
        holdings = self.specimen.holdings
        return Contents(
            weights,
            origin,
            frozenset(holdings.trainable),
            frozenset(checkpoints.saved_names(holdings)),
            built.input_shape,
            str(next(built.model.parameters()).device),
            built.borrowed,
            self.specimen.is_small,
        )

    def recover(self) -> Recovered:
        recovered = self._recovered()
        if not self.specimen.is_small:
            release_memory()
        return recovered

    def constructed(self) -> Weights:
        """A checkpoint is only ever lent to the model, which so keeps its initial values."""
        return {name: tensor.detach().cpu() for name, tensor in self.specimen.holdings.tensors.items()}

    def draw(self, seed: int) -> Weights:
        return self.specimen.holdings.draw(seed)

    def loaded(self, state: State, what: str) -> Weights:
        return checkpoints.loaded(self.specimen.holdings, state, what)

    def state_of(self, weights: Weights) -> State:
        return checkpoints.state_of(self.specimen.holdings, weights)

    def images(self, count: int, salt: int) -> Tensor:
        return self.specimen.images(count, salt)

    def run(self, weights: Weights, images: Tensor) -> Outputs:
        """In float64. Not calmed: a dropout that is left on in eval mode must show."""
        specimen = self.specimen
        try:
            running = specimen.running(cast(weights, torch.float64), f"on a batch of {len(images)}")
            with specimen.threads(), running, Float64(calm=False).running(), torch.no_grad():
                return specimen.call(images)
        except Crash as crash:
            raise Unrecovered(
                f"Cannot run {self.label} ({self.request.name}). {crash}{line_of(crash.location)}"
            ) from None

    def _recovered(self) -> Recovered:
        traced = Specimen(self.specimen.built, self.specimen.settings, self.specimen.seed)
        opening = f"The architecture of {self.label} ({self.request.name}) was not recovered."
        try:
            with traced.threads():
                traced.study(first_trace)
                architecture, recovery = traced.architecture, traced.recovery
        except Crash as crash:
            raise Unrecovered(f"{opening} {crash}{line_of(crash.location)}") from None
        except Unseen as unseen:
            faults = traced.recovery.findings if unseen.outcome.because not in (None, "shape.output") else ()
            told = [f"{one.clause}: {one.seen} {one.expected}{line_of(one.location)}" for one in faults[:1]]
            raise Unrecovered(" ".join([opening, *(told or [f"{unseen}{line_of(unseen.outcome.location)}"])])) from None
        return Recovered(architecture, recovery.weights, recovery.sites, recovery.outputs, recovery.findings)


def line_of(location: Location | None) -> str:
    return f"\n  {location}   {location.source}" if location else ""
