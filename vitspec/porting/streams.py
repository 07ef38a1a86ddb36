"""Find one model's streams among all that another computes, and replace them there. That needs no reading of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor

from vitspec.torch_private import Operator
from vitspec.tracing.watcher import noticing

Result = TypeVar("Result")

_SAMPLE = 4  # tokens, which tell cheaply whether a tensor is worth comparing in full


@dataclass(frozen=True, eq=False)
class Found:
    """The tensor of a run that is nearest to a stream."""

    error: float = math.inf
    number: int = -1  # among those that the run computes
    axis: int = -1  # of the features
    rows: tuple[int, ...] = ()  # along all the other axes: that of each token, if it is near enough


def nearest(run: Callable[[], object], streams: Mapping[str, Tensor], enough: Mapping[str, float]) -> dict[str, Found]:
    """For each stream [tokens, width], the nearest tensor of the run, or the first that is near `enough`.

    Tokens may lie in any order, along any axes, and among padding. In the last block, the first alone may go on.
    """
    found = dict.fromkeys(streams, Found())
    last_block = next((name.rpartition(".")[0] + "." for name in reversed(list(streams)) if "." in name), " ")
    sizes = {name: float(stream.abs().max().clamp(min=1e-300)) for name, stream in streams.items()}

    def look(number: int, tensor: Tensor) -> None:
        for axis, width in enumerate(tensor.shape):
            sought = [name for name in streams if streams[name].shape[1] == width and found[name].error > enough[name]]
            rows = tensor.movedim(axis, -1).reshape(-1, width).double() if sought else tensor
            for name in sought:
                tokens = streams[name][: len(rows)] if name.startswith(last_block) else streams[name]
                if 0 < len(tokens) <= len(rows):
                    distance, places = _matched(tokens[:: 1 + len(tokens) // _SAMPLE], rows)
                    if distance <= enough[name] * sizes[name]:
                        distance, places = _matched(tokens, rows)
                    if (error := distance / sizes[name]) < found[name].error:
                        found[name] = Found(error, number, axis, tuple(places.tolist()))

    _watched(run, look)
    return found


def replacing(
    run: Callable[[], Result], found: Mapping[str, Found], given: Mapping[str, Tensor]
) -> tuple[Result, dict[str, Tensor]]:
    """The run's result and the streams that arrive, if each is replaced by the given one where it was found."""
    names, arrived = {one.number: name for name, one in found.items()}, {}

    def swap(number: int, tensor: Tensor) -> None:
        if name := names.get(number):
            laid, places = tensor.movedim(found[name].axis, -1), list(found[name].rows)
            rows = laid.reshape(-1, laid.shape[-1]).clone()
            arrived[name] = rows[places]
            rows[places] = given[name][: len(places)]
            laid.copy_(rows.view(laid.shape))

    return _watched(run, swap), arrived


def _watched(run: Callable[[], Result], see: Callable[[int, Tensor], None]) -> Result:
    numbers: Iterator[int] = count()

    def notice(op: Operator, _: Any, result: Any) -> None:
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and not op.is_view:
                see(next(numbers), tensor)

    with noticing(notice):
        return run()


def _matched(tokens: Tensor, rows: Tensor) -> tuple[float, Tensor]:
    """The largest difference between a token and the row that is most like it, and those rows."""
    places = torch.cdist(tokens, rows, compute_mode="use_mm_for_euclid_dist").nan_to_num(math.inf).argmin(1)
    return float((rows[places] - tokens).abs().max().nan_to_num(math.inf)), places
