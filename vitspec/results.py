"""The one result that every report is made from. Plain values only: nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from vitspec.catalogue import CLAUSES

Status = Literal["passed", "failed", "warned", "unverified", "waived", "not-applicable"]
PartStatus = Literal["verified", "failed", "opaque", "accepted"]
Verdict = Literal["pass", "fail", "unverified", "error"]
Facts = Mapping[str, str | int | float | bool]  # an architecture, flattened: {"blocks.0.attn.heads": 3, ...}

NOT_SELECTED = "not selected"  # what reports say of a clause that `-k` left out


def size_in_words(sides: Iterable[int]) -> str:
    """Write a size as reports do, as in "14x14"."""
    return "x".join(map(str, sides))


@dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str  # relative to the working directory where it lies inside it
    line: int
    function: str = ""  # as in "Attention.forward"
    module: str = ""  # the path of the innermost running nn.Module, as in "blocks.0.attn"
    source: str = ""
    stack: tuple[tuple[str, int], ...] = field(default=(), compare=False, repr=False)  # the running lines, this last

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """A measured counterexample to a clause."""

    clause: str
    seen: str
    expected: str = ""  # and what to do
    location: Location | None = None
    stage: float | None = None  # how far into the forward pass it lies; None if it belongs to no stage
    origin: Location | None = None  # the line to change, where that is not the line that ran
    follows: tuple[str, ...] = ()  # clauses whose failure would explain it
    constant: float | None = None  # the wrong number, if it is one, by which its origin is found
    argument: tuple[str, str] | None = None  # likewise, the name and the repr of an argument that does not arrive
    case: str | None = None  # the constructor call, if it is not that of the drawn size
    only_warns: bool = False  # though its clause is a must


@dataclass(frozen=True)
class Omission:
    """A rule that did not look."""

    rule: str  # the name of its function in conformance/
    reason: str
    is_absent: bool  # its subject does not exist, so it does not keep its clause from passing


@dataclass(frozen=True)
class Check:
    """How one clause ended for one implementation."""

    id: str
    status: Status
    message: str = ""
    findings: tuple[Finding, ...] = ()  # independent faults under this clause, earliest first
    location: Location | None = None  # of the first finding, or of the part that was not read
    because: str | None = None  # the failed clause that explains why this one failed or could not be judged
    case: str | None = None  # the smallest failing constructor call
    sizes: int = 0  # how many distinct sizes it was judged on
    waiver: str | None = None  # the reason given; on a check that is not "waived", the waiver was not needed
    not_looked_at: tuple[Omission, ...] = ()
    is_left_out: bool = False  # the run was not asked for this clause


def left_out(clause: str) -> Check:
    """Make the check of a clause that the run was not asked for, as under `-k`."""
    return Check(clause, "unverified", NOT_SELECTED, is_left_out=True)


def is_selected(check: Check) -> bool:
    """Tell whether the run was asked to judge this clause."""
    return not check.is_left_out


def is_blocking(check: Check) -> bool:
    """Tell whether this check stands in the way of exit code 0."""
    if check.status == "unverified":
        return CLAUSES[check.id].must and is_selected(check)
    return check.status == "failed"


@dataclass(frozen=True)
class PartReport:
    name: str  # as in the reference; for an opaque one, its module's path or its place, with a star for the block
    kind: str
    status: PartStatus
    module: str = ""
    location: Location | None = None
    reason: str = ""  # why it is not recognised
    accepted: str = ""  # the user's reason for vouching for it
    stages: tuple[str, ...] = ()  # the names of those that it computes
    can_be_accepted: bool = False  # it is opaque, in a model in which `accept` has an effect


@dataclass(frozen=True)
class StageReport:
    name: str
    shape: tuple[int, ...]
    error: float | None = None  # max|model - reference| / max|reference|
    location: Location | None = None


@dataclass(frozen=True)
class AttentionMaps:
    """One head's weights, [queries][keys], at the first block where they leave the reference's."""

    stage: str
    model: list[list[float]]
    reference: list[list[float]]


@dataclass(frozen=True)
class WindowView:
    """The patches, [rows][columns], that one patch can attend to in an attention that keeps to windows."""

    name: str
    query: tuple[int, int]
    model: list[list[bool]]
    expected: list[list[bool]]


@dataclass(frozen=True)
class ModelSummary:
    """What was seen of a model at one size: the failing one, if there is one and it runs."""

    case: str = ""  # the constructor call
    headline: str = ""  # the architecture in one line
    architecture: Facts = field(default_factory=dict)  # empty if it was not recovered
    variants: tuple[str, ...] = ()
    parts: tuple[PartReport, ...] = ()  # in the order of the forward pass
    stages: tuple[StageReport, ...] = ()  # from "images" to "outputs.N"
    diverges: str | None = None  # the first stage that leaves the reference
    roles: Mapping[str, str] = field(default_factory=dict)  # the model's tensor name -> its role, in words
    pixel_tokens: list[list[int]] | None = None  # [H][W]: the patch token that reads each pixel, -1 for none
    attention: AttentionMaps | None = None
    windows: tuple[WindowView, ...] = ()
    is_layer: bool = False  # one layer in a scaffold, which is left out of the parts and the roles


@dataclass(frozen=True)
class OptionCase:
    """How the model fared with one argument changed."""

    argument: str
    value: str  # as it would be typed
    verdict: Verdict | Literal["refused"]
    reason: str = ""  # the cause, or else what the constructor or the report said


@dataclass(frozen=True)
class ConfigurationCase:
    """How the model fared as some of the project's factories build it."""

    name: str  # of the first factory
    alike: tuple[str, ...]  # the others, which differ from it only in sizes
    arguments: str  # that set it apart, as they would be typed
    location: Location
    verdict: Verdict
    reason: str = ""


@dataclass(frozen=True)
class NotRun:
    """A statement of the model's that no run has reached."""

    location: Location
    condition: str  # that guards it


@dataclass(frozen=True)
class Result:
    impl: str  # exactly as given
    checks: tuple[Check, ...] = ()  # all clauses, in the catalogue's order; those not run are "unverified"
    error: str | None = None  # why it could not be loaded
    cause: str | None = None  # the one failed clause that best explains the others
    max_error: float | None = None
    summary: ModelSummary = field(default_factory=ModelSummary)
    notes: tuple[str, ...] = ()  # facts that change no verdict: a spare parameter, an argument left alone
    seed: int = 0
    unused_accepts: Mapping[str, str] = field(default_factory=dict)  # the entries that match no opaque part
    options: tuple[OptionCase, ...] = ()  # under --vit-options
    tried: tuple[OptionCase, ...] = ()  # without it: the flags that guard lines which never ran
    configurations: tuple[ConfigurationCase, ...] = ()
    not_run: tuple[NotRun, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if self.error is not None:
            return "error"
        if any(check.status == "failed" for check in self.checks):
            return "fail"
        if any(check.status == "unverified" and CLAUSES[check.id].must for check in self.checks):
            return "unverified"
        return "pass" if self.checks else "unverified"
