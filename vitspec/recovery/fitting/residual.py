"""The wiring around a branch: the norm before it, and how its result rejoins the stream."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.linear import Misaligned, Misalignment
from vitspec.recovery.provenance import has_table, is_additive
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.results import Location
from vitspec.tracing.graph import SUMS, Kind, Node, Scope, Value, between, no_product
from vitspec.tracing.replay import replay


@dataclass(frozen=True, eq=False)
class ResidualSum:
    stream: TensorView  # after the sum
    node: Node | None  # None if the branch replaces the stream
    location: Location | None


@dataclass(frozen=True, eq=False)
class ResidualFit:
    """stream' = skip_weight * skip + branch_weight * layer_scale * branch + late_bias"""

    skip_weight: float
    from_normed: bool
    branch_weight: float
    layer_scale: Source | None
    late_bias: Source | None  # the branch's bias, where it is added after the sum


def joining_node(branch: TensorView, scope: Scope, skip: Collection[Value] = ()) -> Node | None:
    """Find the first sum of the branch and something older, or one of `skip`."""
    level = branch.values[0].level
    joins = []
    for node in scope.downstream(branch.values, no_product):
        if any((value.varying and value.level < level) or value in skip for value in node.inputs):
            joins.append(node)
    for node in joins:
        if node.name in SUMS:
            return node
    if joins and joins[0].name == "mul":
        raise Faulty(faults.WrongSum(joins[0].location, faults.Sum.MULTIPLIED))
    return None


def find_join(branch: TensorView, scope: Scope, skip: Collection[Value] = ()) -> ResidualSum:
    """Find the sum of a branch and the stream, with any plain arithmetic that follows it."""
    node = joining_node(branch, scope, skip)
    start = (node.output,) if node else branch.values
    ends = [start[-1]]
    for value in scope.cuts(start, lambda step: is_additive(step) and not _adds_a_table(step)):
        if value.numel() < branch.index.numel():
            break
        ends.append(value)
    if node is None and len(start) > 1 and len(ends) == 1:
        return ResidualSum(branch, None, branch.location)
    for end in reversed(ends):
        if end.numel() != branch.index.numel():
            continue
        stream = branch.at(end)
        if stream.is_complete:
            return ResidualSum(stream, node, node.location if node else None)
    raise Unrecognised("a branch whose result does not have the shape of the stream", ends[-1].location)


def _adds_a_table(node: Node) -> bool:
    return node.name == "add" and has_table([node])


def fit_residual(
    reading: Reading,
    stream: TensorView,
    normed: TensorView,
    branch: TensorView,
    join: ResidualSum,
    others: Sequence[TensorView] = (),
) -> ResidualFit:
    """Probe the sum. `normed` is what the branch read, and `others` are the branches beside it, which are left out."""
    silent = {value: torch.zeros_like(value.tensor) for view in others for value in view.values}
    path = between([*stream.values, *branch.values, *silent], join.stream.values)
    onward = Segment(branch, join.stream)

    def total(x: Tensor, y: Tensor) -> Tensor:
        return join.stream.read(replay(join.stream.values, silent | stream.fill(x) | branch.fill(y), path=path))

    x, y = noise(stream.shape), noise(branch.shape, seed=1)
    skip = total(x, y * 0)
    added = total(x, y) - skip
    weight = (added * y).sum(0) / (y * y).sum(0)
    if not same(added, y * weight):
        raise _not_linear(onward, join)
    layer_scale, branch_weight = _layer_scale(reading, onward, weight, join.location)
    if join.node is None:
        return ResidualFit(0.0, False, branch_weight, layer_scale, None)

    late = None
    for constant in onward.per_column("add"):
        bias = constant.read(reading.weights)
        if same(bias + 1, total(x * 0, y * 0)[0] + 1):
            late, skip = constant, skip - bias
            break
    for from_normed, expected in ((False, x), (True, Segment(stream, normed)(x))):
        factor = float((skip * expected).sum() / (expected * expected).sum())
        if factor and same(skip, expected * factor):
            return ResidualFit(factor, from_normed, branch_weight, layer_scale, late)
    reached = {*silent, *stream.values, *branch.values, *(value for node in path for value in node.outputs)}
    older = any(value.varying and value not in reached for node in path for value in node.inputs)
    if not older and same(skip - total(x * 0, y * 0), x):
        raise Unrecognised("a table that is added to the stream between blocks", join.stream.location)
    if same(total(x * 2, y * 0), skip):
        how = faults.Sum.OLDER_IN_PLACE_OF_STREAM
    elif older:
        how = faults.Sum.OLDER_AS_WELL
    elif same(skip, x * ((skip * x).sum(0) / (x * x).sum(0))):
        how = faults.Sum.STREAM_SCALED
    elif (skip.flatten().sort().values == x.flatten().sort().values).all():
        how = faults.Sum.STREAM_PERMUTED
    else:
        how = faults.Sum.STREAM_CHANGED
    raise Faulty(faults.WrongSum(join.location, how))


def check_alignment(stream: TensorView, branch: TensorView, join: ResidualSum) -> None:
    """Check that a branch with no last linear layer is added token to token. Nothing else would notice if not."""
    if join.node is None:
        return
    end: Value = join.node.output
    ours, theirs = (labels_of(end, view.labels(between(view.values, [end]))) for view in (stream, branch))
    if ours.min() > 0 and not torch.equal(ours, theirs):
        raise Misaligned(Misalignment.SCRAMBLED, join.node, end)


def _layer_scale(
    reading: Reading, onward: Segment, weight: Tensor, location: Location | None
) -> tuple[Source | None, float]:
    for source in onward.per_column("mul"):
        values = source.read(reading.weights)
        factor = float(weight @ values / (values @ values))
        if source.pieces and same(values * factor, weight):
            return source, _rounded(factor)
    if not same(weight, weight[:1].expand_as(weight)):
        raise Unrecognised("a branch that is scaled by something other than one vector", location)
    return None, _rounded(float(weight.mean()))


def _rounded(factor: float) -> float:
    return round(factor, 12) if abs(factor - round(factor, 6)) < 1e-13 else factor


def _not_linear(onward: Segment, join: ResidualSum) -> Unrecognised:
    steps = [node for node in onward.arithmetic if join.node is None or node.order < join.node.order]
    cuts = [node.output for node in steps]
    if steps and all(node.kind is Kind.POINTWISE for node in steps):
        segment = Segment(onward.start, onward.start.at(cuts[-1]))
        activation = fit_activation(segment, onward.start.shape)
        if activation:
            return Faulty(faults.WrongMlp(segment.location, faults.Layers.ACTIVATION_LAST, activation.name))
    return Unrecognised("a branch that is changed in an unknown way before it joins the stream", onward.location)
