"""Edits of the family models: other spellings and variants that must pass, and slips that must be found."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """Pairs of old and new text; a fault also names the clauses that may be its cause, and the code that holds it."""

    model: str
    changes: tuple[tuple[str, str], ...] = ()
    clauses: tuple[str, ...] = ()
    inside: str = ""


def source(edit) -> str:
    """The text of the edit's model, with its changes made."""
    text = Path(__file__).with_name(f"{edit.model}.py").read_text(encoding="utf-8")
    for old, new in edit.changes:
        if text.count(old) != 1:
            raise ValueError(f"{old!r} occurs {text.count(old)} times in {edit.model}")
        text = text.replace(old, new)
    return text


def legitimate(model, *changes):
    return Edit(model, changes)


def fault(model, inside, clauses, *changes):
    return Edit(model, changes, tuple(clauses.split()), inside)


def lines(*statements):
    """Statements that follow each other in a method's body."""
    return "\n        ".join(statements)


def after(old, *statements):
    return old, lines(old, *statements)


def defining(text, before):
    return f"class {before}(", f"{text}\n\nclass {before}("


MODELS = {
    path.stem: Edit(path.stem)
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem not in ("__init__", "edits")
}
LORA = """class Adapted(nn.Linear):
    def __init__(self, inputs, outputs, rank=2):
        super().__init__(inputs, outputs)
        self.a = nn.Parameter(0.2 * torch.randn(rank, inputs))
        self.b = nn.Parameter(0.2 * torch.randn(outputs, rank))

    def forward(self, x):
        return {}
"""
LORA_BESIDE = LORA.format("super().forward(x) + 2.0 * (x @ self.a.T @ self.b.T)")
LORA_MERGED = LORA.format("F.linear(x, self.weight + 2.0 * (self.b @ self.a), self.bias)")
CLASS_TOKEN_ONLY = """class LastBlock(Block):
    def forward(self, x):
        y = self.ln_1(x)
        token = x[:, :1] + self.attention(y[:, :1], y, y, need_weights=False)[0]
        return token + self.mlp(self.ln_2(token))
"""

SDPA = "mixed = F.scaled_dot_product_attention(q, k, v)"
CORNERS = "torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)"
INTO_GROUPS = 'tokens = rearrange(image, f"{self.layout} -> {GROUPS}", **sizes)'
OUT_OF_GROUPS = 'return rearrange(tokens, f"{GROUPS} -> {self.layout}", **sizes)'
SHRINK = "self.shrink = nn.Conv2d(dim, dim, ratio, stride=ratio)"
DOUBLE = 'x = F.interpolate(x, scale_factor=2, mode="nearest")'
REPEAT = "k, v = k.repeat_interleave(self.group, 1), v.repeat_interleave(self.group, 1)"
GROUPED = "mixed = F.softmax(torch.matmul(q, k.mT) / math.sqrt(self.size), -1).matmul(v)"
SIDE_BY_SIDE = "x + self.attention(y) + self.mlp(y)"
RESTORE = "pick(torch.cat([seen, blanks], 1), order.argsort(1))"
TIME = "self.when.repeat_interleave(len(self.where), 0)"
SEGMENTS = "series.unfold(2, self.patch, self.patch).transpose(1, 2).flatten(2)"

LEGITIMATE: dict[str, Edit] = {
    "shifted-mask-of-minus-100": legitimate(
        "shifted",
        ('logits.masked_fill(apart[:, None], float("-inf"))', "logits + -100.0 * apart[:, None].to(logits.dtype)"),
    ),
    "shifted-cosine-attention": legitimate(
        "shifted",
        after("self.proj = nn.Linear(dim, dim)", "self.heat = nn.Parameter(torch.full((heads, 1, 1), 2.3))"),
        (
            "(q * q.shape[-1] ** -0.5) @ k.mT",
            "F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.heat.clamp(max=4.6).exp()",
        ),
    ),
    "shifted-bias-by-an-mlp": legitimate(
        "shifted",
        (
            "self.offsets = nn.Parameter(0.2 * torch.randn(span * span, heads))",
            lines(
                "steps = torch.linspace(-8, 8, span)",
                "steps = steps.sign() * torch.log2(1 + steps.abs()) / 3",
                'self.register_buffer("offsets", torch.cartesian_prod(steps, steps), persistent=False)',
                "self.to_bias = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, heads, bias=False))",
            ),
        ),
        ("self.offsets[self.lookup]", "16 * self.to_bias(self.offsets).sigmoid()[self.lookup]"),
    ),
    "shifted-merger-by-pixel-unshuffle": legitimate(
        "shifted", (CORNERS, "F.pixel_unshuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)")
    ),
    "decomposed-fused-kernel": legitimate(
        "decomposed",
        ("(self.scale * q @ k.mT + bias).softmax(-1) @ v", "F.scaled_dot_product_attention(q, k, v, attn_mask=bias)"),
    ),
    "decomposed-lora": legitimate(
        "decomposed", defining(LORA_BESIDE, "Attention"), ("nn.Linear(dim, 3 * dim)", "Adapted(dim, 3 * dim)")
    ),
    "decomposed-windows-by-unfold": legitimate(
        "decomposed",
        (
            "x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)",
            "x.unfold(1, side, side).unfold(2, side, side).movedim(3, -1)",
        ),
    ),
    "strided-windows-by-a-mask": legitimate(
        "strided",
        ("def forward(self, tokens):", "def forward(self, tokens, allowed):"),
        (SDPA, "mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)"),
        (
            INTO_GROUPS,
            lines(
                'group = torch.arange(sizes["y"] * sizes["x"], device=image.device)',
                "group = group[:, None, None].expand(-1, side * side, 1)",
                'group = rearrange(group, f"{GROUPS} -> {self.layout}", **sizes).flatten()',
                "tokens = image.flatten(2).mT",
            ),
        ),
        ("self.attend(tokens)", "self.attend(tokens, group[:, None] == group)"),
        (OUT_OF_GROUPS, "return tokens.mT.reshape(image.shape)"),
    ),
    "strided-learned-temperature": legitimate(
        "strided",
        after("self.heads = heads", "self.heat = nn.Parameter(torch.tensor((dim // heads) ** -0.5).log())"),
        (SDPA, "mixed = (q @ k.mT * self.heat.exp()).softmax(-1) @ v"),
    ),
    "strided-windows-before-the-batch": legitimate("strided", ('"(b y x) (i j) c"', '"(x y b) (j i) c"')),
    "pooled-by-averaging": legitimate("pooled", (SHRINK, "self.shrink = nn.AvgPool2d(ratio)")),
    "pooled-to-a-fixed-size": legitimate(
        "pooled", (SHRINK, "self.shrink = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Conv2d(dim, dim, 1))")
    ),
    "pooled-weight-norm": legitimate(
        "pooled",
        after("self.scale = (dim // heads) ** -0.5", "normed = nn.utils.parametrizations.weight_norm"),
        ("nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)", "normed(nn.Linear(dim, 2 * dim)), nn.Linear(dim, dim)"),
    ),
    "stem-last-block-for-the-class-token": legitimate(
        "stem",
        defining(CLASS_TOKEN_ONLY, "Net"),
        (
            "for _ in range(num_layers)))",
            "for _ in range(num_layers - 1)), LastBlock(hidden_dim, num_heads))",
        ),
    ),
    "stem-group-norm-and-average-pooling": legitimate(
        "stem", ("nn.BatchNorm2d(outputs)", "nn.GroupNorm(2, outputs)"), ("nn.MaxPool2d(3, 2, 1)", "nn.AvgPool2d(2)")
    ),
    "stem-two-norms-in-a-row": legitimate(
        "stem", ("nn.Sequential(nn.Linear(dim, 2 * dim)", "nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim)")
    ),
    "dense-pixel-shuffle": legitimate(
        "dense",
        (
            "nn.ConvTranspose2d(dim, width, 2, stride=2)",
            "nn.Sequential(nn.Conv2d(dim, 4 * width, 1), nn.PixelShuffle(2))",
        ),
    ),
    "dense-class-token-added-to-the-patches": legitimate(
        "dense",
        (
            "patches = self.norm(tokens)[:, 1:]",
            lines("tokens = self.norm(tokens)", "patches = tokens[:, 1:] + tokens[:, :1]"),
        ),
    ),
    "dense-upsampling-by-repeats": legitimate(
        "dense",
        (DOUBLE, "x = x.repeat_interleave(2, 2).repeat_interleave(2, 3)"),
        ("patches.mT.unflatten(2, self.grid)", "patches.reshape(len(patches), *self.grid, -1).permute(0, 3, 1, 2)"),
    ),
    "parallel-groups-in-the-kernel": legitimate(
        "parallel", (lines(REPEAT, GROUPED), "mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)")
    ),
    "parallel-one-shared-key-head": legitimate(
        "parallel",
        ("self.wk = nn.Linear(dim, dim // group", "self.wk = nn.Linear(dim, self.size"),
        (REPEAT, "v = v.repeat_interleave(self.group, 1)"),
    ),
    "parallel-a-norm-for-each-branch": legitimate(
        "parallel",
        after("self.norm = nn.LayerNorm(dim)", "self.mlp_norm = nn.LayerNorm(dim)"),
        (SIDE_BY_SIDE, "x + (self.mlp(self.mlp_norm(x)) + self.attention(y))"),
    ),
    "recent-values-by-lerp": legitimate(
        "recent",
        (
            "(1 - self.blend) * v + self.blend * first_values",
            "torch.lerp(v, first_values, self.blend.sigmoid().to(v.dtype))",
        ),
    ),
    "recent-interleaved-rotation": legitimate(
        "recent",
        ("x[:, :, 1:].chunk(2, -1)", "x[:, :, 1:, 0::2], x[:, :, 1:, 1::2]"),
        (
            "torch.cat([a * cos - b * sin, b * cos + a * sin], -1)",
            "torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3)",
        ),
    ),
    "recent-unit-length-output": legitimate(
        "recent", ("self.head(self.norm(x[:, 0]))", "F.normalize(self.head(self.norm(x[:, 0])), dim=-1)")
    ),
    "class_attention-keys-of-patches-only": legitimate(
        "class_attention", ("self.attn(both[:, :1], both)", "self.attn(both[:, :1], both[:, 1:])")
    ),
    "class_attention-norm-before-joining": legitimate(
        "class_attention",
        ("self.norm1(torch.cat([token, patches], 1))", "torch.cat([self.norm1(token), self.norm1(patches)], 1)"),
    ),
    "class_attention-patches-not-normed": legitimate(
        "class_attention",
        ("self.norm1(torch.cat([token, patches], 1))", "torch.cat([self.norm1(token), patches], 1)"),
    ),
    "class_attention-talking-throughout": legitimate("class_attention", ("talking=False", "talking=True")),
    "autoencoder-restored-by-scatter": legitimate(
        "autoencoder",
        (
            RESTORE,
            lines(
                "torch.cat([seen, blanks], 1)",
                "patches = torch.zeros_like(patches).scatter(1, order[..., None].expand_as(patches), patches)",
            ),
        ),
    ),
    "autoencoder-positions-picked-too": legitimate(
        "autoencoder",
        (
            "pick(x + self.table, visible)",
            "x[torch.arange(len(x), device=x.device)[:, None], visible] + self.table[0, visible]",
        ),
    ),
    "autoencoder-merged-lora": legitimate(
        "autoencoder", defining(LORA_MERGED, "Block"), ("nn.Linear(dim, 3 * dim)", "Adapted(dim, 3 * dim)")
    ),
    "clip-tubelets-by-a-linear-layer": legitimate(
        "clip",
        (
            "nn.Conv3d(3, dim, (frames, patch, patch), (frames, patch, patch))",
            "nn.Linear(3 * frames * patch * patch, dim)",
        ),
        (
            "return self.project(video.transpose(1, 2)).flatten(2).transpose(1, 2)",
            lines(
                "cut = video.unfold(1, self.frames, self.frames)",
                "cut = cut.unfold(3, self.patch, self.patch).unfold(4, self.patch, self.patch)",
                "return self.project(cut.movedim(2, 4).flatten(4).flatten(1, 3))",
            ),
        ),
    ),
    "clip-tables-by-broadcasting": legitimate(
        "clip", (f"{TIME} + self.where.repeat(len(self.when), 1)", "(self.when[:, None] + self.where).flatten(0, 1)")
    ),
    "clip-table-before-every-block": legitimate(
        "clip",
        ("self.tubelets(video) + positions", "self.tubelets(video).transpose(0, 1)"),
        (
            "x = self.blocks(x.transpose(0, 1))",
            lines("for block in self.blocks:", "    x = block(x + positions[:, None])"),
        ),
    ),
    "signal-patches-by-a-convolution": legitimate(
        "signal",
        ("nn.Linear(channels * patch_size, dim)", "nn.Conv1d(channels, dim, patch_size, patch_size)"),
        (f"self.embed({SEGMENTS})", "self.embed(series).mT"),
    ),
    "signal-normalised-after-the-values": legitimate(
        "signal",
        (
            SDPA,
            lines(
                "logits = q @ k.mT * q.shape[-1] ** -0.5",
                "weights = (logits - logits.amax(-1, keepdim=True)).exp()",
                "mixed = weights @ v / weights.sum(-1, keepdim=True)",
            ),
        ),
    ),
    "signal-masked-padding-tokens": legitimate(
        "signal",
        (
            SDPA,
            lines(
                "count = x.shape[1]",
                "q, k, v = (F.pad(part, (0, 0, 0, -count % 8)) for part in (q, k, v))",
                "real = torch.arange(k.shape[2], device=x.device)[None] < count",
                "mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=real)[:, :, :count]",
            ),
        ),
    ),
}

FAULTY: dict[str, Edit] = {
    "shifted-without-its-mask": fault(
        "shifted",
        "WindowAttention",
        "structure.windows",
        (
            'logits = logits.masked_fill(apart[:, None], float("-inf"))',
            'logits.masked_fill(apart[:, None], float("-inf"))',
        ),
    ),
    "shifted-rolled-back-the-wrong-way": fault(
        "shifted",
        "WindowAttention",
        "structure.windows shape.grid",
        ("x.roll((shift, shift), (1, 2))", "x.roll((-shift, -shift), (1, 2))"),
    ),
    "shifted-merger-reads-a-corner-twice": fault(
        "shifted", "Merger", "shape.grid", ("x[:, 1::2, 1::2]]", "x[:, 0::2, 1::2]]")
    ),
    "shifted-merger-by-a-bare-reshape": fault(
        "shifted", "Merger", "shape.grid", (CORNERS, "x.reshape(len(x), x.shape[1] // 2, x.shape[2] // 2, -1)")
    ),
    "decomposed-cropped-at-the-wrong-end": fault(
        "decomposed", "join", "structure.windows shape.grid", ("x[:, :rows, :columns]", "x[:, -rows:, -columns:]")
    ),
    "decomposed-joined-without-a-permute": fault(
        "decomposed", "join", "structure.windows shape.grid", (".permute(0, 1, 3, 2, 4, 5)", "")
    ),
    "decomposed-scaled-twice": fault(
        "decomposed",
        "Attention",
        "scaling.attention",
        ("self.scale * q @ k.mT + bias", "self.scale * q @ (self.scale * k).mT + bias"),
    ),
    "decomposed-neck-fed-by-a-reshape": fault(
        "decomposed", "Net", "shape.grid", ("x.movedim(-1, 1)", "x.reshape(len(x), -1, *x.shape[1:3])")
    ),
    "strided-grid-put-back-as-blocks": fault(
        "strided", "Layer", "structure.windows shape.grid", ("{GROUPS} -> {self.layout}", "{GROUPS} -> {NEAR}")
    ),
    "strided-windows-by-token-count": fault(
        "strided",
        "Layer",
        "structure.windows",
        (INTO_GROUPS, 'tokens = rearrange(image, "b c h w -> (b h w) c").unflatten(0, (-1, side * side))'),
        (OUT_OF_GROUPS, "return tokens.reshape(len(image), *image.shape[2:], -1).movedim(-1, 1)"),
    ),
    "strided-batch-and-windows-swapped": fault(
        "strided",
        "Layer",
        "permutation.batch",
        ("{GROUPS} -> {self.layout}", "(y x b) (i j) c -> {self.layout}"),
    ),
    "pooled-map-without-a-transpose": fault(
        "pooled", "as_map", "shape.grid", ("tokens.transpose(1, 2).reshape", "tokens.reshape")
    ),
    "pooled-keys-from-swapped-sides": fault(
        "pooled", "ReducedAttention", "shape.grid", ("as_map(x, rows, columns)", "as_map(x, columns, rows)")
    ),
    "pooled-scaled-by-the-width": fault(
        "pooled", "ReducedAttention", "scaling.attention", ("(dim // heads) ** -0.5", "dim**-0.5")
    ),
    "stem-gate-averages-the-batch": fault(
        "stem", "Gate", "permutation.batch", ("x.mean((2, 3), keepdim=True)", "x.mean((0, 2, 3), keepdim=True)")
    ),
    "stem-tokens-by-a-bare-reshape": fault(
        "stem",
        "Net",
        "shape.grid shape.patches",
        ("features.flatten(2).permute(0, 2, 1)", "features.reshape(len(features), -1, features.shape[1])"),
    ),
    "stem-attention-across-the-batch": fault("stem", "Block", "permutation.batch", (", batch_first=True", "")),
    "dense-last-token-dropped": fault(
        "dense", "reassemble", "shape.grid", ("self.norm(tokens)[:, 1:]", "self.norm(tokens)[:, :-1]")
    ),
    "dense-map-filled-by-columns": fault(
        "dense", "reassemble", "shape.grid", ("unflatten(2, self.grid)", "unflatten(2, self.grid[::-1]).mT")
    ),
    "dense-upsampling-by-tiling": fault("dense", "Decoder", "shape.grid", (DOUBLE, "x = x.repeat(1, 1, 2, 2)")),
    "parallel-stream-added-twice": fault(
        "parallel", "Block", "structure.residual", (SIDE_BY_SIDE, "(x + self.attention(y)) + (x + self.mlp(y))")
    ),
    "parallel-mlp-without-the-norm": fault("parallel", "Block", "structure.norm", ("self.mlp(y)", "self.mlp(x)")),
    "parallel-keys-repeated-along-tokens": fault(
        "parallel",
        "GroupedAttention",
        "structure.heads",
        (REPEAT, "k, v = (part.repeat_interleave(self.group, 2).reshape(q.shape) for part in (k, v))"),
    ),
    "recent-keys-not-turned": fault(
        "recent", "Attention", "permutation.invariant", ("turn(q, angles), turn(k, angles)", "turn(q, angles), k")
    ),
    "recent-second-norm-on-the-sum": fault(
        "recent",
        "Block",
        "structure.residual structure.norm",
        ("x + self.after_attention(mixed)", "self.after_attention(x + mixed)"),
    ),
    "recent-angles-from-the-row-alone": fault(
        "recent", "Attention", "permutation.sensitive", ("column[:, None] * per_column", "row[:, None] * per_column")
    ),
    "class_attention-skip-from-the-normed-token": fault(
        "class_attention",
        "ClassBlock",
        "structure.residual",
        ("token = token + self.gamma1", "token = both[:, :1] + self.gamma1"),
    ),
    "class_attention-softmax-over-heads": fault(
        "class_attention", "Attention", "scaling.softmax", (".softmax(2)", ".softmax(-1)")
    ),
    "autoencoder-shuffled-again": fault("autoencoder", "Decoder", "shape.grid", ("order.argsort(1))", "order)")),
    "autoencoder-positions-after-the-mask": fault(
        "autoencoder",
        "Net",
        "shape.grid",
        ("pick(x + self.table, visible)", "pick(x, visible) + self.table[:, : self.kept]"),
    ),
    "autoencoder-class-token-predicts-a-patch": fault(
        "autoencoder", "Decoder", "shape.grid", ("self.block(x)))[:, 1:]", "self.block(x)))[:, :-1]")
    ),
    "clip-frames-and-channels-by-a-reshape": fault(
        "clip",
        "Tubelets",
        "shape.patches shape.grid",
        ("video.transpose(1, 2)", "video.reshape(len(video), 3, -1, *video.shape[3:])"),
    ),
    "clip-time-table-tiled": fault(
        "clip", "Net", "permutation.sensitive shape.grid", (TIME, "self.when.repeat(len(self.where), 1)")
    ),
    "clip-attention-across-the-batch": fault(
        "clip",
        "Block",
        "permutation.batch",
        ("nn.MultiheadAttention(dim, heads)", "nn.MultiheadAttention(dim, heads, batch_first=True)"),
    ),
    "signal-patches-by-a-bare-reshape": fault(
        "signal", "Net", "shape.patches", (SEGMENTS, "series.reshape(len(series), -1, self.embed.in_features)")
    ),
    "signal-causal-mask": fault(
        "signal", "Attention", "permutation.reach", ("attention(q, k, v)", "attention(q, k, v, is_causal=True)")
    ),
    "signal-positions-by-batch-slot": fault(
        "signal",
        "Net",
        "permutation.batch",
        ("x + self.positions", "x + sinusoids(len(x), x.shape[2])[:, None].to(x)"),
    ),
}
