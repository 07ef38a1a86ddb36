"""Rewrites of a trace: each leaves the function as it is, and gives recovery the plain ViT."""

import io
from functools import partial

import pytest
import torch

from tests.models import respelled as models
from tests.models.editable import Net
from vitspec.numerics import noise, same
from vitspec.recovery.measurements import Logits, Reach
from vitspec.recovery.spellings import respell
from vitspec.recovery.walk import recover
from vitspec.tracing.graph import Kind, Node, Scope
from vitspec.tracing.replay import replay
from vitspec.tracing.weights import ModelContents
from vitspec.workers.messages import Reply, receive_from_worker, send


@pytest.fixture(autouse=True)
def short_reprs(monkeypatch):
    """A node's own repr spells out every path to it, so a failed assertion would never finish printing."""
    monkeypatch.setattr(Node, "__repr__", lambda node: f"<{node.name} {node.order}>")


def traced(net, side=16):
    contents = ModelContents(net)
    with contents.swapped_in(contents.draw(0)):
        image = noise((1, 3, side, side)).requires_grad_()
        return contents.trace(image, mean_dropout=True, split=True, most_gb=2)


def behaviour(trace):
    """The output on other weights and another image, and all its gradients as one vector."""
    leaves = [trace.image, *(value for value in trace.named.values() if value.learned)]
    given = {one: (one.tensor + 0.1 * noise(one.shape, 5)).requires_grad_() for one in leaves}
    (output,) = replay(list(trace.outputs.values()), given)
    gradients = torch.autograd.grad(output.square().sum(), list(given.values()), materialize_grads=True)
    return output.detach(), torch.cat([one.flatten() for one in gradients])


def rewritten(net, side=16):
    """Also asserts that the trace is in good order, and computes what it did."""
    trace = traced(net, side)
    before, result = behaviour(trace), respell(trace)
    assert all(map(same, behaviour(result.trace), before))
    assert [node.order for node in trace.nodes] == list(range(len(trace.nodes)))
    for node in Scope(trace.outputs.values()).nodes:
        assert trace.nodes[node.order] is node and all(value.order < node.order for value in node.inputs)
        for value, tensor in zip(node.outputs, node.run(lambda value: value.tensor), strict=True):
            assert value.node is node and torch.allclose(value.tensor, tensor, 1e-9, 1e-9, equal_nan=True)
    return result


def untouched(net, side=16):
    trace = traced(net, side)
    nodes, result = list(trace.nodes), respell(trace)
    assert trace.nodes == nodes and not result.variants and not result.further_flops
    return result


def product_shapes(trace):
    nodes = (node for node in Scope(trace.outputs.values()).nodes if node.kind is Kind.PRODUCT and node.output.varying)
    return [(node.output.level, node.output.numel()) for node in nodes]


@pytest.fixture(scope="module")
def plain():
    return traced(Net())


def test_a_plain_vit_is_left_as_it_is():
    assert recover(untouched(Net())).is_whole


@pytest.mark.parametrize("name", [*models.ON_ANY_LAYER, *models.ON_FUSED_QKV])
def test_lora_becomes_one_product(name, plain):
    idiom = (models.ON_ANY_LAYER | models.ON_FUSED_QKV)[name]
    result = rewritten(models.adapted(idiom, everywhere=name in models.ON_ANY_LAYER))
    assert result.variants == ("LoRA",) and result.further_flops > 0
    assert product_shapes(result.trace) == product_shapes(plain)


def test_the_flops_of_lora_are_counted():
    result = rewritten(models.adapted(models.like_peft, everywhere=False, frozen=True, depth=1))
    assert result.further_flops == 2 * 17 * models.RANK * (32 + 96)


def test_a_merged_weight_can_be_sent_to_another_process():
    trace = rewritten(models.adapted(models.like_peft, depth=1)).trace
    weight = next(node.output for node in trace.nodes if node.name == "merged_weight")
    send(pipe := io.BytesIO(), Reply(weight))
    copy = receive_from_worker(io.BytesIO(pipe.getvalue())).value
    assert not copy.varying and same(copy.node.run(lambda value: value.tensor)[0], weight.tensor)


@pytest.mark.parametrize("name", models.NO_LORA)
def test_another_branch_is_no_lora(name):
    assert not untouched(models.adapted(models.NO_LORA[name], everywhere=False)).variants


def test_an_mlp_without_its_activation_is_no_lora():
    net = Net(depth=1)
    layer = net.layers[0]
    layer.up.bias = layer.down.bias = layer.mixer.out.bias = None
    layer.forward = lambda x: (x := x + layer.mixer(x)) + layer.down(layer.up(x))
    assert not untouched(net).variants


def is_faultless(result):
    return not (result.overflows or result.miscomputed or result.leaks)


@pytest.mark.parametrize("name", models.SOFTMAXES)
def test_a_softmax_in_steps_is_the_plain_one(name, plain):
    result = rewritten(models.attending(models.SOFTMAXES[name]))
    recovery = recover(result)
    assert is_faultless(result) and product_shapes(result.trace) == product_shapes(plain)
    assert [one.scale for one in recovery.attentions] == pytest.approx([8**-0.5] * 2, rel=1e-12)
    assert recovery.is_whole and not any(one.masked or one.relative_bias for one in recovery.attentions)


@pytest.mark.parametrize("attend", [models.late, models.flash])
@pytest.mark.parametrize("bias", ["learned", "causal"])
def test_a_bias_or_a_mask_is_kept(attend, bias):
    (attention,) = recover(rewritten(models.attending(attend, bias, depth=1))).attentions
    assert (attention.relative_bias, attention.masked) == (bias == "learned", bias == "causal")


def test_a_wrong_scale_keeps_its_line():
    (logits,) = recover(rewritten(models.attending(partial(models.online, power=-1), depth=1))).measured(Logits)
    assert logits.scale == pytest.approx(1 / 8) and "** power" in logits.location.source


def test_a_bare_exp_overflows():
    (location,) = rewritten(models.attending(partial(models.late, shifted=False), depth=1)).overflows
    assert ".exp()" in location.source


@pytest.mark.parametrize("name", models.MISCOMPUTED)
def test_tiles_that_are_merged_wrongly_are_reported(name):
    (fault,) = untouched(models.attending(models.MISCOMPUTED[name], depth=1)).miscomputed
    assert (fault.keys, fault.widest_tile) == (17, 4) and "return" in fault.location.source


def test_the_rules_word_wrong_tiles_and_leaking_padding(judge):
    tiled = models.attending(next(iter(models.MISCOMPUTED.values())), depth=1)
    assert "17 keys, taken 4 at a time" in judge(tiled, "scaling.softmax").message
    assert "padding tokens change the result" in judge(models.Padded(slip=1), "permutation.reach").message


@pytest.mark.parametrize("name", models.OTHER_ATTENTIONS)
def test_another_attention_is_left_alone(name):
    assert is_faultless(untouched(models.attending(models.OTHER_ATTENTIONS[name], depth=1)))


@pytest.mark.parametrize("how", ["fill", "add", "fused", "online"])
@pytest.mark.parametrize("pool", [None, "token", "cut", "masked mean"])
def test_masked_padding_vanishes(how, pool, plain):
    net = models.Padded(how, pool) if pool else models.attending(partial(models.padded_inside, how=how))
    result = rewritten(net)
    recovery = recover(result)
    assert is_faultless(result) and result.further_flops > 0
    assert product_shapes(result.trace) == product_shapes(plain)
    assert recovery.is_whole and not any(one.masked for one in recovery.attentions)


@pytest.mark.parametrize(
    ("build", "line"),
    [
        (lambda: models.Padded(slip=1), "softmax"),
        (lambda: models.Padded(pool="mean of all"), "x.mean(1)"),
        (lambda: models.attending(partial(models.padded_inside, slip=models.MULTIPLE)), "softmax"),
    ],
)
def test_padding_that_is_let_in_is_reported(build, line):
    (leak,) = untouched(build()).leaks
    assert line in leak.location.source


def test_a_mask_that_keeps_a_patch_out_stays():
    (reach,) = recover(rewritten(models.Padded(slip=-1, depth=1))).measured(Reach)
    assert reach.visible.all(0).tolist() == [True] * 16 + [False]


@pytest.mark.parametrize("attend", [models.with_a_zero_key, models.with_padded_features, models.for_chosen_queries])
def test_other_constants_are_no_padding_tokens(attend):
    assert is_faultless(untouched(models.attending(attend)))
