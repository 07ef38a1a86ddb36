"""Give each part of two references the same input, and tell a rewrite and a rounding from a real difference."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial

import torch
from torch import Tensor, nn

from vitspec.measuring.case import suitable_threads
from vitspec.porting.boundaries import adds_to_stream, stages_of
from vitspec.porting.measuring import Stages, finished
from vitspec.porting.rounding import CHANCE, FOLDS, ROUNDED, half_of, jittered
from vitspec.porting.sides import Side
from vitspec.recovery.rebuilding import build_reference
from vitspec.recovery.views import NEARLY, noise, relative_error
from vitspec.results import TOLERANCE
from vitspec.tracing.weights import cast
from vitspec.workers.memory import leaving_no_waste

Precision = Callable[[Side, str], torch.dtype | None]  # whose rounding is to be imitated in a role

_FAINTEST = 1e-6  # of the stream. What a branch adds is found by a subtraction, which loses as many digits
_NO_REWRITE = 1e-2  # a lone tensor that is nearer than this to A's is a bad copy of it
_CANCELLED = 1e3  # times smaller than what a part does differently, the stream's error after it shows a cancellation


class Level(Enum):
    SAME = "no more than the rounding of float32 weights"
    HALF = "no more than the rounding of weights in half precision"
    REAL = "more"


@dataclass(frozen=True)
class PartResult:
    level: Level
    error: float  # the worse of the model's own input and noise; for a branch, of what it adds to the stream
    moves: float = 0.0  # the stream, on the model's own input
    responds: bool = True  # what it gives depends on its input, as that of a zero head does not


def compare_parts(
    a: Side, b: Side, images: Tensor, streams: Stages, errors: Mapping[str, float], changed: Collection[str]
) -> dict[str, PartResult]:
    """By the stage at which each part ends. `streams` has A's, for the first of the two images.

    `errors` has those of the roles that differ, and `changed` the paths at which the architectures do.
    """
    known = list(streams)
    # Noise wakes the units that the image leaves silent.
    given = {
        name: torch.cat([one, noise(one.shape, n) * _spread(one)]) for n, (name, one) in enumerate(streams.items())
    }
    ours, theirs = _forced(a, images, given), _forced(b, images, given)
    read = {name: slice(min(filter(None, (a.tokens.get(name), b.tokens.get(name))), default=None)) for name in known}
    added = {name: (ours[name] - _before(name, given))[:, read[name]] for name in known}
    sizes = {name: _largest(added[name]).maximum(_FAINTEST * _largest(ours[name])) for name in known}

    def error_at(name: str, actual: Stages, expected: Stages) -> float:
        if actual[name].shape != expected[name].shape:
            return math.inf
        return float(
            (_largest((actual[name] - expected[name])[:, read[name]]) / sizes[name]).nan_to_num(math.inf).max()
        )

    def in_half(side: Side, role: str) -> torch.dtype | None:
        differs = errors.get(role, 0) > NEARLY
        return half_of(side.weights[name] for name in side.names(role)) if differs else None

    @cache
    def effect_of(precision: Precision) -> dict[str, float]:
        """What rounding the weights of either side does to each part."""
        sides = [
            (side, plain) for side, plain in ((a, ours), (b, theirs)) if any(precision(side, r) for r in side.roles)
        ]
        runs = [(_forced(side, images, given, precision), plain) for side, plain in sides]
        return {name: max((error_at(name, *run) for run in runs), default=0) for name in known}

    def level_at(name: str, error: float) -> Level:
        unequal = [one for role, one in errors.items() if one > NEARLY and name in stages_of(role, known)]
        is_changed = any(name in stages_of(path, known) for path in changed)
        if not (unequal or is_changed):
            forgiven = ROUNDED
        elif len(unequal) == 1 and not is_changed and ROUNDED < unequal[0] < _NO_REWRITE:
            forgiven = TOLERANCE
        else:
            forgiven = NEARLY if error <= NEARLY else max(NEARLY, FOLDS * effect_of(_in_float32)[name])
        if error <= forgiven:
            return Level.SAME
        return Level.HALF if error <= CHANCE * effect_of(in_half)[name] < math.inf else Level.REAL

    results = {}
    for name in known:
        error = error_at(name, theirs, ours)
        moves = relative_error(theirs[name][0], ours[name][0]) if math.isfinite(error) else error
        responds = not torch.equal(added[name][0], added[name][1])
        results[name] = PartResult(
            level_at(name, error) if math.isfinite(error) else Level.REAL, error, moves, responds
        )
    return results


def undone_later(results: Mapping[str, PartResult], stream_errors: Mapping[str, float]) -> set[str]:
    """The parts of a rewrite that spans several, as when a bias is added later or the whole stream is centred.

    The last of them differs on the same input, and yet the two streams agree behind it.
    """
    undone: set[str] = set()
    pending: list[str] = []
    outputs = [name for name in results if name.startswith("outputs.")]
    for names in (*([name] for name in results if name not in outputs), outputs):
        after = max((stream_errors[name] for name in names), default=math.inf)
        if after > ROUNDED:
            pending += names
            continue
        if pending and any(results[name].moves > _CANCELLED * max(after, NEARLY) for name in names):
            undone.update(pending, names)
        pending = []
    return undone


@leaving_no_waste()
def _forced(side: Side, images: Tensor, given: Stages, precision: Precision | None = None) -> Stages:
    """What arrives at each boundary, if the stream that leaves each is replaced by the given one."""
    seen: dict[str, Tensor] = {}

    def swap(name: str, _stage: nn.Module, _inputs: object, tensor: Tensor) -> Tensor:
        seen[name] = tensor
        return given[name] if given[name].shape == tensor.shape else tensor

    with torch.no_grad(), suitable_threads(side.is_small), ExitStack() as hooks:
        reference = build_reference(side.architecture, side.roles, cast(side.weights, torch.float64))
        generator = torch.Generator().manual_seed(0)
        for role, tensor in reference.state_dict(keep_vars=True).items():
            if dtype := precision and precision(side, role):
                tensor.data = jittered(tensor.data, dtype, generator)
        for name in given:
            hooks.enter_context(reference.get_submodule(name).register_forward_hook(partial(swap, name)))
        reference(images)
        return finished(side, seen)


def _in_float32(side: Side, role: str) -> torch.dtype | None:
    return torch.float32 if side.roles[role].names else None  # a constant may be an index


def _before(name: str, given: Stages) -> Tensor | float:
    """The stream that the part adds to, if it is a branch."""
    names: Sequence[str] = list(given)
    earlier = given[names[names.index(name) - 1]]
    return earlier if adds_to_stream(name) and earlier.shape == given[name].shape else 0.0


def _spread(stream: Tensor) -> Tensor:
    return stream.square().mean().sqrt()


def _largest(batch: Tensor) -> Tensor:
    return batch.abs().flatten(1).amax(1).clamp(min=1e-300)
