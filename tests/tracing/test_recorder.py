"""What recovery relies on in a trace, each on a function of a few lines."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vitspec.errors import VitspecError
from vitspec.numerics import noise, same
from vitspec.tracing.graph import MEAN_DROPOUT, Kind, Released, ancestors, computing
from vitspec.tracing.replay import replay
from vitspec.tracing.weights import ModelContents

X, FRESH = noise((2, 3, 4)), noise((2, 3, 4), seed=1)
WEIGHT, BIAS = noise((4, 4), seed=2), noise((4,), seed=3)
LARGE = noise((256, 256), seed=4)  # 0.5 MB, and enough elements to be released


def steps(trace):
    """List the names of the operators that compute the outputs, without those that only move elements."""
    return [node.name for node in computing(ancestors(trace.outputs.values()))]


def replayed(trace, x=FRESH):
    return replay([trace.outputs["output"]], {trace.image: x})[0]


def test_each_operator_has_its_kind_and_the_users_line(traced):
    def model(x):
        scores = x @ WEIGHT
        shares = torch.nn.functional.softmax(scores, -1)
        return shares.flip(0).exp()

    nodes = [node for node in traced(model).nodes if "view" not in node.name]
    assert [(node.name, node.kind, node.location.source) for node in nodes] == [
        ("mm", Kind.PRODUCT, "scores = x @ WEIGHT"),
        ("softmax", Kind.OTHER, "shares = torch.nn.functional.softmax(scores, -1)"),
        ("flip", Kind.MOVE, "return shares.flip(0).exp()"),
        ("exp", Kind.POINTWISE, "return shares.flip(0).exp()"),
    ]


def test_a_stack_runs_from_the_model_inwards_and_leaves_out_its_caller(traced):
    def helper(x):
        return x.exp()

    def model(x):
        return helper(x)

    (node,) = traced(model).nodes
    assert [code.co_name for code, _ in node.stack] == ["model", "helper"]


def test_an_operator_has_the_first_path_of_the_innermost_running_module():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.ReLU(), nn.Tanh())
            self.alias = self.inner

        def forward(self, x):
            return self.alias.forward(x).exp()

    trace = ModelContents(Model()).trace(X, mean_dropout=True, split=False, most_gb=1.0)
    assert [(node.name, node.module) for node in trace.nodes] == [("relu", "inner.0"), ("tanh", "inner.1"), ("exp", "")]


def test_a_value_knows_what_it_depends_on(traced):
    def model(x):
        return {
            "constant": torch.ones(4),
            "buffer": BIAS * 2,
            "weight": WEIGHT * 2,
            "drawn": torch.rand(4) + 1,
            "image": x.exp(),
            "all": (x + BIAS) @ WEIGHT @ (WEIGHT @ WEIGHT),
        }

    trace = traced(model, named={"weight": WEIGHT, "buffer": BIAS}, trainable={"weight"})
    flags = ("varying", "stored", "learned", "random")
    seen = {}
    for name, value in trace.outputs.items():
        seen[name] = [flag for flag in flags if getattr(value, flag)], value.level
    assert seen == {
        "constant": ([], 0),
        "buffer": (["stored"], 0),
        "weight": (["stored", "learned"], 0),
        "drawn": (["random"], 0),
        "image": (["varying"], 0),
        "all": (["varying", "stored", "learned"], 2),
    }


def write_through_a_view(x):
    y = x + 1
    y[0].mul_(2)
    return y


def write_under_an_earlier_view(x):
    y = x + 1
    column = y[..., 0]
    y.mT[1].add_(x[0].mT)
    return column * 1


def fill_a_buffer(x):
    y = torch.empty(2, 3, 4)
    y[0], y[1] = x[1], x[0].exp()
    return y


SPELLINGS = {
    "a write through a view": write_through_a_view,
    "a write under an earlier view": write_under_an_earlier_view,
    "a buffer that is filled": fill_a_buffer,
    "a write to the input": lambda x: x.mul_(2).exp_() + x,
    "an out argument": lambda x: torch.exp(x, out=torch.empty(2, 3, 4)),
    "a transpose in place": lambda x: (x + 1).transpose_(0, 2) * 2,
    "a view of contiguous memory": lambda x: x.view(6, 4),
    "strides": lambda x: x.as_strided((3, 3), (4, 1), 2),
    "complex numbers": lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 3, 2, 2)) * 1j),
    "fused attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "a scaled addmm": lambda x: torch.addmm(BIAS, x[0], WEIGHT, beta=2, alpha=3),
    "a group norm": lambda x: F.group_norm(x.mT.contiguous(), 2, BIAS, BIAS),
    "a product as a sum": lambda x: (x[:, :, None] * x[:, None]).sum(-1, keepdim=True),
    "rows that a mask chooses": lambda x: x[x[..., 0] > x[0, 0, 1]].unflatten(1, (2, 2)).flatten().cumsum(0).sum(),
    "no rows to take apart": lambda x: sum(x[:0].unbind(), x),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_trace_gives_its_models_numbers_on_another_input_in_any_layout(name, traced):
    model = SPELLINGS[name]
    x = X.clone()
    trace = traced(model, x)
    other_layout = FRESH.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        assert same(trace.outputs["output"].tensor, model(X.clone()))
        assert same(replayed(trace, other_layout), model(FRESH.clone()))
    finally:
        torch.set_default_dtype(before)
    assert torch.equal(x, X) and torch.equal(other_layout, FRESH)


def test_a_batch_norm_has_its_gradient_for_one_image_whose_tokens_are_transposed(traced):
    x, direction = noise((1, 4, 3)).requires_grad_(), noise((1, 3, 4), seed=1)
    trace = traced(lambda x: F.batch_norm(x, BIAS, BIAS.exp()).mT, x.detach())
    (gradient,) = torch.autograd.grad(replayed(trace, x), x, direction)
    assert same(gradient, direction.mT / (BIAS.exp()[:, None] + 1e-5).sqrt())


def test_a_value_keeps_what_it_held_before_a_write(traced):
    trace = traced(write_through_a_view)
    assert [node.name for node in trace.nodes] == ["add", "select", "mul", "overlay"]
    assert torch.equal(trace.nodes[0].output.tensor, X + 1)
    assert torch.equal(trace.nodes[1].output.tensor, X[0] + 1)


@pytest.mark.parametrize("model", [torch.zeros_like, lambda x: (x + 1).fill_(2), lambda x: (x + 1).copy_(BIAS)])
def test_what_reads_only_the_shape_of_the_image_does_not_depend_on_it(model, traced):
    assert not traced(model).outputs["output"].varying


def test_fused_attention_is_written_out_at_the_line_that_called_it(traced):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x)

    trace = traced(model, X[None], split=False)
    core = [name.removeprefix("safe_") for name in steps(trace) if name != "mul"]
    assert core == ["bmm", "softmax", "bmm"]
    assert {node.location.source for node in trace.nodes} == {"return F.scaled_dot_product_attention(x, x, x)"}


@pytest.mark.parametrize(
    ("model", "whole", "split"),
    [
        (lambda x: F.linear(x[0], WEIGHT, BIAS), ["addmm"], ["mm", "add"]),
        (lambda x: F.conv1d(x.mT, WEIGHT[..., None], BIAS), ["convolution"], ["convolution", "add"]),
        (lambda x: F.layer_norm(x, (4,), BIAS, BIAS), ["native_layer_norm"], ["native_layer_norm", "mul", "add"]),
        (lambda x: (x[:, :, None] * x[:, None]).sum(-1), ["mul", "sum"], ["bmm"]),
        (lambda x: (x * x).sum(-1), ["mul", "sum"], ["mul", "sum"]),
    ],
)
def test_split_gives_each_weight_and_each_product_an_operator_of_its_own(model, whole, split, traced):
    fused, apart = traced(model, split=False), traced(model, split=True)
    assert (steps(fused), steps(apart)) == (whole, split)
    assert same(replayed(apart), replayed(fused))


def test_casts_are_left_out_and_the_first_to_16_bits_is_noted(traced):
    def model(x):
        x = x.float() / 3
        x = x.bfloat16()
        return x.half() + torch.full((4,), 0.1, dtype=torch.float32)

    trace = traced(model)
    assert torch.equal(trace.outputs["output"].tensor, X / 3 + 0.1)
    assert trace.downcast_at.source == "x = x.bfloat16()"
    assert traced(lambda x: x.float()).downcast_at is None


def test_dropout_gives_its_mean_unless_masks_are_asked_for(traced):
    mean = traced(lambda x: F.dropout(x, 0.25))
    assert MEAN_DROPOUT in steps(mean) and same(mean.outputs["output"].tensor, X)
    masked = traced(lambda x: F.dropout(x, 0.25), LARGE, mean_dropout=False).outputs["output"]
    assert masked.random and 0.2 < (masked.tensor == 0).double().mean() < 0.3


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_outside_torch_is_noted_at_the_next_operator(draw, traced):
    trace = traced(lambda x: (x.exp() * draw()).sin(), mean_dropout=False)
    assert [node.name for node in trace.after_draws] == ["mul"]


def test_a_spare_times_zero_is_cut_out_and_a_branch_is_not(traced):
    weights = {"named": {"weight": WEIGHT}, "trainable": {"weight"}}
    spare = traced(lambda x: x + WEIGHT.sum() * 0, **weights)
    assert steps(spare) == [] and not spare.outputs["output"].learned
    assert [value.node.name for value in spare.zeroed] == ["sum"]
    branch = traced(lambda x: x + (x @ WEIGHT) * 0, **weights)
    assert steps(branch) == ["mm", "mul", "add"] and not branch.zeroed


def test_cut_gradients_and_unregistered_weights_are_noted(traced):
    stray = BIAS.clone().requires_grad_()

    def model(x):
        return {"kept": x.exp() * stray, "cut": x.detach().sin()}

    trace = traced(model, X.clone().requires_grad_())
    assert [node.name for node in trace.nodes if node.detached] == ["sin"]
    assert trace.detached == ["cut"]
    assert [node.name for node in trace.unregistered] == ["mul"]


def test_a_released_value_is_computed_again_and_a_dear_one_is_kept(traced):
    trace = traced(lambda x: (x.sin().mT @ LARGE).cos().tanh(), LARGE)
    released = [node.name for node in trace.nodes if isinstance(node.output.held, Released)]
    assert released == ["sin", "transpose", "cos"]
    assert torch.equal(trace.nodes[1].output.tensor, LARGE.sin().mT)
    assert same(trace.nodes[-2].output.tensor, (LARGE.sin().mT @ LARGE).cos())


def test_a_released_value_is_computed_from_what_its_input_held_then(traced):
    def model(x):
        wave = x.sin()
        x.zero_()
        return wave.cos()

    first = traced(model, LARGE).nodes[0].output
    assert isinstance(first.held, Released) and torch.equal(first.tensor, LARGE.sin())


def test_a_backward_pass_reads_released_values(traced):
    x, returned = LARGE.clone().requires_grad_(), []
    traced(lambda x: returned.append(x.sin().square().sum()), x)
    returned[0].backward()
    assert same(x.grad, (2 * LARGE).sin())


def test_the_memory_limit_counts_what_is_kept(traced):
    def cheap(x):
        return [x.sin().sum() for _ in range(8)]

    def dear(x):
        return [(x @ LARGE).sum() for _ in range(8)]

    traced(cheap, LARGE, most_gb=0.002)
    with pytest.raises(VitspecError, match="memory limit of 0.002 GB"):
        traced(dear, LARGE, most_gb=0.002)


def test_a_crash_leaves_the_operators_before_it_and_torch_as_it_was(traced):
    nodes = []
    with pytest.raises(RuntimeError, match="shape"):
        traced(lambda x: x.exp().view(7), nodes=nodes)
    assert [node.name for node in nodes] == ["exp"]
    assert torch.ones(1).dtype is torch.float32 and torch.backends.mha.get_fastpath_enabled()
