"""Recognise a norm by probing it: its kind and eps from the numbers, its gain and bias from the operands."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.measurements import MeasuredNorm
from vitspec.recovery.provenance import has_table, is_additive
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import NormSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Kind, Scope, Value, no_product

HUGE = 1e15  # an input so large that eps vanishes, even when added after the square root
LARGE = 1e7  # one at which eps is below 1e-6, and a division by the variance still leaves a trace
SMALL = 1e-4  # and one so small that an eps of 1e-16 still shows
_FLOAT32_EPS = torch.finfo(torch.float32).eps  # the default of nn.RMSNorm


@dataclass(frozen=True, eq=False)
class NormFit:
    spec: NormSpec
    gain: Source | None
    bias: Source | None
    gives: TensorView
    location: Location | None
    factor: float = 1.0

    def assign(self, reading: Reading, part: str) -> NormSpec:
        reading.assign(part, self.location, weight=self.gain, bias=self.bias)
        reading.measure(MeasuredNorm(self.location, self.spec))
        return self.spec


def fit_norm(reading: Reading, segment: Segment, groups: int = 1, scaled: bool = False) -> NormFit | None:
    """Fit a LayerNorm or an RMSNorm to a stretch, or return None if it is neither.

    The stretch may be `groups` norms side by side. With `scaled`, its result may carry any factor.

    Take `(x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6) * self.a + self.b`:

    1. On a huge input eps vanishes. Half the sum of the results for x and -x is then the bias, and half their
       difference is the gain times the standardised input. It fits x with its mean taken off, so the kind is "layer".
    2. That gain is sqrt((D - 1) / D) times the operand `self.a`, so the variance is unbiased. The bias is `self.b`.
    3. On a small input, how far the result shrinks gives eps, and shows that it is added after the square root.
    """
    if segment.is_pointwise or not segment.end.is_complete:
        return None
    x = noise(segment.start.shape)
    high, low = segment(x * HUGE), segment(-x * HUGE)
    bias, odd = (high + low) / 2, (high - low) / 2
    for kind in ("layer", "rms"):
        unit = _standardise(x, groups, kind == "layer")[0]
        gain = (odd * unit).sum(0) / (unit * unit).sum(0)
        # A single row fits any gain, so there the kinds are told apart by a shift.
        shifts = len(x) > 1 or same(segment((x + 1) * HUGE), high) == (kind == "layer")
        if shifts and same(unit * gain + bias[0], high) and gain.any():
            break
    else:
        return None
    factor, gain_source = _match(reading, segment.per_column("mul", "div"), gain)
    if factor is None:
        return None
    size = x.shape[1] // groups
    unbiased = not scaled and abs(factor**2 * size / (size - 1) - 1) < NEARLY
    if not (scaled or unbiased or abs(factor - 1) < NEARLY):
        return None
    outer = factor if scaled else 1.0
    if not (scaled or unbiased or abs(factor - 1) < 1e-14):  # as from a float32 sqrt(D)
        gain_source = (gain_source or Source.constant(torch.ones_like(gain))) * factor
    bias_source = _bias_operand(reading, segment, bias[0], outer)
    if bias_source is None and bias.abs().max() > 1e-12:
        return None
    shift = 0.0 if bias_source is None else bias_source.read(reading.weights) * outer
    correction = (size / (size - 1)) ** 0.5 if unbiased else 1.0
    found = _solve_eps(segment, x, groups, kind == "layer", gain * correction, shift, correction)
    if found is None:
        return None
    eps, eps_outside = found
    spec = NormSpec(kind, eps, gain_source is not None, bias_source is not None, unbiased, eps_outside)
    return NormFit(spec, gain_source, bias_source, segment.end, segment.location, outer)


def leading_norm(reading: Reading, view: TensorView, cuts: Iterable[Value]) -> NormFit | None:
    """Fit the longest stretch from `view` to one of `cuts` that is a norm."""
    whole = [value for value in cuts if value.numel() >= view.index.numel()]
    for value in reversed(whole):
        fit = fit_norm(reading, Segment(view, view.at(value)))
        if fit:
            return fit
    return None


def is_identity(segment: Segment) -> bool:
    if not segment.arithmetic:
        return True
    x = noise(segment.start.shape)
    return same(segment(x), x)


def not_a_norm(reading: Reading, segment: Segment, place: faults.NormPlace) -> Unrecognised:
    """Explain why a stretch is neither a norm nor nothing. It is a fault only if it is plainly meant as a norm."""
    what = place.value
    unknown = Unrecognised(f"a step {what} that is no known norm", segment.location)
    if segment.is_pointwise:
        return Unrecognised(f"an element-wise step {what}, where a norm or nothing was expected", segment.location)
    if not segment.end.is_complete or _ends_in_a_norm(reading, segment):
        return Unrecognised(unknown.reason, segment.arithmetic[0].location)
    if all("batch_norm" in node.name for node in segment.arithmetic):
        if _is_from_a_layer(segment.start.values[0]):
            return Unrecognised(f"a batch norm {what}, which belongs to the linear layer before it", segment.location)
        return Faulty(faults.WrongNorm(segment.location, faults.Statistics.OF_THE_BATCH, place))
    x = noise(segment.start.shape)
    # The difference of two signs leaves out the bias, which is all that remains if the input is divided by too much.
    once, doubled = (segment(x * size) - segment(-x * size) for size in (LARGE, 2 * LARGE))
    if not once.any():  # no norm is blind to the sign
        return unknown
    if not same(once, doubled, NEARLY):
        if not _rescales_tokens(segment):
            return unknown
        return Faulty(faults.WrongNorm(segment.location, faults.Statistics.KEEP_THE_SCALE, place))
    nudged = torch.cat([noise(x[:1].shape, 1) * 3, x[1:]])
    if len(x) > 1 and not same(segment(nudged)[1:], segment(x)[1:]):
        return Faulty(faults.WrongNorm(segment.location, faults.Statistics.ACROSS_TOKENS, place))
    return unknown


def _ends_in_a_norm(reading: Reading, segment: Segment) -> bool:
    """Tell whether a stretch is some other step, and then a sound norm."""
    scope = Scope(segment.end.values, min(value.order for value in segment.start.values))
    for cut in scope.cuts(segment.start.values, no_product):
        start = segment.start.at(cut)
        if start.is_complete and fit_norm(reading, Segment(start, segment.end)):
            return True
    return False


def _is_from_a_layer(value: Value) -> bool:
    """Tell whether only moves and a bias lie between a product and a tensor."""
    while value.node and is_additive(value.node) and not has_table([value.node]):
        earlier = [operand for operand in value.node.inputs if operand.varying]
        if len(earlier) != 1:
            return False
        value = earlier[0]
    return value.node is not None and value.node.kind is Kind.PRODUCT


def _rescales_tokens(segment: Segment) -> bool:
    """Tell whether a stretch centres each token or divides it by a number of its own, beside a gain and a bias."""
    probes = [noise(segment.start.shape, seed) for seed in (0, 1)]
    x, odd = torch.cat(probes), torch.cat([segment(probe) - segment(-probe) for probe in probes])
    for base, must_vary in ((x, True), (x - x.mean(1, keepdim=True), False)):
        ratio = odd / base
        is_product = same(ratio, ratio[:, :1] * ratio[:1] / ratio[0, 0], NEARLY)
        if is_product and not (must_vary and same(ratio, ratio[:1].expand_as(ratio), NEARLY)):
            return True
    return False


def _standardise(x: Tensor, groups: int, centred: bool) -> tuple[Tensor, Tensor]:
    """Return each group of features at unit size, and the size that it had."""
    x = x.unflatten(1, (groups, -1))
    x = x - x.mean(-1, keepdim=True) if centred else x
    size = x.square().mean(-1, keepdim=True).sqrt().expand_as(x)
    return (x / size).flatten(1), size.flatten(1)


def _match(reading: Reading, operands: list[Source], gain: Tensor) -> tuple[float | None, Source | None]:
    """Find the operand that `gain` is a multiple of, and return the factor with it. A plain number is no operand."""
    ones = Source.constant(torch.ones_like(gain))
    plus_one = [operand + ones for operand in operands]  # for `x + x * g`
    for option in [*operands, ones, *plus_one]:
        values = option.read(reading.weights)
        factor = float(gain @ values / (values @ values))
        if not same(values * factor, gain):
            continue
        if not option.pieces and (values == values[0]).all():
            return factor * float(values[0]), None
        return factor, option
    return None, None


def _bias_operand(reading: Reading, segment: Segment, bias: Tensor, factor: float) -> Source | None:
    """Find the added operand that, times `factor`, is the measured bias."""
    for operand in segment.per_column("add"):
        if same(operand.read(reading.weights) * factor + 1, bias + 1) and not reading.is_nothing(operand):
            return operand
    return None


def _solve_eps(
    segment: Segment, x: Tensor, groups: int, centred: bool, gain: Tensor, bias: Tensor | float, correction: float
) -> tuple[float, bool] | None:
    """Solve for eps, and for whether it is added after the square root. No list would do: RMSNorm's default varies."""
    unit, size = _standardise(x, groups, centred)
    unit, size = unit * gain / correction, size * correction
    small, plain = segment(x * SMALL) - bias, segment(x) - bias
    width = x.shape[1] // groups
    shrink = float(small[0, :width] @ unit[0, :width] / (unit[0, :width] @ unit[0, :width]))
    if not 0 < shrink <= 1 + 1e-12:
        return None
    first = float(size[0, 0]) * SMALL
    for outside, eps in ((False, first**2 * (shrink**-2 - 1)), (True, first * (1 / shrink - 1))):
        doubt = 1e-8 * abs(eps) + 1e-14 * (first if outside else first**2)
        # The shortest number that fits. One that was rounded to float32 is near a short one, and fits only as it is.
        for short in (0.0, *(float(f"{eps:.{n}g}") for n in (1, 3, 6)), _FLOAT32_EPS, eps):

            def expected(size: Tensor, eps: float = short, outside: bool = outside) -> Tensor:
                return unit * size / (size + eps if outside else (size**2 + eps).sqrt())

            if abs(short - eps) <= doubt and same(small, expected(size * SMALL), 1e-9) and same(plain, expected(size)):
                return short, outside
    return None
