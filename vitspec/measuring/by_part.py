"""Compare each part with the reference's, on the model's own input to it, so that no fault spoils what follows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs, relative_error
from vitspec.recovery.part import Part
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import mapped
from vitspec.reference.parts.base import IMAGES, called
from vitspec.reference.watching import watching
from vitspec.results import AttentionMaps, StageReport
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.graph import Trace, Value
from vitspec.tracing.replay import Edits, replay

FRESH = 7919  # added to the seed, for weights that recovery never saw


@dataclass(frozen=True)
class PartComparison:
    errors: Mapping[Part, float]  # of each part that the reference can express
    stages: tuple[StageReport, ...]
    maps: AttentionMaps | None


@torch.no_grad()
def compare_parts(model: ModelCase) -> PartComparison:
    """Replay the model on fresh weights and a fresh image, and hold each part that was read against the reference's."""
    weights, image = model.draw(FRESH), model.images(1, salt=2)
    parts = [(part, part.start, part.end) for part in model.recovery.parts if part.spec and part.start and part.end]
    views = []
    for part, start, end in parts:
        views += [start.view, end.view, *part.reading.stages.values(), *part.reading.taps.values()]
    actual = replayed(model, views, weights, image)

    errors, stages, maps = {}, [], None
    for part, start, end in parts:
        earlier = {stage: _as_stage(model, stage, actual[view]) for stage, view in part.reading.taps.items()}
        output, attention = _reference(model, part, weights, actual[start.view], earlier)
        errors[part] = 0.0
        for name, view in (part.reading.stages or {_label(part): end.view}).items():
            expected = leading(attention if name.endswith(".maps") else output, view)
            error = relative_error(actual[view], expected)
            stages.append(StageReport(name, (1, *view.shape), error, view.location))
            errors[part] = max(errors[part], error)
            maps = maps or diverging_maps(name, actual[view], expected)
    return PartComparison(errors, tuple(stages), maps)


def _label(part: Part) -> str:
    """Name the result of a part that has no stages: by the readout that it gives, or else by its own name."""
    for binding in part.reading.outputs.values():
        if binding.is_readout:
            return binding.stage
    return part.name


def replayed(
    model: ModelCase, views: Iterable[TensorView], weights: Mapping[str, Tensor], image: Tensor
) -> dict[TensorView, Tensor]:
    """Run the model's own operators again, on other weights and one other image, and read these views."""
    views = list(views)
    needed: dict[Value, None] = {}
    for view in views:
        needed |= dict.fromkeys(view.values)
    tensors = dict(zip(needed, replay(list(needed), inputs_of(model.trace, weights, image)), strict=True))
    results = {}
    for view in views:
        results[view] = view.read([tensors[value] for value in view.values])
    return results


def inputs_of(trace: Trace, weights: Mapping[str, Tensor], image: Tensor) -> dict[Value, Tensor]:
    """Return what to give a replay of the trace, for it to run on these weights and this image."""
    return {trace.image: image} | {value: weights[name] for name, value in trace.named.items()}


def replayed_outputs(
    trace: Trace, names: Collection[str], given: Mapping[Value, Tensor], edits: Edits | None = None
) -> Outputs:
    """Replay a trace with some of its values given, and return the outputs of these names."""
    results = replay([trace.outputs[name] for name in names], given, edits or {})
    return dict(zip(names, results, strict=True))


def leading(expected: Tensor, view: TensorView) -> Tensor:
    """Cut the reference's tokens down to those of the view. A last block may compute only those that are read."""
    return expected[..., : view.shape[-2], :] if expected.ndim == len(view.shape) > 1 else expected


def _as_stage(model: ModelCase, stage: str, tokens: Tensor) -> Tensor:
    """Lay out an earlier stage of the model as the reference has it."""
    image = model.recovery.parts[0].start
    if stage == IMAGES and image:
        return tokens.T.reshape(1, *image.view.shape)
    return tokens[None]


def diverging_maps(stage: str, actual: Tensor, expected: Tensor) -> AttentionMaps | None:
    """Return the attention weights of the head that is furthest off, if this stage holds any that are."""
    if not stage.endswith(".maps") or relative_error(actual, expected) <= TOLERANCE:
        return None
    head = int((actual - expected).abs().amax((1, 2)).argmax())
    return AttentionMaps(stage, actual[head].tolist(), expected[head].tolist())


def _reference(
    model: ModelCase, part: Part, weights: Mapping[str, Tensor], x: Tensor, earlier: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return what the reference's part gives, laid out like the model's, and its attention weights if it has any."""
    assert part.spec and part.start
    clauses = model.unwaived(found for found in model.deviations if found.stage == part.reading.stage)
    spec = mapped(part.spec, model.correction(clauses, part))
    module = build_part(spec, part.start.stream, part.role, part.reading.sources, weights)
    with watching(module) as seen:
        output = called(module, x[None], earlier)[0]
    attention = seen.get("attn.maps", output[None])[0]
    if part.index is not None:
        output = output.take(part.index)
    return output, attention
