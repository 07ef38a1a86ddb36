"""The two tiers: scripts/test leaves out the tests that are marked `full`, and scripts/test-all runs them too."""

import gc
import os
import sys
from pathlib import Path

import pytest

from vitspec.errors import RAISE_BUGS

os.environ[RAISE_BUGS] = "1"

TESTS = Path(__file__).parent
QUICK, FULL = "quick", "full"
# The tier of a folder, a file or a test. The narrowest entry holds, and those under FULL are given the marker.
TIERS = {
    "clauses/test_attention_steps.py::test_a_combination_passes_and_is_locked_and_ported": FULL,
    "clauses/test_devices.py": FULL,
    "clauses/test_further_variants.py": FULL,
    "clauses/test_large_models.py": FULL,
    "clauses/test_large_models.py::test_a_trace_keeps_a_part_of_its_numbers_and_can_give_all": QUICK,
    "clauses/test_large_models.py::test_overlapping_matrices_differ_and_share_their_memory": QUICK,
    "clauses/test_late_blocks.py": FULL,
    "clauses/test_late_blocks.py::test_a_model_stays_small_if_more_blocks_show_nothing_new": QUICK,
    "clauses/test_learned_arguments.py::test_a_name_that_misleads": FULL,
    "clauses/test_learned_arguments.py::test_an_argument_that_does_its_job_badly_still_fails": FULL,
    "clauses/test_notebooks.py": FULL,
    "clauses/test_notebooks.py::test_the_last_definition_counts": QUICK,
    "clauses/test_reached_models.py": FULL,
    "clauses/test_reached_models.py::test_a_wrong_member_or_function_is_named": QUICK,
    "clauses/test_rules_decide.py::test_a_drawn_batch_finds_and_shrinks_a_crash": FULL,
    "clauses/test_rules_decide.py::test_a_stricter_rule_fails_a_sound_model": FULL,
    "clauses/test_rules_decide.py::test_a_weaker_rule_lets_a_faulty_model_through": FULL,
    "clauses/test_talking_heads.py::test_a_fault_inside_is_found": FULL,
    "clauses/test_talking_heads.py::test_is_a_variant": FULL,
    "clauses/test_talking_heads.py::test_the_attentions_of_cait_are_verified": FULL,
    "frameworks": FULL,
    "frameworks/test_onnx_operators.py": QUICK,
    "gate/test_accepted_parts.py::test_from_unverified_to_a_locked_pass": FULL,
    "gate/test_accepted_parts.py::test_the_python_functions_list_and_accept_parts": FULL,
    "gate/test_built_models.py": FULL,
    "gate/test_built_models.py::test_hooks_and_lambdas_follow_the_copy": QUICK,
    "gate/test_destinations.py": FULL,
    "gate/test_dropped_clauses.py": FULL,
    "gate/test_init.py::test_init_and_check_gate_both_vits": FULL,
    "gate/test_init.py::test_the_survey_of_a_repo_grows_no_faster_than_the_repo": FULL,
    "gate/test_installed_gate.py": FULL,
    "gate/test_interruption.py": FULL,
    "gate/test_isolation.py": FULL,
    "gate/test_isolation.py::test_a_death_names_its_cause_and_line": QUICK,
    "gate/test_like.py": FULL,
    "gate/test_like.py::test_other_default_sizes_only_warn": QUICK,
    "gate/test_lock_file.py::test_folding_loses_nothing": FULL,
    "gate/test_option_cases.py": FULL,
    "gate/test_page_folder.py::test_a_folder_that_cannot_be_used_is_refused_before_the_run": FULL,
    "gate/test_page_folder.py::test_a_run_writes_the_folder_and_ends_with_a_row_for_each_model": FULL,
    "gate/test_plugin_manners.py": FULL,
    "gate/test_plugin_manners.py::test_a_repos_own_tests_and_option_are_untouched": QUICK,
    "gate/test_progress.py": FULL,
    "gate/test_python_front.py": FULL,
    "gate/test_python_front.py::test_assert_conforms_names_the_fault_unless_it_is_waived": QUICK,
    "gate/test_python_front.py::test_lock_shows_what_changed_and_writes_all_or_nothing": QUICK,
    "gate/test_suite_runs.py": FULL,
    "gate/test_suite_runs.py::test_the_exit_code_covers_the_selected_clauses": QUICK,
    "gate/test_watched_code.py": FULL,
    "gate/test_watched_code.py::test_an_attempt_is_an_error_with_its_line_though_the_code_catches_it": QUICK,
    "gate/test_watched_code.py::test_what_loses_nothing_goes_on": QUICK,
    "implementations/test_family_sizes.py": FULL,
    "implementations/test_impl_forms.py::test_expanding_needs_no_torch_and_loading_no_dynamo": FULL,
    "implementations/test_library_subjects.py": FULL,
    "implementations/test_unloadable_input.py::test_code_that_never_ends": FULL,
    "reference/test_attention_masks.py::test_a_masked_block_compiles_to_one_graph": FULL,
    "reference/test_attention_masks.py::test_the_suite_reads_a_model_that_masks_its_padding": FULL,
    "reference/test_reference_errors.py::test_checks_are_on_unless_the_environment_says_otherwise": FULL,
    "reference/test_reference_model.py::test_it_compiles_for_training_at_any_batch_size": FULL,
    "reference/test_reference_model.py::test_it_compiles_to_one_graph": FULL,
    "reference/test_reference_model.py::test_it_exports_with_a_dynamic_batch": FULL,
    "reference/test_reference_model.py::test_it_starts_near_chance_and_learns_a_small_batch": FULL,
    "reference/test_reference_model.py::test_layers_do_not_use_up_each_others_recompilations": FULL,
    "reference/test_reference_options.py::test_a_dynamic_model_compiles_for_several_sizes": FULL,
    "reference/test_reference_options.py::test_the_variants_conform_and_are_read_as_such": FULL,
    "test_versions.py::test_a_torch_that_lacks_private_api_is_each_models_error": FULL,
}


def tier_of(file, test):
    """The tier that the table gives to a test, whose file is a path from tests/."""
    for entry in (f"{file.as_posix()}::{test}", file.as_posix(), file.parent.as_posix()):
        if entry in TIERS:
            return TIERS[entry]
    return QUICK


def pytest_configure(config):
    config.addinivalue_line("markers", "full: too slow for scripts/test, so it runs in scripts/test-all alone")


def pytest_itemcollected(item):
    if isinstance(item, pytest.Function) and tier_of(item.path.relative_to(TESTS), item.originalname) == FULL:
        item.add_marker(pytest.mark.full)


@pytest.fixture(scope="module", autouse=True)
def imports_frozen():
    """The libraries hold a million objects, which each full garbage collection would go through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def models_forgotten(tmp_path_factory):
    """Take a test's model files off `sys.path` and out of `sys.modules` once it has ended.

    A worker looks for each such module in each such folder, which takes seconds after a few hundred tests.
    """
    path, modules = list(sys.path), set(sys.modules)
    yield
    sys.path[:] = path
    for name in sys.modules.keys() - modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")  # a lazy module would import on `getattr`
        if isinstance(file, str) and Path(file).is_relative_to(tmp_path_factory.getbasetemp()):
            del sys.modules[name]
