"""What happens to queries, keys or values between their projection and their product."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting import rotary
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, not_a_norm
from vitspec.recovery.provenance import expand
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import HeadNormSpec
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Scope, no_product, takes_weights


@dataclass(frozen=True, eq=False)
class Prepared:
    """The steps on the queries, or on the keys."""

    factor: float
    norm: HeadNormSpec | None
    rotation: rotary.Rotation | None
    segment: Segment  # from the projection to the operand
    temperature: Source | None = None  # [heads]
    gain_is_by_head: bool = False  # its norm's gain is one learned number for each head


def prepare(reading: Reading, part: str, start: TensorView, operand: TensorView, heads: int, rotated: bool) -> Prepared:
    """Read the way from projected queries or keys to their product: a norm, then a rotation or a factor."""
    rest = Segment(start, operand)
    found = Prepared(1.0, None, None, rest)
    if not rest.is_pointwise:
        fit, groups = _leading_head_norm(reading, rest, heads, rotated)
        is_by_head = fit.gain is not None and _by_head(reading, fit.gain, heads) is not None
        norm = _head_norm(reading, part, fit, heads, groups)
        found = replace(found, factor=fit.factor, norm=norm, gain_is_by_head=is_by_head)
        rest = Segment(fit.gives, operand)
    is_learned = takes_weights(rest.path)
    if rotated:
        rotation = rotary.measure_rotation(reading, rest, is_learned)
        return replace(found, factor=found.factor * rotation.factor, rotation=rotation)
    if found.norm:
        return found
    if is_learned:
        learned = learned_factor(reading, rest, heads)
        if learned is None:
            raise Unrecognised("a learned factor on the queries or keys that is not one for each head", rest.location)
        factor, temperature = learned
        return replace(found, factor=factor, temperature=temperature)
    plain = plain_factor(rest)
    if plain is None:
        raise Unrecognised("queries or keys that are changed in an unknown way before their product", rest.location)
    return replace(found, factor=plain)


def prepare_values(reading: Reading, part: str, segment: Segment, heads: int) -> HeadNormSpec | None:
    """Read the way from projected values to their product, which may be a norm or nothing."""
    if is_identity(segment):
        return None
    factor = plain_factor(segment)
    if factor is not None:
        raise Faulty(faults.MisplacedScale(segment.location, "values", factor))
    for groups in (heads, 1):
        fit = fit_norm(reading, segment, groups)
        if fit:
            return _head_norm(reading, part, fit, heads, groups)
    raise Unrecognised("values that are changed between their projection and the weighted sum", segment.location)


def plain_factor(segment: Segment) -> float | None:
    """Return the number that a segment multiplies everything by, or None if it does anything else."""
    if not segment.arithmetic:
        return 1.0
    x = noise(segment.start.shape)
    y = segment(x)
    factor = float(y[0, 0] / x[0, 0])
    return factor if same(y, x * factor) else None


def learned_factor(reading: Reading, segment: Segment, heads: int) -> tuple[float, Source] | None:
    """Return a plain factor and a learned one for each head, if a segment on [rows, heads * size] is their product."""
    x = noise(segment.start.shape)
    vectors = segment.per_column("mul")
    for constant in segment.constants("mul"):
        if not constant.is_per_column:  # it may have been copied for each window; the probe tells
            vectors.append(expand(constant.value, constant.index[0]))
    for vector in vectors:
        values, y = vector.read(reading.weights), segment(x)
        factor = float(y[0, 0] / x[0, 0] / values[0])
        temperature = _by_head(reading, vector, heads)
        if temperature and same(y, x * values * factor):
            return factor, temperature
    return None


def _leading_head_norm(reading: Reading, segment: Segment, heads: int, rotated: bool) -> tuple[NormFit, int]:
    """Fit the norm with which a segment begins. Also returns the number of groups that it normalises apart."""
    start, ends = segment.start, [segment.end]
    if rotated:  # then the norm ends at one of the cuts before the rotation
        scope = Scope(segment.end.values, min(value.order for value in start.values))
        ends = [start.at(cut) for cut in scope.cuts(start.values, no_product)]
    for end in reversed(ends):
        for groups in (heads, 1):
            fit = fit_norm(reading, Segment(start, end), groups, scaled=True)
            if fit:
                return fit, groups
    raise _bad_head_norm(reading, segment, heads)


def _by_head(reading: Reading, vector: Source, heads: int) -> Source | None:
    """Reduce a learned vector [heads * size] to [heads], if it has one number for each head."""
    values = vector.read(reading.weights).view(heads, -1)
    if not reading.is_learned(vector) or (values != values[:, :1]).any():
        return None
    return vector.map(lambda entries: entries.view(heads, -1)[:, 0])


def _head_norm(reading: Reading, part: str, fit: NormFit, heads: int, groups: int) -> HeadNormSpec:
    """Assign a norm's tensors. Heads that all have the same gain and bias share one of each."""
    path = f"{part}.heads.norm"
    if groups != heads:
        return HeadNormSpec(fit.assign(reading, path), "all heads")
    by_head = _rearranged(fit, lambda vector: vector.view(heads, -1))
    tables = [source.read(reading.weights) for source in (by_head.gain, by_head.bias) if source]
    if all((table == table[:1]).all() for table in tables):
        return HeadNormSpec(_rearranged(by_head, lambda table: table[0]).assign(reading, path), "head")
    return HeadNormSpec(by_head.assign(reading, path), "head, own gains")


def _rearranged(fit: NormFit, arrange: Callable[[Tensor], Tensor]) -> NormFit:
    return replace(fit, gain=fit.gain and fit.gain.map(arrange), bias=fit.bias and fit.bias.map(arrange))


def _bad_head_norm(reading: Reading, segment: Segment, heads: int) -> Unrecognised:
    x = noise(segment.start.shape)
    size = x.shape[1] // heads
    nudged = x.clone()
    nudged[:, 0] += 1
    changed = (segment(nudged) - segment(x)).abs().amax(0) > NEARLY
    place = faults.NormPlace.ON_QUERIES_OR_KEYS
    if heads > 1 and changed[size:].any() and not changed.all():
        return Faulty(faults.WrongNorm(segment.location, faults.Statistics.ACROSS_HEADS, place))
    return not_a_norm(reading, segment, place)
