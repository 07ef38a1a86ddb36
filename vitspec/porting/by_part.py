"""Give each part of two references the same input, and tell a rewrite and a rounding from a real difference."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache

import torch
from torch import Tensor

from vitspec.porting.boundaries import stages_of
from vitspec.porting.forcing import Precision, Yardstick, forced, in_float32, with_noise
from vitspec.porting.measuring import Stages
from vitspec.porting.rounding import CHANCE, FOLDS, ROUNDED, half_of
from vitspec.porting.sides import Side
from vitspec.recovery.views import NEARLY, relative_error
from vitspec.results import TOLERANCE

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
    given = with_noise(streams, [1])
    ours, theirs = forced(a, images, given), forced(b, images, given)
    tokens = {name: min(filter(None, (a.tokens.get(name), b.tokens.get(name))), default=None) for name in known}
    yardstick = Yardstick(ours, given, tokens)

    def in_half(side: Side, role: str) -> torch.dtype | None:
        differs = errors.get(role, 0) > NEARLY
        return half_of(side.tensors([role])) if differs else None

    @cache
    def effect_of(precision: Precision) -> dict[str, float]:
        """What rounding the weights of either side does to each part."""
        sides = [
            (side, plain) for side, plain in ((a, ours), (b, theirs)) if any(precision(side, r) for r in side.roles)
        ]
        runs = [(forced(side, images, given, precision), plain) for side, plain in sides]
        return {name: max((yardstick.error(name, *run) for run in runs), default=0) for name in known}

    def level_at(name: str, error: float) -> Level:
        unequal = [one for role, one in errors.items() if one > NEARLY and name in stages_of(role, known)]
        is_changed = any(name in stages_of(path, known) for path in changed)
        if not (unequal or is_changed):
            forgiven = ROUNDED
        elif len(unequal) == 1 and not is_changed and ROUNDED < unequal[0] < _NO_REWRITE:
            forgiven = TOLERANCE
        else:
            forgiven = NEARLY if error <= NEARLY else max(NEARLY, FOLDS * effect_of(in_float32)[name])
        if error <= forgiven:
            return Level.SAME
        return Level.HALF if error <= CHANCE * effect_of(in_half)[name] < math.inf else Level.REAL

    def result_at(name: str) -> PartResult:
        if theirs[name].shape != ours[name].shape or math.isinf(error := yardstick.error(name, theirs, ours)):
            return PartResult(Level.REAL, math.inf)
        moves = relative_error(theirs[name][0], ours[name][0])
        return PartResult(level_at(name, error), error, moves, yardstick.responds(name))

    return {name: result_at(name) for name in known}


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
