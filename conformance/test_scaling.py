"""Scaling: how logits, parameters and work grow with the sizes."""

from vitspec.clauses import scaling
from vitspec.suite import clause


@clause("scaling.attention")
def test_attention(model):
    """The measured factor on q·k is d^-0.5 in every block, at every drawn d.

    A sum of d products has variance d. Unscaled, the softmax saturates and its gradient vanishes; scaled by the
    width instead of the head size, it is too flat, and weights from any other ViT give other results.
    """
    assert scaling.attention(model)


@clause("scaling.softmax")
def test_softmax(model):
    """The attention weights are a softmax over keys, and stay finite for logits in the thousands.

    Over queries, a token's weights no longer sum to 1. A bare `exp` overflows once training has sharpened the
    logits.
    """
    assert scaling.softmax(model)


@clause("scaling.parameters")
def test_parameters(model):
    """Each patch, width, depth and heads argument takes effect, and the parameters in use fit the closed formula.

    An argument that is accepted and ignored builds another model than the one in the experiment's config.
    """
    assert scaling.parameters(model)


@clause("scaling.compute")
def test_compute(model):
    """The FLOPs counted from the trace *should* stay within the closed formula as B, N, D and depth grow.

    Work that is repeated or thrown away changes no output, so nothing else reveals it.
    """
    assert scaling.compute(model)


@clause("scaling.resolution")
def test_resolution(model):
    """A model that accepts another image size *should* resample its positions in 2-D, rows to rows.

    A table that is sliced, or stretched in one dimension, has the right shape and puts patches in the wrong places.
    """
    assert scaling.resolution(model)
