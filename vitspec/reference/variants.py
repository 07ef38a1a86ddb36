"""The small parts that turn the plain ViT into its published variants."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.architecture import ActivationSpec, HeadNormSpec, NormSpec, PoolSpec, ResidualSpec
from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Stage, Tokens

Features = Float[Tensor, "*batch width={self.dim}"]

# Each takes the input and the stretch of its constant, which only those with a constant use.
ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "gelu": lambda x, stretch: F.gelu(x) if stretch == 1 else F.gelu(x * stretch) / stretch,
    "gelu_tanh": lambda x, stretch: x * torch.sigmoid(stretch * math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": lambda x, stretch: x * torch.sigmoid(stretch * 1.702 * x),
    "relu": lambda x, _: x.relu(),
    "silu": lambda x, _: F.silu(x),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "log_softmax": lambda x, _: x.log_softmax(dim=-1),
    "softmax": lambda x, _: x.softmax(dim=-1),
    "identity": lambda x, _: x,
}


class Activation(nn.Module):
    def __init__(self, spec: ActivationSpec) -> None:
        super().__init__()
        self.spec = spec

    @shape_checked
    def forward(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        return ACTIVATIONS[self.spec.name](x, self.spec.stretch)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. `groups` gives leading axes their own gains."""

    def __init__(self, spec: NormSpec, dim: int, groups: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.weight = nn.Parameter(torch.ones(*groups, dim)) if spec.gain else None
        self.bias = nn.Parameter(torch.zeros(*groups, dim)) if spec.bias else None

    @shape_checked
    def forward(self, x: Features) -> Features:
        if self.spec.kind == "layer":
            x = x - x.mean(dim=-1, keepdim=True)
        variance = (x * x).sum(dim=-1, keepdim=True) / (self.dim - self.spec.unbiased)
        x = x / (variance.sqrt() + self.spec.eps if self.spec.eps_outside else (variance + self.spec.eps).sqrt())
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class Scale(nn.Module):
    """LayerScale; with a bias, the scaling of pixels that some models do on entry."""

    def __init__(self, dim: int, bias: bool = False) -> None:
        super().__init__()
        self.dim = dim
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    @shape_checked
    def forward(self, x: Features) -> Features:
        return x * self.weight if self.bias is None else x * self.weight + self.bias


class HeadNorm(nn.Module):
    """qk-norm: normalise queries or keys before their product."""

    def __init__(self, spec: HeadNormSpec, heads: int, size: int) -> None:
        super().__init__()
        self.dim = heads * size
        self.groups = 1 if spec.over == "all heads" else heads
        self.norm = Norm(spec.norm, self.dim // self.groups, (heads,) if spec.over == "head, own gains" else ())

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        return rearrange(self.norm(rearrange(x, "b t (h d) -> b t h d", h=self.groups)), "b t h d -> b t (h d)")


class Rotary(nn.Module):
    """Turn neighbouring features as pairs, by an angle for each token.

    Models that pair the two halves of a head have their q and k rows reordered to fit, which leaves q·k as it is.
    """

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.cos = nn.Buffer(torch.ones(tokens, dim // 2))
        self.sin = nn.Buffer(torch.zeros(tokens, dim // 2))

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        first, second = rearrange(x, "b t (pairs two) -> two b t pairs", two=2)
        turned = [first * self.cos - second * self.sin, first * self.sin + second * self.cos]
        return rearrange(turned, "two b t pairs -> b t (pairs two)")


class FlexibleMlp(nn.Module):
    """An MLP that may have a gate (SwiGLU, GEGLU) and a norm inside."""

    def __init__(self, fc1: nn.Linear, gate: nn.Linear | None, act: nn.Module, norm: nn.Module, fc2: nn.Linear) -> None:
        super().__init__()
        self.dim = fc1.in_features
        self.fc1, self.gate, self.act, self.inner_norm, self.fc2 = fc1, gate, act, norm, fc2

    @shape_checked
    def forward(self, x: Features) -> Features:
        hidden = self.act(self.fc1(x))
        return self.fc2(self.inner_norm(hidden if self.gate is None else hidden * self.gate(x)))


class Residual(nn.Module):
    """The wiring around one branch: its norm, its LayerScale and the skip connection."""

    def __init__(self, spec: ResidualSpec, dim: int) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.norm = Norm(spec.norm, dim) if spec.norm else nn.Identity()
        self.scale = Scale(dim) if spec.layer_scale else nn.Identity()

    @shape_checked
    def forward(self, x: Features, branch: nn.Module) -> Features:
        spec = self.spec
        read = x if spec.placement == "post" else self.norm(x)
        skip = read if spec.placement == "shared" else x
        total = spec.skip_weight * skip + spec.branch_weight * self.scale(branch(read))
        return self.norm(total) if spec.placement == "post" else total


class FlexibleBlock(nn.Module):
    def __init__(self, attn: Attention, attn_residual: Residual, mlp: FlexibleMlp, mlp_residual: Residual) -> None:
        super().__init__()
        self.dim = attn.dim
        self.attn, self.attn_residual, self.mlp, self.mlp_residual = attn, attn_residual, mlp, mlp_residual
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        x = self.attended(self.attn_residual(x, self.attn))
        return self.output(self.mlp_residual(x, self.mlp))


class Pool(nn.Module):
    """One token, or the mean or maximum of several; more than one part are joined side by side."""

    def __init__(self, spec: PoolSpec, prefix: int, tokens: int) -> None:
        super().__init__()
        self.parts = [
            ("max" if part.how == "max" else "mean", [*part.tokens, *(range(prefix, tokens) if part.patches else ())])
            for part in spec.parts
        ]

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch pooled"]:
        return torch.cat([reduce(x[:, chosen], "b t d -> b d", how) for how, chosen in self.parts], dim=-1)


class AttentionPool(nn.Module):
    """One learned query attends to all tokens but the first `skips`."""

    def __init__(self, attn: Attention, skips: int) -> None:
        super().__init__()
        self.dim, self.skips = attn.dim, skips
        self.latent = nn.Parameter(torch.zeros(attn.dim))
        self.attn = attn

    @shape_checked
    def forward(self, x: Tokens) -> Float[Tensor, "batch width={self.dim}"]:
        return self.attn(self.latent.expand(x.shape[0], 1, -1), context=x[:, self.skips :])[:, 0]


class ScorePool(nn.Module):
    """A mean of all tokens but the first `skips`, weighted by a softmax of one learned score for each."""

    def __init__(self, dim: int, bias: bool, skips: int) -> None:
        super().__init__()
        self.dim, self.skips = dim, skips
        self.score = nn.Linear(dim, 1, bias)

    @shape_checked
    def forward(self, x: Tokens) -> Float[Tensor, "batch width={self.dim}"]:
        x = x[:, self.skips :]
        return reduce(self.score(x).softmax(dim=1) * x, "b t d -> b d", "sum")


class ResidualMlp(nn.Module):
    def __init__(self, norm: Norm, mlp: FlexibleMlp) -> None:
        super().__init__()
        self.dim = norm.dim
        self.norm, self.mlp = norm, mlp

    @shape_checked
    def forward(self, x: Features) -> Features:
        return x + self.mlp(self.norm(x))


class Average(nn.Module):
    """The mean of several heads, as for a class token and a distillation token."""

    def __init__(self, heads: list[nn.Sequential]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    @shape_checked
    def forward(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch outputs"]:
        return reduce([head(x) for head in self.heads], "heads b k -> b k", "mean")
