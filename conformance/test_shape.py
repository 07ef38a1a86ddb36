"""Shapes: what goes in, what comes out, and how an image becomes tokens."""

from vitspec.clauses import shape
from vitspec.suite import clause


@clause("shape.output")
def test_output(model):
    """Every size that the constructor accepts and every batch, 1 included, gives [B,K] or a backbone's features.

    A `squeeze()` or a grid taken to be square works at the one size that was tried, and breaks on the last batch of
    an epoch or on the first wide image.
    """
    assert shape.output(model)


@clause("shape.stages")
def test_stages(model):
    """Images [B,C,H,W] become [B,N,D], then [B,T,D]; each block has weights [B,heads,T,T] and returns [B,T,D].

    The memory layout is free. A token that is lost or doubled on the way leaves the output's shape as it was.
    """
    assert shape.stages(model)


@clause("shape.patches")
def test_patches(model):
    """Each patch token is one shared projection of one P×P tile, and the tiles cover the image.

    A plain `reshape` gives tokens of the right size, made from strips of rows. The model still trains, only worse.
    """
    assert shape.patches(model)


@clause("shape.refusal")
def test_refusal(model):
    """An image that does not divide into patches *should* be refused or padded.

    A strided convolution drops the last rows and columns without a word.
    """
    assert shape.refusal(model)
