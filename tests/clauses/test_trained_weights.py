"""The clauses that run on a checkpoint."""

import pytest
import torch

import vitspec
from tests.models.variants import Variant
from vitspec.catalogue import CLAUSES
from vitspec.tracing.weights import ModelContents

WEIGHTS = [clause for clause in CLAUSES if clause.startswith("weights.")]
STATE = {key: tensor.float() for key, tensor in ModelContents(Variant(depth=3)).draw(1).items()}
NAN, WEIGHT = torch.tensor(torch.nan), "blocks.1.attention.v.weight"


@pytest.fixture
def checks(examine, tmp_path):
    def run(content, **settings):
        torch.save(content, path := tmp_path / "a.pt")
        result = examine(Variant, {"depth": 3}, 1, WEIGHTS, weights=str(path), **settings)
        return result.error or {check.id.removeprefix("weights."): check for check in result.checks[-3:]}

    return run


def statuses(checks):
    return [check.status for check in checks.values()]


def test_sound_weights_pass(checks):
    assert statuses(checks(STATE)) == ["passed"] * 3


def test_without_a_checkpoint_they_do_not_apply_and_their_waivers_are_not_stale(examine):
    result = examine(Variant, examples=1, clauses=WEIGHTS, strict=True, waivers={"weights.range": "bfloat16 only"})
    assert [(check.status, check.waiver) for check in result.checks[-3:]] == [("not-applicable", None)] * 3


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_tensor_that_is_not_finite_is_named_with_its_line(checks, value):
    found = checks(STATE | {WEIGHT: STATE[WEIGHT].index_fill(0, torch.tensor(2), value)})
    assert statuses(found) == ["failed", "unverified", "passed"]
    assert f"`{WEIGHT}` holds NaN or infinity" in found["finite"].message
    assert "self.v" in found["finite"].location.source


def test_finite_weights_whose_output_is_not(checks):
    found = checks(STATE | {key: STATE[key] * 1e30 for key in (WEIGHT, "blocks.1.attention.out.weight")})
    assert "the output has NaN or infinite values" in found["finite"].message


def test_an_activation_that_overflows_float16_warns(checks):
    found = checks(STATE | {key: STATE[key] * 1e3 for key in (WEIGHT, "blocks.1.attention.out.weight")})
    assert statuses(found) == ["passed", "warned", "passed"]
    assert "In float32 this line reaches" in found["range"].message and "self.out(" in found["range"].location.source


def test_a_block_that_is_a_copy_of_another_warns(checks):
    found = checks({key: STATE[key.replace("blocks.2.", "blocks.0.")] for key in STATE})
    assert statuses(found) == ["passed", "passed", "warned"]
    assert "`blocks.2` and `blocks.0` hold identical weights" in found["distinct"].message


def test_the_key_chooses_the_set_that_is_checked(checks):
    content = {"model": STATE, "ema": STATE | {WEIGHT: STATE[WEIGHT] * NAN}}
    assert (checks(content)["finite"].status, checks(content, weights_key="ema")["finite"].status) == (
        "passed",
        "failed",
    )


def test_a_checkpoint_of_another_model_is_an_error(checks):
    assert "it lacks blocks.2" in checks(Variant(depth=2).state_dict())


@pytest.mark.full
def test_from_python(tmp_path):
    torch.save(STATE | {WEIGHT: STATE[WEIGHT] * NAN}, tmp_path / "a.pt")
    with pytest.raises(AssertionError, match=f"(?s)FAIL weights.finite.*{WEIGHT}"):
        vitspec.assert_conforms(Variant(depth=3), examples=1, weights=tmp_path / "a.pt")
    with pytest.raises(vitspec.VitspecError, match="There is no checkpoint"):
        vitspec.assert_conforms(Variant(), weights=tmp_path / "b.pt")
