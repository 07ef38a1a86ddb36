"""What the reader of a project's source makes of the things that are no plain data."""

import ast
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from vitspec.implementations.shipping.sources import SourceFile


class Unknown:
    """A value that only running the code would tell, such as `args.dim`."""


UNKNOWN = Unknown()


@dataclass(frozen=True)
class Function:
    node: ast.FunctionDef | ast.Lambda
    file: SourceFile
    enclosing: dict[str, Any] = field(default_factory=dict, compare=False)  # the local names around its definition


@dataclass(frozen=True)
class Class:
    node: ast.ClassDef
    file: SourceFile


@dataclass(frozen=True, eq=False)
class Bound:
    """A `functools.partial`, or a method with its object."""

    callee: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Instance:
    """An object of one of the project's classes, with the attributes that were set on it."""

    kind: Class
    attributes: dict[str, Any] = field(default_factory=dict)
    is_built: bool = False  # it is the model, whose attributes are its constructor's arguments and stay so


@dataclass(frozen=True)
class Namespace:
    """The `__dict__` of a module, or its `globals()`."""

    file: SourceFile


@dataclass(frozen=True)
class Member:
    """What a dotted name leads to in a library. It is looked up only if an argument needs it."""

    name: str


def real(value: Any) -> Any:
    """Return the object that a value stands for, or UNKNOWN. Nothing is imported for it."""
    match value:
        case Member():
            top, *names = value.name.split(".")
            found = sys.modules.get(top, UNKNOWN)
            for name in names:
                found = getattr(found, "__dict__", {}).get(name, UNKNOWN)
            return found
        case Class() | Function(node=ast.FunctionDef()):
            return _defined(value)
        case Bound():
            parts = real([value.callee, value.args, value.kwargs])
            return UNKNOWN if parts is UNKNOWN else partial(parts[0], *parts[1], **parts[2])
        case list() | tuple():
            entries = [real(entry) for entry in value]
            return UNKNOWN if any(entry is UNKNOWN for entry in entries) else type(value)(entries)
        case dict():
            items = real(list(value.items()))
            return UNKNOWN if items is UNKNOWN else dict(items)
        case Function() | Instance() | Namespace() | SourceFile():
            return UNKNOWN
    return value


def _defined(value: Class | Function) -> Any:
    """Find a class or a function of the project in the module that was last imported from its file."""
    for module in reversed(list(sys.modules.values())):
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if isinstance(file, str) and file.endswith(value.file.path.name) and Path(file).resolve() == value.file.path:
            return names.get(getattr(value.node, "name", ""), UNKNOWN)
    return UNKNOWN
