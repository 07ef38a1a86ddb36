"""Random correct models of the wider families, made of the composer's layers in any of its idioms."""

from dataclasses import dataclass, fields, replace

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from hypothesis import strategies as st
from torch import nn

from tests.models.composer import ACTIVATIONS, _Attention, _Linear, _Norm

# The plainest choice comes first.
CHOICES = {
    "stem": ("tiles", "convolutions", "tubelets"),
    "windows": ("none", "plain", "shifted", "strided"),
    "masks_padding": (True, False),
    "bias": ("none", "by_offset", "from_queries"),
    "heads": ("own", "shared", "cosine"),
    "block": ("serial", "parallel", "sandwich"),
    "between": ("nothing", "merger", "convolution", "table"),
    "head": ("mean", "unit_length", "dense"),
    "keeps_half": (False, True),
}
SIDE = 3  # of a window


@dataclass(frozen=True)
class Family:
    """One value from each entry of `CHOICES`."""

    stem: str = "tiles"
    windows: str = "none"
    masks_padding: bool = True
    bias: str = "none"
    heads: str = "own"
    block: str = "serial"
    between: str = "nothing"
    head: str = "mean"
    keeps_half: bool = False


def families():
    drawn = st.builds(Family, **{one.name: st.sampled_from(CHOICES[one.name]) for one in fields(Family)})
    return drawn.map(_possible)


def _possible(family):
    """Drawn tokens and those of a clip are on no map of two axes, and a bias from the queries takes no temperature."""
    family = replace(family, heads="own") if (family.heads, family.bias) == ("cosine", "from_queries") else family
    if not (family.keeps_half or family.stem == "tubelets"):
        return family
    head = "mean" if family.head == "dense" else family.head
    return replace(family, windows="none", bias="none", between="nothing", head=head)


class _FamilyAttention(_Attention):
    """It takes a map [B, H, W, D]."""

    def __init__(self, recipe, family, width, heads, is_second):
        super().__init__(replace(recipe, token_first=False, packing="separate"), (), width, heads)
        self.family, size = family, width // heads
        self.shift = int(family.windows == "shifted" and is_second)
        self.groups = "(y r) (x c)" if family.windows == "strided" and is_second else "(r y) (c x)"
        self.is_windowed = family.windows != "none"
        if family.heads == "shared":
            self.inward[1], self.inward[2] = (_Linear(recipe, width, size, recipe.qkv_bias) for _ in range(2))
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1)) if family.heads == "cosine" else None
        shapes = {"by_offset": (heads, 2 * SIDE - 1, 2 * SIDE - 1), "from_queries": (2, 2 * SIDE - 1, size)}
        has_bias = self.is_windowed and family.bias in shapes
        self.table = nn.Parameter(0.1 * torch.randn(shapes[family.bias])) if has_bias else None

    def cut(self, x):
        return rearrange(x.roll((-self.shift,) * 2, (1, 2)), f"b {self.groups} d -> b (r c) (y x) d", y=SIDE, x=SIDE)

    def allowed(self, rows, columns, padded):
        down, right = torch.meshgrid(*map(torch.arange, padded), indexing="ij")
        is_padding = ((down >= rows) | (right >= columns)) & self.family.masks_padding
        region = self.cut(((down < self.shift) + 2 * (right < self.shift) + 4 * is_padding)[None, ..., None])[0]
        return (region == region.mT)[:, None]

    def relative(self, q):
        places = torch.cartesian_prod(*[torch.arange(SIDE)] * 2).T[:, :, None]
        down, right = places - places.mT + SIDE - 1
        if self.family.bias == "by_offset":
            return self.table[:, down, right]
        return sum(
            torch.einsum("bwhqd,qkd->bwhqk", q, table[at]) for table, at in zip(self.table, (down, right), strict=True)
        )

    def forward(self, x):
        _, rows, columns, width = x.shape
        padded = F.pad(x, (0, 0, 0, -columns % SIDE, 0, -rows % SIDE)) if self.is_windowed else x
        groups = self.cut(padded) if self.is_windowed else x.flatten(1, 2)[:, None]
        q, k, v = (rearrange(layer(groups), "b w t (h d) -> b w h t d", d=width // self.heads) for layer in self.inward)
        k, v = (repeat(one, "b w h t d -> b w (h n) t d", n=self.heads // one.shape[2]) for one in (k, v))
        if self.temperature is None:
            logits = q @ k.mT * q.shape[-1] ** -0.5
        else:
            q = F.normalize(q, dim=-1, eps=1e-6)
            logits = q @ F.normalize(k, dim=-1, eps=1e-6).mT * self.temperature.exp()
        logits = logits if self.table is None else logits + self.relative(q)
        if not self.is_windowed:
            return self.outward(rearrange(logits.softmax(-1) @ v, "b 1 h t d -> b t (h d)")).view(x.shape)
        logits = logits.masked_fill(~self.allowed(rows, columns, padded.shape[1:3]), -torch.inf)
        mixed = self.outward(rearrange(logits.softmax(-1) @ v, "b w h t d -> b w t (h d)"))
        whole = rearrange(mixed, f"b (r c) (y x) d -> b {self.groups} d", y=SIDE, r=padded.shape[1] // SIDE)
        return whole.roll((self.shift,) * 2, (1, 2))[:, :rows, :columns]


class _FamilyBlock(nn.Module):
    def __init__(self, recipe, family, width, heads, is_second):
        super().__init__()
        self.is_parallel, self.activate = family.block == "parallel", ACTIVATIONS[recipe.activation]
        self.attention = _FamilyAttention(recipe, family, width, heads, is_second)
        self.up, self.down = _Linear(recipe, width, 2 * width), _Linear(recipe, 2 * width, width)
        self.before = nn.ModuleList(_Norm(recipe, width) for _ in range(2))
        self.after = nn.ModuleList(
            _Norm(recipe, width) if family.block == "sandwich" else nn.Identity() for _ in range(2)
        )

    def forward(self, x):
        attended = x + self.after[0](self.attention(self.before[0](x)))
        hidden = self.up(self.before[1](x if self.is_parallel else attended))
        return attended + self.after[1](self.down(self.activate(hidden)))


def compose_family(recipe, family):
    """A model class of two blocks, with `family.between` between them."""

    class Composed(nn.Module):
        def __init__(self, num_classes=5, embed_dim=24, num_heads=3):
            super().__init__()
            if embed_dim % num_heads:
                raise ValueError("num_heads must divide embed_dim")
            wide, grid = embed_dim * (1 + (family.between == "merger")), (7, 8)
            if family.stem == "tubelets":
                self.stem, grid = nn.Conv3d(3, embed_dim, 2, 2), (2, 3, 4)
            elif family.stem == "tiles":
                self.stem = nn.Conv2d(3, embed_dim, 2, 2)
            else:
                first = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2)]
                self.stem = nn.Sequential(*first, nn.Conv2d(8, embed_dim, 1))
            self.sides = tuple(2 * side for side in grid)
            self.table = nn.Parameter(0.1 * torch.randn(*grid, embed_dim))
            self.first = _FamilyBlock(recipe, family, embed_dim, num_heads, is_second=False)
            if family.between == "merger":
                self.merger = nn.Sequential(_Norm(recipe, 4 * embed_dim), _Linear(recipe, 4 * embed_dim, wide))
            self.local = nn.Conv2d(wide, wide, 3, padding=1, groups=wide) if family.between == "convolution" else None
            self.again = nn.Parameter(0.1 * torch.randn(*grid, wide)) if family.between == "table" else None
            self.second = _FamilyBlock(recipe, family, wide, num_heads, is_second=True)
            self.norm = _Norm(recipe, wide)
            if family.head == "dense":
                self.skip, self.head = nn.Conv2d(embed_dim, wide, 1), nn.Conv2d(wide, num_classes, 3, padding=1)
            else:
                self.head = _Linear(recipe, wide, num_classes)

        def between(self, x):
            if family.between == "merger":
                x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
                return self.merger(rearrange(x, "b (r y) (c x) d -> b r c (x y d)", y=2, x=2))
            if self.local is not None:
                return x + self.local(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            return x if self.again is None else x + self.again

        def forward(self, images):
            if images.shape[2:] != self.sides:
                raise ValueError(f"expected sides of {self.sides}")
            x, choice = (self.stem(images).movedim(1, -1) + self.table).flatten(1, -3), ()
            if family.keeps_half:
                x = x.flatten(1, 2)
                kept = torch.rand(x.shape[:2]).argsort(1)[:, : x.shape[1] // 2]
                x, choice = x.gather(1, repeat(kept, "b k -> b k d", d=x.shape[2]))[:, None], (kept,)
            early = self.first(x)
            x = self.norm(self.second(self.between(early)))
            if family.head == "dense":
                late = F.interpolate(x.permute(0, 3, 1, 2), early.shape[1:3], mode="bilinear")
                return self.head(F.relu(late + self.skip(early.permute(0, 3, 1, 2))))
            logits = self.head(x.mean((1, 2)))
            return F.normalize(logits, dim=-1) if family.head == "unit_length" else logits, *choice

    Composed.input_shape = (3, 4, 6, 8) if family.stem == "tubelets" else (3, 14, 16)
    return Composed
