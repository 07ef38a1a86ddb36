"""Look for one model's streams among all that another computes. That needs no reading of the other."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vitspec.tracing.private import Operator
from vitspec.tracing.watcher import noticing

_SAMPLE = 4  # tokens, which tell cheaply whether a tensor is worth comparing in full


def nearest(run: Callable[[], object], streams: Mapping[str, Tensor], enough: Mapping[str, float]) -> dict[str, float]:
    """For each stream [tokens, width], the error of the nearest tensor of the run, until one is near `enough`.

    Tokens may lie in any order, along any axes, and among padding. In the last block, the first alone may go on.
    """
    errors = dict.fromkeys(streams, math.inf)
    last_block = next((name.rpartition(".")[0] + "." for name in reversed(list(streams)) if "." in name), " ")
    sizes = {name: float(stream.abs().max().clamp(min=1e-300)) for name, stream in streams.items()}

    def notice(op: Operator, _: Any, result: Any) -> None:
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if op.is_view or not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                continue
            for axis, width in enumerate(tensor.shape):
                sought = [name for name in streams if streams[name].shape[1] == width and errors[name] > enough[name]]
                rows = tensor.movedim(axis, -1).reshape(-1, width).double() if sought else tensor
                for name in sought:
                    tokens = streams[name][: len(rows)] if name.startswith(last_block) else streams[name]
                    if 0 < len(tokens) <= len(rows):
                        error = _farthest(tokens[:: 1 + len(tokens) // _SAMPLE], rows) / sizes[name]
                        error = _farthest(tokens, rows) / sizes[name] if error <= enough[name] else error
                        errors[name] = min(errors[name], error)

    with noticing(notice):
        run()
    return errors


def _farthest(tokens: Tensor, rows: Tensor) -> float:
    """The largest difference between a token and the row that is most like it."""
    closest = rows[torch.cdist(tokens, rows, compute_mode="use_mm_for_euclid_dist").nan_to_num(math.inf).argmin(1)]
    return float((closest - tokens).abs().max().nan_to_num(math.inf))
