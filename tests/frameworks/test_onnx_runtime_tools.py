"""Files as onnxruntime's optimisers and its conversion to float16 leave them. Each gets its source's verdict."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from exporting import SIZES, exported, small_timm
from foreign_helpers import judged, needs, troubles
from torch import nn

pytestmark = needs("onnx", "onnxruntime", "onnxscript")


def extended(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path.replace(".onnx", ".extended.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return options.optimized_model_filepath


def halved(path):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = path.replace(".onnx", ".half.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), half)
    return half


def operators(path):
    import onnx

    return {node.op_type for node in onnx.load(path).graph.node}


def trained(model):
    """Without zeros, which an exporter would drop."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def siglip():
    import transformers

    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
    return transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=8, patch_size=4, **sizes))


def hybrid():
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU6())
    return small_timm(depth=1, patch_size=1, embed_layer=partial(timm.layers.HybridEmbed, backbone=stem))


def with_pre_logits():
    return torchvision.models.VisionTransformer(8, 4, 1, 2, 16, 24, num_classes=5, representation_size=12)


SOUND = {
    "SkipLayerNormalization": (small_timm, dict(dynamo=True)),
    "FusedGemm": (with_pre_logits, {}),
    "FusedMatMul": (siglip, {}),
    "FusedConv": (hybrid, {}),
    "QuickGelu": (partial(small_timm, depth=1, act_layer="quick_gelu"), {}),
}


@pytest.mark.parametrize("fused", SOUND)
def test_a_sound_model_passes_after_each_tool(tmp_path, fused):
    build, options = SOUND[fused]
    path = exported(trained(build()), tmp_path / "model.onnx", **({"opset_version": 18} | options))
    assert fused in operators(extended(path))
    for changed in (extended(path), halved(path), halved(extended(path))):
        assert not troubles(judged(changed)), changed


def wrongly_scaled():
    model = trained(small_timm(depth=1))
    model.blocks[0].attn.fused_attn, model.blocks[0].attn.scale = False, 24**-0.5
    return model


def without_positions():
    model = trained(small_timm(depth=1))
    model.pos_embed.data.zero_()
    return model


def with_half_a_gated_mlp():
    model = trained(small_timm(depth=1, mlp_layer=timm.layers.SwiGLU, act_layer="silu", proj_bias=False))
    model.blocks[0].mlp.register_forward_hook(lambda module, given, result: result * 0.5)
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (wrongly_scaled, "scaling.attention"),
        (without_positions, "permutation.sensitive"),
        (with_half_a_gated_mlp, "structure.residual"),
    ],
)
def test_a_fault_outlasts_each_tool(tmp_path, build, cause):
    path = exported(build(), tmp_path / "model.onnx", opset_version=18)
    assert [judged(tool(path)).cause for tool in (extended, halved)] == [cause, cause]


def test_rotary_tables_in_float16_are_judged_without_their_rounding(tmp_path):
    import onnx

    model = timm.models.Eva(**SIZES | dict(img_size=20, embed_dim=32, depth=1), use_rot_pos_emb=True)
    path = halved(exported(model, tmp_path / "model.onnx", dynamo=True, images=torch.rand(2, 3, 20, 20)))
    assert not troubles(judged(path))

    proto = onnx.load(path)
    for table in proto.graph.initializer:
        if table.dims[:1] == [25]:  # two patches get each other's angles
            table.raw_data = onnx.numpy_helper.to_array(table)[[0, 2, 1, *range(3, 25)]].tobytes()
    onnx.save(proto, path)
    assert judged(path).cause == "permutation.invariant"


@pytest.mark.parametrize("is_stored_as_angles", [False, True])
def test_an_unrounded_table_stays_within_its_rounding(is_stored_as_angles):
    from onnx.helper import make_node

    from vitspec.frameworks.onnx.dataflow import Dataflow
    from vitspec.frameworks.onnx.rotary_tables import unrounded_tables

    rows, columns = torch.meshgrid(torch.arange(14.0), torch.arange(9.0), indexing="ij")
    frequencies = 100 ** -torch.linspace(0, 1, 8)
    angles = torch.cat([rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies], 1)
    angles = torch.cat([torch.zeros(2, 16), angles])  # two prefix tokens
    exact = {"angles": angles} if is_stored_as_angles else {"cos": angles.cos(), "sin": angles.sin()}
    nodes = [make_node("Cos", ["angles"], ["cos"])] if is_stored_as_angles else []
    nodes += [make_node("Mul", ["x", name], [f"x {name}"]) for name in ("cos", "sin")]
    restored = unrounded_tables({name: table.half() for name, table in exact.items()}, Dataflow(nodes, "x"))

    for name, table in exact.items():
        assert (restored[name] - table).abs().max() <= torch.finfo(torch.float16).eps * table.abs().max()
    turns = (
        torch.exp(1j * restored["angles"]) if is_stored_as_angles else torch.complex(restored["cos"], restored["sin"])
    )
    grid = turns[2:].unflatten(0, (14, 9))
    for steps in (grid[1:] / grid[:-1], grid[:, 1:] / grid[:, :-1]):
        assert (steps - steps[0, 0]).abs().max() < 1e-5
