"""Recognise a non-linearity by its values, however it is written."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from vitspec.recovery.views import NEARLY, noise, same
from vitspec.reference.parts import ActivationSpec
from vitspec.reference.parts.activation import ACTIVATIONS

IN_MLP = ("identity", "gelu", "gelu_tanh", "quick_gelu", "relu", "silu", "tanh")
ON_MAPS = (
    *IN_MLP,
    *("sigmoid", "relu6", "leaky_relu", "leaky_relu_0.1", "leaky_relu_0.2", "elu", "mish", "softplus"),
    *("hardswish", "hardsigmoid", "unit length", "softmax", "log_softmax"),
)
ROUNDING = 1e-13  # a constant that is off by more than this has its stretch measured
SPREAD = 3.0  # wide enough to tell ReLU from ReLU6
STEP = 1e-6


def fit_activation(
    function: Callable[[Tensor], Tensor], shape: Sequence[int], names: Iterable[str] = IN_MLP
) -> ActivationSpec | None:
    x = noise(shape) * SPREAD
    x[0, :2] = x.new_tensor([-4 * SPREAD, 4 * SPREAD])[: x.shape[1]]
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
    x = noise(shape)
    y = function(x)
    return next((name for name in IN_MLP if same(y, ACTIVATIONS[name](ACTIVATIONS[name](x, 1.0), 1.0), NEARLY)), None)
