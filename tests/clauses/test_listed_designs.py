"""Designs beside the plain ViT, as edits of the test models. Each spelling passes and ports, and a fault is found."""

import runpy

import pytest
import torch

import vitspec
from tests.models.families.edits import lines
from tests.porting.port_helpers import bits, images, ported, trained
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

UNSOUND = ("failed", "unverified", "error")
TILES = "images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch).permute(0, 2, 3, 1, 4, 5)"
ROWS = "torch.arange(len(x), device=x.device)[:, None]"
LINEAR = "nn.Linear(3 * patch_size**2, embed_dim)"
NORMED = f"nn.Sequential(nn.LayerNorm(3 * patch_size**2), {LINEAR}, nn.LayerNorm(embed_dim))"
POSITIONS = "pick(self.table.expand(len(x), -1, -1), visible)"


def selecting(tokens, layer=LINEAR, tiles=f"{TILES}.flatten(3).flatten(1, 2)"):
    """The autoencoder, with `x` as the pixels of all patches, and these tokens made of it."""
    return (
        "families/autoencoder",
        *(
            "self.embed = nn.Conv2d(3, embed_dim, patch_size, patch_size)",
            f"self.embed, self.patch = {layer}, patch_size",
        ),
        *("self.embed(images).flatten(2).mT", tiles),
        *("pick(x + self.table, visible)", tokens),
    )


def finishing(tokens="self.last(x)", pooled="x[:, 0]", logits="self.head(pooled)"):
    """The plain ViT with another readout. `x` is the last block's stream at first, and then these tokens."""
    vectors = lines(
        "self.gain, self.shift = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))",
        "self.mean, self.scale = nn.Buffer(torch.randn(dim)), nn.Buffer(torch.rand(dim) + 1)",
        "self.sharpness = nn.Parameter(torch.zeros(()))",
    )
    texts = ["self.last = nn", lines(vectors, "self.last = nn")]
    texts += ["x = self.last(self.layers(x))", lines("x = self.layers(x)", f"x = {tokens}")]
    texts += ["pooled = x[:, 0]", f"pooled = {pooled}", "return self.head(pooled)", f"return {logits}"]
    used = tokens + pooled + logits
    for name in ("gain", "shift", "sharpness", "last", "head"):
        if f"self.{name}" not in used:
            texts += ["\n    def forward(self, images)", f"        del self.{name}\n\n    def forward(self, images)"]
    return ("editable", *texts)


def classing(*texts):
    """The CaiT of the families, with these edits."""
    return ("families/class_attention", *texts)


def with_xcit_blocks(tokens_norm, readout="token[:, 0]"):
    """Timm's class blocks of XCiT, behind other blocks."""
    return classing(
        *("from torch import nn", "from timm.models.xcit import ClassAttentionBlock\nfrom torch import nn"),
        "ClassBlock(dim, heads, talking=False)",
        f"ClassAttentionBlock(dim, heads, qkv_bias=True, tokens_norm={tokens_norm})",
        *("self.token.expand(len(images), -1, -1)", "torch.cat([self.token.expand(len(images), -1, -1), patches], 1)"),
        *("block(token, patches)", "block(token)", "self.norm(token[:, 0])", f"self.norm({readout})"),
    )


def skipping(skip="early"):
    """The dense model behind a stem, whose head takes `skip` in place of the pixels."""
    stem = "nn.Sequential(refinement(3, 6), nn.Conv2d(6, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))"
    return (
        "families/dense",
        *("self.embed = nn.Conv2d(3,", lines(f"self.stem = {stem}", "self.embed = nn.Conv2d(4,")),
        "x = self.embed(images).flatten(2).mT",
        lines("early = self.stem[0](images)", "late = self.stem[1:](early)", "x = self.embed(late).flatten(2).mT"),
        *("refinement(3, width)", "refinement(10, width)"),
        *("self.decoder(images,", f"self.decoder(torch.cat([{skip}, late], 1),"),
    )


BOTH, ATTENDED = "self.norm1(torch.cat([token, patches], 1))", "self.attn(both[:, :1], both)"
TOKEN_ALONE = (BOTH, "self.norm1(token)", ATTENDED, "self.attn(both, torch.cat([both, patches], 1))")
NORM_FIRST = (
    *("self.norm = nn.LayerNorm(dim)", "self.norm, self.between = nn.LayerNorm(dim), nn.LayerNorm(dim)"),
    *(
        "self.patch_blocks(self.embed(images) + self.table)",
        "self.between(self.patch_blocks(self.embed(images) + self.table))",
    ),
)
OWN_NORM = (
    *(
        "        self.gamma1, self",
        "        self.own = nn.Identity() if talking else nn.LayerNorm(dim)\n        self.gamma1, self",
    ),
    *(BOTH, "torch.cat([self.norm1(token), self.own(patches)], 1)"),
)
MERGED, OUT = "mixed.transpose(1, 2).flatten(2)", "self.out = nn.Linear(dim, dim)"


def gating(gated=f"{MERGED} * self.gate(x).sigmoid()", width="dim"):
    """The plain ViT, with a gate between its heads and their projection."""
    return ("editable", OUT, lines(OUT, f"self.gate = nn.Linear(dim, {width})"), MERGED, gated)


def with_pooled_queries(*texts):
    """The model whose second block pools its queries, with these edits."""
    return ("pooled_queries", *texts)


def with_pooled_heads(*texts):
    """The model that pools its queries, keys and values by convolutions, with these edits."""
    return ("pooled_heads", *texts)


DEPTHWISE = "nn.Conv2d(size, size, 3, step, 1, groups=size, bias=False)"
ADDED, SHORTCUT = "@ v + q", "x = x + self.attn(normed)"
KERNELS_BY_HEAD = (
    *(DEPTHWISE, "nn.Conv2d(width, width, 3, step, 1, groups=width)"),
    "pool(maps).flatten(2).mT",
    "pool(maps.unflatten(0, x.shape[:2]).flatten(1, 2)).reshape(*maps.shape[:2], -1).mT",
)
WIDENING_MLP = (
    *("Attention(dim, width, heads, grid, stride)", "Attention(dim, dim, 2, grid, stride)"),
    *("self.widen(normed)[:, None]", "x[:, None]", "nn.LayerNorm(width)", "nn.LayerNorm(dim)"),
    *("nn.Linear(width, 2 * width)", "nn.Linear(dim, 2 * width)"),
    "return x + self.mlp(self.second(x))",
    lines("normed = self.second(x)", "return (self.widen(normed) if self.widen else x) + self.mlp(normed)"),
)
GAIN = ("self.widen, self.shrink =", lines("self.gain = nn.Parameter(torch.ones(width))", "self.widen, self.shrink ="))
CELL_MEANS = (
    "cells = torch.arange(4, device=x.device).view(2, 1, 2, 1).expand(2, 2, 2, 2).flatten()",
    "x = F.one_hot(cells, 4).T.to(x.dtype) / 4 @ x",
)
ROOT = "x.shape[-1] ** 0.5"
SOUND = {
    "a gate on each feature of the heads": gating(),
    "a gate on each head": gating("(mixed.transpose(1, 2) * self.gate(x).sigmoid()[..., None]).flatten(2)", "heads"),
    "queries pooled by their maximum": with_pooled_queries(),
    "queries pooled by their mean": with_pooled_queries("max_pool2d", "avg_pool2d"),
    "pooled queries and LayerScale": with_pooled_queries(
        *("self.heads = heads", "self.heads, self.gain = heads, nn.Parameter(torch.ones(width))"),
        *("x + self.out(", "x + self.gain * self.out("),
    ),
    "heads pooled by convolutions": with_pooled_heads(),
    "heads pooled by their maximum": with_pooled_heads(DEPTHWISE, "nn.MaxPool2d(3, step, 1)"),
    "heads pooled by kernels of their own": with_pooled_heads(*KERNELS_BY_HEAD),
    "heads pooled, with no queries added": with_pooled_heads(ADDED, "@ v"),
    "heads pooled, with the patches' queries added": with_pooled_heads(ADDED, "@ v + F.pad(q[:, :, 1:], (0, 0, 1, 0))"),
    "heads pooled, and LayerScale": with_pooled_heads(*GAIN, SHORTCUT, "x = x + self.gain * self.attn(normed)"),
    "heads pooled, and an MLP that widens": with_pooled_heads(*WIDENING_MLP),
    "skips from the stem to the head": skipping(),
    "skip from the patches to the head": (
        "families/dense",
        *("x = self.embed(images).flatten(2).mT", lines("patches = self.embed(images)", "x = patches.flatten(2).mT")),
        *("self.reassemble(states[tap]) for", "self.reassemble(states[tap]) + patches for"),
    ),
    "skip from the stem to a neck": (
        "editable",
        "self.cut = nn.Conv2d(3, dim, patch_size, patch_size)",
        lines(
            "self.early, self.cut = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, dim, patch_size, patch_size)",
            "self.shrink, self.fuse, self.later = nn.AvgPool2d(patch_size), nn.Linear(dim + 6, dim), Layer(dim, heads)",
        ),
        *("range(depth)", "range(depth - 1)"),
        *("x = self.cut(images)", lines("early = self.early(images).relu()", "x = self.cut(early)")),
        "x = self.last(self.layers(x))",
        lines(
            "x = self.layers(x)",
            "patches = self.fuse(torch.cat([x[:, 1:], self.shrink(early).flatten(2).mT], 2))",
            "x = self.last(self.later(torch.cat([x[:, :1], patches], 1)))",
        ),
    ),
    "class token normed alone": classing(*TOKEN_ALONE),
    "class token normed alone, in one block": classing(*TOKEN_ALONE, "range(cls_depth)", "range(1)"),
    "class token normed before it joins": classing(BOTH, "torch.cat([self.norm1(token), self.norm1(patches)], 1)"),
    "class token and patches with a norm each": classing(*OWN_NORM),
    "class token that is no key": classing(ATTENDED, "self.attn(both[:, :1], both[:, 1:])"),
    "class attention with talking heads": classing(*TOKEN_ALONE, "talking=False", "talking=True"),
    "class blocks behind a norm": classing(*TOKEN_ALONE, *NORM_FIRST),
    "class block behind a norm": classing(*TOKEN_ALONE, *NORM_FIRST, "range(cls_depth)", "range(1)"),
    "class blocks and then a factor": classing(*TOKEN_ALONE, "norm(token[:, 0])", "norm(token[:, 0] * 3)"),
    "class blocks of vit-pytorch's XCiT": classing(
        *NORM_FIRST,
        *("from torch import nn", "from torch import nn\nfrom vit_pytorch.xcit import Transformer"),
        *("ClassBlock(dim, heads, talking=False)", "Transformer(dim, 1, heads, dim // heads, 2 * dim)"),
    ),
    "class blocks of XCiT": with_xcit_blocks(False),
    "class blocks of XCiT that norm all tokens": with_xcit_blocks(True, "token[:, 1:].mean(1)"),
    "a factor after the norm": finishing(f"self.last(x) * {ROOT}"),
    "a factor before the norm": finishing(f"self.last(x * {ROOT})"),
    "a factor before a mean": finishing(f"self.last(x) * {ROOT}", "x.mean(1)"),
    "a factor after a mean": finishing(pooled=f"x.mean(1) / {ROOT}"),
    "a gain": finishing("self.last(x) * self.gain"),
    "a gain and an offset before a mean": finishing("self.last(x) * (1 + self.gain) + self.shift", "x.mean(1)"),
    "standardised": finishing("(self.last(x) - self.mean) * self.scale"),
    "standardised tokens, with no norm": finishing(f"(x * {ROOT} - self.mean) / self.scale", "x", "pooled"),
    "pooled by a matrix, and standardised": (
        *finishing(lines("self.last(x)[:, 1:]", *CELL_MEANS), f"(x * {ROOT} - self.mean) * self.scale", "pooled"),
        *(
            "image_size=16, patch_size=4, ",
            "",
            "side = image_size",
            lines("image_size, patch_size = 16, 4", "side = image_size"),
        ),
    ),
    "a learned factor on the logits": finishing(logits="self.head(pooled) * self.sharpness.exp()"),
    "selected by gather": selecting(f"self.embed(pick(x, visible)) + {POSITIONS}"),
    "selected by indexing, between norms": selecting(
        f"self.embed(x[{ROWS}, visible]) + self.table[0, visible]", NORMED
    ),
    "selected by index_select": selecting(
        f"self.embed(torch.stack([own.index_select(0, at) for own, at in zip(x, visible)])) + {POSITIONS}"
    ),
    "selected by a shuffle and a slice": selecting(f"self.embed(pick(x, order)[:, : self.kept]) + {POSITIONS}"),
    "selected for a convolution": selecting(
        f"self.embed(x[{ROWS}, visible].flatten(0, 1)).view(len(x), self.kept, -1) + {POSITIONS}",
        "nn.Conv2d(3, embed_dim, patch_size)",
        f"{TILES}.flatten(1, 2)",
    ),
    "selected by a boolean mask": (
        *selecting(
            lines(
                "self.embed(x[mask == 0].view(len(x), self.kept, -1))",
                "x = x + self.table.expand(len(x), -1, -1)[mask == 0].view(x.shape)",
                "order = mask.argsort(dim=1, stable=True)",
            )
        ),
    ),
}
QUICK = {
    "a gate on each head",
    "queries pooled by their maximum",
    "heads pooled by convolutions",
    "selected by indexing, between norms",
    "selected by a boolean mask",
    "a factor before the norm",
    "a factor before a mean",
    "standardised",
    "class token normed before it joins",
    "class blocks behind a norm",
    "class blocks of XCiT",
    "skips from the stem to the head",
    "vit_pytorch.cait:CaiT",
}
FAULTY = {
    "a gate, and no scale": ("scaling.attention", (*gating(), "scores * self.size**-0.5", "scores")),
    "a gate on scrambled heads": ("permutation.invariant", gating("mixed.reshape(x.shape) * self.gate(x).sigmoid()")),
    "pooled queries with a wrong scale": ("scaling.attention", with_pooled_queries("k, v).t", "k, v, scale=1.0).t")),
    "pooled heads with no scale": ("scaling.attention", with_pooled_heads(" * q.shape[-1] ** -0.5", "")),
    "pooled heads with a softmax over the queries": (
        "scaling.softmax",
        with_pooled_heads("softmax(-1)", "softmax(-2)"),
    ),
    "pooled heads that are laid out by a reshape": (
        "shape.grid",
        with_pooled_heads(".flatten(0, 1).mT.unflatten(2, grid)", ".reshape(-1, x.shape[-1], *grid)"),
    ),
    "pooled heads that are merged by a reshape": (
        "structure.heads",
        with_pooled_heads("mixed.transpose(1, 2).flatten(2)", "mixed.reshape(len(x), q.shape[2], -1)"),
    ),
    "a shortcut that is halved": (
        "structure.residual",
        with_pooled_heads(SHORTCUT, "x = x * (0.5 if self.widen else 1) + self.attn(normed)"),
    ),
    "skip from the stem that is flipped": ("shape.grid", skipping("early.flip(3)")),
    "skip from the stem that is scrambled": ("shape.grid", skipping("early.mT.reshape(early.shape)")),
    "class token alone, and never normed": ("structure.norm", classing(*TOKEN_ALONE, "self.norm1(token)", "token")),
    "class token alone, with its skip from the norm": (
        "structure.residual",
        classing(*TOKEN_ALONE, "token = token + self.gamma1", "token = both + self.gamma1"),
    ),
    "class token alone, with a wrong scale": (
        "scaling.attention",
        classing(
            *TOKEN_ALONE, "talking=False", "talking=True", "q * self.scale", "q * (self.scale if q.shape[1] > 1 else 1)"
        ),
    ),
    "class blocks of XCiT with a wrong scale": (
        "scaling.attention",
        (
            *with_xcit_blocks(False),
            "token = block(token)",
            "block.attn.fused_attn, block.attn.scale = False, 1.0\n            token = block(token)",
        ),
    ),
    "a sum after a factor": ("structure.readout", finishing(f"self.last(x) * {ROOT}", "x.sum(1)")),
    "a sum after a gain": ("structure.readout", finishing("self.last(x) * self.gain", "x.sum(1)")),
    "a sum before a gain": ("structure.readout", finishing(pooled="x.sum(1) * self.gain")),
    "a sum of tokens with a wrong divisor": ("structure.readout", finishing(pooled="(x / (x.shape[1] - 1)).sum(1)")),
    "a factor that makes a sum": ("structure.readout", finishing(pooled="(x * x.shape[1]).mean(1)")),
    "a patch read after a gain": ("structure.readout", finishing("self.last(x) * self.gain", "x[:, 1]")),
    "a factor on the sum of every block": (
        "structure.residual",
        ("editable", "x + self.down(hidden)", "(x + self.down(hidden)) / 2", "range(depth)", "range(depth + 1)"),
    ),
    "selected from part of each patch": (
        "shape.patches",
        selecting(
            f"self.embed(pick(x[..., 1:], visible)) + {POSITIONS}", "nn.Linear(3 * patch_size**2 - 1, embed_dim)"
        ),
    ),
    "selected with no draw": ("shape.patches", selecting(f"self.embed(x[:, : self.kept]) + {POSITIONS}")),
    "selected from runs of pixels": (
        "shape.patches",
        selecting(
            f"self.embed(pick(x, visible)) + {POSITIONS}", tiles="images.reshape(len(images), -1, 3 * self.patch**2)"
        ),
    ),
    "selected, with the first positions": (
        "shape.grid",
        selecting("self.embed(pick(x, visible)) + self.table[:, : self.kept]"),
    ),
}
# Pairs that compute the same, each with the shape of its images.
TWINS = {
    "a gate before or after the merge": (
        gating(),
        gating("(mixed.transpose(1, 2) / (1 + (-self.gate(x)).exp()).unflatten(2, (self.heads, -1))).flatten(2)"),
        (3, 16, 16),
    ),
    "pooled queries": (
        with_pooled_queries(),
        with_pooled_queries("(3, self.heads, -1))", "(self.heads, 3, -1)).transpose(3, 4)"),
        (3, 16, 16),
    ),
    "pooled heads": (
        with_pooled_heads(*WIDENING_MLP),
        with_pooled_heads(
            *WIDENING_MLP, "(3, self.heads, -1)).permute(2, 0, 3,", "(self.heads, 3, -1)).permute(3, 0, 2,"
        ),
        (3, 16, 24),
    ),
    "skips from the stem": (skipping(), skipping("early.clone()"), (3, 16, 24)),
    "class token normed alone, in two spellings": (
        classing(*TOKEN_ALONE, *NORM_FIRST, "talking=False", "talking=True"),
        classing(BOTH, "torch.cat([self.norm1(token), patches], 1)", *NORM_FIRST, "talking=False", "talking=True"),
        (3, 16, 16),
    ),
    "class blocks of XCiT": (with_xcit_blocks(True), with_xcit_blocks(True), (3, 16, 16)),
    "standardised before or after pooling": (
        finishing(f"(self.last(x) * {ROOT} - self.mean) / self.scale"),
        finishing(pooled=f"({ROOT} * x[:, 0] - self.mean) / self.scale"),
        (3, 16, 16),
    ),
    "selected before or after": (SOUND["selected by gather"], ("families/autoencoder",), (3, 16, 16)),
}


@pytest.fixture
def written(edited):
    return lambda row: edited(*row[1:], model=row[0])


def in_one_tier(names):
    """Judge the cases in QUICK on the cheap clauses, and the others on all of them in the full tier."""
    cases = [
        pytest.param(name, name not in QUICK, id=name, marks=() if name in QUICK else pytest.mark.full)
        for name in names
    ]
    return pytest.mark.parametrize(("name", "all_clauses"), cases)


@in_one_tier(SOUND)
def test_a_spelling_passes(name, written, examine_sound):
    result = examine_sound(written(SOUND[name]), examples=1)
    assert result.verdict == "pass", [(check.id, check.message) for check in result.checks if check.status in UNSOUND]
    assert result.max_error <= 1e-9


@in_one_tier(["vit_pytorch.cait:CaiT", "timm:mvitv2_tiny"])
def test_a_library_model_passes(name, examine_sound):
    result = examine_sound(name, examples=1)
    assert result.verdict == "pass", [(check.id, check.message) for check in result.checks if check.status in UNSOUND]


@pytest.mark.full
@pytest.mark.parametrize("is_v2", [False, True])
def test_torchvisions_mvit_passes(is_v2):
    from torchvision.models.video.mvit import MSBlockConfig, MViT

    kernel = [3, 3, 3]
    of_queries, middle = ([kernel, [1, 1, 1]], 12) if is_v2 else ([[], []], 24)
    blocks = [
        MSBlockConfig(1, 12, middle, of_queries[0], kernel, of_queries[1], [1, 4, 4]),
        MSBlockConfig(2, middle, 24, kernel, kernel, [1, 2, 2], [1, 2, 2]),
    ]
    model = MViT((32, 32), 4, blocks, is_v2, False, is_v2, is_v2, num_classes=5)
    # The first version's tables for space and for time tell its clip.
    vitspec.assert_conforms(model, input_shape=(3, 4, 32, 32) if is_v2 else None)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_inside_is_found(name, written, judge):
    clause, row = FAULTY[name]
    assert judge(written(row), clause).status == "failed"


def test_an_unknown_step_on_the_patches_of_a_class_block_is_opaque(written, judge):
    whole = (
        "(torch.cat([token, patches], 1) + torch.cat([self.gamma2 * self.mlp(self.norm2(token)), patches.sin()], 1))"
    )
    row = classing("return token + self.gamma2 * self.mlp(self.norm2(token))", f"return {whole}.mean(1, True)")
    assert judge(written((*row, "range(cls_depth)", "range(1)")), "equivalence.forward").status == "unverified"


@pytest.mark.parametrize("name", TWINS)
def test_weights_go_to_a_twin_and_back(name, written):
    *rows, shape = TWINS[name]
    first, second = (runpy.run_path(written(row))["Net"] for row in rows)
    source, between, back = trained(first(), 1), trained(second(), 2), trained(first(), 3)
    ported(source, between, shape)
    ported(between, back, shape)
    assert bits(back.state_dict()) == bits(source.state_dict())


def test_the_reference_of_a_head_that_is_read_as_steps_on_a_map_returns_logits(written):
    model = trained(runpy.run_path(written(finishing(pooled="(x[:, 1:] * 3).mean(1)")))["Net"]()).double()
    reference = vitspec.to_reference(model, input_shape=(3, 16, 16))
    torch.testing.assert_close(reference(images()), model(images()))


@pytest.mark.full
@pytest.mark.parametrize("name", TWINS)
def test_a_design_passes_its_own_lock(name, written):
    model = written(TWINS[name][0])
    locked = Settings(locked=SuiteRun(model, Settings()).fingerprint())
    assert SuiteRun(model, locked).check("structure.locked").status == "passed"
