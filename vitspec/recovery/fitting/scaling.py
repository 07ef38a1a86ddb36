"""Recognise a factor, or a gain and an offset for each channel, on the stream after the last block."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.residual import ResidualSum
from vitspec.recovery.measurements import BranchSum
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import AffineSpec, FactorSpec
from vitspec.tracing.graph import Value, between, computing, varying_input

ARITHMETIC = ("add", "sub", "mul", "div")


@dataclass(frozen=True, eq=False)
class Scaling:
    spec: FactorSpec | AffineSpec
    segment: Segment
    gain: Source | None = None
    bias: Source | None = None


def leading_scaling(reading: Reading, view: TensorView, cuts: Iterable[Value]) -> Scaling | None:
    """Fit the longest stretch from `view` to one of `cuts` that is `x * number` or `x * gain + bias`.

    A gain or a bias must be an operand of the model's, so `(x - mean) * scale` is two such steps.
    """
    if reading.spine.as_released:
        return None
    for cut in reversed([cut for cut in cuts if cut.numel() == view.index.numel()]):
        segment = Segment(view, view.at(cut))
        names = {node.name for node in segment.arithmetic}
        if names and names.issubset(ARITHMETIC) and segment.end.is_complete:
            scaling = _fit(reading, segment)
            if scaling:
                return scaling
    return None


def _fit(reading: Reading, segment: Segment) -> Scaling | None:
    x = noise(segment.start.shape)
    bias = segment(torch.zeros_like(x))[0]
    gain = segment(torch.ones_like(x))[0] - bias
    if not gain.all() or not same(segment(x), x * gain + bias):
        return None
    ones = torch.ones_like(gain)
    if not segment.constants(*ARITHMETIC) and not bias.any():
        return Scaling(FactorSpec(float(gain[0])), segment) if same(gain, ones * gain[0]) else None
    gains = segment.per_column("mul")
    gains += [source + Source.constant(ones) for source in gains]  # for `x + x * g`
    biases = segment.per_column("add") + [source * -1 for source in segment.per_column("sub")]
    if not segment.constants("add", "sub") and bias.any() and same(bias, ones * bias[0]):
        biases = [Source.constant(bias)] if same(gain, ones) else []  # a plain number
    gain_source, bias_source = _equal_to(reading, gains, gain), _equal_to(reading, biases, bias)
    divisor = None if gain_source else _equal_to(reading, segment.per_column("div"), 1 / gain)
    gain_source = gain_source or divisor
    if (gain_source is None and not same(gain, ones)) or (bias_source is None and bias.any()):
        return None
    spec = AffineSpec(gain_source is not None, bias_source is not None, divides=divisor is not None)
    return Scaling(spec, segment, gain_source, bias_source)


def _equal_to(reading: Reading, sources: Iterable[Source], measured: Tensor) -> Source | None:
    return next((source for source in sources if same(source.read(reading.weights), measured)), None)


def without_final_scaling(
    readings: Sequence[Reading], stream: TensorView, branch: TensorView, join: ResidualSum, has_bias: bool
) -> ResidualSum:
    """End the last block at its sum, if what follows is a step of the readout and no part of that sum.

    In `self.blocks(x) * 8`, the factor looks like a weight on both terms of the last sum. It is one if the sums of the
    earlier blocks, which `readings` have measured, have such weights too. `has_bias` tells whether the branch's last
    layer has a bias: if not, a constant that is added after the sum is that bias.
    """
    spine = readings[-1].spine
    if spine.as_released or join.node is None or join.node.output is not spine.last_sum:
        return join
    steps = computing(between([join.node.output], join.stream.values))
    if not steps or any(sum(value.varying for value in node.inputs) > 1 for node in steps):
        return join
    for reading in readings:
        if any((total.skip_weight, total.branch_weight) != (1, 1) for total in reading.measured(BranchSum)):
            return join
    if steps[0].name == "add" and not has_bias:
        steps = steps[1:]
    if not steps or not _adds_the_stream_once(stream, varying_input(steps[0])):
        return join
    return ResidualSum(branch.at(varying_input(steps[0])), join.node, join.location)


def _adds_the_stream_once(stream: TensorView, total: Value) -> bool:
    """Tell whether the skip connection has the weight 1 in `total`. If not, a later factor may be what makes it so."""
    terms = expand(total, element_numbers(total), stop=stream.values).pieces
    return [term.factor for term in terms if term.origin in stream.values] == [1]
