"""Each clause has a model that breaks it, and each variant a fault inside it."""

import pytest

from tests.models.catalogue import FAULTS, UNRECOGNISED, VARIANTS
from tests.models.families.edits import FAULTY
from tests.models.shipped_edits import SHIPPED_FAULTS
from tests.models.variants import Variant
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

BREAKING = {name: fault for name, fault in FAULTS.items() if fault[1] and UNRECOGNISED not in fault[1]}
# These are marked on a line that runs no operator, or that only picks an axis, a table or a layer for another line.
SHOWN_WHERE_USED = """
    patch_sides_swapped silent_crop pixel_norm_over_image patch_norm_over_tokens class_token_per_slot
    class_token_detached class_token_unregistered positions_unused sincos_index_halved sincos_rows_twice
    resize_slices_table resize_grid_swapped resize_miscounts_prefix rotary_on_q_only rotary_on_class_token
    rotary_keys_backwards rotary_pairings_differ rotary_grid_swapped rotary_rows_twice relative_bias_same_for_all_keys
    norm_over_tokens norm_over_whole_image norm_over_batch norm_shared norm_statistics_detached rms_without_root
    embedding_norm_discarded qk_norm_over_tokens qk_norm_over_heads attention_norm_over_tokens mlp_norm_over_tokens
    keys_as_values queries_as_keys heads_ignored attention_over_batch scale_missing scale_slightly_off
    scale_missing_in_training activation_missing activation_after_mlp gate_missing post_norm
    post_norm_residual_missing depth_off_by_one blocks_not_chained blocks_shared blocks_in_plain_list
    blocks_recomputed final_norm_missing pooled_norm_over_batch one_class_too_many second_output_detached
    patch_dropout_in_eval
"""


@pytest.mark.parametrize("name", BREAKING)
def test_a_fault_breaks_its_clause(name, examine, route):
    arguments, clauses = BREAKING[name]
    # One that only warns must leave all the other clauses alone.
    result = examine(Variant, arguments, examples=3, clauses=clauses if CLAUSES[clauses[0]].must else CLAUSES)
    broken = [check for check in result.checks if check.id in clauses and check.status in ("failed", "warned")]
    assert broken, result.cause
    assert result.verdict == ("fail" if CLAUSES[broken[0].id].must else "pass")
    assert "tests/models/" in broken[0].location.file
    if name not in SHOWN_WHERE_USED.split():
        assert any(name in finding.location.source for check in broken for finding in check.findings)


@pytest.mark.parametrize("name", [name for name, (_, clauses) in FAULTS.items() if UNRECOGNISED in clauses])
def test_an_unknown_step_is_not_passed(name, examine):
    result = examine(Variant, FAULTS[name][0], examples=1)
    unverified = [check for check in result.checks if check.status == "unverified"]
    assert result.verdict == "unverified"
    assert unverified[0].message.startswith("Not recognised") and "tests/models/" in unverified[0].location.file


@pytest.mark.parametrize("name", [name for name, (_, clauses) in FAULTS.items() if not clauses])
def test_a_slip_that_leaves_a_sound_vit_breaks_the_lock(name, examine):
    arguments = FAULTS[name][0]
    intended = {key: value for key, value in arguments.items() if key != "fault"}
    locked = SuiteRun(Variant, Settings(intended)).fingerprint()
    assert examine(Variant, intended, examples=1, locked=locked).verdict == "pass"
    assert examine(Variant, arguments, examples=1, locked=locked).cause == "structure.locked"


def test_each_clause_has_a_fault_that_only_it_may_catch():
    alone = {clauses[0] for _, clauses in BREAKING.values() if len(clauses) == 1}
    alone |= {edit.clauses[0] for edit in FAULTY.values() if len(edit.clauses) == 1}
    of_files = {"structure.locked", *(clause for clause in CLAUSES if clause.startswith("weights."))}
    assert alone | {clause for clause, *_ in SHIPPED_FAULTS.values()} == CLAUSES.keys() - of_files


@pytest.mark.parametrize(
    ("fault", "clause"),
    [
        ("scale_by_width", "scaling.attention"),
        ("post_norm", "structure.norm"),
        ("branch_halved", "structure.residual"),
        ("residual_from_normed", "structure.residual"),
        ("softmax_on_logits", "structure.readout"),
    ],
)
def test_a_waived_deviation_is_still_compared_exactly(fault, clause, examine):
    assert examine(Variant, FAULTS[fault][0], examples=1).max_error > 1e-4
    result = examine(Variant, FAULTS[fault][0], waivers={clause: "trained so"})
    assert [check.id for check in result.checks if check.status == "waived"] == [clause]
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


def test_a_waived_cut_in_the_gradient_blocks_no_other_clause(examine):
    result = examine(Variant, FAULTS["stream_detached"][0], examples=1, waivers={"equivalence.gradients": "by design"})
    assert not [check.id for check in result.checks if check.status == "unverified"]


def test_a_mask_also_lets_order_in(examine):
    waivers = {"permutation.reach": "autoregressive"}
    assert examine(Variant, FAULTS["causal_mask"][0], waivers=waivers).cause == "permutation.invariant"
    result = examine(Variant, FAULTS["causal_mask"][0], waivers=waivers | {"permutation.invariant": "likewise"})
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


def test_a_waiver_hides_no_other_fault(examine):
    arguments = VARIANTS["plain"] | {"post_norm": True, "fault": "scale_by_width"}
    assert examine(Variant, arguments, waivers={"structure.norm": "trained so"}).cause == "scaling.attention"
