"""A rule ends as held, broken or not looked at, and only the first lets a clause pass."""

import ast
import json
import shutil

import pytest

from tests.models.editable import Net
from vitspec import SUITE
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.outcome import Broken, Held, NotLookedAt
from vitspec.reporting import github, terminal
from vitspec.reporting.html import html_report
from vitspec.reporting.json_report import json_report
from vitspec.rules import clause, finding, load_rules

FUNCTIONS = {
    (path.name, node.name): node
    for path in sorted(SUITE.glob("test_*.py"))
    for node in ast.parse(path.read_text("utf-8")).body
    if isinstance(node, ast.FunctionDef)
}
RULES = [key for key, node in FUNCTIONS.items() if node.decorator_list]


def silent_ends(statements, file, has_yielded=False):
    """The lines at which `statements` can return with no outcome, and whether they can run on past their end."""
    lines = []
    for statement in statements:
        if isinstance(statement, ast.Raise):
            return lines, False
        if isinstance(statement, ast.Return):
            return lines + ([] if has_yielded or tells(statement.value, file) else [statement.lineno]), False
        has_yielded |= isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield)
        blocks = [getattr(statement, field, []) for field in ("body", "orelse", "finalbody")]
        for block in blocks + [handler.body for handler in getattr(statement, "handlers", [])]:
            lines += silent_ends(block, file, has_yielded)[0]
    return lines, not has_yielded


def tells(value, file):
    """Whether a returned expression is `Held(...)`, or what a helper returns that itself always ends in an outcome."""
    if isinstance(value, ast.YieldFrom):
        call = value.value.args[1] if value.value.func.id == "of_the_case" else value.value
        return silent_ends(FUNCTIONS[file, call.func.id].body, file) == ([], False)
    return isinstance(value, ast.Call) and ast.unparse(value.func) == "Held"


@pytest.mark.parametrize(("file", "name"), RULES)
def test_every_way_through_a_rule_ends_in_an_outcome(file, name):
    assert silent_ends(FUNCTIONS[file, name].body, file) == ([], False)


@pytest.mark.parametrize(
    "body",
    ["if large:\n    return\nreturn Held('x')", "for x in xs:\n    yield x", "return 'fine'", "yield from found"],
)
def test_that_reading_finds_a_silent_end(body):
    assert silent_ends(ast.parse(body).body, "") != ([], False)


def test_that_reading_covers_every_rule_and_none_asks_for_the_size():
    assert sorted(name for _, name in RULES) == sorted(rule.name for rule in load_rules())
    assert len({(rule.clause, rule.name) for rule in load_rules()}) == len(RULES)
    assert not [path.name for path in SUITE.glob("*.py") if "is_small" in path.read_text("utf-8")]


@pytest.mark.parametrize("returned", [None, "", "it holds", True, Held("")])
def test_a_rule_that_tells_nothing_has_not_looked(returned):
    def plain():
        return returned

    def generator():
        yield from ()
        return returned

    for test in (plain, generator):
        outcome = clause("shape.output")(test).run()
        assert isinstance(outcome, NotLookedAt) and not outcome.is_absent


def test_a_counterexample_stands_whatever_the_rule_returns():
    def test():
        yield finding("wrong", "right")
        return Held("fine")

    assert isinstance(clause("shape.output")(test).run(), Broken)


def judged_with(tmp_path, *bodies, target="training.eval", **settings):
    """The result for a sound model, with further rules of one clause that have these bodies."""
    suite = shutil.copytree(SUITE, tmp_path / "conformance")
    rules = (f'\n\n@clause("{target}")\ndef test_more_{n}(model):\n    {body}\n' for n, body in enumerate(bodies))
    with (suite / "test_training.py").open("a") as file:
        file.write("".join(rules))
    result = SuiteRun(Net, Settings(examples=2, **settings), suite).run([target])
    return result, next(check for check in result.checks if check.id == target)


@pytest.mark.parametrize(
    ("body", "status", "is_absent"),
    [
        ("raise Unverified('the lights are off')", "unverified", False),
        ("raise NotApplicable('the lights are off')", "passed", True),
    ],
)
def test_a_rule_that_did_not_look_is_in_every_report(body, status, is_absent, tmp_path):
    result, check = judged_with(tmp_path, body)
    assert check.status == status
    (stored,) = (one for one in json.loads(json_report([result]))["results"][0]["checks"] if one["id"] == check.id)
    assert stored["not_looked_at"] == [{"rule": "test_more_0", "reason": "the lights are off", "absent": is_absent}]
    for report in (terminal.render(terminal.summary([result])), html_report([result]), github.step_summary([result])):
        assert "the lights are off" in report


def test_an_early_return_keeps_a_clause_from_passing(tmp_path):
    _, check = judged_with(tmp_path, "return")
    assert check.status == "unverified" and "test_more_0" in check.message


WARNS = "yield finding('a trifle', '', only_warns=True)"


@pytest.mark.parametrize(
    ("bodies", "status"),
    [
        ([WARNS], "warned"),
        ([WARNS, "yield finding('a fault', '')"], "failed"),
        ([WARNS, "raise Unverified('the lights are off')"], "unverified"),
        ([f"{WARNS} if model.built.input_shape[1] == 4 else finding('a fault at a larger size', '')"], "failed"),
    ],
)
def test_a_warning_hides_nothing_graver(bodies, status, tmp_path):
    assert judged_with(tmp_path, *bodies)[1].status == status
