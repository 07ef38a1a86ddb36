"""ONNX's Resize in torch.

Where a node means what `F.interpolate` does, that is called, so that the step is recognised as in a PyTorch model.
Any other linear or cubic resampling is a product with a matrix of weights along each axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.onnx.operators import Axes, UnsupportedForm, listed

# torch's name for each way of picking the nearest element, by ONNX's coordinates and rounding.
_NEAREST = {
    ("asymmetric", "floor"): "nearest",
    ("half_pixel", "round_prefer_ceil"): "nearest-exact",
    ("pytorch_half_pixel", "round_prefer_ceil"): "nearest-exact",
}


@dataclass(frozen=True)
class _ResizedAxis:
    length: int
    new_length: int
    scale: float  # new_length / length, unless the node gives a scale that leaves a fraction of an element


@dataclass(frozen=True)
class _ResamplingFilter:
    is_cubic: bool
    cubic_coefficient: float
    coordinates: str
    antialias: bool
    exclude_outside: bool

    def is_torchs(self, axis: _ResizedAxis) -> bool:
        """Return whether `F.interpolate` gives the same along this axis."""
        if self.coordinates not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            return False
        if axis.scale == 1:
            return True
        if self.coordinates == "pytorch_half_pixel" and axis.new_length == 1:
            return False  # despite the name: ONNX takes the first element, and torch the middle
        if self.coordinates == "align_corners" and self.antialias:
            return False
        if self.is_cubic and self.cubic_coefficient != (-0.5 if self.antialias else -0.75):
            return False
        # Beyond the edge, torch leaves elements out if it antialiases, and otherwise repeats the last one.
        reaches_outside = self.is_cubic or (self.antialias and axis.scale < 1)
        return not reaches_outside or self.exclude_outside == self.antialias

    def matrix(self, axis: _ResizedAxis) -> Tensor:
        """Return the weight of each old element in each new one, as [new_length, length]."""
        stretch = max(1 / axis.scale, 1) if self.antialias else 1
        reach = math.ceil(2 * stretch) + 1
        taps = torch.arange(-reach, axis.length + reach)
        distance = (taps - self._centres(axis)[:, None]).abs() / stretch
        if self.is_cubic:
            a = self.cubic_coefficient
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = torch.where(distance <= 1, near, far) * (distance < 2)
        else:
            weights = (1 - distance).clamp(min=0)
        inside = taps.clamp(0, axis.length - 1)
        if self.exclude_outside:
            weights = weights * (taps == inside)
        weights = weights / weights.sum(1, keepdim=True)
        return weights.new_zeros(axis.new_length, axis.length).index_add(1, inside, weights)

    def _centres(self, axis: _ResizedAxis) -> Tensor:
        """Return where each new element lies among the old ones."""
        places = torch.arange(axis.new_length, dtype=torch.float64)
        match self.coordinates:
            case "pytorch_half_pixel" | "align_corners" if axis.new_length == 1:
                return places
            case "half_pixel" | "pytorch_half_pixel":
                return (places + 0.5) / axis.scale - 0.5
            case "align_corners":
                return places * (axis.length - 1) / (axis.new_length - 1)
            case "asymmetric":
                return places / axis.scale
        raise UnsupportedForm(f"coordinate_transformation_mode={self.coordinates}")


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Axes = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> Tensor:
    if keep_aspect_ratio_policy != "stretch":
        raise UnsupportedForm(f"keep_aspect_ratio_policy={keep_aspect_ratio_policy}")
    by_size = bool(listed(sizes))
    every_axis = [_ResizedAxis(length, length, 1.0) for length in x.shape]
    for number, wanted in zip(axes or range(x.ndim), listed(sizes) or listed(scales), strict=True):
        length = x.shape[number]
        if by_size:
            every_axis[number] = _ResizedAxis(length, wanted, wanted / length)
        else:
            every_axis[number] = _ResizedAxis(length, math.floor(length * wanted), wanted)
    spatial = every_axis[2:]
    if not 1 <= len(spatial) <= 3 or any(axis.scale != 1 for axis in every_axis[:2]):
        raise UnsupportedForm("other axes than the last ones")
    size: dict[str, Any] = {"scale_factor": [axis.scale for axis in spatial]}
    if by_size:
        size = {"size": [axis.new_length for axis in spatial]}

    coordinates = coordinate_transformation_mode
    if mode == "nearest":
        if (coordinates, nearest_mode) not in _NEAREST:
            raise UnsupportedForm(f"mode=nearest, {coordinates} and {nearest_mode}")
        return F.interpolate(x, **size, mode=_NEAREST[coordinates, nearest_mode])
    resampling = _ResamplingFilter(mode == "cubic", cubic_coeff_a, coordinates, bool(antialias), bool(exclude_outside))
    has_kernel = len(spatial) == 2 or not (resampling.is_cubic or antialias)
    if has_kernel and all(resampling.is_torchs(axis) for axis in spatial):
        name = ("", "bi", "tri")[len(spatial) - 1] + mode  # such as "bilinear"
        # On the CPU, torch cannot antialias in half precision.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        corners = coordinates == "align_corners"
        return F.interpolate(wide, **size, mode=name, align_corners=corners, antialias=bool(antialias)).to(x.dtype)
    if not x.is_floating_point():
        raise UnsupportedForm(f"mode={mode} on whole numbers")
    for number, axis in enumerate(spatial, 2):
        resampled = x.movedim(number, -1) @ resampling.matrix(axis).T.to(x.dtype)
        x = resampled.movedim(-1, number)
    return x
