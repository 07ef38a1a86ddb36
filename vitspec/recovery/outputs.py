"""Bind each of a model's outputs to a stage of the reference, and judge the main one."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from vitspec.recovery.blocks import BlockWalk
from vitspec.recovery.norms import is_identity
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.readout import Readout, bind, read_readout
from vitspec.recovery.views import Segment, TensorView, noise, same
from vitspec.reference import architecture as specs
from vitspec.tracing.graph import Kind, Trace, Value, between

HEAD_MEAN = ".mean"  # after the name of a stage of attention maps: their mean over the heads


@dataclass(frozen=True, eq=False)
class Binding:
    """One of the model's outputs, as elements of a stage of the reference."""

    stage: str
    index: Tensor  # shaped like the output for one image

    @property
    def is_readout(self) -> bool:
        return self.stage.startswith("outputs.")


def with_head_means(stages: Mapping[str, Tensor], bindings: Mapping[str, Binding]) -> dict[str, Tensor]:
    """The reference's stages, and those derived from them that an output is bound to."""
    wanted = (binding.stage for binding in bindings.values() if binding.stage.endswith(HEAD_MEAN))
    return {**stages, **{name: stages[name.removesuffix(HEAD_MEAN)].mean(dim=1) for name in wanted}}


def main_output(trace: Trace) -> str | None:
    """The deepest, and of those the smallest: logits rather than the features that they come from."""
    outputs = {
        name: value for name, value in trace.outputs.items() if value.varying and value.tensor.is_floating_point()
    }
    return min(outputs, key=lambda name: (-outputs[name].level, outputs[name].tensor.numel()), default=None)


def read_outputs(
    reading: Reading, main: str, stream: TensorView, prefix: int
) -> tuple[list[Readout], dict[str, Binding]]:
    readouts: list[Readout] = []
    outputs: dict[str, Binding] = {}
    for name, value in sorted(reading.trace.outputs.items(), key=lambda item: item[0] != main):
        if not value.varying or not value.tensor.is_floating_point():
            continue
        if name != main and (binding := _as_stage(reading, value)):
            outputs[name] = binding
        elif value in stream.values or between(stream.values, [value]):
            readouts.append(read_readout(reading, f"readouts.{len(readouts)}", stream, prefix, value))
            outputs[name] = Binding(f"outputs.{len(readouts) - 1}", readouts[-1].index)
        else:
            raise Unrecognised(
                f"an output, `{name}`, that is neither a known stage nor read from the last block", value.location
            )
    return readouts, outputs


def _as_stage(reading: Reading, output: Value) -> Binding | None:
    """Hidden states and attention maps."""
    for name, view in reversed(reading.stages.items()):
        if view.index.numel() != output.tensor.numel() or view.values[0].level != output.level:
            continue
        # The stage may be recorded a few copies after the tensor that is returned.
        if between([output], view.values) and all(node.kind is Kind.MOVE for node in between([output], view.values)):
            own = TensorView.whole(output)
            label = view.read([own.labels(between([output], view.values)).get(v, v.tensor * 0) for v in view.values])
            return Binding(name, label.flatten().argsort().view(output.tensor.shape))
        there = view.at(output)
        if there.is_complete and is_identity(Segment(view, there)):
            return Binding(name, bind(view, output))
    return _as_mean_of_heads(reading, output)


def _as_mean_of_heads(reading: Reading, output: Value) -> Binding | None:
    """Attention maps as nn.MultiheadAttention returns them by default."""
    for part, (scores, weights, _) in reading.softmaxes.items():
        if f"{part}.maps" in reading.stages and scores.values[0].level == output.level:
            probe = noise(scores.shape)
            expected, order = Segment(scores, weights)(probe).mean(dim=0).flatten().sort()
            actual, places = Segment(scores, TensorView.whole(output))(probe).flatten().sort()
            if same(actual, expected):
                return Binding(f"{part}.maps{HEAD_MEAN}", order[places.argsort()].view(output.tensor.shape))
    return None


def judge_main(reading: Reading, readout: Readout, outputs: int, blocks: BlockWalk) -> None:
    steps, part = readout.steps, "readouts.0"
    if steps and isinstance(steps[0], specs.AverageSpec):
        steps, part = steps[0].heads[0], "readouts.0.0.heads.0"
    dense = [number for number, step in enumerate(steps) if isinstance(step, specs.DenseSpec)]
    end = reading.sites.get(f"{part}.{len(steps) - 1}") or blocks.stream.location
    last = blocks.blocks[-1]
    post_norm = last is not None and last.mlp_residual.placement == "post"
    if not post_norm and not any(isinstance(step, specs.NormSpec) for step in steps[: dense[0] if dense else None]):
        location = reading.sites.get(f"{part}.{dense[0]}") if dense else end
        seen = "No norm stands between the last block and the head."
        reading.find("structure.final-norm", seen, "Nothing else bounds a pre-norm stream. Add a LayerNorm.", location)
    tail = steps[dense[-1] + 1 :] if dense else steps
    for step in tail:
        if isinstance(step, specs.NormSpec) and dense:
            raise Unrecognised("a norm after the last linear layer", end)
        if not isinstance(step, specs.ActivationSpec) or (
            step.name == "log_softmax" and step is tail[-1] and len(tail) == 1
        ):
            continue
        # A linear layer and tanh at the model's width is BERT's pooler, which gives features.
        if step.name == "tanh" and dense and (outputs > 1 or readout.index.numel() == blocks.stream.shape[1]):
            continue
        what = "probabilities" if step.name == "softmax" else f"logits that have gone through {step.name}"
        hint = "Return the logits: cross-entropy applies its own softmax."
        reading.find(
            "structure.readout",
            f"The model returns {what}.",
            hint,
            reading.sites.get(f"{part}.{steps.index(step, dense[-1] if dense else 0)}"),
        )
