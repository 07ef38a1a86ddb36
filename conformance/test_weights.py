"""Weights: the model at its own size, on the checkpoint that `--weights` names."""

from vitspec.toolkit import Crash, Held, NotApplicable, Overflow, Unverified, clause, finding, some, trained

FLOAT16_MAX = 65504


@clause("weights.finite")
def test_finite(builds):
    """The trained weights, and the output on them, hold no NaN or infinity.

    A run that diverged still saves its checkpoint, and that still loads.
    """
    run = trained(builds)
    if run.not_finite:
        names = some([f"`{name}`" for name in run.not_finite])
        hold = "holds" if len(run.not_finite) == 1 else "hold"
        seen = f"In the checkpoint, {names} {hold} NaN or infinity."
        yield finding(seen, "Use an earlier checkpoint.", run.first_uses.get(run.not_finite[0]), case=run.case)
    elif not run.is_output_finite:
        seen = "On the trained weights, the output has NaN or infinite values in float32."
        hint = "Look for a weight that is far too large, or a negative running variance."
        yield finding(seen, hint, run.first_not_finite, case=run.case)
    return Held(f"{run.tensors} tensors and the output on them are finite.")


@clause("weights.range")
def test_float16(builds):
    """On the trained weights, no activation *should* overflow float16.

    Training grows a few channels far beyond the others.
    """
    run = measured(builds)
    if not run.is_output_finite:
        raise Unverified("The output is not finite in float32.", None, "weights.finite")
    if isinstance(run.overflow, Overflow):
        seen = f"On the trained weights, an activation overflows float16, which ends at {FLOAT16_MAX}."
        if run.overflow.largest > FLOAT16_MAX:
            seen += f" In float32 this line reaches {run.overflow.largest:.2g}."
        yield finding(seen, "Run it in bfloat16, or keep this step in float32.", run.overflow.location, case=run.case)
    elif run.overflow:
        raise Unverified(str(run.overflow))
    return Held("No activation overflows float16 on random images.")


@clause("weights.distinct")
def test_blocks_differ(builds):
    """No two blocks *should* hold the same weights, as they do when a conversion's loop reads one index throughout."""
    run = measured(builds)
    if run.twins is None:
        raise NotApplicable("No two of its modules have the same shapes.")
    if run.twins:
        pairs = some([f"`{second}` and `{first}`" for first, second in run.twins], "; ")
        _, copy = run.twins[0]
        inside = [location for name, location in run.first_uses.items() if name.startswith(f"{copy}.")]
        hint = "Was one block copied over another, or were all built from one and never trained?"
        yield finding(f"In the checkpoint, {pairs} hold identical weights.", hint, inside[-1], case=run.case)
    return Held("No two blocks hold the same weights.")


def measured(builds):
    try:
        return trained(builds)
    except Crash as crash:
        raise Unverified("The model crashes on its trained weights.", crash.location, "weights.finite") from None
