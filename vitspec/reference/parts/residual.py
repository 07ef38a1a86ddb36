"""The wiring around a branch, and the block of two branches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage, Tokens
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.base import Earlier, Features, PartSpec, ReadsEarlier, Stream, called, chosen
from vitspec.reference.parts.core import CoreSpec
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.reference.parts.head import ChainSpec, Steps
from vitspec.reference.parts.maps import PatchPoolSpec
from vitspec.reference.parts.mlp import MlpSpec
from vitspec.reference.parts.norm import NormSpec, Scale, optional_norm

# Where the norm stands: x + f(norm(x)); norm(x + f(x)); x + norm(f(x)); norm(x) + f(norm(x)).
Placement = Literal["pre", "post", "res-post", "shared"]


@dataclass(frozen=True)
class ShortcutSpec(PartSpec):
    """What the stream goes through on its way round a branch that changes its shape: a linear layer, then a pooling."""

    pooling: PatchPoolSpec | None = None
    outputs: int | None = None  # of that layer, if there is one
    bias: bool = True
    reads_norm: bool = False  # the layer takes the stream behind the branch's norm

    def flops(self, stream: Stream) -> int:
        widened = replace(stream, width=self.outputs or stream.width)
        pooling = self.pooling.flops(widened) if self.pooling else 0
        return 2 * stream.tokens * stream.width * (self.outputs or 0) + pooling


@dataclass(frozen=True)
class ResidualSpec(PartSpec):
    norm: NormSpec | None
    placement: Placement = "pre"
    layer_scale: bool = False
    skip_weight: float = 1.0
    branch_weight: float = 1.0
    second_norm: NormSpec | None = None  # right after the first
    closing_norm: NormSpec | None = None  # at the end of a branch that also begins with one
    shortcut: ShortcutSpec | None = None

    def build(self, stream: Stream) -> "Residual":
        return ShortcutResidual(self, stream) if self.shortcut else Residual(self, stream.width)

    def variants(self, stream: Stream) -> list[str]:
        return chosen(
            {
                "LayerScale": self.layer_scale,
                f"{self.placement}-norm": self.placement.endswith("post"),
                "two norms in a row": self.second_norm,
                "sandwich norm": self.closing_norm,
            }
        )


@dataclass(frozen=True)
class BranchSpec(PartSpec):
    """Half a block. Its modules are `name` and `name_residual`, as they are in the whole block."""

    name: Literal["attn", "mlp"]
    body: AttentionSpec | MlpSpec | CoreSpec
    residual: ResidualSpec

    def build(self, stream: Stream) -> nn.Module:
        return Branch(self, stream)

    def flops(self, stream: Stream) -> int:
        shortcut = self.residual.shortcut
        return self.body.flops(stream) + (shortcut.flops(stream) if shortcut else 0)

    def output(self, stream: Stream) -> Stream:
        return self.body.output(stream)


@dataclass(frozen=True)
class ParallelSpec(PartSpec):
    """Branches that read one stream, and are all added to it. The first of each kind is the block's own."""

    branches: tuple[BranchSpec, ...]
    paths: tuple[str, ...]  # of each within the block: "" for its own, else "beside.N."

    def build(self, stream: Stream) -> nn.Module:
        return Parallel(self, stream)

    def flops(self, stream: Stream) -> int:
        return sum(branch.flops(stream) for branch in self.branches)

    def variants(self, stream: Stream) -> list[str]:
        return ["parallel branches"]


@dataclass(frozen=True)
class BlockSpec(PartSpec):
    attn: AttentionSpec | CoreSpec
    attn_residual: ResidualSpec
    mlp: MlpSpec | CoreSpec | None  # None between two attentions that divide the work, as over time and over space
    mlp_residual: ResidualSpec | None
    before: Steps = ()  # what the whole stream goes through first: a merger, a convolution, a table
    parallel: bool = False  # the MLP reads the stream that the attention reads
    beside: tuple[BranchSpec, ...] = ()  # each reads what the block's own branch of its kind reads

    def build(self, stream: Stream) -> nn.Module:
        return FlexibleBlock(self, stream)

    def output(self, stream: Stream) -> Stream:
        stream = self.attn.output(ChainSpec(self.before).output(stream))
        return self.mlp.output(stream) if self.mlp else stream

    @property
    def branches(self) -> list[BranchSpec]:
        """The block's own attention and MLP, without the branches beside them."""
        branches = [BranchSpec("attn", self.attn, self.attn_residual)]
        if self.mlp and self.mlp_residual:
            branches.append(BranchSpec("mlp", self.mlp, self.mlp_residual))
        return branches

    def variants(self, stream: Stream) -> list[str]:
        return chosen({"parallel branches": self.parallel or self.beside})


class Residual(nn.Module):
    """The wiring around one branch: its norms, its LayerScale and the skip connection."""

    def __init__(self, spec: ResidualSpec, dim: int) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.norm, self.second_norm = optional_norm(spec.norm, dim), optional_norm(spec.second_norm, dim)
        self.closing_norm = optional_norm(spec.closing_norm, dim)
        self.scale = Scale(dim) if spec.layer_scale else nn.Identity()

    def read(self, x: Tensor) -> Tensor:
        """Return what the branch is given: the stream, after any norms that come first."""
        return x if self.spec.placement.endswith("post") else self.second_norm(self.norm(x))

    @shape_checked
    def forward(self, x: Features, branch: Callable[[Tensor], Tensor]) -> Features:
        spec = self.spec
        read = self.read(x)
        skip = read if spec.placement == "shared" else x
        added = self.norm(branch(read)) if spec.placement == "res-post" else self.closing_norm(branch(read))
        total = spec.skip_weight * skip + spec.branch_weight * self.scale(added)
        return self.norm(total) if spec.placement == "post" else total


class ShortcutResidual(Residual):
    """The wiring around a branch that gives other tokens than it takes."""

    def __init__(self, spec: ResidualSpec, stream: Stream) -> None:
        super().__init__(spec, stream.width)
        assert spec.shortcut is not None
        outputs, pooling, self.reads_norm = spec.shortcut.outputs, spec.shortcut.pooling, spec.shortcut.reads_norm
        widened = replace(stream, width=outputs or stream.width)
        self.shortcut = nn.Sequential()
        self.shortcut.layer = nn.Linear(stream.width, outputs, spec.shortcut.bias) if outputs else nn.Identity()
        self.shortcut.pooling = pooling.build(widened) if pooling else nn.Identity()
        self.scale = Scale(widened.width) if spec.layer_scale else nn.Identity()

    @shape_checked
    def forward(self, x: Tokens, branch: Callable[[Tensor], Tensor]) -> Float[Tensor, "batch pooled outputs"]:
        read = self.read(x)
        skip = self.shortcut(read if self.reads_norm else x)
        return self.spec.skip_weight * skip + self.spec.branch_weight * self.scale(branch(read))


class Branch(nn.ModuleDict, ReadsEarlier):
    def __init__(self, spec: BranchSpec, stream: Stream) -> None:
        super().__init__(_modules(spec, stream))
        self.dim, self.gives = stream.width, spec.output(stream)

    @shape_checked
    def forward(self, x: Tokens, earlier: Earlier = None) -> Float[Tensor, "batch given outputs={self.gives.width}"]:
        body, residual = self.values()
        return residual(x, lambda read: called(body, read, earlier))


class Parallel(nn.Module):
    def __init__(self, spec: ParallelSpec, stream: Stream) -> None:
        super().__init__()
        self.spec, self.dim, self.beside = spec, stream.width, nn.ModuleDict()
        for branch, path in zip(spec.branches, spec.paths, strict=True):
            if path:
                self.beside[path.split(".")[1]] = branch.build(stream)
            else:
                for name, module in _modules(branch, stream).items():
                    self.add_module(name, module)

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        results = []
        for branch, path in zip(self.spec.branches, self.spec.paths, strict=True):
            body = self.get_submodule(f"{path}{branch.name}")
            residual = self.get_submodule(f"{path}{branch.name}_residual")
            results.append(residual(x, body))
        return _added(x, results)


class FlexibleBlock(ReadsEarlier):
    def __init__(self, spec: BlockSpec, stream: Stream) -> None:
        super().__init__()
        self.before, stream = ChainSpec(spec.before).build(stream), ChainSpec(spec.before).output(stream)
        self.input = Stage() if spec.before else nn.Identity()
        self.attn, self.attn_residual = spec.attn.build(stream), spec.attn_residual.build(stream)
        stream = spec.attn.output(stream)
        self.spec, self.dim = spec, (spec.mlp.output(stream) if spec.mlp else stream).width
        if spec.mlp and spec.mlp_residual:
            self.mlp, self.mlp_residual = spec.mlp.build(stream), spec.mlp_residual.build(stream)
        self.beside = nn.ModuleList(branch.build(stream) for branch in spec.beside)
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, given: Float[Tensor, "batch given given_width"], earlier: Earlier = None) -> Tokens:
        x = self.input(self.before(given, earlier))
        results = [self.attn_residual(x, lambda read: called(self.attn, read, earlier)), *self._beside("attn", x)]
        if not self.spec.parallel:
            x = self.attended(_added(x, results))
            results = []
        if self.spec.mlp is None:
            return x
        results += [self.mlp_residual(x, self.mlp), *self._beside("mlp", x)]
        return self.output(_added(x, results))

    def values(self, x: Tensor) -> Tensor:
        """Compute the values of the block's attention, for later blocks to blend with theirs."""
        assert isinstance(self.attn, FlexibleAttention)
        return self.attn.values(self.attn_residual.read(self.before(x)))

    def _beside(self, name: str, x: Tensor) -> list[Tensor]:
        return [branch(x) for branch, spec in zip(self.beside, self.spec.beside, strict=True) if spec.name == name]


def _modules(spec: BranchSpec, stream: Stream) -> dict[str, nn.Module]:
    return {spec.name: spec.body.build(stream), f"{spec.name}_residual": spec.residual.build(stream)}


def _added(x: Tensor, results: list[Tensor]) -> Tensor:
    """Sum the results of branches side by side. Each holds the stream `x`, which is to count once."""
    total = results[0]
    for result in results[1:]:
        total = total + (result - x)
    return total
