"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "vitspec"
LAYERS = """
    errors compat catalogue results port_results naming folding locations outcome rules scratch files config
    destinations reporting reference workers frameworks implementations strategies tracing checkpoints recovery
    measuring judging porting plugin suite api onboarding cli __main__ __init__
"""


def layers_imported(path):
    modules = (node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    return {name.split(".")[1] for name in modules if name and name.startswith("vitspec.")}


@pytest.mark.parametrize("part", sorted({path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"}))
def test_a_part_imports_only_from_those_before_it(part):
    order = LAYERS.split()
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    allowed = {part} if part == "reference" else set(order[: order.index(part) + 1])
    assert files
    assert set().union(*map(layers_imported, files)) <= allowed
