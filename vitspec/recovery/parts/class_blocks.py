"""Blocks in which the class token alone attends: CaiT's, and a last block that computes only what is read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.attention import AttentionLayers, Inputs
from vitspec.recovery.fitting.branches import ReadBranch, close_branch, with_norms, with_sum
from vitspec.recovery.fitting.linear import Linear, linear_after
from vitspec.recovery.fitting.mlp import read_mlp
from vitspec.recovery.fitting.norms import NormFit, fit_norm, is_identity, leading_norm
from vitspec.recovery.fitting.residual import ResidualSum, find_join, joining_node
from vitspec.recovery.fitting.scaling import without_final_scaling
from vitspec.recovery.measurements import BranchSum
from vitspec.recovery.part import ATTENTION, Part, StreamView
from vitspec.recovery.parts.attention import read_body
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import AttentionSpec, ClassBlockSpec, ClassBlocksSpec, MlpSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, no_product

KIND = ATTENTION
ROLE = "class_blocks"
_AFTER_MIXES = 3  # levels of a block behind its weighted values: a projection, and the two layers of the MLP


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, start, level = region.spine, region.stream, region.start.level
    if start is None or not region.follows_part:
        return None
    count = _few_queries(spine, level)
    if not count:
        return None
    joined = _joined_token(region, start)
    is_last = not _is_class_block(spine, _end_level(spine, level)) and not _is_read_later(spine, start, level, count)
    if joined is None and count <= start.stream.prefix and is_last:
        return _last_block(region, reading, start, count)
    if count > 1 or (joined is None) != (start.stream.prefix == 1) or (joined and start.stream.prefix):
        return None
    token, patches = joined or start.view[:1], start.view[start.stream.prefix :]
    blocks: list[ClassBlockSpec | None] = []
    stream = replace(start, stream=replace(start.stream, prefix=1))
    if joined:
        reading.assign(ROLE, joined.location, token=expand(joined.values[0], joined.index[0]))
    norm = _norm_of_stream(reading, patches, level) if joined else None
    if norm:
        norm.assign(reading, f"{ROLE}.norm")
        patches = norm.gives
    while _is_class_block(spine, level):
        token, patches, block_spec = _block(reading, f"{ROLE}.blocks.{len(blocks)}", stream, token, patches, level)
        blocks.append(block_spec)
        level = _end_level(spine, level)
    cut = next((cut for cut in spine.cuts if cut.order >= token.values[0].order), None)
    end = _with(token, patches).at(cut) if cut else token
    if not end.is_complete:
        end = end[:1]
    if not end.is_complete or level < spine.attentions[-1]:
        raise Unrecognised("class-attention blocks that other blocks follow", token.location)
    found = [block for block in blocks if block]
    spec = None
    if len(found) == len(blocks):
        spec = ClassBlocksSpec(tuple(found), joined is not None, norm.spec if norm else None)
    part = region.part(reading, ROLE, KIND, spec, end, spine.products(region.start.level + 2)[0].location)
    reading.stages.clear()  # the part is compared as a whole
    return replace(part, end=stream.at(end), has_mlp=True)


def _last_block(region: Region, reading: Reading, start: StreamView, count: int) -> Part:
    """Read a plain attention of which the model computes the first rows. The others repeat the last one's bias."""
    block = f"blocks.{region.blocks_before}"
    branch = _attention(reading, f"{block}.", start, start.view[:count], region.start.level, start.view)
    role = f"{block}.attn.logit_bias"
    bias = reading.sources.get(role)
    if bias:
        rows = torch.arange(start.stream.tokens).clamp(max=count - 1)
        reading.sources[role] = bias.map(lambda table: table[:, rows])
    return close_branch(region, reading, block, branch)


def _mixed_level(spine: Spine, level: int) -> int | None:
    """Find where the attention that begins at `level` weighs its values. Talking heads lie before that."""
    if level + 3 in spine.attentions:
        return level + 3
    if spine.as_released:
        return None
    return next((mixed for mixed in spine.attentions if spine.scores_of(mixed) == level + 2), None)


def _end_level(spine: Spine, level: int) -> int:
    """Return the level at which the block that begins at `level` ends."""
    mixed = _mixed_level(spine, level)
    assert mixed is not None
    return mixed + _AFTER_MIXES


def _is_class_block(spine: Spine, level: int) -> bool:
    return _few_queries(spine, level) == 1


def _few_queries(spine: Spine, level: int) -> int:
    """Count the tokens that a block has as queries and in its MLP, if they are fewer than its keys. Else return 0."""
    mixed = _mixed_level(spine, level)
    if mixed is None:
        return 0
    nodes = [spine.products(later) for later in range(level + 1, mixed + _AFTER_MIXES + 1)]
    if not all(nodes) or not all(map(is_bilinear, (*nodes[1], *spine.products(mixed)))):
        return 0
    rows = [products.rows_shape(nodes[1][0], side)[1] for side in (0, 1)]
    later = [node for some in nodes[-_AFTER_MIXES:] for node in some]
    takes_them = all(
        products.is_linear(node) and products.activation(node).numel() == min(rows) * products.row_width(node)
        for node in later
    )
    return min(rows) if min(rows) < max(rows) and takes_them else 0


def _joined_token(region: Region, start: StreamView) -> TensorView | None:
    """Find a learned token that is joined to the stream here, and that a later sum adds to, alone or among all."""
    scope = region.spine.scope
    added: set[Value] = set()  # as opposed to what a norm has made of the token
    for node in scope.nodes:
        if node.name == "add" and node.output.level > region.start.level + 3:
            added.update(node.inputs)
    for node in scope.downstream(start.view.values, lambda node: node.kind is Kind.MOVE):
        if node.kind is not Kind.MOVE:
            continue
        for value in node.inputs:
            if value.learned and not value.varying and value.numel() == start.stream.width and value in added:
                return TensorView((value,), element_numbers(value).view(1, -1))
    if region.spine.as_released:
        return None
    for node in scope.downstream(start.view.values, no_product):
        for value in node.inputs:
            if node.kind is Kind.MOVE and value.learned and not value.varying and value.numel() == start.stream.width:
                return TensorView((value,), element_numbers(value).view(1, -1))
    return None


def _norm_of_stream(reading: Reading, patches: TensorView, level: int) -> NormFit | None:
    """Find a norm that the patches take once for all blocks. Before a single block, it is that block's own."""
    spine = reading.spine
    cuts = [cut for cut in spine.scope.cuts(patches.values, no_product) if cut.numel() == patches.index.numel()]
    is_read_again = _is_class_block(spine, _end_level(spine, level)) or any(
        cut.numel() > patches.index.numel() and cut.level > level for cut in spine.cuts
    )
    return leading_norm(reading, patches, cuts) if is_read_again and not spine.as_released else None


def _is_read_later(spine: Spine, start: StreamView, level: int, count: int) -> bool:
    """Tell whether the patches go past the block."""
    cut = next((cut for cut in spine.cuts if cut.level > level), spine.main)
    return cut.numel() > count * start.stream.width


def _with(token: TensorView, patches: TensorView) -> TensorView:
    if token.values == patches.values:
        return TensorView(token.values, torch.cat([token.index, patches.index]))
    shift = sum(value.numel() for value in token.values)
    return TensorView((*token.values, *patches.values), torch.cat([token.index, patches.index + shift]))


def _attention(
    reading: Reading, path: str, start: StreamView, token: TensorView, level: int, keys: TensorView
) -> ReadBranch:
    """Read attention from `token` to `keys`. The branch's `first` reads each token of `start`, as its norm does."""
    spine = reading.spine
    mixed = _end_level(spine, level) - _AFTER_MIXES
    first, scores, mixes, after = (spine.products(later) for later in (level + 1, level + 2, mixed, mixed + 1))
    mixings = [spine.products(later) for later in range(level + 3, mixed)]
    count = token.shape[0]
    single = [node for node in first if products.activation(node).numel() == token.index.numel()]
    context = linear_after(keys, [node for node in first if node not in single], spine.scope)
    queries = linear_after(token, single, spine.scope) if single else _first_rows(context, count)
    reads = context.reads if keys.shape == start.view.shape else _with(queries.reads, context.reads)
    if not torch.equal(queries.reads.read(), reads[:count].read()):
        raise Unrecognised("a class token whose query has a norm of its own", queries.location)
    layers = AttentionLayers(first, scores, mixes, after, mixings=mixings)
    branch = read_body(reading, f"{path}attn", Inputs(queries, context, start, count), layers)
    body = branch.body
    if isinstance(body, AttentionSpec) and (body.masked or (body.relative_bias and path.startswith(ROLE))):
        raise Unrecognised("a bias or a mask on the logits of the class token alone", scores[0].location)
    if isinstance(body, AttentionSpec) and body.value_residual:
        raise Unrecognised("value residuals in an attention that is not a plain one", _blend_line(spine, mixes))
    return replace(branch, first=replace(context, reads=reads))


def _blend_line(spine: Spine, mixes: Sequence[Node]) -> Location | None:
    """Find the line at which the values of these products are blended with the first block's."""
    blends = [node for node in spine.blends if node.order < mixes[0].order]
    return max(blends, key=lambda node: node.order).location


def _first_rows(layer: Linear, count: int) -> Linear:
    return replace(layer, reads=layer.reads[:count], gives=layer.gives[:count], order=torch.arange(count))


def _block(
    reading: Reading, role: str, stream: StreamView, token: TensorView, patches: TensorView, level: int
) -> tuple[TensorView, TensorView, ClassBlockSpec | None]:
    """Read one class-attention block. Return the token and the patches after it, and its spec if all of it was read."""
    spine, start, end_level = reading.spine, stream.at(_with(token, patches)), _end_level(reading.spine, level)
    only_patches = not spine.as_released and _count_keys(spine, level) == patches.shape[0]
    attention = _attention(reading, f"{role}.", start, token, level, patches if only_patches else start.view)
    of_token, of_patches = _norms_apart(reading, start.view, attention.first.reads)
    is_alone = of_token is not None and not (of_patches and _is_one_norm(of_token, of_patches))
    patch_norm = of_patches.assign(reading, f"{role}.patch_norm") if is_alone and of_patches else None
    attention, token, first_sum = _closed(reading, role, attention, token if of_token else start.view, token)
    first = linear_after(token, spine.products(end_level - 1), spine.scope)
    body, second = read_mlp(reading, f"{role}.mlp", first, spine.products(end_level), spine.scope)
    mlp = ReadBranch("mlp", body, first, second.gives, "fc2", second.location)
    mlp, token, second_sum = _closed(reading, role, mlp, token, token)

    after = patches
    for total in (first_sum, second_sum):
        if total is not None and total.output.numel() == start.view.index.numel():
            after = patches.at(total.output)
    if not after.is_complete:
        raise Unrecognised("a class-attention block that replaces the patches", after.location)
    if not (isinstance(attention.body, AttentionSpec) and isinstance(mlp.body, MlpSpec) and attention.residual):
        return token, after, None
    spec = ClassBlockSpec(attention.body, attention.residual, mlp.body, mlp.residual)
    spec = replace(spec, norms_token_alone=is_alone, patch_norm=patch_norm, patches_are_only_keys=only_patches)
    if after is not patches and not reading.problems:
        spec = _with_patch_steps(reading, role, spec, start, Segment(start.view, after))
    return token, after, spec


def _count_keys(spine: Spine, level: int) -> int:
    return max(products.rows_shape(spine.products(level + 2)[0], side)[1] for side in (0, 1))


def _norms_apart(reading: Reading, tokens: TensorView, reads: TensorView) -> tuple[NormFit | None, NormFit | None]:
    """Return the norm that the class token takes by itself, and that of the patches if they have one.

    There is neither if one norm takes all the tokens at once, or if the patches take some other step.
    """
    if reading.spine.as_released or fit_norm(reading, Segment(tokens, reads)):
        return None, None
    of_token, to_patches = fit_norm(reading, Segment(tokens[:1], reads[:1])), Segment(tokens[1:], reads[1:])
    of_patches = fit_norm(reading, to_patches)
    return (of_token, of_patches) if of_token and (of_patches or is_identity(to_patches)) else (None, None)


def _is_one_norm(first: NormFit, second: NormFit) -> bool:
    """Tell whether two fits are calls of the same norm."""
    pairs = (first.gain, second.gain), (first.bias, second.bias)
    return first.spec == second.spec and all(ours.is_like(theirs) for ours, theirs in pairs if ours and theirs)


def _with_patch_steps(
    reading: Reading, role: str, spec: ClassBlockSpec, start: StreamView, to_patches: Segment
) -> ClassBlockSpec:
    """Find what a block whose sums run over all the tokens does to the patches, by comparing it with the reference."""
    x = noise(start.view.shape)
    actual = to_patches(x)
    for adds, norms, doubles in product((False, True), repeat=3):
        found = replace(spec, adds_normed_patches=adds, second_norm_on_patches=norms, doubles_patches=doubles)
        if same(build_part(found, start.stream, role, reading.sources, reading.weights)(x[None])[0, 1:], actual):
            break
    else:
        raise Unrecognised(
            "a class-attention block that changes the patches in an unknown way", to_patches.end.location
        )
    if not (found.doubles_patches and found.mlp_residual and found.mlp_residual.placement == "shared"):
        return found
    # Here the norm is a step of the stream, to which the patches are added again too. It is no misplaced skip.
    total = reading.measured(BranchSum)[-1]
    reading.measurements = [kept for kept in reading.measurements if kept is not total]
    reading.measure(BranchSum(total.location, "MLP", total.skip_weight, total.branch_weight, None, False))
    return replace(found, mlp_residual=replace(found.mlp_residual, placement="pre"), skips_from_norm=True)


def _closed(
    reading: Reading, role: str, branch: ReadBranch, read: TensorView, token: TensorView
) -> tuple[ReadBranch, TensorView, Node | None]:
    """Read the norm and the sum around a branch. Return it with them, the token after it, and the sum's operator."""
    scope = reading.spine.scope
    node = joining_node(branch.gives, scope, token.values)
    if node is not None and node.output.numel() > token.index.numel() and not reading.spine.as_released:
        join = ResidualSum(branch.gives.at(node.output), node, node.location)  # a sum over all the tokens
    else:
        join = find_join(branch.gives, scope, token.values)
        has_bias = f"{role}.{branch.name}.{branch.last}.bias" in reading.sources
        join = without_final_scaling([reading], token, branch.gives, join, has_bias)
    is_added = join.node is not None or _has_other_sum(reading, token.values)
    if branch.gives.shape != token.shape or not is_added or not join.stream.is_complete:
        raise Unrecognised("attention from one token, which is not added to that token", branch.location)
    branch, end = with_norms(reading, f"{role}.", read, branch, join, is_sure=True)
    return with_sum(reading, f"{role}.", token, branch, join, is_sure=True), end, join.node


def _has_other_sum(reading: Reading, values: Sequence[Value]) -> bool:
    """Tell whether the token takes some skip connection, so that these are meant as blocks and not as a pooling."""
    for node in between(values, [reading.spine.main]):
        levels = {value.level for value in node.inputs if value.varying}
        if node.name == "add" and len(levels) > 1:
            return True
    return False
