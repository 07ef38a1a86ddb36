"""A rule takes its helpers from the toolkit alone, and can change nothing that another rule is given."""

import ast
import pickle
import sys
from dataclasses import FrozenInstanceError
from functools import cached_property

import pytest

from tests.models.editable import Net
from vitspec import SUITE, toolkit
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.measuring.likeness import Likeness
from vitspec.measuring.outline import outline

FILES = {path.name: ast.parse(path.read_text("utf-8")) for path in sorted(SUITE.glob("test_*.py"))}
GIVEN = {"model", "parts", "builds", "likeness"}
CHANGING = {"append", "extend", "insert", "remove", "pop", "clear", "update", "setdefault", "add", "discard", "sort"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("file", FILES)
def test_a_file_imports_only_the_toolkit_of_vitspec(file):
    libraries = {"torch", "hypothesis", *sys.stdlib_module_names}
    others = {module for module, _ in imports(FILES[file]) if module.partition(".")[0] not in libraries}
    assert others == {"vitspec.toolkit"}


def test_the_toolkit_lists_just_what_the_rules_use():
    used = set()
    for tree in FILES.values():
        used |= {name for module, name in imports(tree) if module == "vitspec.toolkit"}
    assert sorted(toolkit.__all__) == sorted(used)


def writes(tree):
    """List the lines that assign to, delete from or change in place something that is reached from a rule's input."""
    lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr not in CHANGING and not node.func.attr.endswith("_"):
                continue
            target = node.func
        else:
            continue
        while isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
            target = target.func if isinstance(target, ast.Call) else target.value
        if isinstance(target, ast.Name) and target.id in GIVEN:
            lines.append(node.lineno)
    return lines


@pytest.mark.parametrize("file", FILES)
def test_no_rule_writes_to_what_it_is_given(file):
    assert writes(FILES[file]) == []


@pytest.mark.parametrize(
    "source",
    [
        "model.error = 1",
        "model.notes += ['x']",
        "parts.sites['x'] = None",
        "del builds.model.weights['x']",
        "model.study(batch).outputs.clear()",
        "model.weights['x'].mul_(2)",
    ],
)
def test_that_reading_finds_a_write(source):
    assert writes(ast.parse(source)) == [1]


@pytest.fixture(scope="module")
def given():
    builds = SuiteRun(Net, Settings(examples=1)).cases.builds
    ours = outline(builds.model)
    likeness = Likeness("another", ours, ours, {"depth": (2, 3)})
    return {"model": builds.model, "parts": builds.model.recovery, "builds": builds, "likeness": likeness, "ours": ours}


def public_attributes(subject):
    computed = [name for name, member in vars(type(subject)).items() if isinstance(member, property | cached_property)]
    return [name for name in {*vars(subject), *computed} if not name.startswith("_")]


@pytest.mark.parametrize("name", [*sorted(GIVEN), "ours"])
def test_nothing_that_a_rule_is_given_takes_an_assignment(given, name):
    for attribute in [*public_attributes(given[name]), "something_new"]:
        with pytest.raises(FrozenInstanceError):
            setattr(given[name], attribute, None)


@pytest.mark.parametrize("name", [*sorted(GIVEN), "ours"])
def test_no_attribute_is_a_container_that_a_rule_could_change(given, name):
    shared = set()
    for attribute in public_attributes(given[name]):
        value = getattr(given[name], attribute)
        if isinstance(value, list | dict | set) and value is getattr(given[name], attribute):  # and no fresh copy
            shared.add(attribute)
    assert not shared


def test_the_drawn_weights_take_no_new_entry(given):
    weights = given["model"].weights
    name = next(iter(weights))
    with pytest.raises(TypeError):
        weights[name] = None
    assert (weights | {name: None})[name] is None and weights[name] is not None


def test_a_likeness_can_still_be_sent_to_a_worker(given):
    assert pickle.loads(pickle.dumps(given["likeness"])) == given["likeness"]
