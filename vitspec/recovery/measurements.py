"""What recovery measures. It passes no judgement on these: the rules in conformance/ do."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from vitspec.recovery.views import Segment
from vitspec.reference.parts import ActivationSpec, NormSpec, Placement, Steps
from vitspec.reference.windows import Windows
from vitspec.results import Finding, Location
from vitspec.tracing.graph import Value


@dataclass(frozen=True, eq=False)
class Measurement:
    location: Location | None
    stage: float = field(default=0.0, kw_only=True)  # how far into the forward pass it was taken

    def finding(self, seen: str, expected: str, at: Location | None = None, **more: Any) -> Finding:
        return Finding("", seen, expected, at or self.location, self.stage, **more)


@dataclass(frozen=True, eq=False)
class Fault(Measurement):
    """The base of the measurements that no spec can express, which faults.py lists."""


class Order(Measurement):
    """Never measured. A part that was not read holds it if it may tell tokens apart by their place in the sequence."""


class TokensAlike(Measurement):
    """With its tables out of play, a core only shuffles its result when its patches are shuffled."""


@dataclass(frozen=True, eq=False)
class Scan(Measurement):
    """In a core, each patch hears only those on one side of it."""

    direction: int  # 1 for those before it, and -1 for those after it


@dataclass(frozen=True, eq=False)
class Tiles(Measurement):
    """The patches are tiles of one size, which cover the image and share one projection."""

    size: tuple[int, ...]
    grid: tuple[int, ...]
    image: tuple[int, ...]
    is_stem: bool = False  # then they come of several steps, and `size` is how far apart they lie
    unread: int = 0  # pixels


@dataclass(frozen=True, eq=False)
class Placed(Measurement):
    """Through this part, each token has been followed to its own place."""

    what: str


@dataclass(frozen=True, eq=False)
class Selection(Measurement):
    """Patches are drawn at random, and the model returns its choice."""

    kept: Tensor  # the place of each patch that is kept, in the order in which the model has them
    patches: int
    returned: dict[str, Value]  # the outputs that depend on neither the image nor the weights


@dataclass(frozen=True, eq=False)
class Windowed(Measurement):
    """An attention that keeps to windows."""

    name: str  # of the attention
    grid: tuple[int, ...]
    query: int  # one patch: the first with a fault, or else the middle one
    visible: Tensor  # [patches]: what it attends to
    expected: Tensor
    windows: Windows | None = None  # None if there is a fault


@dataclass(frozen=True, eq=False)
class Positions(Measurement):
    grid: tuple[int, ...]
    twins: Tensor  # [pairs, 2]: the patches that neither the table nor a rotation tells apart
    table: Literal["absent", "zeros", "filled"]


@dataclass(frozen=True, eq=False)
class Projections(Measurement):
    rows: dict[str, Tensor]  # for "queries", "keys" and "values": a number for each row of weights that makes them
    reused_at: Location | None  # where one result is taken for two of them, if it is


@dataclass(frozen=True, eq=False)
class Logits(Measurement):
    scale: float  # the factor on q·k, wherever it is applied
    head_size: int
    heads: int
    tokens: int
    width: int
    is_free: bool = False  # the factor is learned, or is that of cosine attention


@dataclass(frozen=True, eq=False)
class Softmax(Measurement):
    """At moderate logits, the weights are a softmax over the keys."""

    segment: Segment  # from scores to weights, both [heads, queries, keys]
    factor: float  # from scores to logits
    largest: float = math.inf  # score that a cap or a clamp before it lets through


@dataclass(frozen=True, eq=False)
class MeasuredLimit(Measurement):
    """A clamp or the like that is no field of a spec: it is carried in a weight's source, or acts only on overflow."""

    variant: str
    words: str  # its operator and its bounds


@dataclass(frozen=True, eq=False)
class Reach(Measurement):
    visible: Tensor  # [queries, keys]: whether every head can give that key a weight


@dataclass(frozen=True, eq=False)
class Rotations(Measurement):
    query: Tensor  # complex [tokens, pairs]: the turn of each pair of features
    key: Tensor
    prefix: int
    grid: tuple[int, ...] | None  # None behind a part that was not read


@dataclass(frozen=True, eq=False)
class MeasuredNorm(Measurement):
    spec: NormSpec


@dataclass(frozen=True, eq=False)
class BranchNorm(Measurement):
    branch: str  # in words
    placement: Placement | None  # None if the branch has no norm
    second_at: Location | None = None  # of a second norm right after the first


@dataclass(frozen=True, eq=False)
class BranchSum(Measurement):
    """stream' = skip_weight * stream + branch_weight * branch, apart from a LayerScale on the branch."""

    branch: str
    skip_weight: float
    branch_weight: float
    normalised_at: Location | None
    adds_to_norm: bool  # the skip connection goes through the branch's norm, which is called at that line


@dataclass(frozen=True, eq=False)
class MeasuredMlp(Measurement):
    activation: ActivationSpec
    gated: bool


@dataclass(frozen=True, eq=False)
class MeasuredBlock(Measurement):
    after_attention: str  # the kind of the part that comes next


@dataclass(frozen=True, eq=False)
class Pooled(Measurement):
    tokens: tuple[int, ...]  # those that are picked out one by one
    prefix: int


@dataclass(frozen=True, eq=False)
class FinalNorm(Measurement):
    found: bool


@dataclass(frozen=True, eq=False)
class Readout(Measurement):
    """The chain that gives the main output."""

    steps: Steps
    lines: tuple[Location | None, ...]  # of each step
    may_be_features: bool  # it is as wide as a token, or the model has other outputs
