"""Each clause has a model that breaks it, and each variant a fault inside it."""

import pytest

from tests.clauses.tiers import in_both_tiers
from tests.models.catalogue import FAULTS, UNRECOGNISED, VARIANTS
from tests.models.families.edits import FAULTY
from tests.models.fault_lines import SHOWN_AT
from tests.models.shipped_edits import SHIPPED_FAULTS
from tests.models.variants import Variant
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

BREAKING = {name: fault for name, fault in FAULTS.items() if fault[1] and UNRECOGNISED not in fault[1]}
SHOULDS = [name for name, (_, clauses) in BREAKING.items() if not CLAUSES[clauses[0]].must]
UNKNOWN_STEPS = [name for name, (_, clauses) in FAULTS.items() if UNRECOGNISED in clauses]
SLIPS = [name for name, (_, clauses) in FAULTS.items() if not clauses]


def assert_shown_at_its_line(name, location):
    assert "tests/models/" in location.file
    if name in SHOWN_AT:
        assert (location.module, location.source) == SHOWN_AT[name]
    else:
        assert location.source.endswith(f"# fault: {name}")


def leading_check(result, clauses):
    """The check that a user reads first: the cause, or else the first of these clauses that warns."""
    for check in result.checks:
        if check.id == result.cause or (result.cause is None and check.id in clauses and check.status == "warned"):
            return check
    pytest.fail(f"None of {clauses} is broken. {result.error or ''}")


@pytest.mark.parametrize("name", BREAKING)
def test_a_fault_breaks_its_clause_at_its_line(name, examine, route):
    arguments, clauses = BREAKING[name]
    check = leading_check(examine(Variant, arguments, examples=3, clauses=clauses), clauses)
    assert check.status == ("warned" if name in SHOULDS else "failed")
    assert_shown_at_its_line(name, check.location)


@pytest.mark.full
@pytest.mark.parametrize("name", SHOULDS)
def test_a_fault_that_only_warns_leaves_the_other_clauses_alone(name, examine, route):
    arguments, clauses = BREAKING[name]
    result = examine(Variant, arguments, examples=3)
    assert result.verdict == "pass"
    assert_shown_at_its_line(name, leading_check(result, clauses).location)


def test_each_stated_line_belongs_to_a_fault():
    assert SHOWN_AT.keys() <= BREAKING.keys()


@in_both_tiers(UNKNOWN_STEPS)
def test_an_unknown_step_is_not_passed(name, examine_sound):
    result = examine_sound(Variant, FAULTS[name][0], examples=1)
    unverified = [check for check in result.checks if check.status == "unverified"]
    assert result.verdict == "unverified"
    assert unverified[0].message.startswith("Not recognised")
    assert_shown_at_its_line(name, unverified[0].location)


@in_both_tiers(SLIPS)
def test_a_slip_that_leaves_a_sound_vit_breaks_the_lock(name, examine_fault, judge):
    arguments = FAULTS[name][0]
    intended = {key: value for key, value in arguments.items() if key != "fault"}
    assert intended in VARIANTS.values()  # so test_sound_models.py holds it to the other clauses
    locked = SuiteRun(Variant, Settings(intended)).fingerprint()
    assert judge(Variant, "structure.locked", intended, locked=locked).status == "passed"
    assert (
        examine_fault(Variant, ["structure.locked"], arguments, examples=1, locked=locked).cause == "structure.locked"
    )


def test_each_clause_has_a_fault_that_only_it_may_catch():
    alone = {clauses[0] for _, clauses in BREAKING.values() if len(clauses) == 1}
    alone |= {edit.clauses[0] for edit in FAULTY.values() if len(edit.clauses) == 1}
    of_files = {"structure.locked", *(clause for clause in CLAUSES if clause.startswith("weights."))}
    assert alone | {clause for clause, *_ in SHIPPED_FAULTS.values()} == CLAUSES.keys() - of_files


@pytest.mark.parametrize(
    ("fault", "clause"),
    [
        ("scale_by_width", "scaling.attention"),
        pytest.param("post_norm", "structure.norm", marks=pytest.mark.full),
        pytest.param("branch_halved", "structure.residual", marks=pytest.mark.full),
        pytest.param("residual_from_normed", "structure.residual", marks=pytest.mark.full),
        pytest.param("softmax_on_logits", "structure.readout", marks=pytest.mark.full),
    ],
)
def test_a_waived_deviation_is_still_compared_exactly(fault, clause, examine):
    assert examine(Variant, FAULTS[fault][0], examples=1, clauses=["equivalence.forward"]).max_error > 1e-4
    result = examine(Variant, FAULTS[fault][0], waivers={clause: "trained so"})
    assert [check.id for check in result.checks if check.status == "waived"] == [clause]
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


@pytest.mark.full
def test_a_waived_cut_in_the_gradient_blocks_no_other_clause(examine):
    result = examine(Variant, FAULTS["stream_detached"][0], examples=1, waivers={"equivalence.gradients": "by design"})
    assert not [check.id for check in result.checks if check.status == "unverified"]


@pytest.mark.full
def test_a_mask_also_lets_order_in(examine):
    waivers = {"permutation.reach": "autoregressive"}
    assert examine(Variant, FAULTS["causal_mask"][0], waivers=waivers).cause == "permutation.invariant"
    result = examine(Variant, FAULTS["causal_mask"][0], waivers=waivers | {"permutation.invariant": "likewise"})
    assert result.verdict == "pass"
    assert result.max_error <= 1e-9


@pytest.mark.full
def test_a_waiver_hides_no_other_fault(examine):
    arguments = VARIANTS["plain"] | {"post_norm": True, "fault": "scale_by_width"}
    assert examine(Variant, arguments, waivers={"structure.norm": "trained so"}).cause == "scaling.attention"
