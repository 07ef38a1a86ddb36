"""What a finding says, where it points, and which one leads."""

import sys

import pytest
import torch

from tests.clauses.tiers import in_both_tiers
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

LINE = "\n        "
SCALE = "scores * self.size**-0.5"
NORMS = "nn.LayerNorm(dim), nn.LayerNorm(dim)"
LAYERS = "self.last(self.layers(x))"

# name -> (the cause, words of its message, a piece of the line that it shows, then the edits)
SLIPS = {
    "scale by width": ("scaling.attention", "the model's width", "shape[-1]", SCALE, "scores / x.shape[-1] ** 0.5"),
    "scale by tokens": ("scaling.attention", "number of tokens", "shape[1]", SCALE, "scores / x.shape[1] ** 0.5"),
    "keys reshaped, not transposed": (
        *("structure.heads", "across tokens", "k.reshape"),
        *("k.mT", "k.reshape(k.mT.shape)"),
    ),
    "weights transposed": ("scaling.softmax", "over the queries", "softmax", "weights @ v", "weights.mT @ v"),
    "no softmax": ("scaling.softmax", "no softmax", "scores", "scores.softmax(-1)", "scores"),
    "log-softmax": ("scaling.softmax", "no softmax", "log_softmax", "scores.softmax", "scores.log_softmax"),
    "scores used, weights dropped": ("scaling.softmax", "no softmax", "scores", "weights @ v", "scores @ v"),
    "weights times values, element by element": (
        *("permutation.reach", "never weigh", "einsum"),
        *("weights @ v", "torch.einsum('bhqk,bhvd->bhqd', weights, v)"),
    ),
    "each token keeps its own value": (
        *("permutation.reach", "never weigh", "einsum"),
        *("weights @ v", "torch.einsum('bhqk,bhqd->bhqd', weights, v)"),
    ),
    "attention across heads": (
        *("structure.heads", "across", "q @ k"),
        *(".permute(2, 0, 3, 1, 4)", ".permute(2, 0, 1, 3, 4)", "mixed.transpose(1, 2)", "mixed"),
    ),
    "variance without its root": (
        *("structure.norm", "does not remove the scale", "x.var"),
        *("self.first(x))", "(x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5) + self.first.bias)"),
    ),
    "batch norm": (
        *("structure.norm", "batch norm", "self.first"),
        *(NORMS, "nn.BatchNorm1d(dim), nn.LayerNorm(dim)", "self.first(x)", "self.first(x.mT).mT"),
    ),
    "norm after the branch": (
        *("structure.norm", "res-post-norm", "self.first"),
        *("self.mixer(self.first(x))", "self.first(self.mixer(x))"),
    ),
    "branch subtracted": ("structure.residual", "weight -1", "x - ", "x + self.down", "x - self.down"),
    "branch multiplied": ("structure.residual", "multiplied", "x * ", "x + self.down", "x * self.down"),
    "skip from the block's input": (
        *("structure.residual", "older tensor", "start + "),
        *("x = x + self.mixer", "start, x = x, x + self.mixer", "x + self.down", "start + self.down"),
    ),
    "skip around the whole block too": (
        *("structure.residual", "as well as the branch", "start + "),
        *("x = x + self.mixer", "start, x = x, x + self.mixer", "x + self.down", "start + x + self.down"),
    ),
    "positions replace the tokens": (
        *("permutation.reach", "depends on the image", ""),
        *("x + self.table", "self.table.expand_as(x)"),
    ),
    "padding shifts the tiles": (
        *("shape.patches", "unread", "self.cut"),
        *("patch_size, patch_size)", "patch_size, patch_size, padding=(patch_size - 1) // 2)"),
    ),
    "one channel only": (
        *("shape.patches", "channels", "images[:, :1]"),
        *("self.cut(images)", "self.cut(images[:, :1].expand_as(images))"),
    ),
    "token-first by reshape": (
        *("permutation.batch", "mixed with each other", "x.reshape"),
        "x = x + self.table",
        f"x = x + self.table{LINE}x = x.reshape(x.shape[1], len(x), -1){LINE}x = x.transpose(0, 1)",
    ),
    "crash at batch 1": (
        *("shape.output", "crashes on a batch of 1", "squeeze"),
        *("pooled = x[:, 0]", "pooled = x.squeeze()[:, 0, :]"),
    ),
    "a token for each slot, at one size": (
        *("shape.output", "crashes on a batch", "torch.cat"),
        *("image_size=16, patch_size=4, ", "", "side = ", f"image_size, patch_size = 20, 4{LINE}side = "),
        *("zeros(1, 1, dim)", "zeros(7, 1, dim)", "self.token.expand(len(x), -1, -1)", "self.token"),
    ),
    "NaN": ("shape.output", "NaN", "log", "x[:, 0]", "x[:, 0].log()"),
    "blocks skipped": ("training.parameters", "never reaches", "", LAYERS, "[self.layers(x), self.last(x)][1]"),
    "mask from normal noise": (
        *("training.dropout", "mean", "randn_like"),
        *("F.gelu(hidden)", "F.gelu(hidden) * ((torch.randn_like(hidden) > 0.1) / 0.9 if self.training else 1)"),
    ),
    "gradient cut in training only": (
        *("equivalence.paths", "gets none", ""),
        *(LAYERS, "self.last(self.layers(x.detach() if self.training else x))"),
    ),
}


def check_of(result, clause):
    return next(check for check in result.checks if check.id == clause)


def roots(result):
    return {check.id for check in result.checks if check.status == "failed" and not check.because}


@in_both_tiers(SLIPS)
def test_a_slip_is_named_and_shown(name, examine_fault, edited):
    cause, words, line, *edits = SLIPS[name]
    result = examine_fault(edited(*edits), [cause], examples=4)
    assert result.cause == cause, [check for check in result.checks if check.status in ("failed", "unverified")][:1]
    check = check_of(result, cause)
    assert words in check.message
    assert line in check.location.source
    assert roots(result) == {cause}


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ("self.head(pooled).argmax(-1)", "shape.output"),
        ("self.head(pooled) > 0", "shape.output"),
        ("self.head.bias.expand(len(x), -1)", "permutation.reach"),
        ("torch.zeros(len(x), len(self.head.bias))", "permutation.reach"),
    ],
)
def test_every_rule_copes_with_a_model_that_has_no_main_output(returned, cause, examine, edited):
    assert examine(edited("self.head(pooled)", returned), examples=1).cause == cause


def test_consequences_are_folded_under_the_cause(examine, edited):
    result = examine(edited(SCALE, "scores"))
    assert check_of(result, "scaling.attention").location.module == "layers.0.mixer"
    assert {check.id for check in result.checks if check.status == "failed" and check.because == result.cause} == {
        "equivalence.forward",
        "equivalence.gradients",
    }
    assert result.summary.diverges == "blocks.0.attn.maps"


@pytest.mark.full
def test_independent_faults_are_all_reported(examine, edited):
    result = examine(
        edited(
            "Mixer(dim, heads)\n",
            "nn.MultiheadAttention(dim, heads)\n",
            "x + self.mixer(self.first(x))",
            "self.first(x + self.mixer(x, x, x)[0])",
            "self.second(x)",
            "x",
            "x + self.down(hidden)",
            "self.second(x + self.down(hidden))",
        )
        + ":Net"
    )
    assert result.cause == "permutation.batch"
    assert roots(result) == {"permutation.batch", "structure.norm"}
    assert "batch_first" in check_of(result, "permutation.batch").message
    assert "post-norm" in check_of(result, "structure.norm").message


def test_a_failure_shrinks_to_the_smallest_size_that_shows_it(judge, edited):
    check = judge(edited("self.size**-0.5", "8**-0.5"), "scaling.attention", examples=6)
    assert check.case.startswith("Net(image_size=4, patch_size=2, dim=24, depth=2, heads=2")


@pytest.mark.full
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.gelu(hidden)", "hidden.sin()"),
        ("x + self.down(hidden)", "x + self.down(hidden) + torch.arange(x.shape[1])[:, None]"),
        ("x + self.table", "x + self.table + self.table"),
        ("self.up(self.second(x))", "self.up(self.second(x).sin())"),
        ("self.mixer(self.first(x))", "self.mixer(self.first(x)).cumsum(-1)"),
    ],
)
def test_an_unfamiliar_step_is_unverified_at_its_line(old, new, examine, edited):
    result = examine(edited(old, new))
    check = check_of(result, "equivalence.forward")
    assert (result.verdict, check.status, result.max_error) == ("unverified", "unverified", None)
    assert new in check.location.source


def test_a_model_that_runs_but_cannot_be_traced_is_not_failed(examine, edited):
    result = examine(edited("pooled = ", f"assert x.dtype == torch.float32{LINE}pooled = "))
    assert result.verdict == "unverified"
    assert "cannot be traced in float64" in check_of(result, "shape.output").message


@pytest.mark.full
def test_a_crash_only_under_autograd_is_the_models_own(examine, edited):
    result = examine(edited("x = x + self.table", f"self.table.mul_(1){LINE}x = x + self.table"))
    assert result.cause == "shape.output"
    assert "mul_" in check_of(result, "shape.output").location.source


@pytest.mark.full
def test_endless_recursion_leaves_torch_as_it_was(examine, edited):
    recursion = "weights @ v if len(x) == 2 else self(x)"
    usual_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(400)  # each level is traced
    try:
        assert examine(edited("weights @ v", recursion), examples=1).cause == "shape.output"
    finally:
        sys.setrecursionlimit(usual_limit)
    assert torch.ones(1, dtype=torch.float32).exp().dtype == torch.float32


@pytest.mark.full
def test_a_pooling_softmax_along_the_wrong_axis_does_not_pass(examine, edited):
    layer = f"self.score = nn.Linear(dim, 1){LINE}self.head ="
    result = examine(edited("self.head =", layer, "x[:, 0]", "(self.score(x).softmax(-1) * x).sum(1)"))
    assert result.verdict == "unverified"
    assert "self.score" in check_of(result, "structure.readout").location.source


@pytest.mark.full
def test_the_same_seed_gives_the_same_result(examine, edited):
    path = edited(SCALE, "scores")
    first = examine(path, seed=3)
    assert first == examine(path, seed=3)
    assert first.max_error != examine(path, seed=4).max_error


def test_a_statement_on_several_lines_is_shown_whole(judge, edited):
    path = edited("scores.softmax(-1)", f"torch.softmax({LINE}scores,{LINE}dim=-2{LINE})")
    assert judge(path, "scaling.softmax").location.source == "weights = torch.softmax(scores, dim=-2)"


@pytest.mark.full
def test_a_pass_that_outgrows_the_memory_limit_is_stopped(examine, edited):
    sizes = {"image_size": 64, "patch_size": 2, "dim": 8, "heads": 2, "depth": 2}
    result = examine(edited(), sizes, examples=1, memory_limit=0.02)
    assert result.verdict == "error"
    assert "One forward pass holds more than the memory limit of 0.02 GB" in result.error


def test_a_lock_names_a_changed_readout_as_a_whole(judge, edited):
    locked = SuiteRun(edited(), Settings()).fingerprint()
    moved = edited("self.last(self.layers(x))", "self.layers(x)", "x[:, 0]", "self.last(x[:, 1:].mean(1))")
    (finding,) = judge(moved, "structure.locked", locked=locked).findings
    assert finding.seen == "The readout was (norm, token 0, linear), and is now (mean of patches, norm, linear)."
