"""Imports run one way, wherever in a file they stand and however they are spelt."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from vitspec.catalogue import CLAUSES

PACKAGE = Path(__file__).parents[1] / "vitspec"
LAYERS = """
    errors frozen_mapping tolerances numerics compat torch_private catalogue results port_results naming folding
    locations outcome rules scratch files lfs config destinations reporting reference guarding workers frameworks
    tracing running implementations strategies checkpoints recovery measuring toolkit judging porting plugin suite api
    onboarding cli __main__ __init__
"""
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def names_imported(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(r"\b(import_module|__import__)$", ast.unparse(node.func)):
            yield from re.findall(r"(?<=')vitspec[\w.]*", ast.unparse(node))


def modules_imported(source, package):
    """A name from the package itself may load any layer, but for SUITE, which is only a path."""
    names = (name for name in names_imported(source, package) if name != "vitspec.SUITE")
    return {name if name in FILES else name.rpartition(".")[0] for name in names} & FILES.keys()


@cache
def imports():
    return {
        module: modules_imported(path.read_text("utf-8"), ".".join(path.parent.relative_to(PACKAGE.parent).parts))
        for module, path in FILES.items()
    }


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


@pytest.mark.parametrize("part", sorted(set(map(layer_of, FILES))))
def test_a_part_imports_only_from_those_before_it(part):
    order = LAYERS.split()
    allowed = {part} if part == "reference" else set(order[: order.index(part) + 1])
    own = [(module, other) for module in FILES if layer_of(module) == part for other in imports()[module]]
    assert [(module, other) for module, other in own if layer_of(other) not in allowed] == []


def test_the_architecture_is_read_only_where_stored_formats_are_made():
    readers = {module for module, imported in imports().items() if "vitspec.reference.architecture" in imported}
    lock_and_report = {"vitspec.recovery.facts"}
    diff = {"vitspec.porting.differences"}
    state_dict = {"vitspec.reference.assembly", "vitspec.recovery.rebuilding"}
    assert readers == lock_and_report | diff | state_dict


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter(imports()).static_order()) == set(FILES)


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import vitspec.tracing.graph as graph", "tracing"),
        ("from vitspec import errors", "errors"),
        ("from vitspec import describe", "__init__"),
        ("from .. import errors", "errors"),
        ("def late():\n    from ..tracing.graph import Node", "tracing"),
        ("importlib.import_module(f'vitspec.frameworks.{name}.model')", "frameworks"),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, layer):
    assert set(map(layer_of, modules_imported(source, "vitspec.reference"))) == {layer}


@pytest.mark.parametrize("part", ["recovery", "reference"])
def test_what_measures_and_what_is_compared_with_know_no_clause(part):
    own = [module for module in FILES if layer_of(module) == part]
    assert own
    for module in own:
        source = FILES[module].read_text("utf-8")
        assert [clause for clause in CLAUSES if clause in source] == [], module
        assert not imports()[module] & {"vitspec.rules", "vitspec.catalogue"}, module
