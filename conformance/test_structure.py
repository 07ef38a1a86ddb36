"""Structure: the parts of a block and of the head, and how they are joined."""

from itertools import combinations

import torch

from vitspec.measuring.fingerprint import changes
from vitspec.outcome import NotApplicable
from vitspec.recovery.measurements import (
    Block,
    BranchNorm,
    BranchSum,
    FinalNorm,
    Mlp,
    Norm,
    Pooled,
    Projections,
    Readout,
)
from vitspec.recovery.views import NEARLY
from vitspec.reference.parts import ActivationSpec, DenseSpec
from vitspec.rules import clause, finding

SUM = "Expected x = x + branch(norm(x))."
PRE_NORM = "A ViT is pre-norm: x = x + branch(norm(x))."
BLOCK = "A block is attention, then an MLP."


@clause("structure.heads")
def test_heads(parts):
    """q, k and v are separate projections of the whole token, and heads split and merge within a token.

    A reshape without its transpose deals one token's features out to other tokens, and no shape shows it.
    """
    yield from parts.violations("structure.heads")
    for made in parts.of(Projections):
        for (first, ours), (second, theirs) in combinations(made.rows.items(), 2):
            if torch.isin(ours, theirs).any():
                seen = f"The {second} are made with the same weights as the {first}."
                yield made.finding(seen, "q, k and v each need a projection of their own.", made.reused_at)
        if any(len(rows.unique()) < len(rows) for rows in made.rows.values()):
            yield made.finding("Several heads have the same weights.", "Give each head its own projection.")
    return "q, k and v are separate, and heads stay within a token."


@clause("structure.residual")
def test_residual(parts):
    """Each branch is added once, at weight 1 or a learned one, to the untouched stream.

    The identity path is what lets a deep stack train. A shallow model hides its loss.
    """
    yield from parts.violations("structure.residual")
    for total in parts.of(BranchSum):
        if total.skip_weight == 0:
            yield total.finding(f"The {total.branch} replaces the stream: there is no skip connection.", SUM)
        elif total.adds_to_norm:
            seen = f"The {total.branch} is added to the normalised stream, not to the stream itself."
            yield total.finding(seen, f"{SUM} Do not overwrite x with norm(x).", origin=total.normalised_at)
        elif abs(total.skip_weight - 1) > NEARLY:
            twice = ", as if it were added twice" if abs(total.skip_weight - 2) < NEARLY else ""
            yield total.finding(
                f"Around the {total.branch}, the stream has weight {total.skip_weight:.4g}{twice}.", SUM
            )
        if abs(total.branch_weight - 1) > NEARLY:
            seen = f"The {total.branch} is added with weight {total.branch_weight:.4g}, not 1."
            yield total.finding(seen, SUM, constant=total.branch_weight)
    return "Each branch is added once to the untouched stream."


@clause("structure.norm")
def test_norm(parts):
    """Each branch starts with a norm over one token's features.

    A norm after the sum, or over tokens or the batch, is another architecture: it trains differently, and pre-norm
    weights mean nothing in it.
    """
    yield from parts.violations("structure.norm")
    for norm in parts.of(BranchNorm):
        if norm.placement is None:
            yield norm.finding(f"No norm comes before the {norm.branch}.", PRE_NORM)
        elif norm.placement == "post":
            seen = f"The norm comes after the sum (post-norm), so the {norm.branch} reads the raw stream."
            yield norm.finding(seen, f"{PRE_NORM} nn.TransformerEncoderLayer needs norm_first=True.")
        elif norm.placement == "res-post":
            seen = (
                f"The norm comes at the end of the branch (res-post-norm), so the {norm.branch} reads the raw stream."
            )
            yield norm.finding(seen, PRE_NORM)
    return "Each branch starts with a norm over one token."


@clause("structure.norm")
def test_layer_norm(parts):
    """A LayerNorm divides by sqrt(variance + eps), where the variance divides by D."""
    for norm in parts.of(Norm):
        if norm.spec.unbiased:
            seen = "The norm divides the variance by D - 1, which is the default of torch.var and torch.std."
            yield norm.finding(seen, "LayerNorm divides by D. Pass correction=0.")
        if norm.spec.eps_outside and norm.spec.kind == "layer":
            seen = "The norm adds eps to the standard deviation."
            yield norm.finding(seen, "LayerNorm adds it to the variance: sqrt(var + eps).")


@clause("structure.mlp")
def test_mlp(parts):
    """The MLP is a linear layer, one known non-linearity or gate, and a linear layer.

    Without the non-linearity the two layers are one. With a mistyped constant, no other library can run the
    weights.
    """
    yield from parts.violations("structure.mlp")
    for mlp in parts.of(Mlp):
        if mlp.activation.name == "identity":
            seen = "There is no non-linearity between the MLP's two layers" + (
                "." if mlp.gated else ", so they act as one."
            )
            yield mlp.finding(seen, "Apply GELU, or another activation, to the first layer's output.")
    return " ".join(dict.fromkeys(f"Linear, {mlp.activation.name}, linear." for mlp in parts.of(Mlp)))


@clause("structure.mlp")
def test_block(parts):
    """An MLP follows each attention."""
    for block in parts.of(Block):
        if block.after_attention == "attention":
            yield block.finding("Attention follows attention, with no MLP between.", BLOCK)
        elif block.after_attention != "mlp":
            yield block.finding("No MLP follows this attention.", BLOCK)


@clause("structure.readout")
def test_pooling(parts):
    """The head reads the class token, or a known pooling of all the patches.

    An index that is off by one reads a patch.
    """
    yield from parts.violations("structure.readout")
    for pooled in parts.of(Pooled):
        hint = (
            "Read the class token where it was put."
            if pooled.prefix
            else "There is no class token, so pool the patches."
        )
        for patch in (token - pooled.prefix for token in pooled.tokens if token >= pooled.prefix):
            yield pooled.finding(f"The head reads patch {patch} as if it were a class token.", hint)


@clause("structure.readout")
def test_logits(parts):
    """The model returns logits, log-probabilities or features.

    A softmax before the loss's own flattens the gradients.
    """
    for readout in parts.of(Readout):
        dense = [number for number, step in enumerate(readout.steps) if isinstance(step, DenseSpec)]
        last = list(zip(readout.steps, readout.lines, strict=True))[dense[-1] + 1 if dense else 0 :]
        for step, line in ((step, line) for step, line in last if isinstance(step, ActivationSpec)):
            is_log_probability = step.name == "log_softmax" and len(last) == 1
            is_pooler = step.name == "tanh" and dense and readout.may_be_features  # BERT's: a linear layer and tanh
            if not (is_log_probability or is_pooler):
                what = "probabilities" if step.name == "softmax" else f"logits that have gone through {step.name}"
                hint = "Return the logits: cross-entropy applies its own softmax."
                yield readout.finding(f"The model returns {what}.", hint, line)
    return "Every output is a known readout of the last block."


@clause("structure.final-norm")
def test_final_norm(parts):
    """A norm *should* stand between the last block and the head.

    In a pre-norm model nothing else bounds the stream, which grows with depth.
    """
    if not (norm := parts.one(FinalNorm)).found:
        seen = "No norm stands between the last block and the head."
        yield norm.finding(seen, "Nothing else bounds a pre-norm stream. Add a LayerNorm.")
    return "A norm follows the last block."


@clause("structure.locked")
def test_locked(model):
    """The architecture is the one in the lock file, where there is one.

    Released checkpoints still load after a change of eps, GELU flavour or pooling, and then compute something else.
    """
    if model.settings.locked is None:
        raise NotApplicable("There is no lock for this implementation.")
    hint = "Released checkpoints would load, and compute something else. If that is meant, run `vitspec lock` again."
    for seen, location in changes(model, model.settings.locked):
        yield finding(seen, hint, location)
    return "The architecture is the one in the lock."
