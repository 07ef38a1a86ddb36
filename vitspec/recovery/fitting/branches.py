"""What attention and the MLP share: the way from the stream into a branch, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vitspec.recovery.fitting.activations import fit_activation
from vitspec.recovery.fitting.linear import PARTIAL, SCRAMBLED, Linear, Misaligned, linear_after, operand_values
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, leading_norm, not_a_norm
from vitspec.recovery.fitting.residual import Join, find_join, fit_residual
from vitspec.recovery.measurements import BranchNorm, BranchSum, Norm
from vitspec.recovery.part import ATTENTION, MLP, Part, StreamView
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.region import Region
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView, noise, same, scrambled_at
from vitspec.reference.parts import AttentionSpec, BranchSpec, MlpSpec, Placement, ResidualSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import between, common_caller, computing, no_product


@dataclass(frozen=True, eq=False)
class Branch:
    name: Literal["attn", "mlp"]
    body: AttentionSpec | MlpSpec | None  # None if it could not be read
    first: Linear
    gives: TensorView
    last: str | None  # the name of its last linear layer
    location: Location | None

    @property
    def words(self) -> str:
        return "attention" if self.name == "attn" else "MLP"


def open_branch(region: Region, reading: Reading, clause: str) -> Linear:
    """The branch's first linear layer. One that misreads the tokens breaks `clause`."""
    start, nodes = region.stream, region.products(1)
    assert start is not None
    operands = operand_values(nodes)
    if any(value.random for value in operands) and not region.start.random:
        chosen = next(node for node in between(start.view.values, operands) if node.output.random)
        raise Unrecognised("random choices in eval mode, as in token masking", chosen.location)
    _check_no_step_before(region, reading, start.view)
    if spatial := next(filter(products.is_spatial, nodes), None):
        raise Unrecognised("a branch that begins with a convolution over several tokens", spatial.location)
    try:
        first = linear_after(start.view, nodes, region.spine.scope)
    except Misaligned as misaligned:
        raise _misread(start, misaligned, clause) from misaligned
    if len(operands) > 1:
        inputs = [Segment(start.view, start.view.at(value)) for value in operands]
        whole = [one.end.read() for one in inputs if one.end.is_complete]
        if any(not (other == whole[0]).all() for other in whole[1:]):
            raise _different_inputs(reading, inputs, first, clause)
    return first


def close_branch(region: Region, reading: Reading, block: str, branch: Branch) -> Part:
    """Read the norm and the sum around a branch. Beside an unread part, nothing is said to be missing."""
    assert region.stream is not None
    stream, scope, role = region.stream.view, region.spine.scope, f"{block}.{branch.name}_residual"
    if branch.gives.shape != stream.shape:
        raise Unrecognised(f"an {branch.words} that changes the width of the stream", branch.gives.location)
    join = find_join(branch.gives, scope)
    if join.node is None and not region.spine.is_cut(branch.gives.values[0].level):
        raise Unrecognised(f"further layers between the {branch.words} and the stream", branch.gives.location)
    before, end, residual = Segment(stream, branch.first.reads), join.stream, None
    with reading.attempt(BranchNorm, Norm):
        placement, fit = _find_norm(reading, before, branch, join)
        if fit or region.follows_part:
            location = fit.location if fit else join.location or branch.location
            reading.measure(BranchNorm(location, branch.words, placement if fit else None))
        residual = ResidualSpec(fit.assign(reading, f"{role}.norm") if fit else None, placement)
        end = fit.gives if fit and placement == "post" else end
        branch = replace(branch, gives=fit.gives) if fit and placement == "res-post" else branch
    with reading.attempt(BranchSum):
        total = fit_residual(reading, stream, before.end, branch.gives, join)
        location = join.location or _replaced_at(before, branch)
        if join.node or region.follows_part:
            norm_line = common_caller(join.node, before.arithmetic[0]) if join.node and total.from_normed else None
            reading.measure(
                BranchSum(location, branch.words, total.skip_weight, total.branch_weight, norm_line, total.from_normed)
            )
        reading.assign(role, location)
        reading.assign(f"{role}.scale", location, weight=total.layer_scale)
        if total.late_bias:
            is_plain = residual is not None and residual.placement != "res-post" and not total.layer_scale
            branch = _with_late_bias(reading, block, branch, total.late_bias * (1 / total.branch_weight), is_plain)
        if residual:
            placement = "shared" if total.from_normed else residual.placement
            weights = total.skip_weight, total.branch_weight
            residual = ResidualSpec(residual.norm, placement, total.layer_scale is not None, *weights)
    is_attention = branch.name == "attn"
    reading.stages[f"{block}.attended" if is_attention else f"{block}.output"] = end
    spec = BranchSpec(branch.name, branch.body, residual) if branch.body and residual else None
    name, kind = f"{block}.{branch.name}", ATTENTION if is_attention else MLP
    return replace(region.part(reading, name, kind, spec, end, branch.location), role=block)


def _check_no_step_before(region: Region, reading: Reading, stream: TensorView) -> None:
    """A step that the whole stream takes before the fork is a part of its own, unless it is a known slip."""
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


def _find_norm(reading: Reading, before: Segment, branch: Branch, join: Join) -> tuple[Placement, NormFit | None]:
    if not is_identity(before):
        if fit := fit_norm(reading, before):
            return "pre", fit
        raise not_a_norm(reading, before, f"before the {branch.words}")
    scope = reading.spine.scope
    inside = (cut for cut in scope.cuts(branch.gives.values, no_product) if join.node and cut.order < join.node.order)
    if fit := leading_norm(reading, branch.gives, inside):
        return "res-post", fit
    fit = leading_norm(reading, join.stream, scope.cuts(join.stream.values, no_product))
    return "post" if fit else "pre", fit


def _with_late_bias(reading: Reading, block: str, branch: Branch, bias: Source, is_plain: bool) -> Branch:
    """The bias of the branch's last layer may be added after the sum."""
    layer = f"{block}.{branch.name}.{branch.last}"
    if not (is_plain and branch.last) or f"{layer}.bias" in reading.sources:
        raise Unrecognised(
            "a constant that is added to the stream", reading.sites.get(f"{block}.{branch.name}_residual")
        )
    reading.assign(layer, None, bias=bias)
    if isinstance(branch.body, AttentionSpec):
        return replace(branch, body=replace(branch.body, projection_bias=True))
    return replace(branch, body=branch.body and replace(branch.body, second_bias=True))


def _replaced_at(before: Segment, branch: Branch) -> Location | None:
    """A missing sum has no operator, so show the line that calls the branch."""
    last = branch.gives.values[0].node
    return common_caller((before.path or branch.first.nodes)[0], last) if last else None


def _different_inputs(reading: Reading, inputs: Sequence[Segment], first: Linear, clause: str) -> Unrecognised:
    bare = [is_identity(one) for one in inputs]
    if (
        clause == "structure.heads"
        and any(bare)
        and all(plain or fit_norm(reading, one) for plain, one in zip(bare, inputs, strict=True))
    ):
        seen = "Some projections of this branch read the normalised stream, and others the raw one."
        return Violation("structure.norm", seen, "Give the same normalised tokens to q, k and v.", first.location)
    return Unrecognised("branches side by side, each with an input of its own", first.location)


def _misread(start: StreamView, misaligned: Misaligned, clause: str) -> Unrecognised:
    stream, operand, location = start.view, misaligned.operand, misaligned.location
    count, arrived = stream.shape[0], int((stream.at(operand).index >= 0).any(1).sum())
    path = between(stream.values, [operand])
    if any(value.varying and not value.tensor.is_floating_point() for node in path for value in node.inputs):
        return Unrecognised("tokens that are dropped or merged between blocks", location)
    is_same_size = arrived == count and operand.tensor.numel() == stream.index.numel()
    if clause == "structure.heads" and misaligned.how == PARTIAL:
        seen = "Each head projects only its own slice of the token."
        return Violation(clause, seen, "q, k and v are projections of the whole token; split afterwards.", location)
    short = next((node for node in path if node.output.tensor.numel() < stream.index.numel()), None)
    if (
        start.has_prefix
        and start.stream.prefix < arrived < count
        and short
        and operand.tensor.numel() < stream.index.numel()
    ):
        seen = f"Only {arrived} of the {count} tokens enter this branch."
        return Violation("shape.stages", seen, "Every block takes and gives [B, T, D].", short.location)
    if start.has_prefix and is_same_size and misaligned.how == SCRAMBLED:
        seen = f"A linear layer of this branch reads {misaligned.how}."
        return Violation(
            "shape.stages", seen, "Keep tokens and features apart.", scrambled_at(stream, operand) or location
        )
    if arrived == count and operand.tensor.numel() > stream.index.numel():
        growing = next(node for node in path if node.output.tensor.numel() > stream.index.numel())
        return Unrecognised("tokens that are padded, as for windows, or joined by others", growing.location)
    if short and arrived < count:
        return Unrecognised("tokens that are picked out, or replaced by others", short.location)
    return Unrecognised(f"a layer between blocks that reads {misaligned.how}", location)
