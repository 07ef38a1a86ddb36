"""`diff` on each side's own weights: exact rewrites, slips in them, half precision, and models that are not read."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from port_helpers import error, images, side, trained
from torch import nn

import vitspec
from tests.models import rewritable as rw
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.settings import Settings
from vitspec.port_results import Effect
from vitspec.porting.comparison import compare, compare_sides
from vitspec.porting.messages import Request
from vitspec.reporting.ports import comparison_text
from vitspec.reporting.terminal import render

BARE = {"affine": False, "gains": False, "scale": 1.0, "biases": "q", "scales_pixels": False}
ALL_FOLDS = (rw.norms, rw.value_biases, rw.gains, rw.scale_into("q"), rw.pixels)


def rewritten(options, *folds, like=None):
    state = dict(trained(rw.Net(**like or {})).state_dict())
    for fold in folds:
        fold(state)
    model = rw.Net(**(like or {}) | options).eval()
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    return model


@cache
def recovered(label, **options):
    return side(rw.Net(**options), label)


def holding(model, label, **options):
    """The architecture is recovered once for any weights."""
    return replace(recovered(label, **options), weights=dict(model.state_dict()))


def compared(options, *folds, like=None, tolerance=None):
    like = like or {}
    a = holding(rewritten({}, like=like), "A", **like)
    return compare_sides(
        a, holding(rewritten(options, *folds, like=like), "B", **like | options), True, tolerance=tolerance
    )


def as_built(a, b, tolerance=None):
    settings = Settings(input_shape=(3, 16, 16))
    return compare(Request(a, settings), Request(b, settings), "own", tolerance=tolerance)


def edit(key, change):
    return lambda state: state.update({key: change(state[key], state)})


def to_half(dtype):
    return lambda state: state.update({key: tensor.to(dtype).float() for key, tensor in state.items()})


def rewrites(comparison):
    return {one.what for one in comparison.differences if one.effect is Effect.REWRITE}


@pytest.mark.parametrize(
    ("options", "folds", "listed"),
    [
        ({"affine": False}, [rw.norms], {"norm gain", "norm bias"}),
        ({}, [rw.norms], set()),
        ({}, [rw.patch_bias], set()),
        ({"scale": 1.0}, [rw.scale_into("k")], {"attention scale"}),
        ({"scale": 1.0}, [rw.scale_into("qk")], {"attention scale"}),
        (BARE, ALL_FOLDS, {"norm gain", "norm bias", "LayerScale", "attention scale", "value bias", "pixel scaling"}),
        (BARE | {"padding": 7}, ALL_FOLDS, None),
        (BARE | {"last_queries": 1}, ALL_FOLDS, None),
    ],
)
def test_an_exact_rewrite_is_equivalent_and_is_listed(options, folds, listed):
    comparison = compared(options, *folds)
    assert (comparison.verdict, comparison.diverges, comparison.parts) == ("equivalent", None, ())
    assert 0 < comparison.output_error < 1e-6
    assert listed is None or rewrites(comparison) == listed
    assert [note for note in comparison.notes if "to no effect" not in note] == []


@pytest.mark.full
@pytest.mark.parametrize(("like", "queries"), [({"prefix": 3}, 1), ({"prefix": 2}, 2), ({"has_table": True}, 1)])
def test_a_last_block_that_computes_only_what_is_read(like, queries):
    assert compared({"last_queries": queries}, like=like).equivalent
    vitspec.assert_conforms(rw.Net(last_queries=queries, **like), examples=1, input_shape=(3, 16, 16))


@pytest.mark.full
def test_a_rewrite_across_parts_is_equivalent_from_either_side():
    options = {"affine": False, "gains": False, "rms": True}
    plain = holding(rewritten({}), "A")
    centred = holding(rewritten(options, rw.norms, rw.gains, rw.centring), "B", **options)
    for comparison in (compare_sides(plain, centred, True), compare_sides(centred, plain, True)):
        assert comparison.equivalent and "kind of norm" in rewrites(comparison)
    assert compared(options, rw.norms, rw.gains).diverges.name == "blocks.0.attn.maps"


@pytest.mark.full
@pytest.mark.parametrize(
    ("key", "change", "part", "problem"),
    [
        ("blocks.1.k.weight", lambda w, _: w.T, "blocks.1.attn", "as a fold of the block 1 attention norm weight"),
        ("blocks.2.up.bias", lambda w, _: w * 1.001, "blocks.2.mlp", "as a fold of the block 2 MLP norm bias"),
        ("blocks.0.down.weight", lambda w, s: w / s["blocks.0.gains"][1, :, None], "blocks.0.mlp", "LayerScale"),
        ("blocks.1.out.bias", lambda w, _: w + 0.01, "blocks.1.attn", "value bias"),
        ("cut.bias", lambda w, _: w.flip(0), "patch_embed", "as a fold of"),
        ("places", lambda w, _: w.roll(1, 1), "token_embed", "in another order"),
        ("head.bias", lambda w, _: w * 0, "readouts.0", "as a fold of"),
    ],
)
def test_a_slip_among_folds_is_placed_and_its_tensor_named(key, change, part, problem):
    comparison = compared(BARE, *ALL_FOLDS, edit(key, change))
    (found,) = comparison.parts
    (tensor,) = found.mismatches
    assert (comparison.verdict, found.place.part, tensor.in_b) == ("not equivalent", part, (key,))
    assert problem in tensor.problem


def test_a_fold_that_was_left_out():
    state = trained(rw.Net()).state_dict()
    comparison = compared({"affine": False}, rw.norms, edit("blocks.1.v.weight", lambda *_: state["blocks.1.v.weight"]))
    assert [(one.in_b, "with no fold of" in one.problem) for one in comparison.mismatches] == [
        (("blocks.1.v.weight",), True)
    ]


def test_consequences_are_folded_and_a_second_slip_is_not():
    slips = (edit(key, lambda w, _: w.flip(0)) for key in ("blocks.0.up.bias", "blocks.2.out.bias"))
    comparison = compared(BARE, *ALL_FOLDS, *slips)
    assert [part.stage for part in comparison.parts] == ["blocks.0.output", "blocks.2.attended"]
    assert comparison.consequences == ("blocks.1.attended", "blocks.1.output", "blocks.2.output", "outputs.0")
    text = render(comparison_text(comparison))
    assert "4 stages up to `outputs.0` differ only as a consequence" in text and "\nblocks.1 " not in text


def test_no_more_than_the_rounding_of_float32_is_forgiven():
    assert compared({}, edit("blocks.1.up.weight", lambda w, _: w.nextafter(w + 1))).equivalent
    nudge = torch.zeros(40, rw.WIDTH).index_fill(0, torch.tensor(3), 1) * torch.eye(40, rw.WIDTH) * 1e-5
    assert compared({}, edit("blocks.1.up.weight", lambda w, _: w + nudge)).diverges.name == "blocks.1.output"
    folded = compared(BARE, *ALL_FOLDS, edit("blocks.1.down.weight", lambda w, _: w * (1 + 2e-5)))
    assert (folded.output_error < 1e-5, folded.diverges.name) == (True, "blocks.1.output")


def test_another_eps_is_not_equivalent_and_hides_no_slip():
    options = {"affine": False, "eps": 9e-7}
    comparison = compared(options, rw.norms)
    assert (comparison.output_error < 1e-6, comparison.equivalent, comparison.parts) == (True, False, ())
    assert [one.what for one in comparison.decisive] == ["norm eps"]
    slipped = compared(options, rw.norms, edit("blocks.2.up.bias", lambda w, _: -w))
    assert [part.place.part for part in slipped.parts] == ["blocks.2.mlp"]


@pytest.mark.full
@pytest.mark.parametrize("gain", [1e-7, 0])
def test_a_faint_branch_hides_no_difference_of_architecture(gain):
    a, b = (rewritten({}, edit("blocks.1.gains", lambda w, _: w * gain)) for _ in range(2))
    b.blocks[1].activation = nn.ReLU()
    comparison = compare_sides(holding(a, "A"), side(b, "B"), True)
    assert (comparison.output_error < 1e-7, comparison.diverges.name) == (True, "blocks.1.output")
    assert not comparison.equivalent


def test_a_zero_head_hides_no_slip():
    zero = edit("head.weight", lambda w, _: w * 0)
    a, b = rewritten({}, zero), rewritten({}, zero, edit("blocks.0.q.weight", lambda w, _: w.T))
    comparison = compare_sides(holding(a, "A"), holding(b, "B"), True)
    assert (comparison.output_error, comparison.equivalent) == (0, False)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_explained_and_a_tolerance_decides(dtype):
    folds, name = (*ALL_FOLDS, to_half(dtype)), str(dtype).removeprefix("torch.")
    strict = compared(BARE, *folds)
    assert (strict.equivalent, strict.explained_by, strict.parts) == (False, name, ())
    assert f"to {name} explains the error. To accept it, add --tolerance 0." in render(comparison_text(strict))
    loose = compared(BARE, *folds, tolerance=2 * strict.output_error)
    assert (loose.equivalent, loose.diverges, "LayerScale" in rewrites(loose)) == (True, None, True)
    assert not compared(BARE, *folds, tolerance=strict.output_error / 2).equivalent

    slipped = compared(BARE, *ALL_FOLDS, edit("blocks.2.k.weight", lambda w, _: w.T), to_half(dtype))
    assert (slipped.explained_by, [one.in_b for one in slipped.mismatches]) == (None, [("blocks.2.k.weight",)])
    assert slipped.diverges.name.startswith("blocks.2.")


def test_under_a_tolerance_a_difference_is_listed_and_does_not_decide():
    comparison = compared({"eps": 1e-5}, tolerance=1e-3)
    assert (comparison.equivalent, [one.what for one in comparison.differences]) == (True, ["norm eps"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ({"last_queries": 1, "last_keys": 1}, "blocks.2.attended"),
        ({"padding": 7, "masked_blocks": 1}, "blocks.1.attended"),
    ],
)
def test_a_slip_in_the_code_of_a_rewrite_is_placed(options, stage):
    a, b = rewritten({}), rewritten(BARE | options, *ALL_FOLDS)
    for comparison in (as_built(a, b), as_built(b, a)):
        assert (comparison.verdict, comparison.diverges.name) == ("not equivalent", stage)


def without_the_half(**options):
    halved = (edit(f"{block}.down.weight", lambda w, _: w / 2) for block in rw.blocks())
    model = rewritten(BARE | options, *ALL_FOLDS, *halved)
    for block in model.blocks:
        block.activation = rw.Doubled()
    return model


@pytest.mark.full
def test_a_rewrite_of_unknown_design_is_proved_against_the_parts_of_the_other_side():
    a, b = rewritten({}), without_the_half()
    for comparison in (as_built(a, b), as_built(b, a)):
        assert comparison.verdict == "equivalent"
    b.blocks[1].before_mlp.eps = 9e-7
    other_eps = as_built(a, b)
    assert (other_eps.output_error < 1e-6, other_eps.verdict) == (True, "not equivalent")
    clamped = without_the_half()
    clamped.blocks[2].register_forward_pre_hook(lambda _, inputs: (inputs[0].clamp(-500, 500), *inputs[1:]))
    assert as_built(a, clamped).verdict == "unverified"


@pytest.mark.full
def test_a_rewrite_that_is_not_read_is_proved_against_the_parts_of_the_other_side():
    a, b = rewritten({}), rewritten(BARE, *ALL_FOLDS)
    b.blocks[2].register_forward_pre_hook(lambda _, x: (x[0] @ torch.eye(x[0].shape[-1]).to(x[0]), *x[1:]))
    for comparison in (as_built(a, b), as_built(b, a)):
        assert (comparison.verdict, "was not read whole" in comparison.notes[-1]) == ("equivalent", True)
    b.blocks[1].before_mlp.eps = 9e-7
    other_eps = as_built(a, b)
    assert (other_eps.output_error < 1e-6, other_eps.verdict) == (True, "unverified")
    assert "at `blocks.1.output`" in other_eps.unread[-1]


@pytest.mark.full
def test_a_norm_that_no_small_stream_reaches_leaves_it_unverified():
    a, b = rewritten({}), without_the_half()
    for model, eps in ((a, 1e-12), (b, 1e-9)):
        model.blocks[1].down = nn.Sequential(nn.LayerNorm(40, eps, elementwise_affine=False), model.blocks[1].down)
    b.blocks[1].down[1].weight.data *= 2
    comparison = as_built(a, b)
    assert (comparison.verdict, "`blocks.1.mlp` was not matched" in comparison.unread[-1]) == ("unverified", True)


@pytest.mark.full
def test_models_with_an_unknown_part_get_the_number_and_no_proof():
    like = {"smooths": True}
    a, b = rewritten({}, like=like), rewritten({"affine": False}, rw.norms, like=like)
    with pytest.raises(AssertionError, match=r"(?s)cannot be shown.*add --tolerance 1e-05.*Output error +\d"):
        vitspec.assert_equivalent(a, b, own_weights=True, input_shape=(3, 16, 16))
    slipped = as_built(a, rewritten({"affine": False}, rw.norms, edit("blocks.1.up.bias", lambda w, _: -w), like=like))
    assert (slipped.diverges.name, [one.in_b for one in slipped.mismatches]) == (
        "blocks.1.output",
        [("blocks.1.up.bias",)],
    )
    assert as_built(a, rewritten({}, to_half(torch.float16), like=like)).explained_by == "float16"


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_run_as_it_can_be():
    model = rewritten({})
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    comparison = as_built(model, quantised)
    direct = error(quantised(images(dtype=torch.float32)), model(images(dtype=torch.float32)))
    assert (comparison.verdict, comparison.precision) == ("not equivalent", "float32")
    assert direct / 5 < comparison.output_error < direct * 5
    vitspec.assert_equivalent(model, quantised, own_weights=True, tolerance=0.1, input_shape=(3, 16, 16))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_the_checkpoint_of_a_quantised_model_is_what_runs(tmp_path):
    model = rewritten({})
    torch.save(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}).state_dict(), tmp_path / "int8.pt")
    (tmp_path / "served.py").write_text(
        "import torch\nfrom tests.models.rewritable import Net\n"
        "def build():\n    return torch.ao.quantization.quantize_dynamic(Net(), {torch.nn.Linear})\n"
    )
    settings = Settings(input_shape=(3, 16, 16), in_process=True)
    served = Request(f"{tmp_path / 'served.py'}:build", settings, Checkpoint(tmp_path / "int8.pt"))
    assert compare(Request(model, settings), served, "own", tolerance=0.1).equivalent


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf"), "1e-2"])
def test_a_tolerance_that_is_no_bound_is_refused(tolerance):
    with pytest.raises(vitspec.VitspecError, match="The tolerance must be"):
        vitspec.assert_equivalent(rw.Net(), rw.Net(), tolerance=tolerance)
