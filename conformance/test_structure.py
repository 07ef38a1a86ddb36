"""Structure: the parts of a block and of the head, and how they are joined."""

from vitspec.clauses import structure
from vitspec.suite import clause


@clause("structure.heads")
def test_heads(model):
    """q, k and v are separate projections of the whole token, and heads split and merge within a token.

    A reshape without its transpose deals one token's features out to other tokens, and no shape shows it.
    """
    assert structure.heads(model)


@clause("structure.residual")
def test_residual(model):
    """Each branch is added once, at weight 1 or a learned one, to the untouched stream.

    The identity path is what lets a deep stack train. A shallow model hides its loss.
    """
    assert structure.residual(model)


@clause("structure.norm")
def test_norm(model):
    """Each branch starts with a norm over one token's features.

    A norm after the sum, or over tokens or the batch, is another architecture: it trains differently, and pre-norm
    weights mean nothing in it.
    """
    assert structure.norm(model)


@clause("structure.mlp")
def test_mlp(model):
    """The MLP is a linear layer, one known non-linearity or gate, and a linear layer.

    Without the non-linearity the two layers are one. With a mistyped constant, no other library can run the
    weights.
    """
    assert structure.mlp(model)


@clause("structure.readout")
def test_readout(model):
    """The head reads the class token or a known pooling, and returns logits or log-probabilities.

    An index off by one reads a patch, and a softmax before the loss's own flattens the gradients.
    """
    assert structure.readout(model)


@clause("structure.final-norm")
def test_final_norm(model):
    """A norm *should* stand between the last block and the head.

    In a pre-norm model nothing else bounds the stream, which grows with depth.
    """
    assert structure.final_norm(model)


@clause("structure.locked")
def test_locked(model):
    """The architecture is the one in the lock file, where there is one.

    Released checkpoints still load after a change of eps, GELU flavour or pooling, and then compute something else.
    """
    assert structure.locked(model)
