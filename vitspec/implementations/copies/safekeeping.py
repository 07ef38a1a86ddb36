"""Keep a built model of the caller's as it was, by working on a copy wherever one can be made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import one_line
from vitspec.implementations.copies.caches import caches_restored
from vitspec.implementations.copies.copying import Copier, Entangled
from vitspec.implementations.loading import load
from vitspec.implementations.running.construction import check_size


@dataclass(frozen=True)
class Kept:
    model: Any  # to work on
    caveat: str | None = None  # set if that is the caller's own model


@contextmanager
def safely(target: Any, settings: Settings) -> Iterator[Kept]:
    """Anything but a built model is passed on as it is."""
    if not isinstance(target, nn.Module):
        yield Kept(target)
        return
    check_size(target, f"{type(target).__name__}(...)", settings)
    with caches_restored(target):
        yield _copied(target, settings)


def _copied(model: nn.Module, settings: Settings) -> Kept:
    copier = Copier()
    try:
        copy = copier.copy(model)
    except Exception as error:  # anything that the model holds may refuse, in its own way
        return _uncopied(model, one_line(error))
    try:
        with copier.originals_barred():
            load(copy, settings)  # which runs it once
    except Entangled:
        return _uncopied(model, "its code reaches its tensors through a global variable")
    return Kept(copy)


def _uncopied(model: nn.Module, why: str) -> Kept:
    return Kept(
        model,
        f"{type(model).__name__} cannot be copied ({why}), so vitspec ran the model itself. Its tensors were set aside "
        "meanwhile and are back as they were, but its hooks have run, and another thread could not have used it.",
    )
