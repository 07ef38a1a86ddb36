"""One model with hundreds of tokens, at which code that works in chunks takes more than one."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds, LeftOut
from vitspec.measuring.case import ModelCase
from vitspec.measuring.resolution import is_resized
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.part import ATTENTION, MLP, NORM, TOKENS, Part
from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import UNMOVED, Segment, noise, relative_error
from vitspec.results import Finding, Location
from vitspec.tracing.differences import occurs
from vitspec.tracing.graph import Trace

SIDE = 23  # 529 patches. It is odd, so that no chunk of a power of two is a set of whole rows
SHORT_SIDE = 17  # 289 patches, for a model that is always read again, or that has little memory
LONGEST_SIDE = 37  # DINOv2's own
MOST_FLOPS = 2e10  # about a second in float64
BYTES_PER_PAIR = 1000  # of tokens, in each head of each block: float64 tensors and indices, by estimate
_MOST_OPERATORS = 20_000  # more come from a Python loop over the tokens, and take minutes to read


@dataclass(frozen=True)
class Stray:
    """An attention that was read on a few tokens, and is not recognised on many."""

    location: Location | None
    groups: tuple[Tensor, ...]  # [rows, columns]: the patches that hear of the first patch, and of the last
    error: float | None  # against the reference's attention, if that has no table of its own for each token

    @property
    def is_global(self) -> bool:
        return all(bool(group.all()) for group in self.groups)

    @property
    def is_windowed(self) -> bool:
        """Whether each group is some rows by some columns, as a window or a regular stride is."""
        crossed = (group.any(1, keepdim=True) & group.any(0) for group in self.groups)
        is_regular = all(
            torch.equal(one, group) and group.sum() > 1 for one, group in zip(crossed, self.groups, strict=True)
        )
        return is_regular and not self.is_global


@dataclass(frozen=True)
class LongReading:
    case: str
    tokens: int
    deviations: tuple[Finding, ...] = ()  # of other clauses than those on a few tokens
    unknown: Unrecognised | None = None  # the first part that is not recognised, unless the result is right anyway
    stray: Stray | None = None  # that part, if it is an attention

    def require_read(self) -> None:
        if self.unknown:
            reason = f"Not recognised among {self.tokens} tokens: {self.unknown.reason}."
            raise Unverified(reason, self.unknown.location)


def long_model(builds: Builds) -> ModelCase:
    """Built for a large grid or, if no argument says so, given a large image. Raises Crash or LeftOut."""
    model = builds.model
    for side in _sides(builds):
        with suppress(_Refused):
            return _at(builds, side)
    raise LeftOut(f"{model.built.call} takes no long sequence.")


def long_reading(builds: Builds) -> LongReading:
    """A model that takes the same steps on many tokens as on a few is not read again. Raises LeftOut."""
    short = builds.model
    if not short.recovery.is_plain:
        raise LeftOut("A long sequence is read only in a plain ViT, where a short one was read whole.")
    try:
        long = builds.study(long_model)
    except Crash as crash:
        raise Unverified("The model does not run on a long sequence.", crash.location, "shape.output") from None
    height, width = (a // b for a, b in zip(long.built.input_shape[1:], short.architecture.patch_size, strict=True))
    seen = LongReading(long.built.call, short.architecture.prefix_tokens + height * width)
    try:
        if _steps(long.trace) == _steps(short.trace) and not _has_pair_table(long.trace, height * width):
            return seen
        if len(long.trace.nodes) > _MOST_OPERATORS or is_resized(long.recovery):
            raise LeftOut("A long sequence runs, but is resized or has too many operators to be read.")
        # Positions may repeat on a grid that is far larger than the model's own.
        known = {"permutation.sensitive", *(one.clause for one in short.deviations)}
        seen = replace(seen, deviations=tuple(one for one in long.deviations if one.clause not in known))
        if not long.recovery.opaque or _ends_like_the_reference(long, short):
            return seen
        first = long.recovery.opaque[0]
        return replace(seen, stray=_stray(first, long, short), unknown=first.unknown)
    finally:
        if not any(one.relative_bias for one in short.recovery.attentions):  # whose index is looked at later
            long.forget()


def _can_be_compared(short: ModelCase) -> bool:
    """Whether the reference's blocks take any number of tokens."""
    return not any(one.rotary or one.relative_bias or one.value_residual for one in short.recovery.attentions)


@torch.no_grad()
def _ends_like_the_reference(long: ModelCase, short: ModelCase) -> bool:
    """Whether the tokens become what the blocks that were read on a few would make of them, in whatever way."""
    tokens = next((part.end for part in long.recovery.parts if part.kind == TOKENS), None)
    if tokens is None or not _can_be_compared(short):
        return False
    x = tokens.view.read()[None]
    for part in (part for part in short.recovery.parts if part.kind in (NORM, ATTENTION, MLP) and part.spec):
        assert part.spec is not None
        x = build_part(part.spec, tokens.stream, part.role, part.reading.sources, long.weights)(x)
    return occurs(x, (node.output.tensor for node in long.scope.nodes))


@torch.no_grad()
def _stray(part: Part, long: ModelCase, short: ModelCase) -> Stray | None:
    """None unless the part begins with an attention that is added to the stream."""
    earlier = long.recovery.parts[: long.recovery.parts.index(part)]
    if part.kind != ATTENTION or not earlier or (before := earlier[-1].end) is None:
        return None
    start = before.view.values[-1]
    cuts = (cut for cut in part.reading.spine.cuts if cut.level > start.level)
    after = next((before.view.at(cut) for cut in cuts if cut.numel() == before.view.index.numel()), None)
    known = [one for one in short.recovery.parts if one.kind == ATTENTION][
        sum(one.kind == ATTENTION for one in earlier) :
    ]
    if after is None or not after.is_complete or not known:
        return None
    step, stream, x = Segment(before.view, after), before.stream, noise(before.view.shape)
    result, groups = step(x), []
    for token in (stream.prefix, stream.tokens - 1):
        moved = (step(x.index_copy(0, torch.tensor([token]), noise(x[:1].shape, 1))) - result).abs().amax(1)
        groups.append((moved[stream.prefix :] > UNMOVED).view(stream.grid))
    like, error = known[0], None
    if like.spec and _can_be_compared(short):
        reference = build_part(like.spec, stream, like.role, like.reading.sources, long.weights)
        error = relative_error(result, reference(x[None])[0])
    return Stray(part.location, tuple(groups), error)


class _Refused(Exception):
    """The model says that it does not take this size."""


def _sides(builds: Builds) -> list[int]:
    model, own = builds.model, builds.implementation.own_grid
    small = builds.implementation.plan.geometry(builds.draw.size)[2]
    side = min(max((SIDE, *(own or ()))), LONGEST_SIDE)
    if any(one.relative_bias for one in model.recovery.attentions):
        side = SHORT_SIDE
    if len(model.built.input_shape) != 3:
        return []
    if not model.recovery.is_plain:  # windows and pyramids may need a multiple of the grid that is known to suit them
        return [-(-SHORT_SIDE // small[0]) * small[0]]
    pairs = sum(one.heads for one in model.recovery.attentions) * BYTES_PER_PAIR
    parameters = sum(one.numel() for one in model.contents.tensors.values())
    return [
        one
        for one in dict.fromkeys((side, side + 1, SHORT_SIDE, SHORT_SIDE + 1))
        if one**4 * pairs <= model.settings.memory_limit * 1e9 and 2 * parameters * one**2 <= MOST_FLOPS
    ]


def _at(builds: Builds, side: int) -> ModelCase:
    model, plan = builds.model, builds.implementation.plan
    is_asked = plan.input_shape(replace(builds.draw.size, grid=(side, side))) != model.built.input_shape
    if not model.is_small:
        raise _Refused
    try:
        if is_asked:
            long = builds.changed(grid=(side, side))
        else:
            tiles = next(iter(model.recovery.measured(Tiles)), None)
            if tiles is None or tiles.grid[0] * tiles.grid[1] >= side**2:
                raise _Refused
            shape = (model.built.input_shape[0], side * tiles.size[0], side * tiles.size[1])
            long = builds.case_of(replace(model.built, input_shape=shape))
        long.batch = 2
        long.as_built(1 + bool(model.crash_alone))
    except Crash as crash:
        # A default that was not understood, such as a window or a greatest length, may rule that size out.
        if crash.is_refusal or not is_asked or plan.obscure() or not model.recovery.is_plain:
            raise _Refused from None
        raise
    return long


def _steps(trace: Trace) -> tuple[object, ...]:
    """A loop over patches takes the same steps however often it runs, but an attention in chunks has more products."""
    steps = {
        (node.stack, node.name, tuple(arg for arg in node.args if isinstance(arg, float)))
        for node in trace.nodes
        if node.output.varying
    }
    return steps, sum(map(is_bilinear, trace.nodes))


def _has_pair_table(trace: Trace, tokens: int) -> bool:
    inputs = (value for node in trace.nodes if node.output.varying for value in node.inputs)
    return any(not value.varying and value.numel() >= tokens**2 for value in inputs)
