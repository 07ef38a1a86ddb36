"""conformance/ is the specification: a rule that is changed there changes the verdict."""

import shutil
from dataclasses import fields
from enum import Enum
from itertools import product
from typing import Literal, get_args, get_origin

import pytest
import torch

from tests.models.catalogue import FAULTS
from tests.models.families.edits import FAULTY, source
from tests.models.variants import Variant
from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.recovery import faults
from vitspec.recovery.measurements import Fault
from vitspec.rules import finding_for, load_rules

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
            'raise Unverified("The gradients are off in eval mode already.", None, "equivalence.gradients")',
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


def test_a_weaker_rule_on_windows_holds_but_the_part_that_was_not_read_is_never_verified(tmp_path):
    (tmp_path / "net.py").write_text(source(FAULTY["shifted-without-its-mask"]))
    misshapen = "if isinstance(fault, faults.MisshapenWindow):\n"
    allowed = f"{misshapen}            if fault.how is faults.Window.ACROSS_AN_EDGE:\n                continue\n"
    results = []
    for suite in (SUITE, suite_with(tmp_path, "structure.windows", misshapen, allowed)):
        run = SuiteRun(str(tmp_path / "net.py"), Settings(examples=1), suite)
        statuses = [run.check(clause).status for clause in ("structure.windows", "shape.stages")]
        results.append((*statuses, run.result().verdict))
        assert any(part.status == "failed" for part in run.result().summary.parts)
    assert results == [("failed", "unverified", "fail"), ("passed", "unverified", "unverified")]


def examples_of(annotation):
    """List values of a field of a fault: each member of an enum or a literal, and a number both as 0 and as more."""
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return list(annotation)
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is tuple:
        return [(examples_of(get_args(annotation)[0])[-1],) * 2]
    if type(None) in get_args(annotation):
        return [None, *examples_of(get_args(annotation)[0])]
    return {int: [0, 2], float: [1.0, 0.5], str: ["relu"]}[annotation]


FAULT_TYPES = [
    kind
    for kind in vars(faults).values()
    if isinstance(kind, type) and issubclass(kind, Fault) and not kind.__subclasses__()
]


def test_every_type_of_fault_is_in_its_module():
    pending = [Fault]
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        assert kind in FAULT_TYPES or kind.__subclasses__()


@pytest.mark.parametrize("kind", FAULT_TYPES)
def test_every_fault_that_can_be_measured_breaks_one_must(kind):
    own = fields(kind)[len(fields(Fault)) :]
    for values in product(*(examples_of(field.type) for field in own)):
        fault = kind(None, *values, stage=3)
        if getattr(fault, "statistics", None) is faults.Statistics.ACROSS_HEADS:
            fault = kind(None, fault.statistics, faults.NormPlace.ON_QUERIES_OR_KEYS, stage=3)  # only they have heads
        (found,) = filter(None, (finding_for((rule,), fault) for rule in load_rules()))
        assert CLAUSES[found.clause].must and not found.only_warns, fault
        assert found.seen and found.expected and found.stage == 3, fault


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
