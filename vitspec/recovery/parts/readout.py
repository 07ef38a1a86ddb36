"""From the last block's tokens to the main output, or as far towards it as the steps are known."""

from dataclasses import replace

from vitspec.recovery.fitting.chain import Chain, read_readout
from vitspec.recovery.measurements import FinalNorm, Readout
from vitspec.recovery.part import READOUT, Part, StreamView
from vitspec.recovery.parts import dense
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.reading import Binding, Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.reference import parts as specs
from vitspec.tracing.graph import Value, ancestors, between

KIND = READOUT


def recognise(region: Region, reading: Reading) -> Part | None:
    """Read the readout as a chain of steps; else as a dense head; else as much of a chain as there is."""
    found, problem = None, None
    try:
        found = _as_chain(region, reading)
    except Faulty as faulty:
        return dense.past_a_merger(lambda: dense.recognise(region, Reading(region.spine, reading.stage)), faulty)
    except Unrecognised as unknown:
        problem = unknown
    if found and not found.rest:
        return dense.unless_on_maps(lambda: dense.recognise(region, Reading(region.spine, reading.stage)), found)
    try:
        dense_head = dense.recognise(region, Reading(region.spine, reading.stage))
    except Faulty:
        raise
    except Unrecognised as unknown:
        dense_head, problem = None, problem or unknown
    if problem and not (dense_head or found):
        raise problem
    return dense_head or found


def _as_chain(region: Region, reading: Reading) -> Part | None:
    spine = region.spine
    if spine.has_long_skips or not spine.is_past_the_mixers(region.start):
        return None
    start = region.carried
    if start is None or (region.fork and region.fork.numel() == start.view.index.numel()):
        return None  # another branch comes first
    name = spine.main_name
    chain = Chain(reading, "readouts.0", start, [spine.main])
    try:
        part = read_output(reading, 0, start, name, chain)
        _measure(region, reading, part, is_whole=True)
        return part
    except Faulty as faulty:
        if start.has_prefix and region.follows_part:
            raise
        rest = faulty.as_unknown()
    except Unrecognised as problem:
        rest = problem
    if not chain.steps or _is_bypassed(start.view, chain.view, spine.main):
        raise rest
    reading.outputs.clear()
    unfinished = f"{chain.role}."
    reading.sources = {role: source for role, source in reading.sources.items() if not role.startswith(unfinished)}
    chain.settle()
    part = region.part(reading, "readouts.0", KIND, specs.ChainSpec(tuple(chain.steps)), chain.view, chain.location)
    part = replace(part, index=chain.index, rest=rest)
    _measure(region, reading, part, is_whole=False)
    return part


def read_output(reading: Reading, number: int, start: StreamView, name: str, chain: Chain | None = None) -> Part:
    role, output = f"readouts.{number}", reading.trace.outputs[name]
    steps, index = read_readout(chain or Chain(reading, role, start, [output]))
    reading.outputs[name], spec = Binding(f"outputs.{number}", index), specs.ChainSpec(steps)
    end = StreamView(TensorView((output,), element_numbers(output)), spec.output(start.stream))
    location = reading.sites.get(f"{role}.0") or output.location
    if start.has_grid and end.stream.patches > 1:
        dense.check_layout(reading, index // end.stream.width - end.stream.prefix, end.stream.grid, output)
    return Part(role, KIND, between(start.view.values, [output]), reading, location, spec, role, start, end, index)


def _is_bypassed(start: TensorView, end: TensorView, output: Value) -> bool:
    later = ancestors([output], stop=end.values, since=min(value.order for value in start.values))
    return any(value in start.values for node in later for value in node.inputs)


def _measure(region: Region, reading: Reading, part: Part, is_whole: bool) -> None:
    assert isinstance(part.spec, specs.ChainSpec) and part.start and part.index is not None
    steps, role = part.spec.steps, part.role
    if steps and isinstance(steps[0], specs.AverageSpec):
        steps, role = steps[0].heads[0], f"{role}.0.heads.0"
    lines = tuple(reading.sites.get(f"{role}.{number}") for number in range(len(steps)))
    linear = [number for number, step in enumerate(steps) if isinstance(step, specs.DenseSpec)]
    end = (lines[-1] if lines else None) or part.start.view.location
    if is_whole and linear and any(isinstance(step, specs.NormSpec) for step in steps[linear[-1] :]):
        raise Unrecognised("a norm after the last linear layer", end)
    last = region.parts[-1].branches[-1:]
    is_post = region.follows_part and any(branch.residual.placement == "post" for _, branch in last)
    found = is_post or any(isinstance(step, specs.NormSpec) for step in steps[: linear[0] if linear else None])
    if found or (is_whole and region.follows_part):
        reading.measure(FinalNorm(lines[linear[0]] if linear else end, found))
    if is_whole:
        others = sum(value.varying and value.is_floating_point() for value in reading.trace.outputs.values()) > 1
        reading.measure(Readout(end, steps, lines, others or part.index.numel() == part.start.stream.width))
