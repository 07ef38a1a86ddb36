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
class NearestTensor:
    """The tensor of a run that is nearest to a stream."""

    error: float = math.inf
    number: int = -1  # among those that the run computes
    axis: int = -1  # of the features
    rows: tuple[int, ...] = ()  # along all the other axes: that of each token, if it is near enough


def nearest(
    run: Callable[[], object], streams: Mapping[str, Tensor], enough: Mapping[str, float]
) -> dict[str, NearestTensor]:
    """For each stream [tokens, width], find the nearest tensor of the run, or the first that is near `enough`.

    Tokens may lie in any order, along any axes, and among padding. In the last block, the first alone may go on.
    """
    found = dict.fromkeys(streams, NearestTensor())
    sizes = {name: float(stream.abs().max().clamp(min=1e-300)) for name, stream in streams.items()}
    blocks = [name.rpartition(".")[0] for name in streams if "." in name]
    in_last_block = {name for name in streams if blocks and name.startswith(f"{blocks[-1]}.")}

    def look(number: int, tensor: Tensor) -> None:
        for axis, width in enumerate(tensor.shape):
            sought = [name for name in streams if streams[name].shape[1] == width and found[name].error > enough[name]]
            if not sought:
                continue
            rows = tensor.movedim(axis, -1).reshape(-1, width).double()
            for name in sought:
                tokens = streams[name][: len(rows)] if name in in_last_block else streams[name]
                if not 0 < len(tokens) <= len(rows):
                    continue
                gap, places = _matched(tokens[:: 1 + len(tokens) // _SAMPLE], rows)
                if gap <= enough[name] * sizes[name]:
                    gap, places = _matched(tokens, rows)
                if gap / sizes[name] < found[name].error:
                    found[name] = NearestTensor(gap / sizes[name], number, axis, tuple(places.tolist()))

    _watched(run, look)
    return found


def replacing(
    run: Callable[[], Result], found: Mapping[str, NearestTensor], given: Mapping[str, Tensor]
) -> tuple[Result, dict[str, Tensor]]:
    """Replace each stream by the given one where it was found. Return the run's result and the streams that arrived."""
    names = {tensor.number: name for name, tensor in found.items()}
    arrived = {}

    def swap(number: int, tensor: Tensor) -> None:
        if number not in names:
            return
        name = names[number]
        places = list(found[name].rows)
        features_last = tensor.movedim(found[name].axis, -1)
        rows = features_last.reshape(-1, features_last.shape[-1]).clone()
        arrived[name] = rows[places]
        rows[places] = given[name][: len(places)]
        features_last.copy_(rows.view(features_last.shape))

    return _watched(run, swap), arrived


def _watched(run: Callable[[], Result], see: Callable[[int, Tensor], None]) -> Result:
    numbers: Iterator[int] = count()

    def notice(op: Operator, _: Any, result: Any) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        for tensor in results:
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and not op.is_view:
                see(next(numbers), tensor)

    with noticing(notice):
        return run()


def _matched(tokens: Tensor, rows: Tensor) -> tuple[float, Tensor]:
    """Find the row that is most like each token. Return the largest difference that is left, and those rows."""
    places = torch.cdist(tokens, rows, compute_mode="use_mm_for_euclid_dist").nan_to_num(math.inf).argmin(1)
    return float((rows[places] - tokens).abs().max().nan_to_num(math.inf)), places
