"""Non-linearities."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.base import PartSpec, Stream

# Each takes the input and the stretch of its constant, which only those with a constant use.
ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "gelu": lambda x, stretch: F.gelu(x) if stretch == 1 else F.gelu(x * stretch) / stretch,
    "gelu_tanh": lambda x, stretch: x * torch.sigmoid(stretch * math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": lambda x, stretch: x * torch.sigmoid(stretch * 1.702 * x),
    "relu": lambda x, _: x.relu(),
    "silu": lambda x, _: F.silu(x),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "relu6": lambda x, _: F.relu6(x),
    "leaky_relu": lambda x, _: F.leaky_relu(x),
    "leaky_relu_0.1": lambda x, _: F.leaky_relu(x, 0.1),
    "leaky_relu_0.2": lambda x, _: F.leaky_relu(x, 0.2),
    "elu": lambda x, _: F.elu(x),
    "mish": lambda x, _: F.mish(x),
    "softplus": lambda x, _: F.softplus(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "unit length": lambda x, _: F.normalize(x, dim=-1),
    "log_softmax": lambda x, _: x.log_softmax(dim=-1),
    "softmax": lambda x, _: x.softmax(dim=-1),
    "identity": lambda x, _: x,
}


@dataclass(frozen=True)
class ActivationSpec(PartSpec):
    name: str
    stretch: float = 1.0  # the measured factor on a hand-written constant, within 1e-6 of 1

    step = "activation"

    def build(self, stream: Stream) -> nn.Module:
        return Activation(self)

    def words(self) -> str:
        return self.name


class Activation(nn.Module):
    def __init__(self, spec: ActivationSpec) -> None:
        super().__init__()
        self.spec = spec

    @shape_checked
    def forward(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        return ACTIVATIONS[self.spec.name](x, self.spec.stretch)
