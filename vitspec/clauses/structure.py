"""The clauses on how the parts are wired. The walk through the trace makes their findings."""

from vitspec.clauses.judging import judges
from vitspec.measuring.case import ModelCase
from vitspec.measuring.fingerprint import changes
from vitspec.outcome import Outcome, absent, broken, held


@judges("structure.heads")
def heads(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.heads", lambda _: "q, k and v are separate, and heads stay within a token.")


@judges("structure.residual")
def residual(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.residual", lambda _: "Each branch is added once to the untouched stream.")


@judges("structure.norm")
def norm(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.norm", lambda _: "Each branch starts with a norm over one token.")


@judges("structure.mlp")
def mlp(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.mlp", lambda whole: f"Linear, {whole.blocks[0].mlp.activation.name}, linear.")


@judges("structure.readout")
def readout(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.readout", lambda _: "Every output is a known readout of the last block.")


@judges("structure.final-norm")
def final_norm(model: ModelCase) -> Outcome:
    return model.by_recovery("structure.final-norm", lambda _: "A norm follows the last block.")


@judges("structure.locked")
def locked(model: ModelCase) -> Outcome:
    """Judged at the lock's own size."""
    if model.settings.locked is None:
        return absent("There is no lock for this implementation.")
    findings = changes(model, model.settings.locked)
    return broken(*findings) if findings else held("The architecture is the one in the lock.")
