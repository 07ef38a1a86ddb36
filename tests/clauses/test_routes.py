"""Faults and sound code on the routes that float64, gradients and a batch do not take."""

import pytest
import torch
import torch.nn.functional as F

import vitspec
from tests.clauses.conftest import narrowed

PATHS = "equivalence.paths"
SCORES = "        scores = q @ k.mT\n"
HALF = "q.dtype in (torch.float16, torch.bfloat16)"
SDPA = "F.scaled_dot_product_attention"
ANY_SIZE = (
    "x = x + self.table",
    "x = x + F.interpolate(self.table.T[None], x.shape[1], mode='linear')[0].T",
)
DROPOUT = ("weights = scores.softmax(-1)", "weights = F.dropout(scores.softmax(-1), 0.25, self.training)")


def kernel(condition, call):
    """The edit that takes another attention under a condition."""
    return SCORES, f"        if {condition}:\n            return self.out({call}.transpose(1, 2).flatten(2))\n{SCORES}"


# The words that must name the condition, a part of the line to show, and the edit.
FAULTS = {
    "half": ("In bfloat16, the output", "scale=1.0", kernel(HALF, f"{SDPA}(q, k, v, scale=1.0)")),
    "float16 alone": ("In float16, the", "is_causal", kernel("q.dtype == torch.float16", f"{SDPA}(q, k, v, is_causal=True)")),
    "all but float64": ("In float32, the", "is_causal", kernel("q.dtype != torch.float64", f"{SDPA}(q, k, v, is_causal=True)")),
    "autocast": ("Under bfloat16 autocast, the", "k, q", kernel("torch.is_autocast_enabled('cpu')", f"{SDPA}(k, q, v)")),
    "inference": ("Under inference_mode, the", "q / 2", kernel("torch.is_inference_mode_enabled()", f"{SDPA}(q / 2, k, v)")),
    "one image served": ("Under no_grad, on one image, the", "v, k", kernel("len(q) == 1 and not torch.is_grad_enabled()", f"{SDPA}(q, v, k)")),
    "training in float32": ("In float32, in train mode, with", "scale=0.1", kernel("self.training and q.dtype == torch.float32", f"{SDPA}(q, k, v, scale=0.1)")),
    "a scale below rounding": ("In bfloat16, the", "1.0001", kernel(HALF, f"{SDPA}(q * 1.0001, k, v)")),
    "a constant on one line": ("In bfloat16, the", "0.3 if", ("self.size**-0.5", f"(0.3 if {HALF} else self.size**-0.5)")),
    "a long sequence": ("images, the output", "scale=1.0", (*kernel(f"{HALF} and q.shape[2] > 256", f"{SDPA}(q, k, v, scale=1.0)"),)),
    "another size": ("images, the output", "x * 1.1", ("x = x + self.table", f"x = x * 1.1 if len(self.table) != x.shape[1] < 99 and not torch.is_grad_enabled() else x\n        {ANY_SIZE[1]}")),
    "dropout in eval": ("dropout stays on", "dropout_p", kernel(HALF, f"{SDPA}(q, k, v, dropout_p=0.1)")),
    "dropout lost": ("drops nothing, and otherwise 0.25 of", SDPA, (*kernel(HALF, f"{SDPA}(q, k, v)"), *DROPOUT)),
    "a crash": ("crashes in bfloat16", "q[0]", kernel(HALF, f"{SDPA}(q[0], k[0], v[0])[:, :2]")),
    "a detach": ("In bfloat16, `token` gets no gradient", "x.detach()", ("x = x + self.table", "x = (x.detach() if x.dtype == torch.bfloat16 else x) + self.table")),
    "a cast that is no copy": ("In float32, under no_grad, the", "mul_", ("x = x + self.mixer(self.first(x))", "h = x.float()\n        h = h * 2 if torch.is_grad_enabled() else h.mul_(2)\n        x = x + self.mixer(self.first(h.to(x)))")),
    "a weight overwritten": ("changes `table` in place", "add_", ("x = x + self.table", "x = x + self.table if torch.is_grad_enabled() else self.table.expand_as(x).contiguous().add_(x)")),
    "a clamp in training": ("In train mode, it clamps", "hardtanh", ("weights = scores.softmax(-1)", "if self.training:\n            scores = F.hardtanh(scores, -40, 40)\n        weights = scores.softmax(-1)")),
    "a clamp lost": ("does not clamp", SDPA, (*kernel(HALF, f"{SDPA}(q, k, v)"), "scores.softmax(-1)", "scores.clamp(-50, 50).softmax(-1)")),
}  # fmt: skip
SOUND = {
    "fused in half": kernel(HALF, f"{SDPA}(q, k, v)"),
    "fused when served": kernel("torch.is_inference_mode_enabled()", f"{SDPA}(q * self.size**-0.5, k, v, scale=1.0)"),
    "fused with its dropout": (*kernel(HALF, f"{SDPA}(q, k, v, dropout_p=0.25 * self.training)"), *DROPOUT),
    "a rounded scale": kernel(HALF, f"{SDPA}(q * torch.tensor(self.size**-0.5, dtype=q.dtype), k, v, scale=1.0)"),
    "a scale that Python reads": ("self.size**-0.5", "torch.tensor(self.size, dtype=q.dtype).rsqrt().item()"),
    "a guard in float16": ("return x + self.down(hidden)", "x = x + self.down(hidden)\n        return x.clamp(-64504, 64504) if x.dtype == torch.float16 else x"),
    "an eps by dtype": ("self.second(x)", "F.layer_norm(x, x.shape[-1:], self.second.weight, self.second.bias, 1e-5 if x.dtype == torch.float32 else 1e-3)"),
    "einsum under autocast": ("mixed = weights @ v", "mixed = torch.einsum('bhqk,bhkd->bhqd', weights.float(), v) if torch.is_autocast_enabled('cpu') else weights @ v"),
    "bfloat16 joined under float16 autocast": ("x = x + self.table", "x = x + self.table * torch.stack([torch.ones(1, dtype=torch.bfloat16)]).to(x)"),
    "a mask by finfo": ("weights = scores.softmax(-1)", "weights = scores.masked_fill(torch.zeros_like(scores, dtype=torch.bool), torch.finfo(q.dtype).min).softmax(-1)"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_another_route_is_found_with_its_condition_and_line(name, judge, edited, route):
    words, source, edit = FAULTS[name]
    check = judge(edited(*edit), PATHS)
    assert check.status == "failed" and words in check.message, check.message
    assert source in check.location.source


@pytest.mark.parametrize("name", SOUND)
def test_another_route_to_the_same_result_passes(name, judge, edited, route):
    check = judge(edited(*SOUND[name]), PATHS)
    assert check.status == "passed", check.message


def test_only_routes_that_differ_are_computed_again(judge, edited):
    assert "it takes the proved route. " in judge(edited(), PATHS).message
    with_a_constant = edited("self.size**-0.5", "q.new_tensor(self.size**-0.5)")
    assert "it takes the proved route. " in judge(with_a_constant, PATHS).message
    assert "or 2 other routes" in judge(edited(*SOUND["fused in half"]), PATHS).message  # on a batch, and on one image


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_a_model_that_masks_at_random_keeps_the_same_patches_on_each_route_of_a_long_sequence(
    factor, status, judge, edited
):
    other = f"x = self.embed(images).flatten(2).mT\n        if x.dtype != torch.float64 and x.shape[1] > 256:\n            x = x * {factor}"
    model = edited("x = self.embed(images).flatten(2).mT", other, model="families/autoencoder")
    assert judge(model, PATHS).status == status


def test_a_kernel_that_is_chosen_by_the_size_of_a_head_is_found(judge, edited):
    model = edited(*kernel(f"{HALF} and self.size > 8", f"{SDPA}(q, k, v, scale=1.0)"))
    assert judge(model, PATHS, examples=6).status == "failed"


def test_a_fast_path_of_torch_that_leaves_an_override_out_is_found(judge, edited):
    layer = (
        "class Own(nn.TransformerEncoderLayer):\n    def _ff_block(self, x):\n"
        "        return self.linear2(F.silu(self.linear1(x)))\n\n\nclass Net("
    )
    options = "dim, heads, 2 * dim, 0.0, batch_first=True, norm_first=True"
    check = judge(edited("class Net(", layer, "Layer(dim, heads) for", f"Own({options}) for"), PATHS)
    assert check.status == "failed" and "nder no_grad" in check.message


def test_a_crash_where_two_dtypes_meet_only_warns(examine, edited):
    model = edited(
        "x = x + self.table", "x = (x + self.table) * torch.ones(1, 1, 1) if self.training else x + self.table"
    )
    clauses = (PATHS, "equivalence.precision")
    paths, precision = narrowed(examine(model, examples=1, clauses=clauses), clauses).checks
    assert (paths.status, precision.status) == ("passed", "warned") and "in train mode" in precision.message


@torch.library.custom_op("vitspec_tests::flash", mutates_args=())
def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, causal: bool) -> torch.Tensor:
    """Like a GPU's kernel, it takes 16 bits alone, and [batch, tokens, heads, size]."""
    if q.dtype.itemsize != 2:
        raise RuntimeError("only float16 and bfloat16")
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale, is_causal=causal).transpose(1, 2).contiguous()


@torch.library.custom_op("vitspec_tests::on_gpu", mutates_args=(), device_types="cuda")
def on_gpu(q: torch.Tensor) -> torch.Tensor:
    return q.clone()


def with_flash(arguments):
    call = f"torch.ops.vitspec_tests.flash({arguments}).transpose(1, 2)"
    return kernel(f"{HALF} and not torch.is_grad_enabled()", call)


TOKENS_FIRST = "q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (f"{TOKENS_FIRST}, self.size**-0.5, False", "passed"),
        (f"{TOKENS_FIRST}, 1.001 * self.size**-0.5, False", "failed"),
        (f"{TOKENS_FIRST}, self.size**-0.5, True", "failed"),
    ],
)
def test_a_kernel_without_float64_is_taken_as_attention_and_the_rest_is_proved(arguments, status, examine, edited):
    result = narrowed(examine(edited(*with_flash(arguments)), examples=1, clauses=[PATHS]), [PATHS])
    assert result.checks[0].status == status and not result.notes


def with_an_unseen_kernel(condition, call):
    unseen = (
        "def launch(q, k, v, scale):\n    out = torch.empty_like(q)\n"
        "    with torch._C._DisableTorchDispatch():\n"
        f"        out.data.copy_(scale * {SDPA}(q, k, v))\n    return out\n\n\nclass Mixer("
    )
    return "class Mixer(", unseen, *kernel(f"{HALF} and not torch.is_grad_enabled() and {condition}", call)


@pytest.mark.parametrize(
    ("condition", "call"), [("True", "launch(q, k, v, {})"), ("self.training", "F.dropout(launch(q, k, v, {}), 0.5)")]
)
def test_a_kernel_that_torch_does_not_see_is_named_and_held_to_its_rounding(condition, call, examine, edited):
    def examined(scale):
        model = edited(*with_an_unseen_kernel(condition, call.format(scale)))
        return narrowed(examine(model, examples=1, clauses=[PATHS]), [PATHS])

    sound = examined(1)
    assert sound.verdict == "pass" and "a kernel outside torch's operators" in sound.notes[0]
    assert examined(-5).verdict == "fail"


def test_a_route_that_can_be_neither_computed_again_nor_compared_is_no_pass(judge, edited):
    check = judge(edited(*with_an_unseen_kernel("self.training", "(launch(q, k, v, 1) * torch.rand_like(q))")), PATHS)
    assert check.status == "unverified" and "Nor can its outputs be compared" in check.message


OPTIONAL = "try:\n    from a_kernel_that_is_not_installed import fused\nexcept ImportError:\n    fused = None\n\n\n"


@pytest.mark.parametrize(
    ("top", "call", "status"),
    [
        (OPTIONAL, "fused(q, k, v)", "passed"),
        (f"{OPTIONAL}KERNELS = {{1: fused}}\n\n\n", "KERNELS[1](q, k, v)", "passed"),
        ("", "{}.get(1)(q)", "failed"),
        ("UNRELATED = None\n\n\n", "{}.get(1)(q)", "failed"),
    ],
)
def test_calling_none_in_16_bits_is_excused_only_by_an_import_that_failed(top, call, status, examine, edited):
    model = edited("class Mixer(", f"{top}class Mixer(", *kernel(HALF, call))
    result = narrowed(examine(model, examples=1, clauses=[PATHS]), [PATHS])
    assert result.checks[0].status == status and ("is not installed" in " ".join(result.notes)) == (OPTIONAL in top)


def test_a_kernel_for_a_gpu_is_named(examine, edited):
    in_half = examine(edited(*kernel(HALF, "torch.ops.vitspec_tests.on_gpu(q)")), examples=1, clauses=[PATHS])
    assert "runs only on a GPU" in " ".join(in_half.notes) and narrowed(in_half, [PATHS]).verdict == "pass"
    always = examine(edited(*kernel("True", "torch.ops.vitspec_tests.on_gpu(q)")), examples=1, clauses=[PATHS])
    assert "calls a kernel that runs only on a GPU" in always.error and "vitspec_tests::on_gpu" in always.error


GAINS = "hidden = F.gelu(hidden)"
SCALED = "hidden = F.gelu(hidden) * {}"
CACHES = {
    "on the instance": ("self.kept.setdefault(hidden.dtype, torch.ones_like(hidden[0, 0]))", ("        self.mixer = Mixer", "        self.kept = {}\n        self.mixer = Mixer")),
    "in a global": ("KEPT.setdefault((hidden.dtype, hidden.shape[-1]), torch.ones_like(hidden[0, 0]))", ("class Mixer(", "KEPT = {}\n\n\nclass Mixer(")),
    "under lru_cache": ("ones(hidden.shape[-1], hidden.dtype)", ("class Mixer(", "@__import__('functools').lru_cache\ndef ones(count, dtype):\n    return torch.ones(count, dtype=dtype)\n\n\nclass Mixer(")),
}  # fmt: skip


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_that_inference_mode_fills_breaks_training(name, judge, edited):
    cached, edit = CACHES[name]
    check = judge(edited(GAINS, SCALED.format(cached), *edit), "training.state")
    assert check.status == "failed" and "after a call under inference_mode" in check.message, check.message


def test_a_cached_tensor_that_each_call_changes_is_not_blamed_on_the_batch(examine, edited):
    cached, edit = CACHES["under lru_cache"]
    result = examine(edited(GAINS, SCALED.format(f"{cached}.mul_(0.99).clone()"), *edit), examples=1)
    statuses = {check.id: check.status for check in result.checks}
    assert (statuses["training.state"], statuses["permutation.batch"]) == ("failed", "unverified")


def test_a_global_table_of_constants_is_no_cache(judge, edited):
    model = edited(GAINS, SCALED.format("ONE[0]"), "class Mixer(", "ONE = {0: torch.ones(1)}\n\n\nclass Mixer(")
    assert judge(model, "training.state").status == "passed"


def test_a_cache_that_keeps_the_rounding_of_autocast_is_found(judge, edited):
    kept = "        self.kept = {}\n        self.last = nn.LayerNorm(dim)"
    cached = "x = x + self.kept.setdefault(0, torch.eye(len(self.table)) @ torch.arange(self.table.numel()).view_as(self.table).sin()) + self.table"
    check = judge(edited("        self.last = nn.LayerNorm(dim)", kept, "x = x + self.table", cached), "training.state")
    assert check.status == "failed" and "After a call under autocast" in check.message, check.message


def test_an_eps_that_depends_on_the_dtype_is_read_at_the_models_own(examine, edited):
    by_default = edited("nn.LayerNorm(dim), nn.LayerNorm(dim)", "nn.RMSNorm(dim), nn.RMSNorm(dim)")
    result = examine(by_default, examples=1)
    assert result.verdict == "pass" and result.summary.architecture["norm_eps"] == pytest.approx(2**-23, rel=1e-5)
    written_out = edited("nn.LayerNorm(dim), nn.LayerNorm(dim)", "nn.RMSNorm(dim, 2**-23), nn.RMSNorm(dim, 2**-23)")
    vitspec.assert_equivalent(by_default, written_out, in_process=True)


def test_diff_holds_each_model_to_its_other_routes(edited):
    causal = edited(*FAULTS["all but float64"][2])
    with pytest.raises(
        AssertionError, match=r"(?s)are not equivalent.*B computes another function in float32.*is_causal"
    ):
        vitspec.assert_equivalent(edited(), causal, in_process=True)
    with pytest.raises(AssertionError, match="cannot be shown to be equivalent"):
        vitspec.assert_equivalent(causal, causal, in_process=True)
    vitspec.assert_equivalent(edited(), edited(*SOUND["fused in half"]), in_process=True)
