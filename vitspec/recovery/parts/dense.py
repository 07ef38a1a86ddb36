"""A head that lays tokens out on the grid, and that may read several blocks."""

import math
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.maps.cells import cell_numbers
from vitspec.recovery.maps.held import moved_at
from vitspec.recovery.maps.ledger import Ledger
from vitspec.recovery.maps.places import as_map, laid, readings
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import FinalNorm, Placed, Pooled, Readout
from vitspec.recovery.part import READOUT, Part, StreamView
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.reading import Binding, Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView, earliest, numbered_places
from vitspec.reference import parts as specs
from vitspec.tracing.graph import Value

KIND = READOUT
_NORMS = specs.NormSpec | specs.GroupNormSpec | specs.BatchNormSpec


def recognise(region: Region, reading: Reading) -> Part | None:
    spine = region.spine
    if not (region.follows_part and region.parts and region.parts[-1].ends_block):
        return None
    if not spine.is_past_the_mixers(region.start):
        return None
    name = spine.main_name
    part = read_dense_output(region, reading, 0, name)
    assert isinstance(part.spec, specs.ChainSpec)
    steps, lines = part.spec.steps, tuple(reading.sites.get(f"readouts.0.{n}") for n in range(len(part.spec.steps)))
    reading.measure(FinalNorm(part.location, any(isinstance(step, _NORMS) for step in specs.walk(steps))))
    reading.measure(Readout(spine.main.location, steps, lines, may_be_features=True))
    return part


def read_dense_output(region: Region, reading: Reading, number: int, name: str) -> Part:
    """Read an output as steps on the maps of any blocks. `region` is where the last block ends."""
    role, output = f"readouts.{number}", reading.trace.outputs[name]
    start = region.last_known.at(earliest(region.last_known.view))
    taps = {stage: tap.at(earliest(tap.view)) for stage, tap in region.taps.items()}
    ledger = read_maps(reading, start, [output], taps)
    last, view = _as_output(ledger, output)
    made = ledger.maps[last]
    ending: tuple[specs.ActivationSpec, ...] = ()
    if made.step == specs.ActivationSpec("softmax"):  # a step of the chain, where the rule on logits finds it
        last, ending = made.reads[0], (made.step,)
        reading.assign(f"{role}.1", made.location)
    graph = ledger.graph(f"{role}.0", last)
    if not graph.steps or not (graph.taps or any(isinstance(step, specs.MapSpec) for step in graph.steps)):
        raise Unrecognised("a head that is no known readout", output.location)
    location = reading.sites.get(f"{role}.0.steps.0")
    reading.assign(f"{role}.0", location)
    reading.measure(Placed(location, "a dense head"))
    spec, index = specs.ChainSpec((graph, *ending)), numbered_places(view, output)
    reading.outputs[name] = Binding(f"outputs.{number}", index)
    reading.taps = {tap.stage: taps[tap.stage].view for tap in graph.taps}
    end = StreamView(TensorView.whole(output), spec.output(start.stream))
    return Part(
        role, KIND, reading.nodes_between(start.view, end.view), reading, location, spec, role, start, end, index
    )


def past_a_merger(read: Callable[[], Part | None], faulty: Faulty) -> Part:
    """Return what `read` gives if a merger explains a norm's fault, and else raise the fault.

    To a chain, a norm of merged tokens looks like one across tokens.
    """
    with suppress(Unrecognised):
        part = read() if isinstance(faulty.fault, faults.WrongNorm) else None
        if part and any(isinstance(step, specs.MergeSpec) for step in specs.walk(part.spec)):
            return part
    raise faulty


def unless_on_maps(read: Callable[[], Part | None], chain: Part) -> Part:
    """Return a chain, or what `read` gives if the chain has a scaling and steps on maps express it too.

    Locks hold such a head as steps on maps. Those would take a patch that is read as a class token for a crop.
    """
    if any(token >= pooled.prefix for pooled in chain.reading.measured(Pooled) for token in pooled.tokens):
        return chain
    if isinstance(chain.spec, specs.ChainSpec) and chain.spec.scales:
        with suppress(Unrecognised):
            return read() or chain
    return chain


def check_layout(reading: Reading, patches: Tensor, grid: tuple[int, ...], output: Value) -> None:
    """Check that a chain's output has each patch in its place. `patches` has the patch of each element, from 0."""
    rank, shape, returned = len(grid), patches.shape[1:], patches.unique()
    if len(returned) == math.prod(grid) and returned[0] < 0:
        raise Faulty(faults.Misplaced(moved_at(TensorView.whole(output)), faults.Move.PREFIX_RETURNED))
    if len(shape) != rank + 1 or rank < 2 or len(patches) > 1:
        return
    for axis in range(1, rank + 2):
        if patches.shape[axis] < patches.numel() and patches.movedim(axis, 0).flatten(1).diff().abs().max() == 0:
            return  # this axis lists the tokens
    is_map = False
    for plane in (patches[0], patches[0].movedim(-1, 0)):
        for sides in dict.fromkeys((grid, grid[::-1])):
            cell = [side // count for side, count in zip(plane.shape[1:], sides, strict=True)]
            if plane.shape[1:] == tuple(count * size for count, size in zip(sides, cell, strict=True)):
                is_map = True
                if sides == grid and (plane.flatten(1) == cell_numbers(plane.shape[1:], cell)).all():
                    reading.measure(Placed(output.location, "the map that is returned"))
                    return
    if is_map:
        raise Faulty(faults.Misplaced(output.location, faults.Move.RETURNED, grid))


def _as_output(ledger: Ledger, output: Value) -> tuple[int, TensorView]:
    """Find the map that is returned, with its channels first, last or left out, and each token in its place."""
    held, rank = next(readings(ledger, output)), len(ledger.start.stream.grid)
    stream, shape = ledger[held.number], tuple(output.shape[1:])
    if stream.tokens == 1 or stream.prefix or not (len(shape) == rank + 1 or (stream.width, len(shape)) == (1, rank)):
        return held.number, held.view
    index = laid(output).index if len(shape) > rank else element_numbers(output)
    is_last = (
        shape == (*stream.grid, stream.width) and (ledger.decode(TensorView((output,), index[..., 0]))[2] == 0).all()
    )
    if is_last:
        index = index.movedim(-1, 0)
    return as_map(ledger, TensorView((output,), index)), TensorView((output,), index.flatten(1).T)
