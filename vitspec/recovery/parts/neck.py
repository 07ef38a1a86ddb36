"""What the whole stream goes through between two blocks: a merger, a convolution, a table, a decoder's mask tokens."""

from dataclasses import replace

from vitspec.recovery import faults
from vitspec.recovery.maps.ends import as_next_tokens
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import Placed
from vitspec.recovery.part import NECK, TOKENS, Part
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView, earliest, labels_of, scrambled_at
from vitspec.reference import parts as specs
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Value, between, computing

KIND = NECK


def recognise(region: Region, reading: Reading) -> Part | None:
    fork, start = region.next_fork, region.stream
    if (
        fork is None
        or start is None
        or not region.follows_part
        or not any(part.kind == TOKENS for part in region.parts)
    ):
        return None
    if (region.ends_attention and not region.parts[-1].ends_block) or region.parts[-1].kind == KIND:
        return None
    if not computing(between(start.view.values, [fork])):
        return None
    start = start.at(earliest(start.view))
    taps = {name: tap.at(earliest(tap.view)) for name, tap in region.taps.items()}
    ledger = read_maps(reading, start, [fork], taps)
    held = as_next_tokens(ledger, region, fork, fork)
    role = f"blocks.{region.blocks_before}.before.0"
    spec = ledger.graph(role, held.number)
    after = spec.output(start.stream)
    if not _sees_places(spec) and after.width == start.stream.width:
        return None  # a layer too many is not taken for a design
    location = reading.sites.get(f"{role}.steps.0")
    if after.prefix < start.stream.prefix:
        raise Unrecognised("prefix tokens that are dropped between blocks", location)
    lost = _lost_patches(spec, start.stream)
    if lost:
        raise Faulty(faults.Misplaced(location, faults.Move.DROPPED, start.stream.grid, lost))
    _check_next_rows(region, ledger.homes.get(held.number), held.view, fork)
    reading.assign(role, location)
    reading.stages[f"blocks.{region.blocks_before}.input"] = held.view
    if start.has_grid or _restores(spec):
        reading.measure(Placed(location, "a merger or neck"))
    end = replace(start, view=held.view, stream=after, is_first_grid=False)
    if _restores(spec):
        end = replace(end, has_grid=True, kept=None)
    reading.taps = {tap.stage: taps[tap.stage].view for tap in spec.taps}
    return Part(role, KIND, reading.nodes_between(start.view, held.view), reading, location, spec, role, start, end)


def _restores(spec: specs.GraphSpec) -> bool:
    return any(isinstance(step, specs.RestoreSpec) for step in spec.steps)


def _sees_places(spec: specs.GraphSpec) -> bool:
    kinds = specs.MapSpec | specs.TableSpec | specs.RestoreSpec
    return bool(spec.taps) or any(isinstance(step, kinds) for step in spec.steps)


def _lost_patches(spec: specs.GraphSpec, stream: specs.Stream) -> int:
    """Count the patches that a crop or a stride leaves out, where no other step sees the grid."""
    spatial = [(step, before) for step, before in spec.with_inputs(stream) if isinstance(step, specs.MapSpec)]

    def only_picks(step: specs.MapSpec) -> bool:
        return isinstance(step, specs.PadSpec) or set(getattr(step, "kernel", None) or ()) == {1}

    if not spatial or not all(only_picks(step) for step, _ in spatial):
        return 0
    return max(spatial[0][1].patches - spec.output(stream).patches, 0)


def _check_next_rows(region: Region, home: TensorView | None, tokens: TensorView, fork: Value) -> None:
    """Check that each row which the next layer reads is one token."""
    for node in region.spine.products(fork.level + 1)[:1]:
        if node.kind is Kind.PRODUCT and products.is_linear(node) and products.row_width(node) == tokens.shape[1]:
            operand = products.activation(node)
            label = labels_of(operand, tokens.labels(between(tokens.values, [operand])))
            token = (products.rows(node, products.operands(node).index(operand), label) - 1) // tokens.shape[1]
            if (token != token[..., :1]).any():
                location = scrambled_at(home or tokens, operand) or node.location
                raise Faulty(faults.Misplaced(location, faults.Move.MAP_TO_TOKENS))
