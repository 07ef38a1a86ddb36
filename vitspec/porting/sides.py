"""One of the two models of a port: its weights and what recovery found, and the worker in which it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.errors import VitspecError
from vitspec.porting.host import Host
from vitspec.porting.messages import Contents, Recovered, Request, Roles, Unrecovered
from vitspec.recovery.rebuilding import build_reference
from vitspec.recovery.sources import Piece
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.parts import Steps
from vitspec.tracing.drawn_weights import Weights, cast
from vitspec.workers.hosting import Worker, hosted
from vitspec.workers.progress import report

Progress = Callable[[str], None]  # told of each step as it begins

PREFIX, POSITIONS = "token_embed.prefix", "token_embed.positions"


@dataclass(frozen=True, eq=False)
class Opened(Contents):
    request: Request
    label: str  # "A", "B" or "the model"
    worker: Worker[Host]


@dataclass(frozen=True, eq=False)
class Mapped(Opened, Roles):
    """A model of which any number of parts were read."""

    def read(self, role: str, weights: Weights | None = None) -> Tensor:
        """One tensor of the reference, in float64. It may be a view of the weights."""
        source, weights = self.roles[role], weights or self.weights
        wide = {name: weights[name].double() for name in source.names}
        if not source.is_plain:
            return source.read(wide)
        return _joined(source.pieces, wide)

    def names(self, role: str) -> list[str]:
        return sorted(self.roles[role].names)

    def tensors(self, roles: Iterable[str]) -> list[Tensor]:
        """The model's own that play those of the roles that it has."""
        return [self.weights[name] for role in roles if role in self.roles for name in self.names(role)]

    @property
    def prefix_tokens(self) -> int:
        return self.roles[PREFIX].shape[0] if PREFIX in self.roles else 0


@dataclass(frozen=True, eq=False)
class Side(Mapped, Recovered):
    """A model that was read whole."""

    tails: Mapping[str, Steps]  # by stage: the last steps that only the other side takes

    def reference(self) -> AssembledViT:
        """In float64. Its tensors may be views of the weights."""
        return build_reference(self.architecture, self.roles, cast(self.weights, torch.float64))


@dataclass(frozen=True, eq=False)
class Unread(Mapped):
    reason: str
    is_alive: bool  # its process has outlasted the attempt


@contextmanager
def open_model(
    request: Request, label: str, progress: Progress, published: bool = True, other: Request | Opened | None = None
) -> Iterator[Opened]:
    """With `published`, a hub's weights are fetched, unless there is a checkpoint.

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


def recovered(opened: Opened, progress: Progress) -> Side:
    progress(f"Recovering the architecture of {opened.label}")
    return Side(**vars(opened), **vars(opened.worker.call(Host.recover)), tails={})


def as_far_as_read(opened: Opened, progress: Progress) -> Side | Unread:
    try:
        return recovered(opened, progress)
    except Unrecovered as problem:
        reason, roles = str(problem), opened.worker.call(Host.roles_in_part)
    except VitspecError as problem:  # such as a limit, which ends the process
        reason = f"The architecture of {opened.label} ({opened.request.name}) was not recovered. {problem}"
        return Unread(**vars(opened), **vars(Roles({}, {}, {})), reason=reason, is_alive=False)
    return Unread(**vars(opened), **vars(roles), reason=reason, is_alive=True)


def _joined(pieces: tuple[Piece, ...], weights: Weights) -> Tensor:
    """Pieces that do not overlap. Adding them would turn -0.0 into 0.0."""
    whole = pieces[0].read(weights)
    for piece in pieces[1:]:
        whole = torch.where(piece.index >= 0, piece.read(weights), whole)
    return whole
