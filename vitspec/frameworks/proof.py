"""Hold a translation to the results of the model's own runtime."""

import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch import Tensor

from vitspec.errors import VitspecError, one_line
from vitspec.locations import where
from vitspec.tolerances import TOLERANCE

Value = TypeVar("Value")

MULTIPLE = 30  # of the rounding error that torch itself makes in the model's own dtypes
_LEAST_GAIN = 0.25  # a weight whose entries all exceed this is a gain or a variance, and is drawn around 1


def unwatched(work: Callable[[], Value]) -> Value:
    """Call `work` out of sight of the recorder, and with gradients on.

    It runs in a thread of its own, since torch keeps all its modes for each thread.
    """
    answer: Future[Value] = Future()
    threads = torch.get_num_threads()

    def run() -> None:
        try:
            torch.set_num_threads(threads)
            answer.set_result(work())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer.result()


def noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def redrawn(tensors: Mapping[str, Tensor], learned: Collection[str]) -> dict[str, Tensor]:
    """Return `tensors` with the `learned` ones drawn anew. As constructed, zeros would hide branches from a proof."""
    drawn = dict(tensors)
    for seed, (name, tensor) in enumerate(tensors.items(), 1):
        if name in learned:
            drawn[name] = _drawn_like(tensor, seed).to(tensor.dtype)
    return drawn


def _drawn_like(weight: Tensor, seed: int) -> Tensor:
    if weight.min() > _LEAST_GAIN:
        return 1 + 0.1 * noise(weight.shape, seed)
    sides = [side for side in weight.shape if side > 1]
    if len(sides) < 2:
        return 0.1 * noise(weight.shape, seed)
    fan_in = weight.numel() / min(sides[0], sides[-1])  # at most, whichever end the outputs are at
    return noise(weight.shape, seed) / math.sqrt(fan_in)


def distance(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[float, str]:
    """Return the largest difference over the largest entry, and the name of its tensor. NaN agrees with NaN."""
    largest_entry = 0.0
    for tensor in expected.values():
        if tensor.numel():
            largest_entry = max(largest_entry, float(tensor.double().nan_to_num(0, 0, 0).abs().max()))

    worst_error, worst_name = 0.0, ""
    for name in expected:
        ours = actual[name].detach().double()
        theirs = expected[name].double()
        if ours.shape != theirs.shape:
            return math.inf, name
        if not ours.numel():
            continue
        agrees = (ours == theirs) | (ours.isnan() & theirs.isnan())
        difference = (ours - theirs).masked_fill_(agrees, 0)
        error = float(difference.abs().nan_to_num(math.inf).max()) / (largest_entry or 1)
        if error > worst_error:
            worst_error, worst_name = error, name
    return worst_error, worst_name


def require_agreement(
    ours: Mapping[str, Tensor], native: Mapping[str, Tensor], rounded: Callable[[], Mapping[str, Tensor]], runtime: str
) -> None:
    """Raise VitspecError unless the translation's results in float64, `ours`, agree with the runtime's.

    `rounded` gives the translation's results in the dtypes that the runtime used, and so sets the bar.
    """
    error, name = distance(ours, native)
    if error <= TOLERANCE:
        return
    rounding_error, _ = distance(rounded(), ours)
    if not error <= MULTIPLE * rounding_error < math.inf:
        raise mistranslated(runtime, f"{name} is off by {error:.2g}")


def mistranslated(runtime: str, how: str) -> VitspecError:
    return VitspecError(
        f"vitspec's translation of the model disagrees with {runtime}: {how}. That says nothing about the model, so "
        "it was not judged. Please report it as a fault of vitspec."
    )


def crashed_alone(runtime: str, crash: Exception) -> VitspecError:
    """Return the error for a translation that crashes where the model's own runtime does not."""
    return mistranslated(runtime, f"only it raises {one_line(crash)}{where(crash)}")
