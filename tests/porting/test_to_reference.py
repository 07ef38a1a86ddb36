import pytest
import torch
from port_helpers import VARIANT, bits, error, images, trained, variant

import vitspec
from tests.models.catalogue import SAME_ARCHITECTURE, VARIANTS


@pytest.mark.parametrize("name", ["many_at_once", "offset_gain", "attention_pool", "distillation", "relative_bias"])
def test_it_computes_what_the_model_does(name):
    model = variant(**VARIANTS[name]).double()
    reference = vitspec.to_reference(model)
    assert isinstance(reference, vitspec.ViT)
    assert not reference.training
    assert error(reference(images()), model(images())) < 1e-9


def test_it_checks_shapes():
    with pytest.raises(vitspec.ShapeError):
        vitspec.to_reference(variant())(images((3, 8, 8), torch.float32))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_it_has_the_models_precision_and_weights_of_its_own(dtype):
    model = trained(SAME_ARCHITECTURE["torch_encoder"]()).to(dtype)
    before, reference = bits(model.state_dict()), vitspec.to_reference(model)
    assert {parameter.dtype for parameter in reference.parameters()} == {dtype}
    for parameter in reference.parameters():
        parameter.data.zero_()
    assert bits(model.state_dict()) == before


def test_a_fixed_table_stays_fixed():
    reference = vitspec.to_reference(variant(positions="sincos_1d"))
    assert [name for name, one in reference.named_parameters() if not one.requires_grad] == ["token_embed.positions"]


def test_from_a_name_and_a_checkpoint(tmp_path):
    model = variant(depth=3)
    torch.save({"model": model.state_dict()}, tmp_path / "weights.pth")
    reference = vitspec.to_reference(
        VARIANT, weights=tmp_path / "weights.pth", arguments={"depth": 3}, dtype=torch.float64
    )
    assert error(reference(images()), model.double()(images())) < 1e-9


def test_a_deviation_needs_a_waiver():
    model = variant(fault="scale_by_width").double()
    with pytest.raises(vitspec.VitspecError, match='waive={"scaling.attention"'):
        vitspec.to_reference(model)
    reference = vitspec.to_reference(model, waive={"scaling.attention": "trained so"})
    assert error(reference(images()), model(images())) < 1e-9


@pytest.mark.parametrize(
    ("fault", "message"), [("split_without_transpose", "not recovered"), ("no_grad_path_scales_twice", "differs from")]
)
def test_an_unverified_model_is_refused(fault, message):
    with pytest.raises(vitspec.VitspecError, match=message):
        vitspec.to_reference(variant(fault=fault))
