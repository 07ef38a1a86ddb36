"""How one layer takes its tokens, and what it lacks of a whole ViT."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from torch import nn

_OF_IMAGES = ("shape.refusal", "scaling.resolution")
_AROUND_BLOCKS = ("shape.patches", "permutation.sensitive", "structure.readout", "structure.final-norm")
_OF_ATTENTION = ("scaling.attention", "scaling.softmax", "structure.heads", "permutation.reach")


class TokenOrder(Enum):
    """The order of the axes of a layer's tokens."""

    TOKENS = "B T D"
    SEQUENCE = "T B D"
    MAP = "B H W D"


@dataclass(frozen=True)
class Harness:
    """What was found out about a single layer, from which a scaffold is built around it."""

    width_of: tuple[str, int]  # the parameter, and its axis, that is as long as a token
    order: TokenOrder = TokenOrder.TOKENS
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
        clauses = set(_AROUND_BLOCKS)
        if self.branch == "attention":
            clauses.add("structure.mlp")
        elif self.branch == "MLP":
            clauses.update(_OF_ATTENTION)
        if self.lacks_norm:
            clauses.add("structure.norm")
        if self.lacks_skip:
            clauses.add("structure.residual")
        return clauses

    def width(self, layer: nn.Module) -> int:
        name, axis = self.width_of
        return layer.get_parameter(name).shape[axis]
