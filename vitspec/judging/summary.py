"""What was seen of one specimen, as plain values for the reports."""

import torch

from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.verification import verification
from vitspec.recovery import facts
from vitspec.recovery.walk import Recovery
from vitspec.results import TOLERANCE, ModelSummary, StageReport


def summary(model: ModelCase, training_variants: tuple[str, ...] = ()) -> ModelSummary:
    """From the studies made so far: it starts none."""
    recovery, verified = model.studied(recovered), model.studied(verification)
    images = StageReport("images", (1, *model.built.input_shape))
    if recovery is None:
        return ModelSummary(model.built.call, stages=(images,))
    seen = tuple(StageReport(name, (1, *view.shape), None, view.location) for name, view in recovery.stages.items())
    stages = verified.stages if verified and verified.stages else seen
    whole = recovery.architecture
    variants = facts.variants(whole, recovery.weights, _class_token_is_last(recovery)) if whole else ()
    return ModelSummary(
        case=model.built.call,
        headline=facts.headline(whole) if whole else "",
        architecture=facts.flatten(whole) if whole else {},
        variants=(*variants, *training_variants),
        stages=(images, *stages),
        diverges=next((stage.name for stage in stages if (stage.error or 0) > TOLERANCE), None),
        roles=_roles(model, recovery),
        pixel_tokens=_pixel_tokens(model, recovery),
        attention=verified.maps if verified else None,
    )


def _class_token_is_last(recovery: Recovery) -> bool:
    starts = recovery.stages["tokens"].index[:, 0]
    return bool(starts[0] > starts[-1])


def _roles(model: ModelCase, recovery: Recovery) -> dict[str, str]:
    roles: dict[str, list[str]] = {name: [] for name in model.contents.tensors if name in model.contents.trainable}
    for role, source in recovery.weights.items():
        for name in source.names:
            roles.setdefault(name, []).append(facts.role_in_words(role))
    otherwise = "unused" if recovery.architecture else "not known"
    return {name: ", ".join(dict.fromkeys(found)) or otherwise for name, found in roles.items()}


def _pixel_tokens(model: ModelCase, recovery: Recovery) -> list[list[int]] | None:
    """For the first channel."""
    if recovery.pixels is None:
        return None
    _, height, width = model.built.input_shape
    tokens = torch.arange(len(recovery.pixels))[:, None].expand_as(recovery.pixels)
    first_channel = (recovery.pixels >= 0) & (recovery.pixels < height * width)
    plane = torch.full((height * width,), -1).index_put((recovery.pixels[first_channel],), tokens[first_channel])
    return plane.view(height, width).tolist()
