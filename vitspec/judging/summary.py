"""What was seen of a model at one size, as plain values for the reports."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from vitspec.catalogue import CLAUSES
from vitspec.errors import VitspecError, internal_error
from vitspec.implementations.harness import Harness
from vitspec.implementations.running.scaffold import SCAFFOLD
from vitspec.measuring.by_part import compare_parts
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.layer import Layer
from vitspec.measuring.verification import verification
from vitspec.outcome import Crash, Unverified
from vitspec.recovery import wording
from vitspec.recovery.facts import facts_of
from vitspec.recovery.measurements import Windowed
from vitspec.recovery.part import PATCHES
from vitspec.recovery.parts.patches import pixels_read
from vitspec.recovery.recovered import Recovery
from vitspec.reference.parts import StemSpec
from vitspec.results import Finding, ModelSummary, PartReport, PartStatus, StageReport, WindowView
from vitspec.tolerances import TOLERANCE
from vitspec.tracing import products


def summary(model: ModelCase, findings: Sequence[Finding], training_variants: tuple[str, ...] = ()) -> ModelSummary:
    """From the studies made so far. It starts only the one without which no part could be called verified."""
    recovery, verified = model.studied(recovered), model.studied(verification)
    images = StageReport("images", (1, *model.built.input_shape))
    harness = model.built.access.harness
    if recovery is None:
        return ModelSummary(model.built.call, stages=(images,), is_layer=harness is not None)
    parts, compared = tuple(_parts(model, recovery, findings)), model.studied(compare_parts)
    seen = tuple(StageReport(name, (1, *view.shape), None, view.location) for name, view in recovery.stages.items())
    stages = (verified.stages if verified else ()) or (compared.stages if compared else ()) or seen
    if recovery.is_whole:
        variants = wording.variants(recovery.listed, recovery.weights, _class_token_is_last(recovery))
    else:
        variants = wording.part_variants(recovery.parts)
    seen_whole = ModelSummary(
        case=model.built.call,
        headline=wording.headline(recovery.listed),
        architecture=facts_of(recovery.listed) if recovery.is_whole else {},
        variants=(*variants, *recovery.variants, *training_variants),
        parts=parts,
        stages=(images, *stages),
        diverges=next((stage.name for stage in stages if (stage.error or 0) > TOLERANCE), None),
        roles=_roles(model, recovery),
        pixel_tokens=_pixel_tokens(model, recovery),
        attention=(verified.maps if verified else None) or (compared.maps if compared else None),
        windows=tuple(map(_window_view, recovery.measured(Windowed))),
    )
    return _of_the_layer(seen_whole, recovery, harness) if harness else seen_whole


def _of_the_layer(whole: ModelSummary, recovery: Recovery, harness: Harness) -> ModelSummary:
    """Without what belongs to the scaffold."""
    layer = Layer(recovery, harness)
    own = layer.parts
    names = {part.label for part in own}
    bodies = [replace(part, spec=branch.body) for part in own for _, branch in part.branches]
    return replace(
        whole,
        headline=layer.words() if whole.headline else "",
        architecture=layer.own_facts(whole.architecture),
        variants=(
            "one layer",
            *wording.part_variants(bodies if harness.lacks_norm else own),
            *recovery.variants,
        ),
        parts=tuple(part for part in whole.parts if part.name in names),
        roles={name: role for name, role in whole.roles.items() if not name.startswith(f"{SCAFFOLD}.")},
        pixel_tokens=None,
        is_layer=True,
    )


def _parts(model: ModelCase, recovery: Recovery, findings: Sequence[Finding]) -> Iterator[PartReport]:
    verified, errors, trouble = model.studied(verification), {}, ""
    if verified and verified.stages and all((stage.error or 0) <= TOLERANCE for stage in verified.stages):
        errors = dict.fromkeys(recovery.parts, 0.0)  # so each part of the reference had the model's own input
    else:
        try:
            with model.threads():
                errors = dict(model.study(compare_parts).errors)
        except (Crash, Unverified, VitspecError) as error:  # the clauses have told of it already
            trouble = f"it could not be compared with the reference ({error})"
        except Exception as error:
            trouble = f"it could not be compared with the reference ({internal_error(error)})"
    found = (*model.deviations, *findings)
    faulty = set()
    for finding in found:
        if CLAUSES[finding.clause].must and finding.clause not in model.settings.waivers:
            faulty.add(finding.stage)
    for part in recovery.parts:
        status: PartStatus = "verified"
        has_a_fault = bool(part.reading.faults) and part not in recovery.accepted
        if has_a_fault or part.reading.stage in faulty or errors.get(part, 0) > TOLERANCE:
            status = "failed"
        elif part.unknown or part not in errors or part in recovery.accepted:
            status = "accepted" if part in recovery.accepted else "opaque"
        reason, location = (part.unknown.reason, part.unknown.location) if part.unknown else (trouble, None)
        accepted = recovery.accepted.get(part, "")
        if accepted and part.reading.faults:
            reason = "it has a waived fault, which the reference cannot express"
        stages = (
            *part.reading.stages,
            *(output.stage for output in part.reading.outputs.values() if output.is_readout),
        )
        location = location or part.location
        stages, can_be_accepted = stages or (part.name,), status == "opaque" and recovery.is_a_transformer
        yield PartReport(
            part.label, part.kind, status, part.module, location, reason, accepted, stages, can_be_accepted
        )


def _window_view(one: Windowed) -> WindowView:
    """The frames of a clip lie below each other."""
    seen, expected = (marks.view(-1, one.grid[-1]).tolist() for marks in (one.visible, one.expected))
    return WindowView(one.name, divmod(one.query, one.grid[-1]), seen, expected)


def _class_token_is_last(recovery: Recovery) -> bool:
    starts = recovery.stages["tokens"].index[:, 0]
    return bool(starts[0] > starts[-1])


def _roles(model: ModelCase, recovery: Recovery) -> dict[str, str]:
    roles: dict[str, list[str]] = {name: [] for name in model.contents.tensors if name in model.contents.trainable}
    for role, source in recovery.weights.items():
        for name in source.names:
            roles.setdefault(name, []).append(wording.role_in_words(role))
    otherwise = "unused" if recovery.is_whole else "not known"
    return {name: ", ".join(dict.fromkeys(found)) or otherwise for name, found in roles.items()}


def _pixel_tokens(model: ModelCase, recovery: Recovery) -> list[list[int]] | None:
    """The row of the first linear layer that reads each pixel of the first channel."""
    first = recovery.parts[0]
    if first.kind != PATCHES or isinstance(first.spec, StemSpec) or len(model.built.input_shape) != 3:
        return None
    if not all(map(products.is_plain, first.reading.spine.products(1))):
        return None
    pixels = pixels_read(recovery.parts[0].reading.spine)
    _, height, width = model.built.input_shape
    tokens = torch.arange(len(pixels))[:, None].expand_as(pixels)
    first_channel = (pixels >= 0) & (pixels < height * width)
    plane = torch.full((height * width,), -1).index_put((pixels[first_channel],), tokens[first_channel])
    return plane.view(height, width).tolist()
