"""One of the two models of a port: built at its own size, with its weights and what recovery found."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.clauses.outcome import Crash, Unseen
from vitspec.clauses.specimen import Specimen, first_trace
from vitspec.errors import VitspecError
from vitspec.porting.checkpoints import loaded, read_checkpoint
from vitspec.recovery.outputs import Binding
from vitspec.recovery.sources import Piece, WeightMap
from vitspec.reference.architecture import Architecture, StepSpec
from vitspec.results import Finding, Location
from vitspec.settings import Settings
from vitspec.subjects.loading import load
from vitspec.tracing.borrowing import Holdings, Weights

Progress = Callable[[str], None]  # told of each step as it begins

PREFIX, POSITIONS = "token_embed.prefix", "token_embed.positions"


def quiet(step: str) -> None:
    """Progress that nobody watches."""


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
class Opened:
    request: Request
    label: str  # "A", "B" or "the model"
    specimen: Specimen  # it is only ever run, so it keeps no trace
    weights: Weights  # each in the precision that it came in
    origin: str | None  # where the weights come from; None if they are as the constructor left them
    defaults: Mapping[str, Any]  # of the constructor's arguments


@dataclass(frozen=True, eq=False)
class Side(Opened):
    architecture: Architecture  # as measured, deviations included
    roles: WeightMap
    sites: Mapping[str, Location]
    outputs: Mapping[str, Binding]
    findings: tuple[Finding, ...]
    tails: Mapping[str, tuple[StepSpec, ...]]  # by stage: the last steps that only the other side takes

    @property
    def holdings(self) -> Holdings:
        return self.specimen.holdings

    def read(self, role: str, weights: Weights | None = None) -> Tensor:
        """One tensor of the reference, in float64. It may be a view of the weights."""
        source, weights = self.roles[role], weights or self.weights
        wide = {name: weights[name].double() for name in source.names}
        if not source.is_plain:
            return source.read(wide)
        return _joined(source.pieces, wide)

    def names(self, role: str) -> list[str]:
        return sorted(self.roles[role].names)


def open_model(request: Request, label: str, progress: Progress, published: bool = True) -> Opened:
    """With `published`, a hub's weights are fetched, unless there is a checkpoint."""
    state = read_checkpoint(request.checkpoint) if request.checkpoint else None
    progress(f"Loading {label}: {request.name}")
    settings = request.settings
    subject = load(request.target, settings)
    built = subject.own(pretrained=published and state is None)
    specimen = Specimen(built, settings, settings.seed)
    if state is None:
        weights = {name: tensor.detach().cpu() for name, tensor in specimen.holdings.tensors.items()}
        origin = request.name if built.pretrained else None
    else:
        weights = loaded(specimen.holdings, state, f"Cannot load {request.checkpoint} into {request.name}")
        origin = str(request.checkpoint)
    return Opened(request, label, specimen, weights, origin, subject.arguments())


def recovered(opened: Opened, progress: Progress) -> Side:
    progress(f"Recovering the architecture of {opened.label}")
    side = _recovered(opened)
    if not opened.specimen.is_small:
        gc.collect()  # a trace is full of cycles, and takes gigabytes
    return side


def _recovered(opened: Opened) -> Side:
    traced = Specimen(opened.specimen.built, opened.specimen.settings, opened.specimen.seed)
    opening = f"The architecture of {opened.label} ({opened.request.name}) was not recovered."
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
    found = recovery.weights, recovery.sites, recovery.outputs, recovery.findings
    return Side(*vars(opened).values(), architecture, *found, {})  # type: ignore[call-arg]


def line_of(location: Location | None) -> str:
    return f"\n  {location}   {location.source}" if location else ""


def _joined(pieces: tuple[Piece, ...], weights: Weights) -> Tensor:
    """Pieces that do not overlap. Adding them would turn -0.0 into 0.0."""
    whole = pieces[0].read(weights)
    for piece in pieces[1:]:
        whole = torch.where(piece.index >= 0, piece.read(weights), whole)
    return whole
