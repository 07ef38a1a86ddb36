"""Rewrites of a trace: each leaves the function as it is, and gives recovery the plain ViT."""

import io

import pytest
import torch

from tests.models import respelled as models
from tests.models.editable import Net
from vitspec.recovery.spellings import respell
from vitspec.recovery.views import noise, same
from vitspec.recovery.walk import recover
from vitspec.tracing.graph import Kind, Scope
from vitspec.tracing.replay import replay
from vitspec.tracing.weights import ModelContents
from vitspec.workers.messages import Reply, receive_from_worker, send


def traced(net, side=16):
    contents = ModelContents(net)
    with contents.lent(contents.draw(0)):
        image = noise((1, 3, side, side)).requires_grad_()
        return contents.trace(image, mean_dropout=True, split=True, most_gb=2)


def behaviour(trace):
    """The output on other weights and another image, and all its gradients as one vector."""
    leaves = [trace.image, *(value for value in trace.named.values() if value.learned)]
    given = {one: (one.tensor + 0.1 * noise(one.tensor.shape, 5)).requires_grad_() for one in leaves}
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
    return [(node.output.level, node.output.tensor.numel()) for node in nodes]


@pytest.fixture(scope="module")
def plain():
    return traced(Net())


def test_a_plain_vit_is_left_as_it_is():
    assert recover(untouched(Net()).trace).architecture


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
