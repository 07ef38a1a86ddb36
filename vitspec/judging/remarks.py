"""What a result tells beside its checks: the notes, the variants of train mode and the worst error."""

from vitspec.judging.cases import Cases
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.train_mode import training
from vitspec.measuring.trained import run_on_checkpoint
from vitspec.outcome import Agreement, Note, Remark
from vitspec.reference.parts import PoolSpec, walk


def notes(cases: Cases) -> tuple[str, ...]:
    """Collect the notes of the loader, of recovery, of the rules and on the checkpoint, each once."""
    found = []
    for model in cases.models.values():
        found += _notes_on_parts(model)
        found += [remark.text for remark in _remarks(cases, model) if isinstance(remark, Note)]
    if cases.settings.weights is not None:
        checkpoint = cases.builds.studied(run_on_checkpoint)
        if checkpoint:
            found += checkpoint.notes
    return (*cases.implementation.notes, *dict.fromkeys(found))


def worst_error(cases: Cases) -> float | None:
    """Return the worst error against the reference at any size, or None if no model was compared whole."""
    errors = []
    for model in cases.models.values():
        errors += [remark.error for remark in _remarks(cases, model) if isinstance(remark, Agreement)]
    return max(errors, default=None)


def training_variants(cases: Cases) -> tuple[str, ...]:
    """List the variants that only train mode has shown, at any size."""
    variants: list[str] = []
    for model in cases.models.values():
        in_training = model.studied(training)
        if in_training:
            variants += in_training.variants
    return tuple(dict.fromkeys(variants))


def _remarks(cases: Cases, model: ModelCase) -> list[Remark]:
    remarks: list[Remark] = []
    for outcome in cases.outcomes_of(model):
        remarks += outcome.remarks
    return remarks


def _notes_on_parts(model: ModelCase) -> list[str]:
    recovery = model.studied(recovered)
    if recovery is None:
        return []
    found = []
    if not recovery.is_a_transformer and any(map(recovery.opaque_at, model.settings.accept)):
        found.append("`accept` has no effect, since this model has no residual stream with branches that mix tokens.")
    for spec in walk(tuple(part.spec for part in recovery.parts)):
        if not isinstance(spec, PoolSpec):
            continue
        for pooling in spec.parts:
            count = len(pooling.tokens)  # a single one is the class token, which many models take in
            if pooling.how == "mean" and pooling.patches and count > 1:
                found.append(f"The mean takes in {count} tokens that are no patches. Registers are usually left out.")
    return found
