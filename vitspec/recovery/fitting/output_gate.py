"""A gate on the merged heads, which a linear layer makes from the same tokens as the queries (Qiu et al., 2025)."""

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.linear import Linear
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.views import Segment, labels_of
from vitspec.reference.parts.attention_steps import OutputGateSpec
from vitspec.tracing.graph import between

GATED = "attention whose result is gated, renormalised or joined by another branch"


def read_output_gate(reading: Reading, part: str, heads: int, first: Linear, merged: Segment) -> OutputGateSpec:
    """Read `heads * activation(gate)`. `merged` goes from the heads to what the projection reads of them.

    `first` is the layer that makes q, k and v. The gate is further columns of it: one for each feature or each head.
    """
    unknown, end = Unrecognised(GATED, merged.location), merged.end
    labels = first.gives.labels(between(first.gives.values, end.values))
    label = end.read([labels_of(value, labels) for value in end.values]) - 1
    rows, columns = label // first.gives.shape[1], label % first.gives.shape[1]
    if label.min() < 0 or (rows != torch.arange(len(rows))[:, None]).any() or (columns != columns[:1]).any():
        raise unknown
    by_head = columns[0].view(heads, -1)
    is_by_head = bool((by_head == by_head[:, :1]).all())
    own = by_head[:, 0] if is_by_head else columns[0]
    taken = [reading.sources[f"{part}.{name}.weight"].read(reading.weights) for name in ("query", "key", "value")]
    if (
        len(own.unique()) < len(own)
        or torch.isin(first.weight[own].read(reading.weights)[:, 0], torch.cat(taken)[:, 0]).any()
    ):
        raise unknown

    gate = first.gives[: len(rows), own]
    repeats, x = end.shape[1] // len(own), noise(end.shape, seed=1)

    def gated(features: Tensor, logits: Tensor) -> Tensor:
        return Segment(merged.start, end, gate.fill(logits))(features)

    def opening(logits: Tensor) -> Tensor:
        return gated(torch.ones_like(x), logits)[:, ::repeats]

    activation, logits = fit_activation(opening, gate.shape, ("sigmoid", "silu")), noise(gate.shape)
    if activation is None or not same(gated(x, logits), x * opening(logits).repeat_interleave(repeats, 1)):
        raise unknown
    return OutputGateSpec(activation, is_by_head, first.assign(reading, f"{part}.output_gate.layer", own))
