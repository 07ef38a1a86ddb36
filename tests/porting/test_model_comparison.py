"""`diff`, through `assert_equivalent` and the comparison behind it."""

from pathlib import Path

import pytest
import timm
import torch
from port_helpers import bits, ported, side, trained, variant
from torch import nn

import vitspec
from tests.models.catalogue import FAULTS, SAME_ARCHITECTURE
from tests.models.variants import Variant
from vitspec.porting.comparison import compare_sides


def compared(first, second, own_weights=False):
    return compare_sides(side(first), side(second, "B"), own_weights)


def small_timm():
    return timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=24, depth=2, num_heads=3, mlp_ratio=2)


@pytest.mark.full
@pytest.mark.parametrize("name", SAME_ARCHITECTURE)
def test_spellings_of_one_function_are_equivalent(name):
    comparison = compared(Variant(), SAME_ARCHITECTURE[name]())
    assert comparison.equivalent
    assert max(stage.error for stage in (*comparison.stages, *comparison.outputs)) < 1e-12


@pytest.mark.full
@pytest.mark.parametrize("options", [{"qkv_bias": "qv"}, {"prefix_positions": False}, {"dropout": 0.5}])
def test_choices_that_change_no_function(options):
    assert compared(Variant(), Variant(**options)).equivalent
    assert compared(Variant(**options), Variant()).equivalent


@pytest.mark.parametrize(
    ("fault", "what", "diverges"),
    [
        ("eps_ignored", "norm eps", "blocks.0.attn.maps"),
        ("scale_without_root_in_last_block", "attention scale", "blocks.1.attn.maps"),
        ("branch_halved", "branch weight", "blocks.0.output"),
        ("sincos_rows_twice", "fixed position table", "tokens"),
        ("rotary_keys_backwards", "rotary angles", "blocks.0.attn.maps"),
        ("reads_register", "pooling", "outputs.0"),
        ("softmax_on_logits", "readout", "outputs.0"),
        ("depth_off_by_one", "depth", "outputs.0"),
    ],
)
def test_one_slip_is_one_difference_with_both_lines(fault, what, diverges):
    options = FAULTS[fault][0]
    comparison = compared(Variant(**options | {"fault": None}), Variant(**options))
    (difference,) = comparison.differences
    assert (difference.what, comparison.diverges.name, comparison.equivalent) == (what, diverges, False)
    for place in difference.places:
        assert all("models" in Path(line.file).parts and line.source for line in (place.in_a, place.in_b))


def test_the_same_change_in_all_blocks_is_told_once():
    (difference,) = compared(Variant(depth=4), Variant(depth=4, fault="scale_by_width")).differences
    (place,) = difference.places
    assert place.part == "blocks.0-3.attn.scale"
    assert place.in_b.source.endswith("# fault: scale_by_width")


@pytest.mark.full
@pytest.mark.parametrize(
    "fault",
    [
        # The sound model can hold any weights of these.
        "positions_one_row",
        "keys_as_values",
        "blocks_shared",
        # One traced image shows none of these; only running the model does.
        "class_token_per_slot",
        "pooled_norm_over_batch",
        "no_grad_path_scales_twice",
        "dropout_in_eval",
    ],
)
def test_faults_that_leave_the_architecture_alone(fault):
    options = FAULTS[fault][0]
    sound, faulty = side(Variant(**options | {"fault": None})), side(Variant(**options), "B")
    for comparison in (compare_sides(sound, faulty), compare_sides(faulty, sound)):
        assert not comparison.differences
        assert not comparison.equivalent


def test_a_missing_bias_is_a_difference_of_code_but_not_of_a_finished_port():
    source, target = variant(qkv_bias=""), Variant()
    ported(source, target)
    assert not compared(source, target).equivalent
    assert compared(source, target, own_weights=True).equivalent


def test_models_of_other_sizes_are_never_equivalent():
    comparison = compare_sides(side(Variant()), side(Variant(image_size=8), "B", (3, 8, 8)))
    assert ([one.what for one in comparison.differences], comparison.equivalent) == (["image size"], False)
    assert not compared(Variant(), Variant(embed_dim=36)).equivalent


def swap_queries_and_keys(model):
    weight = model.blocks[1].attn.qkv.weight
    weight.copy_(torch.cat([weight[24:48], weight[:24], weight[48:]]))


def interleave_heads(model):
    weight = model.blocks[0].attn.qkv.weight
    weight.copy_(weight.view(3, 3, 8, 24).transpose(0, 1).reshape(72, 24))


def change(name, edit):
    return lambda model: model.get_parameter(name).copy_(edit(model.get_parameter(name).clone()))


@pytest.mark.full
@pytest.mark.parametrize(
    ("slip", "tensor", "problem"),
    [
        (swap_queries_and_keys, "blocks.1.attn.qkv.weight", "is swapped with the block 1 key weight"),
        (interleave_heads, "blocks.0.attn.qkv.weight", "is packed in another order"),
        (change("blocks.0.attn.proj.weight", torch.t), "blocks.0.attn.proj.weight", "is transposed"),
        (change("head.weight", lambda w: w.T.reshape(5, 24)), "head.weight", "is reshaped where it should be"),
        (change("patch_embed.proj.weight", lambda w: w.mT), "patch_embed.proj.weight", "in another order"),
        (change("pos_embed", lambda w: w.roll(1, 1)), "pos_embed", "in another order"),
        (change("norm.weight", torch.ones_like), "norm.weight", "initial value"),
        (change("cls_token", torch.zeros_like), "cls_token", "initial value"),
        (change("blocks.0.mlp.fc1.weight", nn.init.normal_), "blocks.0.mlp.fc1.weight", "initial value"),
        (lambda model: model.norm.bias.copy_(model.blocks[0].norm1.bias), "norm.bias", "holds A's block 0 attention"),
        (change("norm.weight", lambda w: w - 1), "norm.weight", "is A's plus -1"),
        (change("head.weight", lambda w: w * 2), "head.weight", "is A's times 2"),
        (change("head.weight", lambda w: w.half()), "head.weight", "is rounded to float16"),
    ],
)
def test_a_slip_in_a_finished_port_is_named(slip, tensor, problem):
    source, target = variant(), small_timm()
    ported(source, target)
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        slip(target)
    comparison = compared(source, target, own_weights=True)
    assert not comparison.equivalent
    assert {name for mismatch in comparison.mismatches for name in mismatch.in_b} == {tensor}
    assert problem in comparison.mismatches[0].problem


def test_heads_in_another_order_are_the_same_function():
    source, target = variant(), variant()
    attention, order = target.blocks[0].attention, torch.arange(24).roll(8)
    for layer in (attention.q, attention.k, attention.v):
        layer.weight.data, layer.bias.data = layer.weight.data[order], layer.bias.data[order]
    attention.out.weight.data = attention.out.weight.data[:, order]
    comparison = compared(source, target, own_weights=True)
    assert comparison.equivalent
    assert "differ to no effect" in comparison.notes[0]


@pytest.mark.full
def test_assert_equivalent_compares_the_code_unless_asked_for_the_weights():
    source, target = variant(), small_timm()
    vitspec.assert_equivalent(source, target)
    with pytest.raises(AssertionError, match="(?s)TENSOR.*more differ"):
        vitspec.assert_equivalent(source, target, own_weights=True)
    ported(source, target)
    vitspec.assert_equivalent(source, target, own_weights=True)


def test_assert_equivalent_raises_the_text_of_the_diff():
    with pytest.raises(AssertionError, match=r"(?s)norm eps: 1e-06 in A, 1e-05 in B.*common.py:\d+.*Diverges at"):
        vitspec.assert_equivalent(Variant(), Variant(norm_eps=1e-5))
    with pytest.raises(AssertionError, match=r"(?s)under scaling.softmax.*fault: softmax_over_queries.*NOT EQUIVALENT"):
        vitspec.assert_equivalent(Variant(), Variant(fault="softmax_over_queries"))


def test_two_models_with_the_same_fault_are_equivalent():
    vitspec.assert_equivalent(Variant(fault="softmax_over_queries"), Variant(fault="softmax_over_queries"))


@pytest.mark.full
@pytest.mark.parametrize("own_weights", [False, True])
def test_the_users_models_are_left_as_they_were(own_weights):
    first, second = variant().half().train(), trained(Variant(), 1).half().eval()
    first.blocks[0].register_forward_hook(lambda *_: None)
    second.readout.requires_grad_(False)

    def condition():
        modules = [module for model in (first, second) for module in model.modules()]
        parameters = [parameter for model in (first, second) for parameter in model.parameters()]
        return (
            [bits(model.state_dict()) for model in (first, second)],
            [(module.training, len(module._forward_hooks)) for module in modules],
            [(parameter.data_ptr(), parameter.requires_grad, parameter.grad) for parameter in parameters],
            torch.get_rng_state().tolist(),
        )

    before = condition()
    vitspec.assert_equivalent(first, second, own_weights=own_weights)
    assert condition() == before
