"""One model with hundreds of tokens, at which code that works in chunks takes more than one."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.resolution import is_resized
from vitspec.numerics import noise, relative_error
from vitspec.outcome import Crash, NotApplicable, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.part import ATTENTION, MLP, NORM, TOKENS, Part
from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import Segment
from vitspec.results import Finding, Location
from vitspec.tolerances import UNMOVED
from vitspec.tracing.differences import occurs
from vitspec.tracing.graph import Node, Trace, Value
from vitspec.tracing.products import flops

SIDE = 23  # 529 patches. It is odd, so that no chunk of a power of two is a set of whole rows
SHORT_SIDE = 17  # 289 patches, for a model that is always read again, or that has little memory
LONGEST_SIDE = 37  # DINOv2's own
BYTES_PER_PAIR = 1000  # of tokens, in each head of the two blocks that are read at a time, by estimate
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
    """Built for a large grid or, if no argument says so, given a large image. Raises Crash or NotApplicable."""
    model = builds.model
    if token_count(model) >= (SIDE if model.recovery.is_plain else SHORT_SIDE) ** 2:
        return model
    for side in _sides(builds):
        with suppress(_Refused):
            return _at(builds, side)
    raise NotApplicable("It takes no longer sequence.")


def token_count(model: ModelCase) -> int:
    """As the first block of the model gets them, or else as its first attention does."""
    streams = [part.start.stream for part in model.recovery.parts if part.kind == ATTENTION and part.start]
    if streams:
        return streams[0].tokens
    return next((max(node.output.shape[-2:]) for node in model.scope.nodes if is_bilinear(node)), 1)


def long_reading(builds: Builds) -> LongReading:
    """A model that takes the same steps on many tokens as on a few is not read again."""
    short = builds.model
    if not short.recovery.attentions:
        short.recovery.require_whole()
    try:
        long = builds.study(long_model)
    except Crash as crash:
        raise Unverified("The model does not run on a long sequence.", crash.location, "shape.output") from None
    prefix = short.recovery.architecture.prefix_tokens if short.recovery.architecture else 0
    growth = math.prod(long.built.input_shape) / math.prod(short.built.input_shape)
    patches = round((token_count(short) - prefix) * growth)
    seen = LongReading(long.built.call, prefix + patches)
    if long is short:
        return seen
    try:
        if _steps(long.trace) == _steps(short.trace) and not _has_pair_table(long.trace, short.trace, patches):
            return seen
        if len(long.trace.nodes) > _MOST_OPERATORS:
            raise Unverified(f"Among {seen.tokens} tokens it takes other steps, and too many to be read.")
        if is_resized(long.recovery) and not is_resized(short.recovery):
            raise NotApplicable("It resizes a larger image to its own size, and so takes no longer sequence.")
        # Positions may repeat on a grid that is far larger than the model's own.
        known = {"permutation.sensitive", *(one.clause for one in short.deviations)}
        seen = replace(seen, deviations=tuple(one for one in long.deviations if one.clause not in known))
        unread = {(part.module, str(part.location)) for part in short.recovery.opaque}
        opaque = [part for part in long.recovery.opaque if (part.module, str(part.location)) not in unread]
        if not opaque or _ends_like_the_reference(long, short):
            return seen
        stray = _stray(opaque[0], long, short) if short.recovery.is_plain else None
        return replace(seen, stray=stray, unknown=opaque[0].unknown)
    finally:
        if not has_index_of_the_grid(short):  # which is looked at later
            long.forget()


def has_index_of_the_grid(model: ModelCase) -> bool:
    """Whether some attention has a relative bias that grows with the grid, as that of a window does not."""
    return any(attention.relative_bias and not attention.windows for attention in model.recovery.attentions)


def _can_be_compared(short: ModelCase) -> bool:
    """Whether the reference's blocks take any number of tokens."""
    by_place = any(one.rotary or one.relative_bias or one.value_residual for one in short.recovery.attentions)
    return short.recovery.is_plain and not by_place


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
    """The sides of the square grids to try, in turn."""
    model, own = builds.model, builds.implementation.own_grid
    if not model.recovery.is_plain:  # windows and pyramids may need a multiple of the grid that is known to suit them
        known = builds.implementation.plan.geometry(builds.draw.size)[2]
        known = known if known[0] > 1 else builds.draw.size.grid  # a signal is as long as the drawn grid has cells
        tokens_per_cell = max(token_count(model) // math.prod(known), 1)  # a clip has several frames
        least = SHORT_SIDE / tokens_per_cell**0.5
        return [math.ceil(least / known[0]) * known[0]]
    side = SHORT_SIDE if has_index_of_the_grid(model) else min(max((SIDE, *(own or ()))), LONGEST_SIDE)
    bytes_per_pair = sum(attention.heads for attention in model.recovery.attentions[:2]) * BYTES_PER_PAIR
    longest = [length for length in (side, side + 1) if length**4 * bytes_per_pair <= model.settings.memory_limit * 1e9]
    return list(dict.fromkeys([*longest, SHORT_SIDE, SHORT_SIDE + 1]))


def _at(builds: Builds, side: int) -> ModelCase:
    model, plan = builds.model, builds.implementation.plan
    own_shape, shape = model.built.input_shape, plan.input_shape(replace(builds.draw.size, grid=(side, side)))
    is_asked = math.prod(shape) > math.prod(own_shape)
    try:
        if is_asked:
            long = builds.changed(grid=(side, side))
        elif model.recovery.is_plain and token_count(model) >= side**2:
            return model
        else:
            long = builds.case_of(replace(model.built, input_shape=_larger_input(model, side)))
        long = replace(long, batch=2)
        long.as_built(1 + bool(model.crash_alone))
    except Crash as crash:
        # A default that was not understood, such as a window or a greatest length, may rule that size out.
        if crash.is_refusal or not is_asked or plan.obscure() or not model.recovery.is_plain:
            raise _Refused from None
        raise
    return long


def _larger_input(model: ModelCase, side: int) -> tuple[int, ...]:
    """An image of `side` patches each way; or, where not every grid may suit, a whole multiple of the model's own."""
    shape, tiles = model.built.input_shape, next(iter(model.recovery.measured(Tiles)), None)
    if model.recovery.is_plain and tiles:
        return shape[0], side * tiles.size[0], side * tiles.size[1]
    growth = SHORT_SIDE**2 / token_count(model)
    if len(shape) == 2:
        return shape[0], shape[1] * math.ceil(growth)
    return *shape[:-2], *(length * math.ceil(growth**0.5) for length in shape[-2:])


def _steps(trace: Trace) -> tuple[object, ...]:
    """A loop over patches takes the same steps however often it runs, but an attention in chunks has more products."""
    steps = {
        (node.stack, node.name, tuple(arg for arg in node.args if isinstance(arg, float)))
        for node in trace.nodes
        if node.output.varying
    }
    return steps, sum(map(is_bilinear, trace.nodes))


def _has_pair_table(long: Trace, short: Trace, tokens: int) -> bool:
    """A wide layer's weights may be as many as the pairs of tokens, but do not grow with them."""
    weights = {(node.stack, value.shape) for node, value in _constants(short) if flops(node)}
    tables = (value for node, value in _constants(long) if (node.stack, value.shape) not in weights)
    return any(table.numel() >= tokens**2 for table in tables)


def _constants(trace: Trace) -> list[tuple[Node, Value]]:
    """The tensors that do not depend on the image, each with an operator in which it meets one that does."""
    return [(node, value) for node in trace.nodes if node.output.varying for value in node.inputs if not value.varying]
