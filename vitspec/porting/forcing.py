"""Run a reference with the stream replaced at each boundary, so that every part gets an input of our choice."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from vitspec.measuring.threads import suitable_threads
from vitspec.porting.boundaries import adds_to_stream
from vitspec.porting.measuring import Stages, finished
from vitspec.porting.rounding import jittered
from vitspec.porting.sides import Side
from vitspec.recovery.views import noise
from vitspec.workers.memory import leaving_no_waste

Precision = Callable[[Side, str], torch.dtype | None]  # whose rounding is to be imitated in a role

_FAINTEST = 1e-6  # of the stream. What a branch adds is found by a subtraction, which loses as many digits


def with_noise(streams: Stages, sizes: Sequence[float]) -> Stages:
    """Each stream of one image, and behind it in the batch noise of so many times its size.

    Noise wakes the units that the image leaves silent.
    """
    return {
        name: torch.cat([one, *(noise(one.shape, number) * size * one.square().mean().sqrt() for size in sizes)])
        for number, (name, one) in enumerate(streams.items())
    }


@leaving_no_waste()
def forced(side: Side, images: Tensor, given: Stages, precision: Precision | None = None) -> Stages:
    """What arrives at each boundary, if the stream that leaves each is replaced by the given one."""
    seen: dict[str, Tensor] = {}

    def swap(name: str, _stage: nn.Module, _inputs: object, tensor: Tensor) -> Tensor:
        seen[name] = tensor
        return given[name] if given[name].shape == tensor.shape else tensor

    with torch.no_grad(), suitable_threads(side.is_small), ExitStack() as hooks:
        reference = side.reference()
        generator = torch.Generator().manual_seed(0)
        for role, tensor in reference.state_dict(keep_vars=True).items():
            if dtype := precision and precision(side, role):
                tensor.data = jittered(tensor.data, dtype, generator)
        for name in given:
            hooks.enter_context(reference.get_submodule(name).register_forward_hook(partial(swap, name)))
        reference(images)
        return finished(side, seen)


def in_float32(side: Side, role: str) -> torch.dtype | None:
    return torch.float32 if side.roles[role].names else None  # a constant may be an index


class Yardstick:
    """Measures errors against the size of each part's result in one forced run: for a branch, of what it adds."""

    def __init__(self, results: Stages, given: Stages, tokens: Mapping[str, int | None]) -> None:
        """`tokens` tells how many count at a stage, if not all."""
        self._read = {name: slice(tokens.get(name)) for name in given}
        self._added, self._sizes = {}, {}
        for earlier, name in zip([None, *given], given, strict=False):
            is_branch = earlier and adds_to_stream(name) and given[earlier].shape == results[name].shape
            self._added[name] = (results[name] - (given[earlier] if earlier and is_branch else 0))[:, self._read[name]]
            self._sizes[name] = _largest(self._added[name]).maximum(_FAINTEST * _largest(results[name]))

    def error(self, name: str, actual: Stages, expected: Stages) -> float:
        """The worst over the batch."""
        first, second = (one[name][:, self._read[name]] for one in (actual, expected))
        if first.shape != second.shape:
            return math.inf
        return float((_largest(first - second) / self._sizes[name]).nan_to_num(math.inf).max())

    def responds(self, name: str) -> bool:
        """Whether what the part gives depends on its input, as that of a zero head does not."""
        return not torch.equal(self._added[name][0], self._added[name][1])


def _largest(batch: Tensor) -> Tensor:
    return batch.abs().flatten(1).amax(1).clamp(min=1e-300)
