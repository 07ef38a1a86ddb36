"""Windows, pyramids, stems, dense heads, recent blocks, masking and clips, each in the spellings that people use."""

import pytest

from tests.clauses.tiers import in_both_tiers
from tests.models.families.edits import FAULTY, LEGITIMATE, MODELS, source
from vitspec.reporting.html import html_report

SOUND = MODELS | LEGITIMATE
# These leave a part that vitspec does not read, so they must be neither passed nor failed.
OPAQUE = ["recent-second-norm-on-the-sum"]
# The wrong argument is made in one function, and used by a helper, whose line is the one that is shown.
IN_A_HELPER = {
    "autoencoder-shuffled-again": "pick",
    "pooled-keys-from-swapped-sides": "as_map",
    "recent-keys-not-turned": "turn",
    "recent-angles-from-the-row-alone": "turn",
    "signal-positions-by-batch-slot": "sinusoids",
}


@pytest.fixture
def written(tmp_path):
    def write(name):
        (path := tmp_path / "net.py").write_text(source((SOUND | FAULTY)[name]))
        return str(path)

    return write


@pytest.mark.filterwarnings("error::UserWarning")  # a project may treat warnings as errors
@in_both_tiers([name for name in SOUND if name not in OPAQUE], always_all=["shifted", "stem", "autoencoder", "clip"])
def test_a_sound_model_passes(name, written, examine_sound):
    result = examine_sound(written(name), examples=1)
    assert result.verdict == "pass", [(check.id, check.message) for check in result.checks if check.status != "passed"]
    assert result.max_error <= 1e-9
    warned = [check.id for check in result.checks if check.status == "warned"]
    if name.startswith("recent"):  # which has rotary positions
        assert set(warned) <= {"equivalence.precision"}
    elif name == "stem-two-norms-in-a-row":
        assert warned == ["structure.norm"]
    else:
        assert not warned


@in_both_tiers([name for name in FAULTY if name not in OPAQUE])
def test_a_fault_is_the_cause_at_its_line(name, written, examine_fault):
    fault = FAULTY[name]
    # On the smallest grids, a run of tokens is a rectangle too.
    result = examine_fault(written(name), fault.clauses, examples=4 if name.endswith("by-token-count") else 2)
    assert result.verdict == "fail" and result.cause in fault.clauses
    cause = next(check for check in result.checks if check.id == result.cause)
    assert IN_A_HELPER.get(name, fault.inside) in cause.location.function


@in_both_tiers(OPAQUE)
def test_what_is_not_read_is_unverified(name, written, examine_sound):
    assert examine_sound(written(name), examples=1).verdict == "unverified"


def test_the_page_shows_a_window_beside_the_one_expected(written, examine):
    sound = examine(written("shifted"), examples=1, clauses=["structure.windows"])
    assert sound.summary.windows and all(view.model == view.expected for view in sound.summary.windows)
    assert all(view.model[view.query[0]][view.query[1]] for view in sound.summary.windows)
    faulty = examine(written("shifted-without-its-mask"), examples=1, clauses=["structure.windows"])
    assert any(view.model != view.expected for view in faulty.summary.windows)
    assert "What one patch can attend to" in html_report([faulty])


@pytest.mark.parametrize("seed", range(4))
def test_a_last_relu_that_a_draw_switches_off_is_no_fault(seed, edited, judge):
    """With the features this small, the last bias alone decides whether the ReLU is on."""
    head = "self.decoder(images, *(self.reassemble(states[tap]) for tap in self.taps))"
    ending = ("        self.norm = nn", "        self.last = nn.Conv2d(num_classes, 1, 1)\n        self.norm = nn")
    model = edited(head, f"self.last(0.01 * {head}).relu()", *ending, model="families/dense")
    assert judge(model, "permutation.reach", seed=seed).status == "passed"
