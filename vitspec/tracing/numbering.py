"""Serial numbers for the elements of a tensor. Recovery asks for the same ones in every block, so they are shared.

Nothing may write to them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitspec.torch_private import storage_id

_SIZES_KEPT = 24  # a block has about ten

_counts: dict[tuple[int, torch.dtype], Tensor] = {}


def _counting(count: int, dtype: torch.dtype) -> Tensor:
    """Return the numbers from 0 up to `count` itself, so that labels can begin at 1."""
    if (count, dtype) not in _counts:
        if len(_counts) >= _SIZES_KEPT:
            forget_numbers()
        with torch.inference_mode(False):
            _counts[count, dtype] = torch.arange(count + 1, dtype=dtype, device="cpu")
    return _counts[count, dtype]


def forget_numbers() -> None:
    """Free the memory of the shared numbers."""
    _counts.clear()


def serial(shape: Sequence[int], first: int = 0, dtype: torch.dtype = torch.long) -> Tensor:
    """Return an index tensor that counts from `first` on, row by row."""
    count = torch.Size(shape).numel()
    numbers = _counting(count, dtype)
    if first in (0, 1):
        return numbers[first : first + count].view(tuple(shape))
    return (numbers[:count] + first).view(tuple(shape))


def numbered(shape: Sequence[int], first: int = 1) -> Tensor:
    """Return a label for each element. Labels are floats, which every operator takes, and 0 means no label."""
    return serial(shape, first, torch.float64)


def is_serial(numbers: Tensor, first: int = 0) -> bool:
    """Tell whether a tensor counts from `first` on, row by row."""
    count = numbers.numel()
    if not count or numbers[(0,) * numbers.ndim] != first or numbers[(-1,) * numbers.ndim] != first + count - 1:
        return False
    expected = serial(numbers.shape, first, numbers.dtype)
    return (numbers.is_contiguous() and numbers.data_ptr() == expected.data_ptr()) or torch.equal(numbers, expected)


def as_integers(labels: Tensor) -> Tensor:
    """Convert labels to an index tensor. Those that were only viewed since `numbered` made them need no copy."""
    count = labels.untyped_storage().nbytes() // labels.element_size() - 1
    given = _counts.get((count, labels.dtype))
    if given is None or storage_id(given) != storage_id(labels):
        return labels.real.long()
    return _counting(count, torch.long).as_strided(labels.shape, labels.stride(), labels.storage_offset())


def shared(index: Tensor) -> Tensor:
    """Return an equal index tensor, which takes no memory of its own if it only counts."""
    return serial(index.shape) if is_serial(index) else index
