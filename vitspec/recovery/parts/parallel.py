"""Attentions and MLPs that read one stream side by side, and are all added to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch

from vitspec.recovery import faults
from vitspec.recovery.fitting.attention import AttentionLayers, read_attention
from vitspec.recovery.fitting.branches import ReadBranch, open_branch, with_norms, with_sum
from vitspec.recovery.fitting.linear import Linear, linear_after
from vitspec.recovery.fitting.mlp import hidden_features, read_mlp
from vitspec.recovery.fitting.norms import is_identity
from vitspec.recovery.fitting.residual import ResidualSum
from vitspec.recovery.part import ATTENTION, MLP, Part
from vitspec.recovery.parts.attention import has_room_for_softmax, open_attention, read_body
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import BranchSpec, ParallelSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, feeding

KIND = ATTENTION


@dataclass(frozen=True, eq=False)
class _Strand:
    """The products of one branch: an attention's, or else an MLP's first layer."""

    last: Node
    attention: AttentionLayers | None
    first: Sequence[Node]


def recognise(region: Region, reading: Reading) -> Part | None:
    start, spine = region.stream, region.spine
    if start is None or region.fork is None or not (region.follows_part or region.start is region.fork):
        return None
    end = next((cut for cut in spine.cuts if cut.level > region.start.level), None)
    strands = _strands(region, end) if end else []
    attends = any(strand.attention for strand in strands)
    if end is None or end.node is None or len(strands) < 2 or not (attends or region.ends_attention):
        return None
    block = f"blocks.{region.blocks_before - (not attends)}"
    paths = _paths(region, block, strands)
    branches = _bodies(region, reading, [f"{block}.{path}" for path in paths], strands)
    _check_distinct(
        reading, [f"{block}.{path}{branch.name}" for path, branch in zip(paths, branches, strict=True)], end
    )
    total = start.view.at(end)
    if not total.is_complete:
        raise Unrecognised("branches side by side that are not added to the stream", end.location)
    join = ResidualSum(total, end.node, end.location)
    branches = [
        with_norms(reading, f"{block}.{path}", start.view, branch, join, region.follows_part)[0]
        for path, branch in zip(paths, branches, strict=True)
    ]
    for number, (path, branch) in enumerate(zip(paths, branches, strict=True)):
        others = [other.gives for other in branches if other.gives.values != branch.gives.values]
        branches[number] = with_sum(reading, f"{block}.{path}", start.view, branch, join, True, others)
    if reading.taps:
        raise Unrecognised("value residuals in branches side by side", end.location)
    found = [branch.spec for branch in branches if branch.spec]
    if any(spec.residual.placement in ("post", "shared") or spec.residual.skip_weight != 1 for spec in found):
        reading.give_up(
            Unrecognised("branches side by side, whose sum does not keep the stream as it is", end.location)
        )
    if _has_adapter(region, end, found):
        raise Unrecognised("a further branch beside a block's own, as an adapter is", end.location)
    has_mlp = any(branch.name == "mlp" for branch in branches)
    reading.stages[f"{block}.output" if has_mlp else f"{block}.attended"] = total
    name, kind = (f"{block}.attn", ATTENTION) if attends else (f"{block}.mlp", MLP)
    spec = ParallelSpec(tuple(found), paths) if len(found) == len(branches) else None
    return replace(
        region.part(reading, name, kind, spec, total, branches[0].location), role=block, has_mlp=has_mlp and attends
    )


def _has_adapter(region: Region, end: Value, branches: Sequence[BranchSpec]) -> bool:
    """Tell whether a branch is an adapter: a second MLP, which is held to a block's rules only if it keeps them all."""
    mlps, spine = [branch.residual for branch in branches if branch.name == "mlp"], region.spine
    if len(mlps) < len(branches):
        two_layers = spine.is_linear(end.level + 1) and spine.is_linear(end.level + 2)
        own_mlp_follows = end.level in spine.forks and two_layers and not spine.is_cut(end.level + 1)
        return bool(mlps) and own_mlp_follows
    return any(residual.norm is None or residual.branch_weight != 1 for residual in mlps)


def _strands(region: Region, end: Value) -> list[_Strand]:
    """List the branches that are added up in `end`, the attentions first.

    The list is empty unless each of the last layers ends an attention, an MLP, or one of each.
    """
    level, found = region.start.level, []
    for last in feeding(end):
        if last.output.level <= level:
            continue
        inputs = feeding(products.activation(last)) if products.is_linear(last) else []
        mixes = [node for node in inputs if is_bilinear(node)]
        first = [node for node in inputs if node.output.level == level + 1 and products.is_linear(node)]
        if not inputs or len(mixes) + len(first) < len(inputs):
            return []
        if mixes:
            layers = _attention_layers(region, mixes, last)
            if layers is None:
                return []
            found.append(_Strand(last, layers, layers.first))
        if first:
            found.append(_Strand(last, None, first))
    return sorted(found, key=lambda strand: strand.attention is None)


def _attention_layers(region: Region, mixes: Sequence[Node], last: Node) -> AttentionLayers | None:
    """Sort the products between the stream and `mixes` by their level. Return None if they make no attention."""
    level = region.start.level
    by_level: dict[int, list[Node]] = {ahead: [] for ahead in (1, 2, 3, 4)}
    for node in between([region.start], [mix.output for mix in mixes]):
        if node.kind is Kind.PRODUCT and node.output.level - level in by_level:
            by_level[node.output.level - level].append(node)
    span = mixes[0].output.level - level
    scores = [node for node in by_level[2] if is_bilinear(node)]
    if span not in (3, 4, 5) or not scores:
        return None
    terms = [node for node in by_level[2] if node not in scores]
    layers = AttentionLayers(
        by_level[1], scores, mixes, [last], terms, mixings=[by_level[ahead] for ahead in range(3, span)]
    )
    return layers if has_room_for_softmax(layers) else None


def _paths(region: Region, block: str, strands: Sequence[_Strand]) -> tuple[str, ...]:
    """Give each branch its path in the block. The first of each kind is the block's own, and the rest are numbered."""
    number = 0
    for part in region.parts:
        if part.role == block:
            number += sum(".beside." in name for name, _ in part.branches)
    paths, kinds = [], set()
    for strand in strands:
        is_mlp = strand.attention is None
        if is_mlp in kinds:
            paths.append(f"beside.{number}.")
            number += 1
        else:
            paths.append("")
        kinds.add(is_mlp)
    return tuple(paths)


def _bodies(region: Region, reading: Reading, paths: Sequence[str], strands: Sequence[_Strand]) -> list[ReadBranch]:
    if len(strands) == 2 and strands[0].last is strands[1].last:
        return _with_one_projection(region, reading, paths[0], *strands)
    if len({strand.last for strand in strands}) < len(strands):
        raise Unrecognised("several branches that end in one linear layer", strands[0].last.location)
    branches = []
    for path, strand in zip(paths, strands, strict=True):
        if strand.attention:
            inputs = open_attention(region, reading, strand.attention)
            branches.append(read_body(reading, f"{path}attn", inputs, strand.attention))
        else:
            first = open_branch(region, reading, MLP, strand.first)
            spec, second = read_mlp(reading, f"{path}mlp", first, [strand.last], region.spine.scope)
            branches.append(ReadBranch("mlp", spec, first, second.gives, "fc2", second.location))
    return branches


def _with_one_projection(
    region: Region, reading: Reading, path: str, attends: _Strand, mlp: _Strand
) -> list[ReadBranch]:
    """Read an attention and an MLP that one layer ends, on their joined features. Its bias is the attention's."""
    assert attends.attention is not None
    scope, inputs = region.spine.scope, open_attention(region, reading, attends.attention)
    heads, merged = read_attention(reading, f"{path}attn", inputs, attends.attention)
    first = open_branch(region, reading, MLP, mlp.first)
    operand = products.activation(mlp.last)
    hidden, attended = hidden_features(first.gives, [mlp.last]).at(operand), merged.at(operand)
    if heads.windows or not attended.is_complete or not is_identity(Segment(merged, attended)):
        raise Unrecognised("heads that are changed before they are joined to the MLP's features", mlp.last.location)
    both = linear_after(TensorView((operand,), torch.cat([attended.index, hidden.index], 1)), [mlp.last], scope)

    def share(columns: slice) -> Linear:
        return replace(both, reads=both.reads[:, columns], weight=both.weight.map(lambda index: index[:, columns]))

    heads = replace(heads, projection_bias=share(slice(merged.shape[1])).assign(reading, f"{path}attn.proj"))
    second = replace(share(slice(merged.shape[1], None)), bias=replace(both.bias, pieces=(), fixed=None))
    spec, _ = read_mlp(reading, f"{path}mlp", first, [mlp.last], scope, second)
    return [
        ReadBranch("attn", heads, inputs.queries, both.gives, None, attends.attention.scores[0].location),
        ReadBranch("mlp", spec, first, both.gives, None, both.location),
    ]


def _check_distinct(reading: Reading, names: Sequence[str], end: Value) -> None:
    """Check that no two of these branches begin with the same weights."""
    firsts = [
        reading.sources.get(f"{name}.query.weight") or reading.sources.get(f"{name}.fc1.weight") for name in names
    ]
    if any(ours.is_like(theirs) for ours, theirs in combinations(filter(None, firsts), 2)):
        raise Faulty(faults.WrongSum(end.location, faults.Sum.BRANCH_TWICE))
