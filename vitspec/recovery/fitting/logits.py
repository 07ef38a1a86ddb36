"""All that is added to the logits, or hides a key: masks, windows and relative biases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.recovery.fitting.offsets import Queries, bias_in_windows, offset_keys
from vitspec.recovery.fitting.softmax import SoftmaxFit, is_causal
from vitspec.recovery.fitting.windows import Layout, is_window_mask, read_windows
from vitspec.recovery.measurements import Reach
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment
from vitspec.reference.parts import AttentionSpec
from vitspec.results import Location
from vitspec.tracing.graph import Node
from vitspec.tracing.products import flops


@dataclass(frozen=True, eq=False)
class Pairs:
    """Each query with the keys that it meets."""

    segment: Segment  # from the scores to the weights, both [heads, queries, keys]
    softmax: SoftmaxFit
    keys: Tensor  # [queries, keys]: the row of each key
    is_cut: bool  # into windows
    location: Location | None  # of the cutting
    scored_at: Location | None


def read_terms(
    reading: Reading,
    part: str,
    spec: AttentionSpec,
    start: StreamView,
    pairs: Pairs,
    beside: Sequence[Node],
    queries: Queries,
) -> tuple[AttentionSpec, Layout | None]:
    """The spec with them, and the windows if there are any. `beside` are the products of the queries with tables."""
    softmax, segment, stream, layout = pairs.softmax, pairs.segment, start.stream, None
    visible = softmax.allowed.all(0)
    is_windowed = pairs.is_cut or is_window_mask(visible[stream.prefix :, stream.prefix :])
    if (is_windowed or beside) and (stream.prefix or not start.has_grid or len(pairs.keys) != stream.tokens):
        what = "attention inside windows" if is_windowed else "a bias that is made from the queries"
        raise Unrecognised(f"{what}, among tokens that do not all lie on a known grid", pairs.location)
    if softmax.bias:
        _undo_bias(reading, segment, softmax)
    if is_windowed:
        spec, layout = _in_windows(reading, part, spec, stream.grid, pairs)
    else:
        itself = torch.eye(*visible.shape, dtype=torch.bool)
        spec = replace(spec, hides_self=len(visible) == visible.shape[1] and torch.equal(visible, ~itself))
        measure_reach(reading, segment, visible | itself if spec.hides_self else visible, start.has_grid)
        bias = softmax.bias
        if not visible.all():
            hidden = Source.constant(torch.where(softmax.allowed, 0.0, -math.inf).double())
            bias = (bias or Source(hidden.shape)) + hidden
        reading.assign(part, None, logit_bias=bias)
        reading.stages[f"{part}.maps"] = segment.end
        spec = replace(spec, relative_bias=softmax.bias is not None, masked=not visible.all())
    if beside:
        if softmax.temperature or (pairs.keys.shape[1] < stream.tokens and not layout):
            raise Unrecognised("a bias from the queries, beside a temperature or pooled keys", beside[0].location)
        tables = offset_keys(reading, beside, queries, segment, softmax.factor, layout or Layout.whole(stream.grid))
        reading.assign(
            f"{part}.offset_keys", beside[0].location, **{str(n): one for n, one in enumerate(tables.values())}
        )
        reading.assign("relative_bias", beside[0].location)
        reading.remove_positions |= dict.fromkeys(segment.held, torch.zeros_like)
        plain, spec = spec.flops(stream), replace(spec, offset_keys=tuple(tables))
        reading.further_flops += max(sum(map(flops, beside)) - (spec.flops(stream) - plain), 0)  # if it goes key by key
    return spec, layout


def measure_reach(reading: Reading, segment: Segment, visible: Tensor, has_grid: bool) -> None:
    location = None if visible.all() else _masking_line(segment)
    if not visible.all() and not is_causal(visible) and not has_grid:
        raise Unrecognised("a mask on tokens whose places are not known", location)
    reading.measure(Reach(location, visible))


def _in_windows(
    reading: Reading, part: str, spec: AttentionSpec, grid: tuple[int, ...], pairs: Pairs
) -> tuple[AttentionSpec, Layout]:
    softmax, allowed = pairs.softmax, pairs.softmax.allowed[0]
    masked_at = None if allowed.all() else _masking_line(pairs.segment)
    if (softmax.allowed != allowed).any():
        raise Unrecognised("windows whose mask differs from head to head", masked_at)
    layout = read_windows(reading, part, grid, pairs.keys, allowed, (pairs.location, masked_at or pairs.scored_at))
    if (allowed & (pairs.keys < len(pairs.keys))).sum(1).max() == 1:
        raise SingleToken("attention inside windows of a single token", pairs.location)
    reading.assign(f"{part}.windows", pairs.location)
    spec, slots = replace(spec, windows=layout.windows), layout.rows.shape[1]
    spare = pairs.keys.numel() - layout.rows.numel() * slots  # pairs that are computed only to be masked
    reading.further_flops += 0 if pairs.is_cut else max(2 * spare * spec.heads * (spec.head_size + spec.value_size), 0)
    if softmax.bias is None:
        return spec, layout
    table, by_offset = bias_in_windows(reading, softmax.bias, layout, allowed, reading.sites.get("relative_bias"))
    reading.assign(part, None, **{"offset_bias" if by_offset else "logit_bias": table})
    return replace(spec, offset_bias=by_offset, relative_bias=not by_offset), layout


def _masking_line(segment: Segment) -> Location | None:
    """The first operator that applies a table, rather one that is not learned."""
    tables = [
        (node, value) for node in segment.path for value in node.inputs if not value.varying and value.numel() > 1
    ]
    masks = [node for node, value in tables if not value.learned]
    return (masks or [node for node, _ in tables] or segment.path)[0].location


def _undo_bias(reading: Reading, segment: Segment, softmax: SoftmaxFit) -> None:
    assert softmax.bias is not None
    table = softmax.bias.read(reading.weights).masked_fill(~softmax.allowed, 0) / softmax.factor
    if softmax.temperature:
        table = table / softmax.temperature.read(reading.weights)[:, None, None]
    for value, part in segment.start.fill(table, blank=True).items():
        reading.remove_positions[value] = part.neg().add
