"""What `convert` does where the two models do not hold the same tensors, and what it says about it."""

import pytest
import torch
from port_helpers import error, images, ported, side, variant
from torch import nn

from tests.models.catalogue import VARIANTS
from tests.models.variants import Variant
from vitspec.errors import VitspecError
from vitspec.port_results import Effect, Refusal
from vitspec.porting.conversion import port, verify


def agree(source, target):
    return error(target.double().eval()(images()), source.double()(images()))


@pytest.mark.parametrize(
    ("first", "second", "note", "within"),
    [
        ({"qkv_bias": ""}, {}, "zeros in B: blocks.0-1.attention.q.bias, blocks.0-1.attention.k.bias", 1e-9),
        ({"norm_affine": "none"}, {}, "ones in B: blocks.0-1.norm1.gain, blocks.0-1.norm2.gain, readout.norm", 1e-9),
        ({}, {"layer_scale": True}, "ones in B: blocks.0-1.gamma1, blocks.0-1.gamma2.", 1e-9),
        ({}, {"qkv_bias": "qv"}, "softmax cancels, so they are dropped: blocks.0-1.attention.k.bias.", 1e-9),
        ({"prefix_positions": False}, {}, "rows are zeros in: embedding.positions.table.", 1e-9),
        ({}, {"positions": "sincos_1d"}, "now hold A's values: embedding.positions.table.", 1e-9),
        # These two round a sum to float32.
        ({}, {"prefix_positions": False}, "folded together, in: embedding.class_token.", 1e-6),
        ({"norm_affine": "gain"}, {"norm_affine": "offset_gain"}, "1+g, so they are written less 1: blocks", 1e-6),
    ],
)
def test_what_is_not_copied_is_told(first, second, note, within):
    source, target = variant(**first), Variant(**second)
    assert note in "\n".join(ported(source, target).notes)
    assert agree(source, target) < within


def test_a_plain_copy_needs_no_notes():
    assert ported(variant(), Variant(fused=True)).notes == ()


def test_a_class_token_that_b_lacks_goes_into_its_position():
    source, target = variant(), Variant()
    del target.embedding.class_token
    target.embedding.class_token = torch.zeros(1, 1, 24)
    assert "folded together" in ported(source, target).notes[0]
    assert agree(source, target) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize("options", [{"interpolate": "bicubic"}, {"image_size": 24}])
def test_positions_that_a_resamples(options):
    source, target, large = variant(interpolate="bicubic"), Variant(**options), images((3, 24, 24))
    notes = "\n".join(ported(source, target, (3, 24, 24)).notes)
    assert ("B gets the result for images of this size: embedding.positions.table" in notes) == (
        "image_size" in options
    )
    assert error(target.double().eval()(large), source.double()(large)) < 1e-6


def test_a_fold_is_not_rounded_to_half_precision():
    result = port(side(variant().half()), side(Variant(prefix_positions=False), "B"))
    wide = [key for key, tensor in result.state.items() if tensor.dtype != torch.float16]
    assert wide == ["embedding.class_token"]
    assert verify(result, result.state)[0] < 1e-6


def test_biases_that_are_all_zero_may_be_dropped():
    source, target = variant(), Variant(patch_bias=False)
    nn.init.zeros_(source.embedding.patches.project.bias)
    assert ported(source, target).notes[0].endswith("dropped: embedding.patches.project.bias.")
    assert agree(source, target) < 1e-9


def test_tensors_without_a_role_are_named_on_both_sides():
    source, target = variant(), Variant()
    source.decoder = nn.Linear(2, 2, bias=False)
    target.mask_token = nn.Parameter(torch.full((24,), 7.0))
    kept, left = ported(source, target).notes
    assert kept.endswith("as B's constructor left them: mask_token.")
    assert left.endswith("left behind: decoder.weight.")
    assert (target.mask_token == 7).all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"returns": "tokens"}, {"returns": "pooled"}),
        ({"returns": "pooled"}, {"returns": "tokens"}),
        ({}, {"returns": "log_probs"}),
    ],
)
def test_a_last_step_without_weights_is_no_obstacle(first, second):
    result = port(side(variant(**first)), side(Variant(**second), "B"))
    assert [one.effect for one in result.differences] == [Effect.OUTPUT]
    assert verify(result, result.state)[0] < 1e-9


@pytest.mark.parametrize("options", [{"norm_eps": 1e-3}, {"activation": "quick_gelu"}])
def test_a_shift_explains_the_whole_error(options):
    result = port(side(variant()), side(Variant(**options), "B"))
    assert [one.effect for one in result.differences] == [Effect.SHIFT]
    as_it_stands, once_matched, _ = verify(result, result.state)
    assert once_matched < 1e-12 < 1e-4 < as_it_stands


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({}, {"qkv_bias": ""}, "no place for: blocks.0-1.attention.q.bias, blocks.0-1.attention.v.bias"),
        ({"layer_scale": True}, {}, "LayerScale: present in A, absent in B"),
        ({"qk_norm": True}, {"qk_norm": True, "qkv_bias": "qv"}, "no place for: blocks.0-1.attention.k.bias"),
        ({}, {"num_heads": 2}, "heads: 3 in A, 2 in B"),
        ({}, {"depth": 3}, "depth: 2 in A, 3 in B"),
        ({}, {"num_classes": 7}, "number of outputs: 5 in A, 7 in B"),
        ({}, {"activation": "relu"}, "activation: gelu in A, relu in B"),
        ({}, {"pooling": "mean"}, "pooling: token 0 in A, mean of patches in B"),
        ({}, {"returns": "pooled"}, "readout: (LayerNorm, token 0, linear to 5) in A, (LayerNorm, token 0) in B"),
        ({}, {"fault": "scale_by_width"}, "attention scale"),
        ({}, {"fault": "blocks_shared"}, "B cannot take A's values for: block 0"),
        ({}, {"fault": "class_token_unregistered", "prefix_positions": False}, "class and other prefix tokens"),
        ({}, VARIANTS["relative_bias"], "B cannot take A's values for: position table"),
    ],
)
def test_refusals_name_the_obstacle(first, second, named):
    with pytest.raises(Refusal) as refusal:
        port(side(variant(**first)), side(Variant(**second), "B"))
    assert named in str(refusal.value)


def test_verification_catches_a_wrong_file():
    result = port(side(variant()), side(Variant(), "B"))
    key = "blocks.1.attention.q.weight"
    with pytest.raises(VitspecError, match="outputs that are off by"):
        verify(result, result.state | {key: result.state[key].T})


def test_verification_runs_the_model_itself():
    result = port(side(variant()), side(Variant(fault="no_grad_path_scales_twice"), "B"))
    with pytest.raises(VitspecError, match="another path under no_grad"):
        verify(result, result.state)
