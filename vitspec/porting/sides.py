"""One of the two models of a port: its weights and what recovery found, and the worker in which it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vitspec.errors import VitspecError
from vitspec.measuring.core_matching import NoMatch
from vitspec.porting.host import Host
from vitspec.porting.messages import Contents, Recovered, Request, Roles, Unrecovered
from vitspec.recovery.rebuilding import build_reference
from vitspec.recovery.sources import Piece
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.part_list import PartList
from vitspec.reference.parts import Steps
from vitspec.tracing.drawn_weights import Weights, cast
from vitspec.workers.hosting import Worker, hosted
from vitspec.workers.progress import report

Progress = Callable[[str], None]  # told of each step as it begins

PREFIX, POSITIONS = "token_embed.prefix", "token_embed.positions"


@dataclass(frozen=True, eq=False)
class Opened(Contents):
    """A model that has been loaded in its worker."""

    request: Request
    label: str  # "A", "B" or "the model"
    worker: Worker[Host]


@dataclass(frozen=True, eq=False)
class Mapped(Opened, Roles):
    """A model of which any number of parts were read."""

    def read(self, role: str, weights: Weights | None = None) -> Tensor:
        """Return the tensor that a role has in the reference, in float64. It may be a view of the weights."""
        source = self.roles[role]
        weights = weights or self.weights
        wide = {name: weights[name].double() for name in source.names}
        if not source.is_plain:
            return source.read(wide)
        return _joined(source.pieces, wide)

    def names(self, role: str) -> list[str]:
        return sorted(self.roles[role].names)

    def tensors(self, roles: Iterable[str]) -> list[Tensor]:
        """List the model's own tensors that play any of these roles."""
        found = []
        for role in roles:
            if role in self.roles:
                found += [self.weights[name] for name in self.names(role)]
        return found

    @property
    def prefix_tokens(self) -> int:
        return self.roles[PREFIX].shape[0] if PREFIX in self.roles else 0


@dataclass(frozen=True, eq=False)
class Side(Mapped, Recovered):
    """A model that was read whole."""

    tails: Mapping[str, Steps] = field(default_factory=dict)  # by stage: the last steps that only the other side takes
    overrides: Mapping[str, object] = field(default_factory=dict)  # by path: what its reference has in place of its own
    unmatched_cores: Mapping[str, NoMatch] = field(default_factory=dict)  # with the other side's, by their paths
    has_rounded_cores: bool = False  # some match the other side's only to float32's precision

    def reference(self) -> AssembledViT:
        """Build the reference in float64. Its tensors may be views of the weights."""
        return build_reference(self.parts, self.roles, cast(self.weights, torch.float64), self.overrides)


@dataclass(frozen=True, eq=False)
class Unread(Mapped):
    """A model that was not read whole."""

    reason: str
    is_alive: bool  # its process has outlasted the attempt


@contextmanager
def open_model(
    request: Request, label: str, progress: Progress, published: bool = True, other: Request | Opened | None = None
) -> Iterator[Opened]:
    """Load a model in a process of its own. With `published`, a hub's weights are fetched if there is no checkpoint.

    A model whose weights are made to fit its first image is built for the images of `other`.
    """
    progress(f"Loading {label}: {request.name}")
    with hosted(Host(request, label), request.target, request.settings) as worker:
        like = _input_of(other) if other and worker.call(Host.takes_any_image) else None
        yield Opened(**vars(worker.call(Host.open, published, like)), request=request, label=label, worker=worker)


def _input_of(model: Request | Opened) -> tuple[int, ...]:
    if isinstance(model, Opened):
        return model.input_shape
    with open_model(replace(model, checkpoint=None), "B", report, published=False) as opened:
        return opened.input_shape


def recovered(opened: Opened, progress: Progress, as_cores: frozenset[str] = frozenset()) -> Side:
    progress(f"Recovering the architecture of {opened.label}")
    return Side(**(vars(opened) | vars(opened.worker.call(Host.recover, as_cores))))


def recovered_past_faults(opened: Opened, progress: Progress) -> Side:
    """Take a branch for a core if the reference cannot express its fault, so that it can still be compared."""
    try:
        return recovered(opened, progress)
    except Unrecovered:
        opened.worker.call(Host.read_past_faults)
        with suppress(Unrecovered):
            return recovered(opened, progress)
        raise


def as_far_as_read(opened: Opened, progress: Progress) -> Side | Unread:
    try:
        return recovered(opened, progress)
    except Unrecovered as problem:
        reason, roles = str(problem), opened.worker.call(Host.roles_in_part)
    except VitspecError as problem:  # such as a limit, which ends the process
        reason = f"The architecture of {opened.label} ({opened.request.name}) was not recovered. {problem}"
        return Unread(**vars(opened), **vars(Roles(PartList(), {}, {})), reason=reason, is_alive=False)
    return Unread(**vars(opened), **vars(roles), reason=reason, is_alive=True)


def _joined(pieces: tuple[Piece, ...], weights: Weights) -> Tensor:
    """Join pieces that do not overlap. Adding them would turn -0.0 into 0.0."""
    whole = pieces[0].read(weights)
    for piece in pieces[1:]:
        whole = torch.where(piece.index >= 0, piece.read(weights), whole)
    return whole
