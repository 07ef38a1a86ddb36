"""What `diff` and `convert` find, as plain values for the reports. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from vitspec.errors import VitspecError
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE


class Effect(Enum):
    NONE = "cannot change any output"
    SHIFT = "only shifts the numbers"
    TENSOR = "one side has a tensor that the other lacks, so the weights decide"
    OUTPUT = "the two return other things from the same computation"
    STRUCTURE = "no copy of the weights can make up for it"
    REWRITE = "the weights that the two hold make up for it"


@dataclass(frozen=True)
class Place:
    part: str  # of the reference, with runs of blocks folded: "blocks.0-11.mlp.activation"
    in_a: Location | None
    in_b: Location | None


@dataclass(frozen=True)
class Difference:
    what: str
    a: str
    b: str
    effect: Effect
    places: tuple[Place, ...]
    paths: tuple[str, ...] = ()  # into the architecture
    wanted: Any = None  # A's value there


@dataclass(frozen=True)
class StageError:
    name: str
    error: float  # max|B - A| / max|A|; infinite if the shapes differ
    output: str | None = None  # A's name for it, where the two models themselves were compared


@dataclass(frozen=True)
class Mismatch:
    role: str  # in words
    in_a: tuple[str, ...]  # the tensors that play the role
    in_b: tuple[str, ...]
    problem: str  # what B's tensor is or does: "is transposed"


@dataclass(frozen=True)
class PartDifference:
    """A part that gives another result on the same input."""

    place: Place
    stage: str  # its result
    error: float  # for a branch, of what it adds to the stream
    mismatches: tuple[Mismatch, ...] = ()
    is_bound: bool = False  # the error is that of the nearest tensor in a model that was not read


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    headlines: tuple[str, str]
    weights: str  # which were used, in words
    differences: tuple[Difference, ...] = ()
    decisive: tuple[Difference, ...] = ()  # those that rule out equivalence
    parts: tuple[PartDifference, ...] = ()
    roundings: tuple[Mismatch, ...] = ()  # tensors that are A's in half precision
    stages: tuple[StageError, ...] = ()  # between the two references
    consequences: tuple[str, ...] = ()  # the stages that differ only since an earlier part does
    outputs: tuple[StageError, ...] = ()  # between the two models themselves; empty if they cannot be compared
    diverges: StageError | None = None
    precision: str = "float64"  # in which the models ran
    tolerance: float = TOLERANCE
    is_tolerance_given: bool = False
    explained_by: str | None = None  # the half precision whose rounding accounts for all of the error
    doubts: tuple[str, ...] = ()  # each rules out equivalence
    unread: tuple[str, ...] = ()  # why the parts could not be compared, which rules out a proof
    notes: tuple[str, ...] = ()
    is_blind: bool = False  # the outputs are the same for every image, so their error proves nothing

    @property
    def mismatches(self) -> list[Mismatch]:
        found: list[Mismatch] = []
        for part in self.parts:
            found += part.mismatches
        return [*found, *self.roundings]

    @property
    def output_error(self) -> float | None:
        return max((output.error for output in self.outputs), default=None)

    @property
    def verdict(self) -> Literal["equivalent", "not equivalent", "unverified"]:
        error = self.output_error
        if error is None:
            return "unverified" if self.unread else "not equivalent"
        if error > self.tolerance:
            return "not equivalent"
        if self.is_tolerance_given:
            return "unverified" if self.is_blind else "equivalent"
        if self.diverges or self.decisive or self.doubts:
            return "not equivalent"
        return "unverified" if self.unread else "equivalent"

    @property
    def equivalent(self) -> bool:
        return self.verdict == "equivalent"


@dataclass(frozen=True)
class Conversion:
    path: Path
    origin: str
    tensors: int
    dtype: str
    warnings: tuple[Difference, ...]
    arguments: Mapping[Difference, str]  # for a warning, the KEY=VALUE for B that removes it
    notes: tuple[str, ...]
    error: float  # between the outputs of the two models, in float64
    matched_error: float | None  # once B has A's eps and GELU; None if it has them already
    is_folder: bool = False  # for `from_pretrained`
    is_adapted: bool = False  # the error is against A with B's head or grid
    is_blind: bool = False  # the outputs ignore the image, so the error is also of the stream after the last block


class Refusal(VitspecError):
    """B cannot compute what A does, whatever its weights."""

    def __init__(self, obstacles: Iterable[Difference], reasons: Iterable[str] = ()) -> None:
        self.obstacles, self.reasons = tuple(obstacles), tuple(reasons)
        told = [f"{obstacle.what}: {obstacle.a} in A, {obstacle.b} in B." for obstacle in self.obstacles]
        told += self.reasons
        super().__init__(f"B cannot express A. {' '.join(told)}")
