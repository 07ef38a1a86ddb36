"""Tell a model's main output from the others, and bind each of those to a stage of the reference."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.chain import bind
from vitspec.recovery.fitting.norms import is_identity
from vitspec.recovery.measurements import Softmax
from vitspec.recovery.opaque import Skip
from vitspec.recovery.part import READOUT, UNKNOWN, Part
from vitspec.recovery.parts.dense import past_a_merger, read_dense_output, unless_on_maps
from vitspec.recovery.parts.loss import read_loss
from vitspec.recovery.parts.readout import read_output
from vitspec.recovery.reading import Binding, Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import Segment, TensorView
from vitspec.tracing.graph import Kind, Trace, Value, ancestors, between

HEAD_MEAN = ".mean"  # after the name of a stage of attention maps: their mean over the heads


def with_head_means(stages: Mapping[str, Tensor], bindings: Mapping[str, Binding]) -> dict[str, Tensor]:
    """Return the reference's stages, and those derived from them that an output is bound to."""
    wanted = (binding.stage for binding in bindings.values() if binding.stage.endswith(HEAD_MEAN))
    return {**stages, **{name: stages[name.removesuffix(HEAD_MEAN)].mean(dim=1) for name in wanted}}


def main_output(trace: Trace) -> str | None:
    """Name the deepest output, and of those the smallest: logits rather than the features that they come from."""
    outputs = {name: value for name, value in trace.outputs.items() if value.varying and value.is_floating_point()}
    ranks = {name: (is_loss(value), -value.level, value.numel()) for name, value in outputs.items()}
    return min(ranks, key=ranks.__getitem__, default=None)


def is_loss(output: Value) -> bool:
    """Tell whether an output is one number for the whole batch. What `squeeze()` leaves of a single result is not."""
    made = output
    while made.ndim == 0 and made.node:
        inputs = [value for value in made.node.inputs if value.varying]
        if not inputs:
            break
        if any(value.ndim for value in inputs):
            return output.random or made.node.kind is not Kind.MOVE
        made = inputs[0]
    return False


def read_other_outputs(spine: Spine, main: str, parts: Sequence[Part], skips: list[Skip]) -> list[Part]:
    """Return the further readouts. Whatever else an output needs, and is not known, is added to `skips`."""
    last = next((part.start for part in parts if part.kind == READOUT), None)
    unread = {node for skip in skips for node in skip.nodes}
    read = {node for part in parts for node in part.nodes}
    readouts: list[Part] = []
    for name, value in sorted(spine.trace.outputs.items(), key=lambda item: item[0] != main):
        if not (value.varying and value.is_floating_point()) or any(name in part.reading.outputs for part in parts):
            continue
        reading, kind = Reading(spine, float(len(parts) + len(skips))), UNKNOWN
        problem = Unrecognised(f"an output, `{name}`, that is no known stage or readout", value.location)
        try:
            if name != main:
                if _bind_to_stage(parts, name, value):
                    continue
                readout = _as_readout(reading, parts, len(readouts) + 1, name)
                if readout:
                    readouts.append(readout)
                    continue
        except Faulty as faulty:
            if last and last.has_prefix:
                problem, kind = faulty, READOUT
            else:
                problem = faulty.as_unknown()
        except Unrecognised as unknown:
            problem = unknown
        own = [node for node in ancestors([value]) if node.output.varying and node not in read and node not in unread]
        if not own and value.node and value.node not in unread:
            own = [value.node]
        if own:
            if kind != READOUT:
                reading = Reading(spine, reading.stage)
            skips.append(Skip(own, len(parts) + len(readouts), reading, kind, problem))
            unread.update(own)
    return readouts


def _as_readout(reading: Reading, parts: Sequence[Part], number: int, name: str) -> Part | None:
    """Read an output as a loss, as a chain from the last block, or else as steps on the maps of any blocks."""
    value, main = reading.trace.outputs[name], next((part for part in parts if part.kind == READOUT), None)
    if main is None or main.start is None:
        return None
    if is_loss(value):
        return read_loss(reading, parts, main, number, name)
    before = tuple(parts[: parts.index(main)])
    region = Region(reading.spine, main.start.view.values[-1], main.start, before)
    problem, as_dense = None, partial(read_dense_output, region, Reading(reading.spine, reading.stage), number, name)
    if value in main.start.view.values or between(main.start.view.values, [value]):
        try:
            return unless_on_maps(as_dense, read_output(reading, number, main.start, name))
        except Faulty as faulty:
            return past_a_merger(as_dense, faulty)
        except Unrecognised as unknown:
            problem = unknown
    try:
        return as_dense()
    except Faulty:
        raise
    except Unrecognised:
        if problem:
            raise problem from None
        return None


def _bind_to_stage(parts: Sequence[Part], name: str, output: Value) -> bool:
    """Bind an output to the last part that has it as a hidden state or an attention map. Tell whether one has."""
    for part in reversed(parts):
        binding = _as_own_stage(part.reading, output)
        if binding:
            part.reading.outputs[name] = binding
            return True
    return False


def _as_own_stage(reading: Reading, output: Value) -> Binding | None:
    for name, view in reversed(reading.stages.items()):
        if view.index.numel() != output.numel() or view.values[0].level != output.level:
            continue
        # The stage may be recorded a few copies after the tensor that is returned.
        path = between([output], view.values)
        if path and all(node.kind is Kind.MOVE for node in path):
            labels = TensorView.whole(output).labels(path)
            label = view.read([labels.get(value, value.tensor * 0) for value in view.values])
            return Binding(name, label.flatten().argsort().view(output.shape))
        there = view.at(output)
        if there.is_complete and is_identity(Segment(view, there)):
            return Binding(name, bind(view, output))
    return _as_mean_of_heads(reading, output)


def _as_mean_of_heads(reading: Reading, output: Value) -> Binding | None:
    """Bind an output that is attention maps averaged over the heads, as nn.MultiheadAttention returns by default."""
    names = [name for name in reading.stages if name.endswith(".maps")]
    for name, softmax in zip(names, reading.measured(Softmax), strict=False):
        segment = softmax.segment
        if segment.start.values[0].level == output.level:
            probe = noise(segment.start.shape)
            expected, order = segment(probe).mean(dim=0).flatten().sort()
            actual, places = Segment(segment.start, TensorView.whole(output))(probe).flatten().sort()
            if same(actual, expected):
                return Binding(f"{name}{HEAD_MEAN}", order[places.argsort()].view(output.shape))
    return None
