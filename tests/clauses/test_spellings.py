"""Unusual ways to write a correct ViT. None may raise an alarm."""

from tests.clauses.tiers import in_both_tiers

FIRST_NORM = "self.first(x))"
TABLE = "self.table = nn.Parameter(torch.randn(side * side + 1, dim))"
JOIN = "x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)"
MERGE = "self.out(mixed.transpose(1, 2).flatten(2))"
SCALE = "scores * self.size**-0.5"
LAYERS = "self.last(self.layers(x))"
LINE = "\n        "

SPELLINGS = {
    "as it is": (),
    "scores by broadcast": ("q @ k.mT", "(q[..., :, None, :] * k[..., None, :, :]).sum(-1)"),
    "mix by broadcast": ("weights @ v", "(weights[..., None] * v[:, :, None]).sum(3)"),
    "scores by baddbmm": (
        "q @ k.mT",
        "torch.baddbmm(q.new_empty(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=self.size**-0.5)",
        SCALE,
        "scores.unflatten(0, (-1, self.heads))",
    ),
    "scale in a buffer": (
        "self.out =",
        f"self.register_buffer('root', torch.tensor([self.size]).sqrt()){LINE}self.out =",
        SCALE,
        "scores / self.root",
    ),
    "scale folded into the weights": (
        "q, k, v = self.qkv(x)",
        f"gain = torch.ones(3, x.shape[-1]).to(x){LINE}gain[0] = self.size**-0.5{LINE}"
        "q, k, v = (self.qkv(x) * gain.flatten())",
        SCALE,
        "scores",
    ),
    "softmax by logsumexp": ("scores.softmax(-1)", "(scores - scores.logsumexp(-1, keepdim=True)).exp()"),
    "softmax in float32": ("scores.softmax(-1)", "scores.softmax(-1, dtype=torch.float32).to(v)"),
    "softmax in base 2": (
        "scores.softmax(-1)",
        "F.normalize(((scores - scores.amax(-1, True)) / math.log(2)).exp2(), p=1, dim=-1)",
    ),
    "a mask that hides nothing": (SCALE, f"({SCALE}).masked_fill(torch.zeros(scores.shape[-1], dtype=bool), -1e4)"),
    "heads summed after their own projections": (
        MERGE,
        "(mixed @ self.out.weight.T.unflatten(0, (self.heads, -1))).sum(1) + self.out.bias",
    ),
    "MLP summed over halves": (
        "self.down(hidden)",
        "sum(map(F.linear, hidden.chunk(2, -1), self.down.weight.chunk(2, 1))) + self.down.bias",
    ),
    "bias added after the skip connection": ("self.down(hidden)", "hidden @ self.down.weight.T + self.down.bias"),
    "gain folded into the deviation": (
        FIRST_NORM,
        "(x - x.mean(-1, True)) * (self.first.weight / (x.var(-1, False, True) + 1e-5).sqrt()) + self.first.bias)",
    ),
    "norm by group_norm": (
        FIRST_NORM,
        "F.group_norm(x.flatten(0, 1), 1, self.first.weight, self.first.bias).view_as(x))",
    ),
    "norm by instance_norm": (FIRST_NORM, "F.instance_norm(x) * self.first.weight + self.first.bias)"),
    "RMSNorm by normalize": (FIRST_NORM, "F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * self.first.weight)"),
    "one learned factor for a branch": (
        "self.mixer = ",
        f"self.alpha = nn.Parameter(torch.zeros(())){LINE}self.mixer = ",
        "x + self.down",
        "x + self.alpha * self.down",
    ),
    "GELU by the normal distribution": ("F.gelu(hidden)", "hidden * torch.special.ndtr(hidden)"),
    "ReLU by where": ("F.gelu(hidden)", "torch.where(hidden > 0, hidden, 0)"),
    "positions by row and by column": (
        TABLE,
        "self.rows, self.columns = (nn.Parameter(torch.randn(side, dim)) for _ in range(2))",
        "x = x + self.table",
        "x = x + F.pad((self.rows[:, None] + self.columns).flatten(0, 1), (0, 0, 1, 0))",
    ),
    "positions from a linear layer": (
        TABLE,
        f"self.place = nn.Linear(2, dim){LINE}"
        "self.register_buffer('places', torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2))",
        "x = x + self.table",
        "x = x + F.pad(self.place(self.places), (0, 0, 1, 0))",
    ),
    "tokens written into a blank": (
        JOIN,
        f"patches, x = x, x.new_empty(len(x), x.shape[1] + 1, x.shape[2]){LINE}"
        "x[:, :1], x[:, 1:] = self.token, patches",
    ),
    "a class token of zeros": (JOIN, "x = F.pad(x, (0, 0, 1, 0))"),
    "patches by pixel_unshuffle": (
        "self.cut(images).flatten(2).mT",
        "F.linear(F.pixel_unshuffle(images, self.cut.stride[0]).flatten(2).mT, "
        "self.cut.weight.flatten(1), self.cut.bias)",
    ),
    "patches column by column": ("self.cut(images).flatten(2).mT", "self.cut(images).mT.flatten(2).mT"),
    "a mean of one token": ("x[:, 0]", "x[:, :1].mean(1)"),
    "mean by adaptive pooling": ("x[:, 0]", "F.adaptive_avg_pool1d(x.mT, 1)[..., 0]"),
    "max by adaptive pooling": ("x[:, 0]", "F.adaptive_max_pool1d(x[:, 1:].mT, 1)[..., 0]"),
    "head on every token, then the first": ("x[:, 0]", "x", "self.head(pooled)", "self.head(pooled)[:, 0]"),
    "head on every token, then the mean": ("x[:, 0]", "x", "self.head(pooled)", "self.head(pooled).mean(1)"),
    "pooling by a learned score": (
        "self.head =",
        f"self.score = nn.Linear(dim, 1){LINE}self.head =",
        "x[:, 0]",
        "(self.score(x).softmax(1).mT @ x)[:, 0]",
    ),
    "pooling by a learned score, as a weighted sum": (
        "self.head =",
        f"self.score = nn.Linear(dim, 1, bias=False){LINE}self.head =",
        "x[:, 0]",
        "(self.score(x[:, 1:]).softmax(1) * x[:, 1:]).sum(1)",
    ),
    "checkpoints in training": (
        "import torch\n",
        "import torch\nfrom torch.utils.checkpoint import checkpoint\n",
        LAYERS,
        "self.last(checkpoint(self.layers, x, use_reentrant=True) if self.training else self.layers(x))",
    ),
    "a lazy layer that is never called": ("self.head =", f"self.spare = nn.LazyLinear(3){LINE}self.head ="),
    "a required class count that a backbone ignores": (
        "self, image_size=16",
        "self, num_classes, image_size=16",
        ", num_classes=10",
        "",
        "nn.Linear(dim, num_classes)",
        "nn.Identity()",
    ),
    "a decoder to pixels": (
        "nn.Linear(dim, num_classes)",
        "nn.Sequential(nn.Linear(dim, 4), nn.Flatten(), nn.Unflatten(1, (1, -1)))",
        ", num_classes=10",
        "",
        "x[:, 0]",
        "x[:, 1:]",
    ),
    "detached attention maps as outputs": (
        "mixed = ",
        f"self.maps = weights.detach(), weights.mean(1){LINE}mixed = ",
        "self.head(pooled)",
        "self.head(pooled), [layer.mixer.maps for layer in self.layers]",
    ),
    "sizes known only from a call in the file": (
        "image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):",
        f"image_size, patch_size, dim, depth, how_many, num_classes):{LINE}heads = how_many",
        "self.head(pooled)",
        "self.head(pooled)\n\n\nHEADS = 3\nif __name__ == '__main__':\n    Net(8, 4, 24, 2, HEADS, num_classes=5)",
    ),
    "a size known only from argparse": (
        "self, image_size=16",
        "self, how_many, image_size=16",
        " heads=4,",
        "",
        "Layer(dim, heads) for",
        "Layer(dim, how_many) for",
        "self.head(pooled)",
        "self.head(pooled)\n\n\ndef options(parser):\n    parser.add_argument('-m', '--how-many', default=2)",
    ),
    "parts that only a factory can supply": (
        "self, image_size=16",
        "self, part, image_size=16",
        "Layer(dim, heads) for",
        "part(dim, heads) for",
        "self.head(pooled)",
        "self.head(pooled)\n\n\ndef build(**sizes):\n    return Net(Layer, **sizes)\n\n\n"
        "def train_model():\n    open(__file__, 'w')\n    return Net(Layer)",
    ),
    "a scripted function": (
        "class Layer",
        "@torch.jit.script\ndef squash(x):\n    return x * torch.sigmoid(1.702 * x)\n\n\nclass Layer",
        "F.gelu(hidden)",
        "squash(hidden)",
    ),
    "a table that is cached in a dict": (
        *("self.head =", f"self.cache = {{}}{LINE}self.head ="),
        *("x + self.table", "x + self.table + self.cache.setdefault(x.shape[1], x.new_ones(x.shape[1:]))"),
    ),
    "checks on the values": ("pooled = ", f"assert x.isfinite().all() and x.abs().max().item() < 1e9{LINE}pooled = "),
    "stochastic depth by floor": (
        "x + self.down(hidden)",
        "x + self.down(hidden) * ((0.8 + torch.rand(len(x), 1, 1).to(x)).floor() / 0.8 if self.training else 1)",
    ),
}
# The costly clauses that bear on a spelling.
BEARING = {
    "softmax in float32": ["equivalence.precision"],
    "checkpoints in training": ["equivalence.paths"],
    "a required class count that a backbone ignores": ["shape.output"],
    "a decoder to pixels": ["shape.output"],
    "a table that is cached in a dict": ["training.state"],
    "stochastic depth by floor": ["training.dropout"],
}


@in_both_tiers(SPELLINGS)
def test_is_accepted(name, examine_sound, edited):
    result = examine_sound(edited(*SPELLINGS[name]), also=BEARING.get(name, ()))
    assert result.verdict == "pass", [check for check in result.checks if check.status in ("failed", "unverified")][:2]
    assert result.max_error <= 1e-9
    assert {check.id for check in result.checks if check.status == "warned"} <= {"shape.refusal"}
