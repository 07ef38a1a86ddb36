"""A model that is built anew and given another's state dict."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import first_uses
from vitspec.naming import some
from vitspec.numerics import distance
from vitspec.outcome import NotApplicable
from vitspec.results import TOLERANCE, Location
from vitspec.running.runner import Session
from vitspec.tracing.differences import departures
from vitspec.tracing.drawn_weights import copied

OTHER_SEED = 15485863  # added to the seed


@dataclass(frozen=True)
class Reloaded:
    error: float  # against the model that was saved
    unsaved: tuple[str, ...] = ()  # the tensors in use that differ between the two
    location: Location | None = None


def reloaded(builds: Builds) -> Reloaded:
    model = builds.model
    saved, live = model.built.model.state_dict(keep_vars=True).values(), first_uses(model.scope.nodes)
    saved_ids = set(map(id, saved))
    outside = [name for name, one in model.contents.tensors.items() if name in live and id(one) not in saved_ids]
    if model.built.borrowed:
        unsaved = f" No state dict holds {some([f'`{name}`' for name in outside])}." if outside else ""
        raise NotApplicable(f"It was given already built, so there is no fresh model to load.{unsaved}")
    twin = builds.changed(seed=model.seed + OTHER_SEED)
    images = model.images(model.batch if model.crash_alone else 1)
    with model.session(model.in_float64(images, "when it is saved")):
        state = model.built.model.state_dict()
    with _loaded(model, state, images) as session:  # since loading may also rebuild a cache
        expected = {name: output.detach() for name, output in session.call().items()}
    with _loaded(twin, state, images) as session:
        error = distance(session.call(), expected)
        if error <= TOLERANCE:
            return Reloaded(error)
        trace = session.trace(split=True)
    theirs = twin.contents.tensors
    differing = tuple(
        name for name in outside if name in theirs and not torch.equal(theirs[name], model.contents.tensors[name])
    )
    parted = [live[name] for name in differing] or departures(trace.outputs.values(), model.trace)
    return Reloaded(error, differing, parted[0].location if parted else None)


@contextmanager
def _loaded(model: ModelCase, state: Mapping[str, Any], images: Tensor) -> Iterator[Session]:
    with model.session(model.in_float64(images, "after load_state_dict", weights=copied(model.weights))) as session:
        model.built.model.load_state_dict(state)
        yield session
