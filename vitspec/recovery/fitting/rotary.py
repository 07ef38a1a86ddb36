"""Recognise rotary positions: neighbouring features of q and k turned as pairs, by an angle for each token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.heads import Operand
from vitspec.recovery.fitting.windows import WindowLayout
from vitspec.recovery.measurements import Rotations
from vitspec.recovery.part import StreamView
from vitspec.recovery.provenance import expand
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source, computed
from vitspec.recovery.views import Segment, TensorView, places
from vitspec.reference.parts import AttentionSpec
from vitspec.reference.parts.attention_steps import RotarySpec
from vitspec.reference.windows import PADDING
from vitspec.results import Location
from vitspec.tracing.graph import Value

ANGLE = 1e-4  # tables are made in float32, from angles of up to a few hundred radians


@dataclass(frozen=True, eq=False)
class Rotation:
    phase: Tensor  # complex [tokens, pairs]
    factor: float
    location: Location | None
    cos: Source
    sin: Source


def is_rotated(side: Operand) -> bool:
    return not torch.equal(side.columns, side.partners)


def pair_up(query: Operand, key: Operand, location: Location | None) -> tuple[Tensor, Tensor, Tensor]:
    """Order the places in a head so that pairs lie side by side. Also return the columns of q and of k so."""
    lead = query if is_rotated(query) else key
    # Places that are not turned go last, and pair up with each other at an angle of zero.
    still = lead.columns == lead.partners
    order = (lead.columns + still * (lead.partners.max() + 1)).argsort(dim=1, stable=True)
    columns = []
    for side in (query, key):
        if len(torch.cat([side.columns, side.partners]).unique()) > side.columns.numel():
            raise Unrecognised("queries or keys that are each made of two projections", location)
    for side in (query, key):
        low, high = (part.gather(1, order).unflatten(1, (-1, 2)) for part in (side.columns, side.partners))
        turned = low != high
        if (turned & ((low[..., :1] != low[..., 1:]) | (high[..., :1] != high[..., 1:]))).any():
            raise Faulty(faults.WrongRotation(location, faults.Rotary.PAIRINGS_DIFFER))
        columns.append(torch.stack([low[..., 0], high[..., 1]], dim=-1).flatten(1))
    return order, columns[0], columns[1]


def measure_rotation(reading: Reading, segment: Segment, is_learned: bool) -> Rotation:
    """Measure the turn of each pair of features, in a stretch from [tokens, pairs * 2] to the same, rotated."""
    x = noise(segment.start.shape)
    phase = _complex(segment(torch.tensor([1.0, 0.0], dtype=torch.float64).repeat(x.shape[0], x.shape[1] // 2)))
    factor = float(phase.abs().median())
    location = segment.location
    if not same(segment(x), _real(_complex(x) * phase)) or (phase.abs() / factor - 1).abs().max() > ANGLE:
        if is_learned:
            raise Unrecognised("a learned factor on rotated queries or keys", location)
        if not same(segment(x) + segment(-x), 2 * segment(0 * x)):
            raise Unrecognised("a function of pairs of features on the queries or keys", location)
        raise Faulty(faults.WrongRotation(location, faults.Rotary.NO_ROTATION))
    phase = phase / factor
    if not is_learned:
        return Rotation(phase, factor, location, Source.constant(phase.real), Source.constant(phase.imag))
    cos, sin = _learned(reading, segment, phase.real), _learned(reading, segment, phase.imag)
    return Rotation(phase, factor, location, cos, sin)


def assign_rotations(
    reading: Reading,
    part: str,
    spec: AttentionSpec,
    start: StreamView,
    turned: Sequence[tuple[Rotation, TensorView]],
    layout: WindowLayout | None,
) -> AttentionSpec:
    """Record the rotary positions of an attention, and return its spec with them.

    `turned` has the rotation of the queries and that of the keys, each with its operand for all heads.
    """
    (query, _), (key, _) = turned
    phases = []
    for rotation in (query, key):
        by_head = rotation.phase.unflatten(1, (-1, spec.head_size // 2))
        phases.append(by_head.repeat_interleave(spec.heads // by_head.shape[1], 1).flatten(1))
    location, prefix = query.location or key.location, start.stream.prefix
    if len(query.phase) != len(key.phase) or (layout and spec.windows and _sees_unknown(layout)):
        raise Unrecognised("rotary positions on keys whose places are not known", location)
    rows = shown = torch.arange(len(query.phase))
    grid = start.stream.grid if start.has_grid else None
    if layout:  # angles may count from a window's corner, so one whole window shows how they grow
        rows, count = layout.rows.flatten().clamp(min=0), start.stream.tokens
        is_filled = ((layout.rows != PADDING) & (layout.rows < count)).all(1)
        is_whole = is_filled & layout.windows.allowed(start.stream.grid).all((1, 2))
        shown = layout.rows[is_whole.long().argmax()].clamp(min=0)
        grid = layout.windows.size if is_whole.any() else None
    reading.measure(Rotations(location, phases[0][shown], phases[1][shown], prefix, grid))
    for name, (rotation, operand), phase in zip(("query", "key"), turned, phases, strict=True):
        reading.assign(f"{part}.after_{name}.rotary", rotation.location, cos=rotation.cos[rows], sin=rotation.sin[rows])
        _undo(reading, operand, phase)
    for site in ("rotary", f"{part}.rotary"):
        reading.assign(site, query.location)
    axes = _turning_axes(phases[0][shown][prefix:].unflatten(0, grid)) if grid else "on an unknown grid"
    setting = RotarySpec(axes, learned=reading.is_learned(query.cos) or reading.is_learned(key.cos))
    return spec.with_steps(query_rotary=setting, key_rotary=setting)


def _sees_unknown(layout: WindowLayout) -> bool:
    return layout.windows.sees_padding and bool((layout.rows == PADDING).any())


def _learned(reading: Reading, segment: Segment, wanted: Tensor) -> Source:
    """Find the cosines or the sines among the tables that the features are multiplied by."""
    for table in _multiplied_tables(segment, wanted):
        if same(table.read(reading.weights) + 2, wanted + 2):
            if table.fixed is None or same(table.fixed + 2, table.fixed.round() + 2):
                return table
            break
    raise Unrecognised("learned angles that turn the queries or keys in an unknown way", segment.location)


def _multiplied_tables(segment: Segment, wanted: Tensor) -> Iterator[Source]:
    """Yield, with either sign, what multiplies the first and the second feature of each pair."""
    for constant in segment.constants("mul"):
        values = [constant.value]
        if constant.value.is_complex():
            values = []
            for take in (torch.real, torch.imag):
                origin = computed(take, [constant.value]).pieces[0].origin
                assert isinstance(origin, Value)
                values.append(origin)
        for index in (constant.index[:, 0::2], constant.index[:, 1::2]):
            if index.max() < 0:
                continue
            still = Source.constant(torch.where(index < 0, wanted, 0))  # of the tokens that are not turned
            for value in values:
                for sign in (1.0, -1.0):
                    yield expand(value, index) * sign + still


def _undo(reading: Reading, operand: TensorView, phase: Tensor) -> None:
    """Leave edits with which a replay has no rotation."""
    index = operand.index.unflatten(1, (-1, 2))
    for value, numbers in places(operand.values).items():
        start = int(numbers.reshape(-1)[0])
        inside = (index[..., 0] >= start) & (index[..., 0] < start + numbers.numel())
        if not torch.equal(inside, (index[..., 1] >= start) & (index[..., 1] < start + numbers.numel())):
            raise Unrecognised("a rotated pair of features that is split between two products", operand.location)
        reading.remove_positions[value] = _unturn(index[inside] - start, phase[inside])


def _unturn(pairs: Tensor, phase: Tensor) -> Callable[[Tensor], Tensor]:
    def edit(tensor: Tensor) -> Tensor:
        restored = torch.view_as_real(torch.view_as_complex(tensor.take(pairs)) / phase)
        return tensor.contiguous().put(pairs, restored)

    return edit


def _turning_axes(plane: Tensor) -> str:
    """Name the axes that turn the pairs, in the order of their first use."""
    names = ("frames", "rows", "columns")[1 - plane.ndim :]
    turns = torch.stack([(plane.diff(dim=axis).abs().flatten(0, -2) > 1e-9).any(0) for axis in range(len(names))])
    words = []
    for pair in turns.T.tolist():
        turning = [name for name, does in zip(names, pair, strict=True) if does]
        if len(turning) == len(names) == 2:
            words.append("both axes")
        elif turning:
            words.append(" and ".join(turning))
    return " then ".join(dict.fromkeys(words)) or "none"


def _complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(1, (-1, 2)).contiguous())


def _real(z: Tensor) -> Tensor:
    return torch.view_as_real(z).flatten(1)
