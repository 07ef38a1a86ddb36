"""All that is added to the logits, or hides a key: masks, windows and relative biases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.recovery.fitting.offsets import ProjectedQueries, bias_in_windows, offset_keys
from vitspec.recovery.fitting.softmax import SoftmaxFit, is_causal
from vitspec.recovery.fitting.windows import UNKNOWN_SLOT, WindowLayout, is_window_mask, read_windows
from vitspec.recovery.measurements import Reach
from vitspec.recovery.part import StreamView
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment
from vitspec.reference.parts import AttentionSpec, Stream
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
    queries: ProjectedQueries,
) -> tuple[AttentionSpec, WindowLayout | None]:
    """Read the windows and the steps of the slot BIAS. `beside` are the products of the queries with tables.

    Returns the spec with them, and the layout of the windows if there are any.
    """
    stream, layout = start.stream, None
    visible = pairs.softmax.allowed.all(0)
    is_windowed = pairs.is_cut or is_window_mask(visible[stream.prefix :, stream.prefix :])
    is_on_grid = start.has_grid and len(pairs.keys) == spec.output(stream).tokens
    if is_windowed or reading.spine.as_released:
        is_on_grid &= not (stream.prefix or spec.pools_heads)
    if (is_windowed or beside) and not is_on_grid:
        what = "attention inside windows" if is_windowed else "a bias that is made from the queries"
        raise Unrecognised(f"{what}, among tokens that do not all lie on a known grid", pairs.location)
    if pairs.softmax.bias:
        _undo_bias(reading, pairs.segment, pairs.softmax)
    if is_windowed:
        spec, layout = _in_windows(reading, part, spec, stream.grid, pairs)
    else:
        spec = _among_all(reading, part, spec, start, pairs)
    if beside:
        spec = _with_query_bias(reading, part, spec, stream, pairs, beside, queries, layout)
    return spec, layout


def measure_reach(reading: Reading, segment: Segment, visible: Tensor, has_grid: bool) -> None:
    """Record which keys each query can see, with the line of the mask if there is one."""
    location = None if visible.all() else _masking_line(segment)
    if not visible.all() and not is_causal(visible) and not has_grid:
        raise Unrecognised("a mask on tokens whose places are not known", location)
    reading.measure(Reach(location, visible))


def _among_all(reading: Reading, part: str, spec: AttentionSpec, start: StreamView, pairs: Pairs) -> AttentionSpec:
    """Read the bias and the mask of an attention without windows. The reference holds their sum as one table."""
    softmax = pairs.softmax
    visible = softmax.allowed.all(0)
    itself = torch.eye(*visible.shape, dtype=torch.bool)
    hides_self = len(visible) == visible.shape[1] and torch.equal(visible, ~itself)
    measure_reach(reading, pairs.segment, visible | itself if hides_self else visible, start.has_grid)
    table = softmax.bias
    if not visible.all():
        hidden = Source.constant(torch.where(softmax.allowed, 0.0, -math.inf).double())
        table = (table or Source(hidden.shape)) + hidden
    reading.assign(part, None, logit_bias=table)
    reading.stages[f"{part}.maps"] = pairs.segment.end
    spec = replace(spec, hides_self=hides_self)
    return spec.with_steps(relative_bias=softmax.bias is not None, masked=not visible.all())


def _in_windows(
    reading: Reading, part: str, spec: AttentionSpec, grid: tuple[int, ...], pairs: Pairs
) -> tuple[AttentionSpec, WindowLayout]:
    """Read the windows, and then any bias as a table that all of them share."""
    softmax, allowed = pairs.softmax, pairs.softmax.allowed[0]
    masked_at = None if allowed.all() else _masking_line(pairs.segment)
    if (softmax.allowed != allowed).any():
        raise Unrecognised("windows whose mask differs from head to head", masked_at)
    layout = read_windows(reading, part, grid, pairs.keys, allowed, (pairs.location, masked_at or pairs.scored_at))
    is_token = pairs.keys < len(pairs.keys)
    if (allowed & is_token).sum(1).max() == 1:
        raise SingleToken("attention inside windows of a single token", pairs.location)
    slots = layout.rows.shape[1]
    # A step on the weights may give some to masked keys. The reference must then have those in its windows too.
    has_same_keys = pairs.keys.shape[1] == slots and (layout.key_slots[is_token] != UNKNOWN_SLOT).all()
    if spec.may_weigh_masked_keys and not has_same_keys:
        raise Unrecognised("attention weights that are changed after a mask has made the windows", masked_at)
    reading.assign(f"{part}.windows", pairs.location)
    spec = replace(spec, windows=layout.windows)
    if not pairs.is_cut:
        spare = pairs.keys.numel() - layout.rows.numel() * slots  # pairs that are computed only to be masked
        reading.further_flops += max(spare * spec.flops_per_pair, 0)
    if softmax.bias is None:
        return spec, layout
    table, by_offset = bias_in_windows(reading, softmax.bias, layout, allowed, reading.sites.get("relative_bias"))
    if by_offset:
        reading.assign(part, None, offset_bias=table)
        return spec.with_steps(offset_bias=True), layout
    reading.assign(part, None, logit_bias=table)
    return spec.with_steps(relative_bias=True), layout


def _with_query_bias(
    reading: Reading,
    part: str,
    spec: AttentionSpec,
    stream: Stream,
    pairs: Pairs,
    products: Sequence[Node],
    queries: ProjectedQueries,
    layout: WindowLayout | None,
) -> AttentionSpec:
    location, sizes = products[0].location, spec.sizes(stream)
    if layout is None and pairs.keys.shape[1] < sizes.keys:
        raise Unrecognised("a bias from the queries, beside pooled keys", location)
    layout = layout or WindowLayout.whole(sizes)
    setting, tables = offset_keys(reading, products, queries, pairs.segment, pairs.softmax.factor, layout, sizes)
    reading.assign(f"{part}.offset_keys", location, **{str(number): table for number, table in enumerate(tables)})
    reading.assign("relative_bias", location)
    reading.remove_positions |= dict.fromkeys(pairs.segment.held, torch.zeros_like)
    biased = spec.with_steps(offset_keys=setting)
    needed = biased.flops(stream) - spec.flops(stream)
    reading.further_flops += max(sum(map(flops, products)) - needed, 0)  # if the model goes key by key
    return biased


def _masking_line(segment: Segment) -> Location | None:
    """Find the first operator that applies a fixed table, or else any table."""
    with_tables = []
    for node in segment.path:
        for value in node.inputs:
            if value.varying or value.numel() <= 1:
                continue
            if not value.learned:
                return node.location
            with_tables.append(node)
    return (with_tables or segment.path)[0].location


def _undo_bias(reading: Reading, segment: Segment, softmax: SoftmaxFit) -> None:
    """Leave edits with which a replay has no bias: they take it off the scores beforehand."""
    assert softmax.bias is not None
    table = softmax.bias.read(reading.weights).masked_fill(~softmax.allowed, 0) / softmax.factor
    if softmax.temperature:
        table = table / softmax.temperature.read(reading.weights)[:, None, None]
    for value, part in segment.start.fill(table, blank=True).items():
        reading.remove_positions[value] = part.neg().add
