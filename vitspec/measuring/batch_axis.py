"""Take an output of a batch apart into those of its images."""

import torch
from torch import Tensor


def split_batch(output: Tensor, single: torch.Size, count: int) -> Tensor | None:
    """Return `output` as [count, *single], where `single` is its shape for one image.

    Exactly one axis must have grown `count` times, or the result is None. So [tokens, 3, width] for three images of
    [tokens, 1, width] becomes [3, tokens, 1, width].
    """
    if count == 1:
        return output[None] if output.shape == single else None
    if output.ndim != len(single):
        return None
    grown = [axis for axis in range(output.ndim) if output.shape[axis] != single[axis]]
    if len(grown) != 1 or output.shape[grown[0]] != count * single[grown[0]]:
        return None
    return output.unflatten(grown[0], (count, -1)).movedim(grown[0], 0)
