"""Tell a model's main output from the others, and bind each of those to a stage of the reference."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from vitspec.recovery.fitting.chain import bind
from vitspec.recovery.fitting.norms import is_identity
from vitspec.recovery.measurements import Softmax
from vitspec.recovery.opaque import Skip
from vitspec.recovery.part import READOUT, UNKNOWN, Part
from vitspec.recovery.parts.dense import past_a_merger, read_dense_output
from vitspec.recovery.parts.loss import read_loss
from vitspec.recovery.parts.readout import read_output
from vitspec.recovery.reading import Binding, Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import Segment, TensorView, noise, same
from vitspec.tracing.graph import Kind, Trace, Value, ancestors, between

HEAD_MEAN = ".mean"  # after the name of a stage of attention maps: their mean over the heads


def with_head_means(stages: Mapping[str, Tensor], bindings: Mapping[str, Binding]) -> dict[str, Tensor]:
    """The reference's stages, and those derived from them that an output is bound to."""
    wanted = (binding.stage for binding in bindings.values() if binding.stage.endswith(HEAD_MEAN))
    return {**stages, **{name: stages[name.removesuffix(HEAD_MEAN)].mean(dim=1) for name in wanted}}


def main_output(trace: Trace) -> str | None:
    """The deepest, and of those the smallest: logits rather than the features that they come from."""
    outputs = {name: value for name, value in trace.outputs.items() if value.varying and value.is_floating_point()}
    ranks = {name: (is_loss(value), -value.level, value.numel()) for name, value in outputs.items()}
    return min(ranks, key=ranks.__getitem__, default=None)


def is_loss(output: Value) -> bool:
    """Whether it is one number for the whole batch. One that `squeeze()` has left of a single result is not."""
    made = output
    while made.ndim == 0 and made.node and (inputs := [one for one in made.node.inputs if one.varying]):
        if any(one.ndim for one in inputs):
            return output.random or made.node.kind is not Kind.MOVE
        made = inputs[0]
    return False


def read_other_outputs(spine: Spine, main: str, parts: Sequence[Part], skips: list[Skip]) -> list[Part]:
    """The further readouts. What else an output needs, and that is not known, is added to `skips`."""
    last = next((part.start for part in parts if part.kind == READOUT), None)
    unread = {node for skip in skips for node in skip.nodes}
    read = {node for part in parts for node in part.nodes}
    readouts: list[Part] = []
    for name, value in sorted(spine.trace.outputs.items(), key=lambda item: item[0] != main):
        if not (value.varying and value.is_floating_point()) or any(name in p.reading.outputs for p in parts):
            continue
        reading, kind = Reading(spine, len(parts) + len(skips)), UNKNOWN
        problem = Unrecognised(f"an output, `{name}`, that is no known stage or readout", value.location)
        try:
            if name != main and (found := _as_stage(parts, value)):
                found[0].reading.outputs[name] = found[1]
                continue
            if name != main and (readout := _as_readout(reading, parts, len(readouts) + 1, name)):
                readouts.append(readout)
                continue
        except Faulty as faulty:
            problem, kind = (faulty, READOUT) if last and last.has_prefix else (faulty.as_unknown(), UNKNOWN)
        except Unrecognised as unknown:
            problem = unknown
        own = [node for node in ancestors([value]) if node.output.varying and node not in read and node not in unread]
        if own or (value.node and value.node not in unread):
            nodes = own or [node for node in [value.node] if node]
            reading = reading if kind == READOUT else Reading(spine, reading.stage)
            skips.append(Skip(nodes, len(parts) + len(readouts), reading, kind, problem))
            unread.update(nodes)
    return readouts


def _as_readout(reading: Reading, parts: Sequence[Part], number: int, name: str) -> Part | None:
    """A loss, a chain from the last block, or else steps on the maps of any blocks."""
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
            return read_output(reading, number, main.start, name)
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


def _as_stage(parts: Sequence[Part], output: Value) -> tuple[Part, Binding] | None:
    """Hidden states and attention maps."""
    found = ((part, _as_own_stage(part.reading, output)) for part in reversed(parts))
    return next(((part, binding) for part, binding in found if binding), None)


def _as_own_stage(reading: Reading, output: Value) -> Binding | None:
    for name, view in reversed(reading.stages.items()):
        if view.index.numel() != output.numel() or view.values[0].level != output.level:
            continue
        # The stage may be recorded a few copies after the tensor that is returned.
        if between([output], view.values) and all(node.kind is Kind.MOVE for node in between([output], view.values)):
            own = TensorView.whole(output)
            label = view.read([own.labels(between([output], view.values)).get(v, v.tensor * 0) for v in view.values])
            return Binding(name, label.flatten().argsort().view(output.shape))
        there = view.at(output)
        if there.is_complete and is_identity(Segment(view, there)):
            return Binding(name, bind(view, output))
    return _as_mean_of_heads(reading, output)


def _as_mean_of_heads(reading: Reading, output: Value) -> Binding | None:
    """Attention maps as nn.MultiheadAttention returns them by default."""
    softmaxes = (one.segment for one in reading.measurements if isinstance(one, Softmax))
    for name, segment in zip((name for name in reading.stages if name.endswith(".maps")), softmaxes, strict=False):
        if segment.start.values[0].level == output.level:
            probe = noise(segment.start.shape)
            expected, order = segment(probe).mean(dim=0).flatten().sort()
            actual, places = Segment(segment.start, TensorView.whole(output))(probe).flatten().sort()
            if same(actual, expected):
                return Binding(f"{name}{HEAD_MEAN}", order[places.argsort()].view(output.shape))
    return None
