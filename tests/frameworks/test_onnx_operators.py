"""Operators that the exports of the other tests do not have, each against onnxruntime."""

import math

import pytest
import torch
from foreign_helpers import needs

from vitspec.frameworks.arrays import unrounded

# `x` is float[2,4,6,6]. Each line gives `y`, and may read the constants below.
CONSTANTS = """
    int64 one = {1}, int64[1] two = {2}, int64[1] last = {-1}, int64[1] far = {-99}, int64[2] picks = {3, -4},
    int64[2,2] pairs = {0,1,1,3}, int64[8] pads = {0,0,1,2,0,0,2,0}, int64[4] sizes = {2,4,9,4},
    float[4] scales = {1,1,2,2}, float low = {-0.5}, float[4] gain = {1,2,3,4}, float[6] row = {1,2,3,4,5,6},
    float[2,2,2,3] kernel = {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7,8,9,1,2,3,4,5,6}, int64[3] flat = {2,24,6},
    int64[3] angles = {2,6,-1}, int64[1] zero = {0}, int64[1] three = {3}, int64[4] thin = {2,4,1,4},
    int64[4] square = {2,1,24,24}
"""
GRAPHS = """
    y = Slice(x, last, far, two, last)
    y = Gather<axis=1>(x, picks)
    y = GatherND(x, pairs)
    y = GatherND<batch_dims=1>(x, pairs)
    u = GatherND(x, pairs); v = Neg(u); y = ScatterND<reduction="add">(x, pairs, v)
    v, i = TopK<axis=2, largest=0>(x, two); y = GatherElements<axis=2>(x, i)
    v, i = TopK(x, two); y = ScatterElements<axis=3, reduction="add">(x, i, v)
    i = ArgMax<axis=1, keepdims=0>(x); y = Cast<to=1>(i)
    y = Pad(x, pads, low)
    y = Pad<mode="reflect">(x, pads)
    y = Pad<mode="edge">(x, pads)
    a, y, c = Split<axis=2, num_outputs=3>(x)
    s = SplitToSequence<axis=1, keepdims=0>(x); y = SequenceAt(s, one)
    y = CumSum<exclusive=1, reverse=1>(x, one)
    y = Trilu<upper=0>(x, one)
    y = Clip(x, low)
    y = Mod<fmod=1>(x, low)
    y = Flatten<axis=-2>(x)
    y = SpaceToDepth<blocksize=2>(x)
    y = DepthToSpace<blocksize=2>(x)
    y = ReduceL2<keepdims=0>(x, last)
    y = ReduceProd(x, two)
    y = ReduceLogSumExp(x)
    y = HardSigmoid(x)
    y = Einsum<equation="bcij,bckj->bik">(x, x)
    y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,1]>(x, kernel)
    y = Conv<group=2, pads=[0,1,2,0], dilations=[2,1]>(x, kernel)
    k = Concat<axis=0>(kernel, kernel); y = ConvTranspose<strides=[2,2], pads=[1,0,1,0]>(x, k)
    y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)
    y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
    y = Resize<mode="cubic">(x, , , sizes)
    y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)
    y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales)
    y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , , thin)
    y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , , sizes)
    y = Resize<mode="cubic", antialias=1, cubic_coeff_a=-0.5>(x, , , sizes)
    y = Resize<mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1>(x, , , sizes)
    y = Resize<mode="cubic", exclude_outside=1>(x, , scales)
    y = AveragePool<kernel_shape=[3,3], pads=[0,1,2,0]>(x)
    y = BatchNormalization(x, gain, gain, gain, gain)
    y = InstanceNormalization(x, gain, gain)
    y = GroupNormalization<num_groups=2>(x, gain, gain)
    y = RMSNormalization(x, row)
    y = LpNormalization<axis=1>(x)
    y = Attention<is_causal=1, scale=0.3, softcap=2.0>(x, x, x)
    k = Slice(x, zero, two, two); g, h = Split<axis=1, num_outputs=2>(k); y = Attention(x, g, h)
    t = Reshape(x, flat); y = Attention<q_num_heads=2, kv_num_heads=2>(t, t, t)
    a = Reshape(x, angles); c = Slice(a, zero, three, last); y = RotaryEmbedding<interleaved=1>(x, c, c)
    a = Reshape(x, angles); c = Slice(a, zero, three, last); s = Sin(c); y = RotaryEmbedding(x, c, s)
    y = com.microsoft.FastGelu(x, row)
    y = com.microsoft.QuickGelu(x)
    y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, x)
    t = Reshape(x, flat); y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(t, t, row, row, row)
    y = com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)
    y = com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x)
    m = Flatten<axis=3>(x); y = com.microsoft.FusedGemm<transA=1, activation="LeakyRelu", activation_alpha=0.3>(m, m, row)
    m = Flatten<axis=3>(x); y = com.microsoft.FusedGemm<transB=1, activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.3>(m, m)
    y = com.microsoft.FusedConv<group=2, activation="Clip", activation_params=[0.0, 6.0]>(x, kernel)
    z = Conv<group=2>(x, kernel); y = com.microsoft.FusedConv<group=2, activation="Relu">(x, kernel, , z)
    t = Reshape(x, flat); y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(t, t, row, row)
    t = Reshape(x, flat); b = Tile(row, three); y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(t, t, t, b)
    t = Reshape(x, flat); g = Einsum<equation="bic,bjc->bij">(t, t); m = Reshape(g, square); y = com.microsoft.MultiHeadAttention<num_heads=2, scale=0.2>(t, t, t, , , m)
    t = Reshape(x, flat); g = Einsum<equation="bic,bjc->bij">(t, t); m = Reshape(g, square); b = Tile(row, three); u = Sin(b); w = Einsum<equation="i,j->ij">(row, u); y = com.microsoft.Attention<num_heads=2>(t, w, u, , , m)
    y = Neg(v); v = Sin(u); u = Abs(x)
    c = Less(one, one); y = If(c) <then_branch=a () => (float[a,b,c,d] p) {p = Sin(x)}, else_branch=b () => (float[a,b,c,d] q) {q = Cos(x)}>
"""


@needs("onnx", "onnxruntime")
@pytest.mark.parametrize("nodes", [line.strip() for line in GRAPHS.strip().splitlines()])
def test_an_operator_agrees_with_onnxruntime(tmp_path, nodes):
    import onnx
    import onnx.parser

    from vitspec.frameworks.onnx.graph import graph_of
    from vitspec.frameworks.onnx.reading import read
    from vitspec.frameworks.onnx.runtime import OnnxRuntime

    head = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(
        f"{head} g (float[2,4,6,6] x) => (float[] y) <{CONSTANTS}> {{{nodes.replace(';', ' ')}}}"
    )
    onnx.save(proto, tmp_path / "one.onnx")
    file, x = read(tmp_path / "one.onnx"), torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))
    ours = graph_of(file).program(wide=False).run({"x": x})
    torch.testing.assert_close(ours, OnnxRuntime(file).run({"x": x.numpy()}), rtol=1e-4, atol=1e-4)


MEANT = [
    1e-6,
    1e-12,
    0.9,
    0.044715,
    1.702,
    math.sqrt(2),
    math.sqrt(2 / math.pi),
    48**-0.5,
    12**-0.25,
    -(24**0.5),
    1 / 255,
]


@pytest.mark.parametrize("meant", MEANT)
def test_a_rounded_constant_is_read_as_it_was_meant(meant):
    assert unrounded(torch.tensor(meant).item(), torch.float32) == pytest.approx(meant, rel=1e-15, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_no_constant_moves_by_more_than_its_rounding(dtype):
    for value in torch.randn(500, generator=torch.Generator().manual_seed(0)).mul(2).exp().to(dtype).tolist():
        assert abs(unrounded(value, dtype) - value) <= 1.5 * torch.finfo(dtype).eps * value
