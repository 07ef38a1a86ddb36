"""Re-attention, gated value residuals, shifted patches, a hidden diagonal and soft splits, beside broken twins."""

import inspect
from importlib import import_module

import pytest

# The variant, and an edit that leaves it neither the variant nor the plain ViT.
MODELS = {
    "deepvit": ("re-attention", "attn = self.reattn_norm(attn)", "attn = self.reattn_norm(attn).tanh()"),
    "simple_vit_with_value_residual": ("gated value residuals", "(1. - mix)", "(1. + mix)"),
    "vit_for_small_dataset": ("5 shifted copies of each patch", "F.pad(x, shift)", "F.pad(x, shift, value=1)"),
}


@pytest.mark.parametrize("name", MODELS)
def test_is_a_variant(name, examine):
    result = examine(f"vit_pytorch.{name}", examples=1)
    assert result.verdict == "pass" and result.max_error <= 1e-9
    assert MODELS[name][0] in result.summary.variants
    assert ("no token attends to itself" in result.summary.variants) == (name == "vit_for_small_dataset")


@pytest.mark.parametrize("name", MODELS)
def test_another_step_in_its_place_is_not_passed(name, examine, tmp_path):
    source, (_, old, new) = inspect.getsource(import_module(f"vit_pytorch.{name}")), MODELS[name]
    assert old in source
    (path := tmp_path / "edited.py").write_text(source.replace(old, new))
    result = examine(str(path), examples=1, clauses=["equivalence.forward"])
    assert next(check.status for check in result.checks if check.id == "equivalence.forward") == "unverified"
    assert result.error is None and any(part.status != "verified" for part in result.summary.parts)


def test_soft_splits_are_a_variant_and_a_scrambled_one_fails(examine, tmp_path):
    two_splits = {"t2t_layers": ((3, 2), (3, 2))}
    result = examine("vit_pytorch.t2t", two_splits, examples=1)
    assert result.verdict == "pass" and result.max_error <= 1e-9
    assert {"tokens to tokens", "prefix tokens that join between blocks"} <= set(result.summary.variants)
    source = inspect.getsource(import_module("vit_pytorch.t2t"))
    (path := tmp_path / "edited.py").write_text(source.replace("b (h w) c -> b c h w", "b (w h) c -> b c h w"))
    assert examine(f"{path}:T2TViT", two_splits, examples=1, clauses=["shape.grid"]).cause == "shape.grid"


def test_a_mask_that_hides_more_than_the_diagonal_fails(examine, edited):
    mask = (
        "scores.masked_fill(torch.eye(x.shape[1]).bool() | torch.eye(x.shape[1]).bool().roll(1, 0), -1e9).softmax(-1)"
    )
    assert examine(edited("scores.softmax(-1)", mask), clauses=["permutation.reach"]).cause == "permutation.reach"


def test_a_stream_that_is_interpolated_is_not_said_to_lack_a_skip(judge, edited):
    check = judge(edited("x + self.down(hidden)", "x.lerp(self.down(hidden), 0.25)"), "structure.residual")
    assert check.status == "failed" and "the stream has weight 0.75" in check.message
