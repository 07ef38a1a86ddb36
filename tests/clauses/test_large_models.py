"""A large model runs on overlapping weights, and its traces let most numbers go. Its verdict is a small one's."""

import pytest
import torch

from tests.models.editable import Net
from tests.models.shipped_edits import SHIPPED_FAULTS
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.measuring.case import recovered
from vitspec.measuring.long_sequence import long_reading
from vitspec.measuring.verification import ReplayedCall, errors_against_replay
from vitspec.recovery.walk import recover
from vitspec.tracing import numbering
from vitspec.tracing.drawn_weights import cast, draw
from vitspec.tracing.graph import Released, run_path

LARGE = {"image_size": 40, "patch_size": 4, "dim": 384, "heads": 4, "depth": 2, "num_classes": 10}
LINE = "\n        "
GELU = "hidden = F.gelu(hidden)"
STALE = f"if not hasattr(self, 'kept'): self.kept = self.table.detach().clone(){LINE}"
STALE += "x = x + (self.table if torch.is_grad_enabled() else self.kept)"

# name -> (the cause, a piece of the line that it shows, then the edits)
FAULTS = {
    "scale by width": ("scaling.attention", "shape[-1]", "scores * self.size**-0.5", "scores / x.shape[-1] ** 0.5"),
    "one head of another scale": (
        *("scaling.softmax", "softmax"),
        *("scores.softmax(-1)", "(scores * torch.tensor([1, 1, 1, 1.001])[:, None, None]).softmax(-1)"),
    ),
    "images mixed": ("permutation.batch", "mean(0)", "pooled = x[:, 0]", "pooled = 2 * x[:, 0] - x[:, 0].mean(0)"),
    "gradient cut": ("equivalence.gradients", "detach", "weights @ v", "weights.detach() @ v"),
    "stale table": ("training.state", "self.kept", "x = x + self.table", STALE),
    "weights written": ("training.eval", "mul_", GELU, f"{GELU}{LINE}self.up.weight.data.mul_(0.5)"),
}


def case_of(model):
    cases = SuiteRun(model, Settings()).cases
    return cases.model(cases.drawn[0])


@pytest.fixture(scope="module")
def case():
    return case_of(Net(**LARGE))


@pytest.mark.parametrize(
    "edits",
    [(), (GELU, "hidden = F.silu(hidden, inplace=True)", "x + self.down(hidden)", "self.down(hidden).add_(x)")],
    ids=["plain", "in place"],
)
def test_a_sound_one_passes(examine, edited, edits):
    result = examine(edited(*edits), LARGE, examples=1)
    assert result.verdict == "pass" and result.max_error < 1e-13


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_line(examine, edited, name):
    cause, line, *edits = FAULTS[name]
    result = examine(edited(*edits), LARGE, examples=1)
    assert (result.verdict, result.cause) == ("fail", cause)
    assert line in next(check for check in result.checks if check.id == cause).location.source


@pytest.mark.parametrize(
    "name",
    [
        "images_mixed_under_no_grad",
        "numpy_mask_unscaled",
        "drop_path_of_a_seeded_generator",
        "positions_after_patch_dropout",
        "chunks_reordered",
    ],
)
def test_a_factory_of_millions_of_parameters_is_judged_as_a_tiny_one_is(edited, judge, name):
    clause, text, edits = SHIPPED_FAULTS[name]
    check = judge(factory(edited, *edits, more="patch_dropout=0.4" if "patch" in name else ""), clause)
    assert check.status == "failed" and text in check.location.source


@pytest.mark.parametrize("seed", range(4))
def test_layers_that_are_skipped_for_the_batch_are_found_on_every_seed(edited, judge, seed):
    path = factory(edited, *SHIPPED_FAULTS["layers_dropped_by_python"][2])
    assert "skips a layer" in judge(path, "training.dropout", seed=seed).message


def factory(edited, *edits, more=""):
    build = f"def build():\n    return Net((12, 12), dim=384, depth=2, drop_path=0.2, {more})\n\n\nclass Mixer("
    return edited(*edits, "class Mixer(", build, model="shipped") + ":build"


def test_thousands_of_patches_can_be_shuffled(judge, edited):
    sizes = LARGE | {"image_size": 56, "patch_size": 1, "dim": 8, "heads": 1, "depth": 1}
    assert judge(edited(), "permutation.invariant", sizes).status == "passed"


@pytest.mark.parametrize("has_table", [False, True])
def test_a_long_sequence_is_read_again_for_a_table_of_pairs_and_not_for_wide_weights(edited, monkeypatch, has_table):
    wide = "nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)", "nn.Linear(dim, 20_000), nn.Linear(20_000, dim)"
    table = "weights = scores.softmax(-1)", "weights = (scores + torch.zeros(scores.shape[-2:])).softmax(-1)"
    cases = SuiteRun(edited(*wide, *table * has_table), Settings(examples=1)).cases
    assert cases.builds.model.recovery.is_plain

    readings = []
    monkeypatch.setattr("vitspec.measuring.case.recover", lambda *given: readings.append(given) or recover(*given))
    assert long_reading(cases.builds).unknown is None
    assert len(readings) == has_table


def test_a_trace_keeps_a_part_of_its_numbers_and_can_give_all(case):
    values = [value for node in case.trace.nodes for value in node.outputs]
    released = [value for value in values if isinstance(value.held, Released)]
    assert any("softmax" in value.node.name for value in released)
    from_the_image = run_path(case.trace.nodes, {}, released)
    assert all(torch.equal(value.tensor, tensor) for value, tensor in zip(released, from_the_image, strict=True))


def test_recovery_writes_to_no_shared_numbers(case, monkeypatch):
    seen = []
    monkeypatch.setattr("vitspec.recovery.walk.forget_numbers", lambda: seen.extend(numbering._counts.values()))
    assert recovered(case).is_whole and seen
    assert all(torch.equal(numbers, torch.arange(len(numbers)).to(numbers)) for numbers in seen)


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_replay_finds_a_wrong_gradient_and_one_that_is_not_a_number(edited, in_turn):
    model = SuiteRun(edited(), Settings(examples=1)).cases.builds.model
    outputs = {name: value.tensor for name, value in model.trace.outputs.items()}
    call = ReplayedCall({}, outputs, {name: torch.ones_like(output) for name, output in outputs.items()})
    with model.session(model.in_float64(model.images(1), "")) as session:
        session.backward([2 * output.sum() for output in session.call().values()])
        gradients = session.gradients()
    weights = {name: model.weights[name] for name in gradients}
    wrong, not_a_number = list(gradients)[:2]
    gradients[wrong] += 1
    gradients[not_a_number].view(-1)[0] = torch.nan
    errors = errors_against_replay(model.trace, [call, call], weights, gradients, in_turn)
    assert {name for name, error in errors.items() if error > 1e-9} == {wrong, not_a_number}


def test_overlapping_matrices_differ_and_share_their_memory():
    tensors = {str(number): torch.zeros(256, 512) for number in range(40)}
    weights = draw(tensors, tensors, 0, overlapping=True)
    rows = torch.cat(list(weights.values()))
    assert weights.overlap and len(rows.unique(dim=0)) == len(rows)
    starts = [one.data_ptr() for one in weights.values()]
    assert max(starts) - min(starts) < 3 * weights["0"].nbytes
    assert all(torch.equal(one.double(), weights[name]) for name, one in cast(weights, torch.float32).items())


def halve_the_weight(layer, _):
    layer.weight.data.mul_(0.5)


def test_a_model_that_writes_to_its_weights_is_lent_copies():
    model = Net(**LARGE)
    model.layers[0].up.register_forward_pre_hook(halve_the_weight)
    case = case_of(model)
    before = {name: one.clone() for name, one in case.weights.items()}
    case.run(case.images(1), "")
    assert all(torch.equal(one, before[name]) for name, one in case.weights.items())
