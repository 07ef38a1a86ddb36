"""Get a model's first weights without waiting for XLA, which compiles each initialiser anew at each size."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import torch
from torch import Tensor

from vitspec.frameworks.arrays import as_tensor
from vitspec.frameworks.jax.libraries import Arrays
from vitspec.frameworks.jax.program import Program, Slot
from vitspec.frameworks.proof import unwatched
from vitspec.frameworks.translation import Order, Untranslated


def first_weights(make: Callable[[Any], Arrays], order: Order) -> dict[str, Tensor]:
    """`make` takes a key. Unless the order is for the exact weights, it is traced, and torch draws the numbers."""
    names: list[str] = []

    def traced_by_vitspec(key: Any) -> list[Any]:
        arrays = make(key)
        names[:] = arrays
        return list(arrays.values())

    key = jax.random.key(order.seed % 2**31)
    try:
        closed = jax.make_jaxpr(traced_by_vitspec)(key)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it reads a value, which only a true run can give it
        closed = None
    if closed is not None:
        order.check_size(sum(one.size for one in closed.out_avals))
    if closed is not None and not order.exact:
        with suppress(Untranslated):
            drawn = unwatched(lambda: _drawn(closed))
            return dict(zip(names, drawn, strict=True))
    return {name: as_tensor(one) for name, one in make(key).items()}


@torch.no_grad()
def _drawn(closed: Any) -> list[Tensor]:
    return [
        one.clone(memory_format=torch.contiguous_format)
        for one in Program(closed, [Slot(is_fresh=True)], False).run([])
    ]
