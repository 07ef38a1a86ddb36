"""Hold a translation to the results of the model's own runtime."""

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch import Tensor

from vitspec.errors import VitspecError
from vitspec.results import TOLERANCE

Value = TypeVar("Value")

MULTIPLE = 30  # of the rounding error that torch itself makes in the model's own dtypes


def unwatched(work: Callable[[], Value]) -> Value:
    """Out of sight of the recorder, and with gradients on: torch keeps all its modes for each thread."""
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


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def drawn_like(weight: Tensor, seed: int) -> Tensor:
    """As constructed, zeros would hide whole branches from a proof."""
    sides = [side for side in weight.shape if side > 1]
    if len(sides) < 2 or weight.min() > 0.25:
        return (bool(weight.min() > 0.25) + 0.1 * noise(weight.shape, seed)).to(weight.dtype)
    fan_in = weight.numel() / min(sides[0], sides[-1])  # at most, whichever end the outputs are at
    return (noise(weight.shape, seed) / math.sqrt(fan_in)).to(weight.dtype)


def distance(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[float, str]:
    """The largest difference over the largest entry, and the tensor that has it. NaN agrees with NaN."""
    sizes = (float(one.double().nan_to_num(0, 0, 0).abs().max()) for one in expected.values() if one.numel())
    largest, errors = max(sizes, default=0) or 1, {"": 0.0}
    for name, theirs in expected.items():
        ours, theirs = actual[name].detach().double(), theirs.double()
        if ours.shape != theirs.shape:
            return math.inf, name
        apart = (ours - theirs).masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
        errors[name] = float(apart.abs().nan_to_num(math.inf).max()) / largest if apart.numel() else 0.0
    worst = max(errors, key=errors.__getitem__)
    return errors[worst], worst


def require_agreement(
    ours: Mapping[str, Tensor], native: Mapping[str, Tensor], rounded: Callable[[], Mapping[str, Tensor]], runtime: str
) -> None:
    """`ours` is in float64. `rounded` gives the same in the dtypes that the runtime used, and so sets the bar."""
    error, name = distance(ours, native)
    if error > TOLERANCE and not error <= MULTIPLE * distance(rounded(), ours)[0] < math.inf:
        raise mistranslated(runtime, f"{name} is off by {error:.2g}")


def mistranslated(runtime: str, how: str) -> VitspecError:
    return VitspecError(
        f"vitspec's translation of the model disagrees with {runtime}: {how}. That says nothing about the model, so "
        "it was not judged. Please report it as a fault of vitspec."
    )
