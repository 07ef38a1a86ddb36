"""The MLP, with a gate or a norm inside."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.activation import Activation, ActivationSpec
from vitspec.reference.parts.base import Features, PartSpec, Stream, chosen
from vitspec.reference.parts.maps import ConvSpec
from vitspec.reference.parts.norm import NormSpec, optional_norm

_NAMES = {"gelu_tanh": "tanh GELU", "quick_gelu": "quick GELU", "relu": "ReLU", "silu": "SiLU", "gelu": "GELU"}
_GATES = {"silu": "SwiGLU", "gelu": "GEGLU"}


@dataclass(frozen=True)
class MlpSpec(PartSpec):
    hidden: int
    activation: ActivationSpec
    gated: bool = False
    first_bias: bool = True
    gate_bias: bool = False
    second_bias: bool = True
    inner_norm: NormSpec | None = None
    convolution: ConvSpec | None = None  # over the grid, between the first layer and the activation
    outputs: int | None = None  # if it changes the width

    def build(self, stream: Stream) -> nn.Module:
        return FlexibleMlp(self, stream)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, width=self.outputs or stream.width)

    def flops(self, stream: Stream) -> int:
        mixing = self.convolution.flops(replace(stream, width=self.hidden)) if self.convolution else 0
        return 2 * stream.tokens * self.hidden * (stream.width * (1 + self.gated) + self.output(stream).width) + mixing

    def variants(self, stream: Stream) -> list[str]:
        name = _NAMES.get(self.activation.name, self.activation.name)
        return chosen(
            {
                name: not self.gated and self.activation.name not in ("gelu", "identity"),
                _GATES.get(self.activation.name, f"MLP gated by {name}"): self.gated,
                "norm inside the MLP": self.inner_norm,
                "convolution inside the MLP": self.convolution,
                "MLP without biases": not (self.first_bias and self.second_bias),
            }
        )


class FlexibleMlp(nn.Module):
    def __init__(self, spec: MlpSpec, stream: Stream) -> None:
        super().__init__()
        self.dim = dim = stream.width
        self.fc1 = nn.Linear(dim, spec.hidden, spec.first_bias)
        self.gate = nn.Linear(dim, spec.hidden, spec.gate_bias) if spec.gated else None
        hidden = replace(stream, width=spec.hidden)
        self.convolution = spec.convolution.build(hidden) if spec.convolution else nn.Identity()
        self.act = Activation(spec.activation)
        self.inner_norm = optional_norm(spec.inner_norm, spec.hidden)
        self.fc2 = nn.Linear(spec.hidden, spec.outputs or dim, spec.second_bias)

    @shape_checked
    def forward(self, x: Features) -> Float[Tensor, "*batch outputs={self.fc2.out_features}"]:
        hidden = self.act(self.convolution(self.fc1(x)))
        if self.gate is not None:
            hidden = hidden * self.gate(x)
        return self.fc2(self.inner_norm(hidden))
