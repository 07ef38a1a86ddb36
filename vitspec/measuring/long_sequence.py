"""One model with hundreds of tokens, at which code that works in chunks takes more than one."""

import math
from collections.abc import Iterator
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
from vitspec.recovery.views import Segment, TensorView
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
        for group in self.groups:
            rows_by_columns = group.any(1, keepdim=True) & group.any(0)
            if group.sum() < 2 or not torch.equal(group, rows_by_columns):
                return False
        return not self.is_global


@dataclass(frozen=True)
class LongReading:
    """What a model does among hundreds of tokens that it does not among a few."""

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
    """Build the model for a large grid or, if no argument says so, give it a large image.

    Raise Crash if that does not run, and NotApplicable if the model refuses every such size.
    """
    model = builds.model
    if token_count(model) >= (SIDE if model.recovery.is_plain else SHORT_SIDE) ** 2:
        return model
    for side in _sides(builds):
        with suppress(_Refused):
            return _at(builds, side)
    raise NotApplicable("It takes no longer sequence.")


def token_count(model: ModelCase) -> int:
    """Count the tokens that the first block of the model gets, or else that its first attention does."""
    streams = [part.start.stream for part in model.recovery.parts if part.kind == ATTENTION and part.start]
    if streams:
        return streams[0].tokens
    for node in model.scope.nodes:
        if is_bilinear(node):
            return max(node.output.shape[-2:])
    return 1


def long_reading(builds: Builds) -> LongReading:
    """Read the model again on many tokens, unless it takes the same steps there as on a few."""
    short = builds.model
    if not short.recovery.attentions:
        short.recovery.require_whole()
    try:
        long = builds.study(long_model)
    except Crash as crash:
        raise Unverified("The model does not run on a long sequence.", crash.location, "shape.output") from None
    prefix = short.whole.prefix_tokens if short.recovery.is_whole else 0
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
        known = {found.clause for found in short.deviations} | {"permutation.sensitive"}
        seen = replace(seen, deviations=tuple(found for found in long.deviations if found.clause not in known))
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
    """Tell whether some attention has a relative bias that grows with the grid, as that of a window does not."""
    return any(attention.relative_bias and not attention.windows for attention in model.recovery.attentions)


def _can_be_compared(short: ModelCase) -> bool:
    """Tell whether the reference's blocks take any number of tokens."""
    for attention in short.recovery.attentions:
        if attention.rotary or attention.relative_bias or attention.value_residual:
            return False
    return short.recovery.is_plain


@torch.no_grad()
def _ends_like_the_reference(long: ModelCase, short: ModelCase) -> bool:
    """Tell whether the tokens become what the blocks that were read on a few would make of them, in whatever way."""
    embeddings = [part for part in long.recovery.parts if part.kind == TOKENS]
    tokens = embeddings[0].end if embeddings else None
    if tokens is None or not _can_be_compared(short):
        return False
    x = tokens.view.read()[None]
    for part in short.recovery.parts:
        if part.kind in (NORM, ATTENTION, MLP) and part.spec:
            x = build_part(part.spec, tokens.stream, part.role, part.reading.sources, long.weights)(x)
    return occurs(x, (node.output.tensor for node in long.scope.nodes))


@torch.no_grad()
def _stray(part: Part, long: ModelCase, short: ModelCase) -> Stray | None:
    """Probe a part that is opaque on many tokens. Return None unless it begins with an attention added to the stream.

    The first patch is replaced by other noise, and then the last. The patches whose results move have heard of it.
    """
    earlier = long.recovery.parts[: long.recovery.parts.index(part)]
    before = earlier[-1].end if earlier else None
    if part.kind != ATTENTION or before is None:
        return None
    after = _next_stream(part, before.view)
    number = sum(other.kind == ATTENTION for other in earlier)
    known = [other for other in short.recovery.parts if other.kind == ATTENTION]
    if after is None or not after.is_complete or number >= len(known):
        return None

    attend, stream, x = Segment(before.view, after), before.stream, noise(before.view.shape)
    result, groups = attend(x), []
    for token in (stream.prefix, stream.tokens - 1):
        changed = x.index_copy(0, torch.tensor([token]), noise(x[:1].shape, 1))
        moved = (attend(changed) - result).abs().amax(1)
        groups.append((moved[stream.prefix :] > UNMOVED).view(stream.grid))
    like, error = known[number], None
    if like.spec and _can_be_compared(short):
        reference = build_part(like.spec, stream, like.role, like.reading.sources, long.weights)
        error = relative_error(result, reference(x[None])[0])
    return Stray(part.location, tuple(groups), error)


def _next_stream(part: Part, before: TensorView) -> TensorView | None:
    """Return the stream where it next has the size of `before`, after some product."""
    for cut in part.reading.spine.cuts:
        if cut.level > before.values[-1].level and cut.numel() == before.index.numel():
            return before.at(cut)
    return None


class _Refused(Exception):
    """The model says that it does not take this size."""


def _sides(builds: Builds) -> list[int]:
    """List the sides of the square grids to try, in turn."""
    model, own = builds.model, builds.implementation.own_grid
    if not model.recovery.is_plain:  # windows and pyramids may need a multiple of the grid that is known to suit them
        known = builds.implementation.plan.geometry(builds.draw.size)[2]
        if known[0] <= 1:
            known = builds.draw.size.grid  # a signal is as long as the drawn grid has cells
        tokens_per_cell = max(token_count(model) // math.prod(known), 1)  # a clip has several frames
        least = SHORT_SIDE / tokens_per_cell**0.5
        return [math.ceil(least / known[0]) * known[0]]
    side = SIDE
    if has_index_of_the_grid(model):
        side = SHORT_SIDE
    elif own:
        side = min(max(SIDE, *own), LONGEST_SIDE)
    bytes_per_pair = sum(attention.heads for attention in model.recovery.attentions[:2]) * BYTES_PER_PAIR
    longest = [length for length in (side, side + 1) if length**4 * bytes_per_pair <= model.settings.memory_limit * 1e9]
    return list(dict.fromkeys([*longest, SHORT_SIDE, SHORT_SIDE + 1]))


def _at(builds: Builds, side: int) -> ModelCase:
    """Return the model on a square grid of that side, or raise _Refused if it need not take one."""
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
        long.as_built(2 if model.crash_alone else 1)
    except Crash as crash:
        # A default that was not understood, such as a window or a greatest length, may rule that size out.
        if crash.is_refusal or not is_asked or plan.obscure() or not model.recovery.is_plain:
            raise _Refused from None
        raise
    return long


def _larger_input(model: ModelCase, side: int) -> tuple[int, ...]:
    """Return the shape of `side` patches each way; or, where not every grid may suit, a multiple of its own."""
    shape, tiles = model.built.input_shape, model.recovery.measured(Tiles)
    if model.recovery.is_plain and tiles:
        return shape[0], side * tiles[0].size[0], side * tiles[0].size[1]
    growth = SHORT_SIDE**2 / token_count(model)
    if len(shape) == 2:
        return shape[0], shape[1] * math.ceil(growth)
    factor = math.ceil(growth**0.5)
    return *shape[:-2], shape[-2] * factor, shape[-1] * factor


def _steps(trace: Trace) -> tuple[object, ...]:
    """Return what two traces share if they do the same on other numbers of tokens.

    A loop over patches takes the same steps however often it runs, but an attention in chunks has more products.
    """
    steps = set()
    for node in trace.nodes:
        if node.output.varying:
            factors = tuple(argument for argument in node.args if isinstance(argument, float))
            steps.add((node.stack, node.name, factors))
    return steps, sum(map(is_bilinear, trace.nodes))


def _has_pair_table(long: Trace, short: Trace, tokens: int) -> bool:
    """Tell whether the long trace has a constant for each pair of tokens, such as a mask.

    A wide layer's weights may be as many as the pairs, but do not grow with them.
    """
    weights = {(node.stack, value.shape) for node, value in _constants(short) if flops(node)}
    tables = (value for node, value in _constants(long) if (node.stack, value.shape) not in weights)
    return any(table.numel() >= tokens**2 for table in tables)


def _constants(trace: Trace) -> Iterator[tuple[Node, Value]]:
    """Yield the tensors that do not depend on the image, each with an operator in which it meets one that does."""
    for node in trace.nodes:
        for value in node.inputs:
            if node.output.varying and not value.varying:
                yield node, value
