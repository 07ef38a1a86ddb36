"""Attention whose keys and values are made from a coarser map of the tokens (PVT, SegFormer)."""

from dataclasses import replace

from vitspec.recovery.fitting.attention import HEADS, Inputs, Layers
from vitspec.recovery.fitting.branches import close_branch, open_branch
from vitspec.recovery.fitting.linear import linear_after, operand_values
from vitspec.recovery.maps.places import as_rows
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import Placed
from vitspec.recovery.part import ATTENTION, Part
from vitspec.recovery.parts.attention import read_body
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.reading import Reading, SingleToken, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import TensorView, earliest
from vitspec.reference.parts import AttentionSpec
from vitspec.tracing import products
from vitspec.tracing.graph import feeding

KIND = ATTENTION


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, fork = region.spine, region.next_fork
    if fork is None or fork.level != region.start.level or not region.follows_part or (start := region.stream) is None:
        return None
    mixed = next(level for level in spine.attentions if level > fork.level)
    scores, mixes = spine.products(spine.scores_of(mixed)), spine.products(mixed)
    if not all(map(is_bilinear, (*scores, *mixes))) or mixed != spine.scores_of(mixed) + 1:
        return None
    first = {node for one in (*scores, *mixes) for side in products.operands(one) for node in feeding(side)} - {*scores}
    rows = {
        node: products.activation(node).numel() // products.row_width(node)
        for node in first
        if products.is_linear(node)
    }
    full = sorted((node for node in rows if rows[node] == start.stream.tokens), key=lambda node: node.order)
    pooled = sorted((node for node in rows if rows[node] < start.stream.tokens), key=lambda node: node.order)
    if len(full) != 1 or not pooled or len(full) + len(pooled) < len(first) or full[0].output.level != fork.level + 1:
        return None
    if rows[pooled[0]] == 1:
        raise SingleToken("attention to keys that are pooled to a single token", scores[0].location)
    block, operand = f"blocks.{region.blocks_before}", products.activation(pooled[0])
    queries = open_branch(region, reading, HEADS, full)
    ledger = read_maps(reading, start.at(earliest(queries.reads)), operand_values(pooled))
    index = products.rows(pooled[0], products.operands(pooled[0]).index(operand), element_numbers(operand)).flatten(
        0, 1
    )
    held = as_rows(ledger, TensorView((operand,), index))
    pooling = ledger.graph(f"{block}.attn.pooling", held.number)
    if held.view.shape[1] != start.stream.width:
        raise Unrecognised("keys that are made from a map of another width", pooled[0].location)
    source = earliest(held.view)
    inputs = Inputs(queries, linear_after(source, pooled, spine.scope), start, start.stream.tokens)
    branch = read_body(
        reading, f"{block}.attn", inputs, Layers([*full, *pooled], scores, mixes, spine.products(mixed + 1))
    )
    reading.measure(Placed(pooled[0].location, "pooled keys"))
    body = replace(branch.body, pooling=pooling) if isinstance(branch.body, AttentionSpec) else None
    return close_branch(region, reading, block, replace(branch, body=body))
