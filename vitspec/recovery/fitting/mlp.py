"""The MLP, from the outputs of its first layer to those of its second."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.activations import applied_twice, fit_activation
from vitspec.recovery.fitting.linear import Linear, Misaligned, Misalignment, linear_after, operand_values
from vitspec.recovery.fitting.norms import fit_norm, not_a_norm
from vitspec.recovery.measurements import MeasuredMlp
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.views import Segment, TensorView, labels_of, scrambled_at
from vitspec.reference.parts import ActivationSpec, MlpSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, between
from vitspec.tracing.numbering import serial


def read_mlp(
    reading: Reading, part: str, first: Linear, nodes: Sequence[Node], scope: Scope, second: Linear | None = None
) -> tuple[MlpSpec, Linear]:
    """Read an MLP from its first layer to its second, whose products are `nodes`. Return its spec and that layer.

    `second` is given where `nodes` read more than the MLP's features.
    """
    low, high = _columns(first.gives, nodes, is_alone=second is None)
    gated = not torch.equal(low, high)
    # Where two columns meet, the label of the higher goes on, so that one stands for the pair.
    hidden = first.gives.columns(high)
    try:
        second = second or linear_after(hidden, nodes, scope)
    except Misaligned as misaligned:
        if misaligned.how is not Misalignment.SCRAMBLED or any(map(products.is_spatial, nodes)):
            raise Unrecognised(f"an MLP whose second layer reads {misaligned.how}", misaligned.location) from None
        for node in between(hidden.values, [misaligned.operand]):
            if node.kind is Kind.MOVE and any(value.varying and not value.is_floating_point() for value in node.inputs):
                raise Unrecognised("an MLP whose tokens take ways that their numbers choose", node.location) from None
        location = scrambled_at(hidden, misaligned.operand) or misaligned.location
        raise Faulty(faults.WrongMlp(location, faults.Layers.ACROSS_TOKENS)) from misaligned
    activated, inner = second.reads, None
    both = first.gives.columns(torch.cat([low, high]) if gated else low)
    if not Segment(both, activated).is_pointwise:
        local = Scope(activated.values, min(value.order for value in hidden.values))
        cuts = list(local.cuts(hidden.values, lambda node: node.kind in (Kind.MOVE, Kind.POINTWISE)))
        activated = hidden.at(cuts[-1]) if cuts else hidden
        after = Segment(activated, second.reads)
        fit = fit_norm(reading, after)
        if not fit:
            raise not_a_norm(reading, after, faults.NormPlace.INSIDE_MLP)
        inner = fit.assign(reading, f"{part}.inner_norm")
    segment = Segment(both, activated)
    activation, swapped = _gate(segment) if gated else (_activation(segment), False)
    location = segment.location if segment.arithmetic else second.location
    reading.measure(MeasuredMlp(location, activation, gated))
    if swapped:
        low, high = high, low
    reading.assign(part, first.location)
    reading.assign(f"{part}.activation", location)
    biases = first.assign(reading, f"{part}.fc1", low), gated and first.assign(reading, f"{part}.gate", high)
    return MlpSpec(len(low), activation, gated, *biases, second.assign(reading, f"{part}.fc2"), inner), second


def hidden_features(gives: TensorView, nodes: Sequence[Node]) -> TensorView:
    """Return the columns of a first layer that reach `nodes`, which read other features too."""
    return gives[:, _columns(gives, nodes, is_alone=False)[1]]


def _columns(gives: TensorView, nodes: Sequence[Node], is_alone: bool) -> tuple[Tensor, Tensor]:
    """Return, for each hidden feature, the lowest and the highest column of the first layer that make it."""
    operands = operand_values(nodes)
    path, width = between(gives.values, operands), gives.shape[1]

    joins = any(sum(value.varying for value in set(node.inputs)) > 1 for node in path)
    if not joins and len(operands) == 1 and gives.is_whole and gives.at(*operands).is_whole:
        return serial((width,)), serial((width,))

    def arriving(lowest: bool) -> Tensor:
        labels = gives.labels(path, lowest)
        return torch.cat([labels_of(operand, labels).flatten() for operand in operands]) - 1

    high = arriving(lowest=False)
    if high.min() < 0 and is_alone:
        raise Unrecognised("an MLP whose hidden features are pooled, or come from elsewhere", nodes[0].location)
    low = arriving(lowest=True) if joins else high
    partner = torch.full((width,), -1)
    partner[high[high >= 0] % width] = low[high >= 0] % width
    used = (partner >= 0).nonzero().flatten()
    return partner[used], used


def _activation(segment: Segment) -> ActivationSpec:
    activation = fit_activation(segment, segment.start.shape)
    if activation:
        return activation
    name = applied_twice(segment, segment.start.shape)
    if name:
        raise Faulty(faults.WrongMlp(segment.arithmetic[-1].location, faults.Layers.ACTIVATION_TWICE, name))
    raise Unrecognised(
        "a non-linearity that is none of GELU (exact, tanh, quick), ReLU, SiLU and tanh", segment.location
    )


def _gate(segment: Segment) -> tuple[ActivationSpec, bool]:
    """Return the activation of a gated MLP, and whether it acts on the higher column of each pair."""
    other = noise(segment.end.shape, seed=1).abs() + 1
    for swapped in (False, True):

        def gate(x: Tensor, other: Tensor = other, swapped: bool = swapped) -> Tensor:
            return segment(torch.cat([other, x] if swapped else [x, other], dim=1)) / other

        activation = fit_activation(gate, other.shape)
        if activation:
            return activation, swapped
    x, zeros = noise(other.shape), torch.zeros_like(other)
    parts = [segment(torch.cat(pair, dim=1)) for pair in ([x, other], [x, zeros], [zeros, other])]
    if same(parts[0], parts[1] + parts[2]):
        raise Faulty(faults.WrongMlp(segment.arithmetic[-1].location, faults.Layers.HALVES_ADDED))
    raise Unrecognised("a gate that is not a known activation of one half times the other half", segment.location)
