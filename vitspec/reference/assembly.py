"""Plug the parts together for a given `Architecture`."""

from itertools import takewhile

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.architecture import Architecture
from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import OutputOf, Stage
from vitspec.reference.model import Encoded, ViT
from vitspec.reference.parts import ChainSpec, GraphSpec, NormSpec, PixelLossSpec, walk
from vitspec.reference.parts.base import IMAGES, Earlier, StepSequence
from vitspec.reference.parts.embedding import Stem
from vitspec.reference.parts.flexible_attention import FIRST_VALUES
from vitspec.reference.parts.norm import optional_norm

Samples = Float[Tensor, "batch *sample"]  # noqa: F821
AnyOutputs = Float[Tensor, "batch *features"]  # noqa: F821


class AssembledViT(ViT):
    """The reference for any architecture. It returns the main output; `stages` has the rest as `outputs.N`."""

    STAGES = {"patches": OutputOf("patch_embed"), "tokens": OutputOf("token_embed")}

    map_places: Tensor | None  # to return a map: for each of its elements, the place among the main output's tokens

    def __init__(self, architecture: Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture = whole = architecture
        self.patch_embed = whole.embedding.build(whole.image)  # type: ignore[assignment]
        self.token_embed = whole.token_embed.build(whole.embedding.output(whole.image))
        self.input_norm = optional_norm(whole.input_norm, whole.width)
        stream = whole.token_embed.output(whole.embedding.output(whole.image))
        self.blocks = nn.Sequential()
        for block in whole.blocks:
            self.blocks.append(block.build(stream))
            stream = block.output(stream)
        self.class_blocks: nn.Module = nn.Identity()
        if whole.class_blocks:
            self.class_blocks = whole.class_blocks.build(stream)
            stream = whole.class_blocks.output(stream)
        self.readouts = nn.ModuleList(ChainSpec(steps).build(stream) for steps in whole.readouts)
        self.outputs = nn.ModuleList(Stage() for _ in whole.readouts)
        self.register_buffer("map_places", None, persistent=False)

    @shape_checked
    def forward(self, images: Samples) -> AnyOutputs:
        x, earlier = self._through_blocks(images)
        outputs = [stage(readout(x, earlier)) for stage, readout in zip(self.outputs, self.readouts, strict=True)]
        return self._laid_out(outputs[0])

    @shape_checked
    def forward_features(self, images: Samples) -> Encoded:
        """Return the tokens after the last block, and after the norms with which the main readout begins."""
        x, _ = self._through_blocks(images)
        return self._main_steps(slice(self._final_norms))(x)

    @shape_checked
    def forward_head(self, x: Encoded) -> AnyOutputs:  # type: ignore[override]
        """Run the rest of the main readout."""
        for step in walk(self.architecture.readouts[0]):
            if isinstance(step, PixelLossSpec) or (isinstance(step, GraphSpec) and step.taps):
                raise ValueError("this model's head also reads earlier stages, so it cannot be called apart")
        return self._laid_out(self._main_steps(slice(self._final_norms, None))(x))

    @property
    def _final_norms(self) -> int:
        return len(list(takewhile(lambda step: isinstance(step, NormSpec), self.architecture.readouts[0])))

    @property
    def _has_taps_and_stem(self) -> bool:
        """Whether a later part may read the stem's maps. They are large, so they are not kept otherwise."""
        later = walk((self.architecture.blocks, self.architecture.readouts))
        return isinstance(self.patch_embed, Stem) and any(isinstance(step, GraphSpec) and step.taps for step in later)

    def _main_steps(self, some: slice) -> nn.Module:
        return StepSequence(*list(self.readouts[0].children())[some])

    def _through_blocks(self, images: Tensor) -> tuple[Tensor, Earlier]:
        """Return the stream after the last block, and the stages on the way that a later part may read."""
        earlier = {IMAGES: images.movedim(1 + self.architecture.channel_axis, 1)}
        embed: nn.Module = self.patch_embed
        earlier["patches"] = embed(earlier[IMAGES], earlier) if self._has_taps_and_stem else embed(earlier[IMAGES])
        earlier["tokens"] = self.token_embed(earlier["patches"])
        x = self.input_norm(earlier["tokens"])
        if any(getattr(block.attn, "value_residual", False) for block in self.architecture.blocks):
            earlier[FIRST_VALUES] = self.blocks[0].values(x)  # type: ignore[operator]
        for number, block in enumerate(self.blocks):
            x = block(x, earlier)
            earlier[f"blocks.{number}.output"] = x
        return self.class_blocks(x), earlier

    def _laid_out(self, main: Tensor) -> Tensor:
        return main if self.map_places is None else main.flatten(1)[:, self.map_places]
