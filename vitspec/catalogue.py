"""The clauses of the specification, by id. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clause:
    id: str
    rule: str
    must: bool = True  # a "should" only warns
    is_brief: bool = False  # a breach changes no result at the model's own size, so its warning takes one line
    needs_weights: bool = False  # it is judged only on a checkpoint, at the model's own size


_IN_ORDER = (
    Clause("shape.output", "Every accepted size and every batch gives [B,K], or a backbone's features."),
    Clause("shape.stages", "Images become [B,N,D], then [B,T,D], and each block keeps [B,T,D]."),
    Clause("shape.patches", "Each patch token is one shared projection of one tile, and the tiles cover the image."),
    Clause("shape.grid", "Tokens that are laid out, merged, selected or restored each keep their own place."),
    Clause(
        "shape.refusal", "An image that does not divide into patches is refused or padded.", must=False, is_brief=True
    ),
    Clause("permutation.batch", "An image's result depends neither on its slot nor on the other images."),
    Clause("permutation.reach", "The output depends on every patch, and every token can attend to every other."),
    Clause("permutation.sensitive", "Swapping patches changes the result, and no two positions are equal."),
    Clause("permutation.invariant", "Without positions, shuffling patches changes nothing but token order."),
    Clause("permutation.geometry", "Position tables and relative indices fit the grid.", must=False),
    Clause("scaling.attention", "The factor on q·k is d^-0.5 in every block."),
    Clause("scaling.softmax", "The weights are a softmax over keys, finite for logits in the thousands."),
    Clause("scaling.parameters", "Each size argument takes effect, and the parameter count fits the formula."),
    Clause("scaling.compute", "The counted FLOPs stay within the closed formula.", must=False, is_brief=True),
    Clause("scaling.resolution", "At another image size, positions are resampled in 2-D.", must=False, is_brief=True),
    Clause("structure.heads", "q, k and v are separate projections; heads split and merge within a token."),
    Clause("structure.windows", "Windows tile the grid, go back where they came from, and keep its edges apart."),
    Clause("structure.residual", "Each branch is added once, at weight 1 or a learned one, to the untouched stream."),
    Clause("structure.norm", "Each branch starts with a norm over one token's features."),
    Clause("structure.mlp", "The MLP is linear, one known non-linearity or gate, linear."),
    Clause("structure.readout", "The head reads the class token or a known pooling, and returns logits."),
    Clause("structure.final-norm", "A norm stands between the last block and the head.", must=False),
    Clause("structure.options", "Each argument whose meaning is plain changes every block as it says."),
    Clause("structure.locked", "The architecture is the one in the lock file, and that of the model it is to be like."),
    Clause("equivalence.forward", "Outputs and every stage match the reference to 1e-9 in float64."),
    Clause("equivalence.gradients", "The gradients for the input and each parameter match the reference."),
    Clause("equivalence.paths", "The routes for every dtype, mode, batch and layout compute the same."),
    Clause("equivalence.precision", "In low precision the error stays near the reference's own.", must=False),
    Clause("training.eval", "Eval mode is deterministic."),
    Clause("training.parameters", "Each trainable tensor is registered, saved, connected and used in one role."),
    Clause("training.dropout", "Each mask is in its place, at its rate, of mean 1, and differs between samples."),
    Clause("training.state", "A call leaves the caller's tensors alone, and no result depends on earlier calls."),
    Clause("training.start", "As constructed, the output is finite and every tensor in use trains.", must=False),
    Clause(
        "weights.finite",
        "The trained weights, and the output on them, hold no NaN or infinity.",
        needs_weights=True,
    ),
    Clause("weights.range", "On the trained weights, no activation overflows float16.", must=False, needs_weights=True),
    Clause("weights.distinct", "No two blocks hold the same trained weights.", must=False, needs_weights=True),
)
CLAUSES = {clause.id: clause for clause in _IN_ORDER}
