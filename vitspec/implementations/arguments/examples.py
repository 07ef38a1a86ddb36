"""Values for arguments that cannot be guessed, from how the model's own file calls it."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint
from vitspec.implementations.arguments.signatures import namespace_of


def with_examples(blueprint: Blueprint) -> Blueprint:
    """Give required arguments the values of the file's first call, or its argparse defaults. Nothing is run."""
    try:
        tree = ast.parse(inspect.getsource(inspect.getmodule(blueprint.make) or blueprint.make))
    except (OSError, TypeError):  # built in a notebook or a shell, so there is no file
        return blueprint
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    constants = {name: each for name, each in namespace_of(blueprint.make).items() if isinstance(each, int | float)}
    name = getattr(blueprint.make, "__name__", None)
    own = [_passed(call, list(blueprint.members)) for call in calls if ast.unparse(call.func) == name]
    examples = dict(_literals([*_options(calls), *(own[0] if own else ())], constants))
    for path, slot in blueprint.slots().items():
        if slot.default is REQUIRED and path[-1] in examples:
            blueprint = blueprint.having(path, replace(slot, default=examples[path[-1]], supplied=True))
    return blueprint


def _passed(call: ast.Call, names: list[str]) -> list[tuple[str, ast.expr]]:
    return [*zip(names, call.args, strict=False), *((each.arg, each.value) for each in call.keywords if each.arg)]


def _options(calls: list[ast.Call]) -> Iterator[tuple[str, ast.expr]]:
    for call in calls:
        flags = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        if flags and ast.unparse(call.func).endswith(".add_argument"):
            name = max(flags, key=len).lstrip("-").replace("-", "_")
            yield from ((name, each.value) for each in call.keywords if each.arg == "default")


def _literals(written: list[tuple[str, ast.expr]], constants: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, node in written:
        if isinstance(node, ast.Name) and node.id in constants:
            yield name, constants[node.id]
        else:
            with suppress(ValueError, TypeError):  # an expression, which only running the file would settle
                yield name, ast.literal_eval(node)
