"""All of a port that needs the model itself. It lives in the model's process, and answers with plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import kind_of
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.loading import load
from vitspec.implementations.running.observation import InputShape
from vitspec.measuring.case import ModelCase, Outputs, first_trace
from vitspec.outcome import Crash, Unverified
from vitspec.porting import checkpoints
from vitspec.porting.checkpoints import State
from vitspec.recovery.outputs import is_loss
from vitspec.recovery.reading import Binding
from vitspec.recovery.sources import WeightMap
from vitspec.reference.architecture import Architecture
from vitspec.results import Finding, Location
from vitspec.rules import load_rules
from vitspec.tracing.promotion import Float64
from vitspec.tracing.trust import check_tracing
from vitspec.tracing.weights import Weights, cast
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
        target = self.target
        return target if isinstance(target, str) else getattr(target, "__qualname__", kind_of(target).__name__)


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
    is_layer: bool  # in a scaffold, whose tensors are none of the user's
    framework: str | None  # if it is not PyTorch


@dataclass(frozen=True, eq=False)
class Recovered:
    architecture: Architecture  # as measured, deviations included
    roles: WeightMap
    sites: Mapping[str, Location]
    outputs: Mapping[str, Binding]
    findings: tuple[Finding, ...]


class Host:
    case: ModelCase  # it is only ever run, so it keeps no trace
    defaults: Mapping[str, Any]  # of the constructor's arguments

    def __init__(self, request: Request, label: str) -> None:
        self.request, self.label = request, label

    @cached_property
    def implementation(self) -> Implementation:
        check_tracing()
        return load(self.request.target, self.request.settings)

    def takes_any_image(self) -> bool:
        return self.implementation.takes_any_image

    def open(self, published: bool, like: InputShape | None = None) -> Contents:
        """With `published`, a hub's weights are fetched, unless there is a checkpoint."""
        request, implementation = self.request, self.implementation
        built = implementation.own(published and request.checkpoint is None, like)
        with unhurried(f"reading {request.checkpoint}"):
            state = checkpoints.checkpoint_for(built.model, request.checkpoint) if request.checkpoint else None
        self.case, self.defaults = ModelCase(built, request.settings, request.settings.seed), implementation.arguments()
        if built.access.harness and state is not None:
            raise only_a_layer(request)
        if state is None:
            weights, origin = self.constructed(), request.name if built.pretrained else None
        else:
            weights = self.loaded(state, f"Cannot load {request.checkpoint} into {request.name}")
            origin = str(request.checkpoint)
        contents = self.case.contents
        return Contents(
            weights,
            origin,
            frozenset(contents.trainable),
            frozenset(checkpoints.saved_names(contents)),
            built.input_shape,
            str(next(built.model.parameters(), self.case.like).device),
            built.borrowed,
            self.case.is_small,
            built.access.harness is not None,
            built.traits.framework if built.traits else None,
        )

    def recover(self) -> Recovered:
        recovered = self._recovered()
        if not self.case.is_small:
            release_memory()
        return recovered

    def constructed(self) -> Weights:
        """A checkpoint is only ever lent to the model, which so keeps its initial values."""
        return {name: tensor.detach().cpu() for name, tensor in self.case.contents.tensors.items()}

    def draw(self, seed: int) -> Weights:
        return self.case.contents.draw(seed)

    def loaded(self, state: State, what: str) -> Weights:
        return checkpoints.loaded(self.case.contents, state, what)

    def state_of(self, weights: Weights) -> State:
        return checkpoints.state_of(self.case.contents, weights)

    def images(self, count: int, salt: int) -> Tensor:
        return self.case.images(count, salt)

    def run(self, weights: Weights, images: Tensor) -> Outputs:
        """In float64. A dropout that is left on in eval mode must show."""
        case = self.case
        try:
            running = case.running(cast(weights, torch.float64), f"on a batch of {len(images)}")
            with case.threads(), running, Float64(mean_dropout=False).running(), torch.no_grad():
                return case.call(images)
        except Crash as crash:
            raise Unrecovered(
                f"Cannot run {self.label} ({self.request.name}). {crash}{line_of(crash.location)}"
            ) from None

    def _recovered(self) -> Recovered:
        traced = ModelCase(self.case.built, self.case.settings, self.case.seed, rules=load_rules())
        opening = f"The architecture of {self.label} ({self.request.name}) was not recovered."
        try:
            with traced.threads():
                traced.study(first_trace)
                architecture, recovery = traced.architecture, traced.recovery
        except Crash as crash:
            raise Unrecovered(f"{opening} {crash}{line_of(crash.location)}") from None
        except Unverified as unverified:
            faults = traced.deviations if unverified.outcome.because not in (None, "shape.output") else ()
            told = [
                f"{one.clause}: {one.seen} {one.expected}{line_of(one.location)}"
                for one in faults
                if one.clause == unverified.outcome.because
            ][:1]
            raise Unrecovered(
                " ".join([opening, *(told or [f"{unverified}{line_of(unverified.outcome.location)}"])])
            ) from None
        self.case.draws = traced.draws
        # A loss is of the whole batch, and follows from the prediction.
        outputs = {name: one for name, one in recovery.outputs.items() if not is_loss(traced.trace.outputs[name])}
        return Recovered(architecture, recovery.weights, recovery.sites, outputs, tuple(traced.deviations))


def only_a_layer(request: Request) -> VitspecError:
    return VitspecError(
        f"{request.name} is one layer. It can be checked, and compared on drawn weights, but weights are ported only "
        "between whole models. Name the model that it is a part of."
    )


def line_of(location: Location | None) -> str:
    return f"\n  {location}   {location.source}" if location else ""
