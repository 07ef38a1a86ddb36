"""The clauses on scale: of the logits, and of the model with its sizes."""

from typing import Any

from vitspec.clauses.judging import judges
from vitspec.measuring import resolution as resampling
from vitspec.measuring.batch import batch
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import flops_formula, parameter_counts
from vitspec.outcome import Outcome, broken, held
from vitspec.recovery.views import Segment, noise
from vitspec.reference.architecture import Architecture
from vitspec.results import Finding
from vitspec.tracing.replay import replay

LARGE_LOGITS = 3000.0  # exp overflows float64 at 710
FLOPS_SLACK = 1.02  # for a small extra head, which no formula could know of


@judges("scaling.attention")
def attention(model: ModelCase) -> Outcome:
    def seen(whole: Architecture) -> str:
        attn = whole.blocks[0].attn
        return f"The factor is {attn.scale:.4g} = 1/sqrt({attn.head_size})."

    return model.by_recovery("scaling.attention", seen)


@judges("scaling.softmax")
def softmax(model: ModelCase) -> Outcome:
    overflows = []
    for scores, weights, factor in model.recovery.softmaxes.values():
        segment, logits = Segment(scores, weights), noise(scores.shape) * LARGE_LOGITS / (factor or 1)
        # Rows that are all far below zero underflow to 0/0, which is the same fault.
        logits[:, 0] -= 4 * LARGE_LOGITS / (factor or 1)
        if not segment(logits).isfinite().all():
            results = replay([node.output for node in segment.path], scores.fill(logits))
            culprit = next(
                node for node, one in zip(segment.path, results, strict=True) if (one.isnan() | one.isposinf()).any()
            )
            seen = "The attention weights are not finite for logits in the thousands: exp overflows."
            overflows.append(
                Finding(
                    "scaling.softmax",
                    seen,
                    "Subtract each row's maximum first, or use torch.softmax.",
                    culprit.location,
                    2,
                )
            )
    if overflows:
        return broken(*overflows, *(one for one in model.recovery.findings if one.clause == "scaling.softmax"))
    return model.by_recovery("scaling.softmax", lambda _: "The weights are a softmax over keys, and do not overflow.")


@judges("scaling.parameters")
def parameters(model: ModelCase) -> Outcome:
    whole, sites, findings = model.architecture, model.recovery.sites, []
    observed: dict[str, tuple[set[Any], str | None]] = {
        "patch": ({whole.patch_size}, "patch_size"),
        "width": ({whole.width}, "width"),
        "depth": ({len(whole.blocks)}, None),
        "heads": ({block.attn.heads for block in whole.blocks}, "blocks.0.attn"),
        "head_size": ({block.attn.head_size for block in whole.blocks}, "blocks.0.attn"),
    }
    for size, (values, site) in observed.items():
        declared = model.built.declared.get(size)
        if declared and values != {declared.value}:
            found = " and ".join(map(str, sorted(values)))
            asked = f"{size.replace('_', ' ')} {declared.value}"
            seen = f"The argument `{declared.argument}` asks for {asked}, but the model has {found}."
            location = sites.get(site or "", model.location)
            findings.append(
                Finding("scaling.parameters", seen, "Pass the argument on to where it is needed.", location)
            )
    in_use, formula, odd = parameter_counts(model)
    if in_use != formula:
        seen = f"{in_use:,} parameters are in use, where the formula gives {formula:,}; see `{odd}`."
        findings.append(
            Finding("scaling.parameters", seen, "Each part needs parameters of its own, and no more.", model.location)
        )
    return broken(*findings) if findings else held(f"{in_use:,} parameters are in use, as the formula gives.")


@judges("scaling.compute")
def compute(model: ModelCase) -> Outcome:
    formula, study = model.batch * flops_formula(model.architecture), model.study(batch)
    seen = f"A batch of {model.batch} takes {study.flops:,} FLOPs; the formula gives {formula:,}."
    if study.flops > FLOPS_SLACK * formula:
        hint = "Something is computed twice, thrown away, or computed for all pairs of images."
        return broken(Finding("scaling.compute", seen, hint, study.wasteful_at))
    return held(seen)


@judges("scaling.resolution")
def resolution(model: ModelCase) -> Outcome:
    return resampling.judge(model)
