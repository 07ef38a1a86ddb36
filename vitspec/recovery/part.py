"""One part of a model: what it is, where it lies in the trace, and what was measured of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.views import TensorView
from vitspec.reference.part_list import ListedPart
from vitspec.reference.parts import BranchSpec, CoreSpec, PartSpec, Stream
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, common_module, computing

PATCHES, TOKENS, NORM, ATTENTION, MLP, READOUT = "patches", "tokens", "norm", "attention", "mlp", "readout"
NECK, LOSS, UNKNOWN = "neck", "loss", "unknown"


@dataclass(frozen=True, eq=False)
class StreamView:
    """The stream at one place. Behind a part that was not read, it may be unknown which token is which."""

    view: TensorView
    stream: Stream
    has_prefix: bool = True  # otherwise all the tokens are counted as patches
    has_grid: bool = True  # otherwise the patches are counted as one row
    kept: Tensor | None = None  # if patches were drawn at random: which of the whole grid the stream holds
    is_first_grid: bool = True  # no stem, merger or unread part has come before, which may leave very few tokens

    def at(self, view: TensorView) -> "StreamView":
        return replace(self, view=view)


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    kind: str
    nodes: Sequence[Node]
    reading: Reading
    location: Location | None
    spec: PartSpec | None = None  # as measured; None unless all of the part was read, and the reference can express it
    role: str = ""  # the path under which the spec's module lies in the reference
    start: StreamView | None = None
    end: StreamView | None = None
    index: Tensor | None = None  # the place of each element of `end` in the spec's output, if they are not in order
    rest: Unrecognised | None = None  # why a readout stops short of the output
    has_mlp: bool = False  # beside its attention, or after it
    place: str = ""  # of a core that shares its module with other parts, as in "between.0"
    label: str = ""  # by which the user knows it, if it is opaque or has a fault: the same at every size of the model
    maps: Mapping[str, StreamView] = field(default_factory=dict)  # inside a stem, those that a later part reads

    @property
    def branches(self) -> list[tuple[str, BranchSpec]]:
        """Each attention and MLP that it holds, with the path of its module in the reference."""
        return list(ListedPart(self.role, self.spec).branches.items())

    @property
    def core(self) -> CoreSpec | None:
        """The body of a branch that is of no known design."""
        body = self.spec.body if isinstance(self.spec, BranchSpec) else None
        return body if isinstance(body, CoreSpec) else None

    @property
    def ends_block(self) -> bool:
        return self.kind == MLP or self.has_mlp

    @property
    def module(self) -> str:
        """The module that holds its layers; for an unknown part, whatever else combines elements too."""
        kinds = (Kind.PRODUCT, Kind.OTHER) if self.kind == UNKNOWN else (Kind.PRODUCT,)
        return common_module([node for node in self.nodes if node.kind in kinds] or computing(self.nodes) or self.nodes)

    @property
    def unknown(self) -> Unrecognised | None:
        """The reason why the part is opaque, or None if it is not."""
        for problem in self.reading.problems:
            if not isinstance(problem, Faulty):
                return problem
        return None
