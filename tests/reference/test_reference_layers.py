import math

import pytest
import torch
from torch import nn

from vitspec import Attention, Block, DropPath, Mlp, PatchEmbed
from vitspec.reference.parts import AttentionSpec, Stream


@pytest.mark.parametrize(
    ("image_size", "patch_size", "shape", "patches"),
    [(8, 4, (8, 8), 4), ((8, 12), 4, (8, 12), 6), (12, (3, 4), (12, 12), 12), ([6, 4], [6, 4], (6, 4), 1)],
)
def test_patch_sizes_are_ints_or_pairs(image_size, patch_size, shape, patches):
    layer = PatchEmbed(image_size, patch_size, 2, 7)
    assert layer.num_patches == patches
    assert layer(torch.randn(3, 2, *shape)).shape == (3, patches, 7)


@pytest.mark.parametrize("keys", [None, 1, 9])
@pytest.mark.parametrize("options", [{}, {"qk_scale": 0.9}, {"qk_scale": 0.0}, {"qkv_bias": False}, {"head_size": 7}])
def test_fused_and_explicit_attention_agree_in_value_and_gradient(scramble, options, keys):
    layer = scramble(Attention(12, num_heads=3, **options))
    inputs = [torch.randn(2, count, 12).double().requires_grad_() for count in (5, keys) if count]

    def run(fused):
        layer.fused = fused
        output = layer(*inputs)
        return output, torch.autograd.grad(output.sin().sum(), [*inputs, *layer.parameters()])

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=1e-12)


def test_both_attention_paths_add_the_logit_bias(scramble):
    layer, x = scramble(AttentionSpec(3, 4, 4, scale=0.5).build(Stream(1, (2, 2), 12))), torch.randn(2, 5, 12).double()
    first_two_alone = layer(x, x[:, :2])
    layer.logit_bias = torch.tensor([0, 0, -math.inf, -math.inf, -math.inf]).double().expand(3, 5, 5)
    for layer.fused in (True, False):
        torch.testing.assert_close(layer(x), first_two_alone)


def test_a_subclass_may_attend_in_its_own_way():
    class Uniform(Attention):
        def attend(self, query, key, value, visible):
            return value.mean(dim=2, keepdim=True).expand_as(query)

    layer, x = Uniform(12, 3, fused=False), torch.randn(2, 5, 12)
    torch.testing.assert_close(layer(x)[:, 0], layer.proj(layer.value(x).mean(dim=1)))


def test_attention_weights_are_a_distribution_over_keys():
    picking_each_key = torch.eye(7).expand(2, 3, 7, 7)
    weights = Attention(12, num_heads=3).attend(torch.randn(2, 3, 5, 4), torch.randn(2, 3, 7, 4), picking_each_key)
    assert weights.shape == (2, 3, 5, 7)
    assert weights.min() > 0
    torch.testing.assert_close(weights.sum(dim=-1), torch.ones(2, 3, 5))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Attention(12, 3, attn_drop=0.5),
        lambda: Attention(12, 3, attn_drop=0.5, fused=False),
        lambda: Attention(12, 3, proj_drop=0.5),
        lambda: Mlp(12, drop=0.5),
        lambda: Block(12, 3, drop=0.5),
        lambda: Block(12, 3, attn_drop=0.5),
        lambda: Block(12, 3, drop_path=0.5),
    ],
    ids=["fused", "explicit", "proj_drop", "mlp", "block-drop", "block-attn_drop", "block-drop_path"],
)
def test_dropout_acts_only_in_training(build):
    layer, x = build(), torch.randn(16, 5, 12)
    assert not torch.equal(layer.train()(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("leading", [(), (2,), (2, 5), (2, 5, 3)])
def test_mlp_takes_any_leading_axes(leading):
    assert Mlp(6, 10, 4)(torch.randn(*leading, 6)).shape == (*leading, 4)


def test_mlp_widths_default_to_the_input():
    layer = Mlp(6)
    assert (layer.fc1.out_features, layer.fc2.out_features) == (6, 6)


def test_block_is_pre_norm_with_both_residuals(scramble):
    block = scramble(Block(12, 3, mlp_ratio=2.5, act_layer=nn.SiLU, norm_layer=nn.RMSNorm))
    x = torch.randn(2, 5, 12).double()
    attended = x + block.attn(block.norm1(x))
    assert torch.equal(block(x), attended + block.mlp(block.norm2(attended)))
    assert (type(block.norm1), type(block.norm2), type(block.mlp.act)) == (nn.RMSNorm, nn.RMSNorm, nn.SiLU)
    assert block.mlp.fc1.out_features == 30


def test_block_drops_its_two_branches_independently(scramble):
    block = scramble(Block(12, 3, drop_path=0.5)).train()
    x = torch.randn(1, 5, 12).double().expand(200, 5, 12)
    outputs = block(x)
    assert len(outputs.round(decimals=6).unique(dim=0)) == 4
    assert (outputs == x).flatten(1).all(dim=1).double().mean() == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("rest", [(), (3,), (3, 2), (3, 2, 2)])
def test_drop_path_drops_whole_samples_and_keeps_the_mean(rate, rest):
    samples = 20_000
    outputs = DropPath(rate)(torch.ones(samples, *rest)).reshape(samples, -1)
    assert (outputs == outputs[:, :1]).all()
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    four_sigma = 4 * math.sqrt(rate * (1 - rate) / samples)
    assert (outputs == 0).float().mean() == pytest.approx(rate, abs=four_sigma)
    assert outputs.mean() == pytest.approx(1, abs=four_sigma / (1 - rate))


def test_drop_path_is_the_identity_in_eval_or_at_rate_zero():
    x = torch.randn(4, 3)
    assert DropPath(0.5).eval()(x) is x
    assert DropPath(0.0).train()(x) is x
