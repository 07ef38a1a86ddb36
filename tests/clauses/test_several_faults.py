"""One fault does not hide the next, and an unknown part hides none."""

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.models.composer import FAULTS, SWEEP, Recipe, compose, plantings, recipes


@pytest.mark.full
@settings(
    max_examples=60 * SWEEP,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@given(recipes(), plantings(), st.integers(0, 1000))
@example(Recipe(), (["split_without_transpose", "scale_by_width", "softmax_over_queries"], None), 0)
@example(Recipe(), (["patches_by_reshape", "positions_unused", "residual_missing"], "spectrum_between_blocks"), 0)
def test_all_the_faults_are_reported_and_nothing_else(examine, recipe, planting, seed):
    faults, unknown = planting
    result = examine(compose(recipe, *faults, *filter(None, [unknown])), seed=seed)
    raised = [check for check in result.checks if check.status in ("failed", "warned") and not check.because]
    reported = [(check.id, finding.seen) for check in raised for finding in check.findings]

    def shows(fault, clause, seen):
        return clause == FAULTS[fault][0] and FAULTS[fault][1] in seen

    for fault in faults:
        assert any(shows(fault, clause, seen) for clause, seen in reported), (fault, reported)
    for clause, seen in reported:
        assert any(shows(fault, clause, seen) for fault in faults), (clause, seen)
    assert result.verdict == ("fail" if faults else "unverified" if unknown else "pass")
    if "batch_centred" not in faults:  # on one image, that is an unknown step
        assert any(part.reason for part in result.summary.parts) == bool(unknown)
