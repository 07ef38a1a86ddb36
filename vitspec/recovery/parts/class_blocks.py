"""Blocks in which the class token alone attends: CaiT's, and a last block that computes only what is read."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from vitspec.recovery.fitting.attention import AttentionLayers, Inputs
from vitspec.recovery.fitting.branches import ReadBranch, close_branch, with_norms, with_sum
from vitspec.recovery.fitting.linear import Linear, linear_after
from vitspec.recovery.fitting.mlp import read_mlp
from vitspec.recovery.fitting.residual import find_join
from vitspec.recovery.part import ATTENTION, Part, StreamView
from vitspec.recovery.parts.attention import read_body
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec, BlockSpec, ClassBlocksSpec, MlpSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between

KIND = ATTENTION
ROLE = "class_blocks"
_LEVELS = 6  # of a block: the projections, two products and a projection, and the two layers of the MLP


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, start, level = region.spine, region.stream, region.start.level
    if start is None or not region.follows_part:
        return None
    count = _few_queries(spine, level)
    if not count:
        return None
    joined = _joined_token(region, start)
    is_last = not _is_class_block(spine, level + _LEVELS) and not _is_read_later(spine, start, level, count)
    if joined is None and count <= start.stream.prefix and is_last:
        return _last_block(region, reading, start, count)
    if count > 1 or (joined is None) != (start.stream.prefix == 1) or (joined and start.stream.prefix):
        return None
    token, patches = joined or start.view[:1], start.view[start.stream.prefix :]
    blocks: list[BlockSpec | None] = []
    stream = replace(start, stream=replace(start.stream, prefix=1))
    if joined:
        reading.assign(ROLE, joined.location, token=expand(joined.values[0], joined.index[0]))
    while _is_class_block(spine, level):
        entering = stream.at(_with(token, patches))
        token, block_spec = _block(reading, f"{ROLE}.blocks.{len(blocks)}", entering, token, level)
        blocks.append(block_spec)
        level += _LEVELS
    cut = next((cut for cut in spine.cuts if cut.order >= token.values[0].order), None)
    end = _with(token, patches).at(cut) if cut else token
    if not end.is_complete:
        end = end[:1]
    if not end.is_complete or level < spine.attentions[-1]:
        raise Unrecognised("class-attention blocks that other blocks follow", token.location)
    found = [block for block in blocks if block]
    spec = ClassBlocksSpec(tuple(found), joined is not None) if len(found) == len(blocks) else None
    part = region.part(reading, ROLE, KIND, spec, end, spine.products(region.start.level + 2)[0].location)
    reading.stages.clear()  # the part is compared as a whole
    return replace(part, end=stream.at(end), has_mlp=True)


def _last_block(region: Region, reading: Reading, start: StreamView, count: int) -> Part:
    """Read a plain attention of which the model computes the first rows. The others repeat the last one's bias."""
    block = f"blocks.{region.blocks_before}"
    branch = _attention(reading, f"{block}.", start, start.view[:count], region.start.level)
    role = f"{block}.attn.logit_bias"
    bias = reading.sources.get(role)
    if bias:
        rows = torch.arange(start.stream.tokens).clamp(max=count - 1)
        reading.sources[role] = bias.map(lambda table: table[:, rows])
    return close_branch(region, reading, block, branch)


def _is_class_block(spine: Spine, level: int) -> bool:
    return _few_queries(spine, level) == 1


def _few_queries(spine: Spine, level: int) -> int:
    """Count the tokens that a block has as queries and in its MLP, if they are fewer than its keys. Else return 0."""
    nodes = [spine.products(level + ahead) for ahead in range(1, _LEVELS + 1)]
    if level + 3 not in spine.attentions or not all(nodes) or not all(map(is_bilinear, (*nodes[1], *nodes[2]))):
        return 0
    rows = [products.rows_shape(nodes[1][0], side)[1] for side in (0, 1)]
    later = [node for some in nodes[3:] for node in some]
    takes_them = all(
        products.is_linear(node) and products.activation(node).numel() == min(rows) * products.row_width(node)
        for node in later
    )
    return min(rows) if min(rows) < max(rows) and takes_them else 0


def _joined_token(region: Region, start: StreamView) -> TensorView | None:
    """Find a learned token that is joined to the stream here, and that a later sum adds to."""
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
    return None


def _is_read_later(spine: Spine, start: StreamView, level: int, count: int) -> bool:
    """Tell whether the patches go past the block."""
    cut = next((cut for cut in spine.cuts if cut.level > level), spine.main)
    return cut.numel() > count * start.stream.width


def _with(token: TensorView, patches: TensorView) -> TensorView:
    if token.values == patches.values:
        return TensorView(token.values, torch.cat([token.index, patches.index]))
    shift = sum(value.numel() for value in token.values)
    return TensorView((*token.values, *patches.values), torch.cat([token.index, patches.index + shift]))


def _attention(reading: Reading, path: str, start: StreamView, token: TensorView, level: int) -> ReadBranch:
    """Read attention from `token` to all. The branch's `first` is the keys' layer, whose norm takes all the tokens."""
    spine = reading.spine
    first, scores, mixes, after = (spine.products(level + ahead) for ahead in (1, 2, 3, 4))
    count = token.shape[0]
    single = [node for node in first if products.activation(node).numel() == token.index.numel()]
    context = linear_after(start.view, [node for node in first if node not in single], spine.scope)
    queries = linear_after(token, single, spine.scope) if single else _first_rows(context, count)
    if not torch.equal(queries.reads.read(), context.reads[:count].read()):
        raise Unrecognised("a class token whose query has a norm of its own", queries.location)
    branch = read_body(
        reading, f"{path}attn", Inputs(queries, context, start, count), AttentionLayers(first, scores, mixes, after)
    )
    body = branch.body
    if isinstance(body, AttentionSpec) and (body.masked or (body.relative_bias and path.startswith(ROLE))):
        raise Unrecognised("a bias or a mask on the logits of the class token alone", scores[0].location)
    if isinstance(body, AttentionSpec) and body.value_residual:
        raise Unrecognised("value residuals in an attention that is not a plain one", _blend_line(spine, mixes))
    return replace(branch, first=context)


def _blend_line(spine: Spine, mixes: Sequence[Node]) -> Location | None:
    """Find the line at which the values of these products are blended with the first block's."""
    blends = [node for node in spine.blends if node.order < mixes[0].order]
    return max(blends, key=lambda node: node.order).location


def _first_rows(layer: Linear, count: int) -> Linear:
    return replace(layer, reads=layer.reads[:count], gives=layer.gives[:count], order=torch.arange(count))


def _block(
    reading: Reading, role: str, start: StreamView, token: TensorView, level: int
) -> tuple[TensorView, BlockSpec | None]:
    """Read one class-attention block. Return the class token after it, and its spec if all of it was read."""
    spine = reading.spine
    attention, token = _closed(reading, role, _attention(reading, f"{role}.", start, token, level), start.view, token)
    first = linear_after(token, spine.products(level + 5), spine.scope)
    body, second = read_mlp(reading, f"{role}.mlp", first, spine.products(level + 6), spine.scope)
    mlp, token = _closed(
        reading, role, ReadBranch("mlp", body, first, second.gives, "fc2", second.location), token, token
    )
    if isinstance(attention.body, AttentionSpec) and isinstance(mlp.body, MlpSpec) and attention.residual:
        return token, BlockSpec(attention.body, attention.residual, mlp.body, mlp.residual)
    return token, None


def _closed(
    reading: Reading, role: str, branch: ReadBranch, read: TensorView, token: TensorView
) -> tuple[ReadBranch, TensorView]:
    join = find_join(branch.gives, reading.spine.scope, token.values)
    if branch.gives.shape != token.shape or (join.node is None and not _has_other_sum(reading, token.values)):
        raise Unrecognised("attention from one token, which is not added to that token", branch.location)
    branch, end = with_norms(reading, f"{role}.", read, branch, join, is_sure=True)
    return with_sum(reading, f"{role}.", token, branch, join, is_sure=True), end


def _has_other_sum(reading: Reading, values: Sequence[Value]) -> bool:
    """Tell whether the token takes some skip connection, so that these are meant as blocks and not as a pooling."""
    for node in between(values, [reading.spine.main]):
        levels = {value.level for value in node.inputs if value.varying}
        if node.name == "add" and len(levels) > 1:
            return True
    return False
