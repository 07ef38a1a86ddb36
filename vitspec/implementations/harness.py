"""How one layer takes its tokens, and what it lacks of a whole ViT. Nothing here imports torch."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import nn

_OF_IMAGES = ("shape.refusal", "scaling.resolution")
_AROUND_BLOCKS = ("shape.patches", "permutation.sensitive", "structure.readout", "structure.final-norm")
_OF_ATTENTION = ("scaling.attention", "scaling.softmax", "structure.heads", "permutation.reach")


class Order(Enum):
    """Of the axes of a layer's tokens."""

    TOKENS = "B T D"
    SEQUENCE = "T B D"
    MAP = "B H W D"


@dataclass(frozen=True)
class Harness:
    width_of: tuple[str, int]  # the parameter, and its axis, that is as long as a token
    order: Order = Order.TOKENS
    prefix: int = 0  # tokens that are no patches
    branch: Literal["attention", "MLP", "blocks"] = "blocks"  # what the layer is
    lacks_norm: bool = False
    lacks_skip: bool = False
    grid: tuple[int, int] | None = None  # if it takes only one

    @property
    def unasked(self) -> tuple[str, ...]:
        """The clauses that could only judge the scaffold."""
        return _OF_IMAGES

    @property
    def supplied(self) -> set[str]:
        """The clauses whose subject is the scaffold's. The layer may still break one, but does not pass it."""
        other = {"attention": ("structure.mlp",), "MLP": _OF_ATTENTION, "blocks": ()}[self.branch]
        wiring = ["structure.norm"] * self.lacks_norm + ["structure.residual"] * self.lacks_skip
        return {*_AROUND_BLOCKS, *other, *wiring}

    def width(self, layer: "nn.Module") -> int:
        return layer.get_parameter(self.width_of[0]).shape[self.width_of[1]]
