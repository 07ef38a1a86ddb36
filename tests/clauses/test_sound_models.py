"""Correct models pass, with their variants named; models outside the specification neither pass nor fail."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.clauses.tiers import in_both_tiers
from tests.models import outside
from tests.models.catalogue import IDIOMS, OUTSIDE, VARIANTS
from tests.models.composed_families import Family, compose_family, families
from tests.models.composer import SWEEP, Recipe, compose, recipes
from tests.models.variants import Variant

# The words that the report must have for a variant. The others are ways of writing, or of training, the plain ViT.
LISTED = {
    "no_patch_bias": "no patch bias",
    "pixel_norm": "norm before the patch projection",
    "patch_norm": "norm after the patch projection",
    "dual_patch_norm": "norm after the patch projection",
    "oblong_patches": "non-square patches",
    "no_class_token": "no class token",
    "class_token_last": "class token last",
    "distillation": "distillation token; two averaged heads",
    "registers": "4 prefix tokens (registers)",
    "registers_and_mean": "pooling: mean of patches",
    "patch_positions_only": "no positions on the prefix",
    "sincos_1d": "fixed positions",
    "sincos_2d": "fixed positions",
    "rotary_interleaved": "2-D rotary positions",
    "rotary_halves": "2-D rotary positions",
    "rotary_and_table": "2-D rotary positions",
    "relative_bias": "relative position bias",
    "relative_bias_fused": "relative position bias",
    "resize_bicubic": "registers",
    "large_eps": "eps 0.003",
    "tiny_eps": "eps 1e-12",
    "rms_norm": "RMSNorm",
    "no_affine": "norm without an affine part",
    "no_norm_bias": "norm without a bias",
    "offset_gain": "gain stored as 1+g",
    "embedding_norm": "norm before the first block",
    "qk_norm": "qk-norm",
    "qk_rms_norm": "qk-norm; RMSNorm",
    "attention_norm": "norm inside attention",
    "mlp_norm": "norm inside the MLP",
    "no_qkv_bias": "no qkv bias",
    "qv_bias": "bias on q and v only",
    "k_bias": "bias on k only",
    "wide_heads": "heads x d differs from the width",
    "no_out_projection": "no output projection",
    "one_head": "one head",
    "gelu_tanh": "tanh GELU",
    "quick_gelu": "quick GELU",
    "relu": "ReLU",
    "silu": "SiLU",
    "swiglu_packed": "SwiGLU",
    "swiglu_split": "SwiGLU",
    "geglu_packed": "GEGLU",
    "geglu_split": "GEGLU",
    "layer_scale": "LayerScale",
    "alternating_blocks": "options that differ from block to block",
    "mean_pool": "pooling: mean of patches",
    "max_pool": "pooling: max of patches",
    "attention_pool": "attention pooling",
    "class_and_mean": "token 0 joined with mean of patches",
    "norm_after_pooling": "norm after pooling",
    "mlp_head": "MLP head",
    "bare_projection": "bare projection",
    "log_probs": "log-probabilities",
    "returns_tokens": "returns tokens",
    "returns_pooled": "returns pooled features",
    "returns_both": "2 outputs",
    "patch_dropout": "train-only randomness",
    "many_at_once": "LayerScale; SwiGLU",
}
# The costly clause that bears on an argument of `Variant`.
BEARING = {
    "fused": "equivalence.paths",
    "rotary": "equivalence.precision",
    "pad": "shape.output",
    "returns": "shape.output",
    "dropout": "training.dropout",
    "attention_dropout": "training.dropout",
    "drop_path": "training.dropout",
    "patch_dropout": "training.dropout",
}
# The words of the reason, and the status of each part at a depth of 2: verified (v) or opaque (?).
MET = {
    "LinearAttentionViT": ("renormalised", "vv?v?vv"),
    "PlainCNN": ("no attention was found", "?"),
}


def statuses(result):
    return {check.id: check.status for check in result.checks}


@in_both_tiers(VARIANTS, always_all=["many_at_once", "fused_attention_dropout", "resize_bicubic"])
def test_a_variant_is_verified_and_listed(name, examine_sound):
    also = [BEARING[argument] for argument in VARIANTS[name] if argument in BEARING]
    result = examine_sound(Variant, VARIANTS[name], also=also)
    assert set(statuses(result).values()) <= {"passed", "not-applicable"}, statuses(result)
    assert result.max_error <= 1e-9
    listed = "; ".join(result.summary.variants)
    if name in LISTED:
        assert LISTED[name] in listed
    else:
        assert not listed


@in_both_tiers(IDIOMS)
def test_an_idiom_passes(name, examine_sound):
    result = examine_sound(f"tests.models.idioms.{name}", examples=4)
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


@pytest.mark.full
def test_the_reference_passes_at_twelve_distinct_sizes(examine):
    result = examine("vitspec", examples=12)
    once = {"structure.options", "training.state", "training.start"}
    assert all(check.sizes == (1 if check.id in once else 12) for check in result.checks if check.status == "passed")
    assert (result.verdict, result.summary.variants) == ("pass", ())


@in_both_tiers(OUTSIDE)
def test_another_design_is_unverified_with_its_reason(name, examine_sound):
    result = examine_sound(getattr(outside, name), {} if name == "PlainCNN" else {"depth": 2})
    forward = next(check for check in result.checks if check.id == "equivalence.forward")
    reason, parts = MET[name]
    assert (result.verdict, forward.status) == ("unverified", "unverified")
    assert reason in forward.message
    assert name == "PlainCNN" or forward.location.file.endswith("outside.py")
    assert "".join({"verified": "v", "opaque": "?"}[part.status] for part in result.summary.parts) == parts
    assert statuses(result)["scaling.attention"] == "unverified"
    assert "warned" not in statuses(result).values()


@pytest.mark.full
@settings(
    max_examples=25 * SWEEP,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@given(recipes(), st.integers(0, 1000))
def test_a_composed_model_passes(examine, recipe, seed):
    sound = examine(compose(recipe), seed=seed)
    assert sound.verdict == "pass"
    assert sound.max_error <= 1e-9


@pytest.mark.full
@settings(
    max_examples=25 * SWEEP,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@given(recipes(), families(), st.integers(0, 1000))
# In each, something else lies where the MLP of a parallel block is looked for.
@example(Recipe(), Family(block="parallel", windows="plain", bias="from_queries"), 0)
@example(Recipe(), Family(block="parallel", between="convolution"), 0)
@example(Recipe(), Family(block="parallel", head="dense"), 0)
@example(Recipe(), Family(block="parallel", between="merger", head="dense"), 0)
def test_a_composed_model_of_the_wider_families_passes(examine, recipe, family, seed):
    kind = compose_family(recipe, family)
    sound = examine(kind, examples=1, seed=seed, input_shape=kind.input_shape)
    assert set(statuses(sound).values()) <= {"passed", "not-applicable"}, statuses(sound)
    assert sound.max_error <= 1e-9


def test_an_instance_is_left_as_it_was(examine):
    model = Variant(dropout=0.25).to(torch.bfloat16).train()
    model.blocks[0].eval()
    next(model.parameters()).requires_grad_(False)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))

    def state():
        tensors = []
        for weight in model.parameters():
            tensors.append((weight.data_ptr(), weight.dtype, weight.requires_grad, weight.grad, weight.tolist()))
        return tensors, [module.training for module in model.modules()], torch.get_rng_state().tolist()

    before = state()
    result = examine(model)
    assert result.verdict == "pass"
    assert state() == before
    calls.clear()
    model(torch.zeros(result.summary.stages[0].shape, dtype=torch.bfloat16))
    assert calls == [1]
