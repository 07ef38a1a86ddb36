"""Give each part of two references the same input, and tell a rewrite and a rounding from a real difference.

A *boundary* is a stage at which one part hands the stream to the next, such as `blocks.3.attended`. A reference is run
with the stream replaced at every boundary, so that an error in one part does not spill into those behind it.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache

import torch
from torch import Tensor

from vitspec.measuring.threads import suitable_threads
from vitspec.numerics import noise, relative_error
from vitspec.port_results import Place
from vitspec.porting.rounding import CHANCE, FOLDS, ROUNDED, half_of, jittered
from vitspec.porting.runs import Stages, with_tails
from vitspec.porting.sides import Mapped, Side
from vitspec.recovery.facts import site_of
from vitspec.reference.watching import at_stages
from vitspec.tolerances import NEARLY, TOLERANCE
from vitspec.workers.memory import leaving_no_waste

Precision = Callable[[Side, str], torch.dtype | None]  # whose rounding is to be imitated in a role

PATCHES, TOKENS = "patches", "tokens"
_ENDING_AT = {"input": "before", "attended": "attn", "output": "mlp"}  # each stage of a block, and its part
_FIRST_LAYER = {"before": "0", "attn": "query", "mlp": "fc1"}  # whose line stands for such a part
_IN_A_BLOCK = re.compile(r"((?:class_blocks\.)?blocks\.\d+)\.([a-z]+)")
_FAINTEST = 1e-6  # of the stream. What a branch adds is found by a subtraction, which loses as many digits
_NO_REWRITE = 1e-2  # a lone tensor that is nearer than this to A's is a bad copy of it
_CANCELLED = 1e3  # times smaller than what a part does differently, the stream's error after it shows a cancellation


def boundaries(stages: Iterable[str]) -> list[str]:
    """Pick the boundaries. The embedding is one part, since a bias of the patches can as well be in the positions."""
    return [name for name in stages if name != PATCHES and ".maps" not in name]


def stages_of(path: str, known: Sequence[str]) -> list[str]:
    """List the boundaries among `known` at which a change at this path of the reference may first show."""
    if match := _IN_A_BLOCK.match(path):
        block, part = match.groups()
        inside = [f"{block}.{stage}" for stage in _ENDING_AT if f"{block}.{stage}" in known]
        own = [name for name in inside if _ENDING_AT[name.rpartition(".")[2]] == part]
        if own:
            return own
        return inside[:1] if part == "before" else inside
    if match := re.match(r"readouts\.(\d+)", path):
        return [name for name in known if name == f"outputs.{match[1]}"]
    if path.startswith("class_blocks"):
        return [name for name in known if name.startswith("class_blocks.")][:1]
    if path.startswith("input_norm"):
        return [name for name in known if name.startswith("blocks.")][:1]
    if path in ("depth", "blocks", "readouts"):
        return []
    return [name for name in known if name == TOKENS]


def place_of(stage: str, a: Mapped, b: Mapped) -> Place:
    """Name the part that ends at a stage, with its line in each model."""
    block, _, last = stage.rpartition(".")
    if block == "outputs":
        name = f"readouts.{last}"
        shown_by = f"{name}.0"
    elif block:
        name = f"{block}.{_ENDING_AT[last]}"
        shown_by = f"{name}.{_FIRST_LAYER[_ENDING_AT[last]]}"
    else:
        name = shown_by = "patch_embed" if stage == PATCHES else "token_embed"
    return Place(name, site_of(shown_by, a.sites), site_of(shown_by, b.sites))


def with_noise(streams: Stages, sizes: Sequence[float]) -> Stages:
    """Make a batch of each stream: first that of one image, and then noise of so many times its size.

    Noise wakes the units that the image leaves silent.
    """
    batches = {}
    for number, (name, stream) in enumerate(streams.items()):
        spread = stream.square().mean().sqrt()
        noises = [noise(stream.shape, number) * size * spread for size in sizes]
        batches[name] = torch.cat([stream, *noises])
    return batches


@leaving_no_waste()
def forced(side: Side, images: Tensor, given: Stages, precision: Precision | None = None) -> Stages:
    """Run a reference with the `given` stream leaving each boundary, and return the streams that arrive there."""
    arrived: dict[str, Tensor] = {}

    def swap(name: str, tensor: Tensor) -> Tensor:
        arrived[name] = tensor
        return given[name] if given[name].shape == tensor.shape else tensor

    with torch.no_grad(), suitable_threads(side.is_small):
        reference = side.reference()
        generator = torch.Generator().manual_seed(0)
        for role, tensor in reference.state_dict(keep_vars=True).items():
            dtype = precision(side, role) if precision else None
            if dtype is not None:
                tensor.data = jittered(tensor.data, dtype, generator)
        with at_stages(reference, swap, given):
            reference(images)
        return with_tails(side, arrived)


def in_float32(side: Side, role: str) -> torch.dtype | None:
    """Round every role that a tensor plays. A constant is left alone, since it may be an index."""
    return torch.float32 if side.roles[role].names else None


class PartErrorScale:
    """Measures errors against the size of each part's result in one forced run: for a branch, of what it adds."""

    def __init__(self, results: Stages, given: Stages, tokens: Mapping[str, int | None]) -> None:
        """`tokens` tells how many tokens count at a stage, if not all."""
        self._counted = {name: slice(tokens.get(name)) for name in given}
        self._added: dict[str, Tensor] = {}
        self._sizes: dict[str, Tensor] = {}
        entering = None
        for name, leaving in given.items():
            added = results[name]
            if entering is not None and name.endswith((".attended", ".output")) and entering.shape == added.shape:
                added = added - entering
            self._added[name] = added[:, self._counted[name]]
            self._sizes[name] = _largest_of_each(self._added[name]).maximum(_FAINTEST * _largest_of_each(results[name]))
            entering = leaving

    def error(self, name: str, actual: Stages, expected: Stages) -> float:
        """Return the error of the part that ends at a stage, at its worst over the batch."""
        first = actual[name][:, self._counted[name]]
        second = expected[name][:, self._counted[name]]
        if first.shape != second.shape:
            return math.inf
        return float((_largest_of_each(first - second) / self._sizes[name]).nan_to_num(math.inf).max())

    def responds(self, name: str) -> bool:
        """Tell whether what the part gives depends on its input, as that of a zero head does not."""
        return not torch.equal(self._added[name][0], self._added[name][1])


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


def compare_on_streams(
    a: Side, b: Side, images: Tensor, streams: Stages, errors: Mapping[str, float], changed: Collection[str]
) -> dict[str, PartResult]:
    """Give each part of both references A's stream and noise, and grade its error. The keys are the parts' last stages.

    `streams` has A's streams for the first of the two images. `errors` has those of the roles that differ, and
    `changed` the paths at which the architectures do.

    How much rounding may explain is measured: the weights are moved as far as a rounding to float32, or to the half
    precision that they have been through, would move them, and the part's error is held against the effect of that.
    """
    known = list(streams)
    given = with_noise(streams, [1.0])
    ours = forced(a, images, given)
    theirs = forced(b, images, given)
    scale = PartErrorScale(ours, given, {name: _fewest_tokens(name, a, b) for name in known})

    def in_half(side: Side, role: str) -> torch.dtype | None:
        return half_of(side.tensors([role])) if errors.get(role, 0) > NEARLY else None

    @cache
    def effect_of(precision: Precision) -> dict[str, float]:
        effects = dict.fromkeys(known, 0.0)
        for side, exact in ((a, ours), (b, theirs)):
            if any(precision(side, role) for role in side.roles):
                rounded = forced(side, images, given, precision)
                for name in known:
                    effects[name] = max(effects[name], scale.error(name, rounded, exact))
        return effects

    def level_at(name: str, error: float) -> Level:
        unequal = [size for role, size in errors.items() if size > NEARLY and name in stages_of(role, known)]
        is_changed = any(name in stages_of(path, known) for path in changed)
        if not (unequal or is_changed):
            forgiven = ROUNDED
        elif len(unequal) == 1 and not is_changed and ROUNDED < unequal[0] < _NO_REWRITE:
            forgiven = TOLERANCE
        elif error <= NEARLY:  # which saves the runs that measure a rounding
            forgiven = NEARLY
        else:
            forgiven = max(NEARLY, FOLDS * effect_of(in_float32)[name])
        if error <= forgiven:
            return Level.SAME
        return Level.HALF if error <= CHANCE * effect_of(in_half)[name] < math.inf else Level.REAL

    results = {}
    for name in known:
        error = scale.error(name, theirs, ours) if theirs[name].shape == ours[name].shape else math.inf
        if math.isinf(error):
            results[name] = PartResult(Level.REAL, math.inf)
        else:
            moves = relative_error(theirs[name][0], ours[name][0])
            results[name] = PartResult(level_at(name, error), error, moves, scale.responds(name))
    return results


def undone_later(results: Mapping[str, PartResult], stream_errors: Mapping[str, float]) -> set[str]:
    """Find the parts of a rewrite that spans several, as when a bias is added later or the whole stream is centred.

    The last of them differs on the same input, and yet the two streams agree behind it.
    """
    outputs = [name for name in results if name.startswith("outputs.")]
    steps = [[name] for name in results if name not in outputs]
    steps.append(outputs)  # they all read the last stream, and so are one step
    undone: set[str] = set()
    pending: list[str] = []
    for names in steps:
        after = max((stream_errors[name] for name in names), default=math.inf)
        if after > ROUNDED:
            pending += names
            continue
        if pending and any(results[name].moves > _CANCELLED * max(after, NEARLY) for name in names):
            undone.update(pending, names)
        pending = []
    return undone


def _fewest_tokens(stage: str, a: Side, b: Side) -> int | None:
    counts = [side.tokens[stage] for side in (a, b) if side.tokens.get(stage)]
    return min(counts, default=None)


def _largest_of_each(batch: Tensor) -> Tensor:
    return batch.abs().flatten(1).amax(1).clamp(min=1e-300)
