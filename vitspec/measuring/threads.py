"""How many threads a model is run on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def suitable_threads(is_small: bool) -> Iterator[None]:
    """Run a small model on one thread, since a second costs it more than it gives."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if is_small else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
