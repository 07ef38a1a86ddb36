"""The real libraries, with no option but the name. docs/libraries.md has the full table."""

import pytest
import timm
import torch
import transformers
from timm.models.vision_transformer import ParallelScalingBlock

pytestmark = pytest.mark.full

PASSING = (
    "timm.models.vision_transformer:VisionTransformer",
    "timm.models.deit:VisionTransformerDistilled",
    "timm:beit_base_patch16_224",
    "timm:eva02_tiny_patch14_224",
    "timm:vit_small_patch14_reg4_dinov2",
    "timm:vit_base_patch16_clip_quickgelu_224",
    "timm:vit_base_patch16_siglip_224",
    "timm:vit_wee_patch16_reg1_gap_256",
    "torchvision.models.vision_transformer:VisionTransformer",
    "torchvision:vit_b_16",
    "transformers:ViTForImageClassification",
    "transformers:ViTModel",
    "transformers:DeiTForImageClassificationWithTeacher",
    "transformers:DINOv3ViTModel",
    "transformers:CLIPVisionModel",
    "transformers:SiglipVisionModel",
    "vit_pytorch.vit",
    "vit_pytorch.simple_vit_with_register_tokens",
    "vit_pytorch.vit_with_patch_dropout",
)
FAMILIES = (
    "torchvision:swin_t",
    "timm:cait_xxs24_224",
    "timm:pit_ti_224",
    "timm:vit_base_patch16_18x2_224",
    "timm:vit_tiny_r_s16_p8_224",
    "transformers:VitDetModel",
    "transformers:VideoMAEModel",
)
UNVERIFIED = {"timm:vit_dwee_patch16_reg1_gap_256": "share their values"}


@pytest.mark.parametrize("impl", PASSING)
def test_passes(impl, examine):
    if "DINOv3" in impl:
        pytest.importorskip("transformers", "4.56")
    result = examine(impl, examples=3)
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


@pytest.mark.parametrize("impl", FAMILIES)
def test_a_family_passes(impl, examine):
    result = examine(impl, examples=1)
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


@pytest.mark.parametrize("impl", UNVERIFIED)
def test_is_outside_the_specification(impl, examine):
    if not timm.is_model(impl.removeprefix("timm:")):
        pytest.skip("this timm does not have the model")
    result = examine(impl, examples=1)
    assert result.verdict == "unverified"
    assert UNVERIFIED[impl] in result.checks[1].message


def test_resampled_positions_go_rows_to_rows(judge):
    check = judge("timm:vit_small_patch14_reg4_dinov2", "scaling.resolution", {"dynamic_img_size": True}, examples=2)
    assert check.status == "passed"


def test_a_layer_can_be_given_as_text(examine):
    result = examine("torchvision:vit_b_16", {"norm_layer": "partial(nn.LayerNorm, eps=1e-12)"}, examples=1)
    assert (result.verdict, result.summary.variants) == ("pass", ("eps 1e-12",))


def test_parallel_blocks_fail_exactly_when_the_mlps_bias_reaches_the_queries(examine):
    block, queries = ParallelScalingBlock(8, 2, qkv_bias=False), []
    torch.nn.init.ones_(block.mlp_bias)
    block.q_norm.register_forward_hook(lambda module, inputs, output: queries.append(output))
    block(torch.zeros(1, 3, 8))
    result = examine("timm:vit_base_patch16_xp_224", examples=1)
    assert (result.verdict, result.cause) == (("fail", "structure.options") if queries[0].any() else ("pass", None))
    assert result.max_error <= 1e-9


def test_dinov2_fails_exactly_when_it_crashes_on_an_oblong_image(examine):
    config = transformers.Dinov2Config(image_size=(4, 6), patch_size=2, hidden_size=12, num_hidden_layers=1)
    try:
        transformers.Dinov2Model(config)(torch.zeros(1, 3, 4, 6))
        cause = None
    except RuntimeError:
        cause = "shape.output"
    result = examine("transformers:Dinov2ForImageClassification", examples=4)
    assert result.cause == cause
    assert result.max_error <= 1e-9
