"""The MLP after an attention, with its norm and its skip connection."""

from dataclasses import replace

from vitspec.recovery import faults
from vitspec.recovery.fitting.branches import ReadBranch, close_branch, close_reshaping_branch, open_branch
from vitspec.recovery.fitting.chain import linear_end
from vitspec.recovery.fitting.linear import linear_as_it_lies, operand_values
from vitspec.recovery.fitting.mlp import read_mlp
from vitspec.recovery.fitting.residual import find_join
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import MeasuredMlp, Placed
from vitspec.recovery.part import MLP, Part, StreamView
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import ConvSpec
from vitspec.tracing import products
from vitspec.tracing.graph import Node, between, computing, feeding, reads

KIND = MLP


def recognise(region: Region, reading: Reading) -> Part | None:
    if not (region.ends_attention and region.is_linear(True, True)) or (region.parts and region.parts[-1].has_mlp):
        return None
    block = f"blocks.{region.blocks_before - 1}"
    if any(part.name == f"{block}.attn" for part in region.parts):
        return _read(region, reading, block) if region.follows_part or region.start is region.fork else None
    # After an attention of unknown design, only all of an MLP shows that one is meant.
    try:
        part = _read(region, reading, block) if region.start is region.fork else None
        if reading.problems:
            raise reading.problems[0]
    except Faulty as faulty:
        raise faulty.as_unknown() from None
    return part


def _read(region: Region, reading: Reading, block: str) -> Part | None:
    start, scope = region.stream, region.spine.scope
    read = sum(products.activation(node).numel() for node in region.products(1))
    count = read // start.stream.width if start else 0
    if start and 0 < count <= min(start.stream.prefix, start.view.shape[0] - 1) and _ends_blocks(region, count):
        start = start.at(start.view[:count])  # it computes only the tokens that are read
        region = replace(region, last_known=start)
    if start is None or read < start.view.index.numel() / 2:
        return None  # a head, on pooled tokens
    nodes, convolution = region.products(2), None
    first = open_branch(region, reading, MLP, _first_layer(region, start))
    if len(nodes) == 1 and products.is_spatial(nodes[0]) and region.is_linear(True, True, True):
        convolution, gives = _convolution(reading, f"{block}.mlp.convolution", start, first.gives, nodes[0])
        first, nodes = replace(first, gives=gives), region.products(3)
    if any(reads(value, start.view.values) for value in operand_values(nodes)):
        if first.gives.shape != start.view.shape or find_join(first.gives, scope).node is None:
            raise Unrecognised("a layer that steers the MLP, as the router of experts does", first.location)
        raise Faulty(faults.WrongMlp(first.location, faults.Layers.SINGLE_LAYER))
    spec, second = None, None
    with reading.attempt(MeasuredMlp):
        found, second = read_mlp(reading, f"{block}.mlp", first, nodes, scope)
        if convolution and (found.gated or found.hidden != first.gives.shape[1]):
            raise Unrecognised("a gated MLP with a convolution inside", first.location)
        spec = replace(found, convolution=convolution)
    second = second or linear_as_it_lies(nodes, first.order, scope)
    branch = ReadBranch("mlp", spec, first, second.gives, "fc2", second.location)
    if len(first.nodes) == len(region.products(1)) or convolution:
        return close_branch(region, reading, block, branch)
    widened = replace(start.stream, width=second.gives.shape[1])
    branch = replace(branch, body=spec and replace(spec, outputs=widened.width))
    return close_reshaping_branch(region, reading, block, branch, widened)


def _first_layer(region: Region, start: StreamView) -> list[Node]:
    """List the products of the first layer. Beside an MLP that widens the stream, another one widens the skip."""
    layers, second = region.products(1), region.products(2)
    own = {layer for operand in operand_values(second) for layer in feeding(operand)}
    widens = sum(node.output.numel() for node in second) > start.view.index.numel()
    if region.spine.as_released or not (widens and own):
        return layers
    return [layer for layer in layers if layer in own]


def _ends_blocks(region: Region, count: int) -> bool:
    """Tell whether the last attention lies behind, and the next layer takes the first tokens and is skipped."""
    operand, stream, fork = products.activation(region.products(1)[0]), region.last_known.view, region.fork
    if fork is None or region.next_fork or not region.follows_part:
        return False
    return stream[:count].at(operand).is_complete and not computing(between(stream.values, [fork]))


def _convolution(
    reading: Reading, role: str, start: StreamView, hidden: TensorView, node: Node
) -> tuple[ConvSpec, TensorView]:
    """Read a convolution right after the MLP's first layer. It must keep the grid and the width."""
    end, stream = linear_end(node, reading.spine.scope), replace(start.stream, width=hidden.shape[1])
    ledger = read_maps(reading, replace(start, view=hidden, stream=stream), [end])
    last = ledger.maps[-1]
    if not isinstance(last.step, ConvSpec) or last.reads != (0,) or last.stream != stream:
        raise Unrecognised("an MLP with steps on the grid inside", node.location)
    reading.assign(role, node.location, **last.sources)
    reading.measure(Placed(node.location, "a convolution inside the MLP"))
    return last.step, ledger.homes[len(ledger.maps) - 1]
