import re
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
import torchvision
from exporting import exported, small_timm
from foreign_helpers import check_of, judged, needs, troubles
from safetensors.torch import load_file
from torch import nn

import vitspec
from vitspec.config.settings import Settings
from vitspec.porting.comparison import compare
from vitspec.porting.conversion import convert
from vitspec.porting.messages import Request

pytestmark = needs("onnx", "onnxruntime", "onnxscript")


class Pixels(nn.Module):
    """As it is deployed: on bytes, with the channels last."""

    def __init__(self):
        super().__init__()
        self.model = small_timm()

    def forward(self, x):
        mean = torch.tensor([0.48, 0.45, 0.41])[:, None, None]
        return self.model((x.permute(0, 3, 1, 2).float() / 255 - mean) / (mean / 2))


class Plain(nn.Module):
    def __init__(self, batch_first=True, causal=False):
        super().__init__()
        self.embed, self.positions = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(4, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first, norm_first=True)
        self.norm, self.mask = nn.LayerNorm(16), torch.full((4, 4), -1e3).triu(1) if causal else None

    def forward(self, x):
        tokens = self.layer(self.embed(x).flatten(2).transpose(1, 2) + self.positions, self.mask)
        return self.norm(tokens).mean(1)


def transformers_vit():
    import transformers

    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))


def swin():
    return timm.models.SwinTransformer(8, 1, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4, num_classes=5)


SOUND = {
    "fused nodes and external data": (small_timm, dict(dynamo=True, opset_version=23)),
    "opset 14": (small_timm, dict(opset_version=14)),
    "a fixed batch": (small_timm, dict(batch=3)),
    "a folded query": (lambda: small_timm(depth=1, global_pool="map"), dict(dynamo=True, batch=1)),
    "torchvision": (lambda: torchvision.models.VisionTransformer(8, 4, 2, 2, 16, 24, num_classes=5), {}),
    "transformers": (transformers_vit, {}),
    "windows": (swin, dict(batch=1)),
    "bytes": (Pixels, dict(images=torch.zeros(2, 8, 8, 3, dtype=torch.uint8))),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_export_passes(tmp_path, name):
    build, options = SOUND[name]
    result = judged(exported(build(), tmp_path / "model.onnx", **options))
    assert not troubles(result)
    assert result.max_error < 1e-12
    batch, training = check_of(result, "permutation.batch"), check_of(result, "training.parameters")
    assert training.status == "not-applicable" and "nothing of training" in training.message
    is_single = options.get("batch") == 1
    assert (batch.status, "fixed at 1" in batch.message) == ("not-applicable" if is_single else "passed", is_single)


def wrongly_scaled():
    model = small_timm(depth=1)
    model.blocks[0].attn.fused_attn, model.blocks[0].attn.scale = False, 24**-0.5
    return model


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: Plain(batch_first=False), {}, "permutation.batch"),
        (lambda: Plain(batch_first=False), dict(batch=3), "permutation.batch"),
        (lambda: Plain(causal=True), {}, "permutation.reach"),
    ],
)
def test_an_export_fails_as_its_source_does(tmp_path, build, options, cause):
    assert judged(exported(build(), tmp_path / "model.onnx", **options)).cause == cause


@pytest.mark.parametrize(
    ("dynamo", "place"), [(True, r"attention\.py:\d+ forward .*\.scale"), (False, r"m\.onnx:\d+ node \S+/Mul")]
)
def test_a_finding_has_the_recorded_line_or_else_the_node(tmp_path, dynamo, place):
    result = judged(exported(wrongly_scaled(), tmp_path / "m.onnx", dynamo))
    location = check_of(result, "scaling.attention").location
    assert (result.cause, location.module) == ("scaling.attention", "blocks.0.attn")
    assert re.search(place, f"{location} {location.function} {location.source}")


def test_a_wrong_translation_is_an_error(tmp_path):
    path = exported(small_timm(), tmp_path / "model.onnx", opset_version=20)
    wrong = {"Gelu": lambda x, approximate="none": nn.functional.gelu(x, approximate="tanh")}
    with patch.dict("vitspec.frameworks.onnx.graph._FUNCTIONS", wrong):
        result = judged(path)
    assert result.verdict == "error" and "disagrees with onnxruntime" in result.error


def test_diff_against_the_export_names_a_transposed_initialiser(tmp_path):
    import onnx

    path = exported(model := small_timm(), tmp_path / "model.onnx")
    vitspec.assert_equivalent(model, path, own_weights=True)
    proto = onnx.load(path)
    square = [tensor for tensor in proto.graph.initializer if list(tensor.dims) == [24, 24]][1]
    square.raw_data = np.ascontiguousarray(onnx.numpy_helper.to_array(square).T).tobytes()
    onnx.save(proto, path)
    with pytest.raises(AssertionError, match=rf"(?s){square.name} \(block 1 .* is transposed.*Diverges at +blocks\.1"):
        vitspec.assert_equivalent(model, path, own_weights=True)


def test_a_pooling_query_that_the_exporter_has_folded_is_a_rewrite(tmp_path):
    model = small_timm(global_pool="map", class_token=False, depth=1)
    vitspec.assert_equivalent(model, exported(model, tmp_path / "model.onnx", dynamo=True, batch=1), own_weights=True)


def test_diff_gives_the_error_of_a_quantised_file(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path, int8 = exported(small_timm(), tmp_path / "model.onnx", batch=1), str(tmp_path / "int8.onnx")
    # With weights of 8 whole bits, the kernel saturates on processors that have AVX2 and no VNNI.
    quantize_dynamic(path, int8, op_types_to_quantize=["MatMul"], reduce_range=True)
    comparison = compare(*(Request(file, Settings(in_process=True)) for file in (path, int8)))
    assert (comparison.verdict, comparison.precision, comparison.diverges) == ("not equivalent", "float32", None)
    assert 1e-5 < comparison.output_error < 0.1 and "DynamicQuantizeLinear" in comparison.unread[0]


def test_convert_gives_back_the_weights_that_were_exported(tmp_path):
    path, out = exported(model := small_timm(), tmp_path / "model.onnx"), tmp_path / "out.safetensors"
    out.write_bytes(convert(Request(path, Settings(in_process=True)), Request(small_timm()), out)[1][out])
    torch.testing.assert_close(load_file(out), dict(model.state_dict()), rtol=0, atol=0)
