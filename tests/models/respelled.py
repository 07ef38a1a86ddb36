"""The editable ViT, with some of its steps computed in other ways."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.editable import Net

RANK = 3


class Adapted(nn.Module):
    """A linear layer with two small matrices beside it, which `idiom` applies."""

    def __init__(self, base, idiom):
        super().__init__()
        self.base, self.idiom = base, idiom
        outputs, inputs = base.weight.shape
        self.a, self.b = nn.Parameter(torch.randn(RANK, inputs)), nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x):
        return self.idiom(self.base, x, self.a, self.b)


def like_peft(base, x, a, b):
    return base(x) + F.linear(F.linear(F.dropout(x.to(a.dtype), 0.1, False), a), b) * 2.0


def like_loralib(base, x, a, b):
    result = base(x)
    result += (x @ a.T @ b.T) * 0.5
    return result


def by_slices(base, x, a, b):
    result, third = base(x), len(b) // 3
    result[..., :third] += x @ a.T @ b[:third].T
    result[..., -third:] += x @ a.T @ b[third:].view(2, third, -1).sum(0).T
    return result


def by_cat(base, x, a, b):
    first, _, last = (x @ a.T @ b.T).chunk(3, -1)
    return base(x) + torch.cat([first, torch.zeros_like(first), last], -1)


def by_grouped_convolution(base, x, a, b):
    update = F.conv1d(F.linear(x, a).mT, b[:, :1, None], groups=RANK).mT
    return base(x) + update


def in_heads(base, x, a, b):
    def split(y):
        return y.unflatten(-1, (2, -1)).transpose(0, -2)

    return (split(base(x)) + split(x @ a.T @ b.T)).transpose(0, -2).flatten(-2)


ON_ANY_LAYER = {
    "peft": like_peft,
    "loralib": like_loralib,
    "einsum, first": lambda base, x, a, b: torch.einsum("...i,ri,or->...o", x, a, b) / 4 + base(x),
    "before the bias": lambda base, x, a, b: x @ base.weight.T + (3 * x) @ a.T @ b.T + base.bias,
    "multiplied first": lambda base, x, a, b: torch.add(base(x), x @ (b @ a).T, alpha=0.3),
    "two adapters": lambda base, x, a, b: base(x) + x @ a[:1].T @ b[:, :1].T - x @ a[1:].T @ b[:, 1:].T,
    "a learned gain": lambda base, x, a, b: base(x) + (x @ a.T * a[:, 0]) @ b.T,
    "after a view into heads": in_heads,
}
ON_FUSED_QKV = {"slices": by_slices, "cat": by_cat, "grouped convolution": by_grouped_convolution}
NO_LORA = {
    "an activation between": lambda base, x, a, b: base(x) + (x @ a.T).relu() @ b.T,
    "the first token alone": lambda base, x, a, b: base(x) + x[:, :1] @ a.T @ b.T,
    "other tokens": lambda base, x, a, b: base(x) + x.flip(1) @ a.T @ b.T,
    "a result that is also read before": lambda base, x, a, b: ((y := base(x)) + x @ a.T @ b.T) * y,
}


def adapted(idiom, everywhere=True, frozen=False, **sizes):
    net = Net(**sizes).requires_grad_(not frozen)
    for layer in net.layers:
        layer.mixer.qkv = Adapted(layer.mixer.qkv, idiom)
        if everywhere:
            layer.mixer.out, layer.up = Adapted(layer.mixer.out, idiom), Adapted(layer.up, idiom)
            layer.down = Adapted(layer.down, idiom)
    if everywhere:
        net.head = Adapted(net.head, idiom)
    return net


TILE = 4  # 17 tokens leave a last tile of one


class Attending(nn.Module):
    """Attention whose heads are computed by `attend(q, k, v, bias)`."""

    def __init__(self, mixer, attend, bias):
        super().__init__()
        self.qkv, self.out, self.heads, self.attend, self.bias = mixer.qkv, mixer.out, mixer.heads, attend, bias

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v, self.bias).transpose(1, 2).flatten(2))


def attending(attend, bias=None, **sizes):
    net = Net(**sizes)
    tokens = len(net.table)
    for layer in net.layers:
        table = nn.Parameter(torch.randn(layer.mixer.heads, tokens, tokens))
        causal = torch.full((tokens, tokens), -math.inf).triu(1)
        layer.mixer = Attending(layer.mixer, attend, {None: None, "learned": table, "causal": causal}[bias])
    return net


def logits_of(q, k, bias=None, keys=slice(None), power=-0.5):
    scores = torch.einsum("...id,...jd->...ij", q, k[..., keys, :])
    scores = scores * q.shape[-1] ** power
    return scores if bias is None else scores + bias[..., keys]


def tiles_of(k, tile=TILE):
    return [slice(start, start + tile) for start in range(0, k.shape[-2], tile)]


def late(q, k, v, bias, shifted=True, sink=0.0, most=math.inf):
    logits = logits_of(q, k, bias)
    logits = logits if most == math.inf else logits.clamp(-most, most)
    peak = logits.amax(-1, keepdim=True).detach() if shifted else torch.zeros(())
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return weights @ v / (total + sink * (-peak).exp() if sink else total)


def online(q, k, v, bias, fault=None, tile=TILE, power=-0.5, sink=False):
    peak = q.new_full((*q.shape[:-1], 1), 0.0 if sink else -math.inf)
    total, mixed = torch.full_like(peak, float(sink)), torch.zeros_like(q)
    for keys in tiles_of(k, tile):
        logits = logits_of(q, k, bias, keys, power)
        new_peak = torch.maximum(peak, logits.amax(-1, keepdim=True))
        weights, fade = (logits - new_peak).exp(), (peak - new_peak).exp()
        kept = {"sum not rescaled": 1, "last sum": 0}.get(fault, fade)
        total = total * kept + weights.sum(-1, keepdim=True)
        mixed = mixed * (1 if fault == "values not rescaled" else fade)
        mixed, peak = mixed + torch.einsum("...ij,...jd->...id", weights, v[..., keys, :]), new_peak
    return mixed / total


def flash(q, k, v, bias, tile=TILE):
    result = torch.empty_like(q)
    for rows in tiles_of(q, 2 * tile):
        result[..., rows, :] = online(q[..., rows, :], k, v, None if bias is None else bias[..., rows, :], tile=tile)
    return result


def merged_by_logsumexp(q, k, v, bias, weighed=True):
    tiles = [(logits_of(q, k, bias, keys), v[..., keys, :]) for keys in tiles_of(k)]
    parts = torch.stack([logits.softmax(-1) @ values for logits, values in tiles])
    shares = torch.stack([logits.logsumexp(-1, keepdim=True) for logits, _ in tiles]).softmax(0)
    return (parts * shares if weighed else parts).sum(0)


def in_base_two(q, k, v, bias):
    scores = k @ q.mT
    weights = ((scores - scores.amax(-2, keepdim=True)) * (q.shape[-1] ** -0.5 / math.log(2))).exp2()
    return (v.mT @ weights / weights.sum(-2, keepdim=True)).mT


def all_tiles_at_once(q, k, v, bias):
    count = k.shape[-2]
    k, v = (F.pad(one, (0, 0, 0, -count % TILE)).unflatten(-2, (-1, TILE)) for one in (k, v))
    padding = torch.arange(k.shape[2] * TILE).view(-1, 1, TILE) >= count
    logits = (q[:, :, None] @ k.mT * q.shape[-1] ** -0.5).masked_fill(padding, -math.inf)
    weights = (logits - logits.amax((2, 4), keepdim=True)).exp()
    return (weights @ v).sum(2) / weights.sum((2, 4))[..., None]


def linear_attention(q, k, v, bias):
    weights = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
    return weights @ v / weights.sum(-1, keepdim=True)


def keys_and_values_first(q, k, v, bias):
    q, k = q.exp(), k.exp()
    return q @ (k.mT @ v) / (q @ k.sum(-2)[..., None])


def differential(q, k, v, bias):
    first, second = (logits_of(*halves).softmax(-1) @ v for halves in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    return first - 0.5 * second


def in_windows(q, k, v, bias):
    return torch.cat([late(*(one[..., rows, :] for one in (q, k, v)), None) for rows in tiles_of(q, 6)], -2)


SOFTMAXES = {
    "normalised late": late,
    "online": online,
    "tiles of queries and keys": flash,
    "merged by logsumexp": merged_by_logsumexp,
    "transposed, in base two": in_base_two,
    "all tiles at once": all_tiles_at_once,
}
MISCOMPUTED = {
    **{fault: partial(online, fault=fault) for fault in ("sum not rescaled", "values not rescaled", "last sum")},
    "each tile alone": partial(merged_by_logsumexp, weighed=False),
}
OTHER_ATTENTIONS = {
    "linear": linear_attention,
    "keys and values first": keys_and_values_first,
    "differential": differential,
    "windows": in_windows,
    "a sink": partial(late, sink=1.0),
    "a sink, in tiles": partial(online, sink=True),
    "clamped": partial(late, shifted=False, most=50.0),
}

MULTIPLE = 8


def masked(q, k, v, hidden, how="fill"):
    if how == "fused":
        return F.scaled_dot_product_attention(q, k, v, ~hidden[None])
    if how == "online":
        return online(q, k, v, torch.where(hidden, -1e9, 0.0).to(q))
    logits = logits_of(q, k)
    logits = logits - 100 * hidden if how == "add" else logits.masked_fill(hidden, -math.inf)
    return logits.softmax(-1) @ v


def padded_inside(q, k, v, bias, how="fill", slip=0):
    count = q.shape[-2]
    q, k, v = (F.pad(one, (0, 0, 0, -count % MULTIPLE)) for one in (q, k, v))
    return masked(q, k, v, torch.arange(k.shape[-2]) >= count + slip, how)[..., :count, :]


def with_a_zero_key(q, k, v, bias):
    k, v = (F.pad(one, (0, 0, 0, 1)) for one in (k, v))
    return logits_of(q, k).softmax(-1) @ v


def with_padded_features(q, k, v, bias):
    q, k, v = (F.pad(one, (0, 3), value=1.0) for one in (q, k, v))
    return (logits_of(q, k).softmax(-1) @ v)[..., :-3]


def for_chosen_queries(q, k, v, bias):
    chosen = q.norm(dim=-1).topk(8).indices[..., None].expand(-1, -1, -1, q.shape[-1])
    return torch.zeros_like(q).scatter(2, chosen, logits_of(q.gather(2, chosen), k).softmax(-1) @ v)


class Padded(Net):
    """Pads once, before the blocks. The mask lets in `slip` tokens too many."""

    def __init__(self, how="fill", pool="token", slip=0, **sizes):
        super().__init__(**sizes)
        self.pool, count = pool, len(self.table)

        def attend(q, k, v, bias):
            return masked(q, k, v, torch.arange(k.shape[-2]) >= count + slip, how)

        for layer in self.layers:
            layer.mixer = Attending(layer.mixer, attend, None)

    def forward(self, images):
        x = self.cut(images).flatten(2).mT
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1) + self.table
        count = x.shape[1]
        x = torch.cat([x, x.new_ones(len(x), -count % MULTIPLE, x.shape[2])], dim=1)
        x = self.last(self.layers(x))
        real = (torch.arange(x.shape[1]) < count).to(x)
        pools = {
            "token": lambda: x[:, 0],
            "cut": lambda: x[:, :count].mean(1),
            "masked mean": lambda: (x * real[:, None]).sum(1) / real.sum(),
            "mean of all": lambda: x.mean(1),
        }
        return self.head(pools[self.pool]())
