"""Attention whose keys and values are made from a coarser map of the tokens (PVT, SegFormer)."""

from dataclasses import replace

from vitspec.recovery.fitting.attention import AttentionLayers, Inputs
from vitspec.recovery.fitting.branches import close_branch, open_branch
from vitspec.recovery.fitting.linear import linear_after, operand_values
from vitspec.recovery.maps.places import as_rows
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import Placed
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.parts.attention import has_room_for_softmax, read_body
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.recovery.views import TensorView, earliest
from vitspec.reference.parts import AttentionSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Node, Value, feeding

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    """Read the steps that pool the tokens, and leave the attention itself to `read_body`."""
    spine, fork = region.spine, region.next_fork
    if not spine.attentions or fork is None or fork.level != region.start.level:
        return None
    if not region.follows_part or region.stream is None:
        return None
    start = region.stream
    found = _find_layers(spine, fork, start.stream.tokens)
    if found is None:
        return None
    query_layer, *pooled = found.first
    if _row_count(pooled[0]) == 1:
        raise SingleToken("attention to keys that are pooled to a single token", found.scores[0].location)

    block, operand = f"blocks.{region.blocks_before}", products.activation(pooled[0])
    queries = open_branch(region, reading, ATTENTION, [query_layer])
    ledger = read_maps(reading, start.at(earliest(queries.reads)), operand_values(pooled))
    side = products.operands(pooled[0]).index(operand)
    index = products.rows(pooled[0], side, element_numbers(operand)).flatten(0, 1)
    context = as_rows(ledger, TensorView((operand,), index))
    pooling = ledger.graph(f"{block}.attn.pooling", context.number)
    if context.view.shape[1] != start.stream.width:
        raise Unrecognised("keys that are made from a map of another width", pooled[0].location)

    inputs = Inputs(queries, linear_after(earliest(context.view), pooled, spine.scope), start, start.stream.tokens)
    branch = read_body(reading, f"{block}.attn", inputs, found)
    reading.measure(Placed(pooled[0].location, "pooled keys"))
    body = replace(branch.body, pooling=pooling) if isinstance(branch.body, AttentionSpec) else None
    return close_branch(region, reading, block, replace(branch, body=body))


def _find_layers(spine: Spine, fork: Value, tokens: int) -> AttentionLayers | None:
    """Return the next attention's products, if its keys are fewer than its queries. The queries' layer comes first."""
    mixed = min(level for level in spine.attentions if level > fork.level)
    scored = spine.scores_of(mixed)
    scores, mixes = spine.products(scored), spine.products(mixed)
    if not all(map(is_bilinear, (*scores, *mixes))):
        return None
    mixings = [spine.products(level) for level in range(scored + 1, mixed)]
    feeders: set[Node] = set()
    for node in (*scores, *mixes):
        for operand in products.operands(node):
            feeders.update(feeding(operand))
    projections = sorted(feeders.difference(scores, *mixings), key=lambda node: node.order)
    if spine.blends:  # the values then read the first block's projection too
        projections = [node for node in projections if node.output.level > fork.level]
    if not all(map(products.is_linear, projections)):
        return None
    full = [node for node in projections if _row_count(node) == tokens]
    pooled = [node for node in projections if _row_count(node) < tokens]
    if len(full) != 1 or not pooled or len(pooled) + 1 < len(projections) or full[0].output.level != fork.level + 1:
        return None
    layers = AttentionLayers([*full, *pooled], scores, mixes, spine.products(mixed + 1), mixings=mixings)
    return layers if has_room_for_softmax(layers) else None


def _row_count(layer: Node) -> int:
    return products.activation(layer).numel() // products.row_width(layer)
