"""A model as a sequence of parts. This is the `parts` that the rules in conformance/ are given."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import groupby
from typing import TypeVar

from vitspec.outcome import NotApplicable, Unverified
from vitspec.recovery.measurements import Block, Measurement, Order, Tiles
from vitspec.recovery.part import MLP, NECK, PATCHES, Part
from vitspec.recovery.reading import Binding, Unrecognised, Violation
from vitspec.recovery.sources import WeightMap
from vitspec.recovery.spellings import Respelled
from vitspec.recovery.views import TensorView
from vitspec.reference import parts as specs
from vitspec.reference.architecture import Architecture
from vitspec.results import Finding, Location
from vitspec.tracing.replay import Edits

Measured = TypeVar("Measured", bound=Measurement)
Spec = TypeVar("Spec", bound=specs.PartSpec)


@dataclass(frozen=True, eq=False)
class Recovery:
    parts: Sequence[Part]
    respelled: Respelled  # what was rewritten before they were read, and what was wrong in it
    accepted: Mapping[Part, str] = field(default_factory=dict)  # the opaque parts that the user vouches for, and why

    def of(self, kind: type[Measured]) -> Iterator[Measured]:
        """Each such measurement. After the last, raises Unverified if a part that was not read may hold another."""
        found = self.measured(kind)
        yield from found
        holders = [(part, part.reading.unread[kind]) for part in self.parts if kind in part.reading.unread]
        self._excuse(holders, is_all=not found)

    def measured(self, kind: type[Measured]) -> list[Measured]:
        """The same without that doubt, for a rule that another rule of its clause raises it for."""
        return [one for part in self.parts for one in part.reading.measurements if isinstance(one, kind)]

    def one(self, kind: type[Measured]) -> Measured:
        """The first such measurement, of which every model has one unless it lies in a part that was not read."""
        if found := next(self.of(kind), None):
            return found
        self.require_whole()
        raise Unverified(f"No {kind.__name__.lower()} were measured.")

    def violations(self, clause: str) -> list[Finding]:
        """The counterexamples that no spec can express, such as scrambled heads."""
        return [one for part in self.parts for one in part.reading.violations if one.clause == clause]

    def stage_at(self, location: Location | None) -> float:
        """That of the first part which runs that line."""
        at_line = (part for part in self.parts if any(str(node.location) == str(location) for node in part.nodes))
        return next((part.reading.stage for part in at_line), 0)

    def require_read(self) -> None:
        """Raises Unverified unless every part was read or is accepted."""
        self._excuse(self._problems, is_all=False)

    def require_no_opaque(self) -> None:
        """The same, for a rule that can see past a fault."""
        self._excuse([(part, part.unknown) for part in self.parts if part.unknown], is_all=False)

    def require_whole(self) -> None:
        """Like `require_read`, and raises NotApplicable if a part is accepted."""
        self._excuse(self._problems, is_all=True)

    def require_known_order(self) -> None:
        """The same, for the parts that may tell tokens apart by their order."""
        holders = [(part, problem) for part, problem in self._problems if part.start or Order in part.reading.unread]
        self._excuse(holders, is_all=True)

    def accepting(self, reasons: Mapping[str, str]) -> "Recovery":
        """Nothing is accepted of a model in which no attention was read."""
        if not self.attentions:
            return self
        matches = ((part, reason) for pattern, reason in reasons.items() for part in self.opaque_at(pattern))
        return replace(self, accepted=dict(matches))

    def opaque_at(self, pattern: str) -> list[Part]:
        """The opaque parts that have this name or module path, or lie inside it."""

        def matches(path: str) -> bool:
            return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")

        return [part for part in self.opaque if matches(part.name) or (part.module and matches(part.module))]

    @property
    def opaque(self) -> list[Part]:
        return [part for part in self.parts if part.unknown]

    @property
    def attentions(self) -> list[specs.AttentionSpec]:
        """Those of the blocks that were read in full."""
        bodies = (branch.body for part in self.parts for _, branch in part.branches)
        return [body for body in bodies if isinstance(body, specs.AttentionSpec)]

    @cached_property
    def has_layout(self) -> bool:
        """Whether a part after the tokens treats them by their place: windows, mergers, masking or a dense head."""
        later = [part.spec for part in self.parts if part.kind != PATCHES]
        inside = list(specs.walk(tuple(later)))
        keeps_some = any(isinstance(spec, specs.TokenSpec) and spec.kept_patches for spec in inside)
        on_maps = any(isinstance(spec, specs.GraphSpec | specs.ConvSpec) for spec in inside)
        return keeps_some or on_maps or any(one.windows or one.offset_keys for one in self.attentions)

    @property
    def is_one_stack(self) -> bool:
        """Whether it was read whole, and its blocks take one stream. Else an argument may mean one stage."""
        streams = {part.start.stream for part in self.parts if part.branches and part.start}
        return self.architecture is not None and len(streams) == 1 and not self.specs_of(specs.ClassBlocksSpec)

    @property
    def is_plain(self) -> bool:
        """Whether it was read whole, and is tiles of an image and a stack of blocks in which all tokens attend."""
        whole = self.architecture
        is_tiled = whole is not None and isinstance(whole.patch_embed, specs.PatchSpec) and len(whole.image_size) == 2
        return is_tiled and not self.has_layout and not self.specs_of(specs.ClassBlocksSpec)

    @cached_property
    def weights(self) -> WeightMap:
        return {role: one for part in self.parts for role, one in part.reading.sources.items()}

    @cached_property
    def sites(self) -> Mapping[str, Location]:
        return {role: one for part in self.parts for role, one in part.reading.sites.items()}

    @cached_property
    def stages(self) -> Mapping[str, TensorView]:
        return {name: one for part in self.parts for name, one in part.reading.stages.items()}

    @cached_property
    def outputs(self) -> Mapping[str, Binding]:
        return {name: one for part in self.parts for name, one in part.reading.outputs.items()}

    @cached_property
    def remove_positions(self) -> Edits:
        return {value: edit for part in self.parts for value, edit in part.reading.remove_positions.items()}

    def specs_of(self, kind: type[Spec]) -> list[Spec]:
        return [part.spec for part in self.parts if isinstance(part.spec, kind)]

    @cached_property
    def architecture(self) -> Architecture | None:
        """As measured, deviations included. None unless the parts are all read, and make whole blocks."""
        if self._problems or not self.specs_of(specs.ChainSpec):
            return None
        inside = (part for part in self.parts if part.role.startswith("blocks."))
        groups = [list(group) for _, group in groupby(inside, lambda part: part.role.split(".")[1])]
        blocks = [block for group in groups if (block := _block(group))]
        first, tiles = self.parts[0], self.measured(Tiles)
        lacks_mlp = any(one.after_attention != MLP for one in self.measured(Block))
        if not blocks or len(blocks) < len(groups) or lacks_mlp or not first.start:
            return None
        (tokens,), image, input_norm = (
            self.specs_of(specs.TokenSpec),
            first.start,
            next(iter(self.specs_of(specs.NormSpec)), None),
        )
        assert isinstance(first.spec, specs.PatchEmbedSpec | specs.StemSpec) and first.end is not None
        embedding = first.spec.patch_embed if isinstance(first.spec, specs.PatchEmbedSpec) else first.spec
        return Architecture(
            *(image.stream.grid, tiles[0].size, image.stream.width, first.end.stream.width, embedding),
            *(tokens.prefix_tokens, tokens.positions, input_norm),
            tuple(blocks),
            tuple(chain.steps for chain in self.specs_of(specs.ChainSpec)),
            tokens.kept_patches,
            next(iter(self.specs_of(specs.ClassBlocksSpec)), None),
            channel_axis=_channel_axis(image.view),
        )

    @property
    def _problems(self) -> list[tuple[Part, Unrecognised]]:
        return [(part, problem) for part in self.parts for problem in part.reading.problems]

    def _excuse(self, holders: Sequence[tuple[Part, Unrecognised]], is_all: bool) -> None:
        for part, problem in sorted(holders, key=lambda holder: isinstance(holder[1], Violation)):
            if isinstance(problem, Violation):
                reason = f"The reference cannot express the fault under {problem.clause}."
                raise Unverified(reason, problem.location, problem.clause)
            if part not in self.accepted:
                raise Unverified(f"Not recognised: `{part.name}`: {problem.reason}.", problem.location or part.location)
        if holders and is_all:
            raise NotApplicable(f"It depends on `{holders[0][0].name}`, which is accepted and not verified.")


def _channel_axis(pixels: TensorView) -> int:
    own = TensorView.whole(pixels.values[0]).index[0]
    return int(pixels.shape != own.shape or not pixels.index.equal(own))


def _block(parts: Sequence[Part]) -> specs.BlockSpec | None:
    """From a neck, if there is one, and the branches."""
    before = tuple(part.spec for part in parts if part.kind == NECK and part.spec)
    branches = [(".beside." in name, branch) for part in parts for name, branch in part.branches]
    beside = tuple(branch for is_beside, branch in branches if is_beside)
    parallel = any(part.has_mlp for part in parts)
    match [branch for is_beside, branch in branches if not is_beside]:
        case [specs.BranchSpec(body=specs.AttentionSpec() as attn) as first]:
            return specs.BlockSpec(attn, first.residual, None, None, before, parallel, beside)
        case [
            specs.BranchSpec(body=specs.AttentionSpec() as attn) as first,
            specs.BranchSpec(body=specs.MlpSpec() as mlp) as second,
        ]:
            return specs.BlockSpec(attn, first.residual, mlp, second.residual, before, parallel, beside)
    return None
