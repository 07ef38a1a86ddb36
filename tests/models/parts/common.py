"""The norm, and the order of the tokens."""

import torch
import torch.nn.functional as F
from torch import nn


def join(o, extra, patches, dim=1):
    """[class, distillation, registers, patches], or [patches, registers, distillation, class]."""
    return torch.cat([patches, extra.flip(dim)] if o.class_token == "last" else [extra, patches], dim)


def separate(o, x):
    """The inverse of `join`, along axis 1."""
    if o.class_token == "last":
        return x[:, -o.extra :].flip(1), x[:, : -o.extra]
    return x[:, : o.extra], x[:, o.extra :]


def coordinates(grid, device=None):
    """The row and the column of each patch."""
    index = torch.arange(grid[0] * grid[1], device=device)
    return index // grid[1], index % grid[1]


class Norm(nn.Module):
    def __init__(self, o, size):
        super().__init__()
        self.o, self.eps = o, o.norm_eps
        if o.fault == "eps_ignored":
            self.eps = 1e-5  # fault: eps_ignored
        start = 0.0 if o.norm_affine == "offset_gain" else 1.0
        self.gain = None if o.norm_affine == "none" else nn.Parameter(torch.full((size,), start))
        self.bias = nn.Parameter(torch.zeros(size)) if o.norm_affine == "full" and o.norm == "layer" else None

    def standardise(self, x, axis):
        fault = self.o.fault
        if self.o.norm == "rms":
            power = x.square().mean(axis, keepdim=True) + self.eps
            if fault == "rms_without_root":
                return x / power  # fault: rms_without_root
            return x * power.rsqrt()
        # A layer norm ignores a shift, so this is exact in theory and only loses digits.
        if fault == "norm_cancels_large_offset":
            x = x + 4096.0 - 4096.0  # fault: norm_cancels_large_offset
        if axis == -1 and fault != "norm_statistics_detached":
            return F.layer_norm(x, x.shape[-1:], eps=self.eps)
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        if fault == "norm_statistics_detached":
            variance, mean = variance.detach(), mean.detach()  # fault: norm_statistics_detached
        return (x - mean) * (variance + self.eps).rsqrt()

    def forward(self, x, axis=-1):
        """Only faults pass an `axis`."""
        x = self.standardise(x, axis)
        if self.o.fault == "gain_offset_forgotten":
            x = x * self.gain  # fault: gain_offset_forgotten
        elif self.gain is not None:
            x = x * (1 + self.gain if self.o.norm_affine == "offset_gain" else self.gain)
        return x if self.bias is None else x + self.bias
