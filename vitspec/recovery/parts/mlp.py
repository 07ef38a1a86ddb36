"""The MLP after an attention, with its norm and its skip connection."""

from vitspec.recovery.fitting.branches import Branch, close_branch, open_branch
from vitspec.recovery.fitting.linear import linear_as_it_lies, operand_values
from vitspec.recovery.fitting.mlp import CLAUSE, read_mlp
from vitspec.recovery.fitting.residual import find_join
from vitspec.recovery.measurements import Mlp
from vitspec.recovery.part import MLP, Part
from vitspec.recovery.reading import Reading, Unrecognised, Violation
from vitspec.recovery.region import Region
from vitspec.tracing import products
from vitspec.tracing.graph import reads

KIND = MLP


def recognise(region: Region, reading: Reading) -> Part | None:
    if not (region.ends_attention and region.is_linear(True, True)):
        return None
    block = f"blocks.{region.blocks_before - 1}"
    if any(part.name == f"{block}.attn" for part in region.parts):
        return _read(region, reading, block) if region.follows_part or region.start is region.fork else None
    # After an attention of unknown design, only all of an MLP shows that one is meant.
    try:
        part = _read(region, reading, block) if region.start is region.fork else None
        if reading.problems:
            raise reading.problems[0]
    except Violation as violation:
        raise violation.as_unknown() from None
    return part


def _read(region: Region, reading: Reading, block: str) -> Part | None:
    start, nodes, scope = region.stream, region.products(2), region.spine.scope
    read = sum(products.activation(node).tensor.numel() for node in region.products(1))
    if start is None or read < start.view.index.numel() / 2:
        return None  # a head, on pooled tokens
    first = open_branch(region, reading, CLAUSE)
    if any(reads(value, start.view.values) for value in operand_values(nodes)):
        if first.gives.shape != start.view.shape or find_join(first.gives, scope).node is None:
            raise Unrecognised("a layer that steers the MLP, as the router of experts does", first.location)
        raise Violation(
            CLAUSE, "The MLP has a single linear layer.", "Expected linear, non-linearity, linear.", first.location
        )
    spec, second = None, None
    with reading.attempt(Mlp):
        spec, second = read_mlp(reading, f"{block}.mlp", first, nodes, scope)
    second = second or linear_as_it_lies(nodes, first.order, scope)
    return close_branch(region, reading, block, Branch("mlp", spec, first, second.gives, "fc2", second.location))
