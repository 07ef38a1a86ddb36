"""Random correct ViTs, composed from idioms that are chosen independently, with planted faults and an unknown part."""

import math
import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from hypothesis import strategies as st
from torch import nn

SWEEP = int(os.environ.get("SWEEP", 1))  # how many times the usual number of models the tests draw

# The plainest choice comes first, because Hypothesis shrinks towards it.
CHOICES = {
    "patches": ("conv", "unfold", "einops", "reshape"),
    "class_token": ("first", "last", "none"),
    "positions": ("with_class_token", "patches_only", "embedding", "sincos"),
    "token_first": (False, True),
    "norm": ("module", "functional", "by_hand"),
    "eps": (1e-6, 1e-5, 1e-12),
    "linear": ("module", "matmul", "einsum"),
    "packing": ("3hd", "h3d", "hd3", "separate"),
    "qkv_bias": (True, False),
    "attention": ("matmul", "einsum", "sdpa", "folded", "own_softmax", "transposed"),
    "scale_on": ("scores", "queries", "keys", "both"),
    "activation": ("gelu", "gelu_erf", "gelu_tanh", "quick_gelu", "relu", "silu"),
    "mlp_ratio": (2, 3),
    "in_place": (False, True),
    "norm_after_pooling": (False, True),
    "output": ("tensor", "tuple", "dict"),
}

# Each breaks a "must" clause under every recipe, given at least two heads and a grid of at least 2x2.
# With the clause, and words of its finding.
FAULTS = {
    "patches_by_reshape": ("shape.patches", "not one tile"),
    "positions_unused": ("permutation.sensitive", "No positions"),
    "split_without_transpose": ("structure.heads", "across tokens"),
    "keys_as_values": ("structure.heads", "same weights"),
    "scale_by_width": ("scaling.attention", "the model's width"),
    "softmax_over_queries": ("scaling.softmax", "over the queries"),
    "residual_missing": ("structure.residual", "no skip"),
    "branch_halved": ("structure.residual", "weight 0.5"),
    "activation_missing": ("structure.mlp", "no non-linearity"),
    "batch_centred": ("permutation.batch", "mixed"),
    "softmax_on_logits": ("structure.readout", "probabilities"),
}
# Steps that are no fault and no known part, each with the faults that cannot be told beside it.
UNKNOWN_PARTS = {
    "convolutional_stem": {"patches_by_reshape", "positions_unused"},  # it is the patches, and its padding places them
    "spectrum_between_blocks": set(),
    "running_sum_between_blocks": {"positions_unused"},  # it tells tokens apart by their order
    "sine_for_activation": {"activation_missing"},
    "running_sum_of_logits": {"softmax_on_logits"},  # the model would not return probabilities
}
_SAME_TENSORS = {"split_without_transpose", "keys_as_values"}  # scrambled heads have no keys and values to compare

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_erf": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}
PACKINGS = {"3hd": "(r h d)", "h3d": "(h r d)", "hd3": "(h d r)"}


@dataclass(frozen=True)
class Recipe:
    """One value from each entry of `CHOICES`."""

    patches: str = "conv"
    class_token: str = "first"
    positions: str = "with_class_token"
    token_first: bool = False
    norm: str = "module"
    eps: float = 1e-6
    linear: str = "module"
    packing: str = "3hd"
    qkv_bias: bool = True
    attention: str = "matmul"
    scale_on: str = "scores"
    activation: str = "gelu"
    mlp_ratio: int = 2
    in_place: bool = False
    norm_after_pooling: bool = False
    output: str = "tensor"


def recipes() -> st.SearchStrategy[Recipe]:
    return st.builds(Recipe, **{name: st.sampled_from(values) for name, values in CHOICES.items()})


@st.composite
def plantings(draw):
    """Up to three independent faults, and up to one unknown part."""
    unknown = draw(st.sampled_from([None, *UNKNOWN_PARTS]))
    possible = [name for name in FAULTS if name not in UNKNOWN_PARTS.get(unknown, ())]
    count = draw(st.sampled_from([3, 2, 1, 0]))
    faults = st.lists(st.sampled_from(possible), min_size=count, max_size=count, unique=True)
    return draw(faults.filter(lambda names: not _SAME_TENSORS.issubset(names))), unknown


class _Linear(nn.Linear):
    def __init__(self, recipe, inputs, outputs, bias=True):
        super().__init__(inputs, outputs, bias)
        self.style = recipe.linear

    def forward(self, x):
        if self.style == "module":
            return super().forward(x)
        y = x @ self.weight.T if self.style == "matmul" else torch.einsum("...i,oi->...o", x, self.weight)
        return y if self.bias is None else y + self.bias


class _Norm(nn.LayerNorm):
    def __init__(self, recipe, width):
        super().__init__(width, recipe.eps)
        self.style = recipe.norm

    def forward(self, x):
        if self.style == "module":
            return super().forward(x)
        if self.style == "functional":
            return F.layer_norm(x, self.normalized_shape, eps=self.eps) * self.weight + self.bias
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + self.eps) + self.bias


class _Attention(nn.Module):
    def __init__(self, recipe, faults, width, heads):
        super().__init__()
        self.recipe, self.faults, self.heads = recipe, faults, heads
        self.axes = "t b" if recipe.token_first else "b t"
        sizes = [width] * 3 if recipe.packing == "separate" else [3 * width]
        self.inward = nn.ModuleList(_Linear(recipe, width, size, recipe.qkv_bias) for size in sizes)
        self.outward = _Linear(recipe, width, width)

    def project(self, x):
        """q, k and v, each [B, T, heads, d]."""
        if self.recipe.packing == "separate":
            return [rearrange(layer(x), f"{self.axes} (h d) -> b t h d", h=self.heads) for layer in self.inward]
        pattern = f"{self.axes} {PACKINGS[self.recipe.packing]} -> r b t h d"
        return rearrange(self.inward[0](x), pattern, r=3, h=self.heads).unbind()

    def split(self, x):
        if "split_without_transpose" in self.faults:
            return x.reshape(len(x), self.heads, -1, x.shape[-1])  # fault: split_without_transpose
        return x.transpose(1, 2)

    def attend(self, q, k, v, scale):
        style = self.recipe.attention
        keys, queries = (-2, -1) if style == "transposed" else (-1, -2)
        # The fused kernel cannot take its softmax over queries, so that fault always goes the explicit way.
        if style == "sdpa" and "softmax_over_queries" not in self.faults:
            return F.scaled_dot_product_attention(q, k, v, scale=scale)

        if style == "einsum":
            scores = torch.einsum("bhid,bhjd->bhij", q, k)
        elif style == "folded":
            scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
        else:
            scores = k @ q.mT if style == "transposed" else q @ k.mT
        if scale != 1:
            scores = scores.mul_(scale) if self.recipe.in_place else scores * scale

        if "softmax_over_queries" in self.faults:
            weights = scores.softmax(queries)  # fault: softmax_over_queries
        elif style == "own_softmax":
            powers = (scores - scores.amax(keys, keepdim=True)).exp()
            weights = powers / powers.sum(keys, keepdim=True)
        else:
            weights = scores.softmax(keys)

        if style == "einsum":
            return torch.einsum("bhij,bhjd->bhid", weights, v)
        if style == "folded":
            return torch.bmm(weights, v.flatten(0, 1)).view(v.shape)
        return (v.mT @ weights).mT if style == "transposed" else weights @ v

    def forward(self, x):
        q, k, v = map(self.split, self.project(x))
        if "keys_as_values" in self.faults:
            v = k  # fault: keys_as_values
        scale = q.shape[-1] ** -0.5
        if "scale_by_width" in self.faults:
            scale = x.shape[-1] ** -0.5  # fault: scale_by_width
        if self.recipe.scale_on == "queries":
            q, scale = q * scale, 1.0
        elif self.recipe.scale_on == "keys":
            k, scale = k * scale, 1.0
        elif self.recipe.scale_on == "both":
            q, k, scale = q * scale**0.5, k * scale**0.5, 1.0
        return self.outward(rearrange(self.attend(q, k, v, scale), f"b h t d -> {self.axes} (h d)"))


class _Block(nn.Module):
    def __init__(self, recipe, faults, width, heads):
        super().__init__()
        self.recipe, self.faults = recipe, faults
        self.norm1, self.norm2 = _Norm(recipe, width), _Norm(recipe, width)
        self.attention = _Attention(recipe, faults, width, heads)
        self.up = _Linear(recipe, width, recipe.mlp_ratio * width)
        self.down = _Linear(recipe, recipe.mlp_ratio * width, width)

    def join(self, stream, branch):
        # In place, the branch takes the sum: autograd still needs the stream as the norm saw it.
        return branch.add_(stream) if self.recipe.in_place else stream + branch

    def forward(self, x):
        branch = self.attention(self.norm1(x))
        if "branch_halved" in self.faults:
            branch = 0.5 * branch  # fault: branch_halved
        x = self.join(x, branch)

        hidden = self.up(self.norm2(x))
        if "activation_missing" in self.faults:
            branch = self.down(hidden)  # fault: activation_missing
        elif "sine_for_activation" in self.faults:
            branch = self.down(hidden.sin())
        else:
            branch = self.down(ACTIVATIONS[self.recipe.activation](hidden))
        if "residual_missing" in self.faults:
            return branch  # fault: residual_missing
        return self.join(x, branch)


class _Embedding(nn.Module):
    def __init__(self, recipe, faults, image_size, patch_size, channels, width):
        super().__init__()
        self.recipe, self.faults, self.patch = recipe, faults, patch_size
        self.image = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if self.image[0] % patch_size or self.image[1] % patch_size:
            raise ValueError("patch_size must divide image_size")
        if recipe.patches == "conv" and "patches_by_reshape" not in faults:
            self.project = nn.Conv2d(channels, width, patch_size, patch_size)
        else:
            self.project = _Linear(recipe, channels * patch_size**2, width)

        padded = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.Softsign())
        self.stem = padded if "convolutional_stem" in faults else nn.Identity()
        self.token = None if recipe.class_token == "none" else nn.Parameter(0.1 * torch.randn(1, 1, width))
        self.covers_token = self.token is not None and recipe.positions in ("with_class_token", "embedding")
        count = math.prod(self.image) // patch_size**2 + self.covers_token
        if recipe.positions == "embedding":
            self.lookup = nn.Embedding(count, width)
        elif recipe.positions == "sincos":
            angles = torch.arange(count)[:, None] * 100.0 ** -(torch.arange(width) // 2 * 2 / width)
            self.register_buffer("table", torch.where(torch.arange(width) % 2 == 0, angles.sin(), angles.cos()))
        else:
            self.table = nn.Parameter(0.1 * torch.randn(count, width))

    def cut(self, images):
        (batch, channels, height, width), p = images.shape, self.patch
        if "patches_by_reshape" in self.faults:
            return self.project(images.reshape(batch, -1, channels * p * p))  # fault: patches_by_reshape
        if self.recipe.patches == "conv":
            return self.project(images).flatten(2).mT
        if self.recipe.patches == "unfold":
            return self.project(F.unfold(images, p, stride=p).mT)
        if self.recipe.patches == "einops":
            return self.project(rearrange(images, "b c (r y) (s x) -> b (r s) (y x c)", y=p, x=p))
        # Column by column: any order of patches is as good as another.
        tiles = images.reshape(batch, channels, height // p, p, width // p, p).permute(0, 4, 2, 3, 1, 5)
        return self.project(tiles.reshape(batch, -1, channels * p * p))

    def place(self, x):
        if "positions_unused" in self.faults:
            return x  # fault: positions_unused
        if self.recipe.positions == "embedding":
            return x + self.lookup(torch.arange(x.shape[1], device=x.device))
        return x.add_(self.table) if self.recipe.in_place else x + self.table

    def forward(self, images):
        if tuple(images.shape[-2:]) != self.image:
            raise ValueError(f"expected images of size {self.image}")
        x = self.cut(self.stem(images))
        if not self.covers_token:
            x = self.place(x)
        if self.token is not None:
            token = self.token.expand(len(x), -1, -1)
            x = torch.cat([token, x] if self.recipe.class_token == "first" else [x, token], dim=1)
        return self.place(x) if self.covers_token else x


def compose(recipe: Recipe, *faults: str) -> type[nn.Module]:
    """A model class written as `recipe` says. Its `image_size` is an int or a pair. A fault may be an unknown part."""
    if not {*FAULTS, *UNKNOWN_PARTS}.issuperset(faults):
        raise ValueError(f"unknown fault among {faults}")

    class Composed(nn.Module):
        def __init__(
            self, image_size=16, patch_size=4, in_channels=3, num_classes=5, embed_dim=24, depth=2, num_heads=3
        ):
            super().__init__()
            if embed_dim % num_heads:
                raise ValueError("num_heads must divide embed_dim")
            self.embedding = _Embedding(recipe, faults, image_size, patch_size, in_channels, embed_dim)
            self.blocks = nn.Sequential(*(_Block(recipe, faults, embed_dim, num_heads) for _ in range(depth)))
            self.norm = _Norm(recipe, embed_dim)
            self.head = _Linear(recipe, embed_dim, num_classes)

        def pool(self, x):
            axis = 0 if recipe.token_first else 1
            if recipe.class_token == "none":
                return x.mean(axis)
            return x.select(axis, 0 if recipe.class_token == "first" else -1)

        def forward(self, images):
            x = self.embedding(images)
            if "batch_centred" in faults:
                x = x - x.mean((0, 1))  # fault: batch_centred
            x = self.blocks[0](x.transpose(0, 1) if recipe.token_first else x)
            if "spectrum_between_blocks" in faults:
                x = x + torch.fft.rfft(x).abs().mean(-1, keepdim=True).sqrt()
            if "running_sum_between_blocks" in faults:
                x = x + 0.1 * x.cumsum(0 if recipe.token_first else 1)
            x = self.blocks[1:](x)
            logits = self.head(self.norm(self.pool(x)) if recipe.norm_after_pooling else self.pool(self.norm(x)))
            if "softmax_on_logits" in faults:
                logits = logits.softmax(-1)  # fault: softmax_on_logits
            if "running_sum_of_logits" in faults:
                logits = logits.cumsum(-1)
            return {"tensor": logits, "tuple": (logits,), "dict": {"logits": logits}}[recipe.output]

    return Composed
