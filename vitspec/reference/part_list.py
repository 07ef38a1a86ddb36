"""A model as the list of its parts, in plain values that can leave the process which holds the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from vitspec.reference.parts import (
    AttentionSpec,
    BlockSpec,
    BranchSpec,
    ChainSpec,
    ClassBlocksSpec,
    CoreSpec,
    MlpSpec,
    NormSpec,
    ParallelSpec,
    PartSpec,
    PatchEmbedSpec,
    StemSpec,
    Steps,
    Stream,
    TokenSpec,
    walk,
)

Spec = TypeVar("Spec", bound=PartSpec)


@dataclass(frozen=True)
class ListedPart:
    path: str  # under which its module lies in the reference, as in "token_embed", "blocks.3" or "readouts.0"
    spec: PartSpec | None  # None if the part was not read

    @property
    def block(self) -> int | None:
        """The number of the block that the part belongs to, if it belongs to one."""
        names = self.path.split(".")
        return int(names[1]) if names[0] == "blocks" else None

    @property
    def branches(self) -> dict[str, BranchSpec]:
        """Each attention and MLP that the part holds, by the path of its module in the reference."""
        found = {}
        if isinstance(self.spec, BranchSpec):
            found[f"{self.path}.{self.spec.name}"] = self.spec
        elif isinstance(self.spec, ParallelSpec):
            for branch, place in zip(self.spec.branches, self.spec.paths, strict=True):
                found[f"{self.path}.{place}{branch.name}"] = branch
        elif isinstance(self.spec, ClassBlocksSpec):
            for number, block in enumerate(self.spec.blocks):
                for branch in block.branches:
                    found[f"{self.path}.blocks.{number}.{branch.name}"] = branch
        return found

    @property
    def is_neck(self) -> bool:
        """Whether it is a step that the whole stream takes in front of a block, such as a merger."""
        return self.block is not None and self.spec is not None and not self.branches


@dataclass(frozen=True)
class PartList:
    """All that a model computes, but for its weights and how it stores them. A plain ViT of one block is:

        patch_embed   PatchEmbedSpec    the image becomes patches
        token_embed   TokenSpec         the class token and the positions join them
        blocks.0      BranchSpec        x + attention(norm(x))
        blocks.0      BranchSpec        x + mlp(norm(x))
        readouts.0    ChainSpec         a norm, the class token, a linear layer

    Each part takes the stream that the one before it gives, except that every readout takes the last block's. Tokens
    are ordered prefix first, then patches row by row, whatever the model's own order. The sizes and the streams are
    known only if the list `is_whole`.
    """

    parts: tuple[ListedPart, ...] = ()
    is_whole: bool = False  # every part was read, and together they make whole blocks
    image: Stream = Stream(0, (), 0)  # with the pixels as its grid, and the channels as its width
    patch_size: tuple[int, ...] = ()  # behind a stem, how far apart the tokens lie
    channel_axis: int = 0  # in one sample: 1 for a clip [T, C, H, W]

    def __iter__(self) -> Iterator[ListedPart]:
        return iter(self.parts)

    def of(self, kind: type[Spec]) -> list[Spec]:
        """List the specs of the parts of one kind."""
        return [part.spec for part in self.parts if isinstance(part.spec, kind)]

    def within(self, kind: type[Spec]) -> list[Spec]:
        """List the specs of one kind wherever they lie, such as each norm of each branch."""
        specs = tuple(part.spec for part in self.parts)
        return [spec for spec in walk(specs) if isinstance(spec, kind)]

    @property
    def branches(self) -> dict[str, BranchSpec]:
        """Each attention and MLP that was read, by the path of its module in the reference."""
        found = {}
        for part in self.parts:
            found.update(part.branches)
        return found

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [branch.body for branch in self.branches.values() if isinstance(branch.body, AttentionSpec)]

    @property
    def cores(self) -> dict[str, CoreSpec]:
        """Each body of a branch that is of no known design, by the path of its module in the reference."""
        return {path: branch.body for path, branch in self.branches.items() if isinstance(branch.body, CoreSpec)}

    def with_core(self, path: str, core: CoreSpec) -> "PartList":
        """Return the list with another core in the branch at this path."""
        parts = []
        for part in self.parts:
            if isinstance(part.spec, BranchSpec) and path in part.branches:
                part = replace(part, spec=replace(part.spec, body=core))
            parts.append(part)
        return replace(self, parts=tuple(parts))

    @property
    def embedding(self) -> PatchEmbedSpec | StemSpec:
        first = self.parts[0].spec
        assert isinstance(first, PatchEmbedSpec | StemSpec)
        return first

    @property
    def token_embed(self) -> TokenSpec:
        (tokens,) = self.of(TokenSpec)
        return tokens

    @property
    def input_norm(self) -> NormSpec | None:
        """The norm between the positions and the first block."""
        norms = self.of(NormSpec)
        return norms[0] if norms else None

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        """The parts of each block, taken together."""
        blocks = as_blocks(self.parts)
        assert blocks is not None
        return blocks

    @property
    def class_blocks(self) -> ClassBlocksSpec | None:
        found = self.of(ClassBlocksSpec)
        return found[0] if found else None

    @property
    def readouts(self) -> tuple[Steps, ...]:
        """A chain of steps for each output, the main one first."""
        return tuple(chain.steps for chain in self.of(ChainSpec))

    @property
    def patches(self) -> Stream:
        """The stream that the embedding gives, which has no prefix yet."""
        return self.embedding.output(self.image)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.patches.grid

    @property
    def width(self) -> int:
        """The width at which the first block begins."""
        return self.patches.width

    @property
    def prefix_tokens(self) -> int:
        return self.token_embed.prefix_tokens

    @property
    def first_stream(self) -> Stream:
        """The stream that enters the first block."""
        return self.token_embed.output(self.patches)

    @property
    def last_stream(self) -> Stream:
        """The stream that the readouts take."""
        last, entering = self.blocks_with_inputs()[-1]
        return last.output(entering)

    def blocks_with_inputs(self) -> list[tuple[BlockSpec | ClassBlocksSpec, Stream]]:
        """List each block, and then the class blocks if there are any, with the stream that enters it."""
        found: list[tuple[BlockSpec | ClassBlocksSpec, Stream]] = []
        stream = self.first_stream
        for block in self.blocks:
            found.append((block, stream))
            stream = block.output(stream)
        if self.class_blocks:
            found.append((self.class_blocks, stream))
        return found

    def with_readouts(self, readouts: Sequence[Steps]) -> "PartList":
        trunk = [part for part in self.parts if not isinstance(part.spec, ChainSpec)]
        chains = [ListedPart(f"readouts.{number}", ChainSpec(steps)) for number, steps in enumerate(readouts)]
        return replace(self, parts=(*trunk, *chains))

    def with_image_size(self, size: tuple[int, ...]) -> "PartList":
        return replace(self, image=replace(self.image, grid=size))

    def in_usual_order(self) -> tuple["PartList", list[int]]:
        """Put the main readout's steps in their usual order. Also return the place that each had before."""
        main, *others = self.readouts
        order = ChainSpec(main).usual_order()
        return self.with_readouts([tuple(main[place] for place in order), *others]), order


def as_blocks(parts: Sequence[ListedPart]) -> tuple[BlockSpec, ...] | None:
    """Take the parts of each block together. Return None if there are no blocks, or if any is no whole one."""
    by_number: dict[int, list[ListedPart]] = {}
    for part in parts:
        if part.block is not None:
            by_number.setdefault(part.block, []).append(part)
    blocks = []
    for group in by_number.values():
        block = _as_block(group)
        if block is None:
            return None
        blocks.append(block)
    return tuple(blocks) or None


def _as_block(parts: Sequence[ListedPart]) -> BlockSpec | None:
    """A whole block is any necks, an attention, and at most one MLP. Further branches may lie beside those two."""
    necks: list[PartSpec] = []
    own: list[BranchSpec] = []
    beside: list[BranchSpec] = []
    is_parallel = False
    for part in parts:
        if part.spec and part.is_neck:
            necks.append(part.spec)
        for path, branch in part.branches.items():
            if ".beside." in path:
                beside.append(branch)
            else:
                own.append(branch)
        is_parallel |= {branch.name for branch in part.branches.values()} == {"attn", "mlp"}
    match own:
        case [BranchSpec("attn", AttentionSpec() | CoreSpec() as attn)]:
            mlp, mlp_residual = None, None
        case [
            BranchSpec("attn", AttentionSpec() | CoreSpec() as attn),
            BranchSpec("mlp", MlpSpec() | CoreSpec() as mlp),
        ]:
            mlp_residual = own[1].residual
        case _:
            return None
    return BlockSpec(attn, own[0].residual, mlp, mlp_residual, tuple(necks), is_parallel, tuple(beside))
