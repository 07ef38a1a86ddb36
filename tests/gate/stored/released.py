"""The models behind the stored files. They must not change, or the files would no longer be theirs."""

from torch import nn

from tests.models.catalogue import VARIANTS
from tests.models.editable import Net
from tests.models.variants import Variant

TINY = {"image_size": 4, "patch_size": 2, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": 3}
REFERENCE = TINY | {"mlp_ratio": 1.0}  # of `vitspec.ViT`


def rotary():
    return Variant(**TINY, **VARIANTS["many_at_once"])


def pooled():
    return Variant(**TINY, **VARIANTS["attention_pool"], patch_norm="both", embedding_norm=True, relative_bias=True)


def distilled():
    return Variant(**TINY, **VARIANTS["distillation"], positions="sincos_1d", classifier="mlp")


def late_norms(image_size=16, patch_size=4, dim=32, depth=8, heads=4, num_classes=10):
    """Its later blocks have another eps."""
    model = Net(image_size, patch_size, dim, depth, heads, num_classes)
    for layer in model.layers[5:]:
        layer.second = nn.LayerNorm(dim, eps=1e-6)
    return model


def unscaled():
    return Variant(**TINY, fault="scale_missing")
