"""Draw the weights that are swapped into a model. Among its initial ones, zeros would hide whole branches."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.frozen_mapping import FrozenMapping

Weights = dict[str, Tensor]

MATRIX_GAIN = 0.5  # times 1/sqrt(fan in): keeps the stream and the attention logits near 1 at any depth
GAIN_SPREAD = 0.1
VECTOR_RANGE = (0.1, 0.3)  # away from zero, so that every LayerScale and bias leaves a mark
LEAST_OVERLAPPING = 2**16  # elements. A smaller matrix costs nothing by itself
_STEP = 10_007  # from one window to the next. It is a prime and longer than a row, so that no two rows coincide


@dataclass(frozen=True)
class Window:
    """The stretch of a pool of random numbers that serves as one matrix."""

    bound: float  # of its numbers, which names its pool
    start: int
    shape: torch.Size

    def of(self, pools: Mapping[float, Tensor]) -> Tensor:
        """Return the window as a tensor with a storage object of its own, by which a trace tells it from others."""
        pool = pools[self.bound]
        memory = pool[self.start : self.start + self.shape.numel()].view(torch.uint8).numpy()
        return torch.frombuffer(memory, dtype=pool.dtype).view(self.shape)


class DrawnWeights(FrozenMapping[str, Tensor]):
    """Weights by name. All the rules share them, so no entry can be set: `weights | changed` gives new ones.

    The large matrices may be windows on a few pools of random numbers, each a little further on. No two hold the same
    number in the same place, and a model of any depth takes the memory and the drawing of a few.
    """

    def __init__(self, others: Mapping[str, Tensor], windows: Mapping[str, Window], pools: Mapping[float, Tensor]):
        matrices = {name: window.of(pools) for name, window in windows.items()}
        super().__init__({**others, **matrices})
        self._windows, self._pools = windows, pools

    def __or__(self, changed: Mapping[str, Tensor]) -> "DrawnWeights":
        windows = {name: window for name, window in self._windows.items() if name not in changed}
        return DrawnWeights({**self, **changed}, windows, self._pools)

    @property
    def overlap(self) -> bool:
        """Whether matrices were drawn from pools, so that a write to one may change the others."""
        return bool(self._pools)

    def cast(self, dtype: torch.dtype) -> "DrawnWeights":
        others = cast({name: tensor for name, tensor in self.items() if name not in self._windows}, dtype)
        return DrawnWeights(others, self._windows, {bound: pool.to(dtype) for bound, pool in self._pools.items()})


def draw(
    tensors: Mapping[str, Tensor], trainable: Collection[str], seed: int, overlapping: bool = False
) -> DrawnWeights:
    """Draw fresh float64 values for the `trainable` tensors, and copy the rest.

    With `overlapping`, the large matrices share their memory.
    """
    generator = torch.Generator().manual_seed(seed)
    windows: dict[str, Window] = {}
    others = {}
    for name, tensor in tensors.items():
        if name not in trainable:
            others[name] = _cast(tensor.detach()).clone()
        elif overlapping and tensor.numel() >= LEAST_OVERLAPPING and _is_matrix(tensor):
            windows[name] = Window(_bound(tensor), len(windows) * _STEP, tensor.shape)
        else:
            others[name] = draw_like(tensor.detach(), generator)
    lengths: dict[float, int] = defaultdict(int)
    for window in windows.values():
        lengths[window.bound] = max(lengths[window.bound], window.start + window.shape.numel())
    pools = {bound: _uniform((length,), generator).mul_(bound).double() for bound, length in lengths.items()}
    return DrawnWeights(others, windows, pools)


def draw_like(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a tensor in the role that `like` seems to have: a matrix, a gain near 1, or a vector such as a bias."""
    uniform = _uniform(like.shape, generator)
    if _is_matrix(like):
        return uniform.mul_(_bound(like)).double()
    if _is_gain(like):
        return (1 + GAIN_SPREAD * uniform).double()
    low, high = VECTOR_RANGE
    return (uniform.sign() * low + (high - low) * uniform).double()


def cast(weights: Mapping[str, Tensor], dtype: torch.dtype) -> Mapping[str, Tensor]:
    """Return the weights on the CPU, with those in floating point in `dtype`."""
    if isinstance(weights, DrawnWeights):
        return weights.cast(dtype)
    return {name: _cast(tensor, dtype) for name, tensor in weights.items()}


def copied(weights: Mapping[str, Tensor]) -> Weights:
    """Copy the weights, so that they may be written to."""
    return {name: tensor.clone() for name, tensor in weights.items()}


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    # In float32, which is several times faster and makes a cast to float32 exact.
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)


def _is_gain(like: Tensor) -> bool:
    # The first element spares nearly every matrix a pass over all of them.
    return bool(like.numel() and like[(0,) * like.ndim] > 0.25 and like.min() > 0.25)


def _is_matrix(like: Tensor) -> bool:
    return sum(side > 1 for side in like.shape) > 1 and not _is_gain(like)


def _bound(matrix: Tensor) -> float:
    """Return the bound of a uniform draw whose deviation is MATRIX_GAIN / sqrt(fan in)."""
    rows = next(side for side in matrix.shape if side > 1)
    return float(MATRIX_GAIN * (3 * rows / matrix.numel()) ** 0.5)


def _cast(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return tensor.to("cpu", dtype) if tensor.is_floating_point() else tensor.cpu()
