"""What `diff` and `convert` find, as plain values for the reports. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from vitspec.errors import VitspecError
from vitspec.results import TOLERANCE, Location


class Effect(Enum):
    NONE = "cannot change any output"
    SHIFT = "only shifts the numbers"
    TENSOR = "one side has a tensor that the other lacks, so the weights decide"
    OUTPUT = "the two return other things from the same computation"
    STRUCTURE = "no weights can make up for it"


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


@dataclass(frozen=True)
class Mismatch:
    role: str  # in words
    in_a: tuple[str, ...]  # the tensors that play the role
    in_b: tuple[str, ...]
    problem: str  # what B's tensor is or does: "is transposed"


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    headlines: tuple[str, str]
    weights: str  # which were used, in words
    separate: bool  # each side ran on weights of its own
    differences: tuple[Difference, ...]
    mismatches: tuple[Mismatch, ...] = ()
    stages: tuple[StageError, ...] = ()  # between the two references
    outputs: tuple[StageError, ...] = ()  # between the two models themselves; empty if they take different images
    tolerance: float = TOLERANCE
    doubts: tuple[str, ...] = ()  # each rules out equivalence
    notes: tuple[str, ...] = ()

    @property
    def diverges(self) -> StageError | None:
        """The first stage that does. Heads may come in any order, so maps count only if their block's result does."""
        over = [stage for stage in (*self.stages, *self.outputs) if stage.error > self.tolerance]
        names = {stage.name for stage in over}
        counted = (one for one in over if not one.name.endswith(".maps") or _after_maps(one.name) in names)
        return next(counted, None)

    @property
    def decisive(self) -> list[Difference]:
        """The differences that rule out equivalence. Between two checkpoints, a bias of zeros is as good as none."""
        harmless = (Effect.NONE, Effect.TENSOR) if self.separate else (Effect.NONE,)
        return [difference for difference in self.differences if difference.effect not in harmless]

    @property
    def equivalent(self) -> bool:
        return bool(self.outputs) and not (self.diverges or self.decisive or self.doubts)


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


class Refusal(VitspecError):
    """B cannot compute what A does, whatever its weights."""

    def __init__(self, obstacles: Iterable[Difference], reasons: Iterable[str] = ()) -> None:
        self.obstacles, self.reasons = tuple(obstacles), tuple(reasons)
        told = [*(f"{one.what}: {one.a} in A, {one.b} in B." for one in self.obstacles), *self.reasons]
        super().__init__(f"B cannot express A. {' '.join(told)}")


def _after_maps(stage: str) -> str:
    return stage.replace(".attn.maps", ".attended")
