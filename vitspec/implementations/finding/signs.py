"""What the names in a class's code say of it, before anything is built. They choose what to try, and prove nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache

from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH
from vitspec.implementations.arguments.vocabulary import meanings

MATMUL = "@"  # stands for the operator among the names

_FUSED = re.compile(
    "(scaled_)?dot_product_attention|(Multi[hH]ead(DotProduct)?|Self)Attention|TransformerEncoder(Layer)?|(flex|flash)_att.*"
)
_PRODUCTS = {MATMUL, "matmul", "einsum", "bmm", "baddbmm"}
_SOFTMAX = {"softmax", "Softmax", "exp"}
_TOKEN_NORMS = {"LayerNorm", "RMSNorm", "layer_norm", "rms_norm"}
_CUTTING = re.compile(
    r"(Lazy)?Conv([23][dD])?|extract_patches|[uU]nfold|pixel_unshuffle|PixelUnshuffle|(\w*_)?[pP]atch\w*"
)
_FACTORY = re.compile("make|build|create|get|vit|deit|model|net|transformer")
_SCRIPT = re.compile("^_|train|fit|test|eval|load|run|main|save|export|predict|infer|demo")


class Sign(Flag):
    """What a name hints at. Attention is either a fused layer or function, or a product together with a softmax."""

    NONE = 0
    ATTENTION = auto()
    PRODUCT = auto()
    SOFTMAX = auto()
    IMAGES = auto()
    TOKEN_NORM = auto()


@dataclass(frozen=True)
class Signs:
    """All the hints in some code, and what they add up to."""

    seen: Sign

    @property
    def attends(self) -> bool:
        return Sign.ATTENTION in self.seen or (Sign.PRODUCT | Sign.SOFTMAX) in self.seen

    @property
    def is_a_vit(self) -> bool:
        return self.attends and Sign.IMAGES in self.seen

    @property
    def may_be_a_vit(self) -> bool:
        """Whether it is one, or has the norms and the products of an attention that takes no softmax."""
        return self.is_a_vit or (Sign.IMAGES | Sign.TOKEN_NORM | Sign.PRODUCT) in self.seen


def is_factory_name(name: str) -> bool:
    """Tell whether a function is named as one that builds a model, and not as one that trains or runs it."""
    return bool(_FACTORY.search(name.lower())) and not _SCRIPT.search(name.lower())


def signs_of(names: Iterable[str]) -> Signs:
    """Add up the hints of the names in a class's code and in that of its parts."""
    seen = Sign.NONE
    for sign in set(map(_sign_of, names)):
        seen |= sign
    return Signs(seen)


@cache
def _sign_of(name: str) -> Sign:
    sign = Sign.NONE
    if _FUSED.fullmatch(name):
        sign |= Sign.ATTENTION
    if name in _PRODUCTS:
        sign |= Sign.PRODUCT
    if name in _SOFTMAX:
        sign |= Sign.SOFTMAX
    if name in _TOKEN_NORMS:
        sign |= Sign.TOKEN_NORM
    is_a_size = "_" in name and not (IMAGE | PATCH | GRID).isdisjoint(meanings((name,))[:1])
    if is_a_size or _CUTTING.fullmatch(name):
        sign |= Sign.IMAGES
    return sign
