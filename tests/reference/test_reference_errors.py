import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn, zeros

from vitspec import Attention, Block, DropPath, Mlp, PatchEmbed, ShapeError, ViT, shape_checks
from vitspec.reference.layers import TokenEmbed


def message(call, *arguments):
    with pytest.raises(ShapeError) as caught:
        call(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (zeros(2, 1, 8, 15), "has 1 on axis `channels`, expected 3 (shape [2, 1, 8, 15], axes [batch, channels, "),
        (zeros(2, 3, 12, 15), "has 12 on axis `height`, expected 8"),
        (zeros(2, 3, 8, 10), "has 10 on axis `width`, expected 15"),
        (zeros(3, 8, 15), "has shape [3, 8, 15], expected the axes [batch, channels, height, width]"),
        (zeros(1, 2, 3, 8, 15), "has shape [1, 2, 3, 8, 15], expected the axes"),
        (zeros(2, 3, 8, 15, dtype=torch.uint8), "has dtype torch.uint8, expected a floating-point dtype"),
        (zeros(2, 3, 8, 15).double(), "has dtype torch.float64, expected torch.float32 like the layer's weights"),
        (np.zeros((2, 3, 8, 15)), "is <class 'numpy.ndarray'>, expected a tensor"),
        (None, "is <class 'NoneType'>, expected a tensor"),
    ],
    ids=["channels", "height", "width", "no-batch", "video", "uint8", "float64", "numpy", "none"],
)
def test_wrong_images(tiny, images, expected):
    assert re.match(rf"(ViT|PatchEmbed)\.forward: `images` {re.escape(expected)}", message(tiny(), images))


@pytest.mark.parametrize(
    ("layer", "shapes", "expected"),
    [
        (PatchEmbed(8, 4, 3, 6), [(2, 3, 4, 8)], "PatchEmbed.forward: `images` has 4 on axis `height`, expected 8"),
        (TokenEmbed(4, 6), [(2, 5, 6)], "TokenEmbed.forward: `patches` has 5 on axis `patches`, expected 4"),
        (Attention(6, 2), [(2, 5, 7)], "Attention.forward: `x` has 7 on axis `width`, expected 6"),
        (Attention(6, 2), [(2, 5, 6), (2, 4, 7)], "Attention.forward: `context` has 7 on axis `width`, expected 6"),
        # Without the check, these two would broadcast in silence.
        (Attention(6, 2), [(2, 5, 6), (1, 4, 6)], "Attention.forward: `context` has 1 on axis `batch`, expected 2"),
        (
            Attention(6, 2).attend,
            [(4, 2, 5, 3), (4, 1, 5, 3), (4, 2, 5, 3)],
            "Attention.attend: `key` has 1 on axis `heads`, expected 2",
        ),
        (Mlp(6), [(2, 5, 7)], "Mlp.forward: `x` has 7 on axis `width`, expected 6"),
        (Mlp(6), [()], "Mlp.forward: `x` has shape [], expected the axes [*batch, width]"),
        (Block(6, 2), [(2, 5, 7)], "Block.forward: `x` has 7 on axis `width`, expected 6"),
        (Block(6, 2), [(5, 6)], "Block.forward: `x` has shape [5, 6], expected the axes [batch, tokens, width]"),
        (DropPath(), [()], "DropPath.forward: `x` has shape [], expected the axes [batch, *rest]"),
    ],
)
def test_each_layer_checks_its_arguments(layer, shapes, expected):
    assert message(layer, *map(zeros, shapes)).startswith(expected)


def test_keyword_arguments_are_checked():
    with pytest.raises(ShapeError, match="`context` has 7 on axis `width`, expected 6"):
        Attention(6, 2)(context=zeros(2, 4, 7), x=zeros(2, 5, 6))


@pytest.mark.parametrize(
    ("part", "spoil", "expected"),
    [
        ("head", lambda y: y[:1], "ViT.forward_head: the result has 1 on axis `batch`, expected 5"),
        ("head", lambda y: y[0], "ViT.forward_head: the result has shape [11], expected the axes [batch, outputs]"),
        ("head", lambda y: y.long(), "ViT.forward_head: the result has dtype torch.int64, expected a floating"),
        ("head", lambda y: (y, y), "ViT.forward_head: the result is <class 'tuple'>, expected a tensor"),
        ("patch_embed.proj", lambda y: y[:1], "PatchEmbed.forward: the result has 1 on axis `batch`, expected 5"),
        ("patch_embed", lambda y: y[:, 1:], "TokenEmbed.forward: `patches` has 5 on axis `patches`, expected 6"),
        ("token_embed.drop", lambda y: y[:, 1:], "TokenEmbed.forward: the result has 6 on axis `tokens`, expected 7"),
        ("blocks.1.attn.proj", lambda y: y[:, :1], "Attention.forward: the result has 1 on axis `tokens`, expected 7"),
        (
            "blocks.1.attn.maps",
            lambda y: y[:, :, :2],
            "Attention.attend: the result has 2 on axis `queries`, expected 7",
        ),
        ("blocks.1.mlp.fc2", lambda y: y[..., :1], "Mlp.forward: the result has 1 on axis `width`, expected 24"),
        ("blocks.1.mlp.fc2", lambda y: y[0], "Mlp.forward: the result has [7] on axis `*batch`, expected [5, 7]"),
        ("blocks.1.mlp", lambda y: y * 1j, "Block.forward: the result has dtype torch.complex64, expected a floating"),
    ],
)
def test_a_wrong_result_names_the_innermost_layer(tiny, images, part, spoil, expected):
    model, calls = tiny(), []
    model.get_submodule(part).register_forward_hook(lambda _part, _inputs, output: calls.append(part) or spoil(output))
    assert message(model.stages, images).startswith(expected)
    assert calls == [part], "wording the error must not run the layer again"


class Pooled(nn.Module):
    def forward(self, x):
        return x.mean(dim=1, keepdim=True)


@pytest.mark.parametrize("part", ["norm1", "attn", "drop_path", "norm2", "mlp"])
def test_a_block_refuses_a_part_whose_result_would_be_broadcast(tiny, images, part):
    model = tiny()
    setattr(model.blocks[1], part, Pooled())
    assert message(model, images) == (
        "Pooled.forward: the result has 1 on axis `tokens`, expected 7 (shape [5, 1, 24], axes [batch, tokens, width])"
        f", in blocks.1.{part}"
    )
    with shape_checks(False):
        assert model(images).shape == (5, 11)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda y: (y, None), "the result is <class 'tuple'>, expected a tensor, in attn"),
        (lambda y: y[0], "the result has shape [5, 6], expected the axes [batch, tokens, width], in attn"),
        (lambda y: y[..., :1], "the result has 1 on axis `width`, expected 6"),
    ],
)
def test_a_block_checks_what_a_hook_makes_of_a_result(spoil, expected):
    block = Block(6, 2)
    block.attn.register_forward_hook(lambda _part, _inputs, output: spoil(output))
    assert expected in message(block, zeros(2, 5, 6))


def test_a_block_checks_a_scripted_part_and_leaves_no_hook_behind():
    block = Block(6, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        block.mlp = torch.jit.script(nn.Linear(6, 1))
    assert "the result has 1 on axis `width`, expected 6" in message(block, zeros(2, 5, 6))
    assert not any(module._forward_hooks for module in block.modules())


def test_the_import_hook_of_jaxtyping_works_over_the_package(pytestconfig):
    script = """
import jaxtyping, torch
with jaxtyping.install_import_hook(["vitspec"], "beartype.beartype"):
    import vitspec
    model = vitspec.ViT(32, 8, embed_dim=24, depth=1, num_heads=2, dynamic_size=True)
    windows = vitspec.WindowAttention(8, 2, window_size=3, shift=1)
assert model.stages(torch.randn(2, 3, 32, 40))["output"].shape == (2, 1000)
assert windows(torch.randn(2, 4, 5, 8)).shape == (2, 4, 5, 8)
vitspec.Mlp("wide")
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "TypeCheckError" in run.stderr and "in_features" in run.stderr, run.stderr


def test_the_path_starts_at_a_model_that_is_not_checked_itself():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.ModuleDict({"stages": nn.Sequential(Block(6, 2), Block(8, 2))})

        def forward(self, x):
            return self.trunk["stages"](x)

    assert message(Own(), zeros(2, 5, 6)).endswith("axes [batch, tokens, width]), in trunk.stages.1")
    assert message(Block(8, 2), zeros(2, 5, 6)).endswith("axes [batch, tokens, width])")


def test_a_head_or_a_stem_of_ones_own_is_no_error(tiny, images):
    class Stem(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).flatten(2).mT

    model = tiny()
    model.head, model.patch_embed = nn.Linear(24, 2), Stem(1, 24, (4, 5), (4, 5))
    assert model(images[:, :1]).shape == (5, 2)


def test_other_errors_pass_through_unchanged(tiny, images):
    model = tiny()
    model.blocks[0].mlp.act = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(images)


def test_autocast_may_mix_dtypes(tiny, images):
    with torch.autocast("cpu", torch.bfloat16):
        assert tiny()(images).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: PatchEmbed(30, 16), "a 30x30 image does not divide into 16x16 patches"),
        (lambda: ViT(image_size=(32, 30), patch_size=(8, 4)), "a 32x30 image does not divide into 8x4 patches"),
        (lambda: PatchEmbed(8, 0), "a 8x8 image does not divide into 0x0 patches"),
        (lambda: Attention(10, 3), "a width of 10 does not divide into 3 heads"),
        (lambda: Block(10, 0), "a width of 10 does not divide into 0 heads"),
        (lambda: ViT(embed_dim=10, num_heads=4), "a width of 10 does not divide into 4 heads"),
        (lambda: DropPath(1.0), "drop_prob must be at least 0 and below 1, not 1.0"),
        (lambda: DropPath(-0.1), "drop_prob must be at least 0 and below 1, not -0.1"),
        (lambda: ViT(head_activation="relu"), "head_activation must be 'tanh' or 'gelu', not 'relu'"),
        (lambda: ViT(pool="max"), "pool must be 'token' or 'mean', not 'max'"),
        (lambda: ViT(num_registers=-1), "num_registers must be at least 0, not -1"),
        (lambda: ViT.preset("XL"), "unknown preset 'XL'; choose from Ti, S, B, L, H"),
    ],
)
def test_impossible_arguments_are_value_errors(build, expected):
    with pytest.raises(ValueError, match=re.escape(expected)):
        build()


def accepts_a_broadcast_context():
    try:
        Attention(6, 2)(zeros(2, 5, 6), zeros(1, 4, 6))
    except ShapeError:
        return False
    return True


def test_checks_switch_off_for_a_while():
    with pytest.raises(KeyError), shape_checks(False):
        assert accepts_a_broadcast_context()
        with shape_checks(True):
            assert not accepts_a_broadcast_context()
        assert accepts_a_broadcast_context()
        raise KeyError
    assert not accepts_a_broadcast_context()


def test_checks_switch_off_for_good():
    shape_checks(False)
    assert accepts_a_broadcast_context()
    shape_checks(True)
    assert not accepts_a_broadcast_context()


def test_checks_do_not_change_the_result(tiny, images):
    model = tiny()
    with shape_checks(False):
        unchecked = model(images)
    assert torch.equal(model(images), unchecked)


@pytest.mark.parametrize(("setting", "checked"), [({}, True), ({"VITSPEC_SHAPE_CHECKS": "0"}, False)])
def test_checks_are_on_unless_the_environment_says_otherwise(setting, checked, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "VITSPEC_SHAPE_CHECKS"} | setting
    script = "import sys, torch, vitspec; drop = vitspec.DropPath(); drop(torch.ones(1, 2, 3))"
    script += "; assert 'jax' not in sys.modules; drop(torch.arange(3))"  # jaxtyping would spend a second on it
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (run.returncode, "ShapeError: DropPath.forward" in run.stderr) == (int(checked), checked), run.stderr
