"""What attention and the MLP share: the way from the stream into a branch, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.linear import Linear, Misaligned, Misalignment, linear_after, operand_values
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, leading_norm, not_a_norm
from vitspec.recovery.fitting.residual import ResidualSum, find_join, fit_residual
from vitspec.recovery.fitting.scaling import without_final_scaling
from vitspec.recovery.fitting.shortcut import read_shortcut
from vitspec.recovery.measurements import BranchNorm, BranchSum, MeasuredNorm
from vitspec.recovery.part import ATTENTION, MLP, Part, StreamView
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, labels_of, scrambled_at
from vitspec.reference.parts import AttentionSpec, BranchSpec, MlpSpec, Placement, ResidualSpec, Stream
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Node, Scope, between, common_caller, computing, no_product


@dataclass(frozen=True, eq=False)
class ReadBranch:
    name: Literal["attn", "mlp"]
    body: AttentionSpec | MlpSpec | None  # None if it could not be read
    first: Linear
    gives: TensorView
    last: str | None  # the name of its last linear layer
    location: Location | None
    residual: ResidualSpec | None = None  # as far as it has been read

    @property
    def words(self) -> str:
        return "attention" if self.name == "attn" else "MLP"

    @property
    def spec(self) -> BranchSpec | None:
        return BranchSpec(self.name, self.body, self.residual) if self.body and self.residual else None


def open_branch(region: Region, reading: Reading, kind: str, nodes: Sequence[Node]) -> Linear:
    """Read the first linear layer of a branch of this `kind`, ATTENTION or MLP, with any rows of padding last."""
    start = region.stream
    assert start is not None
    operands = operand_values(nodes)
    if any(value.random for value in operands) and not region.start.random:
        chosen = next(node for node in between(start.view.values, operands) if node.output.random)
        raise Unrecognised("tokens that are drawn at random between blocks", chosen.location)
    _check_no_step_before(region, reading, start.view)
    for node in nodes:
        if products.is_spatial(node):
            raise Unrecognised("a branch that begins with a convolution over several tokens", node.location)
    padded = _with_padding(start, nodes) if kind == ATTENTION else None
    try:
        first = linear_after(padded or start.view, nodes, region.spine.scope)
    except Misaligned as misaligned:
        raise _misread(start, misaligned, kind) from misaligned
    if len(operands) > 1:
        inputs = [Segment(start.view, start.view.at(value)) for value in operands]
        whole = [segment.end.read() for segment in inputs if segment.end.is_complete]
        if any(not (other == whole[0]).all() for other in whole[1:]):
            raise _different_inputs(reading, inputs, first, kind)
    return first


def close_branch(region: Region, reading: Reading, block: str, branch: ReadBranch) -> Part:
    """Read the norm and the sum around a branch. Beside an unread part, nothing is said to be missing."""
    assert region.stream is not None
    stream = region.stream.view
    skip = stream[: branch.gives.shape[0]]  # a last block may go on with the leading tokens alone
    if branch.gives.shape != skip.shape:
        raise Unrecognised(f"an {branch.words} that changes the width of the stream", branch.gives.location)
    join = find_join(branch.gives, region.spine.scope)
    has_bias = f"{block}.{branch.name}.{branch.last}.bias" in reading.sources
    join = without_final_scaling(
        [*(part.reading for part in region.parts), reading], skip, branch.gives, join, has_bias
    )
    if join.node is None and not region.spine.is_cut(branch.gives.values[0].level):
        raise Unrecognised(f"further layers between the {branch.words} and the stream", branch.gives.location)
    branch, end = with_norms(reading, f"{block}.", stream, branch, join, region.follows_part)
    branch = with_sum(reading, f"{block}.", skip, branch, join, region.follows_part)
    return _as_part(region, reading, block, branch, end)


def close_reshaping_branch(region: Region, reading: Reading, block: str, branch: ReadBranch, gives: Stream) -> Part:
    """Read the norm, the shortcut and the sum around a branch that `gives` another grid or width than it takes."""
    start, role = region.stream, f"{block}.{branch.name}_residual"
    assert start is not None
    join = find_join(branch.gives, region.spine.scope)
    if join.node is None:
        raise Unrecognised(f"an {branch.words} that changes the shape of the stream", branch.gives.location)
    branch, end = with_norms(reading, f"{block}.", start.view, branch, join, region.follows_part)
    shortcut, skip = read_shortcut(reading, role, start, branch.first.reads, branch.gives, join.node, gives)
    branch = with_sum(reading, f"{block}.", skip, replace(branch, first=replace(branch.first, reads=skip)), join, True)
    if branch.residual:
        if branch.residual.placement != "pre" or branch.residual.closing_norm:
            raise Unrecognised(f"a norm behind an {branch.words} that changes the shape of the stream", join.location)
        branch = replace(branch, residual=replace(branch.residual, shortcut=shortcut))
    part = _as_part(region, reading, block, branch, end)
    return replace(part, end=replace(start, view=end, stream=gives, is_first_grid=False))


def _as_part(region: Region, reading: Reading, block: str, branch: ReadBranch, end: TensorView) -> Part:
    is_attention = branch.name == "attn"
    reading.stages[f"{block}.attended" if is_attention else f"{block}.output"] = end
    name, kind = f"{block}.{branch.name}", ATTENTION if is_attention else MLP
    return replace(region.part(reading, name, kind, branch.spec, end, branch.location), role=block)


def with_norms(
    reading: Reading, path: str, stream: TensorView, branch: ReadBranch, join: ResidualSum, is_sure: bool
) -> tuple[ReadBranch, TensorView]:
    """Return the branch with its norms, and the stream after it. `path` begins the names of its modules."""
    role, end = f"{path}{branch.name}_residual", join.stream
    with reading.attempt(BranchNorm, MeasuredNorm):
        placement, fits = _find_norms(reading, Segment(stream, branch.first.reads[: stream.shape[0]]), branch, join)
        fit, second = fits.get("norm"), fits.get("second_norm")
        if fit or is_sure:
            location = fit.location if fit else join.location or branch.location
            second_line = second.location if second else None
            reading.measure(BranchNorm(location, branch.words, placement if fit else None, second_line))
        norms = {name: found.assign(reading, f"{role}.{name}") for name, found in fits.items()}
        residual = ResidualSpec(
            norms.get("norm"), placement, second_norm=norms.get("second_norm"), closing_norm=norms.get("closing_norm")
        )
        last = fit if placement == "res-post" else fits.get("closing_norm")
        branch = replace(branch, residual=residual, gives=last.gives if last else branch.gives)
        if fit and placement == "post":
            end = fit.gives
    return branch, end


def with_sum(
    reading: Reading,
    path: str,
    stream: TensorView,
    branch: ReadBranch,
    join: ResidualSum,
    is_sure: bool,
    others: Sequence[TensorView] = (),
) -> ReadBranch:
    """Return the branch with the weights of its sum. `others` are the results of the branches beside it."""
    role, residual = f"{path}{branch.name}_residual", branch.residual
    before = Segment(stream, branch.first.reads[: stream.shape[0]])
    with reading.attempt(BranchSum):
        total = fit_residual(reading, stream, before.end, branch.gives, join, others)
        location = join.location or _replaced_at(before, branch)
        if join.node or is_sure:
            norm_line = common_caller(join.node, before.arithmetic[0]) if join.node and total.from_normed else None
            reading.measure(
                BranchSum(location, branch.words, total.skip_weight, total.branch_weight, norm_line, total.from_normed)
            )
        reading.assign(role, location)
        reading.assign(f"{role}.scale", location, weight=total.layer_scale)
        if total.late_bias:
            is_normed = residual is None or residual.placement == "res-post" or residual.closing_norm
            is_plain = not (is_normed or total.layer_scale or others)
            branch = _with_late_bias(reading, path, branch, total.late_bias * (1 / total.branch_weight), is_plain)
        if residual:
            residual = replace(residual, skip_weight=total.skip_weight, branch_weight=total.branch_weight)
            placement = "shared" if total.from_normed else residual.placement
            residual = replace(residual, placement=placement, layer_scale=total.layer_scale is not None)
    return replace(branch, residual=residual)


def _with_padding(start: StreamView, nodes: Sequence[Node]) -> TensorView | None:
    """If a layer reads padding, return the tokens and then the rows of padding, as they are just before it."""
    operand, stream = products.activation(nodes[0]), start.view
    if operand.numel() <= stream.index.numel() or start.stream.prefix or not start.has_grid:
        return None
    scope = Scope(operand_values(nodes), min(value.order for value in stream.values))
    cuts = [cut for cut in scope.cuts(stream.values, no_product) if cut.numel() == operand.numel()]
    if not cuts:
        return None
    tokens = stream.at(cuts[-1])
    if not tokens.is_complete:
        return None
    labels = TensorView.whole(cuts[-1]).labels(between(cuts[-1:], [operand]))
    side = products.operands(nodes[0]).index(operand)
    rows = products.rows(nodes[0], side, labels_of(operand, labels)).flatten(0, 1) - 1
    padding = rows[~torch.isin(rows, tokens.index).any(1)]
    if len(padding) + stream.shape[0] != len(rows) or rows.shape[1] != stream.shape[1]:
        return None
    return TensorView(tokens.values, torch.cat([tokens.index, padding]))


def _check_no_step_before(region: Region, reading: Reading, stream: TensorView) -> None:
    """Refuse a step that the whole stream takes before the fork: it is a part of its own, unless it is a known slip."""
    fork = region.fork
    if fork is None or fork.order <= region.start.order or not computing(between(stream.values, [fork])):
        return
    step = Segment(stream, stream.at(fork))
    if step.end.is_complete:
        is_read_as_it_is = not computing(between([fork], operand_values(region.products(1))))
        if is_identity(step) or (is_read_as_it_is and fit_norm(reading, step)):
            return
        x = noise(stream.shape)
        is_scaling = same(step(x), x * step(x * 0 + 1)[:1])
        if region.blocks_before and step.is_pointwise and (is_scaling or fit_activation(step, stream.shape)):
            return
    raise Unrecognised("a step that the whole stream takes, and that is no known part", step.location)


def _find_norms(
    reading: Reading, before: Segment, branch: ReadBranch, join: ResidualSum
) -> tuple[Placement, dict[str, NormFit]]:
    """Find where a branch has its norms, and return them by the names of their modules."""
    scope = reading.spine.scope
    inside = [cut for cut in scope.cuts(branch.gives.values, no_product) if join.node and cut.order < join.node.order]
    closing = leading_norm(reading, branch.gives, inside)
    if not is_identity(before):
        fit = fit_norm(reading, before)
        fits = {"norm": fit} if fit else _two_norms(reading, before)
        if not fits:
            place = faults.NormPlace.BEFORE_ATTENTION if branch.name == "attn" else faults.NormPlace.BEFORE_MLP
            raise not_a_norm(reading, before, place)
        if closing:
            fits["closing_norm"] = closing
        return "pre", fits
    if closing:
        return "res-post", {"norm": closing}
    fit = leading_norm(reading, join.stream, scope.cuts(join.stream.values, no_product))
    return ("post", {"norm": fit}) if fit else ("pre", {})


def _two_norms(reading: Reading, before: Segment) -> dict[str, NormFit]:
    scope = Scope(before.end.values, min(value.order for value in before.start.values))
    for cut in scope.cuts(before.start.values, no_product):
        middle = before.start.at(cut)
        first = fit_norm(reading, Segment(before.start, middle)) if middle.is_complete else None
        second = fit_norm(reading, Segment(middle, before.end)) if first else None
        if first and second:
            return {"norm": first, "second_norm": second}
    return {}


def _with_late_bias(reading: Reading, path: str, branch: ReadBranch, bias: Source, is_plain: bool) -> ReadBranch:
    """Give the branch's last layer the bias that the model adds only after the sum."""
    layer = f"{path}{branch.name}.{branch.last}"
    if not (is_plain and branch.last) or f"{layer}.bias" in reading.sources:
        raise Unrecognised("a constant that is added to the stream", reading.sites.get(f"{path}{branch.name}_residual"))
    reading.assign(layer, None, bias=bias)
    if isinstance(branch.body, AttentionSpec):
        return replace(branch, body=replace(branch.body, projection_bias=True))
    return replace(branch, body=branch.body and replace(branch.body, second_bias=True))


def _replaced_at(before: Segment, branch: ReadBranch) -> Location | None:
    """Find the line that calls a branch. It stands in for a missing sum, which has no operator."""
    last = branch.gives.values[0].node
    return common_caller((before.path or branch.first.nodes)[0], last) if last else None


def _different_inputs(reading: Reading, inputs: Sequence[Segment], first: Linear, kind: str) -> Unrecognised:
    """Explain why the products of a branch's first layer read different tensors."""
    changing = [segment for segment in inputs if not is_identity(segment)]
    if kind == ATTENTION and len(changing) < len(inputs) and all(fit_norm(reading, segment) for segment in changing):
        return Faulty(faults.PartlyNormalised(first.location))
    return Unrecognised("branches side by side, each with an input of its own", first.location)


def _misread(start: StreamView, misaligned: Misaligned, kind: str) -> Unrecognised:
    """Explain why the rows that a branch's first layer reads are not the tokens of the stream."""
    stream, operand, location = start.view, misaligned.operand, misaligned.location
    count, arrived = stream.shape[0], int((stream.at(operand).index >= 0).any(1).sum())
    path = between(stream.values, [operand])
    if any(value.varying and not value.is_floating_point() for node in path for value in node.inputs):
        return Unrecognised("tokens that are dropped or merged between blocks", location)
    is_same_size = arrived == count and operand.numel() == stream.index.numel()
    if kind == ATTENTION and misaligned.how is Misalignment.PARTIAL:
        return Faulty(faults.MiswiredHeads(location, faults.Heads.SLICED_INPUT))
    short = next((node for node in path if node.output.numel() < stream.index.numel()), None)
    if start.has_prefix and start.stream.prefix < arrived < count and short and operand.numel() < stream.index.numel():
        return Faulty(faults.MisreadStream(short.location, arrived, count, misaligned.how))
    if start.has_prefix and is_same_size and misaligned.how is Misalignment.SCRAMBLED:
        location = scrambled_at(stream, operand) or location
        return Faulty(faults.MisreadStream(location, arrived, count, misaligned.how))
    if arrived == count and operand.numel() > stream.index.numel():
        growing = next(node for node in path if node.output.numel() > stream.index.numel())
        return Unrecognised("tokens that are padded or joined by others", growing.location)
    if short and arrived < count:
        return Unrecognised("tokens that are picked out, or replaced by others", short.location)
    return Unrecognised(f"a layer between blocks that reads {misaligned.how}", location)
