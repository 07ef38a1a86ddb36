"""Recognise a non-linearity by its values, however it is written."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.reference.parts import ActivationSpec
from vitspec.reference.parts.activation import ACTIVATIONS
from vitspec.tolerances import NEARLY

IN_MLP = ("identity", "gelu", "gelu_tanh", "quick_gelu", "relu", "silu", "tanh")
ON_MAPS = (
    *IN_MLP,
    *("sigmoid", "relu6", "leaky_relu", "leaky_relu_0.1", "leaky_relu_0.2", "elu", "mish", "softplus"),
    *("hardswish", "hardsigmoid", "unit length", "softmax", "log_softmax"),
)
ROUNDING = 1e-13  # a constant that is off by more than this has its stretch measured
SPREAD = 3.0  # wide enough to tell ReLU from ReLU6
STEP = 1e-6  # of the central difference that gives an activation's slope in its stretch


def fit_activation(
    function: Callable[[Tensor], Tensor], shape: Sequence[int], names: Iterable[str] = IN_MLP
) -> ActivationSpec | None:
    """Return the first of the named activations that `function` equals on noise of this shape, or None.

    A constant inside one, such as GELU's sqrt(2), may have been rounded to float32. That small *stretch* is solved for
    in one least-squares step, and the result must then be exact.
    """
    x = noise(shape) * SPREAD
    x[0, :2] = x.new_tensor([-4 * SPREAD, 4 * SPREAD])[: x.shape[1]]  # so that even a tiny probe reaches both tails
    y = function(x)
    for name in names:
        known = ACTIVATIONS[name]
        # A few rows rule out the wrong ones cheaply.
        if not same(y[:2], known(x[:2], 1.0), NEARLY):
            continue
        plain = known(x, 1.0)
        if same(y, plain, ROUNDING):
            return ActivationSpec(name)
        slope = (known(x, 1 + STEP) - known(x, 1 - STEP)) / (2 * STEP)
        stretch = 1 + float(((y - plain) * slope).sum() / slope.square().sum().clamp(min=1e-300))
        if same(y, known(x, stretch)):
            return ActivationSpec(name, stretch)
    return None


def applied_twice(function: Callable[[Tensor], Tensor], shape: Sequence[int]) -> str | None:
    """Return the name of the activation that `function` applies twice in a row, if there is one."""
    x = noise(shape)
    y = function(x)
    for name in IN_MLP:
        known = ACTIVATIONS[name]
        if same(y, known(known(x, 1.0), 1.0), NEARLY):
            return name
    return None
