"""The reference against the ViT equations in NumPy, and against torchvision. Neither shares code with vitspec."""

import math

import numpy as np
import pytest
import torch
from torchvision.models.vision_transformer import VisionTransformer

from vitspec import Attention, ViT

ROUNDING = dict(rtol=0, atol=1e-12)  # float64, on values of order 1


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def layer_norm(w, name, x, eps):
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return standard * w[f"{name}.weight"] + w[f"{name}.bias"]


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def attention(w, prefix, x, context, heads, scale=None):
    q, k, v = linear(w, f"{prefix}query", x), linear(w, f"{prefix}key", context), linear(w, f"{prefix}value", context)
    maps, mixed = [], []
    for q_head, k_head, v_head in zip(*(np.split(each, heads, axis=1) for each in (q, k, v)), strict=True):
        scores = np.exp(q_head @ k_head.T * (1 / math.sqrt(q_head.shape[1]) if scale is None else scale))
        maps.append(scores / scores.sum(axis=1, keepdims=True))
        mixed.append(maps[-1] @ v_head)
    return linear(w, f"{prefix}proj", np.hstack(mixed)), np.stack(maps)


def vit(w, image, qk_scale=None, norm_eps=1e-6, act_layer=None, head_activation="tanh", **_):
    """Every stage of the tiny model for one image."""
    activation = {None: gelu, torch.nn.ReLU: lambda x: np.maximum(x, 0)}[act_layer]
    s = {}
    tiles = [image[:, top : top + 4, left : left + 5].ravel() for top in (0, 4) for left in (0, 5, 10)]
    s["patches"] = linear(w, "patch_embed.proj", np.stack(tiles))
    z = s["tokens"] = np.vstack([w["token_embed.prefix"], s["patches"]]) + w["token_embed.positions"]
    for block in ("blocks.0", "blocks.1"):
        normed = layer_norm(w, f"{block}.norm1", z, norm_eps)
        update, s[f"{block}.attn.maps"] = attention(w, f"{block}.attn.", normed, normed, 4, qk_scale)
        z = s[f"{block}.attended"] = z + update
        hidden = activation(linear(w, f"{block}.mlp.fc1", layer_norm(w, f"{block}.norm2", z, norm_eps)))
        z = s[f"{block}.output"] = z + linear(w, f"{block}.mlp.fc2", hidden)
    s["encoded"] = layer_norm(w, "norm", z, norm_eps)
    y = s["pooled"] = s["encoded"][0]
    if "head.fc1.weight" in w:
        y = linear(w, "head.fc2", {"tanh": np.tanh, "gelu": gelu}[head_activation](linear(w, "head.fc1", y)))
    elif "head.weight" in w:
        y = linear(w, "head", y)
    return s | {"output": y}


def arrays(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_classes": 0},
        {"representation_size": 13},
        {"representation_size": 13, "head_activation": "gelu"},
        {"qkv_bias": False, "mlp_ratio": 1.5},
        {"qk_scale": 0.9, "norm_eps": 1e-2, "act_layer": torch.nn.ReLU},
        {"drop": 0.5, "attn_drop": 0.5, "drop_path": 0.5},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
@torch.no_grad()
def test_every_stage_follows_the_equations(tiny, scramble, images, options):
    model, images = scramble(tiny(**options)), images.double()
    expected = [vit(arrays(model), image.numpy(), **options) for image in images]
    stages = model.stages(images)
    assert list(stages) == list(expected[0])
    for name, actual in stages.items():
        np.testing.assert_allclose(actual, np.stack([one[name] for one in expected]), err_msg=name, **ROUNDING)
    np.testing.assert_allclose(model(images), np.stack([one["output"] for one in expected]), **ROUNDING)


@pytest.mark.parametrize("fused", [True, False])
@torch.no_grad()
def test_cross_attention_takes_keys_and_values_from_the_context(scramble, fused):
    layer = scramble(Attention(12, num_heads=3, fused=fused))
    x, context = torch.randn(2, 5, 12).double(), torch.randn(2, 7, 12).double()
    expected = [attention(arrays(layer), "", *pair, 3)[0] for pair in zip(x.numpy(), context.numpy(), strict=True)]
    np.testing.assert_allclose(layer(x, context), np.stack(expected), **ROUNDING)


def from_torchvision(theirs, depth):
    ours = {
        "patch_embed.proj.weight": theirs["conv_proj.weight"].flatten(1),
        "patch_embed.proj.bias": theirs["conv_proj.bias"],
        "token_embed.prefix": theirs["class_token"][0],
        "token_embed.positions": theirs["encoder.pos_embedding"][0],
    }
    layers = {"norm": "encoder.ln"}
    if "heads.pre_logits.weight" in theirs:
        layers |= {"head.fc1": "heads.pre_logits", "head.fc2": "heads.head"}
    else:
        layers |= {"head": "heads.head"}
    inside = {"norm1": "ln_1", "attn.proj": "self_attention.out_proj", "norm2": "ln_2"}
    inside |= {"mlp.fc1": "mlp.0", "mlp.fc2": "mlp.3"}
    for index in range(depth):
        block, source = f"blocks.{index}", f"encoder.layers.encoder_layer_{index}"
        layers |= {f"{block}.{name}": f"{source}.{their_name}" for name, their_name in inside.items()}
        for kind in ("weight", "bias"):
            thirds = theirs[f"{source}.self_attention.in_proj_{kind}"].chunk(3)
            for role, third in zip(("query", "key", "value"), thirds, strict=True):
                ours[f"{block}.attn.{role}.{kind}"] = third
    for name, their_name in layers.items():
        ours |= {f"{name}.{kind}": theirs[f"{their_name}.{kind}"] for kind in ("weight", "bias")}
    return ours


@pytest.mark.parametrize("representation_size", [None, 13])
def test_outputs_and_gradients_match_torchvision(scramble, representation_size):
    shared = dict(image_size=12, patch_size=4, num_classes=7, representation_size=representation_size, num_heads=3)
    theirs = scramble(VisionTransformer(num_layers=2, hidden_dim=24, mlp_dim=96, **shared))
    ours = ViT(depth=2, embed_dim=24, **shared).double().eval()
    ours.load_state_dict(from_torchvision(theirs.state_dict(), depth=2))
    images, direction = torch.randn(5, 3, 12, 12).double(), torch.randn(5, 7).double()

    actual, expected = ours(images), theirs(images)
    torch.testing.assert_close(actual, expected, **ROUNDING)

    actual.backward(direction)
    expected.backward(direction)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in ours.named_parameters()},
        from_torchvision({name: parameter.grad for name, parameter in theirs.named_parameters()}, depth=2),
        **ROUNDING,
    )
