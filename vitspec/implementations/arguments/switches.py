"""The arguments that take one of a few values, and what those values are."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.signature import Path, Values
from vitspec.implementations.arguments.vocabulary import NOT_OF_THE_MODEL, bare_name, is_list, row_of

Switch = tuple[Path, Any]  # an argument, and another value for it


def switches_of(plan: ArgumentPlan, values: Values, home: ModuleType | None) -> Iterator[Switch]:
    """Yield each other value of each flag, enum and choice of texts.

    `values` are the arguments that are passed now, and `home` is the module that defines the model.
    """
    for path, slot in plan.signature.slots().items():
        if not slot.named or slot.is_aside or path in plan.roles or NOT_OF_THE_MODEL.fullmatch(bare_name(path)):
            continue
        value = values.get(path, slot.default)
        choices: list[Any] = []
        if isinstance(value, bool):
            choices = [not value]
        elif isinstance(value, Enum):
            choices = list(type(value))
        elif isinstance(value, str) or value is None:
            choices = list(_literals(slot.annotation)) or _choices_in_source(home).get(path[-1], [])
        for choice in dict.fromkeys(choices):
            if choice != value:
                yield path, choice


def window_arguments(plan: ArgumentPlan) -> list[Path]:
    """List the arguments that are named as the size of a window, whether or not they switch any on."""
    slots = plan.signature.slots()
    named = [path for path, slot in slots.items() if slot.named and not slot.is_aside]
    named = [path for path in named if not isinstance(slots[path].default, bool | str | float)]
    return [path for path in named if row_of(path).family is Role.WINDOW]


def unset_block_lists(plan: ArgumentPlan) -> dict[Path, Any]:
    """Name one block for each list of chosen blocks that is empty, as those with windows or without may be."""
    lists = {}
    for path, slot in plan.signature.slots().items():
        is_unset = slot.default is None or (is_list(slot.default) and not slot.default)
        if is_unset and row_of(path).family is Role.CHOSEN_BLOCKS and path not in plan.given:
            lists[path] = (1,) if isinstance(slot.default, tuple) else [1]
    return lists


def _literals(annotation: Any) -> Iterator[Any]:
    """Yield the values of each `Literal` in an annotation."""
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal:
            yield argument
        else:
            yield from _literals(argument)


@cache
def _choices_in_source(home: ModuleType | None) -> dict[str, list[str]]:
    """List, for each name, the texts that the module compares it with or that are keys of a dict that it indexes."""
    if home is None:
        return {}
    try:
        tree = ast.parse(inspect.getsource(home))
    except (OSError, TypeError, SyntaxError):  # built in a notebook, or the file has changed since it ran
        return {}

    found: dict[str, list[str]] = defaultdict(list)
    for node in ast.walk(tree):
        for subject, choices in _tests_in(node):
            if isinstance(subject, ast.Name):
                found[subject.id] += _texts(choices, home)
            elif isinstance(subject, ast.Attribute):
                found[subject.attr] += _texts(choices, home)
    return dict(found)


def _tests_in(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield what a comparison, a look-up or a `match` tests, with what it is tested against."""
    if isinstance(node, ast.Compare):
        yield node.left, node.comparators[0]
    elif isinstance(node, ast.Subscript):
        yield node.slice, node.value
    elif isinstance(node, ast.Match):
        for case in node.cases:
            for pattern in ast.walk(case.pattern):
                if isinstance(pattern, ast.MatchValue):
                    yield node.subject, pattern.value


def _texts(node: ast.AST, home: ModuleType) -> list[str]:
    """Return the texts in a constant, in a collection that is written out, or in one that the module holds."""
    if isinstance(node, ast.Name):
        collection = vars(home).get(node.id)
        if not isinstance(collection, dict | tuple | list | set):
            return []
        return sorted(entry for entry in collection if isinstance(entry, str))
    entries = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
    return [entry.value for entry in entries if isinstance(entry, ast.Constant) and isinstance(entry.value, str)]
