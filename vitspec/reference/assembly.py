"""Plug the parts together for a given `Architecture`."""

from itertools import takewhile

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.architecture import Architecture
from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage
from vitspec.reference.model import ViT
from vitspec.reference.parts import BlockSpec, ChainSpec, GraphSpec, NormSpec, PixelLossSpec, walk
from vitspec.reference.parts.base import IMAGES, Earlier, StepSequence
from vitspec.reference.parts.flexible_attention import FIRST_VALUES
from vitspec.reference.parts.norm import optional_norm


class AssembledViT(ViT):
    """The reference for any architecture. It returns the main output; `stages` has the rest as `outputs.N`."""

    map_places: Tensor | None  # to return a map: for each of its elements, the place among the main output's tokens

    def __init__(self, architecture: Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture = whole = architecture
        self.patch_embed = whole.embedding.build(whole.image)  # type: ignore[assignment]
        self.token_embed = whole.token_embed.build(whole.embedding.output(whole.image))
        self.input_norm = optional_norm(whole.input_norm, whole.width)
        built = [(spec, spec.build(stream)) for spec, stream in whole.with_inputs()]
        self.blocks = nn.Sequential(*(module for spec, module in built if isinstance(spec, BlockSpec)))
        self.class_blocks = built[-1][1] if whole.class_blocks else nn.Identity()
        self.readouts = nn.ModuleList(ChainSpec(steps).build(whole.last_stream) for steps in whole.readouts)
        self.patches, self.tokens = Stage(), Stage()
        self.outputs = nn.ModuleList(Stage() for _ in architecture.readouts)
        self.register_buffer("map_places", None, persistent=False)

    @shape_checked
    def forward(self, images: Float[Tensor, "batch *sample"]) -> Float[Tensor, "batch *features"]:  # noqa: F821
        x, earlier = self._through_blocks(images)
        main, *_ = [stage(readout(x, earlier)) for stage, readout in zip(self.outputs, self.readouts, strict=True)]
        return self._laid_out(main)

    @shape_checked
    def forward_features(self, images: Float[Tensor, "batch *sample"]) -> Float[Tensor, "batch tokens width"]:  # noqa: F821
        """The tokens after the last block, and after the norms with which the main readout begins."""
        return self._main_steps(slice(self._final_norms))(self._through_blocks(images)[0])

    @shape_checked
    def forward_head(self, x: Float[Tensor, "batch tokens width"]) -> Float[Tensor, "batch *features"]:  # type: ignore[override]  # noqa: F821
        """The rest of the main readout."""
        steps = walk(self.architecture.readouts[0])
        if any(isinstance(step, PixelLossSpec) or (isinstance(step, GraphSpec) and step.taps) for step in steps):
            raise ValueError("this model's head also reads earlier stages, so it cannot be called apart")
        return self._laid_out(self._main_steps(slice(self._final_norms, None))(x))

    @property
    def _final_norms(self) -> int:
        return len(list(takewhile(lambda step: isinstance(step, NormSpec), self.architecture.readouts[0])))

    def _main_steps(self, some: slice) -> nn.Module:
        return StepSequence(*list(self.readouts[0].children())[some])

    def _through_blocks(self, images: Tensor) -> tuple[Tensor, Earlier]:
        earlier = {IMAGES: images.movedim(1 + self.architecture.channel_axis, 1)}
        earlier["tokens"] = self.tokens(self.token_embed(self.patches(self.patch_embed(earlier[IMAGES]))))
        x = self.input_norm(earlier["tokens"])
        if any(block.attn.value_residual for block in self.architecture.blocks):
            earlier[FIRST_VALUES] = self.blocks[0].values(x)  # type: ignore[operator]
        for number, block in enumerate(self.blocks):
            x = earlier[f"blocks.{number}.output"] = block(x, earlier)
        return self.class_blocks(x), earlier

    def _laid_out(self, main: Tensor) -> Tensor:
        return main if self.map_places is None else main.flatten(1)[:, self.map_places]
