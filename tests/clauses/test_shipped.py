"""The model as it is built, called and trained: each fault is found at its line, and no sound model is blamed."""

import pytest
import torch

from tests.clauses.tiers import CHEAP
from tests.models.shipped import Net
from tests.models.shipped_edits import SHIPPED_FAULTS, SHIPPED_SOUND, first, resampling
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

OBLONG = {"image_size": (8, 20), "patch_size": 4}
RATES = {"dropout": 0.2, "drop_path": 0.2}
# The sound edits that each costly clause bears on.
BEARING = {
    "shape.output": "queries_chunked softmax_in_tiles micro_batches large_batch_refused pixels_checked auxiliary_head",
    "permutation.batch": "micro_batches large_batch_refused",
    "structure.options": """
        width_rounded width_overrides_ratio flag_beside_another rate_beside_a_flag start_in_a_norms_gain
        one_drop_path_rate eps_from_float32""",
    "equivalence.paths": "checkpoint_behind_a_frozen_stem auxiliary_head scripted_mlp deterministic",
    "equivalence.precision": "cudnn_switched_off angles_in_float32",
    "training.dropout": """
        one_drop_path_rate drop_path_on_a_whole_block whole_numbers numpy_mask assigned_mask python_mask
        own_generator_mask keys_dropped_before_the_softmax patch_dropout patch_dropout_behind_a_stem""",
    "training.state": "running_statistics cache_keyed_by_its_weights empty_buffer_written_before_it_is_read",
}


def arguments_for(name):
    """The smallest drawn size is square, and leaves the rates at their defaults."""
    clause = SHIPPED_FAULTS[name][0]
    is_of_masks = name.startswith("mask_on") or name.endswith(("unscaled", "numpy_mask_shared", "scaled_twice"))
    if clause == "permutation.geometry" and name not in ("table_made_for_each_image", "offsets_wrap_in_a_byte"):
        return OBLONG
    return RATES | {"attn_dropout": 0.2} if is_of_masks else {}


@pytest.mark.parametrize("name", SHIPPED_FAULTS)
def test_a_fault_breaks_its_clause_at_its_line(name, edited, judge, route):
    clause, text, edit = SHIPPED_FAULTS[name]
    check = judge(edited(*edit, model="shipped"), clause, arguments_for(name))
    assert check.status == ("failed" if CLAUSES[clause].must else "warned"), check.message
    found = check.findings[0]
    assert any(text in line.source for line in (found.location, found.origin) if line), (found.location, found.origin)


def objections_to(name, clauses, edited, examine):
    """The id and the message of each of these clauses that does not simply hold for a sound edit."""
    arguments = {}
    if name.startswith("offsets"):
        arguments = OBLONG
    elif name.endswith(("mask", "numbers")):
        arguments = RATES
    result = examine(edited(*SHIPPED_SOUND[name], model="shipped"), arguments, 1, clauses)
    assert not torch.are_deterministic_algorithms_enabled()
    judged = [check for check in result.checks if check.id in clauses]
    return [(check.id, check.message) for check in judged if check.status not in ("passed", "not-applicable")]


@pytest.mark.parametrize("name", SHIPPED_SOUND)
def test_a_sound_model_passes_the_clauses_that_bear_on_it(name, edited, examine):
    costly = [clause for clause, names in BEARING.items() if name in names.split()]
    assert objections_to(name, CHEAP.union(costly), edited, examine) == []


@pytest.mark.full
@pytest.mark.parametrize("name", SHIPPED_SOUND)
def test_a_sound_model_passes_in_silence(name, edited, examine, route):
    assert objections_to(name, CLAUSES, edited, examine) == []


def test_the_new_clauses_look_at_the_sound_model(examine):
    result = examine(Net, OBLONG | RATES, examples=1)
    said = {check.id: check.message for check in result.checks if check.status == "passed"}
    for option in ("mlp_ratio", "qkv_bias", "act_layer", "norm_eps", "init_values", "attn_dropout", "drop_path"):
        assert option in said["structure.options"]
    assert {"training.state", "training.start", "permutation.geometry"} <= said.keys()


def test_the_smallest_case_is_the_build_that_shows_the_fault(edited, judge):
    check = judge(edited(*SHIPPED_FAULTS["activation_fixed"][2], model="shipped"), "structure.options")
    assert "act_layer=ReLU" in check.case
    assert judge(edited(*SHIPPED_FAULTS["defaults_crash"][2], model="shipped"), "shape.output").case == "Net()"


@pytest.mark.full
def test_an_eps_that_misses_the_final_norm_only_warns(edited, judge):
    path = edited("nn.LayerNorm(dim, norm_eps)", "nn.LayerNorm(dim)", model="shipped")
    check = judge(path, "structure.options")
    assert (check.status, check.findings[0].origin.source) == ("warned", "self.last = nn.LayerNorm(dim)")
    assert judge(path, "structure.options", strict=True).status == "failed"


@pytest.mark.full
def test_a_new_clause_can_be_waived(edited, examine):
    path = edited(*SHIPPED_FAULTS["activation_fixed"][2], model="shipped")
    assert examine(path, examples=1).cause == "structure.options"
    assert examine(path, examples=1, waivers={"structure.options": "kept for old configs"}).verdict == "pass"


def test_resampling_to_a_size_holds_on_every_side(edited, judge):
    check = judge(edited(*resampling("size=(rows, columns)"), model="shipped"), "scaling.resolution")
    assert check.status == "passed"


def test_a_model_of_one_size_stays_not_applicable(edited, judge):
    path = edited("images.shape[-2:] != self.size", "False", model="shipped")
    assert judge(path, "scaling.resolution", {"image_size": (16, 16), "patch_size": 4}).status == "not-applicable"


HUGE = ("dim=48", "dim=4096", "depth=6", "depth=24")  # 3 billion parameters


@pytest.mark.full
@pytest.mark.parametrize(("edit", "limit"), [(("dim=48", "dim=2048"), 1), ((*HUGE, "(24, 24)", "(224, 224)"), 8)])
def test_defaults_beyond_the_limits_are_run_on_shapes_alone(edit, limit, edited, examine):
    result = examine(edited(*edit, model="shipped"), examples=1, memory_limit=limit)
    checks = {check.id: check for check in result.checks}
    assert result.verdict == "pass" and "default sizes, on shapes alone" in checks["shape.output"].message
    assert checks["training.start"].status == "unverified" and "too large" in checks["training.start"].message


@pytest.mark.full
def test_a_fault_of_such_defaults_is_found(edited, judge):
    path = edited(*HUGE, *SHIPPED_FAULTS["late_blocks_never_called"][2], model="shipped")
    assert judge(path, "training.parameters").status == "failed"
    path = edited(
        "dim=48", "dim=1024", "(24, 24)", "(224, 224)", "depth=6", "depth=8", "heads=4,", "heads=5,", model="shipped"
    )
    assert judge(path, "shape.output").status == "failed"


@pytest.mark.full
def test_such_defaults_that_need_their_numbers_do_not_pass(edited, judge):
    check = judge(edited(*HUGE, *first("assert images.sum().item() < 1e9"), model="shipped"), "shape.output")
    assert check.status == "unverified" and "default sizes" in check.message
    assert "images.sum().item()" in check.location.source


def test_a_fixed_size_that_does_not_suit_the_defaults_is_no_fault(judge):
    assert judge(Net, "shape.output", {"heads": 5}).status == "passed"


@pytest.mark.full
def test_registers_in_the_mean_get_a_note(edited, examine):
    edit = ("zeros(1, 1, dim)", "zeros(1, 3, dim)", "x[:, 1:].mean(1)", "x.mean(1)")
    result = examine(edited(*edit, model="shipped"), {"pool": "mean"}, examples=1)
    assert result.verdict == "pass"
    assert [note for note in result.notes if "takes in 3 tokens" in note]


@pytest.mark.full
def test_one_head_with_the_scale_of_several_is_blamed_on_the_split(edited, examine):
    result = examine(edited("(3, self.heads, -1)", "(3, 1, -1)"), examples=1)
    assert result.cause == "scaling.parameters"


@pytest.mark.full
def test_a_traced_model_passes(examine):
    model = Net((8, 8), depth=2).eval()
    model.forward = lambda images: model.head(model.last(model.layers[1](model.layers[0](embed(images))))[:, 0])

    def embed(images):
        tokens = model.cut(images).flatten(2).mT + model.table
        return torch.cat([model.token.expand(tokens.shape[0], -1, -1), tokens], dim=1)

    assert examine(torch.jit.trace(model, torch.randn(2, 3, 8, 8)), examples=1, input_shape=(3, 8, 8)).verdict == "pass"


@pytest.mark.full
def test_a_kernel_that_torch_lacks_is_unverified(edited, examine):
    imports = "from torch.nn.attention.flex_attention import flex_attention\nfrom torch import nn"
    path = edited("from torch import nn", imports, "self.mix(q, k, v)", "flex_attention(q, k, v)", model="shipped")
    assert examine(path, examples=1).verdict == "unverified"


def test_reduced_float32_is_off_for_the_precision_clause(judge):
    torch.set_float32_matmul_precision("medium")
    try:
        assert judge(Net, "equivalence.precision").status == "passed"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


CONFIG_AS_DEFAULT = (
    *("import math", "from dataclasses import dataclass\nimport math"),
    *(
        "class Mixer(",
        "@dataclass\nclass Sizes:\n    dim: int = 32\n    depth: int = 2\n    heads: int = 4\nclass Mixer(",
    ),
    *("image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):", "config=Sizes):"),
    *("side = image_size // patch_size", "side, patch_size, num_classes = 4, 4, 10\n        SIZES"),
    *("SIZES", "dim, depth, heads = config.dim, config.depth, config.heads"),
)


@pytest.mark.full
def test_a_dataclass_as_the_default_is_a_config(edited, examine):
    result = examine(edited(*CONFIG_AS_DEFAULT, "config.depth", "Sizes.depth + 1"), examples=1)
    assert result.cause == "scaling.parameters"


def test_such_a_model_keeps_a_lock_that_was_made_at_its_own_size(edited, judge):
    path = edited(*CONFIG_AS_DEFAULT)
    # With no argument at all it is locked at its own size, as such a model is in the locks that users have.
    own_size = SuiteRun(
        edited(*CONFIG_AS_DEFAULT, "config=Sizes):", "):\n        config = Sizes"), Settings()
    ).fingerprint()
    assert own_size["width"] == 32
    assert judge(path, "structure.locked", locked=own_size).status == "passed"
    assert judge(path, "structure.locked", locked=own_size | {"depth": 3}).status == "failed"
    assert judge(path, "structure.locked", locked=SuiteRun(path, Settings()).fingerprint()).status == "passed"


@pytest.mark.full
def test_a_fixed_mask_is_not_taken_for_dropout_beside_one_from_numpy(edited, judge):
    fixed = "x = self.last(x)", "x = self.last(x) * (torch.arange(x.shape[1])[:, None] < 1)"
    path = edited(*SHIPPED_SOUND["numpy_mask"], *fixed, model="shipped")
    assert not judge(path, "training.dropout", RATES).findings and not judge(path, "training.state", RATES).findings


# beartype draws from Python's generator in each call, to pick the item of a list that it checks.
TYPE_CHECKED = (
    *("import torch\n", "import torch\nfrom beartype import beartype\n"),
    *(
        "class Mixer(",
        "@beartype\ndef joined(parts: list[torch.Tensor]):\n    return torch.cat(parts, 1)\n\n\nclass Mixer(",
    ),
    *("torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)", "joined([self.token.expand(len(x), -1, -1), x])"),
)


@pytest.mark.parametrize(
    ("clause", "old", "new"),
    [
        ("training.dropout", " / (1 - rate)", ""),
        ("training.dropout", "torch.rand(len(branch), 1, 1)", "torch.rand(1, 1, 1)"),
        ("equivalence.paths", "x = self.last(x)", "x = self.last(x) * (1.1 if self.training else 1)"),
        ("structure.options", "nn.Dropout(attn_dropout)", "nn.Identity()"),
    ],
)
def test_draws_that_change_nothing_hide_no_fault(clause, old, new, edited, judge):
    assert judge(edited(*TYPE_CHECKED, model="shipped"), clause, RATES).status == "passed"
    assert judge(edited(*TYPE_CHECKED, old, new, model="shipped"), clause, RATES).status == "failed"
