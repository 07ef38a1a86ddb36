"""A readout as a chain of steps, and the steps that only a readout has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from einops import reduce
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.activation import ActivationSpec
from vitspec.reference.parts.base import Features, PartSpec, StepSequence, Stream, chosen
from vitspec.reference.parts.mlp import MlpSpec
from vitspec.reference.parts.norm import NormSpec
from vitspec.reference.parts.pooling import AnyPoolSpec, PoolSpec
from vitspec.reference.parts.steps import AffineSpec, FactorSpec

Steps = tuple[PartSpec, ...]


@dataclass(frozen=True)
class ChainSpec(PartSpec):
    steps: Steps

    def build(self, stream: Stream) -> nn.Module:
        return StepSequence(*(step.build(before) for step, before in self._with_inputs(stream)))

    def output(self, stream: Stream) -> Stream:
        for step in self.steps:
            stream = step.output(stream)
        return stream

    def flops(self, stream: Stream) -> int:
        return sum(step.flops(before) for step, before in self._with_inputs(stream))

    def words(self) -> str:
        return ", ".join(step.words() for step in self.steps)

    def variants(self, stream: Stream) -> list[str]:
        kinds = {type(step) for step in self.steps}
        return chosen(
            {"a factor in the readout": FactorSpec in kinds, "an affine step in the readout": AffineSpec in kinds}
        )

    @property
    def scales(self) -> bool:
        """Whether one of its own steps is a factor, a gain or an offset."""
        return any(isinstance(step, FactorSpec | AffineSpec) for step in self.steps)

    def usual_order(self) -> list[int]:
        """List the steps' places, with the first pooling moved to just behind the norms where that changes no result.

        Picking one token commutes with any step on single tokens, and a mean with linear layers. So (token 0, norm,
        linear) gives [1, 0, 2], and (norm, linear, mean) gives [0, 2, 1].
        """
        order = list(range(len(self.steps)))
        for place, step in enumerate(self.steps):
            if not isinstance(step, PoolSpec) or len(step.parts) != 1 or step.parts[0].how == "max":
                continue
            picks = step.parts[0].how == "token"
            linear = (DenseSpec, FactorSpec, AffineSpec)
            commuting = (*linear, ActivationSpec, NormSpec) if picks else linear
            pooling = order.pop(place)
            while place and isinstance(self.steps[order[place - 1]], commuting):
                place -= 1
            while picks and place < len(order) and isinstance(self.steps[order[place]], NormSpec):
                place += 1
            order.insert(place, pooling)
            break
        return order

    def _with_inputs(self, stream: Stream) -> Iterator[tuple[PartSpec, Stream]]:
        for step in self.steps:
            yield step, stream
            stream = step.output(stream)


@dataclass(frozen=True)
class DenseSpec(PartSpec):
    outputs: int
    bias: bool = True

    step = "linear"

    def build(self, stream: Stream) -> nn.Module:
        return nn.Linear(stream.width, self.outputs, self.bias)

    def output(self, stream: Stream) -> Stream:
        return replace(stream, width=self.outputs)

    def flops(self, stream: Stream) -> int:
        return 2 * stream.tokens * stream.width * self.outputs

    def words(self) -> str:
        return f"linear to {self.outputs}"


@dataclass(frozen=True)
class ResidualMlpSpec(PartSpec):
    norm: NormSpec
    mlp: MlpSpec

    step = "residual MLP"

    def build(self, stream: Stream) -> nn.Module:
        return ResidualMlp(self, stream)

    def flops(self, stream: Stream) -> int:
        return self.mlp.flops(stream)


@dataclass(frozen=True)
class AverageSpec(AnyPoolSpec):
    heads: tuple[Steps, ...]

    step = "average"

    def build(self, stream: Stream) -> nn.Module:
        return Average([ChainSpec(head).build(stream) for head in self.heads])

    def output(self, stream: Stream) -> Stream:
        return ChainSpec(self.heads[0]).output(stream)

    def flops(self, stream: Stream) -> int:
        return sum(ChainSpec(head).flops(stream) for head in self.heads)

    def words(self) -> str:
        heads = [f"({ChainSpec(head).words()})" for head in self.heads]
        return f"the average of {' and '.join(heads)}"


class ResidualMlp(nn.Module):
    def __init__(self, spec: ResidualMlpSpec, stream: Stream) -> None:
        super().__init__()
        self.dim = stream.width
        self.norm, self.mlp = spec.norm.build(stream), spec.mlp.build(stream)

    @shape_checked
    def forward(self, x: Features) -> Features:
        return x + self.mlp(self.norm(x))


class Average(nn.Module):
    """The mean of several heads, as for a class token and a distillation token."""

    def __init__(self, heads: list[nn.Module]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch outputs"]:
        return reduce([head(x) for head in self.heads], "heads b k -> b k", "mean")
