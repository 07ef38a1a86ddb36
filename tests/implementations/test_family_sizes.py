"""Windows, stages, masks, clips and signals get small sizes at which their typical faults can show."""

import math

import pytest
import torch
import transformers
from torch import nn
from torchvision.models import SwinTransformer
from vit_pytorch import vit_1d

from tests.implementations.strangers import Named
from vitspec.config.options import from_command_line
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.loading import load
from vitspec.implementations.running.construction import parameter_count


def drawn(target, **settings):
    """The arguments, the grid and the built model of each size, all of which must run."""
    implementation = load(target, Settings(**settings))
    found = []
    for case in implementation.cases():
        built, plan = implementation.build(case), implementation.plan
        with torch.no_grad():
            built.model.eval()(torch.randn(2, *built.input_shape))
        arguments = {path[-1]: value for path, value in plan.values(case.size).items()}
        found.append((arguments, plan.geometry(case.size)[2], built))
    return found


class Tubelets(nn.Module):
    def __init__(self, img_size=(8, 16, 16), patch_size=(2, 4, 4), in_chans=3, dim=32, depth=2, num_heads=4):
        super().__init__()
        self.embed = nn.Conv3d(in_chans, dim, patch_size, patch_size)
        count = math.prod(side // step for side, step in zip(img_size, patch_size, strict=True))
        self.positions = nn.Parameter(torch.randn(1, count, dim))
        layers = (nn.TransformerEncoderLayer(dim, num_heads, 2 * dim, batch_first=True) for _ in range(depth))
        self.blocks = nn.Sequential(*layers)

    def forward(self, clips):
        return self.blocks(self.embed(clips).flatten(2).mT + self.positions)


def fixed_tubelet(img_size=16, patch_size=4, num_frames=8, dim=32):
    return Tubelets((num_frames, img_size, img_size), (2, patch_size, patch_size), dim=dim)


def cubes(img_size=16, patch_size=4, depth=2):
    return Tubelets((img_size,) * 3, (patch_size,) * 3, depth=depth)


class Dividing(Named):
    """It needs whole windows, and does not say so."""

    def __init__(self, img_size=28, patch_size=4, embed_dim=64, depth=4, num_heads=4, window_size=7):
        super().__init__(img_size, patch_size, embed_dim, depth, num_heads)
        self.window, self.side = window_size, img_size // patch_size

    def forward(self, images):
        torch.zeros(self.side).view(-1, self.window)
        return super().forward(images)


class OnlyColour(Dividing):
    def __init__(self, img_size=28, patch_size=4, in_chans=3, window_size=7):
        super().__init__(img_size, patch_size, window_size=window_size)
        self.grey = nn.Conv2d(in_chans, 3, 1)

    def forward(self, images):
        return super().forward(self.grey(images - torch.ones(3, 1, 1)))


@pytest.mark.parametrize(
    "impl", ["timm:swin_tiny_patch4_window7_224", "transformers:SwinModel", "torchvision.models:SwinTransformer"]
)
def test_a_pyramid_has_several_windows_and_a_shifted_block_in_each_stage(impl):
    sizes = drawn(impl)
    for arguments, grid, built in sizes:
        window = torch.tensor(arguments["window_size"]).max()
        assert min(grid) > window and min(grid) >= 2 ** len(arguments["depths"]) and min(arguments["depths"]) >= 2
        assert sum(each.numel() for each in built.model.parameters()) < 2e6
    assert {len(arguments["depths"]) for arguments, _, _ in sizes} >= {2, 4}
    assert any(rows != columns for _, (rows, columns), _ in sizes) and any(grid[0] % 2 for _, grid, _ in sizes)


@pytest.mark.parametrize("impl", ["timm:pit_ti_224", "timm:pvt_v2_b0", "vit_pytorch.pit"])
def test_a_pyramid_without_windows_is_small(impl):
    sizes = drawn(impl, examples=4)
    assert len(sizes) == 4 and all(parameter_count(built.model) < 2e6 for *_, built in sizes)


@pytest.mark.skipif(not hasattr(transformers, "SamVisionModel"), reason="this transformers does not have the model")
def test_windows_leave_each_remainder_and_one_block_global():
    sizes = drawn("transformers:SamVisionModel")
    assert {grid[0] % 4 for arguments, grid, _ in sizes if arguments["window_size"] == 4} == {0, 1, 2, 3}
    assert all(list(each["global_attn_indexes"]) == [each["num_hidden_layers"] - 1] for each, _, _ in sizes)


def test_the_other_sizes_fit_a_fixed_window_and_fixed_blocks():
    sizes = drawn("transformers:VitDetModel", arguments={"window_size": 5, "window_block_indices": [0, 1, 2]})
    assert all(arguments["num_hidden_layers"] >= 4 and min(grid) > 5 for arguments, grid, _ in sizes)


def test_a_crash_that_follows_from_a_guess_is_left_out_with_a_note():
    assert all(grid[0] % arguments["window_size"] == 0 for arguments, grid, _ in drawn(Dividing))
    implementation = load(Dividing, Settings())
    assert len(implementation.cases()) == 12 and implementation.plan.obscure()
    assert any("left out" in note for note in implementation.notes)


def test_a_crash_that_no_window_explains_is_drawn():
    with pytest.raises(RuntimeError, match="channels"):
        drawn(OnlyColour)


def test_a_window_that_is_never_read_changes_no_size():
    def unread(img_size=32, patch_size=4, window_size=7):
        return Named(img_size, patch_size)

    def plain(img_size=32, patch_size=4):
        return Named(img_size, patch_size)

    assert load(unread, Settings()).cases() == load(plain, Settings()).cases()


def test_a_built_model_gets_two_windows_a_side_in_its_first_stages():
    model = SwinTransformer([4, 4], 8, [2, 2, 2], [1, 2, 4], [7, 7], num_classes=5)
    assert drawn(model)[0][2].input_shape == (3, 60, 68)
    assert load(model, Settings()).own().input_shape == (3, 224, 224)


def test_a_mask_keeps_three_patches_and_the_decoder_is_small():
    for arguments, (rows, columns), _ in drawn("transformers:ViTMAEForPreTraining"):
        assert rows * columns // 4 >= 3 and arguments["decoder_hidden_size"] < 64


def test_a_neck_is_small_and_reads_four_blocks():
    for arguments, _, _ in drawn("transformers:DPTForDepthEstimation", examples=3):
        assert len(set(arguments["backbone_out_indices"])) == 4 and arguments["fusion_hidden_size"] < 64


@pytest.mark.parametrize(
    ("target", "axis"),
    [("transformers:VideoMAEModel", 0), ("transformers:VivitModel", 0), ("vit_pytorch.vit_3d", 1), (Tubelets, 1)],
)
def test_clips_have_several_tubelets(target, axis):
    seen = []
    for _, (rows, columns), built in drawn(target):
        frames, channels = built.input_shape[axis], built.input_shape[1 - axis]
        tubelet = built.declared["patch"].value[0] if "patch" in built.declared else built.model.config.tubelet_size[0]
        assert frames // tubelet > 1 and channels not in (frames, frames // tubelet)
        seen.append((tubelet > 1, math.gcd(frames // tubelet, rows * columns) > 1))
    assert sum(is_long for is_long, _ in seen) > len(seen) / 2 and (True, True) in seen


@pytest.mark.parametrize("factory", [fixed_tubelet, cubes])
def test_no_frame_is_left_over_where_no_argument_sets_the_tubelet(factory):
    sizes = drawn(factory)
    assert len(sizes) > 3 and all(built.input_shape[1] % built.model.embed.stride[0] == 0 for *_, built in sizes)


def test_signals():
    for arguments, _, built in drawn("vit_pytorch.vit_1d"):
        assert built.input_shape == (arguments["channels"], arguments["seq_len"])


def test_the_input_of_a_built_model_is_found():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 20}
    video = transformers.VideoMAEModel(transformers.VideoMAEConfig(image_size=32, num_frames=4, **sizes))
    signal = vit_1d.ViT(seq_len=40, patch_size=5, num_classes=3, dim=16, depth=1, heads=2, mlp_dim=20, dim_head=8)
    assert [drawn(model)[0][2].input_shape for model in (video, signal)] == [(4, 3, 32, 32), (3, 40)]
    assert len(drawn(Tubelets())[0][2].input_shape) == 4


@pytest.mark.parametrize(
    ("impl", "shape"),
    [
        ("transformers:VideoMAEModel", (4, 2, 8, 8)),
        ("vit_pytorch.vit_3d", (1, 6, 8, 8)),
        ("vit_pytorch.vit_1d", (2, 24)),
    ],
)
def test_a_given_input_holds(impl, shape):
    assert {built.input_shape for *_, built in drawn(impl, input_shape=shape, examples=3)} == {shape}


def test_an_input_has_two_to_four_sizes():
    assert from_command_line(None, {"input": "3,8,16,16"})["input"] == (3, 8, 16, 16)
    with pytest.raises(VitspecError, match="two to four sizes"):
        from_command_line(None, {"input": "1,3,8,16,16"})


def test_own_sizes_of_a_clip_model():
    assert load(Tubelets, Settings()).own().input_shape == (3, 8, 16, 16)
