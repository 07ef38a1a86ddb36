"""Take an output of a batch apart into those of its images."""

import torch
from torch import Tensor


def split_batch(output: Tensor, single: torch.Size, count: int) -> Tensor | None:
    """`output` as [count, *single], where `single` is its shape for one image. None if no one axis has grown so."""
    if count == 1:
        return output[None] if output.shape == single else None
    grown = [axis for axis, sizes in enumerate(zip(single, output.shape, strict=False)) if sizes[0] != sizes[1]]
    if output.ndim != len(single) or len(grown) != 1 or output.shape[grown[0]] != count * single[grown[0]]:
        return None
    return output.unflatten(grown[0], (count, -1)).movedim(grown[0], 0)
