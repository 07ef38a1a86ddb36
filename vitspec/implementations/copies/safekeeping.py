"""Keep a built model of the caller's as it was, by working on a copy wherever one can be made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import one_line
from vitspec.frameworks.registry import is_foreign
from vitspec.implementations.copies.caches import caches_restored
from vitspec.implementations.copies.copying import Copier, Entangled
from vitspec.implementations.implementation import Implementation
from vitspec.implementations.loading import load, owner_of
from vitspec.implementations.running.construction import check_size
from vitspec.implementations.running.observation import is_unfinished


@dataclass(frozen=True)
class Kept:
    model: Any  # to work on
    caveat: str | None = None  # set if that is the caller's own model
    loaded: Implementation | None = None  # of the copy, which had to be run once


@contextmanager
def safely(target: Any, settings: Settings) -> Iterator[Kept]:
    """Anything but a built torch model, or a method of one, is passed on as it is."""
    model = target if isinstance(target, nn.Module) else owner_of(target)
    if model is None or is_foreign(model):
        yield Kept(target)
        return
    check_size(model, f"{type(model).__name__}(...)", settings)
    with caches_restored(model):
        yield _copied(model, target, settings)


def _copied(model: nn.Module, target: Any, settings: Settings) -> Kept:
    copier = Copier()
    try:
        copy = copier.copy(model)
    except Exception as error:  # anything that the model holds may refuse, in its own way
        return _uncopied(model, target, one_line(error))
    copy = copy if target is model else getattr(copy, target.__name__)
    try:
        with copier.originals_barred():
            loaded = load(copy, settings)
    except Entangled:
        return _uncopied(model, target, "its code reaches its tensors through a global variable")
    return Kept(copy, loaded=None if is_unfinished(model) else loaded)  # that run has finished a lazy copy


def _uncopied(model: nn.Module, target: Any, why: str) -> Kept:
    return Kept(
        target,
        f"{type(model).__name__} cannot be copied ({why}), so vitspec ran the model itself. Its tensors were set aside "
        "meanwhile and are back as they were, but its hooks have run, and another thread could not have used it.",
    )
