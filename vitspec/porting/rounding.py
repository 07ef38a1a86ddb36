"""How much of a difference the rounding of stored weights can account for."""

from collections.abc import Iterable

import torch
from torch import Tensor

ROUNDED = 1e-5  # where a constant or a sum of weights was rounded to float32: 6e-8, grown through the blocks
FLOAT64_ROUNDING = 1e-14  # of a weight that went through a sum or two
HALVES = (torch.bfloat16, torch.float16)  # the coarser first
FOLDS = 16  # times the effect of one rounding: a fold that is computed in float32 rounds in each of its sums
CHANCE = 4  # likewise, for one draw of the rounding errors against another

_TELLING = 4  # distinct values. Fewer, such as zeros and ones, fit any precision by design
_SAMPLE = 4096


def half_of(tensors: Iterable[Tensor]) -> torch.dtype | None:
    """Find the half precision that any of the tensors has been through, whatever dtype it has now."""
    samples = []
    for tensor in tensors:
        if not tensor.is_floating_point():
            continue
        sample = tensor.flatten()[:: 1 + tensor.numel() // _SAMPLE].double()
        if len(sample.unique()) >= _TELLING and not sample.equal(sample.round()):
            samples.append(sample)
    for dtype in HALVES:
        if any(sample.equal(sample.to(dtype).double()) for sample in samples):
            return dtype
    return None


def jittered(tensor: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Move each element at random, as far as a rounding to `dtype` may move it. The result is in float64."""
    limits = torch.finfo(dtype)
    wide = tensor.double()
    steps = wide.abs().clamp_(min=limits.smallest_normal).nan_to_num_(posinf=0)  # a mask stays as it is
    draws = torch.empty(tensor.shape).uniform_(-limits.eps / 2, limits.eps / 2, generator=generator)
    return steps.mul_(draws).add_(wide)
