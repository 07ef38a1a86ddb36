"""Linear layers, activations and norms are read by what they compute, however they are written."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.recovery.functions import WIDTH, X, drawn, output_of, segment_of, traced
from vitspec.numerics import same
from vitspec.recovery.fitting.activations import ON_MAPS, applied_twice, fit_activation
from vitspec.recovery.fitting.linear import Misaligned, Misalignment, linear_after
from vitspec.recovery.fitting.norms import fit_norm
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.spine import Spine
from vitspec.recovery.views import TensorView

LAYER = {"w": (6, WIDTH), "b": (6,)}
NORM = {"g": (WIDTH,), "b": (WIDTH,)}
LAYOUTS = {
    "plain": lambda x, w, b: F.linear(x, w, b),
    "channels first": lambda x, w, b: (w @ x.T + b[:, None]).T,
    "convolution": lambda x, w, b: F.conv1d(x.T[None], w[..., None], b)[0].T,
    "rows and columns reversed": lambda x, w, b: x.flip(0, 1) @ w.flip(1).T + b,
    "outputs in slices": lambda x, w, b: torch.cat([F.linear(x, w[:2], b[:2]), F.linear(x, w[2:], b[2:])], 1),
    "a loop over the rows": lambda x, w, b: torch.stack([w @ token + b for token in x]),
    "inputs in slices": lambda x, w, b: x[:, :1] @ w[:, :1].T + x[:, 1:] @ w[:, 1:].T + b,
    "inputs in heads": lambda x, w, b: (x.view(3, 2, 2).transpose(0, 1) @ w.T.reshape(2, 2, 6)).sum(0) + b,
    "a second bias": lambda x, w, b: torch.stack([x @ w.T + b, x.new_zeros(3, 6)]) + b.flip(0),
}


def layer_of(model):
    trace = traced(model, **LAYER)
    spine = Spine(trace, output_of(trace))
    return linear_after(TensorView.whole(trace.image), spine.products(1), spine.scope)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_linear_layer_is_the_same_in_any_layout(layout):
    layer, others = layer_of(LAYOUTS[layout]), drawn(seed=20, **LAYER)
    assert same(layer.weight.read(others), others["w"]) and same(layer.bias.read(others), others["b"])
    assert same(layer.reads.read(), X) and same(layer.gives.read(), F.linear(X, *drawn(**LAYER).values()))


def test_the_order_of_the_rows_is_the_models():
    assert layer_of(LAYOUTS["rows and columns reversed"]).order.tolist() == [2, 1, 0]


def test_some_outputs_may_have_no_bias():
    layer = layer_of(lambda x, w, b: torch.cat([x @ w[:2].T, x @ w[2:].T + b[2:]], 1))
    w, b = drawn(**LAYER).values()
    assert layer.bias.coverage().tolist() == [0, 0, 1, 1, 1, 1]
    assert same(layer.gives.read(), F.linear(X, w, F.pad(b[2:], (2, 0))))


def test_a_table_after_a_layer_is_no_bias():
    assert not layer_of(lambda x, w, b: x @ w.T + w.T[:3]).bias.pieces


@pytest.mark.parametrize(
    ("model", "how"),
    [
        (lambda x, w, b: x.T.reshape(3, 4) @ w.T, Misalignment.SCRAMBLED),
        (lambda x, w, b: x.view(6, 2) @ w[:, :2].T, Misalignment.PARTIAL),
        (lambda x, w, b: x[:, :2] @ w[:, :2].T, Misalignment.PARTIAL),
        (lambda x, w, b: x[:, :2] @ w[:, :2].T - x[:, 2:] @ w[:, 2:].T, Misalignment.PARTIAL),
        (lambda x, w, b: x.mean(0, keepdim=True) @ w.T, Misalignment.POOLED),
        (lambda x, w, b: x[1:] @ w.T, Misalignment.SOME_TOKENS),
    ],
)
def test_a_layer_that_reads_no_whole_tokens_says_what_it_reads(model, how):
    with pytest.raises(Misaligned) as raised:
        layer_of(model)
    assert raised.value.how is how and raised.value.reason == f"a linear layer reads {how.value}"


def test_a_matrix_of_constants_is_no_weight():
    with pytest.raises(Unrecognised, match="not made of the model's tensors"):
        layer_of(lambda x, w, b: x @ torch.ones(WIDTH, 6))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.T, "identity"),
        (lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2, "gelu"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh"),
        (lambda x: x / (1 + (-x).exp()), "silu"),
        (lambda x: (x + x.abs()) / 2, "relu"),
        (lambda x: x.clamp(0, 6), "relu6"),
        (lambda x: x.clamp(0, 11), None),
        (lambda x: x * (1 + torch.erf(x / 1.414)) / 2, None),
        (lambda x: F.gelu(x) * (1 + 1e-7), None),
    ],
)
def test_an_activation_is_known_by_its_values(function, name):
    spec = fit_activation(segment_of(traced(function)), X.shape, ON_MAPS)
    assert (spec and spec.name) == name


def test_a_constant_that_was_rounded_to_float32_is_measured():
    root = float(torch.tensor(2.0).sqrt())
    spec = fit_activation(lambda x: x * (1 + torch.erf(x / root)) / 2, X.shape)
    assert spec.name == "gelu" and spec.stretch - 1 == pytest.approx(math.sqrt(2) / root - 1, rel=1e-4)


def test_an_activation_that_is_applied_twice_is_named():
    assert applied_twice(lambda x: F.silu(F.silu(x)), X.shape) == "silu" and applied_twice(F.silu, X.shape) is None


def norm_of(model):
    trace = traced(model, **NORM)
    return fit_norm(Reading(Spine(trace, output_of(trace)), 0), segment_of(trace))


def centred(x):
    return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, g, b: F.layer_norm(x, (WIDTH,), g, b, 1e-5),
        lambda x, g, b: centred(x) * (g / (x.var(1, keepdim=True, correction=0) + 1e-5).sqrt()) + b,
        lambda x, g, b: F.layer_norm(x, (WIDTH,), eps=1e-5).T * g[:, None] + b[:, None],
    ],
)
def test_a_layer_norm_is_the_same_in_any_spelling(model):
    fit, others = norm_of(model), drawn(seed=20, **NORM)
    assert (fit.spec.kind, fit.spec.eps, fit.spec.unbiased) == ("layer", 1e-5, False)
    assert same(fit.gain.read(others), others["g"]) and same(fit.bias.read(others), others["b"])


def test_an_rms_norm_may_scale_by_one_plus_its_gain():
    fit = norm_of(lambda x, g, b: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * (1 + g))
    others = drawn(seed=20, **NORM)
    assert (fit.spec.kind, fit.spec.eps, fit.bias) == ("rms", 1e-6, None)
    assert same(fit.gain.read(others), 1 + others["g"])


@pytest.mark.parametrize(
    "model",
    [
        lambda x, g, b: F.layer_norm(x, X.shape) * g,
        lambda x, g, b: centred(x) / x.var(1, keepdim=True),
        lambda x, g, b: F.layer_norm(x, (WIDTH,), g) * 1.01,
        lambda x, g, b: x * g + b,
    ],
)
def test_what_is_nearly_a_norm_is_none(model):
    assert norm_of(model) is None
