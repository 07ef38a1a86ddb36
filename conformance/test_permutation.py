"""Permutations: what may depend on order, and what may not."""

from vitspec.clauses import permutation
from vitspec.suite import clause


@clause("permutation.batch")
def test_batch(model):
    """Neither an image's output nor any of its tokens depends on its slot in the batch or on the other images.

    Attention along the wrong axis mixes images instead of patches, so a prediction changes with its neighbours.
    """
    assert permutation.batch(model)


@clause("permutation.reach")
def test_reach(model):
    """The output depends on every patch, and every token can attend to every other.

    A mask left over from a language model, or a class token written over a patch, hides part of the image.
    """
    assert permutation.reach(model)


@clause("permutation.sensitive")
def test_sensitive(model):
    """Swapping two patches changes the result, and no two patch positions are equal.

    Attention treats its tokens as a set. Without positions, a ViT cannot tell an image from its shuffled tiles.
    """
    assert permutation.sensitive(model)


@clause("permutation.invariant")
def test_invariant(model):
    """With positions removed, or moved with the patches, shuffling patches changes nothing but token order.

    Positions are the only source of order. Any other is an accident of indexing that ties weights to a layout.
    """
    assert permutation.invariant(model)
