"""The arguments that take one of a few values, and what those values are."""

import ast
import inspect
import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from vitspec.implementations.arguments.blueprint import Path, Values
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.vocabulary import spellings

Switch = tuple[Path, Any]  # an argument, and another value for it

# Switching these on would download, compile or look for a GPU; the others only concern logs and files.
_NOT_OF_THE_MODEL = re.compile(".*(pretrain|download|compile|cuda|gpu|device|dtype|verbose|debug|path$|url|file).*")


def switches_of(plan: Plan, values: Values, home: ModuleType | None) -> Iterator[Switch]:
    """`values` are the arguments that are passed now, and `home` is the module that defines the model."""
    for path, slot in plan.blueprint.slots().items():
        value = values.get(path, slot.default)
        if not slot.named or slot.is_aside or path in plan.roles or _NOT_OF_THE_MODEL.fullmatch(spellings(path)[-1]):
            continue
        if isinstance(value, bool):
            choices: list[Any] = [not value]
        elif isinstance(value, Enum):
            choices = list(type(value))
        elif isinstance(value, str) or value is None:
            choices = list(_literals(slot.annotation)) or _in_source(home).get(path[-1], [])
        else:
            choices = []
        yield from ((path, choice) for choice in dict.fromkeys(choices) if choice != value)


def _literals(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _literals(argument)


@cache
def _in_source(home: ModuleType | None) -> dict[str, list[str]]:
    """For each name, the texts that the module compares it with, or that are keys of a dict that it indexes."""
    try:
        tree = ast.parse(inspect.getsource(home) if home else "")
    except (OSError, TypeError, SyntaxError):  # built in a notebook, or the file has changed since it ran
        return {}

    def texts(node: ast.AST | None) -> list[str]:
        if isinstance(node, ast.Name):
            held = vars(home).get(node.id)
            return (
                sorted(one for one in held if isinstance(one, str))
                if isinstance(held, dict | tuple | list | set)
                else []
            )
        inner = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
        return [one.value for one in inner if isinstance(one, ast.Constant) and isinstance(one.value, str)]

    found: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        pairs: list[tuple[ast.AST, ast.AST]] = []
        if isinstance(node, ast.Compare):
            pairs = [(node.left, node.comparators[0])]
        elif isinstance(node, ast.Subscript):
            pairs = [(node.slice, node.value)]
        elif isinstance(node, ast.Match):
            values = (one for case in node.cases for one in ast.walk(case.pattern) if isinstance(one, ast.MatchValue))
            pairs = [(node.subject, one.value) for one in values]
        for subject, choices in pairs:
            if name := getattr(subject, "id", getattr(subject, "attr", None)):
                found.setdefault(name, []).extend(texts(choices))
    return found
