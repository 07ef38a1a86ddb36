"""Compare each part with the reference's, on the model's own input to it, so that no fault spoils what follows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase
from vitspec.numerics import relative_error
from vitspec.recovery.part import Part
from vitspec.recovery.rebuilding import build_part
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import ChainSpec
from vitspec.reference.parts.base import IMAGES, called
from vitspec.reference.watching import watching
from vitspec.results import AttentionMaps, StageReport
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.replay import replay

FRESH = 7919  # added to the seed, for weights that recovery never saw


@dataclass(frozen=True)
class PartComparison:
    errors: Mapping[Part, float]  # of each part that the reference can express
    stages: tuple[StageReport, ...]
    maps: AttentionMaps | None


@torch.no_grad()
def compare_parts(model: ModelCase) -> PartComparison:
    weights, image = model.draw(FRESH), model.images(1, salt=2)
    parts = [(part, part.start, part.end) for part in model.recovery.parts if part.spec and part.start and part.end]
    views = [
        view
        for part, start, end in parts
        for view in (start.view, end.view, *part.reading.stages.values(), *part.reading.taps.values())
    ]
    actual = replayed(model, views, weights, image)
    errors, stages, maps = {}, [], None
    for part, start, end in parts:
        earlier = {stage: _as_stage(model, stage, actual[view]) for stage, view in part.reading.taps.items()}
        expected, attention = _reference(model, part, weights, actual[start.view], earlier)
        found = {
            name: (view, attention if name.endswith(".maps") else expected)
            for name, view in part.reading.stages.items()
        }
        bound = (binding.stage for binding in part.reading.outputs.values() if binding.is_readout)
        found = found or {next(bound, part.name): (end.view, expected)}
        for name, (view, tensor) in found.items():
            tensor = leading(tensor, view)
            stages.append(StageReport(name, (1, *view.shape), relative_error(actual[view], tensor), view.location))
            maps = maps or diverging_maps(name, actual[view], tensor)
        errors[part] = max(stage.error or 0 for stage in stages[-len(found) :])
    return PartComparison(errors, tuple(stages), maps)


def replayed(
    model: ModelCase, views: Iterable[TensorView], weights: Mapping[str, Tensor], image: Tensor
) -> dict[TensorView, Tensor]:
    """The model's own operators, run again on other weights and one other image."""
    trace, views = model.trace, list(views)
    values = list(dict.fromkeys(value for view in views for value in view.values))
    given = {trace.image: image} | {value: weights[name] for name, value in trace.named.items()}
    tensors = dict(zip(values, replay(values, given), strict=True))
    return {view: view.read([tensors[value] for value in view.values]) for view in views}


def leading(expected: Tensor, view: TensorView) -> Tensor:
    """A last block may compute only the tokens that are read, which come first."""
    return expected[..., : view.shape[-2], :] if expected.ndim == len(view.shape) > 1 else expected


def _as_stage(model: ModelCase, stage: str, tokens: Tensor) -> Tensor:
    """As the reference has it."""
    image = model.recovery.parts[0].start
    return tokens.T.reshape(1, *image.view.shape) if stage == IMAGES and image else tokens[None]


def diverging_maps(stage: str, actual: Tensor, expected: Tensor) -> AttentionMaps | None:
    if not stage.endswith(".maps") or relative_error(actual, expected) <= TOLERANCE:
        return None
    head = int((actual - expected).abs().amax((1, 2)).argmax())
    return AttentionMaps(stage, actual[head].tolist(), expected[head].tolist())


def _reference(
    model: ModelCase, part: Part, weights: Mapping[str, Tensor], x: Tensor, earlier: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """What the reference's part gives, laid out like the model's, and its attention weights if it has any."""
    assert part.spec and part.start
    clauses = model.unwaived(one for one in model.deviations if one.stage == part.reading.stage)
    spec = part.spec.without_deviations(clauses)
    if isinstance(spec, ChainSpec) and "structure.readout" in clauses:
        spec = spec.giving_logits(part.start.stream.prefix)
    module = build_part(spec, part.start.stream, part.role, part.reading.sources, weights)
    with watching(module) as seen:
        output = called(module, x[None], earlier)[0]
    return output if part.index is None else output.take(part.index), seen.get("attn.maps", output[None])[0]
