"""An executable specification of the Vision Transformer."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitspec.api import assert_conforms, assert_equivalent, describe, from_pretrained, to_reference
    from vitspec.errors import VitspecError
    from vitspec.reference.checking import ShapeError, shape_checked, shape_checks
    from vitspec.reference.layers import Attention, Block, DropPath, Mlp, PatchEmbed
    from vitspec.reference.model import ViT
    from vitspec.reference.pyramid import PatchMerging, WindowAttention

__all__ = [
    "Attention",
    "Block",
    "DropPath",
    "Mlp",
    "PatchEmbed",
    "PatchMerging",
    "ShapeError",
    "ViT",
    "VitspecError",
    "WindowAttention",
    "assert_conforms",
    "assert_equivalent",
    "describe",
    "from_pretrained",
    "shape_checked",
    "shape_checks",
    "to_reference",
]

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the suite inside the package; a checkout, beside it.
SUITE = _PACKAGE / "conformance" if (_PACKAGE / "conformance").is_dir() else _PACKAGE.parent / "conformance"
_HOMES = ("errors", "reference.checking", "reference.layers", "reference.model", "reference.pyramid", "api")


def __getattr__(name: str) -> Any:
    # Lazy, because the pytest plugin imports this package in every run and torch takes seconds to load.
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
