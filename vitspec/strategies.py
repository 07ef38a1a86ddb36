"""Hypothesis strategies for writing properties of your own about a ViT."""

import torch
from hypothesis import strategies as st

from vitspec.implementations.sizes import DrawFunction, Size, sizes

__all__ = ["Size", "images", "sizes"]


@st.composite
def images(
    draw: DrawFunction,
    shape: Size | tuple[int, int, int],
    *,
    batch: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Batches of standard normal images, [B, C, H, W], for a `Size` or a (C, H, W).

    Unless given, the batch is the size's own, or else 1 to 4. The pixels come from a drawn seed: drawn one by one
    they would shrink to blank images, on which every order of the patches looks alike.
    """
    if isinstance(shape, Size):
        batch = batch or shape.batch
        shape = (shape.channels, *shape.image)
    count = batch or draw(st.integers(1, 4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32 - 1)))
    return torch.randn(count, *shape, generator=generator, dtype=dtype)
