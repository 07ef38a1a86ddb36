"""Plug the parts together for a given `Architecture`."""

from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.architecture import Architecture
from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage
from vitspec.reference.model import Images, ViT
from vitspec.reference.parts import ChainSpec, PatchEmbedSpec, Stream, TokenSpec
from vitspec.reference.parts.norm import optional_norm


class AssembledViT(ViT):
    """The reference for any architecture. It returns the main output; `stages` has the rest as `outputs.N`."""

    def __init__(self, architecture: Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture = whole = architecture
        image = Stream(0, whole.image_size, whole.channels)
        self.patch_embed = PatchEmbedSpec(whole.patch_size, whole.width, whole.patch_embed).build(image)
        self.token_embed = TokenSpec(whole.prefix_tokens, whole.positions).build(whole.stream)
        self.input_norm = optional_norm(whole.input_norm, whole.width)
        self.blocks = nn.Sequential(*(block.build(whole.stream) for block in whole.blocks))
        self.readouts = nn.ModuleList(ChainSpec(steps).build(whole.stream) for steps in whole.readouts)
        self.patches, self.tokens = Stage(), Stage()
        self.outputs = nn.ModuleList(Stage() for _ in architecture.readouts)

    @shape_checked
    def forward(self, images: Images) -> Float[Tensor, "batch *features"]:  # noqa: F821
        x = self.patches(self.patch_embed(images))
        x = self.blocks(self.input_norm(self.tokens(self.token_embed(x))))
        return [stage(readout(x)) for stage, readout in zip(self.outputs, self.readouts, strict=True)][0]
