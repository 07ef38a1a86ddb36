"""What happens to queries, keys or values between their projection and their product."""

from dataclasses import dataclass, replace

from vitspec.recovery.fitting import rotary
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, not_a_norm
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.sources import Source
from vitspec.recovery.views import NEARLY, Segment, TensorView, noise, same
from vitspec.reference.parts import HeadNormSpec
from vitspec.tracing.graph import Scope, no_product, takes_weights


@dataclass(frozen=True, eq=False)
class Prepared:
    factor: float
    norm: HeadNormSpec | None
    rotation: rotary.Rotation | None
    segment: Segment
    temperature: Source | None = None  # [heads]
    gain_is_by_head: bool = False  # its norm's gain is one learned number for each head


def prepare(reading: Reading, part: str, start: TensorView, operand: TensorView, heads: int, rotated: bool) -> Prepared:
    whole = segment = Segment(start, operand)
    found = Prepared(1.0, None, None, whole)
    if not whole.is_pointwise:
        # With a rotation, the norm ends at one of the cuts before it.
        scope = Scope(operand.values, min(value.order for value in start.values))
        ends = [start.at(cut) for cut in scope.cuts(start.values, no_product)][::-1] if rotated else [operand]
        tries = (
            (fit_norm(reading, Segment(start, end), groups, scaled=True), groups)
            for end in ends
            for groups in (heads, 1)
        )
        fit, groups = next(((fit, groups) for fit, groups in tries if fit), (None, 0))
        if fit is None:
            raise _bad_head_norm(reading, whole, heads)
        by_head = fit.gain is not None and _by_head(reading, fit.gain, heads) is not None
        found = Prepared(fit.factor, _head_norm(reading, part, fit, heads, groups), None, whole, None, by_head)
        segment = Segment(fit.gives, operand)
    is_learned = takes_weights(segment.path)
    if rotated:
        rotation = rotary.measure_rotation(reading, segment, is_learned)
        return replace(found, factor=found.factor * rotation.factor, rotation=rotation)
    if found.norm:
        return found
    if is_learned:
        return _with_temperature(reading, found, heads)
    if (factor := plain_factor(segment)) is None:
        raise Unrecognised("queries or keys that are changed in an unknown way before their product", segment.location)
    return replace(found, factor=factor)


def prepare_values(reading: Reading, part: str, segment: Segment, heads: int) -> HeadNormSpec | None:
    """Their norm, if they have one."""
    if is_identity(segment):
        return None
    if (factor := plain_factor(segment)) is not None:
        seen = f"The values are scaled by {factor:.4g}."
        raise Violation(
            "scaling.attention", seen, "The scale belongs on the logits, or on the queries.", segment.location
        )
    for groups in (heads, 1):
        if fit := fit_norm(reading, segment, groups):
            return _head_norm(reading, part, fit, heads, groups)
    raise Unrecognised("values that are changed between their projection and the weighted sum", segment.location)


def plain_factor(segment: Segment) -> float | None:
    if not segment.arithmetic:
        return 1.0
    x = noise(segment.start.shape)
    y = segment(x)
    factor = float(y[0, 0] / x[0, 0])
    return factor if same(y, x * factor) else None


def _by_head(reading: Reading, vector: Source, heads: int) -> Source | None:
    """[heads], if a learned vector [heads * size] has one number for each."""
    values = vector.read(reading.weights).view(heads, -1)
    is_by_head = reading.is_learned(vector) and (values == values[:, :1]).all()
    return vector.map(lambda entries: entries.view(heads, -1)[:, 0]) if is_by_head else None


def _with_temperature(reading: Reading, found: Prepared, heads: int) -> Prepared:
    segment = found.segment
    x = noise(segment.start.shape)
    for vector in segment.per_column("mul"):
        values, y = vector.read(reading.weights), segment(x)
        factor = float(y[0, 0] / x[0, 0] / values[0])
        if (temperature := _by_head(reading, vector, heads)) and same(y, x * values * factor):
            return replace(found, factor=factor, temperature=temperature)
    raise Unrecognised("a learned factor on the queries or keys that is not one for each head", segment.location)


def _head_norm(reading: Reading, part: str, fit: NormFit, heads: int, groups: int) -> HeadNormSpec:
    if groups != heads:
        return HeadNormSpec(fit.assign(reading, f"{part}.heads.norm"), "all heads")
    gain, bias = (one and one.map(lambda vector: vector.view(heads, -1)) for one in (fit.gain, fit.bias))
    tables = [one.read(reading.weights) for one in (gain, bias) if one]
    if all((table == table[:1]).all() for table in tables):
        shared = replace(fit, gain=gain and gain.map(lambda x: x[0]), bias=bias and bias.map(lambda x: x[0]))
        return HeadNormSpec(shared.assign(reading, f"{part}.heads.norm"), "head")
    return HeadNormSpec(replace(fit, gain=gain, bias=bias).assign(reading, f"{part}.heads.norm"), "head, own gains")


def _bad_head_norm(reading: Reading, segment: Segment, heads: int) -> Unrecognised:
    x = noise(segment.start.shape)
    size = x.shape[1] // heads
    nudged = x.clone()
    nudged[:, 0] += 1
    changed = (segment(nudged) - segment(x)).abs().amax(0) > NEARLY
    if heads > 1 and changed[size:].any() and not changed.all():
        seen = "The norm on queries or keys takes its statistics across heads."
        return Violation("structure.norm", seen, "Normalise the features of one head.", segment.location)
    return not_a_norm(reading, segment, "on queries or keys")
