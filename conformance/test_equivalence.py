"""Equivalence: the model against the reference, which holds the model's own weights."""

from vitspec.clauses import equivalence
from vitspec.suite import clause


@clause("equivalence.forward")
def test_forward(model):
    """On fresh weights, images and batch sizes, outputs and every stage match the reference to 1e-9 in float64.

    The other clauses each rule out a known fault. This one rules out those that nobody thought of.
    """
    assert equivalence.forward(model)


@clause("equivalence.gradients")
def test_gradients(model):
    """The gradients for the input and for every mapped trainable parameter match the reference's.

    A `detach()` or a hand-written backward pass leaves every output right, and trains another model.
    """
    assert equivalence.gradients(model)


@clause("equivalence.paths")
def test_paths(model):
    """Fused and explicit kernels, grad and no-grad, eval and train (each random mask at its mean) all agree.

    Otherwise the model that is served is not the one that was trained.
    """
    assert equivalence.paths(model)


@clause("equivalence.precision")
def test_precision(model):
    """In float32 and bfloat16 the error *should* stay within a stated multiple of the reference's own.

    Formulas that agree in float64 can cancel or overflow at the precision that people run.
    """
    assert equivalence.precision(model)
