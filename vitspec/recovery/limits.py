"""Account for the limits that no probe has made act, so that none is dropped from a model without a word."""

from collections.abc import Iterator, Sequence
from itertools import islice

from vitspec.recovery.fitting.activations import ON_MAPS, fit_activation
from vitspec.recovery.measurements import MeasuredLimit
from vitspec.recovery.part import Part
from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.tracing.graph import Kind, Value, ancestors
from vitspec.tracing.limits import Limit, idle_limits, limits_on_weights

GUARD = "guard against overflow"
_PROBED = 12.0  # the largest number that the probe of an activation holds
_STEPS_AROUND = 3  # on either side of the clamp in an activation such as `x * (x + 3).clamp(0, 6) / 6`


def measure_limits(parts: Sequence[Part]) -> None:
    """Make a variant of each limit that the reference has or does not need. Any other leaves its part opaque."""
    for part in parts:
        if part.spec is None or part.core:  # a core is compared on large numbers too
            continue
        reading = part.reading
        for limit in idle_limits(part.nodes):
            if limit.node in reading.formulas or limit.is_under_a_divisor or _is_of_an_activation(limit, part):
                continue
            if limit.is_against_overflow:
                reading.measure(MeasuredLimit(limit.node.location, GUARD, limit.words))
            else:
                reason = f"a `{limit.words}` that drawn numbers never reach, and trained ones may"
                reading.give_up(Unrecognised(reason, limit.node.location))
        for role, source in reading.sources.items():
            for limit in _in_source(source):
                variant = "clamped temperature" if ".temperature." in role else "clamp on a weight"
                reading.measure(MeasuredLimit(limit.node.location, variant, limit.words))


def _in_source(source: Source) -> Iterator[Limit]:
    computed = [piece.origin for piece in source.pieces if isinstance(piece.origin, Value)]
    return limits_on_weights(ancestors(computed))


def _is_of_an_activation(limit: Limit, part: Part) -> bool:
    """Tell whether a limit is a step of a known activation, whose probe has made it act."""
    if limit.lets_through(-_PROBED, _PROBED):
        return False
    starts = [limit.operand]
    while len(starts) <= _STEPS_AROUND and starts[-1].node and starts[-1].node.kind is Kind.POINTWISE:
        starts.append(max(starts[-1].node.inputs, key=lambda value: value.varying))
    later = part.reading.spine.scope.downstream(limit.node.outputs, lambda node: node.kind is Kind.POINTWISE)
    ends = [limit.node, *islice(later, _STEPS_AROUND)]
    for start in starts:
        for end in ends:
            if end.kind is Kind.POINTWISE and end.output.shape == start.shape:
                stretch = Segment(_as_rows(start), _as_rows(end.output))
                if fit_activation(stretch, stretch.start.shape, ON_MAPS[1:]):
                    return True
    return False


def _as_rows(value: Value) -> TensorView:
    return TensorView((value,), TensorView.whole(value).index.reshape(1, -1))
