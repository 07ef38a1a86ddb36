"""conformance/ is the specification: a rule that is changed there changes the verdict."""

import shutil

import pytest
import torch

from tests.models.catalogue import FAULTS
from tests.models.variants import Variant
from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.rules import load_rules

# clause -> (a fault that breaks it, a piece of its rule, a weaker one)
WEAKENED = {
    "shape.output": ("one_class_too_many", "axes != (count, classes.value):", "axes < (count, classes.value):"),
    "permutation.sensitive": ("positions_off_by_one", "if not len(positions.twins):", "if len(positions.twins) < 2:"),
    "scaling.attention": ("scale_by_width", "size**-0.5, rel_tol=NEARLY", "size**-0.5, rel_tol=0.9"),
    "structure.residual": ("branch_halved", "abs(total.branch_weight - 1) > NEARLY", "total.branch_weight <= 0"),
    "equivalence.gradients": ("stream_detached", ".items() if error > TOLERANCE]", ".items() if error > 1e9]"),
    "training.dropout": ("dropout_shared_by_batch", "in train.shared:", "in train.shared[99:]:"),
}


def suite_with(tmp_path, clause, *edits):
    suite = shutil.copytree(SUITE, tmp_path / "conformance")
    file = suite / f"test_{clause.partition('.')[0]}.py"
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
    return suite


@pytest.mark.parametrize("clause", WEAKENED)
def test_a_weaker_rule_lets_a_faulty_model_through(clause, tmp_path):
    fault, *edits = WEAKENED[clause]
    if clause == "permutation.sensitive":
        edits += ["leaving_positions(model, order) <= UNMOVED", "leaving_positions(model, order) < 0"]
    if clause == "equivalence.gradients":  # or the rule on train mode's gradients could not look
        edits += [
            'raise model.behind("equivalence.gradients", "The gradients are off in eval mode already.")',
            "return",
        ]
    settings = Settings(FAULTS[fault][0], examples=2)
    assert SuiteRun(Variant, settings).run().cause == clause
    assert SuiteRun(Variant, settings, suite_with(tmp_path, clause, *edits)).run().verdict == "pass"


def test_a_weaker_rule_lets_a_faulty_checkpoint_through(tmp_path):
    model = Variant()
    model.blocks[1].load_state_dict(model.blocks[0].state_dict())
    torch.save(model.state_dict(), tmp_path / "a.pt")
    settings = Settings(examples=1, weights=str(tmp_path / "a.pt"))
    weaker = suite_with(tmp_path, "weights.distinct", "if run.twins:", "if run.twins[1:]:")
    checks = [SuiteRun(Variant, settings, suite).check("weights.distinct") for suite in (SUITE, weaker)]
    assert [check.status for check in checks] == ["warned", "passed"]


def test_every_family_is_weakened_above_and_every_clause_has_a_rule():
    assert {"weights", *(clause.partition(".")[0] for clause in WEAKENED)} == {
        clause.partition(".")[0] for clause in CLAUSES
    }
    assert {rule.clause for rule in load_rules()} == CLAUSES.keys()


def test_a_stricter_rule_fails_a_sound_model(tmp_path):
    suite = suite_with(tmp_path, "structure.mlp", 'mlp.activation.name == "identity"', 'mlp.activation.name != "relu"')
    assert SuiteRun(Variant, Settings(examples=1), suite).run().cause == "structure.mlp"


def test_a_clause_without_a_rule_is_unverified(tmp_path):
    suite = suite_with(tmp_path, "training.eval", '@clause("training.eval")\n', "")
    result = SuiteRun(Variant, Settings(examples=1), suite).run()
    assert [check.id for check in result.checks if check.status == "unverified"] == ["training.eval"]


def test_a_drawn_logit_range_is_shrunk(examine, edited):
    """This overflows at two of the ranges that are drawn, and the smaller is reported."""
    powers = "(scores * 2).exp() ** 0.5"
    result = examine(edited("scores.softmax(-1)", f"{powers} / ({powers}).sum(-1, keepdim=True)"))
    assert "logits of about 300:" in next(check.message for check in result.checks if check.id == "scaling.softmax")


def test_a_drawn_batch_finds_and_shrinks_a_crash(examine, edited):
    result = examine(edited("pooled = x[:, 0]", "pooled = x[:, 0] * torch.ones(6, 1)[: len(x)]"), examples=12)
    assert "on a batch of 7 " in next(check.message for check in result.checks if check.id == "shape.output")
