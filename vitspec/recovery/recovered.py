"""A model as a sequence of parts. This is the `parts` that the rules in conformance/ are given."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType
from typing import TypeVar

from vitspec.outcome import NotApplicable, Unverified
from vitspec.recovery.measurements import Fault, MeasuredBlock, MeasuredLimit, Measurement, Order, Tiles
from vitspec.recovery.part import MLP, PATCHES, Part
from vitspec.recovery.reading import Binding, Faulty, OtherDesign, UnknownCore, Unrecognised
from vitspec.recovery.sources import WeightMap
from vitspec.recovery.spellings import Respelled
from vitspec.recovery.views import TensorView
from vitspec.reference import parts as specs
from vitspec.reference.part_list import ListedPart, PartList, as_blocks
from vitspec.results import Finding, Location
from vitspec.tracing.replay import Edits

Key = TypeVar("Key")
Entry = TypeVar("Entry")
Measured = TypeVar("Measured", bound=Measurement)
Judge = Callable[[Fault], Finding | None]
Spec = TypeVar("Spec", bound=specs.PartSpec)


@dataclass(frozen=True, eq=False)
class Recovery:
    parts: Sequence[Part]
    respelled: Respelled  # what was rewritten before they were read, and what was wrong in it
    accepted: Mapping[Part, str] = field(default_factory=dict)  # the opaque parts that the user vouches for, and why
    waived: frozenset[str] = frozenset()  # the clauses of the faults for which parts are accepted
    judge: Judge | None = None  # what the rules make of a fault, for telling why another rule cannot look

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(self.parts))
        object.__setattr__(self, "accepted", MappingProxyType(dict(self.accepted)))

    def of(self, kind: type[Measured]) -> Iterator[Measured]:
        """Yield each measurement of a kind. Then raise Unverified if a part that was not read may hold another."""
        found = self.measured(kind)
        yield from found
        holders = [(part, part.reading.unread[kind]) for part in self.parts if kind in part.reading.unread]
        self._excuse(holders, is_all=not found)

    def measured(self, kind: type[Measured]) -> list[Measured]:
        """List the measurements of a kind and raise no doubt, for a rule whose clause has another that does."""
        found = []
        for part in self.parts:
            found += part.reading.measured(kind)
        return found

    def one(self, kind: type[Measured]) -> Measured:
        """Return the first measurement of a kind that every model has, unless it lies in a part that was not read."""
        for found in self.of(kind):
            return found
        self.require_whole()
        raise Unverified(f"No {kind.__name__.lower()} were measured.")

    def faults(self, *kinds: type[Fault]) -> list[Fault]:
        """List the measurements of these kinds at which the reading of a part has stopped, in the parts' order."""
        found = []
        for part in self.parts:
            found += [fault for fault in part.reading.faults if isinstance(fault, kinds)]
        return found

    def judged_by(self, judge: Judge) -> "Recovery":
        """Return the parts with the rules' view of their faults: the clause of each, and the words for a near one."""
        for _, problem in self._problems:
            if isinstance(problem, OtherDesign):
                finding = judge(problem.fault)
                if finding:
                    problem.describe(finding.seen)
        return replace(self, judge=judge)

    def stage_at(self, location: Location | None) -> float:
        """Return the stage of the first part that runs a line, or 0 if none does."""
        for part in self.parts:
            if any(str(node.location) == str(location) for node in part.nodes):
                return part.reading.stage
        return 0

    def require_read(self) -> None:
        """Raise Unverified unless every part was read or is accepted."""
        self._excuse(self._problems, is_all=False)

    def require_no_opaque(self) -> None:
        """Raise Unverified if a part is opaque and not accepted. It is for a rule that can see past a fault."""
        self._excuse([(part, part.unknown) for part in self.parts if part.unknown], is_all=False)

    def require_whole(self) -> None:
        """Raise Unverified unless every part was read or is accepted, and NotApplicable if one is accepted."""
        self._excuse(self._problems, is_all=True)

    def require_whole_but_for_cores(self) -> None:
        """Raise as `require_whole` does, for all but the cores. They need no acceptance to be run and compared."""
        self._excuse(self._beyond_cores, is_all=True)

    def require_read_but_for_cores(self) -> None:
        """Raise as `require_read` does, for all but the cores."""
        self._excuse(self._beyond_cores, is_all=False)

    def require_known_order(self) -> None:
        """Raise as `require_whole` does, but only for the parts that may tell tokens apart by their order."""
        holders = []
        for part, problem in self._problems:
            if (part.start and not part.core) or Order in part.reading.unread:
                holders.append((part, problem))
        self._excuse(holders, is_all=True)

    def accepting(self, reasons: Mapping[str, str], waivers: Mapping[str, str]) -> "Recovery":
        """Accept the opaque parts that these patterns match, and each part with a waived fault that no spec expresses.

        The patterns count only in a transformer.
        """
        accepted, waived = {}, set()
        for part in self.parts:
            for fault in part.reading.faults:
                finding = self.judge(fault) if self.judge else None
                if finding and finding.clause in waivers:
                    accepted[part] = waivers[finding.clause]
                    waived.add(finding.clause)
        for pattern, reason in reasons.items():
            if self.is_a_transformer:
                accepted |= dict.fromkeys(self.opaque_at(pattern), reason)
        return replace(self, accepted=accepted, waived=frozenset(waived))

    def opaque_at(self, pattern: str) -> list[Part]:
        """The parts that were not read, and have this label, name or module path, or lie inside it."""

        def matches(path: str) -> bool:
            return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")

        unread = [part for part in self.parts if part.unknown or part in self.accepted]
        return [
            part for part in unread if any(map(matches, filter(None, [part.label, part.name, part.place, part.module])))
        ]

    @property
    def is_a_transformer(self) -> bool:
        """Whether it has a residual stream, and branches that mix its tokens."""
        spine = self.parts[0].reading.spine
        if self.attentions or any(part.core and part.core.mixes_tokens for part in self.parts):
            return True
        return bool(spine.bilinear and spine.forks)

    @property
    def opaque(self) -> list[Part]:
        return [part for part in self.parts if part.unknown]

    @property
    def attentions(self) -> list[specs.AttentionSpec]:
        """The attentions of the blocks that were read in full."""
        bodies = (branch.body for part in self.parts for _, branch in part.branches)
        return [body for body in bodies if isinstance(body, specs.AttentionSpec)]

    @property
    def variants(self) -> tuple[str, ...]:
        """The variants that no spec tells of: spellings that were rewritten, and limits."""
        limits = [limit.variant for limit in self.measured(MeasuredLimit)]
        return tuple(dict.fromkeys([*self.respelled.variants, *limits]))

    @cached_property
    def has_layout(self) -> bool:
        """Whether a part after the tokens treats them by their place: windows, mergers, masking or a dense head."""
        later = [part.spec for part in self.parts if part.kind != PATCHES]
        inside = list(specs.walk(tuple(later)))
        keeps_some = any(isinstance(spec, specs.TokenSpec) and spec.kept_patches for spec in inside)
        on_maps = any(isinstance(spec, specs.GraphSpec | specs.ConvSpec) for spec in inside)
        return (
            keeps_some
            or on_maps
            or any(spec.windows or spec.offset_keys or spec.pools_heads for spec in self.attentions)
        )

    @property
    def is_one_stack(self) -> bool:
        """Whether it was read whole, and its blocks take one stream. Else an argument may mean one stage."""
        streams = {part.start.stream for part in self.parts if part.branches and part.start}
        return self.is_whole and len(streams) == 1 and not self.specs_of(specs.ClassBlocksSpec)

    @property
    def is_plain(self) -> bool:
        """Whether it was read whole, and is tiles of an image and a stack of blocks in which all tokens attend."""
        is_tiled = self.is_whole and bool(self.specs_of(specs.PatchEmbedSpec)) and len(self.listed.image.grid) == 2
        return is_tiled and not self.has_layout and not self.specs_of(specs.ClassBlocksSpec)

    @cached_property
    def weights(self) -> WeightMap:
        return _merged(part.reading.sources for part in self.parts)

    @cached_property
    def sites(self) -> Mapping[str, Location]:
        return _merged(part.reading.sites for part in self.parts)

    @cached_property
    def stages(self) -> Mapping[str, TensorView]:
        return _merged(part.reading.stages for part in self.parts)

    @cached_property
    def outputs(self) -> Mapping[str, Binding]:
        return _merged(part.reading.outputs for part in self.parts)

    @cached_property
    def remove_positions(self) -> Edits:
        return _merged(part.reading.remove_positions for part in self.parts)

    def specs_of(self, kind: type[Spec]) -> list[Spec]:
        return [part.spec for part in self.parts if isinstance(part.spec, kind)]

    @cached_property
    def listed(self) -> PartList:
        """The parts as plain values, as they were measured, deviations included."""
        return PartList(self.with_cores.parts) if self._problems else self.with_cores

    @cached_property
    def with_cores(self) -> PartList:
        """The same, but whole even if some branches have cores, as long as nothing else is unknown."""
        listed = tuple(ListedPart(part.role, part.spec) for part in self.parts)
        image = self.parts[0].start
        lacks_mlp = any(block.after_attention != MLP for block in self.measured(MeasuredBlock))
        if self._beyond_cores or lacks_mlp or not (image and self.specs_of(specs.ChainSpec) and as_blocks(listed)):
            return PartList(listed)
        return PartList(listed, True, image.stream, self.measured(Tiles)[0].size, _channel_axis(image.view))

    @property
    def is_whole(self) -> bool:
        """Whether every part was read, and together they make whole blocks."""
        return self.listed.is_whole

    @property
    def _problems(self) -> list[tuple[Part, Unrecognised]]:
        return [(part, problem) for part in self.parts for problem in part.reading.problems]

    @property
    def _beyond_cores(self) -> list[tuple[Part, Unrecognised]]:
        return [
            (part, problem) for part, problem in self._problems if not (part.core and isinstance(problem, UnknownCore))
        ]

    def _excuse(self, holders: Sequence[tuple[Part, Unrecognised]], is_all: bool) -> None:
        """Raise for the first of these problems that the user has not accepted. An opaque part comes before a fault.

        With `is_all` the rule needs these very parts, so if they are all accepted it does not apply.
        """
        for part, problem in sorted(holders, key=lambda holder: isinstance(holder[1], Faulty)):
            if isinstance(problem, Faulty):
                behind = self._behind(problem.fault)
                if behind.outcome.because not in self.waived:
                    raise behind
            elif part not in self.accepted:
                raise Unverified(
                    f"Not recognised: `{part.label}`: {problem.reason}.", problem.location or part.location
                )
        if holders and is_all:
            raise NotApplicable(f"It depends on `{holders[0][0].label}`, which is accepted and not verified.")

    def _behind(self, fault: Fault) -> Unverified:
        """Say why a rule cannot look past a fault. It cannot, even if no rule objects to the fault."""
        finding = self.judge(fault) if self.judge else None
        if finding is None:
            return Unverified("The reference cannot express what was measured here.", fault.location)
        reason = f"The reference cannot express the fault under {finding.clause}."
        return Unverified(reason, fault.location, finding.clause)


def _merged(tables: Iterable[Mapping[Key, Entry]]) -> Mapping[Key, Entry]:
    """Join the tables of all the parts into one that cannot be written to."""
    merged: dict[Key, Entry] = {}
    for table in tables:
        merged.update(table)
    return MappingProxyType(merged)


def _channel_axis(pixels: TensorView) -> int:
    own = TensorView.whole(pixels.values[0]).index[0]
    return int(pixels.shape != own.shape or not pixels.index.equal(own))
