"""Training: randomness, and the tensors that an optimiser and a checkpoint see."""

from vitspec.clauses import training
from vitspec.suite import clause


@clause("training.eval")
def test_eval_mode(model):
    """Eval mode is deterministic.

    Functional dropout ignores `model.eval()` unless it is told, and adds noise to every reported metric.
    """
    assert training.eval_mode(model)


@clause("training.parameters")
def test_parameters(model):
    """Each trainable tensor is registered, saved, connected to the autograd graph and used in one role.

    Layers in a plain list are never trained or saved, and a layer repeated by `[layer] * depth` is only one layer.
    """
    assert training.parameters(model)


@clause("training.dropout")
def test_dropout(model):
    """Each dropout or stochastic-depth mask has mean 1 where it is applied, and differs between samples.

    An unscaled mask shifts activations between training and eval, and a shared one drops a branch for a whole
    batch.
    """
    assert training.dropout(model)
